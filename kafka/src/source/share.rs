//! One table's share of a batch. There is no I/O here.

use std::collections::BTreeMap;

use memwal_ingest::offsets::RowSource;

use super::batch::Batch;
use crate::format::message::Message;

#[derive(Default)]
pub(crate) struct Share<'a> {
    pub(crate) messages: Vec<Message<'a>>,
    /// The partition index of each message.
    pub(crate) partition_indexes: Vec<usize>,
    pub(crate) reached: Vec<(usize, i64)>,
}

/// How far some messages advance one partition.
pub(crate) struct End {
    pub(crate) partition_index: usize,
    pub(crate) next: i64,
    /// The index of the partition's last message.
    pub(crate) last: Option<usize>,
}

impl<'a> Share<'a> {
    pub(crate) fn with_capacity(messages: usize) -> Self {
        Self {
            messages: Vec::with_capacity(messages),
            partition_indexes: Vec::with_capacity(messages),
            reached: Vec::new(),
        }
    }

    pub(crate) fn push(&mut self, partition_index: usize, message: Message<'a>) {
        self.messages.push(message);
        self.partition_indexes.push(partition_index);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.messages.is_empty() && self.reached.is_empty()
    }

    /// Each partition's next offset after the first `count` messages, ascending by partition index.
    pub(crate) fn ends(&self, count: usize) -> Vec<End> {
        let mut ends = BTreeMap::new();
        let mut passed = 0;
        // A partition's messages come in runs, and only the last of a run matters.
        for run in self.partition_indexes[..count].chunk_by(usize::eq) {
            passed += run.len();
            let last = passed - 1;
            ends.insert(run[0], (self.messages[last].offset + 1, Some(last)));
        }
        if count == self.messages.len() {
            for &(partition_index, reached) in &self.reached {
                let (next, _) = ends.entry(partition_index).or_default();
                *next = reached.max(*next);
            }
        }
        let end = |(partition_index, (next, last))| End {
            partition_index,
            next,
            last,
        };
        ends.into_iter().map(end).collect()
    }

    /// The offset of the message at `index`, and the position of its partition in `ends`.
    pub(crate) fn row_source(&self, ends: &[End], index: usize) -> RowSource {
        let partition_index = self.partition_indexes[index];
        RowSource {
            range_index: ends.partition_point(|end| end.partition_index < partition_index) as u32,
            offset: self.messages[index].offset,
        }
    }

    pub(crate) fn remove(&mut self, count: usize) {
        self.messages.drain(..count);
        self.partition_indexes.drain(..count);
        if self.messages.is_empty() {
            self.reached.clear();
        }
    }

    /// Moves a partition's messages and reached offsets to the end of `other`.
    pub(crate) fn move_partition(&mut self, moved: usize, other: &mut Self) {
        let all = std::mem::take(self);
        for (partition_index, message) in all.partition_indexes.into_iter().zip(all.messages) {
            match partition_index == moved {
                true => other.push(partition_index, message),
                false => self.push(partition_index, message),
            }
        }
        for reached in all.reached {
            match reached.0 == moved {
                true => other.reached.push(reached),
                false => self.reached.push(reached),
            }
        }
    }

    pub(crate) fn append(&mut self, mut other: Self) {
        self.messages.append(&mut other.messages);
        self.partition_indexes.append(&mut other.partition_indexes);
        self.reached.append(&mut other.reached);
    }

    pub(crate) fn copy_to(&self, batch: &mut Batch) {
        for (partition_index, message) in self.partition_indexes.iter().zip(&self.messages) {
            batch.push(*partition_index, message);
        }
        batch.reached.extend(&self.reached);
    }
}
