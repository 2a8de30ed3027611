//! What can be wrong with a body, a row or a value.

use std::fmt;

use arrow::datatypes::DataType;
use memwal_schema::shorten;
use serde::{Deserialize, Serialize};

/// Why a whole body was refused.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Malformed(String),
    /// A body of text is malformed at this line.
    #[error("{reason} at line {line}")]
    Syntax { reason: String, line: usize },
    #[error("{0}")]
    TooLarge(String),
    #[error("{0}")]
    Row(Rejection),
    /// Only with [`crate::UnknownFields::Report`]: infer a wider schema and decode again.
    #[error("the rows have fields that the table lacks")]
    NewFields,
    /// Only with [`crate::Target::widening`]: give this field a wider type, and decode again.
    #[error("a value needs `{}` to be {to}", path.join("."))]
    TooNarrow {
        /// The names of the column and of the struct members within it.
        path: Vec<String>,
        to: DataType,
    },
}

impl Error {
    #[cold]
    pub(crate) fn too_many_rows(limit_bytes: usize) -> Self {
        Self::TooLarge(format!(
            "the rows take more than {limit_bytes} bytes in memory; send fewer at a time"
        ))
    }

    pub(crate) fn named_twice(column: &str) -> Self {
        let column = shorten(column);
        Self::Malformed(format!(
            "two fields would both fill column `{column}`; rename it, and the other gets a new one"
        ))
    }

    pub(crate) fn too_many_columns(limit: usize) -> Self {
        Self::TooLarge(format!("more than {limit} columns"))
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Malformed(error.to_string())
    }
}

/// A row that cannot be stored.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Rejection {
    /// Counted from 1.
    pub row: usize,
    /// Where the row starts, in a body of text.
    pub line: Option<usize>,
    pub problem: Problem,
}

/// What is wrong with a row.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Problem {
    /// The column, with dots for nested fields. `None` if the row as a whole is at fault.
    pub column: Option<String>,
    pub reason: String,
}

impl Problem {
    pub fn new(reason: impl Into<String>) -> Self {
        let reason = reason.into();
        Self {
            column: None,
            reason,
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(column) = &self.column {
            write!(f, "column `{column}`: ")?;
        }
        f.write_str(&self.reason)
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "row {}", self.row)?;
        if let Some(line) = self.line.filter(|line| *line != self.row && *line != 1) {
            write!(f, " (line {line})")?;
        }
        write!(f, ": {}", self.problem)
    }
}

/// Why a value was not added: its own fault, or a reason to stop altogether.
#[derive(Debug)]
pub(crate) enum ValueError {
    Value(Box<Problem>),
    Body(Box<Error>),
}

impl ValueError {
    /// The path is filled in by [`Self::within`].
    pub(crate) fn too_narrow(to: DataType) -> Self {
        let path = Vec::new();
        Error::TooNarrow { path, to }.into()
    }

    /// Records that the value was found inside the field `name`.
    pub(crate) fn within(mut self, name: &str) -> Self {
        if let Self::Body(error) = &mut self
            && let Error::TooNarrow { path, .. } = &mut **error
        {
            path.insert(0, name.into());
        }
        if let Self::Value(problem) = &mut self {
            let name = shorten(name);
            problem.column = Some(match problem.column.take() {
                Some(inner) => format!("{name}.{inner}"),
                None => name,
            });
        }
        self
    }

    /// Separates a bad row, which the caller may skip, from a failure of the body.
    pub(crate) fn into_problem(self) -> Result<Problem, Error> {
        match self {
            Self::Value(problem) => Ok(*problem),
            Self::Body(error) => Err(*error),
        }
    }
}

impl From<String> for ValueError {
    fn from(reason: String) -> Self {
        Self::Value(Box::new(Problem::new(reason)))
    }
}

impl From<&str> for ValueError {
    fn from(reason: &str) -> Self {
        reason.to_owned().into()
    }
}

impl From<Error> for ValueError {
    fn from(error: Error) -> Self {
        Self::Body(Box::new(error))
    }
}

impl From<arrow::error::ArrowError> for Error {
    fn from(error: arrow::error::ArrowError) -> Self {
        Self::Malformed(format!("invalid Arrow data: {error}"))
    }
}
