//! Which process writes which shard.

pub(crate) mod cluster;
mod shards;
mod sharing;
mod tend;
