//! The nearest rows. All distances are exact, so those of different levels compare.

use arrow::array::{Array, AsArray, Float64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float32Type};
use futures::TryStreamExt;
use lance::index::DatasetIndexInternalExt;
use lance_index::metrics::NoOpMetricsCollector;
use lance_linalg::distance::DistanceType;
use memwal_schema::IndexKind;
use memwal_table::{Base, column_path, distance_type};

use super::Search;
use super::ranking::{Best, Hit};
use super::scope::{Scope, locations};
use crate::Result;
use crate::error::invalid;

const DEFAULT_PROBES: usize = 20;
/// An index ranks by quantised vectors, so more than `k` of its hits are measured exactly.
const DEFAULT_REFINE_FACTOR: u16 = 4;
const MAX_REFINE_FACTOR: u16 = 100;

pub(super) async fn search(scope: &Scope<'_>, search: &Search, k: usize) -> Result<Vec<Hit>> {
    let base = &scope.snapshot.base;
    let column = search.column_for(base, IndexKind::Vector)?;
    let query = search.vector.clone().unwrap_or_default();
    let field = base.layout().columns().field_with_name(&column)?;
    let DataType::FixedSizeList(item, length) = field.data_type() else {
        return Err(invalid(format!("`{column}` is not a vector column")));
    };
    // Distances are float32, whatever the column.
    if query.len() != *length as usize || !query.iter().all(|number| (*number as f32).is_finite()) {
        return Err(invalid(format!(
            "`vector` has {} numbers, but `{column}` takes {length} finite ones",
            query.len()
        )));
    }
    let refine_factor = search.refine_factor.unwrap_or(DEFAULT_REFINE_FACTOR);
    if !(1..=MAX_REFINE_FACTOR).contains(&refine_factor) {
        return Err(invalid(format!(
            "`refine_factor` must be from 1 to {MAX_REFINE_FACTOR}"
        )));
    }
    let metric = match search.metric {
        Some(metric) => distance_type(metric),
        None => default_metric(base, &column).await?,
    };
    if metric == DistanceType::Cosine && query.iter().all(|number| *number == 0.0) {
        return Err(invalid(
            "a zero `vector` has no cosine distance to anything",
        ));
    }
    let query = cast(&Float64Array::from(query), item.data_type())?;
    let mut best = Best::nearest(k);

    if base.rows() > 0 {
        let mut scanner = scope.scanner()?;
        scanner
            .nearest(&column_path(&column), &query, k)?
            .distance_metric(metric)
            .use_index(!search.exact)
            .refine(refine_factor.into())
            .minimum_nprobes(search.nprobes.unwrap_or(DEFAULT_PROBES).max(1));
        let found = scanner.try_into_batch().await?;
        let distances = found["_distance"].as_primitive::<Float32Type>();
        for (location, distance) in locations(&found).zip(distances) {
            best.offer(location, distance.unwrap_or(f32::NAN));
        }
    }
    for level in scope.layers() {
        let mut chunks = scope.scan(level, &column).await?;
        while let Some(chunk) = chunks.try_next().await? {
            let distances = metric.arrow_batch_func()(&query, chunk.values.as_fixed_size_list())?;
            for row in 0..distances.len() {
                if chunk.values.is_valid(row) && chunk.passes(row) {
                    best.offer(chunk.locations[row], distances.value(row));
                }
            }
        }
    }
    Ok(best.finish())
}

/// The definition decides even while its index is not trained yet.
async fn default_metric(base: &Base, column: &str) -> Result<DistanceType> {
    let mut declared = base.settings().indexes.iter();
    if let Some(index) =
        declared.find(|index| index.kind == IndexKind::Vector && index.column == column)
    {
        return Ok(distance_type(index.metric.unwrap_or_default()));
    }
    let segments = base.live_segments(column, IndexKind::Vector);
    let Some(segment) = segments.first() else {
        return Ok(DistanceType::L2);
    };
    let (dataset, path) = (base.dataset(), column_path(column));
    let index = dataset.open_vector_index(&path, &segment.uuid, &NoOpMetricsCollector);
    Ok(index.await?.metric_type())
}
