//! Decides which failures of a retried job are reported to a caller that waits for it.
//!
//! An attempt that was already running may have met a fault that was over before the wait began. So a
//! waiter gives up only when an attempt that began during its wait has failed.

use memwal_table::{Error, Result};

/// The attempts of a job that makes one at a time.
#[derive(Clone, Debug, Default)]
pub struct Attempts {
    begun: AttemptCount,
    failure: Option<(AttemptCount, Error)>,
}

/// How many attempts had begun at some moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct AttemptCount(u64);

impl Attempts {
    pub fn begin(&mut self) {
        self.begun.0 += 1;
    }

    pub fn end(&mut self, failure: Option<Error>) {
        self.failure = failure.map(|error| (self.begun, error));
    }

    pub fn begun(&self) -> AttemptCount {
        self.begun
    }

    /// Fails if the last attempt to end has failed, and is not among the `earlier` ones.
    pub fn check_after(&self, earlier: AttemptCount) -> Result<()> {
        match &self.failure {
            Some((attempt, error)) if *attempt > earlier => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// The failure of the last attempt to end.
    pub fn last_error(&self) -> Option<Error> {
        self.failure.as_ref().map(|(_, error)| error.clone())
    }
}
