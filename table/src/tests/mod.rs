//! The protocol, on a store in memory. Two handles on one table stand for two processes.

mod commit;
mod job;
mod key_index;
mod masks;
mod takeover;

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use lance::dataset::transaction::Operation;
use memwal_storage::Storage;
use object_store::memory::InMemory;
use serde_json::json;

use crate::{CommitLock, FragmentWriter, Table, ddl, new_data_file_name};

/// A table with the key `id`, a column `v` and one shard.
async fn new_table() -> Arc<Table> {
    let storage = Storage::on(Arc::new(InMemory::new()), 0);
    let columns = ["id", "v"].map(|name| json!({"name": name, "type": "int64"}));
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

/// Adds one fragment to the base table, as another program would.
async fn append(table: &Table, ids: &[i64], value: i64) {
    let base = table.refresh().await.unwrap();
    let (dataset, name) = (base.dataset(), new_data_file_name());
    let mut writer = FragmentWriter::create(dataset, table.dir(), name, dataset.schema().clone())
        .await
        .unwrap();
    let batch = base.layout().to_base(&rows(ids, value)).unwrap();
    writer.write(&batch).await.unwrap();
    let fragments = vec![writer.finish(0).await.unwrap()];
    let append = Operation::Append { fragments };
    let lock = CommitLock::acquire(table).await;
    lock.commit(&base, append).await.unwrap();
}
