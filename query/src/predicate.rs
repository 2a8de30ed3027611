//! The conditions that a worker may hand to the server, so that Lance's indexes can answer them.
//!
//! They are few and small, and none computes a value. So each costs about what reading its columns does.

use arrow::array::{ArrayRef, RecordBatch};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use datafusion::common::ScalarValue;
use datafusion::execution::FunctionRegistry;
use datafusion::logical_expr::utils::split_binary;
use datafusion::logical_expr::{Expr, Like, Operator, binary_expr};
use datafusion::prelude::{ident, lit};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::invalid;
use crate::worker::{from_ipc, to_ipc};

const OPERATORS: [Operator; 10] = {
    use Operator::*;
    [
        And,
        Or,
        Eq,
        NotEq,
        Lt,
        LtEq,
        Gt,
        GtEq,
        IsDistinctFrom,
        IsNotDistinctFrom,
    ]
};
/// Those that one of Lance's indexes can answer, and the one that reaches into a struct.
const FUNCTIONS: [&str; 6] = [
    "array_has",
    "array_has_all",
    "array_has_any",
    "contains",
    "starts_with",
    "get_field",
];

/// Lance recurses over a condition, also on threads whose stacks are not ours to size.
const MAX_NODES: usize = 256;
const MAX_DEPTH: usize = 24;
/// A function may copy a literal once for each row.
const MAX_LITERAL_BYTES: usize = 1 << 10;
/// For all lists together.
const MAX_LISTED_BYTES: usize = 4 << 20;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) enum Predicate {
    Column(String),
    Literal(Values),
    Not(Box<Self>),
    IsNull(Box<Self>),
    /// An index into [`OPERATORS`], and the operands that it joins.
    Operator(usize, Vec<Self>),
    In(Box<Self>, Values),
    Like {
        operands: Box<[Self; 2]>,
        escape: Option<char>,
        ignores_case: bool,
    },
    Function(String, Vec<Self>),
}

/// An Arrow array, as base64.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Values(String);

struct Allowance {
    nodes: usize,
    listed_bytes: usize,
}

impl Predicate {
    /// Those of `conditions` that have this form.
    pub(crate) fn of_each<'a>(conditions: impl IntoIterator<Item = &'a Expr>) -> Vec<Self> {
        let mut left = Allowance {
            nodes: MAX_NODES,
            listed_bytes: MAX_LISTED_BYTES,
        };
        conditions
            .into_iter()
            .filter_map(|condition| Self::of(condition, 0, &mut left))
            .collect()
    }

    fn of(expr: &Expr, depth: usize, left: &mut Allowance) -> Option<Self> {
        left.nodes = left.nodes.checked_sub(1).filter(|_| depth < MAX_DEPTH)?;
        let mut child = |expr: &Expr| Self::of(expr, depth + 1, left);
        let is_literal = |expr: &Expr| expr.as_literal().is_some();
        let negated_if = |is_negated: bool, test: Self| match is_negated {
            true => Self::Not(test.into()),
            false => test,
        };
        Some(match expr {
            Expr::Column(column) => Self::Column(column.name.clone()),
            Expr::Literal(value, _) if value.size() <= MAX_LITERAL_BYTES => {
                Self::Literal(Values::new(value.to_array().ok()?)?)
            }
            Expr::Not(test) => Self::Not(child(test)?.into()),
            Expr::IsNull(operand) => Self::IsNull(child(operand)?.into()),
            Expr::IsNotNull(operand) => negated_if(true, Self::IsNull(child(operand)?.into())),
            Expr::BinaryExpr(pair) => {
                let operands = match pair.op.is_logic_operator() {
                    true => split_binary(expr, pair.op),
                    false => vec![&*pair.left, &*pair.right],
                };
                let operator = OPERATORS.iter().position(|known| *known == pair.op)?;
                let operands = operands.into_iter().map(child).collect::<Option<_>>()?;
                Self::Operator(operator, operands)
            }
            Expr::InList(test) => {
                let operand = child(&test.expr)?;
                let values = test.list.iter().map(|value| value.as_literal().cloned());
                let values: Vec<_> = values.collect::<Option<_>>()?;
                let bytes = ScalarValue::size_of_vec(&values);
                left.listed_bytes = left.listed_bytes.checked_sub(bytes)?;
                let values = Values::new(ScalarValue::iter_to_array(values).ok()?)?;
                negated_if(test.negated, Self::In(operand.into(), values))
            }
            Expr::Like(test) if is_literal(&test.pattern) => {
                let like = Self::Like {
                    operands: [child(&test.expr)?, child(&test.pattern)?].into(),
                    escape: test.escape_char,
                    ignores_case: test.case_insensitive,
                };
                negated_if(test.negated, like)
            }
            Expr::ScalarFunction(call)
                if FUNCTIONS.contains(&call.name()) && call.args.iter().skip(1).all(is_literal) =>
            {
                let arguments = call.args.iter().map(child).collect::<Option<_>>()?;
                Self::Function(call.name().into(), arguments)
            }
            _ => return None,
        })
    }

    pub(crate) fn to_exprs(all: &[Self], functions: &dyn FunctionRegistry) -> Result<Vec<Expr>> {
        all.iter().map(|each| each.to_expr(functions)).collect()
    }

    fn to_expr(&self, functions: &dyn FunctionRegistry) -> Result<Expr> {
        let malformed = || invalid("a worker has sent a malformed condition");
        Ok(match self {
            Self::Column(name) => ident(name),
            Self::Literal(value) => value.literals()?.pop().ok_or_else(malformed)?,
            Self::Not(test) => !test.to_expr(functions)?,
            Self::IsNull(operand) => operand.to_expr(functions)?.is_null(),
            Self::Operator(operator, operands) => {
                let operator = *OPERATORS.get(*operator).ok_or_else(malformed)?;
                let operands = Self::to_exprs(operands, functions)?.into_iter();
                let joined = operands.reduce(|left, right| binary_expr(left, operator, right));
                joined.ok_or_else(malformed)?
            }
            Self::In(operand, values) => operand
                .to_expr(functions)?
                .in_list(values.literals()?, false),
            Self::Like {
                operands,
                escape,
                ignores_case,
            } => {
                let [text, pattern] = &**operands;
                let (text, pattern) = (text.to_expr(functions)?, pattern.to_expr(functions)?);
                let like = Like::new(false, text.into(), pattern.into(), *escape, *ignores_case);
                Expr::Like(like)
            }
            Self::Function(name, arguments) => functions
                .udf(name)?
                .call(Self::to_exprs(arguments, functions)?),
        })
    }
}

impl Values {
    fn new(array: ArrayRef) -> Option<Self> {
        let batch = RecordBatch::try_from_iter([("value", array)]).ok()?;
        let bytes = to_ipc(&batch.schema(), &[batch]).ok()?;
        Some(Self(BASE64_STANDARD.encode(bytes)))
    }

    fn literals(&self) -> Result<Vec<Expr>> {
        let bytes = BASE64_STANDARD
            .decode(&self.0)
            .map_err(|error| invalid(error.to_string()))?;
        let mut literals = Vec::new();
        for batch in from_ipc(bytes)?.1 {
            for row in 0..batch.num_rows() {
                literals.push(lit(ScalarValue::try_from_array(batch.column(0), row)?));
            }
        }
        Ok(literals)
    }
}

#[cfg(test)]
mod tests {
    use datafusion::prelude::{SessionContext, col};

    use super::*;

    #[test]
    fn comparisons_reach_the_server_unchanged_and_computations_do_not() {
        let passing = [
            col("a")
                .lt(lit(5))
                .or(col("a").is_null())
                .or(!col("b").like(lit("x%"))),
            col("b").in_list(vec![lit("p"), lit("q")], false),
        ];
        let staying = [
            (col("a") + lit(1)).eq(lit(2)),
            col("b").eq(lit("x".repeat(MAX_LITERAL_BYTES))),
        ];
        let state = SessionContext::new().state();
        let sent = Predicate::of_each(staying.iter().chain(&passing));
        let arrived: Vec<_> = sent
            .iter()
            .map(|predicate| predicate.to_expr(&state).unwrap())
            .collect();
        assert_eq!(arrived, passing);
    }
}
