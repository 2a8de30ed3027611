//! The tables that this process has open.

pub(crate) mod barrier;
pub(crate) mod live_table;
pub(crate) mod locks;
