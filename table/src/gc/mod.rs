//! What garbage collection must know of the base table's files.

pub(crate) mod own_files;
pub(crate) mod sweeps;
