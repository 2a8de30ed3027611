//! What a scan or a search makes of the rows that it finds: it orders them, takes a page, and selects columns.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::SortOptions;
use arrow::datatypes::{Field, FieldRef, Fields, Schema, SchemaRef};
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
use memwal_schema::FieldPath;
use memwal_table::snapshot::{Columns, Location, Snapshot};
use memwal_table::{Base, dotted_name};
use serde::Deserialize;

use crate::error::invalid;
use crate::lookup::fetch_all;
use crate::projection::with_rows;
use crate::worker::Workers;
use crate::{Error, Expressions, Projection, Result, Rows, row_ids};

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

/// The columns that an output reads: the table's, then those that a search adds, then row ids.
#[derive(Clone)]
pub(crate) struct Input {
    pub(crate) columns: Columns,
    row_ids: Vec<&'static str>,
    schema: SchemaRef,
}

impl Output {
    pub(crate) fn uses_row_ids(&self) -> bool {
        let names = self
            .columns
            .iter()
            .flatten()
            .chain(self.order_by.iter().map(|key| &key.column));
        let mut texts = names.chain(self.expressions.iter().map(|(_, text)| text));
        self.with_row_id || texts.any(|text| row_ids::are_named_in(text))
    }

    /// `added` are the columns that a search adds. They are returned whether or not they are selected.
    pub(crate) async fn plan(
        &self,
        workers: &Arc<Workers>,
        base: &Base,
        added: &[Field],
    ) -> Result<OutputPlan> {
        let is_own = |field: &&FieldRef| added.iter().all(|added| added.name() != field.name());
        let plain = Columns::all(base)?.plain;
        let own: Vec<_> = plain.fields().iter().filter(is_own).cloned().collect();
        let with_extras = |own: &[FieldRef], ids: &[&str]| {
            let extras = added
                .iter()
                .cloned()
                .chain(ids.iter().map(|name| row_ids::field(name)));
            SchemaRef::new(Schema::new(
                own.iter()
                    .cloned()
                    .chain(extras.map(Arc::new))
                    .collect::<Fields>(),
            ))
        };
        let all = with_extras(&own, &row_ids::NAMES);
        let expressions = Expressions {
            condition: None,
            columns: self.selected(&all, &own, added)?,
        };
        let projection = Projection::plan(workers, expressions, &all).await?;

        let keys = self.order_by.iter().map(|key| find(&all, &key.column));
        let keys = keys.collect::<Result<Vec<_>>>()?;
        let is_read = |name: &str| {
            projection.inputs().iter().any(|input| input == name)
                || keys.iter().any(|key| key.column() == name)
        };
        let mut names: Vec<_> = own.iter().map(|field| field.name().clone()).collect();
        names.retain(|name| is_read(name));
        let columns = Columns::named(base, Some(&names))?;
        let row_ids: Vec<_> = row_ids::NAMES
            .into_iter()
            .filter(|name| is_read(name))
            .collect();
        let schema = with_extras(columns.plain.fields(), &row_ids);
        Ok(OutputPlan {
            ordering: self.ordering(&keys, &schema)?,
            input: Input {
                columns,
                row_ids,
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
        if self.columns.is_none() && self.expressions.is_empty() {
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
            let value = path.0[1..]
                .iter()
                .fold(ident(path.column()), |parent, member| {
                    parent.field(member.as_str())
                });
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
        for name in &self.row_ids {
            added.push(row_ids::column(&snapshot.base, name, &locations).await?);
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
