//! Why a table cannot be read as asked.

use crate::Error as TableError;

pub(super) type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Table(#[from] TableError),
    #[error("{0}")]
    NoSuchVersion(String),
    #[error("{0} has expired; the table's `retain` says how long versions stay")]
    Expired(String),
    #[error(
        "overloaded: other nodes have more unflushed rows than this one can hold; try again shortly, or lower `memtable_size`"
    )]
    TailsTooLarge,
}

pub(super) fn invalid(problem: impl Into<String>) -> Error {
    TableError::Invalid(problem.into()).into()
}

/// For a read that a write depends on.
impl From<Error> for TableError {
    fn from(error: Error) -> Self {
        match error {
            Error::Table(error) => error.of_job(),
            other => Self::Storage(memwal_storage::Cause::new(other)),
        }
    }
}

impl From<lance::Error> for Error {
    fn from(error: lance::Error) -> Self {
        Self::Table(error.into())
    }
}

impl From<memwal_storage::Error> for Error {
    fn from(error: memwal_storage::Error) -> Self {
        Self::Table(error.into())
    }
}

impl From<arrow::error::ArrowError> for Error {
    fn from(error: arrow::error::ArrowError) -> Self {
        Self::Table(error.into())
    }
}
