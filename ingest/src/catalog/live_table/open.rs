//! Starting to serve a table: claim the shards, replay them, start the tasks.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use memwal_memory::PoolName;
use memwal_memtable::MemTables;
use memwal_merger::{Maintainer, Merger, stand_in_for_key_files};
use memwal_table::snapshot::TableReader;
use memwal_table::{Error, KeyIndex, Result, Shard, Table, ddl, fence_former_owner};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;

use super::LiveTable;
use super::watch::Watcher;
use crate::catalog::barrier::Barrier;
use crate::dedup::carried_over::CarriedOver;
use crate::dedup::deletes::Deletes;
use crate::placement::{Assignment, Peers};
use crate::resources::Resources;
use crate::shard_writer::{ShardWriter, WriterContext};
use crate::write::request::Counters;

const CLAIMS_AT_ONCE: usize = 32;
/// Each replay holds a few entries that the memory budget has not counted yet.
const REPLAYS_AT_ONCE: usize = 4;

/// Stops a table's tasks if the future that opens it is dropped.
struct StopOnDrop(Option<Arc<Table>>);

impl StopOnDrop {
    fn disarm(mut self) {
        self.0 = None;
    }
}

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        if let Some(table) = &self.0 {
            table.stop(Error::Closed);
        }
    }
}

impl LiveTable {
    /// Takes over the assigned shards, and returns once their acknowledged writes are recovered.
    pub(crate) async fn start(
        table: Table,
        assignment: Assignment,
        resources: &Resources,
    ) -> Result<Self> {
        let table = Arc::new(table);
        let tasks = TaskTracker::new();
        let background = resources.background();
        let memory = &resources.options.memory;
        let key_index = KeyIndex::new(&table, memory);
        let memtables: Vec<Option<Arc<MemTables>>> = assignment
            .shards
            .iter()
            .map(|is_ours| is_ours.then(Arc::default))
            .collect();
        let reader = match assignment.peers == Peers::Writers {
            true => {
                TableReader::following(table.clone(), memtables.clone(), key_index.clone(), memory)
            }
            false => TableReader::new(
                table.clone(),
                memtables.iter().flatten().cloned().collect(),
                key_index.clone(),
                memory,
            ),
        };
        let mut carried_over: CarriedOver = match ddl::carried_over(&table).await? {
            Some(bytes) => serde_json::from_slice(&bytes).map_err(|error| {
                Error::Damaged(format!("the state from before its resharding: {error}"))
            })?,
            None => CarriedOver::default(),
        };
        let deletes = (
            std::mem::take(&mut carried_over.deletes),
            carried_over.delete_file,
        );
        let deletes = Deletes::open(table.clone(), memory.pool(PoolName::Deletes), deletes).await?;
        let shared = Arc::new(WriterContext {
            reader: reader.into(),
            deletes: deletes.into(),
            carried_over,
            completed_bytes: resources.options.limits.decoded_bytes,
            is_maintained_elsewhere: !assignment.maintains,
            merger: match assignment.maintains {
                true => Merger::start(
                    table.clone(),
                    key_index.clone(),
                    memory,
                    &tasks,
                    &background,
                ),
                false => Merger::elsewhere(table.clone()),
            },
            table,
            row_pool: resources.row_pool.clone(),
            memory: memory.clone(),
            records: Arc::default(),
            memtable_bytes: resources.options.memtable_bytes,
            write_interval: resources.options.write_interval,
            tasks,
            background,
        });
        let unfinished = StopOnDrop(Some(shared.table.clone()));
        let writers = match Self::recover(&shared, &memtables).await {
            Ok(writers) => writers,
            Err(error) => {
                shared.close(Error::Closed).await;
                // If another process has claimed a shard since, its cleanup can look like damage. So
                // damage is reported only once the claims are confirmed.
                let claims = shared.table.refresh_shards(0..memtables.len()).await;
                return Err(match claims {
                    Err(lost @ Error::Fenced(_)) => lost,
                    Err(unconfirmed) if matches!(error, Error::Damaged(_)) => unconfirmed,
                    _ => error,
                });
            }
        };
        unfinished.disarm();
        let (table, tasks, background) = (&shared.table, &shared.tasks, &shared.background);
        let maintainer = if assignment.maintains {
            let (merger, options) = (shared.merger.clone(), resources.maintenance.clone());
            let maintainer =
                Maintainer::start(table.clone(), merger, key_index, options, tasks, background);
            Some(Arc::new(maintainer))
        } else {
            let stand_in = stand_in_for_key_files(table.clone(), key_index);
            tasks.spawn_on(table.clone().supervise(stand_in), background);
            None
        };
        let own_shards = (0..writers.len()).filter(|shard| writers[*shard].is_some());
        let upkeep = shared.deletes.clone().keep_up(own_shards.collect());
        tasks.spawn_on(table.clone().supervise(upkeep), background);
        let notified = Arc::<Notify>::default();
        if assignment.peers != Peers::None {
            let watcher = Watcher {
                shared: shared.clone(),
                assignment: assignment.clone(),
                maintainer: maintainer.clone(),
                notified: notified.clone(),
                gc_grace: resources.options.gc_grace,
            };
            tasks.spawn_on(table.clone().supervise(watcher.run()), background);
        }
        Ok(Self {
            counters: Counters::new(table.name()).into(),
            shared,
            assignment,
            notified,
            writers,
            barrier: Barrier::default(),
            unwidenable: Mutex::default(),
            expiry: Default::default(),
            maintainer,
            next_shard: AtomicUsize::new(0),
        })
    }

    async fn recover(
        shared: &Arc<WriterContext>,
        memtables: &[Option<Arc<MemTables>>],
    ) -> Result<Vec<Option<ShardWriter>>> {
        let table = &shared.table;
        let is_keyed = table.base().layout().is_keyed();
        let (mut own, mut claiming) = (Vec::new(), Vec::new());
        for (index, memtables) in memtables.iter().enumerate() {
            if let Some(memtables) = memtables {
                own.push((index, memtables.clone()));
                claiming.push(table.shards()[index].claim(is_keyed));
            }
        }
        let claims = stream::iter(claiming).buffered(CLAIMS_AT_ONCE);
        let claims: Vec<_> = claims.try_collect().await?;
        // This also refreshes the table: the claimed shards could belong to a newer one of the same name.
        fence_former_owner(table).await?;
        let routed = table.base().settings().shards as usize;

        let start = |((index, memtables), claim)| {
            ShardWriter::start(shared.clone(), index, claim, memtables)
        };
        let starting: Vec<_> = own.into_iter().zip(claims).map(start).collect();
        let writers = stream::iter(starting).buffered(REPLAYS_AT_ONCE);
        let writers: Vec<_> = writers.try_collect().await?;
        if memtables.len() > routed {
            // Another program's shards can hold any key, so they are merged before we take writes.
            try_join_all(writers.iter().map(ShardWriter::flush)).await?;
            let has_rows = |shard: &Arc<Shard>| shard.manifest().has_generations();
            if !writers.is_empty() && table.shards()[routed..].iter().any(has_rows) {
                shared.merger.merge_published().await?;
            }
        }
        let mut writers = writers.into_iter();
        Ok(memtables
            .iter()
            .map(|own| own.as_ref().and_then(|_| writers.next()))
            .collect())
    }
}
