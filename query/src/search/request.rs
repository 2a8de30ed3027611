//! What a search asks for, and which columns it is about. There is no I/O here.

use std::collections::BTreeMap;

use arrow::datatypes::{DataType, Field};
use memwal_schema::{FieldPath, IndexKind, Metric, vector_shape};
use memwal_table::{Base, EmbeddedColumn, Error as TableError};
use serde::Deserialize;
use serde_json::Value;

use crate::error::invalid;
use crate::{Ordering, Output, Result, row_ids};

#[derive(Clone, Debug, Default, Deserialize, schemars::JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Search {
    pub vector: Option<Vec<f64>>,
    /// Each is searched for on its own. On a column that holds a list of vectors, they are one query.
    pub vectors: Vec<Vec<f64>>,
    /// In place of `vector`, a text that is embedded with the column's provider.
    pub query: Option<String>,
    pub text: Option<String>,
    /// In place of `text`, one of Lance's queries: `match`, `phrase`, `boolean`, `boost` or `multi_match`.
    pub text_query: Option<Value>,
    /// The column to search, where the table has more than one that fits.
    pub column: Option<String>,
    /// For a hybrid search in which `column` names the vector column.
    pub text_column: Option<String>,
    pub k: Option<usize>,
    /// In place of `k`, any number. The search fails only if it finds more rows than `k` may be.
    #[serde(skip)]
    pub limit: Option<usize>,
    /// The best rows to leave out before those `k`.
    pub offset: usize,
    /// An SQL condition, applied before the top `k` are chosen.
    pub filter: Option<String>,
    /// Applies `filter` after the top `k` are chosen instead.
    pub postfilter: bool,
    pub columns: Option<Vec<String>>,
    /// Further columns by their names, each computed by an SQL expression.
    pub select: BTreeMap<String, String>,
    pub with_row_id: bool,
    /// See [`Output::describes_blobs`].
    #[serde(skip)]
    pub describes_blobs: bool,
    /// The order in which to return the rows that were found. By default the best come first.
    pub order_by: Vec<Ordering>,
    /// By default that of the column's index, or else `l2`.
    pub metric: Option<Metric>,
    /// Leaves out the rows that are nearer than this.
    pub lower_bound: Option<f32>,
    /// Leaves out the rows that are this far or further.
    pub upper_bound: Option<f32>,
    /// The least number of a vector index's partitions to search.
    pub nprobes: Option<usize>,
    pub max_nprobes: Option<usize>,
    /// The candidates that a search of an HNSW graph keeps.
    pub ef: Option<u16>,
    /// This many times `k` of a vector index's hits are measured exactly.
    pub refine_factor: Option<u16>,
    /// Measures every row, and uses no vector index.
    pub exact: bool,
    /// Searches only the rows that the index covers.
    pub fast_search: bool,
    /// The model that has made `vector` from `query`.
    #[serde(skip)]
    pub model: Option<String>,
}

impl Search {
    /// Whether it can read only the base table. To be fresh, it must then read the version that a sync gives.
    pub fn needs_version(&self, base: &Base) -> bool {
        let reads_base = self.output().needs_version(base)
            || self.filter.as_deref().is_some_and(row_ids::are_named_in);
        let is_nested = |kind| {
            self.column_for(base, kind)
                .is_ok_and(|column| !is_flat(base, &column))
        };
        let needs_lance = self.text_query.is_some()
            || (self.postfilter && self.filter.is_some())
            || (self.has_vector() && is_nested(IndexKind::Vector))
            || (self.text.is_some() && is_nested(IndexKind::Fts));
        reads_base || (needs_lance && !self.fast_search)
    }

    /// The column that `query` is for: the one that was named, or the only embedded one.
    pub fn embedded_column(&self, base: &Base) -> Result<EmbeddedColumn> {
        if self.has_vector() {
            return Err(invalid("give either `query` or a vector"));
        }
        let mut columns = EmbeddedColumn::all(base);
        // In a hybrid search, `column` may be meant for the other half.
        let is_text = |name: &str| {
            self.has_text()
                && base
                    .column(name)
                    .is_ok_and(|field| IndexKind::Fts.works_on(field))
        };
        if let Some(name) = self.column.as_deref().filter(|name| !is_text(name)) {
            columns.retain(|column| column.name() == name);
        }
        match (columns.pop(), columns.is_empty()) {
            (Some(only), true) => Ok(only),
            (Some(_), false) => Err(invalid("name the embedded column to search")),
            (None, _) => Err(invalid(
                "`query` needs a column with `embed`; to search by words, give `text`",
            )),
        }
    }

    /// Fails if the vectors of `base` are of another model than that of the query.
    pub(super) fn check_model(&self, base: &Base) -> Result<()> {
        let columns = EmbeddedColumn::all(base);
        let column = columns
            .iter()
            .find(|column| Some(column.name()) == self.column.as_deref());
        match (column.and_then(EmbeddedColumn::model), &self.model) {
            (Some(stored), Some(asked)) if stored != asked => Err(TableError::Conflict(format!(
                "the column has vectors of the model `{stored}`, but its provider has `{asked}`"
            ))
            .into()),
            _ => Ok(()),
        }
    }

    /// Searches `column` for the vector that `model` has given `query`.
    pub fn set_embedded_query(&mut self, column: &EmbeddedColumn, model: &str, vector: &[f32]) {
        self.model = Some(model.into());
        self.vector = Some(vector.iter().copied().map(f64::from).collect());
        let named = self.column.replace(column.name().into());
        self.text_column = self
            .text_column
            .take()
            .or(named.filter(|name| name != column.name()));
    }

    pub(super) fn output(&self) -> Output {
        Output {
            columns: self.columns.clone(),
            expressions: self.select.clone().into_iter().collect(),
            with_row_id: self.with_row_id,
            describes_blobs: self.describes_blobs,
            order_by: self.order_by.clone(),
            // Without an order, each ranking leaves out its own first rows.
            offset: if self.order_by.is_empty() {
                0
            } else {
                self.offset
            },
            limit: self.limit.filter(|limit| *limit == 0),
        }
    }

    pub(super) fn has_vector(&self) -> bool {
        self.all_vectors().next().is_some()
    }

    pub(super) fn has_text(&self) -> bool {
        self.text.is_some() || self.text_query.is_some()
    }

    pub(super) fn all_vectors(&self) -> impl Iterator<Item = &[f64]> {
        self.vector.iter().chain(&self.vectors).map(Vec::as_slice)
    }

    /// The column that was named; or the only one with such an index; or the only one of its type.
    pub(super) fn column_for(&self, base: &Base, kind: IndexKind) -> Result<String> {
        let all = base.layout().columns();
        let field = |name: &str| FieldPath::find(all, name).map(|(_, field)| field);
        let fits = |name: &str| field(name).is_some_and(|field| kind.works_on(field));
        let (what, text_column) = match kind {
            IndexKind::Fts => ("string", self.text_column.as_deref()),
            _ => ("vector", None),
        };
        let is_hybrid = self.has_vector() && self.has_text();
        // In a hybrid search, `column` may be meant for the other half.
        let applies = |name: &&str| !is_hybrid || fits(name) || field(name).is_none();
        if let Some(name) = text_column.or(self.column.as_deref().filter(applies)) {
            if !fits(name) {
                return Err(invalid(format!("there is no {what} column `{name}`")));
            }
            return Ok(name.into());
        }
        let fields = FieldPath::all(all).into_iter();
        let mut candidates: Vec<_> = fields.filter(|(_, field)| kind.works_on(field)).collect();
        let length = self.all_vectors().next().map(<[f64]>::len);
        let indexes = base.indexes().status();
        let is_indexed = |path: &FieldPath| {
            let mut of_kind = indexes
                .iter()
                .filter(|index| index.kind.map(IndexKind::family) == Some(kind));
            of_kind.any(|index| index.column == path.dotted())
        };
        prefer(&mut candidates, |_, field| {
            vector_shape(field).map(|shape| shape.1) == length
        });
        prefer(&mut candidates, |path, _| is_indexed(path));
        prefer(&mut candidates, |path, _| is_flat(base, &path.dotted()));
        let names: Vec<_> = candidates.iter().map(|(path, _)| path.dotted()).collect();
        match names.as_slice() {
            [only] => Ok(only.clone()),
            [] => Err(invalid(format!("it has no {what} column to search"))),
            several => Err(invalid(format!(
                "name the {what} column to search: one of {several:?}"
            ))),
        }
    }
}

/// Keeps only the candidates that pass the test, if any does.
fn prefer(candidates: &mut Vec<(FieldPath, &Field)>, test: impl Fn(&FieldPath, &Field) -> bool) {
    if candidates.iter().any(|(path, field)| test(path, field)) {
        candidates.retain(|(path, field)| test(path, field));
    }
}

/// Whether it is a column with one text or one vector in each row. Only Lance can search any other.
pub(super) fn is_flat(base: &Base, column: &str) -> bool {
    let field = base.column(column);
    field.is_ok_and(|field| {
        let data_type = field.data_type();
        matches!(data_type, DataType::FixedSizeList(..))
            || (data_type.is_string() && !memwal_schema::is_lance_json(field))
    })
}
