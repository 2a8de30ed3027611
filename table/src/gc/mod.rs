//! Finding and safely deleting a table's orphan files and past state. The merger's garbage collection drives this.

pub(crate) mod own_files;
mod past_epochs;
pub(crate) mod sweeps;

pub use own_files::{
    delete_half_written, intended_files, intended_on, marked_files, read_version, settle_files,
};
pub use past_epochs::PastStates;
pub use sweeps::begin_sweep;
