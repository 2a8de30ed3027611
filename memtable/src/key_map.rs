//! Finds rows by key across several runs of rows: batches, generations or fragments.
//!
//! The hash table holds only row references, eight bytes each. The keys stay in their runs, where
//! every hit is compared in full, so a hash collision cannot return the wrong row.

use std::hash::BuildHasher;

use arrow::array::BooleanBufferBuilder;
use hashbrown::DefaultHashBuilder;

use crate::slots::Slots;
use crate::{Key, Keys};

/// Rows are processed in chunks of this many, so that their cache misses overlap.
const CHUNK_ROWS: usize = 64;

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

impl RowRef {
    pub(crate) const FIRST: Self = Self {
        run: RunId(0),
        row: 0,
    };
}

/// A multimap from key to rows. The methods for many rows overlap their cache misses.
#[derive(Debug, Default)]
pub struct KeyMap {
    runs: Runs,
    rows: Slots,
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
        hash(&self.hasher, key)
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
        self.remove_all(run, inserted);
        if let Some(keys) = self.runs.keys[run.index()].take() {
            self.runs.key_bytes -= keys.size_bytes();
            self.runs.free.push(run);
        }
    }

    /// Makes room for `rows` more rows in one step.
    #[inline]
    pub fn reserve(&mut self, rows: usize) {
        if !self.rows.has_room(rows) {
            self.grow(rows);
        }
    }

    /// Inserts run by run, so that the keys are read in order. In the order of the slots, each key would cost
    /// a cache miss or two, besides that of its new bucket.
    #[cold]
    fn grow(&mut self, more: usize) {
        let none_of = |keys: &Option<Keys>| {
            let mut flags = BooleanBufferBuilder::new(0);
            flags.append_n(keys.as_ref().map_or(0, Keys::rows) as usize, false);
            flags
        };
        let mut inserted: Vec<_> = self.runs.keys.iter().map(none_of).collect();
        self.rows
            .rows()
            .for_each(|at| inserted[at.run.index()].set_bit(at.row as usize, true));
        self.rows.clear_and_grow(more);
        for (run, mut flags) in (0..).map(RunId).zip(inserted) {
            let insert = |map: &mut Self, hash, at| map.rows.insert(hash, at);
            self.change_all(run, flags.finish().set_indices_u32(), insert);
        }
    }

    /// Adds rows beside any others with their keys.
    pub fn insert_all(&mut self, run: RunId, rows: impl Iterator<Item = u32>) {
        self.reserve(rows.size_hint().0);
        self.change_all(run, rows, |map, hash, at| {
            map.reserve(1);
            map.rows.insert(hash, at);
        });
    }

    /// Adds a row in place of the one with its key, and returns that one.
    #[inline]
    pub fn replace(&mut self, at: RowRef) -> Option<RowRef> {
        self.replace_hashed(self.runs.hash_of(at), at)
    }

    /// Like [`Self::replace`] for each row in turn. `replaced` gets each older row, and the row that replaces it.
    pub fn replace_all(
        &mut self,
        run: RunId,
        rows: impl Iterator<Item = u32>,
        mut replaced: impl FnMut(RowRef, u32),
    ) {
        self.change_all(run, rows, |map, hash, at| {
            if let Some(older) = map.replace_hashed(hash, at) {
                replaced(older, at.row);
            }
        });
    }

    #[inline]
    fn replace_hashed(&mut self, hash: u64, at: RowRef) -> Option<RowRef> {
        let same = self
            .rows
            .candidates(hash)
            .find(|(_, other)| self.runs.key(*other) == self.runs.key(at));
        match same {
            Some((place, _)) => self.rows.overwrite(place, at),
            None => {
                self.reserve(1);
                self.rows.insert(hash, at);
            }
        }
        same.map(|(_, older)| older)
    }

    pub fn remove_all(&mut self, run: RunId, rows: impl Iterator<Item = u32>) {
        self.change_all(run, rows, |map, hash, at| map.rows.remove(hash, at));
    }

    /// Every row with this key.
    #[inline]
    pub fn find<'a>(&'a self, key: Key<'a>) -> impl Iterator<Item = RowRef> + 'a {
        let candidates = self
            .rows
            .candidates(self.runs.hash(Some(key)))
            .map(|(_, at)| at);
        candidates.filter(move |at| self.runs.key(*at) == Some(key))
    }

    /// Like [`Self::find`] for these rows of `keys`, in their order. `found` gets the row and each hit.
    pub fn find_all(
        &self,
        keys: &Keys,
        rows: impl Iterator<Item = u32>,
        mut found: impl FnMut(u32, RowRef),
    ) {
        let (mut candidates, mut stored) = (Vec::new(), Vec::new());
        in_chunks(
            rows,
            |row| self.runs.hash(Some(keys.get(row))),
            |chunk, hashes| {
                self.rows.fetch(hashes);
                for (row, hash) in chunk.iter().zip(hashes) {
                    candidates.extend(self.rows.candidates(*hash).map(|(_, at)| (*row, at)));
                }
                // A stored key is another cache miss, and its bytes a third, so these are batched too.
                stored.extend(candidates.iter().map(|(_, at)| self.runs.key(*at)));
                fetch_bytes(&stored);
                for ((row, at), key) in candidates.drain(..).zip(stored.drain(..)) {
                    if key == Some(keys.get(row)) {
                        found(row, at);
                    }
                }
            },
        );
    }

    pub fn size_bytes(&self) -> usize {
        self.runs.key_bytes + self.rows.size_bytes()
    }

    #[inline]
    fn change_all(
        &mut self,
        run: RunId,
        rows: impl Iterator<Item = u32>,
        mut change: impl FnMut(&mut Self, u64, RowRef),
    ) {
        let (keys, hasher) = (
            self.runs.keys[run.index()].clone(),
            self.runs.hasher.clone(),
        );
        in_chunks(
            rows,
            |row| hash(&hasher, keys.as_ref().map(|keys| keys.get(row))),
            |chunk, hashes| {
                self.rows.fetch(hashes);
                chunk
                    .iter()
                    .zip(hashes)
                    .for_each(|(row, hash)| change(self, *hash, RowRef { run, row: *row }));
            },
        );
    }
}

#[inline]
fn hash(hasher: &DefaultHashBuilder, key: Option<Key<'_>>) -> u64 {
    match key {
        Some(Key::Word(word)) => hasher.hash_one(word),
        Some(Key::Bytes(bytes)) => hasher.hash_one(bytes),
        None => 0,
    }
}

/// Brings the first byte of each key into the cache. No load depends on another.
#[inline]
fn fetch_bytes(keys: &[Option<Key<'_>>]) {
    let first_bytes = keys.iter().map(|key| match key {
        Some(Key::Bytes([first, ..])) => *first,
        _ => 0,
    });
    std::hint::black_box(first_bytes.fold(0, u8::wrapping_add));
}

#[inline]
fn in_chunks(
    rows: impl Iterator<Item = u32>,
    hash: impl Fn(u32) -> u64,
    mut work: impl FnMut(&[u32], &[u64]),
) {
    let mut work_on = |chunk: &[u32]| {
        let mut hashes = [0; CHUNK_ROWS];
        for (place, row) in hashes.iter_mut().zip(chunk) {
            *place = hash(*row);
        }
        work(chunk, &hashes[..chunk.len()]);
    };
    let mut chunk = [0; CHUNK_ROWS];
    // A bitmap's iterator folds faster than it steps.
    let left = rows.fold(0, |count, row| {
        chunk[count] = row;
        if count + 1 == CHUNK_ROWS {
            work_on(&chunk);
        }
        (count + 1) % CHUNK_ROWS
    });
    work_on(&chunk[..left]);
}
