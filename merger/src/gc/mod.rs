//! Garbage collection. Each part says why nobody can still need what it deletes.

pub(crate) mod orphans;
mod shards;
pub(crate) mod versions;

pub(crate) use shards::ShardCollector;
