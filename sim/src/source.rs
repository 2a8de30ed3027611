//! Delivers a partition's records as a Kafka source would.

use arrow::array::RecordBatch;
use memwal_ingest::offsets::{self, AppliedOffset, OffsetRange, RowSource, TopicPartition};
use memwal_ingest::{Engine, Entered, Result};
use memwal_storage::TableName;

const START: AppliedOffset = AppliedOffset::at(0, 0);

fn partition() -> TopicPartition {
    TopicPartition {
        topic: "topic".into(),
        partition: 0,
    }
}

/// The offset from which [`write_records`] must go on.
pub(crate) async fn next_offset(engine: &Engine, table: &TableName) -> Result<i64> {
    let table = engine.catalog().table(table).await?;
    let applied = engine
        .writes()
        .records()
        .applied_offsets(&table, true)
        .await?;
    Ok(offsets::lowest(&applied, &partition(), START).next)
}

/// Upserts rows of the table's columns as the records from `first_offset` on.
pub(crate) async fn write_records(
    engine: &Engine,
    table: &TableName,
    first_offset: i64,
    rows: &RecordBatch,
) -> Result<()> {
    let offsets = first_offset..first_offset + rows.num_rows() as i64;
    let sources: Vec<_> = offsets
        .clone()
        .map(|offset| RowSource {
            range_index: 0,
            offset,
        })
        .collect();
    let ranges = [OffsetRange {
        partition: partition(),
        start: START,
        offsets,
        last: None,
    }];
    let table = engine.catalog().table(table).await?;
    let table = Entered::new(engine.catalog(), table).await?;
    let rows = table.table().base().layout().to_stored(rows)?;
    engine
        .writes()
        .records()
        .deliver(&table, &ranges, &rows, &sources)
        .await
}
