//! What a resharded table's shards must know of those before them. There is no I/O here.
//!
//! After a crash, a request or a batch of records may have reached only some shards. A repeat must add
//! exactly the rest, but the new shards divide the keys otherwise. So the rows of a repeat are first
//! routed as they were then, and those whose shard had them are left out.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

use super::deletes::Delete;
use super::idempotency::{Logged, Receipt, last_backfill};
use super::offsets::{Mark, Marks, Partition, Span};

#[derive(Debug, Default, Deserialize, Serialize)]
pub(crate) struct Inheritance {
    /// What every old shard had applied. The new ones start from here.
    pub(crate) marks: Marks,
    pub(crate) deletes: Vec<Delete>,
    pub(crate) eras: Vec<Era>,
}

/// The shards as they were before one switch.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Era {
    /// By shard, the marks that were ahead of some other shard's.
    ahead: Vec<Marks>,
    receipts: HashMap<u128, Logged>,
}

impl Inheritance {
    /// `marks` has those of each present shard.
    pub(crate) fn new(
        mut eras: Vec<Era>,
        marks: Vec<Marks>,
        receipts: HashMap<u128, Logged>,
        deletes: Vec<Delete>,
        now_ms: u64,
    ) -> Self {
        let partitions: BTreeSet<_> = marks
            .iter()
            .flat_map(Marks::iter)
            .map(|(partition, _)| partition)
            .collect();
        let lowest = |partition: &Partition| {
            Some((
                partition.clone(),
                marks.iter().map(|marks| marks.stored(partition)).min()??,
            ))
        };
        let common = Marks::from(
            partitions
                .into_iter()
                .filter_map(lowest)
                .collect::<Vec<_>>(),
        );
        eras.push(Era {
            ahead: marks,
            receipts,
        });
        for era in &mut eras {
            era.receipts
                .retain(|_, logged| logged.receipt.is_valid_at(now_ms));
            era.ahead.iter_mut().for_each(|marks| {
                marks.retain(|partition, mark| Some(mark) > common.stored(partition))
            });
        }
        eras.retain(|era| {
            !era.receipts.is_empty() || era.ahead.iter().any(|marks| !marks.is_empty())
        });
        Self {
            marks: common,
            deletes,
            eras,
        }
    }
}

impl Era {
    pub(crate) fn shards(&self) -> u32 {
        self.ahead.len() as u32
    }

    pub(crate) fn last_backfill(&self) -> u64 {
        last_backfill(&self.receipts)
    }

    pub(crate) fn request(&self, offered: &Receipt) -> Option<&Logged> {
        self.receipts
            .get(&offered.key)
            .filter(|logged| logged.receipt.is_valid_at(offered.at_ms))
    }

    /// For each shard, and in it for each span, the first offset that it had not applied. `None` if no
    /// shard had applied any of these.
    pub(crate) fn first_new(&self, spans: &[Span]) -> Option<Vec<Vec<i64>>> {
        let first = |marks: &Marks, span: &Span| match marks.stored(&span.partition) {
            Some(Mark { round, next, .. }) if round == span.start.round => {
                next.max(span.offsets.start)
            }
            _ => span.offsets.start,
        };
        let is_ahead = |marks: &Marks| {
            spans
                .iter()
                .any(|span| first(marks, span) > span.offsets.start)
        };
        let of_shard = |marks: &Marks| spans.iter().map(|span| first(marks, span)).collect();
        self.ahead
            .iter()
            .any(is_ahead)
            .then(|| self.ahead.iter().map(of_shard).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn partition() -> Partition {
        Partition {
            topic: "t".into(),
            partition: 0,
        }
    }

    fn inherit(eras: Vec<Era>, nexts: &[i64]) -> Inheritance {
        let marks = nexts
            .iter()
            .map(|next| vec![(partition(), Mark::at(1, *next))].into());
        Inheritance::new(eras, marks.collect(), HashMap::new(), Vec::new(), 0)
    }

    #[test]
    fn a_shard_that_was_ahead_is_remembered_until_all_have_passed_it() {
        let first = inherit(Vec::new(), &[10, 30]);
        assert_eq!(
            first.marks.stored(&partition()).map(|mark| mark.next),
            Some(10)
        );
        let span = |round| {
            [Span {
                partition: partition(),
                start: Mark::at(round, 0),
                offsets: 10..40,
                last: None,
            }]
        };
        assert_eq!(
            first.eras[0].first_new(&span(1)),
            Some(vec![vec![10], vec![30]])
        );
        assert_eq!(first.eras[0].first_new(&span(2)), None);

        let second = inherit(first.eras, &[20, 20, 20]);
        assert_eq!(second.eras.iter().map(Era::shards).collect::<Vec<_>>(), [2]);
        assert!(inherit(second.eras, &[30]).eras.is_empty());
    }
}
