//! How far a shard has applied each Kafka partition. There is no I/O here.
//!
//! A partition's records spread over all shards, and each logs its new mark with its rows. So any
//! batch can be sent again, by anyone, at any time: a shard takes only the rows at or past its
//! mark, and refuses a batch that would leave a gap or that dates from before a reset.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub(crate) struct Partition {
    pub(crate) topic: String,
    pub(crate) partition: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub(crate) struct Mark {
    /// Rises with every reset. Offsets of different rounds have nothing to do with each other.
    pub(crate) round: u64,
    /// The first offset that is not applied.
    pub(crate) next: i64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) last: Option<Witness>,
}

/// The last record that was applied. If the broker has another at its offset, the log was cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub(crate) struct Witness {
    pub(crate) offset: i64,
    pub(crate) digest: u64,
}

impl Mark {
    pub(crate) const fn at(round: u64, next: i64) -> Self {
        Self {
            round,
            next,
            last: None,
        }
    }
}

/// The offsets of one partition that a batch accounts for, whether or not they hold rows.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Span {
    pub(crate) partition: Partition,
    /// Where this round starts. It is the mark of a shard that has seen nothing of the round.
    pub(crate) start: Mark,
    pub(crate) offsets: std::ops::Range<i64>,
    #[serde(default)]
    pub(crate) last: Option<Witness>,
}

/// The record that a row came from.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct RowSource {
    /// An index into the batch's spans.
    pub(crate) span: u32,
    pub(crate) offset: i64,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(from = "Vec<(Partition, Mark)>", into = "Vec<(Partition, Mark)>")]
pub(crate) struct Marks(BTreeMap<Partition, Mark>);

impl Marks {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn extend(&mut self, newer: Self) {
        self.0.extend(newer.0);
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&Partition, &Mark)> {
        self.0.iter()
    }

    pub(crate) fn retain(&mut self, is_wanted: impl Fn(&Partition, Mark) -> bool) {
        self.0.retain(|partition, mark| is_wanted(partition, *mark));
    }

    pub(crate) fn stored(&self, partition: &Partition) -> Option<Mark> {
        self.0.get(partition).copied()
    }

    /// The mark that counts for a sender whose round began at `start`.
    pub(crate) fn get(&self, partition: &Partition, start: Mark) -> Mark {
        self.0
            .get(partition)
            .map_or(start, |stored| start.max(*stored))
    }

    /// For each span, the first offset that is new to the shard, or `None` if the batch is refused.
    /// `draft` holds the marks that earlier writes of the same group have moved, and gains these.
    pub(crate) fn admit(&self, spans: &[Span], draft: &mut Self) -> Option<Vec<i64>> {
        let current = |span: &Span| {
            let mark = draft.get(&span.partition, self.get(&span.partition, span.start));
            (mark.round == span.start.round && span.offsets.start <= mark.next).then_some(mark)
        };
        let marks = spans.iter().map(current).collect::<Option<Vec<_>>>()?;
        for (span, mark) in spans.iter().zip(&marks) {
            if span.offsets.end > mark.next {
                let moved = Mark {
                    round: mark.round,
                    next: span.offsets.end,
                    last: span.last.or(mark.last),
                };
                draft.0.insert(span.partition.clone(), moved);
            }
        }
        Some(marks.iter().map(|mark| mark.next).collect())
    }
}

/// Where reading must resume, in the round that began at `start`, for no shard to miss a record.
pub(crate) fn lowest(of_shards: &[Marks], partition: &Partition, start: Mark) -> Mark {
    of_shards
        .iter()
        .map(|marks| marks.get(partition, start))
        .min()
        .unwrap_or(start)
}

/// How far the foremost shard has come in the round that began at `start`, or in a later one.
pub(crate) fn highest(of_shards: &[Marks], partition: &Partition, start: Mark) -> Mark {
    let marks = of_shards.iter().map(|marks| marks.get(partition, start));
    marks.max().unwrap_or(start)
}

impl From<Vec<(Partition, Mark)>> for Marks {
    fn from(marks: Vec<(Partition, Mark)>) -> Self {
        Self(marks.into_iter().collect())
    }
}

impl From<Marks> for Vec<(Partition, Mark)> {
    fn from(marks: Marks) -> Self {
        marks.0.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offer(marks: &mut Marks, round: u64, offsets: std::ops::Range<i64>) -> Option<i64> {
        let partition = Partition {
            topic: "t".into(),
            partition: 0,
        };
        let span = Span {
            partition,
            start: Mark::at(round, 10),
            offsets,
            last: None,
        };
        let mut draft = Marks::default();
        let firsts = marks.admit(&[span], &mut draft);
        marks.extend(draft);
        firsts.map(|firsts| firsts[0])
    }

    #[test]
    fn a_repeat_adds_only_what_is_past_the_mark() {
        let mut marks = Marks::default();
        assert_eq!(offer(&mut marks, 1, 10..20), Some(10));
        assert_eq!(offer(&mut marks, 1, 10..15), Some(20));
        assert_eq!(offer(&mut marks, 1, 15..30), Some(20));
        assert_eq!(offer(&mut marks, 1, 30..31), Some(30));
    }

    #[test]
    fn a_gap_is_refused_and_moves_nothing() {
        let mut marks = Marks::default();
        assert_eq!(offer(&mut marks, 1, 11..20), None);
        assert!(marks.is_empty());
    }

    #[test]
    fn a_reset_starts_over_and_shuts_out_the_old_round() {
        let mut marks = Marks::default();
        offer(&mut marks, 1, 10..50);
        assert_eq!(offer(&mut marks, 2, 10..12), Some(10));
        assert_eq!(offer(&mut marks, 1, 10..60), None);
    }
}
