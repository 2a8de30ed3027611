//! The shards' garbage: flushed entries, merged generations, old manifests and old state.
//!
//! A reader in another process may hold any manifest of the last grace period, so collection goes by the
//! latest manifest seen before that period. A reader in this process holds a version of the base table,
//! and with it the generations that this version lacks.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memwal_table::{Generation, Result, ShardGarbage, ShardManifest, Table};

use crate::Effort;

/// With a long grace period, manifests are sampled, so that a history has about this many.
const MAX_HISTORY: u32 = 64;
/// A round costs a bucket several listings, so it takes the garbage of several flushes.
const ROUNDS_IN_GRACE: u32 = 3;

pub(crate) struct ShardCollector {
    grace: Duration,
    histories: Vec<History>,
    collected_at: Option<Instant>,
}

#[derive(Default)]
struct History {
    /// Manifests with the time each was first seen, oldest first.
    seen: VecDeque<(Instant, Arc<ShardManifest>)>,
    /// The manifest version and the merged generation of the last collection.
    collected: (u64, Generation),
    garbage: ShardGarbage,
}

impl History {
    /// The latest manifest that has been visible for the whole grace period.
    fn settled(
        &mut self,
        latest: Arc<ShardManifest>,
        grace: Duration,
    ) -> Option<Arc<ShardManifest>> {
        let is_news = |(at, last): &(Instant, Arc<ShardManifest>)| {
            last.version() < latest.version() && at.elapsed() >= grace / MAX_HISTORY
        };
        if self.seen.back().is_none_or(is_news) {
            self.seen.push_back((Instant::now(), latest));
        }
        let ripe = self.seen.partition_point(|(at, _)| at.elapsed() >= grace);
        self.seen.drain(..ripe.checked_sub(1)?);
        self.seen.front().map(|(_, manifest)| manifest.clone())
    }
}

impl ShardCollector {
    pub(crate) fn new(table: &Table, grace: Duration) -> Self {
        Self {
            grace,
            collected_at: None,
            histories: table.shards().iter().map(|_| History::default()).collect(),
        }
    }

    /// Touches storage only for shards that have something new to delete.
    pub(crate) async fn run(&mut self, table: &Table, effort: Effort) -> Result<()> {
        let is_due = effort != Effort::Routine
            || self
                .collected_at
                .is_none_or(|at| at.elapsed() >= self.grace / ROUNDS_IN_GRACE);
        for (shard, history) in table.shards().iter().zip(&mut self.histories) {
            let Some(manifest) = history.settled(shard.manifest(), self.grace) else {
                continue;
            };
            let table_id = table.base().settings().state_id();
            let in_use = table
                .in_use()
                .into_iter()
                .map(|held| held.merged(shard.id()));
            let merged = in_use.fold(manifest.oldest_generation(), Generation::min);
            if is_due && history.collected != (manifest.version(), merged) {
                table.check_running()?;
                history
                    .garbage
                    .delete_unreachable(shard, table_id, &manifest, merged)
                    .await?;
                history.collected = (manifest.version(), merged);
                self.collected_at = Some(Instant::now());
            }
        }
        Ok(())
    }
}
