//! Failures, grouped by what the caller should do about them.

use memwal_storage::Cause;

pub type Result<T> = std::result::Result<T, Error>;

/// It is `Clone` because one failure is the answer to everyone who waits on it.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// Correct the request.
    #[error("{0}")]
    Invalid(String),
    #[error("no such table")]
    NotFound,
    #[error("there is no column `{0}`")]
    NoSuchColumn(String),
    /// There is no such tag or branch.
    #[error("{0}")]
    NoSuchRef(String),
    /// The request contradicts the table as it is.
    #[error("{0}")]
    Conflict(String),
    /// Another commit came first, and ours definitely did not land. Plan again.
    #[error("another commit to the base table came first")]
    CommitLost,
    /// Another process owns the table now, or dropped it. Stop for good.
    #[error("{0}; this server no longer writes to it")]
    Fenced(String),
    /// The table was closed in good order.
    #[error("the server is shutting down")]
    Closed,
    /// This handle on the table is out of date. Ask for the table again.
    #[error("its shards have just changed or moved; try again")]
    Resharded,
    /// Going on would lose or corrupt rows. Stop until an operator has looked.
    #[error("{0}")]
    Damaged(String),
    /// Try again later. A write that fails this way may have landed.
    #[error("storage failed: {0}")]
    Storage(#[source] Cause),
}

impl Error {
    /// Turns `Invalid` into `Storage`: a background job's failure is not the fault of the request that
    /// awaits it.
    pub fn of_job(self) -> Self {
        match self {
            Self::Invalid(cause) => Self::Storage(cause.into()),
            other => other,
        }
    }

    /// Whether the table must stop rather than try again.
    pub fn is_fatal(&self) -> bool {
        matches!(self, Self::Fenced(_) | Self::Damaged(_))
    }
}

/// One of Lance's errors, with a message that is fit for a user.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct LanceError {
    message: String,
    #[source]
    error: lance::Error,
}

impl From<memwal_schema::Error> for Error {
    fn from(error: memwal_schema::Error) -> Self {
        match error {
            memwal_schema::Error::Invalid(problem) => Self::Invalid(problem),
            memwal_schema::Error::Conflict(problem) => Self::Conflict(problem),
            memwal_schema::Error::Damaged(problem) => Self::Damaged(problem),
        }
    }
}

impl From<memwal_storage::Error> for Error {
    fn from(error: memwal_storage::Error) -> Self {
        match error {
            memwal_storage::Error::Invalid(problem) => Self::Invalid(problem),
            memwal_storage::Error::Failed(cause) => Self::Storage(cause),
        }
    }
}

impl From<memwal_wal::Error> for Error {
    fn from(error: memwal_wal::Error) -> Self {
        match error {
            memwal_wal::Error::Fenced(_) => Self::Fenced(error.to_string()),
            memwal_wal::Error::Storage(cause) => cause.into(),
            _ => Self::Damaged(error.to_string()),
        }
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        Self::Storage(Cause::new(error))
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Storage(Cause::new(error))
    }
}

impl From<arrow::error::ArrowError> for Error {
    fn from(error: arrow::error::ArrowError) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<lance::Error> for Error {
    fn from(error: lance::Error) -> Self {
        use lance::Error::*;
        let message = without_source_locations(&error.to_string());
        match error {
            CommitConflict { .. }
            | RetryableCommitConflict { .. }
            | IncompatibleTransaction { .. } => Self::CommitLost,
            InvalidInput { .. } | InvalidRef { .. } | Schema { .. } | NotSupported { .. } => {
                Self::Invalid(message)
            }
            RefConflict { .. } => Self::Conflict(message),
            RefNotFound { .. } | VersionNotFound { .. } => Self::NoSuchRef(message),
            CorruptFile { .. } => Self::Damaged(message),
            _ => Self::Storage(Cause::new(LanceError { message, error })),
        }
    }
}

/// Lance panics on some damaged files. Here that becomes an error.
pub(crate) async fn guard<T, E: From<lance::Error>>(
    read: impl Future<Output = std::result::Result<T, E>>,
) -> std::result::Result<T, E> {
    let mut read = std::pin::pin!(read);
    let crashed = || std::task::Poll::Ready(Err(lance::Error::io("a file is malformed").into()));
    std::future::poll_fn(|context| {
        memwal_decode::guarded(|| read.as_mut().poll(context)).unwrap_or_else(crashed)
    })
    .await
}

/// Lance ends its messages with the place in its source, which means nothing to a user.
fn without_source_locations(message: &str) -> String {
    let mut parts: Vec<_> = message.split(", ").collect();
    let is_location = |part: &str| {
        let after_file = part
            .split_once(".rs:")
            .and_then(|(_, rest)| rest.split_once(':'));
        after_file.is_some_and(|(line, column)| {
            line.parse::<u32>().is_ok() && column.starts_with(|first: char| first.is_ascii_digit())
        })
    };
    parts.retain(|part| !is_location(part));
    if parts.is_empty() {
        message.into()
    } else {
        parts.join(", ")
    }
}
