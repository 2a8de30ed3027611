//! What a shard has logged but not yet handed to its flusher, and when to hand it over.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use memwal_table::{Error, Generation, Result};
use memwal_wal::Position;
use tokio::time::Instant;

use super::WriterContext;
use super::flush::Frozen;
use super::group::Contents;
use super::handle::Unflushed;
use super::state::ShardState;
use crate::dedup::deletes::Delete;
use crate::row_pool::Stage;
use crate::{Reservation, compute};

/// Entries without rows take no memory, but a restart still has to read each of them.
const MAX_ENTRIES: usize = 10_000;

pub(super) struct Buffer {
    shared: Arc<WriterContext>,
    unflushed: Arc<Unflushed>,
    shard_state: ShardState,
    memory: Reservation,
    entries: usize,
    /// The last entry applied.
    last: Position,
    /// The generation that the active MemTable will be flushed as, if it gets rows.
    generation: Generation,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Empty,
    FillingSince(Instant),
    Due,
}

impl Buffer {
    pub(super) fn new(
        shared: Arc<WriterContext>,
        unflushed: Arc<Unflushed>,
        shard_state: ShardState,
        flushed: Position,
        generation: Generation,
    ) -> Self {
        Self {
            shared,
            unflushed,
            shard_state,
            memory: Reservation::default(),
            entries: 0,
            last: flushed,
            generation,
            state: State::Empty,
        }
    }

    pub(super) fn shard_state(&self) -> &ShardState {
        &self.shard_state
    }

    /// Takes in a durable entry.
    pub(super) fn apply(&mut self, position: Position, contents: Contents) -> Result<()> {
        let (batches, mut memory) = (contents.batches, contents.memory);
        debug_assert!(
            position > self.last,
            "invariant 1: {position:?} after {:?}",
            self.last
        );
        let layout = self.shared.table.base().layout().clone();
        let memtable = self.unflushed.memtables.active();
        let insert = || layout.insert(&mut memtable.write(), position, &batches);
        compute(memory.bytes(), insert).map_err(|error| {
            Error::Damaged(format!("logged rows no longer fit the table: {error}"))
        })?;
        // Remembered deletes can move to a file only with a flush. Counting them as rows brings that on,
        // and holds writes back if flushes lag.
        let deletes = contents.delta.deletes.iter();
        let bytes = deletes.map(Delete::memory_bytes).sum();
        if bytes > 0 {
            let (row_pool, name) = (&self.shared.row_pool, self.shared.table.name());
            let more = row_pool.try_reserve(name, bytes, Stage::Replayed);
            memory.absorb(more.unwrap_or_default());
        }
        self.shard_state.apply(contents.delta, self.generation);
        self.last = position;
        self.entries += 1;

        let rows = batches.iter().map(|batch| batch.num_rows()).sum();
        self.unflushed.rows.fetch_add(rows, Relaxed);
        self.unflushed.bytes.fetch_add(memory.bytes(), Relaxed);
        let bytes_before = self.memory.bytes();
        self.memory.absorb(memory);
        let bytes = self.memory.bytes();
        self.shared.row_pool.memtable_resized(bytes_before, bytes);

        if self.state == State::Empty {
            self.state = State::FillingSince(Instant::now());
            let first_write = contents.written_at.unwrap_or_else(SystemTime::now);
            self.unflushed.lag.lock().begin_memtable(first_write);
            // The merger can load its key index while we fill.
            self.shared.merger.wake();
        }
        if bytes >= self.shared.memtable_bytes || self.entries >= MAX_ENTRIES {
            self.state = State::Due;
        }
        Ok(())
    }

    /// When the oldest row must be flushed. That leaves half of `freshness` for the flush itself
    /// and the merge.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let State::FillingSince(first) = self.state else {
            return None;
        };
        Some(first + self.shared.table.base().settings().freshness() / 2)
    }

    pub(super) fn is_due(&self) -> bool {
        self.state == State::Due
    }

    /// Returns the position that flushes will then reach.
    pub(super) fn make_due(&mut self) -> Position {
        if self.state != State::Empty {
            self.state = State::Due;
        }
        self.last
    }

    pub(super) fn relieve_pressure(&mut self) {
        if self.shared.row_pool.is_large(self.memory.bytes()) {
            self.make_due();
        }
    }

    pub(super) fn freeze(&mut self) -> Frozen {
        self.shared
            .row_pool
            .memtable_resized(self.memory.bytes(), 0);
        (self.state, self.entries) = (State::Empty, 0);
        let memtable = self.unflushed.memtables.freeze();
        if memtable.read().rows() > 0 {
            self.generation = self.generation.next();
        }
        Frozen {
            memtable,
            through: self.last,
            state: self.shard_state.checkpoint(self.last),
            memory: std::mem::take(&mut self.memory),
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.shared
            .row_pool
            .memtable_resized(self.memory.bytes(), 0);
    }
}
