//! Vector, full-text and hybrid search.
//!
//! Each half ranks locations in a snapshot: Lance's indexes do that for the rows they cover, and we
//! do for the rest, from what is cached of them. Only the rows of the final answer are fetched. A search that only Lance can make,
//! such as for a phrase, is made on a version, which has no other levels.

mod bm25;
mod explain;
mod fresh_text;
mod postings;
mod ranking;
mod request;
pub(crate) mod scope;
mod text;
mod vector;

use std::sync::Arc;

use arrow::array::{ArrayRef, Float32Array, Int32Array};
use arrow::datatypes::{DataType, Field};
use memwal_table::snapshot::{At, TableReader};

use crate::error::invalid;
use crate::output::QUERY_INDEX;
use crate::worker::Workers;
use crate::{Result, Rows};
use ranking::Hit;
use scope::Scope;

pub(crate) use explain::explain;
pub use explain::{Explain, Read};
pub use request::Search;

const DEFAULT_K: usize = 10;
/// The most rows that a search finds, for all its vectors together.
const MAX_K: usize = 10_000;
/// A row that neither half ranks first can still be the best of both.
const HYBRID_DEPTH_FACTOR: usize = 4;
const DISTANCE: &str = "_distance";
const SCORE: &str = "_score";

pub(crate) async fn run(
    workers: &Arc<Workers>,
    reader: &TableReader,
    search: Search,
    at: At,
) -> Result<Rows> {
    let depth = depth(&search)?;
    let snapshot = reader.snapshot(at).await?;
    search.check_model(&snapshot.base)?;
    let scope = Scope::new(workers, reader, &snapshot, search.filter.as_deref()).await?;
    let mut rankings = rank(&scope, &search, depth).await?;
    drop(scope);

    let measure = if search.has_text() { SCORE } else { DISTANCE };
    let mut fields = vec![Field::new(measure, DataType::Float32, true)];
    if search.order_by.is_empty() {
        for hits in &mut rankings {
            hits.drain(..search.offset.min(hits.len()));
        }
    }
    let hits = || rankings.iter().flatten();
    let mut added: Vec<ArrayRef> = vec![Arc::new(Float32Array::from_iter_values(
        hits().map(|hit| hit.measure),
    ))];
    let output = search.output();
    if rankings.len() > 1 {
        let columns = snapshot.base.layout().plain();
        if columns.field_with_name(QUERY_INDEX).is_ok() && output.may_read(QUERY_INDEX) {
            return Err(invalid(format!(
                "a search for several vectors adds `{QUERY_INDEX}`, and the table has a column of that name; select only other columns, or search for one vector at a time"
            )));
        }
        let indices = (0..)
            .zip(&rankings)
            .flat_map(|(index, hits)| vec![index; hits.len()]);
        fields.push(Field::new(QUERY_INDEX, DataType::Int32, false));
        added.push(Arc::new(Int32Array::from_iter_values(indices)));
    }
    let output = output.plan(workers, &snapshot.base, &fields).await?;
    let locations = hits().map(|hit| hit.location).collect();
    let batches = output
        .input
        .fetch(snapshot.into(), locations, added)
        .await?;
    output.apply(batches)
}

/// How many rows each ranking needs.
fn depth(search: &Search) -> Result<usize> {
    let k = search.limit.or(search.k).unwrap_or(DEFAULT_K);
    match k.saturating_add(search.offset) {
        depth if search.limit.is_some() => Ok(depth.clamp(1, MAX_K + 1)),
        depth if k > 0 && depth <= MAX_K => Ok(depth),
        _ => Err(invalid(format!("`k` must be from 1 to {MAX_K}"))),
    }
}

/// One ranking for each query vector, or else a single one.
async fn rank(scope: &Scope<'_>, search: &Search, depth: usize) -> Result<Vec<Vec<Hit>>> {
    if !search.has_vector() && !search.has_text() {
        return Err(invalid("give `vector`, `text` or both"));
    }
    let is_hybrid = search.has_vector() && search.has_text();
    let half_depth = depth * if is_hybrid { HYBRID_DEPTH_FACTOR } else { 1 };
    let by_text = match search.has_text() {
        true => Some(text::search(scope, search, half_depth).await?),
        false => None,
    };
    let (mut rankings, mut found) = (Vec::new(), 0);
    let mut add = |mut hits: Vec<Hit>| {
        hits.truncate(depth);
        found += hits.len();
        rankings.push(hits);
        match found > MAX_K {
            true => Err(invalid(format!(
                "it finds more than {MAX_K} rows; ask for fewer"
            ))),
            false => Ok(()),
        }
    };
    if !search.has_vector() {
        add(by_text.clone().unwrap_or_default())?;
    }
    for query in vector::queries(&scope.snapshot.base, search).await? {
        let nearest = query.search(scope, search, half_depth).await?;
        add(match &by_text {
            Some(by_text) => ranking::fuse(&[nearest, by_text.clone()]),
            None => nearest,
        })?;
    }
    Ok(rankings)
}
