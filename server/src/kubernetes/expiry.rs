//! Lease expiry: decides when another node's Lease has run out. There is no I/O here.
//!
//! Clocks of different nodes are never compared: a Lease expires once this node has *observed* it unchanged
//! for its duration. A pause of this process, or an outage of the API server, counts for at most
//! `MAX_STEP`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

/// The most that the time between two listings counts for.
const MAX_STEP: Duration = Duration::from_millis(1500);

#[derive(Debug, Default)]
pub(super) struct LeaseExpiry {
    /// For how long each resource version has been seen. A renewal makes a new one.
    by_version: HashMap<String, Duration>,
    listed_at: Option<Instant>,
}

impl LeaseExpiry {
    pub(super) fn observe(&mut self, versions: impl Iterator<Item = String>, now: Instant) {
        let before = self.listed_at.replace(now).unwrap_or(now);
        let step = MAX_STEP.min(now - before);
        let with_age = |version: String| match self.by_version.get(&version) {
            Some(age) => (version, *age + step),
            None => (version, Duration::ZERO),
        };
        self.by_version = versions.map(with_age).collect();
    }

    pub(super) fn of(&self, version: &str) -> Duration {
        self.by_version.get(version).copied().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_silence_that_was_watched_counts() {
        let (mut expiry, start) = (LeaseExpiry::default(), Instant::now());
        for (second, renewed) in [(0, "1"), (1, "2"), (2, "2"), (600, "2")] {
            expiry.observe(
                ["dead", renewed].map(String::from).into_iter(),
                start + Duration::from_secs(second),
            );
        }
        let seconds = ["dead", "1", "2"].map(|version| expiry.of(version).as_secs_f64());
        assert_eq!(seconds, [3.5, 0.0, 2.5]);
    }
}
