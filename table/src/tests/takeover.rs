use memwal_wal::{EncodedEntry, Position};

use super::{new_table, open_again, rows};
use crate::{Error, LogTail, Ownership, Result, Table, ddl};

async fn claim(table: &Table) -> Result<Ownership> {
    table.shards()[0].claim(true).await
}

async fn log_a_row(table: &Table, owner: &mut Ownership) -> Result<Position> {
    let layout = table.base().layout().clone();
    let batches = [layout.to_stored(&rows(&[1], 1))?];
    let entry = EncodedEntry::new(
        owner.appender.epoch(),
        &layout.logged(),
        &batches,
        None,
        Default::default(),
    )?;
    Ok(owner.appender.append(&entry).await?)
}

#[tokio::test]
async fn the_new_owner_finds_every_entry_and_the_former_can_add_none() {
    let former = new_table().await;
    let mut old = claim(&former).await.unwrap();
    let logged = log_a_row(&former, &mut old).await.unwrap();
    let table = open_again(&former).await;
    let new = claim(&table).await.unwrap();
    assert!(matches!(
        log_a_row(&former, &mut old).await,
        Err(Error::Fenced(_))
    ));

    let mut tail = LogTail::between(
        table.shards()[0].log(),
        new.replay_after,
        new.appender.last(),
    );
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
    shard
        .publish(new.appender.epoch(), last, None)
        .await
        .unwrap();
    assert_eq!(shard.log().trim(last).await.unwrap(), 1);
    assert!(matches!(
        log_a_row(&former, &mut old).await,
        Err(Error::Fenced(_))
    ));
    let flush = former.shards()[0]
        .publish(old.appender.epoch(), last.next(), None)
        .await;
    assert!(matches!(flush, Err(Error::Fenced(_))));
}

#[tokio::test]
async fn a_claimant_that_was_overtaken_takes_nothing_back() {
    let paused = new_table().await;
    let table = open_again(&paused).await;
    let mut owner = claim(&table).await.unwrap();
    assert!(matches!(claim(&paused).await, Err(Error::Fenced(_))));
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
    assert!(matches!(
        log_a_row(&dropped, &mut old).await,
        Err(Error::Fenced(_))
    ));
}

#[tokio::test]
async fn a_version_hint_that_went_backwards_hides_no_owner() {
    let former = new_table().await;
    claim(&former).await.unwrap();
    let epoch = claim(&open_again(&former).await)
        .await
        .unwrap()
        .appender
        .epoch();
    let hint = former.shards()[0]
        .dir()
        .clone()
        .join("manifest")
        .join("version_hint.json");
    former
        .storage()
        .write(&hint, r#"{"version":1}"#.into())
        .await
        .unwrap();
    assert!(matches!(former.check_owner().await, Err(Error::Fenced(_))));
    assert_eq!(
        open_again(&former).await.shards()[0].manifest().epoch(),
        epoch
    );
}
