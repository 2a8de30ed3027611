//! What a scan or a search makes of the rows that it finds: it orders them, takes a page, and selects columns.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::SortOptions;
use arrow::datatypes::{Field, FieldRef, Fields, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::functions::core::expr_ext::FieldAccessor;
use datafusion::physical_expr::{LexOrdering, PhysicalSortExpr};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::prelude::ident;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use lance_core::ROW_ID;
use lance_datafusion::exec::OneShotExec;
use lance_datafusion::planner::Planner;
use memwal_schema::{FieldPath, contains, is_blob_bytes};
use memwal_table::snapshot::{Columns, Location, Snapshot};
use memwal_table::{Base, dotted_name};
use serde::Deserialize;

use crate::error::invalid;
use crate::lookup::fetch_all;
use crate::projection::with_rows;
use crate::sql::comparisons::to_own_type;
use crate::worker::Workers;
use crate::{Error, Expressions, Projection, Result, Rows, blobs, row_ids};

/// Which of several query vectors a row was found for.
pub(crate) const QUERY_INDEX: &str = "query_index";

#[derive(Clone, Debug, Default)]
pub struct Output {
    /// Columns, or members of structs. With neither these nor `expressions`, all columns. With an empty
    /// list, the batches have only their numbers of rows.
    pub columns: Option<Vec<String>>,
    /// Further columns, each with its name and the expression that computes it.
    pub expressions: Vec<(String, String)>,
    pub with_row_id: bool,
    /// Gives Lance's descriptor of each blob, and not its bytes.
    pub describes_blobs: bool,
    pub order_by: Vec<Ordering>,
    pub offset: usize,
    pub limit: Option<usize>,
}

#[derive(Clone, Debug, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Ordering {
    pub column: String,
    #[serde(default)]
    pub descending: bool,
    #[serde(default)]
    pub nulls_first: bool,
}

/// An [`Output`] for one version of a table.
pub(crate) struct OutputPlan {
    pub(crate) input: Input,
    workers: Arc<Workers>,
    projection: Projection,
    ordering: Option<LexOrdering>,
    offset: usize,
    limit: usize,
}

/// The columns that an output reads: the table's, then those that a search adds, then
/// those that only the base table has.
#[derive(Clone)]
pub(crate) struct Input {
    pub(crate) columns: Columns,
    /// Descriptors of blobs, and row ids.
    of_base: Fields,
    schema: SchemaRef,
}

impl Output {
    /// Whether it has columns that only a row of the base table can fill.
    pub(crate) fn needs_version(&self, base: &Base) -> bool {
        self.with_row_id
            || self.texts().any(|text| row_ids::are_named_in(text))
            || self.described(base).iter().any(|name| self.may_read(name))
    }

    /// Judged from the request's text, so it can also be true of a column that is not read.
    pub(crate) fn may_read(&self, column: &str) -> bool {
        self.selects_all() || self.texts().any(|text| text.contains(column))
    }

    /// The names and expressions that it was given.
    fn texts(&self) -> impl Iterator<Item = &String> {
        let ordered = self.order_by.iter().map(|key| &key.column);
        let names = self.columns.iter().flatten().chain(ordered);
        names.chain(self.expressions.iter().map(|(_, text)| text))
    }

    fn selects_all(&self) -> bool {
        self.columns.is_none() && self.expressions.is_empty()
    }

    /// The columns whose blobs are to be described.
    fn described(&self, base: &Base) -> Vec<String> {
        let columns = base.layout().plain().fields().iter();
        let with_blobs =
            columns.filter(|column| self.describes_blobs && contains(column, is_blob_bytes));
        with_blobs.map(|column| column.name().clone()).collect()
    }

    /// `added` are the columns that a search adds. They are returned whether or not they are selected.
    pub(crate) async fn plan(
        &self,
        workers: &Arc<Workers>,
        base: &Base,
        added: &[Field],
    ) -> Result<OutputPlan> {
        let described = blobs::described_fields(base, &self.described(base)).await?;
        let is_own = |field: &&FieldRef| added.iter().all(|added| added.name() != field.name());
        let as_given = |field: &FieldRef| {
            described
                .find(field.name())
                .map_or(field, |(_, found)| found)
                .clone()
        };
        let own: Vec<_> = Columns::all(base)?
            .plain
            .fields()
            .iter()
            .filter(is_own)
            .map(as_given)
            .collect();
        let added_fields = || added.iter().cloned().map(Arc::new);
        let ids = row_ids::NAMES.map(|name| Arc::new(row_ids::field(name)));
        let all = Schema::new(
            own.iter()
                .cloned()
                .chain(added_fields())
                .chain(ids.clone())
                .collect::<Fields>(),
        );
        let expressions = Expressions {
            condition: None,
            columns: self.selected(&all, &own, added)?,
        };
        let projection = Projection::plan(workers, expressions, &all).await?;

        let keys = self.order_by.iter().map(|key| find(&all, &key.column));
        let keys = keys.collect::<Result<Vec<_>>>()?;
        let is_read = |field: &&FieldRef| {
            projection.inputs().contains(field.name())
                || keys.iter().any(|key| key.column() == field.name())
        };
        let stored = own
            .iter()
            .filter(is_read)
            .filter(|field| described.find(field.name()).is_none());
        let columns = Columns::named(
            base,
            Some(&stored.map(|field| field.name().clone()).collect::<Vec<_>>()),
        )?;
        let of_base: Fields = described
            .iter()
            .chain(&ids)
            .filter(is_read)
            .cloned()
            .collect();
        let fields = columns
            .plain
            .fields()
            .iter()
            .cloned()
            .chain(added_fields())
            .chain(of_base.iter().cloned());
        let schema = SchemaRef::new(Schema::new(fields.collect::<Fields>()));
        Ok(OutputPlan {
            ordering: self.ordering(&keys, &schema)?,
            input: Input {
                columns,
                of_base,
                schema,
            },
            workers: workers.clone(),
            projection,
            offset: self.offset,
            limit: self.limit.unwrap_or(usize::MAX),
        })
    }

    /// Each column of the answer, with its expression.
    fn selected(
        &self,
        all: &Schema,
        own: &[FieldRef],
        added: &[Field],
    ) -> Result<Vec<(String, String)>> {
        let copy = |name: &str| (name.to_owned(), format!("`{name}`"));
        let mut selected = Vec::new();
        if self.selects_all() {
            selected.extend(own.iter().map(|field| copy(field.name())));
        }
        for name in self.columns.iter().flatten() {
            let path = find(all, name)?;
            let column = match path.is_nested() {
                true => (name.clone(), format!("`{}`", path.0.join("`.`"))),
                false => copy(path.column()),
            };
            if !selected.contains(&column) {
                selected.push(column);
            }
        }
        selected.extend(self.expressions.iter().cloned());
        let extras = added.iter().map(|field| field.name().as_str());
        for name in extras.chain(self.with_row_id.then_some(ROW_ID)) {
            if selected.iter().all(|(listed, _)| listed != name) {
                selected.insert(
                    if name == QUERY_INDEX {
                        0
                    } else {
                        selected.len()
                    },
                    copy(name),
                );
            }
        }
        Ok(selected)
    }

    fn ordering(&self, keys: &[FieldPath], input: &SchemaRef) -> Result<Option<LexOrdering>> {
        let (planner, mut ordering) = (Planner::new(input.clone()), Vec::new());
        for (path, key) in keys.iter().zip(&self.order_by) {
            let mut value = path.0[1..]
                .iter()
                .fold(ident(path.column()), |parent, member| {
                    parent.field(member.as_str())
                });
            to_own_type(&mut value, &DFSchema::try_from(input.clone())?);
            let options = SortOptions::new(key.descending, key.nulls_first);
            ordering.push(PhysicalSortExpr::new(
                planner.create_physical_expr(&value)?,
                options,
            ));
        }
        Ok(LexOrdering::new(ordering))
    }
}

/// The field with this name, in which any part may be quoted.
fn find(columns: &Schema, name: &str) -> Result<FieldPath> {
    let unquoted = || FieldPath::find(columns, &dotted_name(name).ok()?);
    let found = FieldPath::find(columns, name).or_else(unquoted);
    found
        .map(|(path, _)| path)
        .ok_or_else(|| invalid(format!("there is no column `{name}`")))
}

impl Input {
    /// The rows at `locations`. `added` has a value for each in every column that a search adds.
    pub(crate) async fn fetch(
        &self,
        snapshot: Arc<Snapshot>,
        locations: Vec<Location>,
        mut added: Vec<ArrayRef>,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        for field in &self.of_base {
            added.push(match row_ids::NAMES.contains(&field.name().as_str()) {
                true => row_ids::column(&snapshot.base, field.name(), &locations).await?,
                false => blobs::described_column(&snapshot.base, field, &locations).await?,
            });
        }
        let schema = self.schema.clone();
        let batches = fetch_all(snapshot, self.columns.clone(), locations).map(move |fetched| {
            let (first, rows) = fetched?;
            let added = added
                .iter()
                .map(|column| column.slice(first, rows.num_rows()));
            with_rows(
                schema.clone(),
                rows.columns().iter().cloned().chain(added).collect(),
                rows.num_rows(),
            )
        });
        Ok(batches.boxed())
    }
}

impl OutputPlan {
    /// `batches` have the columns of [`Self::input`].
    pub(crate) fn apply(
        self,
        mut batches: BoxStream<'static, Result<RecordBatch>>,
    ) -> Result<Rows> {
        if let Some(ordering) = self.ordering {
            let unsorted = RecordBatchStreamAdapter::new(self.input.schema, batches.err_into());
            let unsorted = Arc::new(OneShotExec::new(Box::pin(unsorted)));
            let end = self.limit.saturating_add(self.offset);
            let fetch = (1..=u32::MAX as usize).contains(&end).then_some(end);
            let sort = SortExec::new(ordering, unsorted).with_fetch(fetch);
            batches = sort
                .execute(0, self.workers.session.task_ctx())?
                .err_into()
                .boxed();
        }
        let schema = self.projection.schema().clone();
        let next = |(mut batches, mut projection): (
            BoxStream<'static, Result<RecordBatch>>,
            Projection,
        )| async {
            let Some(batch) = batches.try_next().await? else {
                return Ok::<_, Error>(None);
            };
            Ok(Some((
                projection.evaluate(&batch).await?.rows,
                (batches, projection),
            )))
        };
        let page = page(batches, self.offset, self.limit);
        Ok(Rows::new(
            schema,
            stream::try_unfold((page, self.projection), next),
        ))
    }
}

/// At most `limit` rows, after the first `offset`. Nothing is read beyond them.
fn page(
    batches: BoxStream<'static, Result<RecordBatch>>,
    offset: usize,
    limit: usize,
) -> BoxStream<'static, Result<RecordBatch>> {
    type Batches = BoxStream<'static, Result<RecordBatch>>;
    let next = |(mut batches, offset, limit): (Batches, usize, usize)| async move {
        if limit == 0 {
            return Ok(None);
        }
        Ok(batches.try_next().await?.map(|batch| {
            let skipped = offset.min(batch.num_rows());
            let taken = limit.min(batch.num_rows() - skipped);
            let rest = (batches, offset - skipped, limit - taken);
            (batch.slice(skipped, taken), rest)
        }))
    };
    stream::try_unfold((batches, offset, limit), next).boxed()
}
