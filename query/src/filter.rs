//! A condition in Lance's dialect of SQL. Lance plans it, so that it means the same at every level.

use arrow::datatypes::SchemaRef;
use datafusion::prelude::Expr;
use lance_datafusion::planner::Planner;

use crate::error::invalid;
use crate::{Error, Result};

/// Lance's planner recurses over a filter, also on threads whose stacks are not ours to size.
const MAX_TOKENS: usize = 256;

pub(crate) fn parse(filter: &str, columns: &SchemaRef) -> Result<Expr> {
    let plan = || {
        crate::sql::check_length(filter, MAX_TOKENS)?;
        let planner = Planner::new(columns.clone());
        Ok(planner.optimize_expr(planner.parse_filter(filter)?)?)
    };
    plan().map_err(blame)
}

pub(crate) fn blame(error: Error) -> Error {
    invalid(format!("`filter`: {error}"))
}
