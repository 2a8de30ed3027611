//! A table that this process serves: the writers of its shards, and its merger if that is here.

mod open;
mod status;
mod watch;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use futures::future::{join_all, try_join_all};
use memwal_decode::{Target, Widening};
use memwal_merger::{Maintainer, Request, request_elsewhere};
use memwal_schema::Definition;
use memwal_storage::TableName;
use memwal_table::snapshot::TableReader;
use memwal_table::{Base, Error as TableError, Table, ddl};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::barrier::Barrier;
use crate::dedup::carried_over::ShardingEpoch;
use crate::dedup::offsets::AppliedOffsets;
use crate::expiry::ExpiryRounds;
use crate::placement::{Assignment, Peers};
use crate::row_pool::MAX_WAIT_FOR_ROOM;
use crate::shard_writer::{Applied, Origin, ShardWriter, WriterContext};
use crate::write::ShardBatch;
use crate::write::request::Counters;
use crate::{Error, Reservation, Result};

pub use status::{Status, TableState};

/// A shard with this many unmerged generations takes no writes until the merger catches up.
const MAX_UNMERGED_GENERATIONS: usize = 64;

#[derive(Debug)]
pub struct LiveTable {
    pub(crate) shared: Arc<WriterContext>,
    pub(crate) assignment: Assignment,
    /// One for each shard; `None` for a shard of another process.
    writers: Vec<Option<ShardWriter>>,
    pub(super) barrier: Barrier,
    pub(crate) counters: Arc<Counters>,
    /// The columns that hold an integer which float64 would round.
    pub(crate) unwidenable: Mutex<HashSet<String>>,
    pub(crate) expiry: ExpiryRounds,
    maintainer: Option<Arc<Maintainer>>,
    notified: Arc<Notify>,
    next_shard: AtomicUsize,
}

impl LiveTable {
    pub fn name(&self) -> &TableName {
        self.table().name()
    }

    pub fn definition(&self) -> Definition {
        self.base().definition()
    }

    /// Returns a version of the base table that holds every write which this process has acknowledged.
    /// Fails if another process has taken the table over, whose writes that version could lack.
    pub async fn sync(&self) -> memwal_table::Result<u64> {
        self.table().check_running()?;
        self.table().check_owner().await?;
        self.flush_and_merge().await
    }

    pub(crate) async fn flush_and_merge(&self) -> memwal_table::Result<u64> {
        self.flush().await?;
        self.shared.merger.merge_published().await
    }

    /// Syncs, compacts, catches up indexes and collects garbage. Returns the version after that.
    pub async fn optimize(&self) -> memwal_table::Result<u64> {
        self.sync().await?;
        self.maintain(Request::Optimize).await
    }

    pub(crate) async fn maintain(&self, request: Request) -> memwal_table::Result<u64> {
        match &self.maintainer {
            Some(maintainer) => maintainer.request(request).await?,
            None => request_elsewhere(self.table(), request).await?,
        }
        Ok(self.base().version())
    }

    /// Flushes the acknowledged writes, and merges them too if this process maintains the table.
    pub(crate) async fn drain(&self) -> memwal_table::Result<()> {
        match self.assignment.maintains {
            true => self.flush_and_merge().await.map(drop),
            false => self.flush().await,
        }
    }

    async fn flush(&self) -> memwal_table::Result<()> {
        self.table().check_running()?;
        let flushes: Vec<_> = self.writers().map(ShardWriter::flush).collect();
        try_join_all(flushes).await.map(drop)
    }

    /// Reads the latest version of the base table, if other memwal processes work on it.
    pub(crate) async fn refresh_if_shared(&self) -> memwal_table::Result<()> {
        if self.assignment.peers != Peers::None {
            self.table().refresh().await?;
        }
        Ok(())
    }

    /// Whether another node has changed the table's columns, key or settings since the version `known`.
    /// Outside a cluster only a server that has replaced this one can have, and then this fails.
    pub(crate) async fn has_changed_elsewhere(&self, known: &Base) -> memwal_table::Result<bool> {
        if self.assignment.peers != Peers::Writers {
            self.table().check_owner().await?;
            return Ok(false);
        }
        match self.table().refresh().await {
            Ok(latest) => Ok(!Arc::ptr_eq(latest.layout(), known.layout())
                || latest.settings() != known.settings()),
            Err(TableError::Fenced(_)) => Ok(true),
            Err(error) => Err(error),
        }
    }

    /// Queues the parts in their order, on shards of this process. Returns once all are durable.
    pub(crate) async fn log_parts(
        &self,
        parts: Vec<(ShardBatch, Origin)>,
        mut memory: Reservation,
    ) -> Result<Vec<Applied>> {
        let (is_only_part, mut answers) = (parts.len() == 1, Vec::new());
        for (part, origin) in parts {
            let writer = self.writer(part.shard)?;
            let mut write = part.into_write(origin, &mut memory);
            if is_only_part {
                // Rows that were not copied keep the request's body alive.
                write.memory.absorb(std::mem::take(&mut memory));
            }
            answers.push(writer.write(write));
        }
        let answers = join_all(answers).await.into_iter();
        answers.map(|answer| answer?.into_applied()).collect()
    }

    pub(crate) fn look_for_requests(&self) {
        self.notified.notify_one();
    }

    /// Makes decoding into `target` stop at a value that needs a wider column, if that column may be widened.
    pub fn widening(&self, base: &Base, target: Target) -> Target {
        let unwidenable = self.unwidenable.lock();
        target.widening(|column| match unwidenable.contains(column.name()) {
            true => Widening::Never,
            false => ddl::allowed_widening(base, column),
        })
    }

    /// Reads every write that has been acknowledged; in a cluster, once it has caught up.
    pub fn reader(&self) -> &Arc<TableReader> {
        &self.shared.reader
    }

    pub fn table(&self) -> &Arc<Table> {
        &self.shared.table
    }

    /// The latest version of the base table that this process has seen.
    pub(crate) fn base(&self) -> Arc<Base> {
        self.shared.table.base()
    }

    pub(crate) fn past_sharding_epochs(&self) -> &[ShardingEpoch] {
        &self.shared.carried_over.sharding_epochs
    }

    /// Fails if the shard is not ours.
    pub(crate) fn writer(&self, shard: usize) -> Result<&ShardWriter> {
        let writer = self.writers.get(shard).and_then(Option::as_ref);
        writer.ok_or_else(Error::moving)
    }

    pub(crate) fn writers(&self) -> impl Iterator<Item = &ShardWriter> {
        self.writers.iter().flatten()
    }

    /// The number of shards that rows are routed to.
    pub(crate) fn routed_shards(&self) -> usize {
        self.base().settings().shards as usize
    }

    /// The applied offsets of each shard that rows are routed to. Fails unless all are ours.
    pub fn applied_offsets(&self) -> Result<Vec<AppliedOffsets>> {
        (0..self.routed_shards())
            .map(|shard| Ok(self.writer(shard)?.applied_offsets()))
            .collect()
    }

    /// The applied offsets of the shards that were ahead of the others when the table was resharded.
    pub fn offsets_before_resharding(&self) -> impl Iterator<Item = &AppliedOffsets> {
        let epochs = self.past_sharding_epochs().iter();
        epochs.flat_map(ShardingEpoch::ahead)
    }

    /// Spreads rows without a key over the shards: over our own, if we have any.
    pub(crate) fn any_shard(&self) -> usize {
        let (shards, next) = (self.routed_shards(), self.next_shard.fetch_add(1, Relaxed));
        (0..shards)
            .map(|step| (next % shards + step) % shards)
            .find(|shard| self.assignment.shards[*shard])
            .unwrap_or(next % shards)
    }

    pub(crate) async fn alter(&self, definition: &Definition) -> Result<()> {
        self.alter_by(ddl::alter(self.table(), definition)).await
    }

    /// Runs something that may change the table's settings, and has the writers follow.
    pub(crate) async fn alter_by<T>(
        &self,
        change: impl Future<Output = memwal_table::Result<T>>,
    ) -> Result<()> {
        self.table().check_running()?;
        let freshness = self.base().settings().freshness();
        change.await?;
        if self.base().settings().freshness() < freshness {
            // The writers' flush timers were set from the old, longer `freshness`.
            self.writers().for_each(|writer| drop(writer.flush()));
        }
        Ok(())
    }

    /// Delays or refuses writes to these shards while flushes fail or merges lag, so that one table in
    /// trouble cannot take all the memory or pile up unbounded work.
    pub(crate) async fn admit(&self, shards: &[usize]) -> Result<()> {
        self.table().check_running()?;
        let flush_error = |shard: &usize| self.writers[*shard].as_ref()?.flush_error();
        if let Some(error) = shards.iter().find_map(flush_error)
            && self.unflushed_bytes() > self.shared.row_pool.ceiling_bytes() / 4
        {
            return Err(error.into());
        }
        let is_behind = |shard: &usize| {
            let manifest = self.table().shards()[*shard].manifest();
            manifest.generations().count() >= MAX_UNMERGED_GENERATIONS
        };
        if shards.iter().any(is_behind) {
            let merging = Box::pin(self.shared.merger.merge_published());
            let merged = timeout(MAX_WAIT_FOR_ROOM, merging).await;
            if shards.iter().any(is_behind) {
                merged.map_err(|_| Error::Overloaded("the merger is behind"))??;
            }
        }
        Ok(())
    }

    /// Stops the table, and returns once none of its tasks can touch storage.
    pub(crate) async fn close(&self, reason: TableError) {
        self.shared.close(reason).await;
    }

    fn unflushed_bytes(&self) -> usize {
        self.writers().map(ShardWriter::unflushed_bytes).sum()
    }
}
