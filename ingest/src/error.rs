//! Why a request was not carried out.

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Table(#[from] memwal_table::Error),
    #[error(transparent)]
    Decode(#[from] memwal_decode::Error),
    /// Nothing was written. Try again shortly.
    #[error("overloaded: {0}; try again shortly")]
    Overloaded(&'static str),
    #[error("this idempotency key was already used with another request")]
    KeyReused,
}

impl From<arrow::error::ArrowError> for Error {
    fn from(error: arrow::error::ArrowError) -> Self {
        Self::Table(error.into())
    }
}
