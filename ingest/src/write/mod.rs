//! The write path: evolve the schema, admit the rows, and route them to their shards.

mod backfill;
pub(crate) mod condition;
pub(crate) mod evolve;
mod exact;
mod patch;
pub(crate) mod request;
pub(crate) mod route;
