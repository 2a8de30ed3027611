//! Finds the base table's rows by key, so that a merge costs what the change costs.
//!
//! The index has one rule: it *follows the manifest*. It reads the keys of fragments it has not
//! seen, forgets fragments that vanished, and drops rows that deletion vectors have gained. That
//! covers a restart, our merges, compaction and other programs' commits alike.

mod memory;
mod scan;

use std::collections::HashMap;
use std::sync::Arc;

use lance::dataset::fragment::FileFragment;
use lance_table::format::Fragment;
use memwal_memtable::{Key, KeyMap, Keys, RowRef, RunId};
use roaring::RoaringBitmap;
use tokio::sync::{RwLock, RwLockReadGuard};

use crate::fragment::file::read_keys;
use crate::{Base, Result, live_rows};

pub use memory::KeyIndexMemory;
pub(crate) use memory::Loan;
pub use scan::scan_keys;

/// The least that a row takes: an integer key, and a slot of a hash table that is as full as it gets.
const MIN_BYTES_PER_ROW: usize = 18;

/// A row of the base table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowAddress {
    pub fragment: u64,
    pub offset: u32,
}

impl From<u64> for RowAddress {
    fn from(packed: u64) -> Self {
        Self {
            fragment: packed >> 32,
            offset: packed as u32,
        }
    }
}

impl From<RowAddress> for u64 {
    fn from(address: RowAddress) -> Self {
        address.fragment << 32 | Self::from(address.offset)
    }
}

/// A table's key index, as its merger and its readers share it. It only ever moves forwards.
#[derive(Debug)]
pub struct SharedKeyIndex(RwLock<KeyIndex>, Arc<KeyIndexMemory>);

/// The key index for one version of the base table.
pub enum KeyIndexAt<'a> {
    /// It stays at that version while this is held.
    Ready(RwLockReadGuard<'a, KeyIndex>),
    /// The keys do not fit in memory.
    TooLarge,
    /// It has moved on to a later version.
    Later,
}

impl SharedKeyIndex {
    pub fn new(memory: Arc<KeyIndexMemory>) -> Arc<Self> {
        Arc::new(Self(KeyIndex::new(memory.clone()).into(), memory))
    }

    /// Memory for a cache beside the key indexes.
    pub(crate) fn lend(&self, bytes: usize) -> Option<Loan> {
        self.1.lend(bytes)
    }

    pub async fn at(&self, base: &Base) -> Result<KeyIndexAt<'_>> {
        let mut index = self.0.read().await;
        if index.is_behind(base) {
            drop(index);
            let mut exclusive = self.0.write().await;
            if exclusive.is_behind(base) {
                debug_assert!(exclusive.version <= base.version(), "invariant 8");
                // If this is cancelled, the index is between two versions, and the next call resumes the
                // update.
                (exclusive.version, exclusive.fits) = (base.version(), None);
                exclusive.fits = Some(exclusive.follow(base).await?);
            }
            index = exclusive.downgrade();
        }
        Ok(match index.fits {
            _ if index.version > base.version() => KeyIndexAt::Later,
            Some(true) => KeyIndexAt::Ready(index),
            _ => KeyIndexAt::TooLarge,
        })
    }

    /// Supplies the keys of fragments that are about to be committed, by data file name, to save reading them.
    pub async fn expect(&self, keys: HashMap<String, Keys>) {
        self.0.write().await.expected = keys;
    }
}

/// Maps each key to its live rows: several, if another program wrote duplicates.
#[derive(Debug)]
pub struct KeyIndex {
    map: KeyMap,
    followed: HashMap<u64, Followed>,
    /// The fragment id of each run in `map`, by the run's index.
    fragment_of_run: Vec<u64>,
    memory: Arc<KeyIndexMemory>,
    charged_bytes: usize,
    /// The estimate that decides whether to try loading the keys. It grows when they turn out not to fit.
    bytes_per_row: usize,
    version: u64,
    /// `None` until it has followed `version` to the end.
    fits: Option<bool>,
    expected: HashMap<String, Keys>,
}

#[derive(Debug)]
struct Followed {
    run: RunId,
    metadata: Fragment,
    live: RoaringBitmap,
}

impl KeyIndex {
    fn new(memory: Arc<KeyIndexMemory>) -> Self {
        Self {
            version: 0,
            fits: None,
            expected: HashMap::new(),
            map: KeyMap::default(),
            followed: HashMap::new(),
            fragment_of_run: Vec::new(),
            memory,
            charged_bytes: 0,
            bytes_per_row: MIN_BYTES_PER_ROW,
        }
    }

    fn is_behind(&self, base: &Base) -> bool {
        (self.version, self.fits.is_some()) < (base.version(), true)
    }

    /// Brings the index to `base`. Returns false, and empties it, if the keys do not fit in memory.
    async fn follow(&mut self, base: &Base) -> Result<bool> {
        let known = std::mem::take(&mut self.expected);
        let fragments = base.dataset().get_fragments();
        let metadata = fragments.iter().map(FileFragment::metadata);
        let current: HashMap<u64, &Fragment> = metadata.map(|now| (now.id, now)).collect();
        let vanished = self.followed.iter().filter(|(id, followed)| {
            let now = current.get(id);
            now.is_none_or(|now| now.files != followed.metadata.files)
        });
        for id in vanished.map(|(id, _)| *id).collect::<Vec<_>>() {
            self.forget(id);
        }

        let mut unseen = Vec::new();
        for fragment in fragments {
            if !self.follow_deletions(&fragment).await? {
                unseen.push(fragment);
            }
        }
        if !self.charge(self.map.size_bytes().max(base.rows() * self.bytes_per_row)) {
            return Ok(self.give_up());
        }
        self.map
            .reserve(unseen.iter().filter_map(|f| f.metadata().num_rows()).sum());
        for fragment in unseen {
            let file = fragment.metadata().files.first();
            let keys = match file.and_then(|file| known.get(&file.path)) {
                Some(keys) => keys.clone(),
                None => read_keys(&fragment, base.layout()).await?,
            };
            self.add(&fragment, keys).await?;
            if !self.charge(self.map.size_bytes()) {
                // Doubling the estimate keeps a table near the limit from reloading its keys on every merge.
                let per_row = self.map.size_bytes() / base.rows().max(1);
                self.bytes_per_row = per_row.max(self.bytes_per_row) * 2;
                return Ok(self.give_up());
            }
        }
        self.bytes_per_row = MIN_BYTES_PER_ROW;
        Ok(true)
    }

    /// The live rows with this key, in the version last followed.
    #[inline]
    pub fn find<'a>(&'a self, key: Key<'a>) -> impl Iterator<Item = RowAddress> + 'a {
        self.map.find(key).map(|at| self.address(at))
    }

    /// Like [`Self::find`] for these rows of `keys`, with their cache misses overlapped.
    pub fn find_all(
        &self,
        keys: &Keys,
        rows: impl Iterator<Item = u32>,
        mut found: impl FnMut(u32, RowAddress),
    ) {
        self.map
            .find_all(keys, rows, |row, at| found(row, self.address(at)));
    }

    #[inline]
    fn address(&self, at: RowRef) -> RowAddress {
        RowAddress {
            fragment: self.fragment_of_run[at.run.index()],
            offset: at.row,
        }
    }

    /// Removes the fragment's newly deleted rows. False if its keys have to be read instead.
    async fn follow_deletions(&mut self, fragment: &FileFragment) -> Result<bool> {
        let metadata = fragment.metadata();
        let Some(followed) = self.followed.get_mut(&metadata.id) else {
            return Ok(false);
        };
        if followed.metadata.deletion_file == metadata.deletion_file {
            return Ok(true);
        }
        let live = live_rows(fragment).await?;
        if !live.is_subset(&followed.live) {
            // A restore brought rows back.
            self.forget(metadata.id);
            return Ok(false);
        }
        self.map
            .remove_all(followed.run, (&followed.live - &live).iter());
        (followed.live, followed.metadata) = (live, metadata.clone());
        Ok(true)
    }

    async fn add(&mut self, fragment: &FileFragment, keys: Keys) -> Result<()> {
        let live = live_rows(fragment).await?;
        let run = self.map.add_run(keys);
        self.map.insert_all(run, live.iter());
        let metadata = fragment.metadata().clone();
        self.fragment_of_run
            .resize(self.fragment_of_run.len().max(run.index() + 1), 0);
        self.fragment_of_run[run.index()] = metadata.id;
        let followed = Followed {
            run,
            metadata,
            live,
        };
        self.followed.insert(followed.metadata.id, followed);
        Ok(())
    }

    fn forget(&mut self, fragment_id: u64) {
        if let Some(followed) = self.followed.remove(&fragment_id) {
            self.map.remove_run(followed.run, followed.live.iter());
        }
    }

    fn give_up(&mut self) -> bool {
        self.map = KeyMap::default();
        self.followed.clear();
        self.charge(0);
        false
    }

    /// Sets this index's share of the memory, unless that would exceed the limit.
    fn charge(&mut self, bytes: usize) -> bool {
        let fits = self.memory.resize(self.charged_bytes, bytes);
        if fits {
            self.charged_bytes = bytes;
        }
        fits
    }
}

impl Drop for KeyIndex {
    fn drop(&mut self) {
        self.charge(0);
    }
}
