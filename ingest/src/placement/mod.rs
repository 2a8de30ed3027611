//! Which process writes which shard.

pub(crate) mod cluster;
pub(crate) mod directory_owner;
mod shards;
mod sharing;
mod tend;
