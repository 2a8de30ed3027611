//! The ranges of log entries that delete files cover. There is no I/O here.

use std::cmp::Reverse;
use std::sync::Arc;

use memwal_wal::Position;
use uuid::Uuid;

use super::DeleteFile;

/// The entries after `after`, up to and including `through`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct LogRange {
    pub(super) after: Position,
    pub(super) through: Position,
}

impl LogRange {
    /// Two writers may store one range with different expired deletes left out, so no name is used twice.
    pub(super) fn new_file_name(self) -> String {
        let random = Uuid::new_v4().simple();
        format!("{}_{}_{random}.deletes", self.through.0, self.after.0)
    }

    pub(super) fn parse(file_name: &str) -> Option<Self> {
        let mut parts = file_name.strip_suffix(".deletes")?.split('_');
        let mut position = || Some(Position(parts.next()?.parse().ok()?));
        let (through, after) = (position()?, position()?);
        Some(Self { after, through })
    }
}

/// The files that are needed, newest first, and those that one of them covers.
///
/// Of files with one range, the smaller covers the larger, and then the name decides. Every process thus
/// agrees on which covers which, and no two can delete each other's copy.
pub(super) fn without_covered(
    mut files: Vec<Arc<DeleteFile>>,
) -> (Vec<Arc<DeleteFile>>, Vec<Arc<DeleteFile>>) {
    files.sort_by_cached_key(|file| {
        let (range, name) = (file.range, file.deletes.meta().location.clone());
        (
            Reverse(range.through),
            range.after,
            file.deletes.entries,
            name,
        )
    });
    let mut lowest = Position(u64::MAX);
    files.into_iter().partition(|file| {
        let reaches_further = file.range.after < lowest;
        lowest = lowest.min(file.range.after);
        reaches_further
    })
}

/// The newest entries up to `through` that none of the ranges has. Those come by descending `through`.
pub(super) fn first_gap(
    ranges: impl Iterator<Item = LogRange>,
    mut through: Position,
) -> Option<LogRange> {
    let mut after = Position::default();
    for range in ranges {
        if range.through < through {
            after = range.through;
            break;
        }
        through = through.min(range.after);
    }
    (after < through).then_some(LogRange { after, through })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gap(ranges: &[(u64, u64)], through: u64) -> Option<(u64, u64)> {
        let ranges = ranges.iter().map(|(after, through)| LogRange {
            after: Position(*after),
            through: Position(*through),
        });
        first_gap(ranges, Position(through)).map(|gap| (gap.after.0, gap.through.0))
    }

    #[test]
    fn ranges_may_overlap_and_go_beyond_what_is_needed() {
        assert_eq!(gap(&[], 0), None);
        assert_eq!(gap(&[(40, 50), (5, 25), (0, 10)], 25), None);
    }

    #[test]
    fn a_missing_file_leaves_a_gap_wherever_it_was() {
        assert_eq!(gap(&[(10, 20), (0, 10)], 30), Some((20, 30)));
        assert_eq!(gap(&[(20, 30), (0, 10)], 30), Some((10, 20)));
        assert_eq!(gap(&[(20, 30), (10, 20)], 30), Some((0, 10)));
    }
}
