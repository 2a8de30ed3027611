//! The remembered deletes of one shard: the newest in memory, and the rest in delete files.

use std::collections::VecDeque;
use std::sync::Arc;

use memwal_memory::Pool;
use memwal_memtable::Keys;
use memwal_table::{DeleteFiles, DeleteFilter, Result};
use memwal_wal::Position;
use parking_lot::RwLock;

use super::map::{Delete, DeleteMap};
use crate::{Sequence, compute};

/// What looking one key up in memory costs, in the measure of [`compute`].
const KEY_COST_BYTES: usize = 32;

#[derive(Debug)]
pub(crate) struct DeleteStore {
    maps: RwLock<Maps>,
    pub(super) files: DeleteFiles,
}

#[derive(Debug)]
struct Maps {
    /// The deletes of the entries after `spilled_through`.
    active: DeleteMap,
    /// The maps that are on their way to files, newest first.
    spilling: VecDeque<Arc<DeleteMap>>,
    spilled_through: Position,
}

/// The deletes of some entries, for their shard's flusher to write as a file.
pub(crate) struct Spill {
    deletes: Arc<DeleteMap>,
    entries: (Position, Position),
}

impl DeleteStore {
    pub(super) fn new(files: DeleteFiles, memory: &Pool) -> Self {
        let maps = Maps {
            active: DeleteMap::new(memory),
            spilling: VecDeque::new(),
            spilled_through: Position::default(),
        };
        let maps = maps.into();
        Self { maps, files }
    }

    /// Opens the files that a state says there are.
    pub(crate) async fn load_files(&self, spilled_through: Position) -> Result<()> {
        self.files.load(spilled_through).await?;
        self.maps.write().spilled_through = spilled_through;
        Ok(())
    }

    pub(crate) fn record(&self, deletes: &[Delete]) {
        if !deletes.is_empty() {
            let active = &mut self.maps.write().active;
            deletes.iter().for_each(|delete| active.record(delete));
        }
    }

    /// The last entry whose deletes are in a file, or on their way to one.
    pub(crate) fn spilled_through(&self) -> Position {
        self.maps.read().spilled_through
    }

    /// The deletes of the entries after that.
    pub(crate) fn listed(&self) -> Vec<Delete> {
        self.maps.read().active.to_list()
    }

    pub(super) fn is_too_large(&self) -> bool {
        self.maps.read().active.is_too_large()
    }

    /// If memory is short, sets aside the deletes up to `through`, which is the last entry applied.
    pub(crate) fn begin_spill(&self, through: Position) -> Option<Spill> {
        let mut maps = self.maps.write();
        if !maps.active.is_too_large() {
            return None;
        }
        let deletes = Arc::new(maps.active.take());
        maps.spilling.push_front(deletes.clone());
        let after = std::mem::replace(&mut maps.spilled_through, through);
        let entries = (after, through);
        Some(Spill { deletes, entries })
    }

    /// Returns once the file is durable. Spills must finish in the order in which they began.
    pub(crate) async fn finish_spill(&self, Spill { deletes, entries }: &Spill) -> Result<()> {
        let is_oldest = |maps: &Maps| {
            maps.spilling
                .back()
                .is_some_and(|map| Arc::ptr_eq(map, deletes))
        };
        if is_oldest(&self.maps.read()) {
            self.files
                .write(*entries, |visit| deletes.for_each(visit))
                .await?;
            self.maps.write().spilling.pop_back();
        }
        Ok(())
    }

    pub(super) fn forget_before(&self, since_ms: u64) {
        self.maps.write().active.forget_before(since_ms);
    }

    /// Sets each of `sequences` that is `None` to that of its key's last delete, if there is one.
    pub(super) async fn find(
        &self,
        keys: &Keys,
        filter: DeleteFilter<'_>,
        sequences: &mut [Sequence],
    ) -> Result<()> {
        // A map is dropped only once its file is open, so looking in this order misses nothing.
        self.find_in_memory(keys, filter, sequences);
        self.files.find(keys, filter, sequences).await
    }

    fn find_in_memory(&self, keys: &Keys, filter: DeleteFilter<'_>, sequences: &mut [Sequence]) {
        let maps = self.maps.read();
        let all = std::iter::once(&maps.active).chain(maps.spilling.iter().map(Arc::as_ref));
        for map in all.filter(|map| !map.is_empty()) {
            compute(sequences.len() * KEY_COST_BYTES, || {
                for (row, sequence) in (0..).zip(&mut *sequences) {
                    if sequence.is_none() {
                        let found = map
                            .get(keys.get(row))
                            .filter(|delete| filter.accepts(delete));
                        *sequence = found.map(|delete| delete.sequence);
                    }
                }
            });
        }
    }
}
