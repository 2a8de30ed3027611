//! Where a source reads from, and what it has applied.

pub(crate) mod log_check;
pub(crate) mod partition;
pub(crate) mod plan;
pub(crate) mod redelivery;
pub(crate) mod reset;
pub(crate) mod starts;
pub(crate) mod stored;
pub(crate) mod tombstones;
pub(crate) mod truncate;
