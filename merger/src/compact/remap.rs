//! Where a rewrite put each row. There is no I/O here.

use lance_core::utils::row_addr_remap::GroupInput;
use lance_table::format::Fragment;
use memwal_table::{Error, Result};
use roaring::{RoaringBitmap, RoaringTreemap};

/// One group's rewrite. The new fragments hold the old ones' live rows, in order.
pub(super) struct RowRemap {
    /// Each old fragment, with the rows that were live when it was read.
    pub(super) old: Vec<(Fragment, RoaringBitmap)>,
    pub(super) new: Vec<Fragment>,
}

fn rows_of(fragment: &Fragment) -> u32 {
    fragment.physical_rows.unwrap_or(0) as u32
}

impl RowRemap {
    pub(super) fn new(old: Vec<(Fragment, RoaringBitmap)>, new: Vec<Fragment>) -> Result<Self> {
        let read: u64 = old.iter().map(|(_, live)| live.len()).sum();
        let written: u64 = new.iter().map(rows_of).map(u64::from).sum();
        if read != written {
            return Err(Error::Storage(
                format!("a compaction read {read} rows but wrote {written}").into(),
            ));
        }
        Ok(Self { old, new })
    }

    pub(super) fn for_indexes(&self) -> GroupInput {
        let id_of = |fragment: &Fragment| fragment.id as u32;
        let moved = self.old.iter().filter(|(_, live)| !live.is_empty());
        let moved = moved.map(|(old, live)| (id_of(old), live.clone()));
        let new_frags = self.new.iter().map(|new| (id_of(new), rows_of(new)));
        GroupInput {
            rewritten_old_row_addrs: RoaringTreemap::from_bitmaps(moved),
            old_frag_ids: self.old.iter().map(|(old, _)| id_of(old)).collect(),
            new_frags: new_frags.collect(),
        }
    }

    /// The rows of each new fragment that have died since, given the live rows of each old one now.
    pub(super) fn carry(&self, live_now: &[RoaringBitmap]) -> Vec<RoaringBitmap> {
        let mut carried = vec![RoaringBitmap::new(); self.new.len()];
        let (mut rows_before, mut target, mut target_start) = (0, 0, 0);
        for ((_, moved), now) in self.old.iter().zip(live_now) {
            let dead = moved - now;
            let positions = moved.iter().zip(rows_before..);
            let dead_positions = positions.filter(|(row, _)| dead.contains(*row));
            for (_, position) in dead_positions.take(dead.len() as usize) {
                while position >= target_start + u64::from(rows_of(&self.new[target])) {
                    target_start += u64::from(rows_of(&self.new[target]));
                    target += 1;
                }
                carried[target].insert((position - target_start) as u32);
            }
            rows_before += moved.len();
        }
        carried
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deletions_follow_their_rows_across_old_and_new_fragments() {
        let fragment = |id, rows| Fragment::new(id).with_physical_rows(rows);
        let old = vec![
            (fragment(1, 5), [0, 2, 4].into()),
            (fragment(2, 4), [1, 3].into()),
        ];
        let row_remap = RowRemap::new(old, vec![fragment(8, 2), fragment(9, 3)]).unwrap();
        assert_eq!(
            row_remap.carry(&[[0].into(), [1].into()]),
            [[1].into(), [0, 2].into()]
        );
    }
}
