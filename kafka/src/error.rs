//! Why a source cannot go on, or cannot do what it was asked.

use memwal_ingest::{Catalog, Error as IngestError};
use memwal_storage::TableName;
use memwal_table::{Error as TableError, MayConflict};
use rdkafka::error::KafkaError;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Ingest(IngestError),
    #[error("table `{0}`: {1}")]
    InTable(TableName, IngestError),
    #[error("Kafka: {0}")]
    Client(KafkaError),
    /// A broker or the schema registry has failed, or storage does not answer.
    #[error("{0}")]
    Upstream(String),
    /// Plan again from the stored offsets.
    #[error("the stored offsets or the topics have changed")]
    OutOfStep,
    /// The source cannot go on without losing records, until an operator decides.
    #[error("{0}")]
    Halted(String),
}

impl Error {
    pub(crate) fn crashed() -> Self {
        Self::Halted("the source crashed; see the log".into())
    }

    pub(crate) fn leaderless(topic: &str) -> Self {
        Self::Upstream(format!(
            "Kafka: a partition of topic `{topic}` has no leader"
        ))
    }

    /// Whether the same step may succeed later, without an operator's help.
    pub(crate) fn is_transient(&self) -> bool {
        match self {
            Self::Ingest(error) | Self::InTable(_, error) => error.is_transient(),
            Self::Client(_) | Self::Upstream(_) => true,
            Self::OutOfStep | Self::Halted(_) => false,
        }
    }

    /// Names the table that an error of the engine is about. If it has been dropped, the plan is outdated.
    pub(crate) fn in_table(self, catalog: &Catalog, table: &TableName) -> Self {
        let Self::Ingest(error) = self else {
            return self;
        };
        match catalog.map_to_retryable(error) {
            IngestError::Table(TableError::NotFound) => Self::OutOfStep,
            error => Self::InTable(table.clone(), error),
        }
    }
}

impl<E: Into<IngestError>> From<E> for Error {
    fn from(error: E) -> Self {
        match error.into() {
            IngestError::OutOfStep => Self::OutOfStep,
            other => Self::Ingest(other),
        }
    }
}

impl MayConflict for Error {
    fn is_commit_lost(&self) -> bool {
        matches!(self, Self::Ingest(error) if error.is_commit_lost())
    }
}
