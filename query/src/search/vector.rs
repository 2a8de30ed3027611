//! The nearest rows. All distances are exact, so those of different levels compare.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, Float64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Float64Type, SchemaRef};
use futures::TryStreamExt;
use lance::dataset::scanner::Scanner;
use lance_linalg::distance::DistanceType;
use lance_table::format::IndexMetadata;
use memwal_schema::{IndexKind, vector_shape};
use memwal_storage::DerivedCache;
use memwal_table::ddl::find_field;
use memwal_table::snapshot::{Columns, Level, Location, RowStore};
use memwal_table::{Base, CellsId, distance_type, field_path, scan_columns};
use tokio_util::task::AbortOnDropHandle;

use super::ranking::{Best, Hit};
use super::request::is_flat;
use super::scope::{Scope, offer_found};
use super::{DISTANCE, Search};
use crate::error::invalid;
use crate::{Error, Result};

const DEFAULT_PROBES: usize = 20;
/// An index ranks by quantised vectors, so more than `k` of its hits are measured exactly.
const DEFAULT_REFINE_FACTOR: u16 = 4;
const MAX_REFINE_FACTOR: u16 = 100;

/// What one ranking is near to.
pub(super) struct VectorQuery {
    column: String,
    /// The numbers of a vector, or a list of vectors if the column has such lists.
    values: ArrayRef,
    metric: DistanceType,
}

pub(super) async fn queries(base: &Base, search: &Search) -> Result<Vec<VectorQuery>> {
    if !search.has_vector() {
        return Ok(Vec::new());
    }
    let column = search.column_for(base, IndexKind::Vector)?;
    let (_, field) = find_field(base, &column)?;
    let (number, length) =
        vector_shape(field).ok_or_else(|| invalid(format!("`{column}` is not a vector column")))?;
    let metric = match search.metric {
        Some(metric) => distance_type(metric),
        None if *number == DataType::UInt8 => DistanceType::Hamming,
        None => base.indexes().default_metric(&column).await?,
    };
    if (metric == DistanceType::Hamming) != (*number == DataType::UInt8) {
        return Err(invalid(
            "`hamming` is the distance of uint8 vectors, and of no others",
        ));
    }
    for vector in search.all_vectors() {
        check(vector, &column, length, metric)?;
    }
    let numbers = cast(
        &Float64Array::from_iter_values(search.all_vectors().flatten().copied()),
        number,
    )?;
    // In the column's type, a number may have overflowed or become zero.
    let rounded = cast(&numbers, &DataType::Float64)?;
    for vector in rounded
        .as_primitive::<Float64Type>()
        .values()
        .chunks(length.max(1))
    {
        check(vector, &column, length, metric)?;
    }
    let item = Field::new_list_field(number.clone(), true);
    let vectors = FixedSizeListArray::try_new(item.into(), length as i32, numbers, None)?;
    let queries = match field.data_type() {
        DataType::FixedSizeList(..) => vectors.iter().flatten().collect(),
        _ => vec![Arc::new(vectors) as ArrayRef],
    };
    let query = |values| VectorQuery {
        column: column.clone(),
        values,
        metric,
    };
    Ok(queries.into_iter().map(query).collect())
}

/// All vectors of a file, dead ones too. `None` if they are in memory anyway, or exceed `room_bytes`,
/// which they reduce.
async fn cached_vectors(
    cache: &DerivedCache,
    source: &RowStore,
    column: &SchemaRef,
    room_bytes: &mut usize,
) -> Result<Option<Arc<Vec<ArrayRef>>>> {
    let (RowStore::File(fragment), Some((number, length))) =
        (source, vector_shape(column.field(0)))
    else {
        return Ok(None);
    };
    let rows = fragment.metadata().physical_rows.unwrap_or(usize::MAX);
    let bytes = rows.saturating_mul(length * number.primitive_width().unwrap_or(1));
    if bytes > *room_bytes {
        return Ok(None);
    }
    *room_bytes -= bytes;
    let load = async {
        let batches = scan_columns(fragment, column).await?;
        Result::Ok((
            batches
                .map_ok(|batch| batch.column(0).clone())
                .try_collect()
                .await?,
            bytes,
        ))
    };
    cache
        .get_or_load(CellsId::cache_key(fragment, column.field(0)), load)
        .await
        .map(Some)
}

fn check(vector: &[f64], column: &str, length: usize, metric: DistanceType) -> Result<()> {
    // Distances are float32, whatever the column.
    if vector.len() != length || !vector.iter().all(|number| (*number as f32).is_finite()) {
        return Err(invalid(format!(
            "`vector` has {} numbers, but `{column}` takes {length} finite ones",
            vector.len()
        )));
    }
    match metric {
        DistanceType::Cosine if vector.iter().all(|number| *number == 0.0) => Err(invalid(
            "a zero `vector` has no cosine distance to anything",
        )),
        DistanceType::Hamming
            if vector
                .iter()
                .any(|number| f64::from(*number as u8) != *number) =>
        {
            Err(invalid(format!(
                "`{column}` takes whole numbers from 0 to 255"
            )))
        }
        _ => Ok(()),
    }
}

impl VectorQuery {
    pub(super) async fn search(
        &self,
        scope: &Scope<'_>,
        search: &Search,
        k: usize,
    ) -> Result<Vec<Hit>> {
        let (mut scanner, mut best) = (self.scanner(scope, search, k)?, Best::nearest(k));
        let mut levels = Vec::new();
        if !search.fast_search {
            levels.extend(scope.layers());
            // Lance would read the unindexed vectors from their files for each search.
            if let Some(segments) = self.usable_index(scope, search).await? {
                levels.extend(scope.fragments_outside(&segments));
                scanner.fast_search();
            }
        }
        // Lance's search runs on other threads, beside that of the levels.
        let mut indexed = None;
        if scope.snapshot.base.rows() > 0 {
            let search = async move { scanner.try_into_batch().await };
            indexed = Some(AbortOnDropHandle::new(tokio::spawn(search)));
            tokio::task::yield_now().await;
        }
        let mut room_bytes = scope.cache.allowance_bytes();
        for level in levels {
            self.search_level(scope, search, level, &mut room_bytes, &mut best)
                .await?;
        }
        if let Some(indexed) = indexed {
            offer_found(
                &indexed.await.map_err(|_| Error::Crashed)??,
                DISTANCE,
                &mut best,
            );
        }
        Ok(best.finish())
    }

    /// The segments of the index that Lance is sure to use, if it can be told to search nothing else. With
    /// a filter it cannot, since it would then also skip the rows that the filter's index lacks.
    async fn usable_index<'a>(
        &self,
        scope: &Scope<'a>,
        search: &Search,
    ) -> Result<Option<Vec<&'a IndexMetadata>>> {
        let base = &scope.snapshot.base;
        let has_overlays = base
            .dataset()
            .fragments()
            .iter()
            .any(|fragment| !fragment.overlays.is_empty());
        let (indexes, mut stored) = (base.indexes(), base.indexes().stored());
        stored.retain(|index| {
            index.kind() == Some(IndexKind::Vector) && indexes.column_of(index) == self.column
        });
        if search.exact
            || scope.has_filter()
            || has_overlays
            || stored.len() != 1
            || !is_flat(base, &self.column)
        {
            return Ok(None);
        }
        let is_usable = indexes.trained_metric(&self.column).await? == Some(self.metric);
        Ok(is_usable.then(|| indexes.live_segments(&self.column, IndexKind::Vector)))
    }

    async fn search_level(
        &self,
        scope: &Scope<'_>,
        search: &Search,
        level: Level,
        room_bytes: &mut usize,
        best: &mut Best,
    ) -> Result<()> {
        let (source, extent) = (scope.snapshot.source(level)?, scope.extent(level).await?);
        let passing = scope.passing(level, &self.column, &extent).await?;
        let is_wanted = |offset: u32, distance: f32| {
            search.lower_bound.is_none_or(|bound| distance >= bound)
                && search.upper_bound.is_none_or(|bound| distance < bound)
                && passing.as_ref().map_or_else(
                    || !extent.dead.contains(offset),
                    |passing| passing.contains(offset),
                )
        };
        let mut measure = |vectors: &ArrayRef, offsets: &mut dyn Iterator<Item = u32>| {
            let distances =
                self.metric.arrow_batch_func()(&self.values, vectors.as_fixed_size_list())?;
            for (row, (&distance, offset)) in distances.values().iter().zip(offsets).enumerate() {
                if best.may_take(distance) && vectors.is_valid(row) && is_wanted(offset, distance) {
                    best.offer(Location(level, offset), distance);
                }
            }
            Result::Ok(())
        };
        let column = Columns::named(
            &scope.snapshot.base,
            Some(std::slice::from_ref(&self.column)),
        )?
        .stored;
        if let Some(runs) = cached_vectors(&scope.cache, &source, &column, room_bytes).await? {
            let mut offsets = 0..;
            return runs
                .iter()
                .try_for_each(|vectors| measure(vectors, &mut offsets));
        }
        let mut chunks = source.scan(column, extent.clone());
        while let Some(chunk) = chunks.try_next().await? {
            if chunk.batch.num_rows() > 0 {
                measure(chunk.batch.column(0), &mut chunk.offsets())?;
            }
        }
        Ok(())
    }

    /// The search of the base table.
    pub(super) fn scanner(&self, scope: &Scope<'_>, search: &Search, k: usize) -> Result<Scanner> {
        let refine_factor = search.refine_factor.unwrap_or(DEFAULT_REFINE_FACTOR);
        if !(1..=MAX_REFINE_FACTOR).contains(&refine_factor) {
            return Err(invalid(format!(
                "`refine_factor` must be from 1 to {MAX_REFINE_FACTOR}"
            )));
        }
        let probes = search.nprobes.unwrap_or(DEFAULT_PROBES).max(1);
        let mut scanner = scope.scanner()?;
        scanner
            .prefilter(!search.postfilter || search.filter.is_none())
            .nearest(
                &field_path(&scope.snapshot.base, &self.column),
                &self.values,
                k,
            )?
            .distance_metric(self.metric)
            .distance_range(search.lower_bound, search.upper_bound)
            .use_index(!search.exact)
            .refine(refine_factor.into())
            .minimum_nprobes(
                search
                    .max_nprobes
                    .map_or(probes, |most| probes.min(most.max(1))),
            );
        if let Some(most) = search.max_nprobes {
            scanner.maximum_nprobes(most.max(1));
        }
        if let Some(ef) = search.ef {
            // A graph's search must keep at least the candidates that are refined.
            scanner.ef(usize::from(ef).max(k * usize::from(refine_factor)));
        }
        if search.fast_search {
            scanner.fast_search();
        }
        Ok(scanner)
    }
}
