//! One table's share of a batch. There is no I/O here.

use std::collections::BTreeMap;

use super::batch::Batch;
use super::message::Message;

#[derive(Default)]
pub(super) struct Share<'a> {
    pub(super) messages: Vec<Message<'a>>,
    /// The lane of each message.
    pub(super) lanes: Vec<usize>,
    pub(super) reached: Vec<(usize, i64)>,
}

/// The lanes that some messages move, ascending.
pub(super) struct Ends(pub(super) Vec<End>);

pub(super) struct End {
    pub(super) lane: usize,
    pub(super) next: i64,
    /// The index of the lane's last message.
    pub(super) last: Option<usize>,
}

impl<'a> Share<'a> {
    pub(super) fn push(&mut self, lane: usize, message: Message<'a>) {
        self.messages.push(message);
        self.lanes.push(lane);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.messages.is_empty() && self.reached.is_empty()
    }

    /// Where the first `count` messages leave their lanes.
    pub(super) fn ends(&self, count: usize) -> Ends {
        let mut ends = BTreeMap::new();
        // A lane's messages come in runs, and only the last of a run matters.
        for index in (0..count)
            .filter(|index| index + 1 == count || self.lanes[*index] != self.lanes[index + 1])
        {
            ends.insert(
                self.lanes[index],
                (self.messages[index].offset + 1, Some(index)),
            );
        }
        for (lane, reached) in self.reached.iter().filter(|_| count == self.messages.len()) {
            let (next, _) = ends.entry(*lane).or_default();
            *next = *reached.max(next);
        }
        Ends(
            ends.into_iter()
                .map(|(lane, (next, last))| End { lane, next, last })
                .collect(),
        )
    }

    pub(super) fn remove(&mut self, count: usize) {
        self.messages.drain(..count);
        self.lanes.drain(..count);
        if self.messages.is_empty() {
            self.reached.clear();
        }
    }

    /// Moves all that this has of a lane to the end of `other`.
    pub(super) fn move_lane(&mut self, moved: usize, other: &mut Self) {
        let all = std::mem::take(self);
        for (lane, message) in all.lanes.into_iter().zip(all.messages) {
            if lane == moved {
                &mut *other
            } else {
                &mut *self
            }
            .push(lane, message);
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

    pub(super) fn append(&mut self, mut other: Self) {
        self.messages.append(&mut other.messages);
        self.lanes.append(&mut other.lanes);
        self.reached.append(&mut other.reached);
    }

    pub(super) fn copy_to(&self, batch: &mut Batch) {
        for (lane, message) in self.lanes.iter().zip(&self.messages) {
            batch.push(*lane, message);
        }
        batch.reached.extend(&self.reached);
    }
}

impl Ends {
    pub(super) fn span_of(&self, lane: usize) -> u32 {
        self.0.partition_point(|end| end.lane < lane) as u32
    }
}
