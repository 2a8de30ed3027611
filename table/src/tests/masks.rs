use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::Int64Type;
use futures::poll;
use memwal_memtable::{MemTable, MemTables};
use memwal_wal::{Epoch, Position};
use parking_lot::RwLock;
use serde_json::json;

use super::{append, ids_in, integers, new_table, rows};
use crate::snapshot::{At, Columns, Level, Location, TableReader};
use crate::{KeyIndex, Table, ddl, write_generation};

fn reader_of(table: &Arc<Table>, memtables: &Arc<MemTables>, index_bytes: usize) -> TableReader {
    let memory = super::memory_for_keys(index_bytes);
    let index = KeyIndex::new(table, &memory);
    TableReader::new(table.clone(), vec![memtables.clone()], index, &memory)
}

fn log(table: &Table, memtables: &MemTables, position: u64, batch: RecordBatch) {
    let (base, active) = (table.base(), memtables.active());
    base.layout()
        .insert(&mut active.write(), Position(position), &[batch])
        .unwrap();
}

/// Publishes a MemTable that ends with the entry at `position` as a generation.
async fn flush(table: &Table, epoch: Epoch, position: u64, frozen: &RwLock<MemTable>) {
    let (shard, rows) = (&table.shards()[0], frozen.read().snapshot());
    let number = shard.manifest().next_generation();
    let generation = write_generation(table, shard, number, &rows, None)
        .await
        .unwrap();
    shard
        .publish(epoch, Position(position), Some(&generation))
        .await
        .unwrap();
}

/// The `id` and `v` of each row that no mask hides.
async fn visible(reader: &TableReader) -> Vec<(i64, i64)> {
    let (snapshot, mut locations) = (reader.snapshot(At::Now).await.unwrap(), Vec::new());
    for (_, address) in ids_in(&snapshot.base).await {
        if !snapshot.masked.contains(address.into()) {
            locations.push(Location::from(address));
        }
    }
    for (index, layer) in snapshot.layers.iter().enumerate() {
        let live = (0..layer.extent.rows).filter(|row| !layer.extent.dead.contains(*row));
        locations.extend(live.map(|row| Location(Level::Layer(index), row)));
    }
    let columns = Columns::all(&snapshot.base).unwrap();
    let batch = snapshot.fetch(&columns.stored, &locations).await.unwrap();
    let [ids, values] = [0, 1].map(|index| {
        let column = batch.column(index).as_primitive::<Int64Type>();
        column.values().to_vec()
    });
    let mut found: Vec<_> = ids.into_iter().zip(values).collect();
    found.sort_unstable();
    found
}

#[tokio::test]
async fn each_key_shows_only_its_newest_row_with_the_key_index_and_without() {
    for index_bytes in [1 << 20, 0] {
        let (table, memtables) = (new_table().await, Arc::<MemTables>::default());
        append(&table, &[1, 2, 3, 4], 0).await;
        let (shard, layout) = (&table.shards()[0], table.base().layout().clone());
        let epoch = shard.claim(true).await.unwrap().appender.epoch();
        let reader = reader_of(&table, &memtables, index_bytes);
        let log = |position, batch| log(&table, &memtables, position, batch);

        log(2, rows(&[2, 3, 5], 1));
        assert_eq!(
            visible(&reader).await,
            [(1, 0), (2, 1), (3, 1), (4, 0), (5, 1)]
        );
        let frozen = memtables.freeze();
        log(3, rows(&[3, 4], 2));
        log(4, layout.to_whole_deletes(&rows(&[1, 5], 0)).unwrap());
        let expected = [(2, 1), (3, 2), (4, 2)];
        assert_eq!(visible(&reader).await, expected);

        // The same rows are in a generation and in a MemTable for a moment, and then in the first alone.
        flush(&table, epoch, 2, &frozen).await;
        assert_eq!(visible(&reader).await, expected);
        memtables.release_oldest();
        assert_eq!(visible(&reader).await, expected);
    }
}

#[tokio::test]
async fn a_read_that_overlaps_a_new_column_shows_no_row_without_it() {
    for is_by_key in [false, true] {
        let (table, memtables) = (new_table().await, Arc::<MemTables>::default());
        let shard = &table.shards()[0];
        let epoch = shard.claim(true).await.unwrap().appender.epoch();
        let mut reader = reader_of(&table, &memtables, 1 << 20);
        // It skips the refresh, so the first wait of a read is for the generation's files.
        reader.is_live = false;
        log(&table, &memtables, 2, rows(&[1], 0));
        flush(&table, epoch, 2, &memtables.freeze()).await;
        memtables.release_oldest();
        log(&table, &memtables, 3, rows(&[2], 0));

        let key = rows(&[2], 0).project(&[0]).unwrap();
        let mut read = Box::pin(async {
            match is_by_key {
                true => reader.find(&key).await.unwrap().base().clone(),
                false => reader.snapshot(At::Now).await.unwrap().base,
            }
        });
        assert!(poll!(&mut read).is_pending());
        let wider = json!({"columns": [{"name": "b", "type": "int64"}]});
        ddl::alter(&table, &serde_json::from_value(wider).unwrap())
            .await
            .unwrap();
        let cells = ["id", "v", "b"].map(|name| (name, integers(&[2])));
        log(
            &table,
            &memtables,
            4,
            RecordBatch::try_from_iter(cells).unwrap(),
        );
        let columns = read.await.layout().columns().clone();
        assert!(columns.index_of("b").is_ok(), "by key: {is_by_key}");
    }
}
