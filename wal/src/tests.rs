use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow_ipc::reader::StreamReader;
use arrow_ipc::writer::StreamWriter;
use futures::FutureExt;
use object_store::memory::InMemory;
use object_store::throttle::{ThrottleConfig, ThrottledStore};
use object_store::{ObjectStore, ObjectStoreExt};

use super::*;

fn batch(id: i64) -> RecordBatch {
    let ids = Arc::new(arrow::array::Int64Array::from(vec![id]));
    RecordBatch::try_from_iter([("id", ids as _)]).unwrap()
}

fn entry(epoch: u64, id: i64) -> EncodedEntry {
    let rows = batch(id);
    EncodedEntry::new(Epoch(epoch), &rows.schema(), &[rows], None, HashMap::new()).unwrap()
}

fn log() -> (Arc<InMemory>, Log) {
    let store = Arc::new(InMemory::new());
    (store.clone(), Log::new(store, "wal".into()))
}

async fn take_over(log: &Log, epoch: u64) -> Appender {
    let claimant = format!("{epoch:036}");
    let fence = log.fence(Epoch(epoch), &claimant, Position(0));
    fence.await.unwrap()
}

#[test]
fn names_follow_the_specification() {
    let name = format!("101{}.arrow", "0".repeat(61));
    assert_eq!(numbered_name(5, "arrow"), name);
    assert_eq!(name_number(&name, "arrow"), Some(5));
    assert_eq!(name_number("101.arrow", "arrow"), None);
}

#[test]
fn a_plain_arrow_reader_ignores_the_checksum() {
    let bytes = entry(1, 7).to_bytes();
    let reader = StreamReader::try_new(&bytes[..], None).unwrap();
    let batches: Vec<_> = reader.map(|read| read.unwrap()).collect();
    assert_eq!(batches.len(), 1);
    assert_eq!(batches[0].columns(), batch(7).columns());
}

#[test]
fn every_flipped_byte_and_every_cut_is_noticed() {
    let bytes = entry(1, 7).to_bytes();
    for at in 0..bytes.len() {
        let mut flipped = bytes.to_vec();
        flipped[at] ^= 0x10;
        assert!(Entry::decode(&flipped.into()).is_err(), "flip at {at}");
        assert!(Entry::decode(&bytes.slice(..at)).is_err(), "cut at {at}");
    }
}

#[test]
fn an_entry_without_a_checksum_is_accepted() {
    let metadata = HashMap::from([("writer_epoch".into(), "3".into())]);
    let schema = batch(7).schema().as_ref().clone().with_metadata(metadata);
    let mut writer = StreamWriter::try_new(Vec::new(), &schema).unwrap();
    writer.write(&batch(7)).unwrap();
    let read = Entry::decode(&writer.into_inner().unwrap().into()).unwrap();
    assert_eq!(read.epoch, Epoch(3));
    assert_eq!(read.batches[0].columns(), batch(7).columns());
}

#[tokio::test]
async fn a_replaced_writer_stays_fenced_after_a_trim() {
    let (_, log) = log();
    let mut old = take_over(&log, 1).await;
    old.append(&entry(1, 1)).await.unwrap();
    let mut new = take_over(&log, u64::MAX).await;
    let last = new.append(&entry(u64::MAX, 2)).await.unwrap();

    assert_eq!(log.trim(Position(0), last).await.unwrap(), 2);
    assert!(matches!(old.confirm().await, Err(Error::Fenced(_))));
    let refused = old.append(&entry(1, 3)).await;
    assert!(matches!(refused, Err(Error::Fenced(Epoch(u64::MAX)))));
}

#[tokio::test]
async fn a_trim_does_not_read_the_fences_that_an_earlier_one_left() {
    let (store, log) = log();
    take_over(&log, 1).await;
    let mut owner = take_over(&log, 2).await;
    let fences = owner.last();
    let last = owner.append(&entry(2, 1)).await.unwrap();

    let no_reads = ThrottleConfig {
        wait_get_per_call: Duration::from_secs(3600),
        ..ThrottleConfig::default()
    };
    let store = ThrottledStore::new(store as Arc<dyn ObjectStore>, no_reads);
    let log = Log::new(Arc::new(store), "wal".into());
    assert!(log.trim(Position(0), last).now_or_never().is_none());
    assert_eq!(log.trim(fences, last).now_or_never().unwrap().unwrap(), 1);
}

#[tokio::test]
async fn a_trim_after_the_owners_fence_lists_nothing_and_leaves_former_owners_fenced() {
    let (store, log) = log();
    let mut former = take_over(&log, 1).await;
    let mut owner = take_over(&log, 3).await;
    take_over(&log, 2).await;
    let last = owner.append(&entry(3, 1)).await.unwrap();
    let fence = log.fence_of(Epoch(3)).await.unwrap().unwrap();
    assert_eq!((fence, last), (Position(2), Position(4)));

    let no_listing = ThrottleConfig {
        wait_list_per_call: Duration::from_secs(3600),
        ..ThrottleConfig::default()
    };
    let store = ThrottledStore::new(store as Arc<dyn ObjectStore>, no_listing);
    let unlisted = Log::new(Arc::new(store), "wal".into());
    unlisted
        .trim_after_fence(fence, last)
        .now_or_never()
        .unwrap()
        .unwrap();
    assert_eq!(log.last().await.unwrap(), fence);
    assert!(matches!(
        former.confirm().await,
        Err(Error::Fenced(Epoch(3)))
    ));
}

#[tokio::test]
async fn the_owner_steps_over_the_fence_of_an_overtaken_claimant() {
    let (_, log) = log();
    let mut owner = take_over(&log, 3).await;
    take_over(&log, 2).await;
    assert_eq!(owner.append(&entry(3, 1)).await.unwrap(), Position(3));
}

#[tokio::test]
async fn an_append_that_landed_unannounced_is_not_written_twice() {
    let (store, log) = log();
    let mut writer = take_over(&log, 1).await;
    let entry = entry(1, 1);
    let slot = log.path(Position(2));
    store.put(&slot, entry.payload()).await.unwrap();

    assert_eq!(writer.append(&entry).await.unwrap(), Position(2));
    assert!(log.try_read(Position(3)).await.unwrap().is_none());
}

#[tokio::test]
async fn a_missing_entry_is_reported_by_name() {
    let (_, log) = log();
    let message = log.read(Position(5)).await.unwrap_err().to_string();
    let name = numbered_name(5, "arrow");
    assert_eq!(message, format!("log entry /wal/{name} is missing"));
}

#[test]
fn large_and_small_batches_come_back_in_order() {
    let column =
        |rows: i64| std::sync::Arc::new(arrow::array::Int64Array::from_iter_values(0..rows)) as _;
    let batches = [3, 100_000, 5, 20_001]
        .map(|rows| arrow::array::RecordBatch::try_from_iter([("id", column(rows))]).unwrap());
    let encoded = EncodedEntry::new(
        Epoch(1),
        batches[0].schema_ref(),
        &batches[..3],
        Some(&batches[3]),
        Default::default(),
    )
    .unwrap();
    let decoded = Entry::decode(&encoded.to_bytes()).unwrap().batches;
    assert!(
        decoded
            .iter()
            .map(|batch| batch.columns())
            .eq(batches.iter().map(|batch| batch.columns()))
    );
}
