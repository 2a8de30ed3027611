//! Why a call to storage has failed.

use std::fmt;
use std::sync::Arc;

use object_store::path::Path;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A name, a URL or a store that cannot be used.
    #[error("{0}")]
    Invalid(String),
    /// Try again later. A write that fails this way may have landed.
    #[error("storage failed: {0}")]
    Failed(#[source] Cause),
}

/// An error of any type that can be cloned, so that everyone who waits on one failure can have it.
#[derive(Clone, Debug)]
pub struct Cause {
    context: Option<String>,
    error: Arc<dyn std::error::Error + Send + Sync>,
}

impl Cause {
    pub fn new(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self {
            context: None,
            error: error.into().into(),
        }
    }

    /// Names what has failed, in front of the message.
    pub fn context(self, subject: impl fmt::Display) -> Self {
        Self {
            context: Some(subject.to_string()),
            error: Arc::new(self),
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.context {
            Some(subject) => write!(f, "{subject}: {}", self.error),
            None => write!(f, "{}", self.error),
        }
    }
}

impl std::error::Error for Cause {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.error)
    }
}

impl From<&str> for Cause {
    fn from(message: &str) -> Self {
        Self::new(message)
    }
}

impl From<String> for Cause {
    fn from(message: String) -> Self {
        Self::new(message)
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        Self::Failed(Cause::new(error))
    }
}

/// The innermost cause, which is the most specific. An HTTP client's own message names only the URL.
pub fn root_cause<'a>(error: &'a (dyn std::error::Error + 'static)) -> &'a dyn std::error::Error {
    error.source().map_or(error, root_cause)
}

/// Turns an I/O error into one that names `path`.
pub(crate) fn at(path: &Path) -> impl Fn(std::io::Error) -> Error {
    move |error| Error::Failed(Cause::new(error).context(format_args!("/{path}")))
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;
    use std::io::ErrorKind;

    use super::*;

    #[test]
    fn a_failure_names_its_file_and_keeps_its_cause() {
        let error = at(&"a/b".into())(std::io::Error::new(ErrorKind::StorageFull, "full"));
        assert_eq!(error.to_string(), "storage failed: /a/b: full");
        let mut causes = std::iter::successors(error.source(), |cause| (*cause).source());
        let kind = causes.find_map(|cause| Some(cause.downcast_ref::<std::io::Error>()?.kind()));
        assert_eq!(kind, Some(ErrorKind::StorageFull));
    }
}
