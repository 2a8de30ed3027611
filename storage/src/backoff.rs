//! The wait between attempts at something that keeps failing.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(50);

/// Exponential backoff from 50 ms up to a limit. Each wait is shortened by up to a quarter, at random,
/// so that tasks which failed together do not retry together.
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
        wait.mul_f64(rand::random_range(0.75..=1.0))
    }

    pub fn reset(&mut self) {
        self.next = FIRST;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_the_limit_less_their_jitter() {
        let mut backoff = Backoff::up_to(Duration::from_millis(300));
        for most in [50, 100, 200, 300, 300].map(Duration::from_millis) {
            assert!((most * 3 / 4..=most).contains(&backoff.failed()));
        }
        backoff.reset();
        assert!(backoff.failed() <= FIRST);
    }
}
