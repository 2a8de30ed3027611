//! One merge: the ready generations of all shards enter the base table in a single commit.
//!
//! 1. `plan` picks the generations, and finds the newest row of each key among them.
//! 2. The key index finds the base rows that those replace; `attempt` masks them.
//! 3. `attempt` links each generation's data file into the base table, or rewrites it.
//! 4. One commit carries the masks, the new fragments and each shard's progress.

mod attempt;
mod plan;
mod row_ids;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use futures::{StreamExt, TryStreamExt, stream};
use lance_table::system_index::mem_wal::CompactedSsTable;
use memwal_memtable::Keys;
use memwal_table::{
    Base, GenerationRef, KeyIndex, KeyIndexMemory, Result, RowAddress, Shard, Table, deleted_rows,
    read_keys,
};

use attempt::Attempt;
use plan::{Changes, Replacement};

const FILES_AT_ONCE: usize = 16;

/// The merges of one table, and what they remember from one to the next.
pub(crate) struct Merges {
    table: Arc<Table>,
    index: KeyIndex,
    /// The keys of the data files that the last merge adopted, by file name.
    adopted_keys: HashMap<String, Keys>,
}

impl Merges {
    pub(crate) fn new(table: Arc<Table>, memory: Arc<KeyIndexMemory>) -> Self {
        Self {
            table,
            index: KeyIndex::new(memory),
            adopted_keys: HashMap::new(),
        }
    }

    /// Returns whether generations are left for another merge.
    pub(crate) async fn merge_ready(&mut self) -> Result<bool> {
        let table = self.table.clone();
        let turn = table.turn().await;
        // Manifests first: a generation that they no longer list is then sure to be in `base`.
        let manifests: Vec<_> = table
            .shards()
            .iter()
            .map(|shard| shard.manifest())
            .collect();
        let base = table.refresh().await?;
        let ready = plan::ready(&base, table.shards(), &manifests);
        if !ready.generations.is_empty() {
            self.merge(&base, ready.generations).await?;
        }
        drop(turn);
        self.unlist_merged().await?;
        Ok(ready.has_more)
    }

    /// Brings the key index up to date while nobody waits for it.
    pub(crate) async fn prepare(&mut self) {
        let base = self.table.base();
        if base.layout().is_keyed()
            && let Err(error) = self.follow(&base).await
        {
            tracing::debug!(%error, "the next merge will load the key index");
        }
    }

    async fn follow(&mut self, base: &Base) -> Result<bool> {
        let known = std::mem::take(&mut self.adopted_keys);
        self.index.follow(base, &known).await
    }

    async fn merge(&mut self, base: &Base, ready: Vec<(Arc<Shard>, GenerationRef)>) -> Result<()> {
        let started = Instant::now();
        let table = self.table.clone();
        let opening: Vec<_> = ready
            .iter()
            .map(|(shard, listed)| table.open_generation(shard, listed))
            .collect();
        let generations = stream::iter(opening)
            .buffered(FILES_AT_ONCE)
            .try_collect()
            .await?;

        let is_keyed = base.layout().is_keyed();
        let is_indexed = is_keyed && self.follow(base).await?;
        let changes = Changes::new(generations, !is_indexed);
        let replacements = match (is_keyed, is_indexed) {
            (false, _) => Vec::new(),
            (true, true) => changes.replacements(&self.index),
            (true, false) => scan_for_replacements(base, &changes).await?,
        };

        let mut progress: Vec<_> = ready
            .iter()
            .map(|(shard, listed)| CompactedSsTable::new(shard.id().0, listed.number.0))
            .collect();
        // Each shard's newest generation comes first.
        progress.dedup_by_key(|merged| merged.shard_id);
        self.adopted_keys = Attempt::new(&table, base)
            .run(&changes, &replacements, progress)
            .await?;

        let labels = [("table", table.name().to_string())];
        metrics::counter!("memwal_merged_rows_total", &labels).increment(changes.rows());
        metrics::histogram!("memwal_merge_duration_seconds", &labels).record(started.elapsed());
        Ok(())
    }

    /// Only what the latest durable version holds may leave the list. Our own commit is no proof:
    /// had we been paused, it could have landed in the slot of a version long since deleted.
    async fn unlist_merged(&self) -> Result<()> {
        let base = self.table.refresh().await?;
        let mut behind = self.table.shards().to_vec();
        behind.retain(|shard| shard.manifest().oldest_generation() <= base.merged(shard.id()));
        if behind.is_empty() {
            return Ok(());
        }
        self.table
            .storage()
            .sync_dir(&base.dataset().versions_dir())
            .await?;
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

/// Finds the replaced rows without the key index, holding one fragment's keys at a time.
async fn scan_for_replacements(base: &Base, changes: &Changes) -> Result<Vec<Replacement>> {
    let mut replacements = Vec::new();
    for fragment in base.dataset().get_fragments() {
        let (keys, deleted) =
            tokio::try_join!(read_keys(&fragment, base.layout()), deleted_rows(&fragment))?;
        let fragment = fragment.metadata().id;
        for offset in (0..keys.rows()).filter(|offset| !deleted.contains(*offset)) {
            let old = RowAddress { fragment, offset };
            replacements.extend(changes.replacement_of(keys.get(offset), old));
        }
    }
    Ok(replacements)
}
