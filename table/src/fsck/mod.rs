//! Checking a table's files, and repairing them.

pub(crate) mod check;
pub(crate) mod repair;

pub use check::{Fault, check};
pub use repair::{SET_ASIDE_DIR, repair};
