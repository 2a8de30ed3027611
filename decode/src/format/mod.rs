//! The input formats. Each is read into values, or into Arrow batches.

pub(crate) mod body;
pub(crate) mod constants;
pub(crate) mod csv;
mod flat;
pub(crate) mod ipc;
mod ipc_file;
pub(crate) mod json;
pub(crate) mod lines;
pub(crate) mod options;
mod parquet;
pub(crate) mod parts;
mod unpack;
pub(crate) mod wire;
mod word;
