//! What a merge does. There is no I/O here.

use std::sync::Arc;
use std::time::Duration;

use memwal_memtable::KeyMap;
use memwal_table::{
    Base, GenerationRef, Probe, RowAddress, Shard, ShardManifest, StoredGeneration, all_rows,
};
use roaring::RoaringBitmap;

/// A merge holds the keys of all its rows in memory.
const MAX_ROWS: u64 = 1 << 20;
/// What a merge takes for a row: its key, its place in the hash table, and the base row that it replaces.
const BYTES_PER_ROW: u64 = 128;
/// The most that the encoder holds while it rewrites generations.
const MAX_REWRITE_BYTES: u64 = 32 << 20;
/// Below this size a rewrite is cheap, and saves the base table a fragment.
const MIN_ADOPTED_BYTES: u64 = 256 << 10;
/// S3 copies no more in one request.
const MAX_ADOPTED_BYTES: u64 = 5_000_000_000;
/// A link keeps its file's age, and Lance's clean-up deletes a week-old file that no version
/// names, even one whose commit is under way.
const MAX_ADOPTED_AGE: Duration = Duration::from_secs(24 * 3600);

pub(super) struct Ready {
    /// A prefix of each shard's unmerged generations, grouped by shard, newest first.
    pub(super) generations: Vec<(Arc<Shard>, GenerationRef)>,
    pub(super) has_more: bool,
    /// An estimate of what their merge takes.
    pub(super) memory_bytes: usize,
}

/// Takes no further generation once the rows need `room_bytes`.
pub(super) fn ready(
    base: &Base,
    shards: &[Arc<Shard>],
    manifests: &[Arc<ShardManifest>],
    room_bytes: usize,
) -> Ready {
    let max_rows = (room_bytes as u64 / BYTES_PER_ROW).clamp(1, MAX_ROWS);
    let mut waiting = Vec::new();
    for (index, (shard, manifest)) in shards.iter().zip(manifests).enumerate() {
        let merged = base.merged(shard.id());
        let unmerged = manifest
            .generations()
            .filter(|listed| listed.number > merged);
        for (age_rank, listed) in unmerged.enumerate() {
            waiting.push((age_rank, index, listed));
        }
    }
    // Every shard's oldest generation goes before any shard's second, so none starves.
    waiting.sort_by_key(|(age_rank, ..)| *age_rank);
    let total = waiting.len();
    let mut rows = 0;
    waiting.retain(|(.., listed)| {
        let fits = rows < max_rows;
        rows += listed.rows;
        fits
    });
    waiting.sort_by_key(|(_, index, listed)| (*index, std::cmp::Reverse(listed.number)));
    let (mut memory_bytes, mut rewritten_bytes) = (0, 0);
    for (.., listed) in &waiting {
        memory_bytes += listed.rows * BYTES_PER_ROW;
        if base.has_stable_row_ids() || listed.memory_bytes < MIN_ADOPTED_BYTES {
            rewritten_bytes += listed.memory_bytes;
        }
    }
    Ready {
        memory_bytes: (memory_bytes + rewritten_bytes.min(MAX_REWRITE_BYTES)) as usize,
        has_more: waiting.len() < total,
        generations: waiting
            .into_iter()
            .map(|(_, index, listed)| (shards[index].clone(), listed))
            .collect(),
    }
}

/// Whether a generation's data file is worth having in the base table as it is.
pub(super) fn should_adopt(file_bytes: u64, rows: u64, live_rows: u64, age: Duration) -> bool {
    (MIN_ADOPTED_BYTES..=MAX_ADOPTED_BYTES).contains(&file_bytes)
        && live_rows * 2 >= rows
        && age < MAX_ADOPTED_AGE
}

/// One generation's part in a merge.
pub(super) struct Change {
    pub(super) generation: StoredGeneration,
    /// The rows, deletes included, that nothing newer in this merge replaces.
    newest: RoaringBitmap,
}

impl Change {
    /// The rows that enter the base table.
    pub(super) fn live(&self) -> RoaringBitmap {
        &self.newest - &self.generation.tombstones
    }
}

/// A base row, and the row that replaces or deletes it.
#[derive(Clone, Copy)]
pub(super) struct Replacement {
    pub(super) old: RowAddress,
    pub(super) change: usize,
    pub(super) row: u32,
}

/// All generations of a merge, newest first, with at most one row left for each key.
pub(super) struct Changes {
    pub(super) all: Vec<Change>,
}

impl Changes {
    /// The oldest generation's keys are not hashed, so a merge of one generation hashes none.
    pub(super) fn new(generations: Vec<StoredGeneration>) -> Self {
        let mut by_key = KeyMap::default();
        let mut all = Vec::new();
        let count = generations.len();
        for (index, generation) in generations.into_iter().enumerate() {
            let mut newest = all_rows(generation.rows) - &generation.superseded;
            if let Some(keys) = &generation.keys {
                if index > 0 {
                    let mut replaced = RoaringBitmap::new();
                    by_key.find_all(keys, newest.iter(), |row, _| {
                        replaced.insert(row);
                    });
                    newest -= replaced;
                }
                if index + 1 < count {
                    let run = by_key.add_run(keys.clone());
                    by_key.insert_all(run, newest.iter());
                }
            }
            all.push(Change { generation, newest });
        }
        Self { all }
    }

    pub(super) fn rows(&self) -> u64 {
        self.all.iter().map(|change| change.newest.len()).sum()
    }

    /// The keys to look up in the base table, and the index of each probe's change.
    pub(super) fn probes(&self) -> (Vec<Probe<'_>>, Vec<usize>) {
        let keyed = self.all.iter().enumerate().filter_map(|(index, change)| {
            let (keys, rows) = (change.generation.keys.as_ref()?, change.newest.clone());
            Some((Probe { keys, rows }, index))
        });
        keyed.unzip()
    }
}
