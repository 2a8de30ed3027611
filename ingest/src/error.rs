//! Why a request was not carried out.

use memwal_storage::Cause;
use memwal_table::{Error as TableError, MayConflict};

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Table(#[from] TableError),
    #[error(transparent)]
    Decode(#[from] memwal_decode::Error),
    /// Nothing was written. Try again shortly.
    #[error("overloaded: {0}; try again shortly")]
    Overloaded(&'static str),
    #[error("this idempotency key was already used with another request")]
    KeyReused,
    /// Some shards may have written their part.
    #[error(
        "there is no memory for the stored cells that these patches keep; try again, with fewer rows at a time or as a backfill"
    )]
    NoRoom,
    /// Another node failed, or the cluster did. Try again later.
    #[error("{0}")]
    Upstream(String),
    /// A shard has refused a batch's offsets. Read the applied offsets again, and go on from those.
    #[error("the applied offsets have changed")]
    OutOfStep,
}

impl Error {
    pub(crate) fn moving() -> Self {
        TableError::Resharded.into()
    }

    /// Some shards may have written their part.
    pub fn changed() -> Self {
        Self::Upstream("its definition has just changed; try again".into())
    }

    /// Converts for a caller that returns table errors. Any other kind becomes a storage error.
    pub fn into_table_error(self) -> TableError {
        match self {
            Self::Table(error) => error,
            other => TableError::Storage(Cause::new(other)),
        }
    }

    /// Whether the same call may succeed later, without an operator's help.
    pub fn is_transient(&self) -> bool {
        use TableError::{CommitLost, Resharded, Storage};
        matches!(
            self,
            Self::Overloaded(_)
                | Self::NoRoom
                | Self::Upstream(_)
                | Self::Table(Storage(_) | CommitLost | Resharded)
        )
    }
}

impl From<arrow::error::ArrowError> for Error {
    fn from(error: arrow::error::ArrowError) -> Self {
        Self::Table(error.into())
    }
}

impl From<memwal_storage::Error> for Error {
    fn from(error: memwal_storage::Error) -> Self {
        TableError::from(error).into()
    }
}

impl From<memwal_schema::Error> for Error {
    fn from(error: memwal_schema::Error) -> Self {
        TableError::from(error).into()
    }
}

impl MayConflict for Error {
    fn is_commit_lost(&self) -> bool {
        matches!(self, Self::Table(TableError::CommitLost))
    }
}
