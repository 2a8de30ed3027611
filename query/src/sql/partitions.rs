//! The parts of a table's scan that memwal reads itself, and not Lance's scanner.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::filter::batch_filter;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion::physical_plan::{ExecutionPlan, PhysicalExpr};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use memwal_table::snapshot::{Columns, MaskedLayer, Snapshot};

use crate::lookup::fetch_all;
use crate::search::scope::locations;
use crate::{Error, Result};

/// The live rows of some layers.
#[derive(Clone, Debug)]
pub(super) struct Layers {
    pub(super) snapshot: Arc<Snapshot>,
    pub(super) layers: Vec<MaskedLayer>,
    pub(super) columns: Columns,
    /// Over the stored form. The blobs of the rows that fail it are not loaded.
    pub(super) filter: Option<Arc<dyn PhysicalExpr>>,
}

impl PartitionStream for Layers {
    fn schema(&self) -> &SchemaRef {
        &self.columns.plain
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let Self {
            snapshot,
            layers,
            columns,
            filter,
        } = self.clone();
        let stored = columns.stored.clone();
        let chunks = stream::iter(layers)
            .flat_map(move |layer| layer.source.scan(stored.clone(), layer.extent));
        let loading = chunks.map(move |chunk| {
            let mut rows = chunk?.batch;
            if let Some(filter) = &filter {
                rows = batch_filter(&rows, filter)?;
            }
            Result::Ok(columns.to_plain(&snapshot.base, rows).map_err(Error::from))
        });
        sendable(self.schema(), loading.try_flatten())
    }
}

/// The rows of the base table whose addresses one partition of a plan gives. Scans of blobs take this way.
#[derive(Clone, Debug)]
pub(super) struct Fetched {
    pub(super) snapshot: Arc<Snapshot>,
    pub(super) addresses: Arc<dyn ExecutionPlan>,
    pub(super) partition: usize,
    pub(super) columns: Columns,
}

impl PartitionStream for Fetched {
    fn schema(&self) -> &SchemaRef {
        &self.columns.plain
    }

    fn execute(&self, task: Arc<TaskContext>) -> SendableRecordBatchStream {
        let Self {
            snapshot,
            addresses,
            partition,
            columns,
        } = self.clone();
        let found = stream::iter([addresses.execute(partition, task)]).try_flatten();
        let fetching = found.map_err(Error::from).map_ok(move |found| {
            let locations = locations(&found).collect();
            fetch_all(snapshot.clone(), columns.clone(), locations).map_ok(|(_, rows)| rows)
        });
        sendable(self.schema(), fetching.try_flatten())
    }
}

fn sendable(
    schema: &SchemaRef,
    batches: impl Stream<Item = Result<RecordBatch>> + Send + 'static,
) -> SendableRecordBatchStream {
    Box::pin(RecordBatchStreamAdapter::new(
        schema.clone(),
        batches.map_err(Into::into),
    ))
}
