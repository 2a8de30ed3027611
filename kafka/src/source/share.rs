//! One table's share of a batch. There is no I/O here.

use std::collections::BTreeMap;

use super::batch::Batch;
use crate::format::message::Message;

#[derive(Default)]
pub(crate) struct Share<'a> {
    pub(crate) messages: Vec<Message<'a>>,
    /// The partition index of each message.
    pub(crate) source_partitions: Vec<usize>,
    pub(crate) reached: Vec<(usize, i64)>,
}

/// The partitions that some messages advance, ascending by index.
pub(crate) struct Ends(pub(crate) Vec<End>);

pub(crate) struct End {
    pub(crate) source_partition: usize,
    pub(crate) next: i64,
    /// The index of the partition's last message.
    pub(crate) last: Option<usize>,
}

impl<'a> Share<'a> {
    pub(crate) fn push(&mut self, source_partition: usize, message: Message<'a>) {
        self.messages.push(message);
        self.source_partitions.push(source_partition);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.messages.is_empty() && self.reached.is_empty()
    }

    /// Each partition's next offset after the first `count` messages.
    pub(crate) fn ends(&self, count: usize) -> Ends {
        let mut ends = BTreeMap::new();
        // A partition's messages come in runs, and only the last of a run matters.
        for index in (0..count).filter(|index| {
            index + 1 == count
                || self.source_partitions[*index] != self.source_partitions[index + 1]
        }) {
            ends.insert(
                self.source_partitions[index],
                (self.messages[index].offset + 1, Some(index)),
            );
        }
        for (source_partition, reached) in
            self.reached.iter().filter(|_| count == self.messages.len())
        {
            let (next, _) = ends.entry(*source_partition).or_default();
            *next = *reached.max(next);
        }
        Ends(
            ends.into_iter()
                .map(|(source_partition, (next, last))| End {
                    source_partition,
                    next,
                    last,
                })
                .collect(),
        )
    }

    pub(crate) fn remove(&mut self, count: usize) {
        self.messages.drain(..count);
        self.source_partitions.drain(..count);
        if self.messages.is_empty() {
            self.reached.clear();
        }
    }

    /// Moves a partition's messages and reached offsets to the end of `other`.
    pub(crate) fn move_source_partition(&mut self, moved: usize, other: &mut Self) {
        let all = std::mem::take(self);
        for (source_partition, message) in all.source_partitions.into_iter().zip(all.messages) {
            if source_partition == moved {
                &mut *other
            } else {
                &mut *self
            }
            .push(source_partition, message);
        }
        for reached in all.reached {
            if reached.0 == moved {
                &mut *other
            } else {
                &mut *self
            }
            .reached
            .push(reached);
        }
    }

    pub(crate) fn append(&mut self, mut other: Self) {
        self.messages.append(&mut other.messages);
        self.source_partitions.append(&mut other.source_partitions);
        self.reached.append(&mut other.reached);
    }

    pub(crate) fn copy_to(&self, batch: &mut Batch) {
        for (source_partition, message) in self.source_partitions.iter().zip(&self.messages) {
            batch.push(*source_partition, message);
        }
        batch.reached.extend(&self.reached);
    }
}

impl Ends {
    pub(crate) fn range_index_of(&self, source_partition: usize) -> u32 {
        self.0
            .partition_point(|end| end.source_partition < source_partition) as u32
    }
}
