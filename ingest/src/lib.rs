//! Takes rows from a request to a durable log entry, and on to a generation.
//!
//! To follow one row: [`Engine::write`] decodes it, `router` picks its shard, `writer` logs it and
//! acknowledges, `writer::flush` writes its MemTable as a generation, and the merger takes over.

// The futures of Lance's commits nest deeper than the default allows.
#![recursion_limit = "256"]

mod catalog;
mod ddl;
mod dedup;
mod engine;
mod error;
mod kafka;
mod memory;
mod options;
mod placement;
mod resources;
mod shard_writer;
mod write;

pub use catalog::live_table::{LiveTable, Status};
pub use ddl::alter::ColumnChange;
pub use dedup::idempotency::Remarks;
pub use engine::Engine;
pub use error::{Error, Result};
pub use kafka::{
    PartitionStatus, Replayed, Reset, Source, SourceConfig, SourceStatus, Sources, expand_variables,
};
pub use memory::budget::Reservation;
pub use options::Options;
pub use placement::cluster::{CallFailure, Cluster, Membership, Node, Role, TableLease};
pub use placement::directory_owner::DirectoryOwner;
pub use write::condition::Condition;
pub use write::request::{Op, WriteRequest, Written};

fn now_ms() -> u64 {
    let since_1970 = std::time::SystemTime::UNIX_EPOCH.elapsed();
    since_1970.unwrap_or_default().as_millis() as u64
}

/// Runs CPU work on `bytes` of data. If that is a lot, the runtime first moves its other tasks
/// off this thread, so that acknowledgements do not queue behind it.
fn compute<T>(bytes: usize, work: impl FnOnce() -> T) -> T {
    const INLINE_BYTES: usize = 64 << 10;
    if bytes <= INLINE_BYTES || has_one_thread() {
        work()
    } else {
        tokio::task::block_in_place(work)
    }
}

fn has_one_thread() -> bool {
    use tokio::runtime::{Handle, RuntimeFlavor};
    Handle::try_current()
        .is_ok_and(|runtime| runtime.runtime_flavor() == RuntimeFlavor::CurrentThread)
}
