//! A shard's log, in the layout of Lance's MemWAL specification.
//!
//! The log is a sequence of numbered slots. Each holds one Arrow IPC stream, created only if the slot is
//! empty, so the store itself decides between two writers. A new writer puts a *fence* in the next slot;
//! the old writer's next append collides with it.

mod appender;
mod entry;
mod log;
#[cfg(test)]
mod tests;

use std::fmt;

pub use appender::Appender;
pub use entry::{EncodedEntry, Entry};
pub use log::Log;

/// Counts the writers a shard has had. The highest epoch owns the shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Epoch(pub u64);

/// A slot of the log. The first is 1, and 0 stands for "before the first".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position(pub u64);

impl Position {
    /// The slot after this one.
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Failures of the log, grouped by what the caller should do.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Stop writing for good.
    #[error("another writer took the shard over, with epoch {0}")]
    Fenced(Epoch),
    /// Stop, and tell the operator: going on would skip acknowledged rows.
    #[error("log entry /{path} {problem}")]
    Damaged {
        path: object_store::path::Path,
        problem: String,
    },
    /// Try again. An append that fails this way may have landed.
    #[error(transparent)]
    Storage(#[from] object_store::Error),
    /// The batches cannot be written as Arrow IPC.
    #[error("cannot encode a log entry: {0}")]
    Encode(#[from] arrow::error::ArrowError),
}

type Result<T> = std::result::Result<T, Error>;

/// The specification's file name for a number: its bits reversed, which spreads consecutive
/// files over an object store's key space.
pub fn numbered_name(number: u64, extension: &str) -> String {
    format!("{:064b}.{extension}", number.reverse_bits())
}

/// The inverse of [`numbered_name`].
pub fn name_number(name: &str, extension: &str) -> Option<u64> {
    let bits = name.strip_suffix(extension)?.strip_suffix('.')?;
    let reversed = u64::from_str_radix(bits, 2).ok()?;
    (bits.len() == 64).then(|| reversed.reverse_bits())
}
