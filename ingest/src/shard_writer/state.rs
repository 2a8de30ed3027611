//! What a shard remembers besides rows. It changes only by what the log holds, so that replay
//! rebuilds it exactly.

use std::collections::HashMap;
use std::sync::Arc;

use memwal_table::{Generation, StateFile};
use memwal_wal::Position;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use super::Shared;
use crate::dedup::deletes::{Delete, Deletes};
use crate::dedup::idempotency::{Receipt, Receipts, Verdict};
use crate::dedup::offsets::{Marks, Span};

/// Recovery reads at most this many state files; the next one holds the whole state.
const MAX_CHAIN_LENGTH: usize = 64;

/// Additions to a ledger. An entry's metadata and a state file both hold this, as JSON.
#[derive(Debug, Default, Deserialize, Serialize)]
pub(super) struct Notes {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) receipts: Vec<Receipt>,
    #[serde(default, skip_serializing_if = "Marks::is_empty")]
    pub(super) marks: Marks,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) deletes: Vec<Delete>,
}

impl Notes {
    pub(super) fn is_empty(&self) -> bool {
        self.receipts.is_empty() && self.marks.is_empty() && self.deletes.is_empty()
    }

    /// Forgets what concerns the writes of these generations. Kafka offsets are not rewound.
    pub(super) fn forget(&mut self, is_undone: impl Fn(Generation) -> bool) {
        self.receipts
            .retain(|receipt| receipt.backfill > 0 || !is_undone(Generation(receipt.generation)));
        self.deletes
            .retain(|delete| !is_undone(Generation(delete.generation)));
    }
}

/// The notes of a group that is not logged yet. Later writes of the group must see them.
#[derive(Debug, Default)]
pub(super) struct Draft {
    pub(super) receipts: HashMap<u128, Receipt>,
    marks: Marks,
    pub(super) deletes: Vec<Delete>,
}

impl Draft {
    pub(super) fn into_notes(self) -> Notes {
        Notes {
            receipts: self.receipts.into_values().collect(),
            marks: self.marks,
            deletes: self.deletes,
        }
    }
}

#[derive(Debug)]
pub(super) struct Ledger {
    shard: u32,
    receipts: Arc<Mutex<Receipts>>,
    deletes: Arc<RwLock<Deletes>>,
    /// Only the writer changes them. Sources read them, also while the writer waits on storage.
    marks: Arc<Mutex<Marks>>,
    unsaved: Notes,
    /// The length of the lists in its receipts.
    unsaved_listed: usize,
    /// The state files that hold the rest, oldest first.
    chain: Vec<StateFile>,
}

impl Ledger {
    pub(super) fn new(shard: u32, shared: &Shared) -> Self {
        Self {
            shard,
            receipts: shared.receipts.clone(),
            deletes: shared.deletes.clone(),
            marks: Mutex::new(shared.inheritance.marks.clone()).into(),
            unsaved: Notes::default(),
            unsaved_listed: 0,
            chain: Vec::new(),
        }
    }

    pub(super) fn judge(&self, offered: &Receipt, draft: &mut Draft) -> Verdict {
        let verdict = match draft.receipts.get(&offered.key) {
            Some(pending) => pending.clone().judge(offered, true),
            None => self.receipts.lock().judge(self.shard, offered),
        };
        if let Verdict::Write(receipt) = &verdict {
            draft.receipts.insert(receipt.key, receipt.clone());
        }
        verdict
    }

    pub(super) fn marks(&self) -> Arc<Mutex<Marks>> {
        self.marks.clone()
    }

    pub(super) fn admit(&self, spans: &[Span], draft: &mut Draft) -> Option<Vec<i64>> {
        self.marks.lock().admit(spans, &mut draft.marks)
    }

    /// Takes in the notes of a durable entry, whose rows will be flushed as `generation`.
    pub(super) fn apply(&mut self, mut notes: Notes, generation: Generation) {
        notes
            .receipts
            .iter_mut()
            .for_each(|receipt| receipt.generation = generation.0);
        notes
            .deletes
            .iter_mut()
            .for_each(|delete| delete.generation = generation.0);
        self.remember(&notes);
        for receipt in &mut notes.receipts {
            receipt.bound_lists(&mut self.unsaved_listed);
        }
        self.unsaved.receipts.extend(notes.receipts);
        self.unsaved.marks.extend(notes.marks);
        self.unsaved.deletes.extend(notes.deletes);
    }

    /// Takes in the next file of the chain.
    pub(super) fn load(&mut self, file: StateFile, notes: &Notes) {
        self.remember(notes);
        self.chain.push(file);
    }

    /// The state file that a flush up to `through` must write, if anything has changed.
    pub(super) fn checkpoint(&mut self, through: Position) -> Option<(StateFile, Notes)> {
        if self.unsaved.is_empty() {
            return None;
        }
        let mut notes = std::mem::take(&mut self.unsaved);
        self.unsaved_listed = 0;
        if self.chain.len() >= MAX_CHAIN_LENGTH {
            self.chain.clear();
            notes.receipts = self.receipts.lock().of_shard(self.shard);
            notes.marks = self.marks.lock().clone();
            notes.deletes = self
                .deletes
                .read()
                .chosen(|shard| shard == Some(self.shard));
        }
        let after = self.chain.last().map(|file| file.through);
        let file = StateFile { through, after };
        self.chain.push(file);
        Some((file, notes))
    }

    fn remember(&mut self, notes: &Notes) {
        self.marks.lock().extend(notes.marks.clone());
        if !notes.deletes.is_empty() {
            let mut deletes = self.deletes.write();
            notes
                .deletes
                .iter()
                .for_each(|delete| deletes.record(Some(self.shard), delete));
        }
        let mut receipts = self.receipts.lock();
        for receipt in &notes.receipts {
            receipts.record(self.shard, receipt);
        }
    }
}
