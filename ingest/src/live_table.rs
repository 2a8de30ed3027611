//! A table that this process serves: the writers of its shards, and its merger if that is here.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use memwal_memtable::MemTables;
use memwal_merger::{Maintainer, Merger, optimize_elsewhere};
use memwal_query::TableReader;
use memwal_table::{Definition, IndexStatus, SharedKeyIndex, Table, TableName};
use parking_lot::{Mutex, RwLock};
use serde::Serialize;
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use crate::barrier::Barrier;
use crate::budget::PATIENCE;
use crate::cluster::Duty;
use crate::deletes::Deletes;
use crate::inheritance::Inheritance;
use crate::marks::Marks;
use crate::request::Counters;
use crate::resources::Resources;
use crate::watch::Watcher;
use crate::writer::{ShardWriter, Shared};
use crate::{Error, Result, now_ms};

const CLAIMS_AT_ONCE: usize = 32;
/// Each holds a few entries that the memory budget has not counted yet.
const REPLAYS_AT_ONCE: usize = 4;
/// A shard with this many unmerged generations takes no writes until the merger catches up.
const MAX_UNMERGED_GENERATIONS: usize = 64;

#[derive(Debug)]
pub struct LiveTable {
    pub(crate) shared: Arc<Shared>,
    pub(crate) duty: Duty,
    /// For each shard, if it is ours.
    writers: Vec<Option<ShardWriter>>,
    pub(crate) barrier: Barrier,
    pub(crate) counters: Arc<Counters>,
    /// The columns that hold an integer which float64 would round.
    pub(crate) unwidenable: Mutex<HashSet<String>>,
    maintainer: Option<Arc<Maintainer>>,
    news: Arc<Notify>,
    key_index: Arc<SharedKeyIndex>,
    next_shard: AtomicUsize,
}

/// How a process shares a table with others.
pub(crate) struct Company {
    pub(crate) duty: Duty,
    pub(crate) is_shared: bool,
    pub(crate) is_in_cluster: bool,
}

/// Ends the tasks of a table whose opener has gone away.
struct StopOnDrop(Option<Arc<Table>>);

impl StopOnDrop {
    fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        if let Some(table) = &self.0 {
            table.stop(memwal_table::Error::Closed);
        }
    }
}

/// Where a table's rows are. Above the base table, replaced rows and deletes count too.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// `running`, or `stopped` for good in this process.
    pub state: &'static str,
    pub version: u64,
    pub memtable_rows: usize,
    pub generation_rows: u64,
    pub base_rows: usize,
    pub generations: usize,
    pub fragments: usize,
    pub indexes: Vec<IndexStatus>,
    pub last_error: Option<String>,
}

impl Status {
    /// The status of a table that could not be opened.
    pub fn unopened(error: &Error) -> Self {
        Self {
            state: "stopped",
            last_error: Some(error.to_string()),
            ..Self::default()
        }
    }
}

impl LiveTable {
    /// Takes over the shards of its duty, and returns once their acknowledged writes are recovered.
    pub(crate) async fn start(
        table: Table,
        company: Company,
        resources: &Resources,
    ) -> memwal_table::Result<Self> {
        let Company {
            duty,
            is_shared,
            is_in_cluster,
        } = company;
        let table = Arc::new(table);
        let tasks = TaskTracker::new();
        let background = resources.background();
        let key_index = SharedKeyIndex::new(resources.key_index_memory.clone());
        let memtables: Vec<Option<Arc<MemTables>>> = duty
            .shards
            .iter()
            .map(|is_ours| is_ours.then(Arc::default))
            .collect();
        let reader = match is_in_cluster || duty.shards.contains(&false) {
            true => TableReader::following(
                table.clone(),
                memtables.clone(),
                key_index.clone(),
                resources.tail_memory.clone(),
            ),
            false => TableReader::new(
                table.clone(),
                memtables.iter().flatten().cloned().collect(),
                key_index.clone(),
            ),
        };
        let mut inheritance: Inheritance = match table.inheritance().await? {
            Some(bytes) => serde_json::from_slice(&bytes).map_err(|error| {
                memwal_table::Error::Damaged(format!(
                    "the state from before its resharding: {error}"
                ))
            })?,
            None => Inheritance::default(),
        };
        let mut deletes = Deletes::new(resources.deletes_memory.clone());
        std::mem::take(&mut inheritance.deletes)
            .iter()
            .for_each(|delete| deletes.record(None, delete));
        let shared = Arc::new(Shared {
            reader: reader.into(),
            deletes: RwLock::new(deletes).into(),
            inheritance,
            completed_bytes: resources.options.limits.decoded_bytes,
            merger: match duty.maintains {
                true => Merger::start(table.clone(), key_index.clone(), &tasks, &background),
                false => Merger::elsewhere(table.clone()),
            },
            table,
            budget: resources.budget.clone(),
            receipts: Arc::default(),
            memtable_bytes: resources.options.memtable_bytes,
            write_interval: resources.options.write_interval,
            tasks,
            background,
        });
        let unfinished = StopOnDrop(Some(shared.table.clone()));
        let writers = match Self::recover(&shared, &memtables).await {
            Ok(writers) => writers,
            Err(error) => {
                shared.close(memwal_table::Error::Closed).await;
                // If we were overtaken, what looks like damage is the new owner's doing.
                let claims = shared.table.refresh_shards(0..memtables.len()).await;
                return Err(match claims {
                    Err(lost @ memwal_table::Error::Fenced(_)) => lost,
                    _ => error,
                });
            }
        };
        unfinished.disarm();
        let Shared {
            table,
            merger,
            tasks,
            background,
            ..
        } = &*shared;
        let maintain = || {
            Maintainer::start(
                table.clone(),
                merger.clone(),
                resources.maintenance.clone(),
                tasks,
                background,
            )
            .into()
        };
        let (maintainer, news) = (duty.maintains.then(maintain), Arc::<Notify>::default());
        if is_shared {
            let watcher = Watcher {
                shared: shared.clone(),
                duty: duty.clone(),
                maintainer: maintainer.clone(),
                news: news.clone(),
                gc_grace: resources.options.gc_grace,
            };
            tasks.spawn_on(table.clone().supervise(watcher.run()), background);
        }
        Ok(Self {
            counters: Counters::new(table.name()).into(),
            shared,
            duty,
            news,
            writers,
            barrier: Barrier::default(),
            unwidenable: Mutex::default(),
            maintainer,
            key_index,
            next_shard: AtomicUsize::new(0),
        })
    }

    async fn recover(
        shared: &Arc<Shared>,
        memtables: &[Option<Arc<MemTables>>],
    ) -> memwal_table::Result<Vec<Option<ShardWriter>>> {
        let table = &shared.table;
        let is_keyed = table.base().layout().is_keyed();
        let own: Vec<_> = memtables
            .iter()
            .enumerate()
            .filter_map(|(index, memtables)| Some((index, memtables.clone()?)))
            .collect();
        let claiming: Vec<_> = own
            .iter()
            .map(|(index, _)| table.shards()[*index].claim(is_keyed))
            .collect();
        let claims: Vec<_> = stream::iter(claiming)
            .buffered(CLAIMS_AT_ONCE)
            .try_collect()
            .await?;
        // The shards we now own could be those of a newer table of the same name.
        table.fence_former_owner().await?;
        let routed = table.base().settings().shards as usize;

        let start = |((index, memtables), claim)| {
            ShardWriter::start(shared.clone(), index, claim, memtables)
        };
        let starting: Vec<_> = own.into_iter().zip(claims).map(start).collect();
        let writers: Vec<_> = stream::iter(starting)
            .buffered(REPLAYS_AT_ONCE)
            .try_collect()
            .await?;
        if memtables.len() > routed {
            // Another program's shards can hold any key, so they are merged before we take writes.
            try_join_all(writers.iter().map(ShardWriter::flush)).await?;
            if !writers.is_empty()
                && table.shards()[routed..]
                    .iter()
                    .any(|shard| shard.manifest().generations().next().is_some())
            {
                shared.merger.merge_published().await?;
            }
        }
        let mut writers = writers.into_iter();
        Ok(memtables
            .iter()
            .map(|own| own.as_ref().and_then(|_| writers.next()))
            .collect())
    }

    pub fn name(&self) -> &TableName {
        self.table().name()
    }

    pub fn definition(&self) -> Definition {
        self.table().base().definition()
    }

    pub fn status(&self) -> Status {
        let (table, base) = (self.table(), self.table().base());
        let stopped = table.check_running().err();
        let mut status = Status {
            state: if stopped.is_some() {
                "stopped"
            } else {
                "running"
            },
            version: base.version(),
            memtable_rows: self.writers().map(ShardWriter::unflushed_rows).sum(),
            base_rows: base.rows(),
            fragments: base.fragments(),
            indexes: base.index_status(),
            ..Status::default()
        };
        for shard in table.shards() {
            let manifest = shard.manifest();
            for unmerged in manifest
                .generations()
                .filter(|listed| listed.number > base.merged(shard.id()))
            {
                status.generations += 1;
                status.generation_rows += unmerged.rows;
            }
        }
        let error = stopped
            .or_else(|| self.flush_error())
            .or_else(|| self.shared.merger.last_error());
        status.last_error = error
            .map(|error| error.to_string())
            .or_else(|| self.maintainer.as_ref()?.last_error());
        status
    }

    /// Returns a version of the base table that holds every write which this process has acknowledged.
    pub async fn sync(&self) -> memwal_table::Result<u64> {
        self.flush().await?;
        self.shared.merger.merge_published().await
    }

    /// Syncs, compacts, catches up indexes and collects garbage. Returns the version after that.
    pub async fn optimize(&self) -> memwal_table::Result<u64> {
        self.sync().await?;
        self.maintain().await
    }

    pub(crate) async fn maintain(&self) -> memwal_table::Result<u64> {
        match &self.maintainer {
            Some(maintainer) => maintainer.optimize().await?,
            None => optimize_elsewhere(self.table()).await?,
        }
        Ok(self.table().base().version())
    }

    /// Moves what is acknowledged as far down as this process can by itself.
    pub(crate) async fn hand_down(&self) -> memwal_table::Result<()> {
        match self.duty.maintains {
            true => self.sync().await.map(drop),
            false => self.flush().await,
        }
    }

    async fn flush(&self) -> memwal_table::Result<()> {
        self.table().check_running()?;
        try_join_all(self.writers().map(ShardWriter::flush).collect::<Vec<_>>())
            .await
            .map(drop)
    }

    pub(crate) fn look_for_requests(&self) {
        self.news.notify_one();
    }

    /// Each shard's MemTables, in the table's order. Their rows are all durable. Those of another
    /// process's shard are empty.
    pub fn memtables(&self) -> Vec<Arc<MemTables>> {
        self.writers
            .iter()
            .map(|writer| {
                writer
                    .as_ref()
                    .map(ShardWriter::memtables)
                    .unwrap_or_default()
            })
            .collect()
    }

    pub fn key_index(&self) -> Arc<SharedKeyIndex> {
        self.key_index.clone()
    }

    /// Reads every write that has been acknowledged; in a cluster, once it has caught up.
    pub fn reader(&self) -> &Arc<TableReader> {
        &self.shared.reader
    }

    pub fn table(&self) -> &Arc<Table> {
        &self.shared.table
    }

    /// Fails if the shard is not ours.
    pub(crate) fn writer(&self, shard: usize) -> Result<&ShardWriter> {
        self.writers
            .get(shard)
            .and_then(Option::as_ref)
            .ok_or_else(Error::moving)
    }

    pub(crate) fn writers(&self) -> impl Iterator<Item = &ShardWriter> {
        self.writers.iter().flatten()
    }

    /// The number of shards that rows are routed to.
    pub(crate) fn routed_shards(&self) -> usize {
        self.table().base().settings().shards as usize
    }

    /// The marks of those shards, if all are ours.
    pub(crate) fn marks(&self) -> Result<Vec<Marks>> {
        (0..self.routed_shards())
            .map(|shard| Ok(self.writer(shard)?.marks()))
            .collect()
    }

    /// Spreads rows without a key over the shards: over our own, if we have any.
    pub(crate) fn any_shard(&self) -> usize {
        let (shards, turn) = (self.routed_shards(), self.next_shard.fetch_add(1, Relaxed));
        let mut from_here = (0..shards).map(|step| (turn % shards + step) % shards);
        from_here
            .find(|shard| self.duty.shards[*shard])
            .unwrap_or(turn % shards)
    }

    pub(crate) async fn alter(&self, definition: &Definition) -> Result<()> {
        self.table().check_running()?;
        let freshness = self.table().base().settings().freshness();
        self.table().alter(definition).await?;
        if self.table().base().settings().freshness() < freshness {
            // The writers are waiting for the old deadline.
            self.writers().for_each(|writer| drop(writer.flush()));
        }
        Ok(())
    }

    /// Holds writes to these shards back while the levels below cannot keep up, so that one
    /// table's trouble takes neither all memory nor unbounded work from the others.
    pub(crate) async fn admit(&self, shards: &[usize]) -> Result<()> {
        self.table().check_running()?;
        if let Some(error) = shards
            .iter()
            .find_map(|shard| self.writers[*shard].as_ref()?.flush_error())
        {
            let held_bytes: usize = self.writers().map(ShardWriter::unflushed_bytes).sum();
            if held_bytes > self.shared.budget.total_bytes() / 4 {
                return Err(error.into());
            }
        }
        let is_behind = |shard: &usize| {
            self.table().shards()[*shard]
                .manifest()
                .generations()
                .count()
                >= MAX_UNMERGED_GENERATIONS
        };
        if shards.iter().any(is_behind) {
            let merging = timeout(PATIENCE, self.shared.merger.merge_published()).await;
            if shards.iter().any(is_behind) {
                merging.map_err(|_| Error::Overloaded("the merger is behind"))??;
            }
        }
        Ok(())
    }

    pub(crate) fn forget_old_deletes(&self) {
        let lifetime = self.table().base().settings().remember_deletes();
        self.shared.deletes.write().sweep(now_ms(), lifetime);
    }

    /// Stops the table, and returns once none of its tasks can touch storage.
    pub(crate) async fn close(&self, reason: memwal_table::Error) {
        self.shared.close(reason).await;
    }

    fn flush_error(&self) -> Option<memwal_table::Error> {
        self.writers().find_map(ShardWriter::flush_error)
    }
}
