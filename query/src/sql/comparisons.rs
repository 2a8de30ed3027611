//! Rewrites the comparisons that DataFusion would get wrong for memwal's columns. There is no I/O here.
//!
//! - A string column with `canonical` holds dates, times or decimals as text, and must compare as that type.
//! - A literal for a UUID or a decimal is text or a float, and must be read as the column would read it.
//! - A time without a zone is UTC, as it is on the way in. DataFusion would read it in the zone of the
//!   column that it is compared with, even after it has converted an offset to UTC.

use arrow::datatypes::{DataType, Field, FieldRef, TimeUnit};
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, ExprSchema};
use datafusion::error::Result;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Operator, SortExpr};
use datafusion::optimizer::AnalyzerRule;
use datafusion::prelude::{cast, lit, try_cast};
use memwal_schema::{canonical_type, contains, decimal_digits, is_uuid};

use super::literals::{as_decimal, as_stored, is_literal, long_number};

const ONE_DIGIT: DataType = DataType::Decimal128(1, 0);
const ANY_INTEGER: DataType = DataType::Decimal128(20, 0);

/// It must run before DataFusion's own type coercion.
#[derive(Debug)]
pub(crate) struct TypedComparisons;

impl AnalyzerRule for TypedComparisons {
    fn name(&self) -> &str {
        "typed_comparisons"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let analyze_node = |node: LogicalPlan| {
            let (schema, names) = (merge_schema(&node.inputs()), NamePreserver::new(&node));
            let is_sort = matches!(node, LogicalPlan::Sort(_));
            let rewritten = node.map_expressions(|expr| {
                let (name, mut expr) = (names.save(&expr), rewrite(expr, &schema)?);
                if is_sort {
                    to_own_type(&mut expr, &schema);
                }
                Ok(Transformed::yes(name.restore(expr)))
            });
            rewritten?.map_data(LogicalPlan::recompute_schema)
        };
        Ok(plan.transform_up_with_subqueries(analyze_node)?.data)
    }
}

pub(crate) fn rewrite(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    use Operator::*;
    let rewrite_node = |mut expr: Expr| {
        match &mut expr {
            Expr::BinaryExpr(pair) => match pair.op {
                Eq | NotEq | IsDistinctFrom | IsNotDistinctFrom => {
                    for_equality(vec![&mut pair.left, &mut pair.right], schema)
                }
                Lt | LtEq | Gt | GtEq => for_order(vec![&mut pair.left, &mut pair.right], schema),
                Plus | Minus => for_arithmetic(vec![&mut pair.left, &mut pair.right], schema),
                _ => {}
            },
            Expr::Between(range) => for_order(
                vec![&mut range.expr, &mut range.low, &mut range.high],
                schema,
            ),
            Expr::InList(test) => {
                let operands = std::iter::once(&mut *test.expr).chain(&mut test.list);
                for_equality(operands.collect(), schema);
            }
            Expr::AggregateFunction(call) => {
                let (arguments, order) = (&mut call.params.args, &mut call.params.order_by);
                for_aggregate(call.func.name(), arguments, order, schema);
            }
            Expr::WindowFunction(call) => {
                let (arguments, order) = (&mut call.params.args, &mut call.params.order_by);
                for_aggregate(call.fun.name(), arguments, order, schema);
            }
            _ => {}
        }
        with_long_numbers_exact(expr, schema).map(Transformed::yes)
    };
    Ok(expr.transform_up(rewrite_node)?.data)
}

fn for_aggregate(name: &str, arguments: &mut [Expr], order: &mut [SortExpr], schema: &DFSchema) {
    if matches!(name, "min" | "max") {
        for_order(arguments.iter_mut().collect(), schema);
    }
    for sort in order {
        to_own_type(&mut sort.expr, schema);
    }
}

/// Among strings, a key is compared with each literal in its stored text format, which lets indexes help.
fn for_equality(mut operands: Vec<&mut Expr>, schema: &DFSchema) {
    let is_text = |operand: &&mut Expr| {
        let found = operand.get_type(schema);
        found.is_ok_and(|found| found.is_string())
    };
    let key = operands
        .iter()
        .find_map(|operand| canonical_column(operand, schema));
    let Some(key) = key.filter(|_| operands.iter().all(is_text)) else {
        return for_order(operands, schema);
    };
    for operand in &mut operands {
        if let Some(stored) = as_stored(operand, key) {
            **operand = lit(stored);
        }
    }
}

fn for_order(mut operands: Vec<&mut Expr>, schema: &DFSchema) {
    for operand in &mut operands {
        to_own_type(operand, schema);
    }
    to_exact_literals(&mut operands, schema);
    for_arithmetic(operands, schema);
}

fn for_arithmetic(mut operands: Vec<&mut Expr>, schema: &DFSchema) {
    operands
        .iter_mut()
        .for_each(|operand| to_own_type(operand, schema));
    to_one_time_unit(&mut operands, schema);
    let zoned = operands
        .iter()
        .find_map(|operand| match operand.get_type(schema).ok()? {
            DataType::Timestamp(unit, Some(zone)) if !matches!(&*zone, "UTC" | "+00:00") => {
                Some((unit, zone))
            }
            _ => None,
        });
    let Some((zoned_unit, zone)) = zoned else {
        return;
    };
    for operand in operands {
        let unit = match operand.get_type(schema) {
            Ok(DataType::Timestamp(unit, None)) => unit,
            Ok(text) if text.is_string() => zoned_unit.max(TimeUnit::Microsecond),
            _ => continue,
        };
        let in_utc = DataType::Timestamp(unit, Some("+00:00".into()));
        let instant = cast(operand.clone(), in_utc);
        *operand = cast(instant, DataType::Timestamp(unit, Some(zone.clone())));
    }
}

fn to_exact_literals(operands: &mut [&mut Expr], schema: &DFSchema) {
    let others = operands.iter().filter(|operand| !is_literal(operand));
    let mut fields = others.filter_map(|operand| Some(operand.to_field(schema).ok()?.1));
    let is_exact =
        |field: &FieldRef| is_uuid(field) || is_decimal(field) || field.data_type().is_integer();
    let Some(field) = fields.find(is_exact) else {
        return;
    };
    for operand in operands {
        let exact = match field.data_type() {
            _ if is_uuid(&field) => as_stored(operand, &field),
            decimal if is_decimal(&field) => as_decimal(operand, decimal),
            _ => long_number(operand).and_then(|_| as_decimal(operand, &ANY_INTEGER)),
        };
        if let Some(exact) = exact {
            **operand = lit(exact);
        }
    }
}

/// Makes decimals of the long numbers among the operands of anything that takes or gives a decimal.
fn with_long_numbers_exact(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let has_decimals = |expr: &Expr| {
        let field = expr.to_field(schema);
        field.is_ok_and(|(_, field)| contains(&field, is_decimal))
    };
    let any_operand = |test: &dyn Fn(&Expr) -> bool| {
        let visit = |operand| match test(operand) {
            true => Ok(TreeNodeRecursion::Stop),
            false => Ok(TreeNodeRecursion::Continue),
        };
        matches!(expr.apply_children(visit), Ok(TreeNodeRecursion::Stop))
    };
    if !any_operand(&|operand| long_number(operand).is_some())
        || !(any_operand(&has_decimals) || has_decimals(&expr))
    {
        return Ok(expr);
    }
    let to_exact = |operand: Expr| {
        let exact = long_number(&operand).and_then(|_| as_decimal(&operand, &ONE_DIGIT));
        Ok(Transformed::yes(exact.map_or(operand, lit)))
    };
    Ok(expr.map_children(to_exact)?.data)
}

fn is_decimal(field: &Field) -> bool {
    decimal_digits(field.data_type()).is_some()
}

/// A `TIME` literal is in nanoseconds, and DataFusion compares no two units of time.
fn to_one_time_unit(operands: &mut [&mut Expr], schema: &DFSchema) {
    const FINEST: DataType = DataType::Time64(TimeUnit::Nanosecond);
    let types: Vec<_> = operands
        .iter()
        .map(|operand| operand.get_type(schema).ok())
        .collect();
    if !types.contains(&Some(FINEST)) {
        return;
    }
    for (operand, found) in operands.iter_mut().zip(&types) {
        if let Some(DataType::Time32(_) | DataType::Time64(TimeUnit::Microsecond)) = found {
            **operand = cast(operand.clone(), FINEST);
        }
    }
}

pub(crate) fn to_own_type(operand: &mut Expr, schema: &DFSchema) {
    if let Some(held) = canonical_column(operand, schema).and_then(canonical_type) {
        *operand = try_cast(operand.clone(), held.data_type().clone());
    }
}

fn canonical_column<'a>(operand: &Expr, schema: &'a DFSchema) -> Option<&'a Field> {
    let field = schema.field_from_column(operand.try_as_col()?).ok()?;
    // A cast keeps the field's metadata.
    canonical_type(field)
        .filter(|_| field.data_type().is_string())
        .map(|_| field.as_ref())
}
