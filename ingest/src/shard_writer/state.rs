//! Shard state: idempotency records, applied offsets and remembered deletes. It changes only through the
//! deltas in the log, so that replay rebuilds it exactly.

use std::collections::HashMap;
use std::sync::Arc;

use memwal_table::{DeletedBy, Generation, StateFile};
use memwal_wal::Position;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::WriterContext;
use crate::dedup::deletes::{Delete, DeleteStore, Spill};
use crate::dedup::idempotency::{
    DuplicateCheck, IdempotencyRecord, IdempotencyRecords, is_default,
};
use crate::dedup::offsets::{AppliedOffsets, OffsetRange};

/// Recovery reads at most this many state files; the next one holds the whole state.
const MAX_CHAIN_LENGTH: usize = 64;

/// Additions to the shard state. An entry's metadata and a state file both hold this, as JSON.
#[derive(Debug, Default, Deserialize, Serialize)]
pub(super) struct StateDelta {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[serde(rename = "receipts")]
    pub(super) records: Vec<IdempotencyRecord>,
    #[serde(default, skip_serializing_if = "AppliedOffsets::is_empty")]
    #[serde(rename = "marks")]
    pub(super) applied_offsets: AppliedOffsets,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) deletes: Vec<Delete>,
    /// In a whole state: the remembered deletes of the entries up to this one are in delete files.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(super) deletes_through: u64,
}

/// What a flush must store besides rows.
pub(super) struct StateToFlush {
    pub(super) file: StateFile,
    pub(super) delta: StateDelta,
    /// The delete file that `delta` counts on.
    pub(super) spill: Option<(Arc<DeleteStore>, Spill)>,
}

impl StateDelta {
    pub(super) fn is_empty(&self) -> bool {
        self.records.is_empty() && self.applied_offsets.is_empty() && self.deletes.is_empty()
    }

    /// Forgets what concerns the writes of these generations. Kafka offsets are not rewound.
    pub(super) fn forget(&mut self, is_undone: impl Fn(Generation) -> bool) {
        self.records
            .retain(|record| record.backfill > 0 || !is_undone(Generation(record.generation)));
        self.deletes
            .retain(|delete| !matches!(delete.by, Some(DeletedBy::Write(generation)) if is_undone(generation)));
    }
}

/// The delta of a group that is not logged yet. Later writes of the group must see them.
#[derive(Debug, Default)]
pub(super) struct PendingDelta {
    pub(super) records: HashMap<u128, IdempotencyRecord>,
    applied_offsets: AppliedOffsets,
    pub(super) deletes: Vec<Delete>,
}

impl PendingDelta {
    pub(super) fn into_delta(self) -> StateDelta {
        StateDelta {
            records: self.records.into_values().collect(),
            applied_offsets: self.applied_offsets,
            deletes: self.deletes,
            deletes_through: 0,
        }
    }
}

#[derive(Debug)]
pub(super) struct ShardState {
    shard: u32,
    records: Arc<Mutex<IdempotencyRecords>>,
    deletes: Arc<DeleteStore>,
    /// Only the writer changes them. Sources read them, also while the writer waits on storage.
    applied_offsets: Arc<Mutex<AppliedOffsets>>,
    unsaved: StateDelta,
    /// The total length of the lists in the remarks of `unsaved`.
    unsaved_listed: usize,
    /// The state files that hold the rest, oldest first.
    chain: Vec<StateFile>,
}

impl ShardState {
    pub(super) fn new(shard: u32, shared: &WriterContext) -> Self {
        Self {
            shard,
            records: shared.records.clone(),
            deletes: shared.deletes.of_shard(shard as usize).clone(),
            applied_offsets: Mutex::new(shared.carried_over.applied_offsets.clone()).into(),
            unsaved: StateDelta::default(),
            unsaved_listed: 0,
            chain: Vec::new(),
        }
    }

    pub(super) fn shard(&self) -> usize {
        self.shard as usize
    }

    pub(super) fn check_duplicate(
        &self,
        offered: &IdempotencyRecord,
        pending_delta: &mut PendingDelta,
    ) -> DuplicateCheck {
        let check = match pending_delta.records.get(&offered.key) {
            Some(pending) => pending.clone().check_duplicate(offered, true),
            None => self.records.lock().check_duplicate(self.shard, offered),
        };
        if let DuplicateCheck::Write(record) = &check {
            pending_delta.records.insert(record.key, record.clone());
        }
        check
    }

    pub(super) fn applied_offsets(&self) -> Arc<Mutex<AppliedOffsets>> {
        self.applied_offsets.clone()
    }

    pub(super) fn admit(
        &self,
        offset_ranges: &[OffsetRange],
        pending_delta: &mut PendingDelta,
    ) -> Option<Vec<i64>> {
        let applied_offsets = self.applied_offsets.lock();
        applied_offsets.admit(offset_ranges, &mut pending_delta.applied_offsets)
    }

    /// Takes in the delta of a durable entry, whose rows will be flushed as `generation`.
    pub(super) fn apply(&mut self, mut delta: StateDelta, generation: Generation) {
        for record in &mut delta.records {
            record.generation = generation.0;
        }
        for delete in &mut delta.deletes {
            delete.by.get_or_insert(DeletedBy::Write(generation));
        }
        debug_assert!(
            delta.applied_offsets.follow(&self.applied_offsets.lock()),
            "invariant 10"
        );
        self.remember(&delta);
        for record in &mut delta.records {
            record.bound_lists(&mut self.unsaved_listed);
        }
        self.unsaved.records.extend(delta.records);
        self.unsaved.applied_offsets.extend(delta.applied_offsets);
        self.unsaved.deletes.extend(delta.deletes);
    }

    /// Takes in the next file of the chain.
    pub(super) fn load(&mut self, file: StateFile, delta: &StateDelta) {
        self.remember(delta);
        self.chain.push(file);
    }

    /// The state file that a flush up to `through` must write, if anything has changed.
    pub(super) fn checkpoint(&mut self, through: Position) -> Option<StateToFlush> {
        if self.unsaved.is_empty() {
            return None;
        }
        let mut delta = std::mem::take(&mut self.unsaved);
        self.unsaved_listed = 0;
        let spill = self.deletes.begin_spill(through);
        if spill.is_some() || self.chain.len() >= MAX_CHAIN_LENGTH {
            self.chain.clear();
            delta.records = self.records.lock().of_shard(self.shard);
            delta.applied_offsets = self.applied_offsets.lock().clone();
            delta.deletes = self.deletes.listed();
            delta.deletes_through = self.deletes.spilled_through().0;
        }
        let after = self.chain.last().map(|file| file.through);
        let file = StateFile { through, after };
        self.chain.push(file);
        let spill = spill.map(|spill| (self.deletes.clone(), spill));
        Some(StateToFlush { file, delta, spill })
    }

    fn remember(&mut self, delta: &StateDelta) {
        self.applied_offsets
            .lock()
            .extend(delta.applied_offsets.clone());
        self.deletes.record(&delta.deletes);
        let mut records = self.records.lock();
        for record in &delta.records {
            records.record(self.shard, record);
        }
    }
}
