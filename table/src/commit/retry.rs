//! The retry loop that plans a commit again after a conflict.

use crate::Error;

/// How many times a change is planned before its caller gets [`Error::CommitLost`].
pub const MAX_COMMIT_ATTEMPTS: usize = 20;

/// An error type that can stand for [`Error::CommitLost`].
pub trait MayConflict: From<Error> {
    fn is_commit_lost(&self) -> bool;
}

impl MayConflict for Error {
    fn is_commit_lost(&self) -> bool {
        matches!(self, Self::CommitLost)
    }
}

/// Runs `attempt` until it returns a value, at most `limit` times. It is run again if it loses a commit,
/// or returns `None` because it has more to commit.
pub async fn retry_on_conflict<
    T,
    E: MayConflict,
    Attempt: Future<Output = Result<Option<T>, E>>,
>(
    limit: usize,
    attempt: impl Fn() -> Attempt,
) -> Result<T, E> {
    for _ in 0..limit {
        match attempt().await {
            Ok(Some(done)) => return Ok(done),
            Ok(None) => {}
            Err(error) if error.is_commit_lost() => {}
            Err(error) => return Err(error),
        }
    }
    Err(Error::CommitLost.into())
}
