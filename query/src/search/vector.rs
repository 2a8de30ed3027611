//! The nearest rows. All distances are exact, so those of different levels compare.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, Float64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field};
use futures::TryStreamExt;
use lance::dataset::scanner::Scanner;
use lance_linalg::distance::DistanceType;
use memwal_schema::{IndexKind, vector_shape};
use memwal_table::ddl::find_field;
use memwal_table::{Base, distance_type, field_path};

use super::ranking::{Best, Hit};
use super::scope::{Scope, offer_found};
use super::{DISTANCE, Search};
use crate::Result;
use crate::error::invalid;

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
        let (scanner, mut best) = (self.scanner(scope, search, k)?, Best::nearest(k));
        if scope.snapshot.base.rows() > 0 {
            offer_found(&scanner, DISTANCE, &mut best).await?;
        }
        let is_in_range = |distance: f32| {
            search.lower_bound.is_none_or(|bound| distance >= bound)
                && search.upper_bound.is_none_or(|bound| distance < bound)
        };
        for level in scope.layers().filter(|_| !search.fast_search) {
            let mut chunks = scope.scan(level, &self.column).await?;
            while let Some(chunk) = chunks.try_next().await? {
                let distances = self.metric.arrow_batch_func()(
                    &self.values,
                    chunk.values.as_fixed_size_list(),
                )?;
                for row in 0..distances.len() {
                    if chunk.values.is_valid(row)
                        && chunk.passes(row)
                        && is_in_range(distances.value(row))
                    {
                        best.offer(chunk.locations[row], distances.value(row));
                    }
                }
            }
        }
        Ok(best.finish())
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
