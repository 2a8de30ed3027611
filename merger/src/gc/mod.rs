//! Garbage collection. Each part says why nobody can still need what it deletes.

mod orphans;
mod shards;
mod versions;

pub(crate) use orphans::Sweeper;
pub(crate) use shards::ShardCollector;
pub(crate) use versions::{Retention, delete_versions_before};
