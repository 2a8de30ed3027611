//! The memory and the disk of one query, and the plans that fit them.

use std::sync::Arc;

use datafusion::execution::disk_manager::DiskManagerBuilder;
use datafusion::execution::runtime_env::{RuntimeEnv, RuntimeEnvBuilder};
use datafusion::prelude::SessionConfig;
use serde::{Deserialize, Serialize};

use super::spill_pool::SpillPool;
use crate::Result;

/// With less, a partition could not merge what it has spilled.
const MIN_PARTITION_BYTES: usize = 16 << 20;
/// DataFusion plans a sort-merge join only for several partitions.
const MIN_PARTITIONS: usize = 2;
const FRUGAL_BATCH_ROWS: usize = 512;

/// What a query's sorts, joins and aggregates may take.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct Resources {
    /// Its part of what is free now.
    pub(crate) fair_bytes: usize,
    /// What it may take if that is not enough.
    pub(crate) max_bytes: usize,
    pub(crate) spill_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Strategy {
    /// Hash joins, which cannot spill, on all cores.
    Fast,
    /// Sort-merge joins and small batches, for a query that has run out of memory.
    Frugal,
}

impl Resources {
    pub(crate) fn pool(&self, strategy: Strategy) -> Arc<SpillPool> {
        SpillPool::new(self.memory_bytes(strategy)).into()
    }

    /// It spills to the system's temporary directory.
    pub(crate) fn environment(&self, pool: Arc<SpillPool>) -> Result<Arc<RuntimeEnv>> {
        let disk = DiskManagerBuilder::default().with_max_temp_directory_size(self.spill_bytes);
        let environment = RuntimeEnvBuilder::new()
            .with_memory_pool(pool)
            .with_disk_manager_builder(disk);
        Ok(environment.build_arc()?)
    }

    pub(crate) fn config(&self, strategy: Strategy) -> SessionConfig {
        let (mut config, memory_bytes) = (SessionConfig::new(), self.memory_bytes(strategy));
        let options = config.options_mut();
        let execution = &mut options.execution;
        // Lance's plans and ours agree on names and types, but not on metadata.
        execution.skip_physical_aggregate_schema_check = true;
        // A repartition gives each spilled batch a file of its own. With two files open for more batches,
        // DataFusion 54 can wait for ever on the wrong one.
        execution.max_spill_file_size_bytes = 1;
        let affordable = (memory_bytes / MIN_PARTITION_BYTES).max(MIN_PARTITIONS);
        execution.target_partitions = execution.target_partitions.min(affordable);
        if strategy == Strategy::Frugal {
            execution.target_partitions = MIN_PARTITIONS;
            execution.batch_size = FRUGAL_BATCH_ROWS;
            options.optimizer.prefer_hash_join = false;
        }
        let for_merging = memory_bytes / execution.target_partitions / 16;
        execution.sort_spill_reservation_bytes =
            execution.sort_spill_reservation_bytes.min(for_merging);
        config
    }

    fn memory_bytes(&self, strategy: Strategy) -> usize {
        match strategy {
            Strategy::Fast => self.fair_bytes,
            Strategy::Frugal => self.max_bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;
    use std::time::Duration;

    use arrow::array::{ArrayRef, Int64Array, RecordBatch};
    use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, SpillMetrics};
    use datafusion::physical_plan::spill::{SpillManager, spill_pool};
    use futures::StreamExt;
    use tokio::time::timeout;

    use super::*;

    #[tokio::test]
    async fn batches_that_are_spilled_at_once_can_be_read_before_their_writers_end() {
        const WRITERS: usize = 8;
        let resources = Resources {
            fair_bytes: 1 << 20,
            max_bytes: 1 << 20,
            spill_bytes: 1 << 30,
        };
        let config = resources.config(Strategy::Fast);
        let file_bytes = config.options().execution.max_spill_file_size_bytes;
        let numbers: ArrayRef = Arc::new(Int64Array::from_iter_values(0..200_000));
        let batch = RecordBatch::try_from_iter([("n", numbers)]).unwrap();
        let metrics = SpillMetrics::new(&ExecutionPlanMetricsSet::new(), 0);
        let environment = resources
            .environment(resources.pool(Strategy::Fast))
            .unwrap();
        let files = SpillManager::new(environment, metrics, batch.schema());
        let (writer, mut reader) = spill_pool::channel(file_bytes, files.into());

        let start = Barrier::new(WRITERS);
        thread::scope(|scope| {
            for _ in 0..WRITERS {
                scope.spawn(|| {
                    start.wait();
                    writer.push_batch(&batch).unwrap();
                });
            }
        });
        for _ in 0..WRITERS {
            let read = timeout(Duration::from_secs(30), reader.next()).await;
            assert_eq!(read.unwrap().unwrap().unwrap(), batch);
        }
    }
}
