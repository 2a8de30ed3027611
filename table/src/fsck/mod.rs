//! Checking a table's files, and repairing them.

pub(crate) mod check;
pub(crate) mod repair;
