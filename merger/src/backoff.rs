//! The wait between attempts at something that keeps failing.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(50);

/// Doubles from 50 ms up to a limit.
#[derive(Debug)]
pub struct Backoff {
    next: Duration,
    limit: Duration,
}

impl Backoff {
    pub fn up_to(limit: Duration) -> Self {
        Self { next: FIRST, limit }
    }

    /// How long to wait after one more failure.
    pub fn failed(&mut self) -> Duration {
        let wait = self.next;
        self.next = (wait * 2).min(self.limit);
        wait
    }

    pub fn reset(&mut self) {
        self.next = FIRST;
    }
}
