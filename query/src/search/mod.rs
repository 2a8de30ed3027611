//! Vector, full-text and hybrid search.
//!
//! Each half ranks locations in a snapshot: Lance's indexes do that for the rows they cover, and a
//! scan for the rest. Only the rows of the final answer are fetched.

mod ranking;
mod scope;
mod text;
mod vector;

use std::sync::Arc;

use arrow::array::{ArrayRef, Float32Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema};
use futures::StreamExt;
use memwal_schema::{IndexKind, Metric};
use memwal_table::Base;
use memwal_table::snapshot::{At, Columns, TableReader};
use serde::Deserialize;

use crate::error::invalid;
use crate::lookup::fetch_all;
use crate::worker::Workers;
use crate::{Queries, Result, Rows, filter};
use scope::Scope;

const DEFAULT_K: usize = 10;
const MAX_K: usize = 10_000;
/// A row that neither half ranks first can still be the best of both.
const HYBRID_DEPTH_FACTOR: usize = 4;

#[derive(Clone, Debug, Default, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Search {
    pub vector: Option<Vec<f64>>,
    pub text: Option<String>,
    /// The column to search, where the table has more than one that fits.
    pub column: Option<String>,
    /// For a hybrid search in which `column` names the vector column.
    pub text_column: Option<String>,
    pub k: Option<usize>,
    /// An SQL condition, applied before the top `k` are chosen.
    pub filter: Option<String>,
    pub columns: Option<Vec<String>>,
    /// By default that of the column's index, or else `l2`.
    pub metric: Option<Metric>,
    /// The least number of a vector index's partitions to search.
    pub nprobes: Option<usize>,
    /// This many times `k` of a vector index's hits are measured exactly.
    pub refine_factor: Option<u16>,
    /// Measures every row, and uses no vector index.
    pub exact: bool,
}

impl Queries {
    /// Pass the future to [`crate::Runner::run`]. The best rows come first, with `_distance` for a vector search
    /// and `_score` for the others.
    pub fn search(
        &self,
        reader: Arc<TableReader>,
        search: Search,
        at: At,
    ) -> impl Future<Output = Result<Rows>> + Send + use<> {
        let workers = self.workers.clone();
        async move { run(&reader, &workers, search, at).await }
    }
}

async fn run(reader: &TableReader, workers: &Arc<Workers>, search: Search, at: At) -> Result<Rows> {
    let k = search.k.unwrap_or(DEFAULT_K);
    if !(1..=MAX_K).contains(&k) {
        return Err(invalid(format!("`k` must be from 1 to {MAX_K}")));
    }
    let snapshot = reader.snapshot(at).await?;
    let columns = Columns::named(&snapshot.base, search.columns.as_deref())?;
    let filter = match &search.filter {
        Some(text) => {
            Some(filter::plan(workers, text, &Columns::all(&snapshot.base)?.plain).await?)
        }
        None => None,
    };
    let scope = Scope::new(&snapshot, filter).await?;
    let (measure, mut hits) = match (&search.vector, &search.text) {
        (None, None) => return Err(invalid("give `vector`, `text` or both")),
        (Some(_), None) => ("_distance", vector::search(&scope, &search, k).await?),
        (None, Some(text)) => {
            let column = search.column_for(&snapshot.base, IndexKind::Fts)?;
            ("_score", text::search(&scope, &column, text, k).await?)
        }
        (Some(_), Some(text)) => {
            let column = search.column_for(&snapshot.base, IndexKind::Fts)?;
            let depth = k * HYBRID_DEPTH_FACTOR;
            let by_vector = vector::search(&scope, &search, depth).await?;
            let by_text = text::search(&scope, &column, text, depth).await?;
            ("_score", ranking::fuse(&[by_vector, by_text]))
        }
    };
    drop(scope);
    hits.truncate(k);

    let mut fields = columns.plain.fields().to_vec();
    fields.push(Field::new(measure, DataType::Float32, false).into());
    let schema = Arc::new(Schema::new(fields));
    let measures = Float32Array::from_iter_values(hits.iter().map(|hit| hit.measure));
    let with_measure = schema.clone();
    let locations = hits.iter().map(|hit| hit.location).collect();
    let batches = fetch_all(snapshot.into(), columns, locations).map(move |fetched| {
        let (first, rows) = fetched?;
        let measures: ArrayRef = Arc::new(measures.slice(first, rows.num_rows()));
        let arrays = [rows.columns(), &[measures]].concat();
        Ok(RecordBatch::try_new(with_measure.clone(), arrays)?)
    });
    Ok(Rows::new(schema, batches))
}

impl Search {
    /// The column that was named; or the only one with such an index; or the only one of its type.
    fn column_for(&self, base: &Base, kind: IndexKind) -> Result<String> {
        let all = base.layout().columns();
        let fits = |name: &str| {
            all.field_with_name(name)
                .is_ok_and(|field| kind.works_on(field.data_type()))
        };
        let (what, text_column) = match kind {
            IndexKind::Fts => ("string", self.text_column.as_deref()),
            _ => ("vector", None),
        };
        let is_hybrid = self.vector.is_some() && self.text.is_some();
        // In a hybrid search, `column` may be meant for the other half.
        let applies = |name: &&str| !is_hybrid || fits(name) || all.field_with_name(name).is_err();
        if let Some(name) = text_column.or(self.column.as_deref().filter(applies)) {
            if !fits(name) {
                return Err(invalid(format!("there is no {what} column `{name}`")));
            }
            return Ok(name.into());
        }
        let mut indexes = base.index_status();
        indexes.retain(|index| index.kind == Some(kind) && fits(&index.column));
        let mut candidates: Vec<_> = indexes.into_iter().map(|index| index.column).collect();
        candidates.dedup();
        if candidates.is_empty() {
            let names = all.fields().iter().map(|field| field.name());
            candidates.extend(names.filter(|name| fits(name)).cloned());
        }
        match candidates.as_slice() {
            [only] => Ok(only.clone()),
            [] => Err(invalid(format!("it has no {what} column to search"))),
            several => Err(invalid(format!(
                "name the {what} column to search: one of {several:?}"
            ))),
        }
    }
}
