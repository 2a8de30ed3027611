//! Takes rows from a request to a durable log entry, and on to a generation.
//!
//! An [`Engine`] has four parts. The [`Catalog`] holds the open tables, and its placement says which
//! shards are this process's. [`Ddl`] creates, changes and drops tables. The [`WritePath`] brings rows
//! to a `shard_writer`, which logs and acknowledges them, and later flushes them as a generation.

// The futures of Lance's commits nest deeper than the default allows.
#![recursion_limit = "256"]

mod catalog;
mod compute;
mod ddl;
mod dedup;
mod engine;
mod error;
mod expiry;
mod options;
mod placement;
mod resources;
mod row_pool;
mod shard_writer;
mod write;

pub use catalog::{Catalog, Entered, LiveTable, Paused, Status, TableState};
pub use compute::compute;
pub use ddl::{Checkpoint, ColumnChange, Ddl};
pub use dedup::idempotency::Remarks;
pub use dedup::offsets;
pub use engine::Engine;
pub use error::{Error, Result};
pub use options::{DeclaredTables, Options};
pub use placement::DirectoryOwner;
pub use placement::cluster::{CallFailure, Cluster, Membership, Node, Role, TableLease};
pub use row_pool::{Reservation, RowPool};
pub use shard_writer::expected::{Current, Expected, KeyDigest};
pub use shard_writer::resolve::{Sequence, is_partial, sequences};
pub use write::{
    Attempt, Chosen, Condition, Creation, Decision, Evolution, IfExists, Input, Op, Records,
    WritePath, WriteRequest, Written, route_by_partition, target,
};

pub fn now_ms() -> u64 {
    let since_1970 = std::time::SystemTime::UNIX_EPOCH.elapsed();
    since_1970.unwrap_or_default().as_millis() as u64
}
