//! Records that were polled but not yet applied, copied out of librdkafka's buffers.

use std::ops::Range;

use rdkafka::message::BorrowedMessage;

use super::native::for_each_header;
use crate::format::headers::{Headers, pack};
use crate::format::message::{KeyChange, Message, Seen};
use crate::offsets::partition::SourcePartition;

#[derive(Debug, Default)]
pub(crate) struct Batch {
    bytes: Vec<u8>,
    records: Vec<Record>,
    /// Partition indexes with the consumer's position in each, which can be past the last record:
    /// transaction markers and aborted records take offsets too.
    pub(crate) reached: Vec<(usize, i64)>,
}

#[derive(Debug)]
struct Record {
    partition_index: usize,
    offset: i64,
    leader_epoch: Option<i32>,
    timestamp_ms: Option<i64>,
    key: Option<Range<usize>>,
    value: Option<Range<usize>>,
    headers: Range<usize>,
    key_change: KeyChange,
}

impl Batch {
    /// Keeps its memory, since fresh pages cost as much as the copying.
    pub(crate) fn clear(&mut self) {
        self.bytes.clear();
        self.records.clear();
        self.reached.clear();
    }

    pub(crate) fn shrink_to_fit(&mut self) {
        self.bytes.shrink_to_fit();
        self.records.shrink_to_fit();
    }

    pub(crate) fn push(&mut self, partition_index: usize, message: &Message<'_>) {
        let start = self.bytes.len();
        for (name, value) in message.headers.iter() {
            pack(&mut self.bytes, name, value);
        }
        self.push_after_headers(partition_index, message, start);
    }

    /// Like [`Self::push`], with the headers of `record`, which `message` was made from.
    pub(crate) fn push_polled(
        &mut self,
        partition_index: usize,
        mut message: Message<'_>,
        record: &BorrowedMessage<'_>,
    ) {
        let start = self.bytes.len();
        for_each_header(record, |name, value| pack(&mut self.bytes, name, value));
        // A tombstone repeats the header of its delete, which has done the work.
        if message.value.is_some() {
            message.key_change = KeyChange::of(Headers::Packed(&self.bytes[start..]));
        }
        self.push_after_headers(partition_index, &message, start);
    }

    fn push_after_headers(&mut self, partition_index: usize, message: &Message<'_>, start: usize) {
        let headers = start..self.bytes.len();
        let mut keep = |bytes: &[u8]| {
            self.bytes.extend_from_slice(bytes);
            self.bytes.len() - bytes.len()..self.bytes.len()
        };
        self.records.push(Record {
            partition_index,
            offset: message.offset,
            leader_epoch: message.leader_epoch,
            timestamp_ms: message.timestamp_ms,
            key: message.key.map(&mut keep),
            value: message.value.map(keep),
            headers,
            key_change: message.key_change,
        });
    }

    pub(crate) fn len(&self) -> usize {
        self.records.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.records.is_empty() && self.reached.is_empty()
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.bytes.len() + size_of_val(&self.records[..]) + size_of_val(&self.reached[..])
    }

    /// The records in the order of their arrival, each with its index in `partitions`.
    pub(crate) fn messages<'a>(
        &'a self,
        partitions: &'a [SourcePartition],
    ) -> impl Iterator<Item = (usize, Message<'a>)> {
        self.records.iter().map(|record| {
            let partition = &partitions[record.partition_index];
            let message = self.message(record, &partition.topic.name, partition.number());
            (record.partition_index, message)
        })
    }

    /// The records, if all are of this partition.
    pub(crate) fn messages_of<'a>(&'a self, topic: &'a str, partition: i32) -> Vec<Message<'a>> {
        let message = |record| self.message(record, topic, partition);
        self.records.iter().map(message).collect()
    }

    fn message<'a>(&'a self, record: &Record, topic: &'a str, partition: i32) -> Message<'a> {
        Message {
            topic,
            partition,
            offset: record.offset,
            leader_epoch: record.leader_epoch,
            timestamp_ms: record.timestamp_ms,
            key: record.key.clone().map(|range| &self.bytes[range]),
            value: record.value.clone().map(|range| &self.bytes[range]),
            headers: Headers::Packed(&self.bytes[record.headers.clone()]),
            key_change: record.key_change,
            seen: Seen::Never,
        }
    }
}
