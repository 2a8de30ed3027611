use arrow::datatypes::{DataType, Field};
use lance::index::DatasetIndexExt;
use lance_index::IndexType;
use lance_index::scalar::ScalarIndexParams;

use super::{append, new_table, open_again};
use crate::{Job, Result, ddl};

async fn build_index(mut job: Job, column: &str) -> Result<()> {
    let parameters = ScalarIndexParams::default();
    let (dataset, columns) = (job.dataset(), [column]);
    let built = dataset.create_index(&columns, IndexType::BTree, None, &parameters, true);
    let outcome = Box::pin(built).await.map(drop).map_err(Into::into);
    job.finish(outcome).await
}

#[tokio::test]
async fn an_index_that_was_begun_before_a_widening_is_not_committed() {
    let table = new_table().await;
    let narrow = Field::new("n", DataType::Int32, true);
    let columns = arrow::datatypes::Schema::new(vec![narrow.clone()]);
    ddl::add_fields(&table, &columns).await.unwrap();
    append(&table, &[1, 2], 1).await;
    let job = Job::begin(&table, table.base()).await.unwrap();
    let wide = narrow.with_data_type(DataType::Int64);
    ddl::widen_column(&table, &wide).await.unwrap();

    build_index(job, "n").await.unwrap_err();
    assert!(table.refresh().await.unwrap().indexes().stored().is_empty());
    let again = Job::begin(&table, table.base()).await.unwrap();
    build_index(again, "n").await.unwrap();
    assert_eq!(table.base().indexes().stored().len(), 1);
}

#[tokio::test]
async fn an_index_that_was_begun_before_a_drop_stays_out_of_the_next_table() {
    let dropped = new_table().await;
    let (storage, name) = (dropped.storage(), dropped.name());
    let job = Job::begin(&dropped, dropped.base()).await.unwrap();
    ddl::drop_table(storage, name).await.unwrap();
    let definition = dropped.base().definition();
    let table = ddl::create(storage, name, &definition).await.unwrap();

    build_index(job, "v").await.unwrap_err();
    let latest = open_again(&table).await.base();
    assert_eq!(latest.version(), table.base().version());
}
