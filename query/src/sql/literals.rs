//! Reads literals as values of exact types. There is no I/O here.
//!
//! DataFusion and Lance read a number as a float unless it is a 64-bit integer. One with more digits than a
//! float holds is *long*. It is planned as a cast from its text, which is the same float, but keeps the
//! digits for when it meets a decimal.

use std::convert::Infallible;
use std::ops::ControlFlow;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::Expr;
use datafusion::sql::sqlparser::ast::{self, VisitMut, VisitorMut};
use memwal_decode::{Limits, RowsBuilder, Target, UnknownFields, Value, decimal_type_with};

pub(crate) fn cast_long_numbers(syntax: &mut impl VisitMut) {
    let ControlFlow::Continue(()) = syntax.visit(&mut LongNumbers { array_depth: 0 });
}

struct LongNumbers {
    /// Lance takes only literals in an array.
    array_depth: usize,
}

impl VisitorMut for LongNumbers {
    type Break = Infallible;

    fn pre_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<Infallible> {
        self.array_depth += usize::from(matches!(expr, ast::Expr::Array(_)));
        if let Some(number) = number_in(expr).filter(|number| is_long(number))
            && self.array_depth == 0
        {
            *expr = ast::Expr::Cast {
                kind: ast::CastKind::Cast,
                expr: ast::Expr::value(ast::Value::SingleQuotedString(number)).into(),
                data_type: ast::DataType::Double(ast::ExactNumberInfo::None),
                array: false,
                format: None,
            };
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<Infallible> {
        self.array_depth -= usize::from(matches!(expr, ast::Expr::Array(_)));
        ControlFlow::Continue(())
    }
}

fn number_in(expr: &ast::Expr) -> Option<String> {
    match expr {
        ast::Expr::Value(literal) => match &literal.value {
            ast::Value::Number(digits, _) => Some(digits.clone()),
            _ => None,
        },
        ast::Expr::UnaryOp {
            op: ast::UnaryOperator::Minus,
            expr,
        } if matches!(**expr, ast::Expr::Value(_)) => Some(format!("-{}", number_in(expr)?)),
        _ => None,
    }
}

pub(crate) fn is_long(number: &str) -> bool {
    let significant = |text: &str| {
        let mantissa = text.split(['e', 'E']).next().unwrap_or_default();
        mantissa
            .replace(['-', '.'], "")
            .trim_matches('0')
            .to_owned()
    };
    let is_integer = number.parse::<i64>().is_ok() || number.parse::<u64>().is_ok();
    let is_rounded = |float: f64| significant(&format!("{float:e}")) != significant(number);
    !is_integer && number.parse().is_ok_and(is_rounded)
}

/// The digits of a long number.
pub(super) fn long_number(expr: &Expr) -> Option<&str> {
    match expr {
        Expr::Cast(cast) if cast.field.data_type() == &DataType::Float64 => {
            cast.expr.as_literal()?.try_as_str()?
        }
        _ => None,
    }
}

pub(super) fn is_literal(expr: &Expr) -> bool {
    expr.as_literal().is_some() || long_number(expr).is_some()
}

/// What was written, for text and for a number that is no 64-bit integer.
fn written(literal: &Expr) -> Option<Value<'_>> {
    let text = match (long_number(literal), literal.as_literal()) {
        (Some(digits), _) => digits.into(),
        (_, Some(ScalarValue::Float64(number))) => (*number)?.to_string().into(),
        (_, other) => other?.try_as_str()??.into(),
    };
    Some(Value::Text(text))
}

/// The literal in the narrowest decimal type that also holds the values of `beside`.
pub(super) fn as_decimal(literal: &Expr, beside: &DataType) -> Option<ScalarValue> {
    let data_type = decimal_type_with(beside, &written(literal)?)?;
    as_stored(literal, &Field::new("number", data_type, true))
}

/// The literal as `column` would store it.
pub(super) fn as_stored(literal: &Expr, column: &Field) -> Option<ScalarValue> {
    let columns = Schema::new(vec![column.clone()]).into();
    let target = Target::new(columns, UnknownFields::Reject, Limits::default());
    let mut rows = RowsBuilder::new(&target);
    let row = Value::Object(vec![(column.name().into(), written(literal)?)]);
    let problem = rows.push(&row).ok()?;
    let stored = rows.finish().ok().filter(|_| problem.is_none())?;
    ScalarValue::try_from_array(stored.column(0), 0).ok()
}
