//! A condition in Lance's dialect of SQL. Lance plans it, so that it means the same at every level.
//!
//! A worker does the planning. A plain condition comes back as [predicates](crate::predicate). For any
//! other the worker stays, and is asked about each batch of rows.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::common::DFSchema;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{ColumnarValue, ExprSchemable, Volatility, create_udf};
use datafusion::prelude::{Expr, lit};
use lance_datafusion::planner::Planner;
use memwal_schema::{canonical_type, contains, decimal_digits, is_lance_json, is_uuid};
use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout_at};

use crate::error::invalid;
use crate::lance_dialect::for_lance;
use crate::predicate::Predicate;
use crate::runner::ABANDONED;
use crate::sql::{check_length, comparisons};
use crate::worker::{FromWorker, Lease, ToWorker, Workers, from_ipc, to_ipc};
use crate::{Error, Result, json, stored_form};

const MAX_TOKENS: usize = 256;

/// The worker's part of the planning.
pub(crate) fn parse(text: &str, columns: &SchemaRef) -> Result<Expr> {
    check_length(text, MAX_TOKENS)?;
    json::register_for_lance();
    let text = for_lance(text)?;
    let (planner, schema) = (
        Planner::new(columns.clone()),
        DFSchema::try_from(columns.clone())?,
    );
    let filter = match planner.parse_filter(&text) {
        Ok(filter) => filter,
        Err(error) => with_literals_as_written(&planner, &text, columns).ok_or(error)?,
    };
    stored_form::check_blobs(&filter, columns)?;
    let filter = json::encode_for_lance_functions(filter, &schema)?;
    let filter = planner.optimize_expr(comparisons::rewrite(filter, &schema)?)?;
    match filter.get_type(&schema)? {
        DataType::Boolean => Ok(filter),
        _ => Err(invalid("it must be a condition")),
    }
}

/// Like [`parse`], for an expression of any type.
pub(crate) fn parse_value(text: &str, columns: &SchemaRef) -> Result<Expr> {
    check_length(text, MAX_TOKENS)?;
    json::register_for_lance();
    let (planner, schema) = (
        Planner::new(columns.clone()),
        DFSchema::try_from(columns.clone())?,
    );
    let value = json::encode_for_lance_functions(planner.parse_expr(&for_lance(text)?)?, &schema)?;
    Ok(planner.optimize_expr(comparisons::rewrite(value, &schema)?)?)
}

/// Lance converts each literal to its column's type, and fails for a UUID, JSON, a decimal or a time. Within
/// `IS TRUE` it converts none. `None` unless the filter has such a column.
fn with_literals_as_written(planner: &Planner, text: &str, columns: &Schema) -> Option<Expr> {
    fn is_beyond_lance(field: &Field) -> bool {
        let data_type = field.data_type();
        data_type.is_temporal()
            || decimal_digits(data_type).is_some()
            || canonical_type(field).is_some()
            || is_uuid(field)
            || is_lance_json(field)
    }
    let Ok(Expr::IsTrue(filter)) = planner.parse_filter(&format!("({text}) IS TRUE")) else {
        return None;
    };
    let used = filter.column_refs().into_iter();
    let mut used = used.filter_map(|column| columns.field_with_name(&column.name).ok());
    let is_needed = used.any(|column| contains(column, is_beyond_lance));
    is_needed.then_some(*filter)
}

pub(crate) async fn plan(workers: &Arc<Workers>, text: &str, columns: &SchemaRef) -> Result<Expr> {
    let mut worker = workers.lease()?;
    let (job, schema) = (ToWorker::Filter(text.into()), to_ipc(columns, &[])?);
    let FromWorker::Planned {
        predicates,
        needed_columns,
    } = worker.ask(&job, &schema).await.map_err(blame)?.0
    else {
        return Err(Error::Crashed);
    };
    let mut conditions = Predicate::to_exprs(&predicates, &workers.session)?;
    if let Some(needed) = needed_columns {
        let deadline = Instant::now() + workers.limits.time;
        let columns = columns.project(&needed)?.into();
        conditions.push(evaluated_by(worker, columns, deadline));
    }
    Ok(conjunction(conditions).unwrap_or(lit(true)))
}

fn evaluated_by(worker: Lease, columns: SchemaRef, deadline: Instant) -> Expr {
    let fields = columns.fields().iter();
    let (types, arguments) = fields
        .map(|field| (field.data_type().clone(), stored_form::plain_column(field)))
        .unzip();
    let (worker, runtime) = (Mutex::new(worker), Handle::current());
    let abandoned = ABANDONED.try_with(Clone::clone).unwrap_or_default();
    let evaluate = move |arguments: &[ColumnarValue]| {
        let batch =
            RecordBatch::try_new(columns.clone(), ColumnarValue::values_to_arrays(arguments)?)?;
        let ask = async {
            let rows = to_ipc(&columns, &[batch])?;
            let (_, answer) = worker
                .lock()
                .await
                .ask(&ToWorker::Evaluate, &rows)
                .await
                .map_err(blame)?;
            from_ipc(answer)?.1.pop().ok_or(Error::Crashed)
        };
        // DataFusion's functions are not asynchronous.
        let answer = tokio::task::block_in_place(|| {
            runtime.block_on(async {
                abandoned
                    .run_until_cancelled(timeout_at(deadline, ask))
                    .await
            })
        });
        let in_time = answer.and_then(|answer| answer.ok());
        let passes = in_time.ok_or(Error::TimedOut)??;
        Ok(ColumnarValue::Array(passes.column(0).clone()))
    };
    create_udf(
        "passes_filter",
        types,
        DataType::Boolean,
        Volatility::Volatile,
        Arc::new(evaluate),
    )
    .call(arguments)
}

pub(crate) fn blame(error: Error) -> Error {
    match error {
        Error::Invalid(problem) | Error::Table(memwal_table::Error::Invalid(problem)) => {
            invalid(format!("`filter`: {problem}"))
        }
        other => other,
    }
}
