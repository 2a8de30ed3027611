//! A source's `where`, which DataFusion evaluates on each record. There is no I/O here.
//!
//! Records have no common schema, so the expression is compiled for each combination of types that its
//! fields are seen to have.

use std::ops::ControlFlow;
use std::sync::{Arc, LazyLock};

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DECIMAL128_MAX_PRECISION, DataType, Field, Schema, SchemaRef};
use datafusion::common::{DFSchema, DataFusionError, ScalarValue, plan_err};
use datafusion::optimizer::simplify_expressions::{ExprSimplifier, SimplifyContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::prelude::SessionContext;
use datafusion::sql::sqlparser::ast::{Expr, Ident, VisitMut, VisitorMut};
use memwal_decode::Value;
use quick_cache::sync::Cache;
use serde::{Deserialize, Serialize};

use super::message::Fields;
use super::projection::{parse, path_of, value_at};

const MAX_DEPTH: usize = 32;
const MAX_COMPILED: usize = 256;
/// A record that is read again must get the same answer, and no expression may grow a value without bound.
const FUNCTIONS: [&str; 18] = [
    "abs",
    "btrim",
    "char_length",
    "coalesce",
    "contains",
    "date_part",
    "date_trunc",
    "ends_with",
    "left",
    "length",
    "lower",
    "nullif",
    "regexp_like",
    "right",
    "round",
    "split_part",
    "starts_with",
    "upper",
];

static SESSION: LazyLock<SessionContext> = LazyLock::new(SessionContext::new);

type Compiled = Result<(SchemaRef, Arc<dyn PhysicalExpr>), String>;

#[derive(Clone, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Filter {
    sql: String,
    /// The fields that it reads.
    paths: Vec<Vec<String>>,
    /// `sql`, with each path as one quoted name.
    flattened: String,
    compiled: Arc<Cache<Vec<DataType>, Compiled>>,
}

impl Filter {
    /// A field that the record lacks is null. The error is the reason for a dead letter.
    pub(crate) fn passes(&self, fields: &Fields<'_>) -> Result<bool, String> {
        let mut scalars = Vec::with_capacity(self.paths.len());
        for path in &self.paths {
            let value = value_at(fields, path).unwrap_or(&Value::Null);
            if *value == Value::Unchanged {
                let name = &path[0];
                return Err(format!(
                    "`where` needs `{name}`, which is left out since it has not changed; the source's table needs `REPLICA IDENTITY FULL`"
                ));
            }
            scalars.push(scalar(value));
        }
        let types: Vec<_> = scalars.iter().map(ScalarValue::data_type).collect();
        let compiled = self.compiled.get(&types).unwrap_or_else(|| {
            let compiled = self.compile(&types).map_err(describe);
            self.compiled.insert(types, compiled.clone());
            compiled
        });
        let (schema, expression) = compiled?;
        evaluate(schema, expression.as_ref(), &scalars).map_err(describe)
    }

    fn compile(
        &self,
        types: &[DataType],
    ) -> Result<(SchemaRef, Arc<dyn PhysicalExpr>), DataFusionError> {
        let field = |(path, data_type): (&Vec<String>, &DataType)| {
            Field::new(path.join("."), data_type.clone(), true)
        };
        let schema = SchemaRef::new(Schema::new(Vec::from_iter(
            self.paths.iter().zip(types).map(field),
        )));
        let named = DFSchema::try_from(schema.clone())?;
        let logical = SESSION.parse_sql_expr(&self.flattened, &named)?;
        // Some functions, such as `coalesce`, have no code of their own and must be rewritten.
        let simplifier = ExprSimplifier::new(
            SimplifyContext::builder()
                .with_schema(named.clone().into())
                .build(),
        );
        let logical = simplifier.simplify(simplifier.coerce(logical, &named)?)?;
        let expression = SESSION.create_physical_expr(logical, &named)?;
        match expression.data_type(&schema)? {
            DataType::Boolean | DataType::Null => Ok((schema, expression)),
            other => plan_err!("it gives {other}, not true or false"),
        }
    }
}

fn evaluate(
    schema: SchemaRef,
    expression: &dyn PhysicalExpr,
    scalars: &[ScalarValue],
) -> Result<bool, DataFusionError> {
    let columns = scalars
        .iter()
        .map(ScalarValue::to_array)
        .collect::<Result<_, _>>()?;
    let one_row = RecordBatchOptions::new().with_row_count(Some(1));
    let row = RecordBatch::try_new_with_options(schema, columns, &one_row)?;
    let answer = expression.evaluate(&row)?.into_array(1)?;
    Ok(ScalarValue::try_from_array(&answer, 0)? == true.into())
}

fn describe(error: DataFusionError) -> String {
    format!("`where`: {}", error.find_root().message())
}

/// What has no SQL type here, such as a list or a UUID, is compared as its text.
fn scalar(value: &Value<'_>) -> ScalarValue {
    let typed = match *value {
        Value::Null => Some(ScalarValue::Null),
        Value::Bool(flag) => Some(flag.into()),
        Value::Number(digits) => match (digits.parse::<i64>(), digits.parse::<u64>()) {
            (Ok(integer), _) => Some(integer.into()),
            (_, Ok(integer)) => Some(integer.into()),
            _ => digits.parse::<f64>().ok().map(Into::into),
        },
        Value::Int(number) => Some(number.into()),
        Value::UInt(number) => Some(number.into()),
        // By way of its text, so that it equals the literal that it is shown as.
        Value::Float32(number) => number.to_string().parse::<f64>().ok().map(Into::into),
        Value::Float64(number) => Some(number.into()),
        Value::Decimal { unscaled, scale } => Some(ScalarValue::Decimal128(
            Some(unscaled),
            DECIMAL128_MAX_PRECISION,
            scale,
        )),
        Value::Bytes(ref bytes) => Some(ScalarValue::Binary(Some(bytes.to_vec()))),
        Value::Date { days } => days
            .try_into()
            .ok()
            .map(|days| ScalarValue::Date32(Some(days))),
        Value::Time { nanos } => Some(ScalarValue::Time64Nanosecond(Some(nanos))),
        Value::Timestamp { nanos } => {
            let micros = nanos.div_euclid(1000).try_into().ok();
            micros.map(|micros| ScalarValue::TimestampMicrosecond(Some(micros), Some("UTC".into())))
        }
        _ => None,
    };
    typed.unwrap_or_else(|| ScalarValue::Utf8(value.plain_text()))
}

/// Checks an expression, collects its fields, and gives each a flat name.
#[derive(Default)]
struct Flattener {
    paths: Vec<Vec<String>>,
    depth: usize,
}

impl VisitorMut for Flattener {
    type Break = String;

    fn pre_visit_expr(&mut self, expression: &mut Expr) -> ControlFlow<String> {
        self.depth += 1;
        if let Some(path) = path_of(expression) {
            *expression = Expr::Identifier(Ident::with_quote('"', path.join(".")));
            if !self.paths.contains(&path) {
                self.paths.push(path);
            }
        }
        ControlFlow::Break(match expression {
            _ if self.depth > MAX_DEPTH => {
                format!("it nests deeper than {MAX_DEPTH}; `IN` takes long lists")
            }
            Expr::Function(call)
                if !FUNCTIONS.contains(&&*call.name.to_string().to_lowercase()) =>
            {
                format!(
                    "it cannot call `{}`, only {}",
                    call.name,
                    FUNCTIONS.join(", ")
                )
            }
            Expr::Subquery(_) | Expr::InSubquery { .. } | Expr::Exists { .. } => {
                "it cannot have a subquery".into()
            }
            _ => return ControlFlow::Continue(()),
        })
    }

    fn post_visit_expr(&mut self, _: &mut Expr) -> ControlFlow<String> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }
}

impl TryFrom<String> for Filter {
    type Error = String;

    fn try_from(sql: String) -> Result<Self, String> {
        let invalid = |problem| format!("`where`: {problem}");
        let mut expression = parse(&sql, |parser| parser.parse_expr()).map_err(invalid)?;
        let mut flattener = Flattener::default();
        if let ControlFlow::Break(problem) = expression.visit(&mut flattener) {
            return Err(invalid(problem));
        }
        Ok(Self {
            sql,
            paths: flattener.paths,
            flattened: expression.to_string(),
            compiled: Cache::new(MAX_COMPILED).into(),
        })
    }
}

impl From<Filter> for String {
    fn from(filter: Filter) -> Self {
        filter.sql
    }
}

impl PartialEq for Filter {
    fn eq(&self, other: &Self) -> bool {
        self.sql == other.sql
    }
}
