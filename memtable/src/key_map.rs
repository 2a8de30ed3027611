//! Finds rows by key across several runs of rows: batches, generations or fragments.
//!
//! The hash table holds only row references, eight bytes each. The keys stay in their runs, where
//! every hit is compared in full, so a hash collision cannot return the wrong row.

use std::hash::BuildHasher;

use hashbrown::hash_table::Entry;
use hashbrown::{DefaultHashBuilder, HashTable};

use crate::{Key, Keys};

/// Names a run within one [`KeyMap`]. Ids count up from 0, and a removed run's id is reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RunId(u32);

impl RunId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A row of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowRef {
    pub run: RunId,
    pub row: u32,
}

/// A multimap from key to rows.
#[derive(Debug, Default)]
pub struct KeyMap {
    runs: Runs,
    rows: HashTable<RowRef>,
}

#[derive(Debug, Default)]
struct Runs {
    keys: Vec<Option<Keys>>,
    free: Vec<RunId>,
    key_bytes: usize,
    hasher: DefaultHashBuilder,
}

impl Runs {
    #[inline]
    fn key(&self, at: RowRef) -> Option<Key<'_>> {
        Some(self.keys[at.run.index()].as_ref()?.get(at.row))
    }

    #[inline]
    fn hash(&self, key: Option<Key<'_>>) -> u64 {
        match key {
            Some(Key::Word(word)) => self.hasher.hash_one(word),
            Some(Key::Bytes(bytes)) => self.hasher.hash_one(bytes),
            None => 0,
        }
    }

    #[inline]
    fn hash_of(&self, at: RowRef) -> u64 {
        self.hash(self.key(at))
    }
}

impl KeyMap {
    /// Registers a run. None of its rows is found until it is inserted.
    pub fn add_run(&mut self, keys: Keys) -> RunId {
        let runs = &mut self.runs;
        runs.key_bytes += keys.size_bytes();
        let run = runs.free.pop().unwrap_or_else(|| {
            runs.keys.push(None);
            RunId(runs.keys.len() as u32 - 1)
        });
        runs.keys[run.index()] = Some(keys);
        run
    }

    /// Forgets a run. `inserted` must yield every row of it that is still in the map.
    pub fn remove_run(&mut self, run: RunId, inserted: impl Iterator<Item = u32>) {
        inserted.for_each(|row| self.remove(RowRef { run, row }));
        if let Some(keys) = self.runs.keys[run.index()].take() {
            self.runs.key_bytes -= keys.size_bytes();
            self.runs.free.push(run);
        }
    }

    /// Makes room for `rows` more rows in one step.
    pub fn reserve(&mut self, rows: usize) {
        self.rows.reserve(rows, |at| self.runs.hash_of(*at));
    }

    /// Adds a row beside any others with its key.
    #[inline]
    pub fn insert(&mut self, at: RowRef) {
        let hash = self.runs.hash_of(at);
        self.rows
            .insert_unique(hash, at, |at| self.runs.hash_of(*at));
    }

    /// Adds a row in place of the one with its key, and returns that one.
    #[inline]
    pub fn replace(&mut self, at: RowRef) -> Option<RowRef> {
        let runs = &self.runs;
        let key = runs.key(at);
        let same_key = |other: &RowRef| runs.key(*other) == key;
        let rehash = |other: &RowRef| runs.hash_of(*other);
        match self.rows.entry(runs.hash(key), same_key, rehash) {
            Entry::Occupied(mut slot) => Some(std::mem::replace(slot.get_mut(), at)),
            Entry::Vacant(slot) => {
                slot.insert(at);
                None
            }
        }
    }

    #[inline]
    pub fn remove(&mut self, at: RowRef) {
        let hash = self.runs.hash_of(at);
        if let Ok(slot) = self.rows.find_entry(hash, |other| *other == at) {
            slot.remove();
        }
    }

    /// Every row with this key.
    #[inline]
    pub fn find<'a>(&'a self, key: Key<'a>) -> impl Iterator<Item = RowRef> + 'a {
        let candidates = self.rows.iter_hash(self.runs.hash(Some(key))).copied();
        candidates.filter(move |at| self.runs.key(*at) == Some(key))
    }

    pub fn size_bytes(&self) -> usize {
        self.runs.key_bytes + self.rows.allocation_size()
    }
}
