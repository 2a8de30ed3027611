//! Stable row ids: a row that replaces another takes over its id.

use std::collections::{BTreeMap, HashMap};

use lance::dataset::rowids::load_row_id_sequence;
use lance_table::format::RowIdMeta;
use lance_table::rowids::{RowIdSequence, write_row_ids};
use memwal_table::{Base, Error, Result};
use roaring::RoaringBitmap;

use super::plan::Replacement;

/// For each change, the id that each of its replacing rows inherits.
pub(super) struct Inherited(HashMap<usize, BTreeMap<u32, u64>>);

impl Inherited {
    pub(super) async fn load(base: &Base, replacements: &[Replacement]) -> Result<Self> {
        let mut replacements = replacements.to_vec();
        replacements
            .sort_unstable_by_key(|replacement| (replacement.old.fragment, replacement.old.offset));
        let mut inherited: HashMap<_, BTreeMap<_, _>> = HashMap::new();
        for same in replacements.chunk_by(|one, other| one.old.fragment == other.old.fragment) {
            let fragment = base.dataset().get_fragment(same[0].old.fragment as usize);
            let fragment = fragment.ok_or(Error::CommitLost)?;
            let ids = load_row_id_sequence(base.dataset(), fragment.metadata()).await?;
            let offsets = same.iter().map(|each| each.old.offset as usize);
            for (replacement, id) in same.iter().zip(ids.select(offsets)) {
                // Of several duplicates of a key, the first passes on its id.
                let ids_by_row = inherited.entry(replacement.change).or_default();
                ids_by_row.entry(replacement.row).or_insert(id);
            }
        }
        Ok(Self(inherited))
    }

    /// Those of a change's `live` rows that inherit an id. Their ids are added to `ids`, in order.
    pub(super) fn updated_rows(
        &self,
        change: usize,
        live: &RoaringBitmap,
        ids: &mut Vec<u64>,
    ) -> RoaringBitmap {
        let mut updated_rows = RoaringBitmap::new();
        for (row, id) in self.0.get(&change).into_iter().flatten() {
            if live.contains(*row) {
                updated_rows.insert(*row);
                ids.push(*id);
            }
        }
        updated_rows
    }
}

/// The ids of a fragment's first rows. The commit gives the other rows new ones.
pub(super) fn leading_ids(ids: &[u64]) -> Option<RowIdMeta> {
    (!ids.is_empty()).then(|| RowIdMeta::Inline(write_row_ids(&RowIdSequence::from(ids)).into()))
}
