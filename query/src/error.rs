//! Why a read has no answer.

use arrow::error::ArrowError;
use datafusion::error::DataFusionError;
use memwal_table::Error as TableError;
use memwal_table::snapshot::Error as ReadError;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Table(#[from] TableError),
    /// The request is wrong, whatever the table's files hold.
    #[error("{0}")]
    Invalid(String),
    /// Any but [`ReadError::Table`].
    #[error(transparent)]
    Read(ReadError),
    #[error("the query took longer than `limits.query_time` allows")]
    TimedOut,
    #[error(
        "the query needs more than its share of the memory budget, or more disk than `limits.query_spill`"
    )]
    OutOfMemory,
    #[error("the query could not spill to the directory that TMPDIR names: {0}")]
    NoSpill(String),
    #[error("overloaded: too many queries are running; try again shortly")]
    Busy,
    #[error("the query crashed; see the log")]
    Crashed,
    #[error("no process could be started for the query: {0}")]
    NoWorker(String),
    #[error("this token may not read it")]
    Forbidden,
    /// A damaged file was being read when the query failed with the second error.
    #[error("{0} ({1})")]
    BesideDamage(TableError, Box<Error>),
    /// A failure of one table in a query that may read several.
    #[error("table `{0}`: {1}")]
    InTable(String, Box<Error>),
}

impl Error {
    /// Whether reading a damaged file can fail a query in this way.
    pub fn may_be_from_damage(&self) -> bool {
        match self {
            Self::InTable(_, error) => error.may_be_from_damage(),
            Self::Table(error) => matches!(
                error,
                TableError::Invalid(_) | TableError::Damaged(_) | TableError::Storage(_)
            ),
            Self::Crashed | Self::OutOfMemory | Self::NoSpill(_) => true,
            _ => false,
        }
    }

    pub(crate) fn in_table(self, name: &str) -> Self {
        Self::InTable(name.into(), self.into())
    }
}

impl From<ReadError> for Error {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Table(error) => Self::Table(error),
            other => Self::Read(other),
        }
    }
}

pub(crate) fn invalid(problem: impl Into<String>) -> Error {
    Error::Invalid(problem.into())
}

/// A failure while rows were read, which is the request's fault unless a file is damaged.
pub(crate) fn failed_to_run(problem: String) -> Error {
    TableError::Invalid(problem).into()
}

impl From<lance::Error> for Error {
    fn from(error: lance::Error) -> Self {
        // A filter's failure comes back through Lance's plan.
        let ours = causes(&error).find_map(|cause| cause.downcast_ref::<Self>().cloned());
        use lance::Error::{Arrow, Execution, FieldNotFound, Index};
        let is_of_query = matches!(
            error,
            Arrow { .. } | Execution { .. } | FieldNotFound { .. } | Index { .. }
        );
        ours.unwrap_or_else(|| match TableError::from(error) {
            TableError::Storage(cause) if is_of_query => failed_to_run(cause.to_string()),
            other => other.into(),
        })
    }
}

fn causes<'a>(
    error: &'a (dyn std::error::Error + 'static),
) -> impl Iterator<Item = &'a (dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error), |cause| cause.source())
}

impl From<ArrowError> for Error {
    fn from(error: ArrowError) -> Self {
        Self::Table(error.into())
    }
}

impl From<memwal_storage::Error> for Error {
    fn from(error: memwal_storage::Error) -> Self {
        TableError::from(error).into()
    }
}

impl From<Error> for DataFusionError {
    fn from(error: Error) -> Self {
        Self::External(error.into())
    }
}

fn is_of_storage(error: &lance::Error) -> bool {
    match error {
        // The chain of causes skips the error that this wraps.
        lance::Error::Shared { source } => is_of_storage(source),
        lance::Error::IO { .. }
        | lance::Error::NotFound { .. }
        | lance::Error::CorruptFile { .. } => true,
        _ => false,
    }
}

/// Unless storage or memory failed, the query itself is at fault.
impl From<DataFusionError> for Error {
    fn from(error: DataFusionError) -> Self {
        for cause in causes(&error) {
            if let Some(ours) = cause.downcast_ref::<Self>() {
                return ours.clone();
            }
            if cause.downcast_ref().is_some_and(is_of_storage) {
                return TableError::Storage(cause.to_string().into()).into();
            }
        }
        match error.find_root() {
            DataFusionError::ResourcesExhausted(_) => Self::OutOfMemory,
            DataFusionError::IoError(cause) => Self::NoSpill(cause.to_string()),
            DataFusionError::ArrowError(cause, _) if matches!(**cause, ArrowError::IoError(..)) => {
                Self::NoSpill(cause.to_string())
            }
            root @ (DataFusionError::SQL(..)
            | DataFusionError::Plan(_)
            | DataFusionError::SchemaError(..)
            | DataFusionError::NotImplemented(_)) => invalid(root.strip_backtrace()),
            root => failed_to_run(root.strip_backtrace()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_file_that_several_reads_share_is_not_the_fault_of_the_query() {
        let source = lance::Error::not_found("data/a.lance").into();
        let error = Error::from(DataFusionError::from(lance::Error::Shared { source }));
        assert!(
            matches!(error, Error::Table(TableError::Storage(_))),
            "{error:?}"
        );
    }
}
