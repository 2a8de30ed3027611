//! Exactly-once delivery for a caller that reads the partition itself.

use arrow::array::RecordBatch;
use memwal_storage::TableName;

use crate::dedup::offsets::{self, AppliedOffset, OffsetRange, RowSource, TopicPartition};
use crate::{Engine, Result};

const START: AppliedOffset = AppliedOffset::at(0, 0);

impl Engine {
    /// The offset from which [`Self::write_records`] must go on. No source may read the same topic
    /// into this table.
    pub async fn next_offset(&self, table: &TableName, topic: &str, partition: i32) -> Result<i64> {
        let partition = TopicPartition {
            topic: topic.into(),
            partition,
        };
        let applied_offsets = self
            .applied_offsets(&*self.table(table).await?, true)
            .await?;
        Ok(offsets::lowest(&applied_offsets, &partition, START).next)
    }

    /// Upserts rows of the table's columns as the records from `first_offset` on, and returns once
    /// they are durable. Records that the table has are left out, and a gap is refused.
    pub async fn write_records(
        &self,
        table: &TableName,
        topic: &str,
        partition: i32,
        first_offset: i64,
        rows: &RecordBatch,
    ) -> Result<()> {
        let offsets = first_offset..first_offset.saturating_add(rows.num_rows() as i64);
        let sources: Vec<_> = offsets
            .clone()
            .map(|offset| RowSource {
                offset_range: 0,
                offset,
            })
            .collect();
        let partition = TopicPartition {
            topic: topic.into(),
            partition,
        };
        let offset_ranges = [OffsetRange {
            partition,
            start: START,
            offsets,
            last: None,
        }];
        let table = self.enter(self.table(table).await?).await?;
        let rows = table.table().base().layout().to_stored(rows)?;
        self.deliver(&table, &offset_ranges, &rows, &sources).await
    }
}
