//! Which steps of expiry a version holds, in a table with a sequence column. There is no I/O here.
//!
//! A step first has the shards remember the sequences of its rows, under its number. It then deletes the
//! rows, and the same commit adds that number to the table's config. The sequences count only in a version
//! that has the number, so any restore to before the step voids them, whether or not memwal notices it.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::Base;

/// A restart or a failed step begins a range. Beyond this many, the oldest two are joined.
const MAX_RANGES: usize = 64;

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

/// Ascending. A range also covers the numbers between its steps, which no step had.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Expiries(Vec<RangeInclusive<u64>>);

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
        self.0.iter().any(|range| range.contains(&number.0))
    }

    /// Whether a step with this number can still be committed.
    pub fn may_add(&self, number: ExpiryNumber) -> bool {
        self.0.last().is_none_or(|last| *last.end() < number.0)
    }

    pub(crate) fn add(&mut self, step: ExpiryStep) {
        debug_assert!(self.may_add(step.number));
        let number = step.number.0;
        match self.0.last_mut() {
            Some(last) if step.previous == Some(ExpiryNumber(*last.end())) => {
                *last = *last.start()..=number;
            }
            _ => self.0.push(number..=number),
        }
        if self.0.len() > MAX_RANGES {
            let oldest = self.0.remove(0);
            self.0[0] = *oldest.start()..=*self.0[0].end();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(number: u64, previous: Option<u64>) -> ExpiryStep {
        ExpiryStep {
            number: ExpiryNumber(number),
            previous: previous.map(ExpiryNumber),
        }
    }

    #[test]
    fn a_step_that_was_undone_or_never_committed_stays_void() {
        let mut expiries = Expiries::default();
        for (number, previous) in [(3, None), (7, Some(3)), (20, Some(12)), (30, None)] {
            expiries.add(step(number, previous));
        }
        assert_eq!(expiries.0, [3..=7, 20..=20, 30..=30]);
        assert!(!expiries.holds(ExpiryNumber(12)));
        assert!(!expiries.may_add(ExpiryNumber(30)) && expiries.may_add(ExpiryNumber(31)));
    }

    #[test]
    fn restarts_lose_no_step_and_do_not_grow_the_list_for_ever() {
        let (mut expiries, numbers) = (Expiries::default(), (1..1000).step_by(2));
        numbers
            .clone()
            .for_each(|number| expiries.add(step(number, None)));
        assert_eq!(expiries.0.len(), MAX_RANGES);
        assert!(
            numbers
                .map(ExpiryNumber)
                .all(|number| expiries.holds(number))
        );
    }
}
