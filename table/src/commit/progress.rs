//! How far each shard is merged. It is kept in the table's config, which no Lance reader acts on, and
//! changes in the same commit as the rows.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use lance_table::format::Manifest;
use lance_table::system_index::mem_wal::{CompactedSsTable, MemWalIndexDetails};
use serde::de::DeserializeOwned;
use serde_json::json;
use uuid::Uuid;

use crate::{Error, Expiries, Generation, Result, ShardId};

const MERGED_KEY: &str = "memwal.merged";
const UNDONE_KEY: &str = "memwal.undone";
const BACKFILLS_KEY: &str = "memwal.backfills";
const EXPIRIES_KEY: &str = "memwal.expiries";

#[derive(Clone, Debug, Default)]
pub(crate) struct Progress {
    /// The last generation of each shard that the table holds.
    merged: BTreeMap<Uuid, u64>,
    /// Generations that count as merged, although a restore or a repair has removed their rows.
    undone: BTreeMap<Uuid, Vec<RangeInclusive<u64>>>,
    /// The numbers of the backfills that the table holds, ascending. Only a restore leaves a gap.
    backfills: Vec<RangeInclusive<u64>>,
    pub(crate) expiries: Expiries,
}

impl Progress {
    /// `None` until the table's creation is complete. The MemWAL index counts too: formats 1 and 2
    /// have only that, and Lance's own merges advance only that.
    pub(crate) fn read(
        manifest: &Manifest,
        index: Option<&MemWalIndexDetails>,
    ) -> Result<Option<Self>> {
        let merged = parse(manifest, MERGED_KEY)?;
        if merged.is_none() && index.is_none() {
            return Ok(None);
        }
        let mut progress = Self {
            merged: merged.unwrap_or_default(),
            undone: parse(manifest, UNDONE_KEY)?.unwrap_or_default(),
            backfills: parse(manifest, BACKFILLS_KEY)?.unwrap_or_default(),
            expiries: parse(manifest, EXPIRIES_KEY)?.unwrap_or_default(),
        };
        for last in index.iter().flat_map(|index| &index.compacted_sstables) {
            progress.advance(ShardId(last.shard_id), Generation(last.generation));
        }
        Ok(Some(progress))
    }

    pub(crate) fn is_in(manifest: &Manifest) -> bool {
        manifest.config.contains_key(MERGED_KEY)
    }

    /// Whether the manifest says that some generation was merged.
    pub(crate) fn has_merged(manifest: &Manifest) -> bool {
        manifest
            .config
            .get(MERGED_KEY)
            .is_some_and(|merged| merged != "{}")
    }

    pub(crate) fn remove(manifest: &mut Manifest) {
        for key in [MERGED_KEY, UNDONE_KEY, BACKFILLS_KEY, EXPIRIES_KEY] {
            manifest.config.remove(key);
        }
    }

    pub(crate) fn write(&self, manifest: &mut Manifest) {
        let config = &mut manifest.config;
        config.insert(MERGED_KEY.into(), json!(self.merged).to_string());
        if !self.undone.is_empty() {
            config.insert(UNDONE_KEY.into(), json!(self.undone).to_string());
        }
        if !self.backfills.is_empty() {
            config.insert(BACKFILLS_KEY.into(), json!(self.backfills).to_string());
        }
        if !self.expiries.is_empty() {
            config.insert(EXPIRIES_KEY.into(), json!(self.expiries).to_string());
        }
    }

    pub(crate) fn merged(&self, shard: ShardId) -> Generation {
        Generation(self.merged.get(&shard.0).copied().unwrap_or(0))
    }

    pub(crate) fn advance(&mut self, shard: ShardId, through: Generation) {
        self.merged
            .insert(shard.0, self.merged(shard).max(through).0);
    }

    /// Advances past generations whose rows the table does not hold.
    pub(crate) fn skip(&mut self, shard: ShardId, through: Generation) {
        if self.merged(shard) < through {
            self.undo(shard, self.merged(shard).next()..=through);
            self.advance(shard, through);
        }
    }

    /// Records that the rows of these generations are gone, so that their writes may be repeated.
    pub(crate) fn undo(&mut self, shard: ShardId, generations: RangeInclusive<Generation>) {
        let numbers = generations.start().0..=generations.end().0;
        self.undone.entry(shard.0).or_default().push(numbers);
    }

    pub(crate) fn is_undone(&self, shard: ShardId, generation: Generation) -> bool {
        let mut ranges = self.undone.get(&shard.0).into_iter().flatten();
        ranges.any(|range| range.contains(&generation.0))
    }

    pub(crate) fn last_backfill(&self) -> u64 {
        self.backfills.last().map_or(0, |range| *range.end())
    }

    pub(crate) fn has_backfill(&self, number: u64) -> bool {
        self.backfills.iter().any(|range| range.contains(&number))
    }

    pub(crate) fn add_backfill(&mut self, number: u64) {
        match self.backfills.last_mut() {
            Some(last) if last.end() + 1 == number => *last = *last.start()..=number,
            _ => self.backfills.push(number..=number),
        }
    }

    /// The shards that are further along than in `earlier`, as the MemWAL index lists them.
    pub(crate) fn since(&self, earlier: &Self) -> Vec<CompactedSsTable> {
        self.merged
            .iter()
            .filter(|(shard, last)| earlier.merged(ShardId(**shard)).0 < **last)
            .map(|(shard, last)| CompactedSsTable::new(*shard, *last))
            .collect()
    }
}

fn parse<T: DeserializeOwned>(manifest: &Manifest, key: &str) -> Result<Option<T>> {
    let Some(text) = manifest.config.get(key) else {
        return Ok(None);
    };
    serde_json::from_str(text)
        .map(Some)
        .map_err(|error| Error::Damaged(format!("config `{key}` is damaged: {error}")))
}
