//! Moves generations into the base table.

mod backoff;
mod merge;
mod schedule;

pub use backoff::Backoff;
pub use schedule::Merger;
