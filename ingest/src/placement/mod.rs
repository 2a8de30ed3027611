//! Which process writes which shard, and how the others reach it.
//!
//! A [`Standalone`] server owns its data directory and every shard in it. A [`cluster::Clustered`] one
//! shares both. Correctness depends on neither: claiming a shard fences whoever had it.

pub(crate) mod cluster;
mod directory_owner;
mod standalone;

use std::fmt::Debug;
use std::sync::Arc;

use async_trait::async_trait;
use memwal_storage::TableName;
use memwal_table::{Error as TableError, Table};

use crate::catalog::Slot;
use crate::dedup::idempotency::IdempotencyRecord;
use crate::dedup::offsets::AppliedOffsets;
use crate::shard_writer::{Applied, Origin};
use crate::write::ShardBatch;
use crate::{Catalog, Entered, LiveTable, Reservation, Result, TableLease};

pub use directory_owner::DirectoryOwner;
pub(crate) use standalone::Standalone;

/// What this process does for one table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Assignment {
    /// Whether it writes each shard.
    pub(crate) shards: Vec<bool>,
    /// Whether it merges, compacts, indexes and collects garbage.
    pub(crate) maintains: bool,
    pub(crate) peers: Peers,
    /// Changes when the node joins again, which forces a reopen: it may have lost any shard meanwhile.
    node_id: String,
}

/// The other memwal processes that work on a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Peers {
    None,
    /// One that commits to the base table.
    Merger,
    /// Any number, which also write shards.
    Writers,
}

/// Which tables this process opens, and with what assignment.
#[async_trait]
pub(crate) trait Placement: ShardAccess + Debug + Send + Sync {
    /// Runs once, before the first table is opened.
    async fn join(&self);

    /// Follows what other processes do, for as long as this one serves.
    async fn follow(&self, catalog: &Catalog);

    /// Returns once assignments are no older than this call.
    async fn refresh(&self) -> memwal_table::Result<()>;

    /// Fails with [`TableError::Fenced`] once another server has replaced this one.
    async fn check_directory(&self) -> memwal_table::Result<()>;

    /// Reads a table from storage, and claims nothing.
    async fn load(&self, name: &TableName) -> memwal_table::Result<Option<Table>>;

    async fn assign(&self, table: &Table) -> Assignment;

    /// How often in a row a table is opened while other processes win its shards. At least 1.
    fn claim_attempts(&self) -> usize;

    /// What the catalog answers for a name that it does not have.
    async fn find_unknown(&self, catalog: &Catalog, name: &TableName) -> Slot;

    /// Whether a table that has stopped for this reason is opened again.
    fn reopens_after(&self, reason: &TableError) -> bool;

    /// Whether the catalog must open the table again, since another process has changed or taken it,
    /// or since its assignment has changed.
    fn must_reopen(&self, table: &LiveTable) -> bool;

    /// Takes the table lease, which moves all the table's shards to this node. `None` if there are no
    /// other nodes.
    async fn lease(&self, name: &TableName) -> Result<Option<TableLease>>;

    /// Brings the catalog's entry up to date before a table is created, resumed or dropped.
    async fn catch_up(&self, catalog: &Catalog, name: &TableName);

    /// Completes a drop that another process left unfinished.
    async fn finish_drop(&self, catalog: &Catalog, name: &TableName) -> Result<()>;

    /// Posts a change notification in storage, after a table was created, resumed or dropped.
    async fn post_notification(&self) -> memwal_storage::Result<()>;

    /// Asks the other writers to reload a table, so that the next request sees a change on whichever node
    /// it arrives. A node that misses the call finds out by itself, and its rows are refused until then.
    async fn announce(&self, name: &TableName);
}

/// Reaches a table's shards, on whichever nodes they are.
#[async_trait]
pub(crate) trait ShardAccess {
    async fn enter(&self, catalog: &Catalog, table: Arc<LiveTable>) -> Result<Entered>;

    /// Returns once every part is durable, with what became of each, in any order.
    async fn log_parts(
        &self,
        catalog: &Catalog,
        table: &Entered,
        parts: Vec<(ShardBatch, Origin)>,
        memory: Reservation,
    ) -> Result<Vec<Applied>>;

    /// The offsets of each shard that rows are routed to. Unless they are confirmed, they may be those
    /// of a former owner, and so too low.
    async fn applied_offsets(
        &self,
        catalog: &Catalog,
        table: &LiveTable,
        must_confirm: bool,
    ) -> Result<Vec<AppliedOffsets>>;

    /// The idempotency records that these shards have under the key of `offered`.
    async fn recall(
        &self,
        catalog: &Catalog,
        table: &LiveTable,
        shards: Vec<usize>,
        offered: &IdempotencyRecord,
    ) -> Result<Vec<IdempotencyRecord>>;

    /// Returns once the shards of other nodes have flushed what they had acknowledged.
    async fn flush_remote_shards(&self, catalog: &Catalog, table: &LiveTable) -> Result<()>;
}
