//! What garbage collection must know of the base table's files.

pub(crate) mod own_files;
pub(crate) mod sweeps;

pub use own_files::{delete_half_written, intended_files, marked_files, settle_files};
pub use sweeps::begin_sweep;
