//! When an index is trained, and which of its segments are folded together. There is no I/O here.

use crate::Effort;

/// A vector index waits for this many rows, and has at least this many in each partition.
const ROWS_PER_PARTITION: usize = 1024;
/// A vector index is trained again once the table has this many times the rows it was made for.
const OUTGROWN_FACTOR: usize = 4;

pub(super) fn partitions_for(rows: usize) -> usize {
    (rows / ROWS_PER_PARTITION).min(rows.isqrt()).max(1)
}

/// `partitions` is `None` for an index that is not trained.
pub(super) fn needs_training(partitions: Option<usize>, rows: usize) -> bool {
    let outgrown_at =
        |partitions: usize| OUTGROWN_FACTOR * partitions * partitions.max(ROWS_PER_PARTITION);
    rows >= partitions.map_or(ROWS_PER_PARTITION, outgrown_at)
}

/// How many of the newest segments to fold into one with the unindexed rows, or `None` if there is
/// nothing to do. `segment_rows` is oldest first.
///
/// A segment is taken in once what follows it is half its size. So an index has a logarithmic
/// number of segments, and a row is indexed a logarithmic number of times.
pub(super) fn segments_to_fold(
    segment_rows: &[usize],
    unindexed_rows: usize,
    effort: Effort,
) -> Option<usize> {
    let always_folded_rows = match effort {
        Effort::Routine | Effort::Quiet => 1 << 12,
        Effort::Thorough => 1 << 20,
    };
    let (mut newer_rows, mut count) = (unindexed_rows, 0);
    for (age, rows) in segment_rows.iter().rev().enumerate() {
        if *rows <= always_folded_rows.max(2 * newer_rows) {
            count = age + 1;
        }
        newer_rows += rows;
    }
    (unindexed_rows > 0 || count > 1).then_some(count)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn segments_and_rework_grow_logarithmically() {
        let (mut segments, mut indexed) = (Vec::new(), 0);
        for _ in 0..1000 {
            let folded = segments_to_fold(&segments, 10_000, Effort::Routine).unwrap();
            let rows = 10_000 + segments.drain(segments.len() - folded..).sum::<usize>();
            segments.push(rows);
            indexed += rows;
            assert!(segments.len() <= 10);
            assert_eq!(segments_to_fold(&segments, 0, Effort::Routine), None);
        }
        assert!(indexed <= 12 * 10_000_000, "{indexed}");
    }

    #[test]
    fn a_freshly_trained_index_is_not_outgrown() {
        for rows in [1024, 2047, 5000, 1_000_000, 1_000_000_000] {
            assert!(!needs_training(Some(partitions_for(rows)), rows));
            assert!(needs_training(
                Some(partitions_for(rows)),
                rows * OUTGROWN_FACTOR
            ));
        }
    }
}
