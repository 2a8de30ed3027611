//! When an index is trained, and which of its segments are folded together. There is no I/O here.

use memwal_schema::IndexKind;
use memwal_table::VectorParams;

use crate::Effort;

/// By default a vector index has at least this many rows in each partition.
const ROWS_PER_PARTITION: usize = 1024;
/// A graph is searched quickly however large it is, so it gains little from partitions.
const ROWS_PER_GRAPH: usize = 1 << 20;
/// What Lance samples to find each centroid.
const SAMPLE_PER_PARTITION: usize = 256;
/// A vector index is trained again once the table has this many times the rows it was made for.
const OUTGROWN_FACTOR: usize = 4;

/// When a vector index is trained, and with how many partitions.
pub(super) struct Training {
    min_rows: usize,
    partitioning: Partitioning,
}

enum Partitioning {
    Count(usize),
    RowsEach(usize),
    SquareRoot,
}

impl Training {
    pub(super) fn new(kind: IndexKind, params: &VectorParams) -> Self {
        use IndexKind::*;
        let partitioning = match (params.num_partitions, params.target_partition_size, kind) {
            (Some(count), ..) => Partitioning::Count(count as usize),
            (_, Some(rows), _) => Partitioning::RowsEach(rows as usize),
            (.., IvfHnswFlat | IvfHnswPq | IvfHnswSq) => Partitioning::RowsEach(ROWS_PER_GRAPH),
            _ => Partitioning::SquareRoot,
        };
        let min_rows = match kind {
            Vector => ROWS_PER_PARTITION,
            IvfPq | IvfHnswPq => params.codebook_size(),
            _ => 1,
        };
        Self {
            min_rows: min_rows.max(params.num_partitions.unwrap_or(0) as usize),
            partitioning,
        }
    }

    pub(super) fn partitions(&self, rows: usize) -> usize {
        match self.partitioning {
            Partitioning::Count(count) => count,
            Partitioning::RowsEach(each) => (rows / each).max(1),
            Partitioning::SquareRoot => (rows / ROWS_PER_PARTITION).min(rows.isqrt()).max(1),
        }
    }

    /// `partitions` is `None` for an index that is not trained.
    pub(super) fn is_due(&self, partitions: Option<usize>, rows: usize) -> bool {
        let Some(partitions) = partitions else {
            return rows >= self.min_rows;
        };
        let rows_each = match self.partitioning {
            Partitioning::Count(_) => return false,
            Partitioning::RowsEach(each) => each,
            Partitioning::SquareRoot => partitions.max(ROWS_PER_PARTITION),
        };
        rows >= OUTGROWN_FACTOR * partitions * rows_each
    }

    /// Whether an index of this many rows was trained on less than a full sample.
    pub(super) fn is_rough(&self, rows: usize) -> bool {
        rows < ROWS_PER_PARTITION.max(self.partitions(rows) * SAMPLE_PER_PARTITION)
    }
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
        Effort::Thorough | Effort::Purge => 1 << 20,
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
        let training = Training {
            min_rows: 1,
            partitioning: Partitioning::SquareRoot,
        };
        for rows in [1024, 2047, 5000, 1_000_000, 1_000_000_000] {
            let partitions = Some(training.partitions(rows));
            assert!(!training.is_due(partitions, rows) && !training.is_rough(rows));
            assert!(training.is_due(partitions, rows * OUTGROWN_FACTOR));
        }
    }
}
