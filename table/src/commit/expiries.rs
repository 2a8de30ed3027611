//! Which steps of expiry a version holds, in a table with a sequence column. There is no I/O here.
//!
//! A step first has the shards remember the sequences of its rows, under its number. It then deletes the
//! rows, and the same commit adds that number to the table's config. The sequences count only in a version
//! that has the number, so any restore to before the step voids them, whether or not memwal notices it.

use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::Base;

/// The table's latest version when a step began. A restore adds a version, so it never causes a number to
/// be used again.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Deserialize, Serialize)]
pub struct ExpiryNumber(pub u64);

#[derive(Clone, Copy, Debug)]
pub struct ExpiryStep {
    pub number: ExpiryNumber,
    /// The last step that this process began before, whatever became of it.
    previous: Option<ExpiryNumber>,
}

/// Ascending.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Expiries(Vec<Run>);

/// Steps that one process committed one after another. A restart or a failed step begins a new run.
#[derive(Clone, Debug, Deserialize, Serialize)]
struct Run {
    /// It also covers the numbers between its steps, which no step had.
    numbers: RangeInclusive<u64>,
    ended_at: SystemTime,
}

impl ExpiryStep {
    pub fn new(latest: &Base, previous: Option<ExpiryNumber>) -> Self {
        let number = ExpiryNumber(latest.version());
        Self { number, previous }
    }
}

impl Expiries {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn holds(&self, number: ExpiryNumber) -> bool {
        self.0.iter().any(|run| run.numbers.contains(&number.0))
    }

    /// Whether a step with this number can still be committed.
    pub fn may_add(&self, number: ExpiryNumber) -> bool {
        self.0
            .last()
            .is_none_or(|last| *last.numbers.end() < number.0)
    }

    /// Also forgets the runs that ended more than `lifetime` ago, since the shards have forgotten their sequences.
    pub(crate) fn add(&mut self, step: ExpiryStep, now: SystemTime, lifetime: Duration) {
        debug_assert!(self.may_add(step.number));
        let continues = |last: &mut Run| step.previous == Some(ExpiryNumber(*last.numbers.end()));
        let first = match self.0.pop_if(continues) {
            Some(last) => *last.numbers.start(),
            None => step.number.0,
        };
        self.0
            .retain(|run| now.duration_since(run.ended_at).unwrap_or_default() <= lifetime);
        self.0.push(Run {
            numbers: first..=step.number.0,
            ended_at: now,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIFETIME: Duration = Duration::from_secs(200);

    /// Each step is committed at the second of its number.
    fn after(steps: impl IntoIterator<Item = (u64, Option<u64>)>) -> Expiries {
        let mut expiries = Expiries::default();
        for (number, previous) in steps {
            let step = ExpiryStep {
                number: ExpiryNumber(number),
                previous: previous.map(ExpiryNumber),
            };
            let now = SystemTime::UNIX_EPOCH + Duration::from_secs(number);
            expiries.add(step, now, LIFETIME);
        }
        expiries
    }

    fn held(expiries: &Expiries) -> Vec<u64> {
        Vec::from_iter((0..1000).filter(|number| expiries.holds(ExpiryNumber(*number))))
    }

    #[test]
    fn a_step_that_was_undone_or_never_committed_stays_void() {
        let expiries = after([(3, None), (5, Some(3)), (20, Some(12)), (30, None)]);
        assert_eq!(held(&expiries), [3, 4, 5, 20, 30]);
        assert!(!expiries.may_add(ExpiryNumber(30)) && expiries.may_add(ExpiryNumber(31)));
    }

    #[test]
    fn after_any_number_of_restarts_exactly_the_recent_steps_count() {
        let expiries = after((1..1000).step_by(2).map(|number| (number, None)));
        assert_eq!(held(&expiries), Vec::from_iter((799..1000).step_by(2)));
    }
}
