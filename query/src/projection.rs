//! Columns that are computed from others, by expressions in Lance's dialect of SQL.
//!
//! A worker plans and evaluates them. A column that is only copied never goes there.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, AsArray, RecordBatch, RecordBatchOptions, UInt32Array};
use arrow::compute::{filter_record_batch, take};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef, UInt32Type};
use datafusion::physical_plan::PhysicalExpr;
use datafusion::prelude::Expr;
use lance_datafusion::planner::Planner;
use serde::{Deserialize, Serialize};

use crate::worker::{FromWorker, Lease, ToWorker, Workers, from_ipc, to_ipc};
use crate::{Error, Result, filter};

/// The columns to compute, for the rows that meet a condition.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Expressions {
    pub condition: Option<String>,
    /// Each column's name and its expression.
    pub columns: Vec<(String, String)>,
}

/// Planned [`Expressions`]. It holds a worker until it is dropped.
pub struct Projection {
    schema: SchemaRef,
    inputs: Vec<String>,
    /// For each column of `schema`, the input that it copies. The worker computes the others.
    copied: Vec<Option<String>>,
    /// The worker, and the inputs that it needs.
    worker: Option<(Lease, SchemaRef)>,
    time_limit: Duration,
}

pub struct Projected {
    /// The indices of the input's rows that met the condition.
    pub passed: UInt32Array,
    /// One row for each of those.
    pub rows: RecordBatch,
}

impl Projection {
    pub(crate) async fn plan(
        workers: &Arc<Workers>,
        expressions: Expressions,
        columns: &Schema,
    ) -> Result<Self> {
        let named = |text: &str| {
            let unquoted = text
                .strip_prefix('`')
                .and_then(|rest| rest.strip_suffix('`'));
            columns.field_with_name(unquoted.unwrap_or(text)).ok()
        };
        let mut job = expressions.clone();
        job.columns.retain(|(_, text)| named(text).is_none());
        let (mut worker, mut computed) = (None, Vec::new());
        if job.condition.is_some() || !job.columns.is_empty() {
            let mut lease = workers.lease()?;
            let (answer, body) = lease
                .ask(&ToWorker::Project(job), &to_ipc(columns, &[])?)
                .await?;
            let FromWorker::Planned {
                needed_columns: Some(needed),
                ..
            } = answer
            else {
                return Err(Error::Crashed);
            };
            computed = from_ipc(body)?.0.fields().to_vec();
            worker = Some((lease, SchemaRef::new(columns.project(&needed)?)));
        }
        let mut computed = computed.into_iter().skip(1);
        let (mut fields, mut copied) = (Vec::<FieldRef>::new(), Vec::new());
        for (name, text) in &expressions.columns {
            copied.push(named(text).map(|input| input.name().clone()));
            fields.push(match named(text) {
                Some(input) => input.clone().with_name(name).into(),
                None => computed.next().ok_or(Error::Crashed)?,
            });
        }
        let needed = worker.iter().flat_map(|(_, needed)| needed.fields());
        let mut inputs: Vec<_> = needed
            .map(|field| field.name().clone())
            .chain(copied.iter().flatten().cloned())
            .collect();
        inputs.sort();
        inputs.dedup();
        Ok(Self {
            schema: Schema::new(fields).into(),
            inputs,
            copied,
            worker,
            time_limit: workers.limits.time,
        })
    }

    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// The names of the columns that [`Self::evaluate`] reads.
    pub fn inputs(&self) -> &[String] {
        &self.inputs
    }

    pub async fn evaluate(&mut self, rows: &RecordBatch) -> Result<Projected> {
        let input =
            |name: &String| Ok::<_, Error>(rows.column(rows.schema_ref().index_of(name)?).clone());
        let (mut passed, mut computed) = (
            UInt32Array::from_iter_values(0..rows.num_rows() as u32),
            Vec::new(),
        );
        if let Some((worker, needed)) = &mut self.worker {
            let arrays = needed.fields().iter().map(|field| input(field.name()));
            let sent = with_rows(
                needed.clone(),
                arrays.collect::<Result<_>>()?,
                rows.num_rows(),
            )?;
            let body = to_ipc(needed, &[sent])?;
            let answer =
                tokio::time::timeout(self.time_limit, worker.ask(&ToWorker::Evaluate, &body));
            let (_, answer) = answer.await.map_err(|_| Error::TimedOut)??;
            let answer = from_ipc(answer)?.1.pop().ok_or(Error::Crashed)?;
            passed = answer.column(0).as_primitive::<UInt32Type>().clone();
            computed = answer.columns()[1..].to_vec();
        }
        let (mut computed, mut arrays) = (computed.into_iter(), Vec::new());
        for source in &self.copied {
            arrays.push(match source {
                Some(name) if passed.len() == rows.num_rows() => input(name)?,
                Some(name) => take(&input(name)?, &passed, None)?,
                None => computed.next().ok_or(Error::Crashed)?,
            });
        }
        let rows = with_rows(self.schema.clone(), arrays, passed.len())?;
        Ok(Projected { passed, rows })
    }
}

/// A batch that may have no columns.
pub(crate) fn with_rows(
    schema: SchemaRef,
    arrays: Vec<ArrayRef>,
    rows: usize,
) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(schema, arrays, &options)?)
}

/// The worker's side of a [`Projection`].
pub(crate) struct Evaluator {
    condition: Option<Arc<dyn PhysicalExpr>>,
    expressions: Vec<Arc<dyn PhysicalExpr>>,
    /// The indices of the rows that passed, and then the computed columns.
    pub(crate) schema: SchemaRef,
    /// The positions of the columns that it reads.
    pub(crate) needed: Vec<usize>,
}

impl Evaluator {
    pub(crate) fn new(job: &Expressions, columns: &SchemaRef) -> Result<Self> {
        let condition = job
            .condition
            .as_ref()
            .map(|text| filter::parse(text, columns));
        let condition = condition.transpose().map_err(filter::blame)?;
        let parsed = job
            .columns
            .iter()
            .map(|(_, text)| filter::parse_value(text, columns));
        let parsed = parsed.collect::<Result<Vec<_>>>()?;
        let used = parsed.iter().chain(&condition).flat_map(Expr::column_refs);
        let needed = used.map(|column| Ok(columns.index_of(&column.name)?));
        let mut needed = needed.collect::<Result<Vec<_>>>()?;
        needed.sort_unstable();
        needed.dedup();

        let inputs = SchemaRef::new(columns.project(&needed)?);
        let planner = Planner::new(inputs.clone());
        let (mut fields, mut expressions) = (
            vec![Field::new("passed", DataType::UInt32, false)],
            Vec::new(),
        );
        for ((name, _), expr) in job.columns.iter().zip(&parsed) {
            let physical = planner.create_physical_expr(expr)?;
            fields.push(Field::clone(&*physical.return_field(&inputs)?).with_name(name));
            expressions.push(physical);
        }
        Ok(Self {
            condition: condition
                .map(|expr| planner.create_physical_expr(&expr))
                .transpose()?,
            expressions,
            schema: Schema::new(fields).into(),
            needed,
        })
    }

    /// A row that fails the condition is not computed, so it cannot make an expression fail.
    pub(crate) fn evaluate(&self, mut rows: RecordBatch) -> Result<RecordBatch> {
        let mut passed: ArrayRef =
            Arc::new(UInt32Array::from_iter_values(0..rows.num_rows() as u32));
        if let Some(condition) = &self.condition {
            let passes = condition.evaluate(&rows)?.into_array(rows.num_rows())?;
            passed = arrow::compute::filter(&passed, passes.as_boolean())?;
            rows = filter_record_batch(&rows, passes.as_boolean())?;
        }
        let mut arrays = vec![passed];
        for expression in &self.expressions {
            arrays.push(expression.evaluate(&rows)?.into_array(rows.num_rows())?);
        }
        Ok(RecordBatch::try_new(self.schema.clone(), arrays)?)
    }
}
