//! One merge: the ready generations of all shards enter the base table in a single commit.
//!
//! 1. `plan` picks the generations, and finds the newest row of each key among them.
//! 2. The key index finds the base rows that those replace; `attempt` masks them.
//! 3. `attempt` links each generation's data file into the base table, or rewrites it.
//! 4. One commit carries the masks, the new fragments and each shard's progress.

mod attempt;
mod plan;
mod row_ids;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use memwal_memory::Pool;
use memwal_table::{
    Base, CommitLock, Error, GenerationRef, Hit, KeyIndex, Result, Shard, Table, open_generation,
    verify_generation,
};

use attempt::Attempt;
use plan::{Changes, Replacement};

const FILES_AT_ONCE: usize = 16;
const DAMAGE_SEARCH_INTERVAL: Duration = Duration::from_secs(60);

/// The merges of one table.
pub(crate) struct Merges {
    table: Arc<Table>,
    index: Arc<KeyIndex>,
    memory: Pool,
    looked_at: parking_lot::Mutex<Option<Instant>>,
}

#[derive(Default)]
pub(crate) struct Round {
    pub(crate) has_merged: bool,
    /// Generations are left for another merge.
    pub(crate) has_more: bool,
}

impl Merges {
    pub(crate) fn new(table: Arc<Table>, index: Arc<KeyIndex>, memory: Pool) -> Self {
        Self {
            table,
            index,
            memory,
            looked_at: None.into(),
        }
    }

    #[tracing::instrument(name = "merge", level = "debug", skip_all, fields(table = %self.table.name()))]
    pub(crate) async fn merge_ready(&self) -> Result<Round> {
        let (table, shards) = (&self.table, self.table.shards());
        if shards
            .iter()
            .all(|shard| !shard.manifest().has_generations())
        {
            return Ok(Round::default());
        }
        // Memory comes before the commit lock, which writers may be waiting for.
        let room_bytes = self
            .memory
            .limit_bytes()
            .min(self.memory.ceiling_bytes() / 2);
        let manifests = || -> Vec<_> { shards.iter().map(|shard| shard.manifest()).collect() };
        let expected = plan::ready(&table.base(), shards, &manifests(), room_bytes);
        let mut memory = self.memory.admit(expected.memory_bytes).await;
        let lock = CommitLock::acquire(table).await;
        // Manifests first: a generation that they no longer list is then sure to be in `base`.
        let manifests = manifests();
        let base = table.refresh().await?;
        let ready = plan::ready(&base, shards, &manifests, room_bytes);
        let round = Round {
            has_merged: !ready.generations.is_empty(),
            has_more: ready.has_more,
        };
        if round.has_merged {
            memory.raise_to(ready.memory_bytes);
            let merged = self.merge(&lock, &base, &ready.generations).await;
            if let Err(Error::Storage(_) | Error::Invalid(_) | Error::Damaged(_)) = &merged {
                self.look_for_damage(&ready.generations).await?;
            }
            merged?;
        }
        drop((lock, memory));
        self.unlist_merged().await?;
        Ok(round)
    }

    /// Brings the key index up to date while nobody waits for it.
    pub(crate) async fn prepare(&self) {
        let base = self.table.base();
        if base.layout().is_keyed()
            && let Err(error) = self.index.prepare(&base).await
        {
            tracing::debug!(%error, "the next merge will load the key index");
        }
    }

    /// Fails only if a generation is damaged. It reads every row, so it is rate-limited: during a storage
    /// outage every merge fails.
    async fn look_for_damage(&self, ready: &[(Arc<Shard>, GenerationRef)]) -> Result<()> {
        let looked_at = *self.looked_at.lock();
        if looked_at.is_some_and(|at| at.elapsed() < DAMAGE_SEARCH_INTERVAL) {
            return Ok(());
        }
        *self.looked_at.lock() = Some(Instant::now());
        for (shard, listed) in ready {
            let verified = verify_generation(&self.table, shard, listed).await;
            if let Err(damage @ Error::Damaged(_)) = verified {
                return Err(damage);
            }
        }
        Ok(())
    }

    async fn merge(
        &self,
        lock: &CommitLock<'_>,
        base: &Base,
        ready: &[(Arc<Shard>, GenerationRef)],
    ) -> Result<()> {
        let started = Instant::now();
        let table = &self.table;
        let opening: Vec<_> = ready
            .iter()
            .map(|(shard, listed)| open_generation(table, shard, listed))
            .collect();
        let generations = stream::iter(opening)
            .buffered(FILES_AT_ONCE)
            .try_collect()
            .await?;

        let changes = Changes::new(generations);
        let replacements = self.find_replacements(base, &changes).await?;

        let progress: Vec<_> = ready
            .iter()
            .map(|(shard, listed)| (shard.id(), listed.number))
            .collect();
        let adopted_keys = Attempt::new(table, base)
            .run(lock, &changes, &replacements, &progress)
            .await?;
        self.index.expect(adopted_keys).await;

        let labels = [("table", table.name().to_string())];
        metrics::counter!("memwal_merged_rows_total", &labels).increment(changes.rows());
        metrics::histogram!("memwal_merge_duration_seconds", &labels).record(started.elapsed());
        Ok(())
    }

    async fn find_replacements(&self, base: &Base, changes: &Changes) -> Result<Vec<Replacement>> {
        if !base.layout().is_keyed() {
            return Ok(Vec::new());
        }
        let (probes, change_of_probe) = changes.probes();
        // If the index is at a later version, a reader has seen a commit of another program.
        let hits = self.index.find(base, &probes).await?;
        let replacement = |hit: Hit| Replacement {
            old: hit.address,
            change: change_of_probe[hit.probe],
            row: hit.row,
        };
        Ok(hits
            .ok_or(Error::CommitLost)?
            .into_iter()
            .map(replacement)
            .collect())
    }

    /// Removes merged generations from the shard manifests, going by the latest durable version. Our own
    /// commit is no proof: had we been paused, it could have landed in the slot of a version long since
    /// deleted.
    async fn unlist_merged(&self) -> Result<()> {
        let base = self.table.refresh().await?;
        let mut behind = self.table.shards().to_vec();
        behind.retain(|shard| shard.manifest().oldest_generation() <= base.merged(shard.id()));
        let unlisting: Vec<_> = behind
            .iter()
            .map(|shard| shard.unlist(base.merged(shard.id())))
            .collect();
        stream::iter(unlisting)
            .buffer_unordered(FILES_AT_ONCE)
            .try_collect()
            .await
    }
}
