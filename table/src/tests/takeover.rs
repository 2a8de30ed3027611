use std::sync::Arc;

use memwal_wal::{EncodedEntry, Position};

use super::{memory_for_keys, new_table, open_again, rows};
use crate::snapshot::TableReader;
use crate::{Error, KeyIndex, LogTail, Ownership, Result, Table, ddl};

async fn claim(table: &Table) -> Result<Ownership> {
    table.shards()[0].claim(true).await
}

#[track_caller]
fn assert_fenced<T>(outcome: Result<T>) {
    assert!(matches!(outcome, Err(Error::Fenced(_))));
}

async fn log_a_row(table: &Table, owner: &mut Ownership) -> Result<Position> {
    let layout = table.base().layout().clone();
    let batches = [layout.to_stored(&rows(&[1], 1))?];
    let (epoch, schema) = (owner.appender.epoch(), layout.logged());
    let entry = EncodedEntry::new(epoch, &schema, &batches, None, Default::default())?;
    Ok(owner.appender.append(&entry).await?)
}

#[tokio::test]
async fn the_new_owner_finds_every_entry_and_the_former_can_add_none() {
    let former = new_table().await;
    let mut old = claim(&former).await.unwrap();
    let logged = log_a_row(&former, &mut old).await.unwrap();
    let table = open_again(&former).await;
    let new = claim(&table).await.unwrap();
    assert_fenced(log_a_row(&former, &mut old).await);

    let log = table.shards()[0].log();
    let mut tail = LogTail::between(log, new.replay_after, new.appender.last());
    let mut with_rows = Vec::new();
    while let Some((position, entry)) = tail.next().await.unwrap() {
        if !entry.batches.is_empty() {
            with_rows.push(position);
        }
    }
    assert_eq!(with_rows, [logged]);
}

#[tokio::test]
async fn a_former_owner_stays_fenced_after_the_log_is_trimmed() {
    let former = new_table().await;
    let mut old = claim(&former).await.unwrap();
    let table = open_again(&former).await;
    let (shard, mut new) = (&table.shards()[0], claim(&table).await.unwrap());
    let last = log_a_row(&table, &mut new).await.unwrap();
    let epoch = new.appender.epoch();
    shard.publish(epoch, last, None).await.unwrap();
    assert_eq!(shard.log().trim(Position(0), last).await.unwrap(), 1);
    assert_fenced(log_a_row(&former, &mut old).await);
    let flush = former.shards()[0]
        .publish(old.appender.epoch(), last.next(), None)
        .await;
    assert_fenced(flush);
}

#[tokio::test]
async fn a_claimant_that_was_overtaken_takes_nothing_back() {
    let paused = new_table().await;
    let table = open_again(&paused).await;
    let mut owner = claim(&table).await.unwrap();
    assert_fenced(claim(&paused).await);
    log_a_row(&table, &mut owner).await.unwrap();
}

#[tokio::test]
async fn a_writer_of_a_dropped_table_cannot_write_to_its_successor() {
    let dropped = new_table().await;
    let (storage, name) = (dropped.storage(), dropped.name());
    let (mut old, definition) = (claim(&dropped).await.unwrap(), dropped.base().definition());
    ddl::drop_table(storage, name).await.unwrap();
    let table = ddl::create(storage, name, &definition).await.unwrap();
    assert!(table.base().version() > dropped.base().version());
    assert!(claim(&table).await.unwrap().appender.epoch() > old.appender.epoch());
    assert_fenced(log_a_row(&dropped, &mut old).await);
}

#[tokio::test]
async fn a_version_hint_that_went_backwards_hides_no_owner() {
    let former = new_table().await;
    claim(&former).await.unwrap();
    let owner = claim(&open_again(&former).await).await.unwrap();
    let manifests = former.shards()[0].dir().clone().join("manifest");
    let (hint, stale) = (manifests.join("version_hint.json"), r#"{"version":1}"#);
    former.storage().write(&hint, stale.into()).await.unwrap();
    assert_fenced(former.check_owner().await);
    let manifest = open_again(&former).await.shards()[0].manifest();
    assert_eq!(manifest.epoch(), owner.appender.epoch());
}

#[tokio::test]
async fn a_read_outlasts_a_resharding_only_if_no_takeover_came_first() {
    for is_replaced_first in [false, true] {
        let (table, memory) = (new_table().await, memory_for_keys(1 << 20));
        claim(&table).await.unwrap();
        let key_index = KeyIndex::new(&table, &memory);
        let reader = TableReader::new(table.clone(), vec![Arc::default()], key_index, &memory);
        if is_replaced_first {
            claim(&open_again(&table).await).await.unwrap();
        }
        table.stop(Error::Resharded);
        let resharded = ddl::reshard(&table, 2, Vec::new()).await;
        assert_eq!(resharded.is_err(), is_replaced_first);
        claim(&open_again(&table).await).await.unwrap();
        assert_eq!(reader.refresh().await.is_err(), is_replaced_first);
        assert_eq!(reader.check_current().await.is_err(), is_replaced_first);
    }
}
