//! Finding and safely deleting the base table's orphan files. The merger's garbage collection drives this.

pub(crate) mod own_files;
pub(crate) mod sweeps;

pub use own_files::{
    delete_half_written, intended_files, intended_on, marked_files, read_version, settle_files,
};
pub use sweeps::begin_sweep;
