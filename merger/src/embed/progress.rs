//! How far each fragment of one embedded column is filled. There is no I/O here.

use std::collections::{HashMap, HashSet};

use lance_table::format::Fragment;
use memwal_table::{Base, CellsId, EmbeddedColumn};
use parking_lot::Mutex;
use roaring::RoaringBitmap;
use serde::Serialize;

use super::EmbeddingStatus;

#[derive(Debug, Default)]
pub(super) struct Progress {
    /// By id, for the fragments that have been scanned.
    fragments: Mutex<HashMap<u64, Counts>>,
    failure: Mutex<Option<String>>,
}

#[derive(Debug)]
struct Counts {
    /// The counts hold only while the fragment has these texts and vectors.
    cells: Cells,
    waiting: u64,
    refused: RoaringBitmap,
}

#[derive(Debug, PartialEq, Serialize)]
pub(super) struct Cells {
    texts: CellsId,
    vectors: CellsId,
}

impl Cells {
    pub(super) fn of(fragment: &Fragment, column: &EmbeddedColumn) -> Self {
        Self {
            texts: CellsId::of(fragment, &column.text),
            vectors: CellsId::of(fragment, &column.vector),
        }
    }
}

impl Progress {
    /// The numbers of waiting and refused rows. All rows of a fragment that is not scanned count as waiting.
    fn counts(&self, fragment: &Fragment, column: &EmbeddedColumn) -> (u64, u64) {
        match self.fragments.lock().get(&fragment.id) {
            Some(counts) if counts.cells == Cells::of(fragment, column) => {
                (counts.waiting, counts.refused.len())
            }
            _ => (fragment.num_rows().unwrap_or(1) as u64, 0),
        }
    }

    pub(super) fn has_waiting(&self, fragment: &Fragment, column: &EmbeddedColumn) -> bool {
        self.counts(fragment, column).0 > 0
    }

    /// Whether every row that has a text has its vector.
    pub(super) fn is_complete(&self, fragment: &Fragment, column: &EmbeddedColumn) -> bool {
        self.counts(fragment, column) == (0, 0)
    }

    /// Also forgets the fragments that have gone.
    pub(super) fn has_work(&self, base: &Base, column: &EmbeddedColumn) -> bool {
        let fragments = base.dataset().fragments();
        let present: HashSet<_> = fragments.iter().map(|fragment| fragment.id).collect();
        self.fragments.lock().retain(|id, _| present.contains(id));
        fragments
            .iter()
            .any(|fragment| self.has_waiting(fragment, column))
    }

    pub(super) fn note_scan(&self, fragment: &Fragment, column: &EmbeddedColumn, waiting: u64) {
        let cells = Cells::of(fragment, column);
        self.fragments.lock().insert(
            fragment.id,
            Counts {
                cells,
                waiting,
                refused: RoaringBitmap::new(),
            },
        );
    }

    /// Notes rows that need no vector: they have no text, or have been deleted.
    pub(super) fn note_skipped(&self, fragment: u64, rows: u64) {
        if let Some(counts) = self.fragments.lock().get_mut(&fragment) {
            counts.waiting = counts.waiting.saturating_sub(rows);
        }
    }

    /// A late refusal says nothing about a text that has changed since.
    pub(super) fn note_refused(&self, texts: &CellsId, offset: u32) {
        if let Some(counts) = self.fragments.lock().get_mut(&texts.fragment())
            && counts.cells.texts == *texts
        {
            counts.waiting = counts.waiting.saturating_sub(1);
            counts.refused.insert(offset);
        }
    }

    pub(super) fn has_refused(&self, fragment: u64) -> bool {
        self.fragments
            .lock()
            .get(&fragment)
            .is_some_and(|counts| !counts.refused.is_empty())
    }

    pub(super) fn note_deleted(&self, fragment: u64, deleted: &RoaringBitmap) {
        if let Some(counts) = self.fragments.lock().get_mut(&fragment) {
            counts.refused -= deleted;
        }
    }

    /// Notes a commit that has filled `rows` rows, and turned `before` into `after`.
    pub(super) fn note_filled(
        &self,
        before: &Fragment,
        after: &Fragment,
        column: &EmbeddedColumn,
        rows: u64,
    ) {
        let mut fragments = self.fragments.lock();
        let known = fragments
            .get_mut(&before.id)
            .filter(|counts| counts.cells == Cells::of(before, column));
        if let Some(counts) = known {
            counts.cells.vectors = CellsId::of(after, &column.vector);
            counts.waiting = counts.waiting.saturating_sub(rows);
        }
    }

    pub(super) fn waiting_in(&self, fragment: u64) -> u64 {
        self.fragments
            .lock()
            .get(&fragment)
            .map_or(0, |counts| counts.waiting)
    }

    pub(super) fn set_failure(&self, failure: Option<String>) {
        *self.failure.lock() = failure;
    }

    pub(super) fn status(&self, base: &Base, column: &EmbeddedColumn) -> EmbeddingStatus {
        let each = base
            .dataset()
            .fragments()
            .iter()
            .map(|fragment| self.counts(fragment, column));
        let (waiting, refused) =
            each.fold((0, 0), |sum, counts| (sum.0 + counts.0, sum.1 + counts.1));
        EmbeddingStatus {
            waiting_rows: Some(waiting),
            refused_rows: Some(refused),
            last_error: self.failure.lock().clone(),
            ..EmbeddingStatus::unknown(column)
        }
    }
}

impl EmbeddingStatus {
    /// The status as seen by a node that does not maintain the table.
    pub fn unknown(column: &EmbeddedColumn) -> Self {
        Self {
            column: column.name().into(),
            model: column.model().map(String::from),
            ..Self::default()
        }
    }
}
