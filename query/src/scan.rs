//! The rows that pass a filter, as they come.

use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::prelude::{SessionContext, ident};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use memwal_table::Base;
use memwal_table::snapshot::{At, Columns, Snapshot, TableReader};

use crate::output::Input;
use crate::search::scope::{Scope, locations};
use crate::sql::SnapshotTable;
use crate::worker::Workers;
use crate::{Error, Output, Result, Rows, filter, row_ids};

#[derive(Clone, Debug, Default)]
pub struct Scan {
    /// As in a [search](crate::Search::filter).
    pub filter: Option<String>,
    pub output: Output,
}

impl Scan {
    /// A scan of some columns.
    pub fn of(columns: Vec<String>, filter: Option<String>) -> Self {
        let output = Output {
            columns: Some(columns),
            ..Output::default()
        };
        Self { filter, output }
    }

    /// Whether it can read only the base table. To be fresh, it must then read the version that a sync gives.
    pub fn needs_version(&self, base: &Base) -> bool {
        self.output.needs_version(base) || self.filter.as_deref().is_some_and(row_ids::are_named_in)
    }
}

pub(crate) async fn run(
    workers: &Arc<Workers>,
    reader: &TableReader,
    scan: Scan,
    at: At,
) -> Result<Rows> {
    let snapshot = reader.snapshot(at).await?;
    let output = scan.output.plan(workers, &snapshot.base, &[]).await?;
    let (filter, input) = (scan.filter.as_deref(), output.input.clone());
    output.apply(match scan.needs_version(&snapshot.base) {
        true => scan_base(workers, reader, snapshot, filter, input).await?,
        false => scan_levels(workers, snapshot, filter, input).await?,
    })
}

async fn scan_levels(
    workers: &Arc<Workers>,
    snapshot: Snapshot,
    filter: Option<&str>,
    input: Input,
) -> Result<BoxStream<'static, Result<RecordBatch>>> {
    let all = Columns::all(&snapshot.base)?.plain;
    let table = Arc::new(SnapshotTable::new(snapshot)?);
    let context = SessionContext::new_with_state(workers.session.clone());
    let mut frame = context.read_table(table.clone())?;
    if let Some(text) = filter {
        frame = frame.filter(filter::plan(workers, text, &all).await?)?;
    }
    let frame = frame.select(
        input
            .columns
            .plain
            .fields()
            .iter()
            .map(|field| ident(field.name())),
    )?;
    let (plan, task) = (frame.create_physical_plan().await?, context.task_ctx());
    let partitions = 0..plan.properties().partitioning.partition_count();
    let batches = stream::iter(partitions).map(move |partition| {
        // The snapshot keeps its files for as long as the stream lives.
        let _ = &table;
        plan.execute(partition, task.clone())
    });
    Ok(batches.try_flatten().map_err(Error::from).boxed())
}

/// Lance finds the rows' addresses, since only it can evaluate a filter on row ids.
async fn scan_base(
    workers: &Arc<Workers>,
    reader: &TableReader,
    snapshot: Snapshot,
    filter: Option<&str>,
    input: Input,
) -> Result<BoxStream<'static, Result<RecordBatch>>> {
    let scanner = Scope::new(workers, reader, &snapshot, filter)
        .await?
        .scanner()?;
    let (addresses, snapshot) = (scanner.try_into_stream().await?, Arc::new(snapshot));
    let batches = addresses.map_err(Error::from).and_then(move |found| {
        let (input, snapshot) = (input.clone(), snapshot.clone());
        async move {
            input
                .fetch(snapshot, locations(&found).collect(), Vec::new())
                .await
        }
    });
    Ok(batches.try_flatten().boxed())
}
