//! Creates and drops the indexes of a table's definition, and catches up all that the table has.

mod plan;

use std::sync::Arc;

use lance::index::{DatasetIndexExt, DatasetIndexInternalExt};
use lance_index::metrics::NoOpMetricsCollector;
use lance_index::optimize::OptimizeOptions;
use lance_table::format::IndexMetadata;
use memwal_schema::{IndexDefinition, IndexKind, vector_shape};
use memwal_table::ddl::find_field;
use memwal_table::{
    Base, Error, Job, Result, StoredIndex, Table, VectorParams, field_path, lance_params,
    segment_covers,
};
use uuid::Uuid;

use crate::Effort;
use crate::slots::Slots;
use plan::Training;

/// Lance's sorts and shuffles spill at about this size.
const MAX_MEMORY_BYTES: u64 = 256 << 20;

enum Step {
    Drop,
    /// With the number of partitions, if it is a vector index.
    Build(IndexDefinition, usize),
    /// Builds a scalar index again with the parameters that it has stored.
    Rebuild(Uuid, String),
    /// With the number of rows that it reads.
    CatchUp(OptimizeOptions, usize),
}

/// One index that fails does not keep the others back. The first failure is returned.
pub(crate) async fn run(table: &Arc<Table>, effort: Effort, slots: &Slots) -> Result<()> {
    let base = effort.base_to_plan_on(table).await?;
    // Existing indexes go first, so that one is dropped before its replacement is built.
    let mut names: Vec<_> = base
        .indexes()
        .stored()
        .iter()
        .map(|index| index.name.to_owned())
        .collect();
    names.extend(base.indexes().missing().iter().map(|wanted| wanted.name()));
    drop(base);
    if names.is_empty() {
        return Ok(());
    }
    let mut outcome = Ok(());
    for name in names {
        let maintained = maintain(table, &name, effort, slots)
            .await
            .map_err(|error| match error.of_job() {
                Error::Storage(cause) => Error::Storage(cause.context(format!("index `{name}`"))),
                other => other,
            });
        outcome = outcome.and(maintained);
    }
    if !table.base().has_mem_wal_index() {
        return outcome;
    }
    let base = table.refresh().await?;
    // Lance records an index as caught up with the merges before the version that a commit read, and a
    // compaction's commit loses that record. An empty optimize restores it, and commits only if needed.
    let nothing = OptimizeOptions::append().index_names(Vec::new());
    outcome.and(perform(table, base, "", Step::CatchUp(nothing, 0)).await)
}

async fn maintain(table: &Arc<Table>, name: &str, effort: Effort, slots: &Slots) -> Result<()> {
    let base = table.refresh().await?;
    let Some(step) = next_step(&base, name, effort).await? else {
        return Ok(());
    };
    let rows = match step {
        Step::Drop => 0,
        Step::Build(..) | Step::Rebuild(..) => base.rows(),
        Step::CatchUp(_, rows) => rows,
    };
    let input_bytes = (rows * base.row_bytes()) as u64;
    let _slot = slots.take(input_bytes, MAX_MEMORY_BYTES).await;
    perform(table, base, name, step).await
}

async fn next_step(base: &Base, name: &str, effort: Effort) -> Result<Option<Step>> {
    let stored = base
        .indexes()
        .stored()
        .into_iter()
        .find(|index| index.name == name);
    if let Some(index) = stored.as_ref().filter(|_| effort == Effort::Purge) {
        return rebuild_step(base, index).await.map(Some);
    }
    let Some(wanted) = base.indexes().definition(name) else {
        return Ok(match stored {
            Some(index) if index.is_unnamed() => Some(Step::Drop),
            Some(index) => catch_up(base, &index, effort),
            None => None,
        });
    };
    if find_field(base, &wanted.column).is_err() {
        return Ok(None);
    }
    if wanted.kind.is_vector() {
        return vector_step(base, wanted, stored, effort).await;
    }
    Ok(match stored {
        Some(index) => catch_up(base, &index, effort),
        None => Some(Step::Build(wanted.clone(), 0)),
    })
}

/// Taking a row out of an index leaves its words, values or centroids there. Only a new index has none.
async fn rebuild_step(base: &Base, index: &StoredIndex<'_>) -> Result<Step> {
    Ok(
        match (base.indexes().definition(index.name), index.segments.last()) {
            (Some(wanted), _) if wanted.kind.is_vector() => {
                let training = vector_step(base, wanted, None, Effort::Purge).await?;
                training.unwrap_or(Step::Drop)
            }
            (Some(wanted), _) => Step::Build(wanted.clone(), 0),
            (None, Some(_)) if index.kind() == Some(IndexKind::Vector) && !index.is_unnamed() => {
                Step::CatchUp(
                    OptimizeOptions::retrain().index_names(vec![index.name.into()]),
                    base.rows(),
                )
            }
            (None, Some(segment)) if !index.is_unnamed() => Step::Rebuild(
                segment.uuid,
                field_path(base, &base.indexes().column_of(index)),
            ),
            (None, _) => Step::Drop,
        },
    )
}

async fn vector_step(
    base: &Base,
    wanted: &IndexDefinition,
    stored: Option<StoredIndex<'_>>,
    effort: Effort,
) -> Result<Option<Step>> {
    let (dataset, column) = (base.dataset(), field_path(base, &wanted.column));
    let training = Training::new(wanted.kind, &VectorParams::of(wanted)?);
    // An index with no live rows counts as untrained, or Lance would retrain it with its own defaults.
    let mut segments = stored.iter().flat_map(|index| &index.segments);
    let mut partitions = None;
    if let Some(live) = segments.find(|segment| live_rows_in(base, segment) > 0) {
        let index = dataset.open_vector_index(&column, &live.uuid, &NoOpMetricsCollector);
        partitions = Some(index.await?.total_partitions());
    }
    let trained = partitions.and(stored);
    let step = trained
        .as_ref()
        .and_then(|index| catch_up(base, index, effort));
    // When every row is read anyway, a model that was trained on few rows is replaced.
    let is_rough = matches!(step, Some(Step::CatchUp(_, rows)) if rows == base.rows())
        && trained.is_some_and(|index| {
            training.is_rough(base.rows_in(|fragment| index.covers(fragment)))
        });
    let partitions = partitions.filter(|_| !is_rough);
    if training.is_due(partitions, base.rows()) {
        let (path, _) = find_field(base, &wanted.column)?;
        let has_vector = format!("`{}` IS NOT NULL", path.0.join("`.`"));
        let vectors = dataset.count_rows(Some(has_vector)).await?;
        if training.is_due(partitions, vectors) {
            return Ok(Some(Step::Build(
                wanted.clone(),
                training.partitions(vectors),
            )));
        }
    }
    Ok(step)
}

fn live_rows_in(base: &Base, segment: &IndexMetadata) -> usize {
    base.rows_in(|fragment| segment_covers(segment, fragment))
}

fn catch_up(base: &Base, index: &StoredIndex<'_>, effort: Effort) -> Option<Step> {
    let segments = || index.segments.iter();
    let segment_rows: Vec<_> = segments()
        .map(|segment| live_rows_in(base, segment))
        .collect();
    let unindexed_rows = base.rows_in(|fragment| !index.covers(fragment));
    let count = plan::segments_to_fold(&segment_rows, unindexed_rows, effort)?;
    // An updated row keeps its stable id, and only a fold takes its old entry out of a segment
    // that holds ids. Lance would otherwise find the row by its old value too.
    let holds_ids =
        base.has_stable_row_ids() && !segments().all(|segment| segment.results_are_row_addrs());
    let count = if holds_ids { segment_rows.len() } else { count };
    let mut options = OptimizeOptions::merge(count).index_names(vec![index.name.into()]);
    // We cannot know how another program's vector index was meant to be trained, so Lance
    // splits its overgrown partitions instead.
    options.enable_partition_rebalancing = base.indexes().definition(index.name).is_none()
        && index.kind() == Some(IndexKind::Vector)
        && count == segment_rows.len();
    let folded_rows: usize = segment_rows.iter().rev().take(count).sum();
    Some(Step::CatchUp(options, unindexed_rows + folded_rows))
}

async fn perform(table: &Arc<Table>, base: Arc<Base>, name: &str, step: Step) -> Result<()> {
    let mut job = Job::begin(table, base).await?;
    let outcome = async {
        match step {
            Step::Drop => Ok(job.dataset().drop_index(name).await?),
            Step::Build(wanted, partitions) => build(&mut job, &wanted, partitions).await,
            Step::Rebuild(segment, column) => rebuild(&mut job, name, &segment, &column).await,
            Step::CatchUp(options, _) => Ok(job.dataset().optimize_indices(&options).await?),
        }
    };
    let outcome = outcome.await;
    job.finish(outcome).await
}

async fn rebuild(job: &mut Job, name: &str, segment: &Uuid, column: &str) -> Result<()> {
    let old = job
        .dataset()
        .open_scalar_index(column, segment, &NoOpMetricsCollector)
        .await?;
    let (kind, parameters) = (old.index_type(), old.derive_index_params()?);
    job.dataset()
        .create_index(&[column], kind, Some(name.into()), &parameters, true)
        .await?;
    Ok(())
}

async fn build(job: &mut Job, wanted: &IndexDefinition, partitions: usize) -> Result<()> {
    let (_, field) = find_field(job.base(), &wanted.column)?;
    let dimension = vector_shape(field).map_or(0, |(_, length)| length);
    let (kind, parameters) = lance_params(wanted, partitions, dimension)?;
    let (column, name) = (field_path(job.base(), &wanted.column), Some(wanted.name()));
    job.dataset()
        .create_index(&[&column], kind, name, parameters.as_ref(), true)
        .await?;
    Ok(())
}
