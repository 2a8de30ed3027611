//! Notices a log that was truncated below the applied offset, and has grown past it again. There is no I/O here.
//!
//! A consumer starts at the last applied record, and compares it. If that offset holds no record any more,
//! the nearest record before it decides: leader epochs only rise along a log, and a truncation begins a new one.

use memwal_ingest::offsets::Witness;

/// What one partition's log must hold below its applied offset.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LogCheck {
    pub(crate) last: Witness,
    /// The applied offset. No record was read between `last` and this.
    pub(crate) next: i64,
    /// Whether the log was seen to hold `last`.
    pub(crate) is_confirmed: bool,
}

impl LogCheck {
    pub(crate) fn new(last: Witness, next: i64) -> Self {
        Self {
            last,
            next,
            is_confirmed: false,
        }
    }

    /// Takes a record below the applied offset. False if it was written after a truncation.
    pub(crate) fn accepts(&mut self, found: Witness) -> bool {
        if found.offset == self.last.offset {
            self.is_confirmed = found.digest == self.last.digest;
            return self.is_confirmed;
        }
        let epochs = found.leader_epoch.zip(self.last.leader_epoch);
        epochs.is_none_or(|(found, last)| found <= last)
    }
}
