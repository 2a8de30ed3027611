use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use memwal_memtable::MemTables;
use memwal_wal::Position;

use super::{append, ids_in, new_table, rows};
use crate::snapshot::{At, Columns, Level, Location, TableReader};
use crate::{KeyIndex, write_generation};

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
        let memory = super::memory_for_keys(index_bytes);
        let index = KeyIndex::new(&table, &memory);
        let reader = TableReader::new(table.clone(), vec![memtables.clone()], index, &memory);
        let log = |position, batch| {
            layout
                .insert(
                    &mut memtables.active().write(),
                    Position(position),
                    &[batch],
                )
                .unwrap()
        };

        log(2, rows(&[2, 3, 5], 1));
        assert_eq!(
            visible(&reader).await,
            [(1, 0), (2, 1), (3, 1), (4, 0), (5, 1)]
        );
        let frozen = memtables.freeze().read().snapshot();
        log(3, rows(&[3, 4], 2));
        log(4, layout.to_whole_deletes(&rows(&[1, 5], 0)).unwrap());
        let expected = [(2, 1), (3, 2), (4, 2)];
        assert_eq!(visible(&reader).await, expected);

        // The same rows are in a generation and in a MemTable for a moment, and then in the first alone.
        let number = shard.manifest().next_generation();
        let generation = write_generation(&table, shard, number, &frozen, None)
            .await
            .unwrap();
        shard
            .publish(epoch, Position(2), Some(&generation))
            .await
            .unwrap();
        assert_eq!(visible(&reader).await, expected);
        memtables.release_oldest();
        assert_eq!(visible(&reader).await, expected);
    }
}
