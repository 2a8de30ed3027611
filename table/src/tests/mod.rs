//! The protocol, on a store in memory. Two handles on one table stand for two processes.

mod commit;
mod job;
mod key_index;
mod masks;
mod takeover;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};
use futures::TryStreamExt;
use lance::dataset::transaction::Operation;
use memwal_memory::{Accountant, PoolName};
use memwal_storage::Storage;
use object_store::memory::InMemory;
use serde_json::json;

use crate::{
    Base, CommitLock, FragmentWriter, RowAddress, Table, ddl, new_data_file_name, scan_rows,
};

/// A table with the key `id`, a column `v` and one shard.
async fn new_table() -> Arc<Table> {
    new_table_with_key("int64").await
}

async fn new_table_with_key(key_type: &str) -> Arc<Table> {
    let storage = Storage::on(Arc::new(InMemory::new()), &Accountant::new(0));
    let columns =
        [("id", key_type), ("v", "int64")].map(|(name, of)| json!({"name": name, "type": of}));
    let definition = serde_json::from_value(json!({"columns": columns, "key": ["id"]})).unwrap();
    let name = "t".parse().unwrap();
    let table = ddl::create(&storage, &name, &definition).await.unwrap();
    table.into()
}

async fn open_again(table: &Table) -> Table {
    let found = Table::open(table.storage(), table.name()).await.unwrap();
    found.unwrap()
}

fn integers(values: &[i64]) -> ArrayRef {
    Arc::new(Int64Array::from(values.to_vec()))
}

fn rows(ids: &[i64], value: i64) -> RecordBatch {
    let values = integers(&vec![value; ids.len()]);
    RecordBatch::try_from_iter([("id", integers(ids)), ("v", values)]).unwrap()
}

fn key_column(base: &Base, ids: &[i64]) -> ArrayRef {
    cast(&integers(ids), base.layout().key().field(0).data_type()).unwrap()
}

/// The key and the address of every live row.
async fn ids_in(base: &Base) -> Vec<(i64, RowAddress)> {
    let (mut batches, mut all) = (scan_rows(base), Vec::new());
    while let Some(rows) = batches.try_next().await.unwrap() {
        let (ids, fragment) = (
            cast(&rows.batch["id"], &DataType::Int64).unwrap(),
            rows.fragment,
        );
        for (id, offset) in ids
            .as_primitive::<Int64Type>()
            .values()
            .iter()
            .zip(rows.offsets)
        {
            all.push((*id, RowAddress { fragment, offset }));
        }
    }
    all
}

/// Adds one fragment to the base table, as another program would.
async fn append(table: &Table, ids: &[i64], value: i64) {
    let base = table.refresh().await.unwrap();
    let (dataset, name) = (base.dataset(), new_data_file_name(base.version()));
    let mut writer = FragmentWriter::create(dataset, table.dir(), name, dataset.schema().clone())
        .await
        .unwrap();
    let columns = [
        ("id", key_column(&base, ids)),
        ("v", integers(&vec![value; ids.len()])),
    ];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let batch = base.layout().to_base(&batch).unwrap();
    writer.write(&batch).await.unwrap();
    let fragments = vec![writer.finish(0).await.unwrap()];
    let append = Operation::Append { fragments };
    let lock = CommitLock::acquire(table).await;
    lock.commit(&base, append).await.unwrap();
}

fn memory_for_keys(bytes: usize) -> Accountant {
    Accountant::with_fixed(
        1 << 30,
        &[
            (PoolName::KeyIndexes, bytes),
            (PoolName::KeySorts, bytes / 4),
        ],
    )
}
