//! One Kafka message, and the change that it asks for.

use std::borrow::Cow;

use memwal_decode::{ConnectRow, Payload, SchemaId, Value, split_schema_id};
use memwal_ingest::offsets::Witness;
use rdkafka::Message as _;
use rdkafka::message::BorrowedMessage;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::debezium::ambiguities::Ambiguity;
use super::debezium::lineage::Origin;
use super::debezium::position::SourcePosition;
use super::headers::Headers;
use crate::source::native::leader_epoch;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Message<'a> {
    pub(crate) topic: &'a str,
    pub(crate) partition: i32,
    pub(crate) offset: i64,
    pub(crate) leader_epoch: Option<i32>,
    pub(crate) timestamp_ms: Option<i64>,
    pub(crate) key: Option<&'a [u8]>,
    pub(crate) value: Option<&'a [u8]>,
    pub(crate) headers: Headers<'a>,
    pub(crate) key_change: KeyChange,
    pub(crate) seen: Seen,
}

/// A message's part in a change of key, which Debezium splits into a delete and a create.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum KeyChange {
    None,
    Delete,
    Create,
    /// A create whose delete has not come, and is no longer expected.
    Overdue,
    /// The message is a dead letter, which must not wait for the other half of its change of key.
    Unknown,
}

/// What happened to a redelivered message the first time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Seen {
    Never,
    /// The applied offset of some shard, of the table or of its dead letters, is past it.
    Passed,
    /// Every shard is past it, or it is a dead letter already. It becomes neither a row nor another letter.
    Settled,
    /// It is a tombstone from before a truncate.
    Truncated,
}

/// A delete, then an upsert. Either may be missing.
#[derive(Default)]
pub(crate) struct Change<'a> {
    pub(crate) delete: Option<Value<'a>>,
    pub(crate) upsert: Option<Value<'a>>,
    pub(crate) interruption: Option<Interruption>,
    /// Shared by the delete and the create into which Debezium splits a change of key.
    pub(crate) position: Option<String>,
    /// Ambiguities to check against the row's previous state.
    pub(crate) ambiguities: Vec<Ambiguity<'a>>,
    /// The Connect types of `upsert`. Its fields have been moved into `upsert`.
    pub(crate) typed: Option<ConnectRow<'a>>,
    /// Whether its times are MySQL's, which may be negative or exceed a day.
    pub(crate) has_long_times: bool,
}

/// Why a message cannot be converted until the source has acted on it.
pub(crate) enum Interruption {
    /// The source's table was emptied.
    Truncate(SourcePosition),
    /// The event has another source table or primary key than those before it.
    NewOrigin(Origin),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Part {
    Key,
    Value,
}

pub(crate) type Fields<'a> = Vec<(Cow<'a, str>, Value<'a>)>;

impl Part {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Key => "key",
            Self::Value => "value",
        }
    }
}

impl KeyChange {
    pub(crate) fn of(headers: Headers<'_>) -> Self {
        let part = |(name, _)| match name {
            "__debezium.newkey" => Some(Self::Delete),
            "__debezium.oldkey" => Some(Self::Create),
            _ => None,
        };
        headers.iter().find_map(part).unwrap_or(Self::None)
    }
}

impl<'a> Message<'a> {
    /// Does not read the headers. A batch adds them.
    pub(crate) fn polled(record: &'a BorrowedMessage<'_>) -> Self {
        Self {
            topic: record.topic(),
            partition: record.partition(),
            offset: record.offset(),
            leader_epoch: leader_epoch(record),
            timestamp_ms: record.timestamp().to_millis(),
            key: record.key(),
            value: record.payload(),
            headers: Headers::NONE,
            key_change: KeyChange::None,
            seen: Seen::Never,
        }
    }

    /// Names the record in an error.
    pub(crate) fn location(&self) -> String {
        let (topic, partition, offset) = (self.topic, self.partition, self.offset);
        format!("topic `{topic}`, partition {partition}, offset {offset}")
    }

    /// The record's offset and digest. Stored applied offsets hold the digest, so it must never change.
    pub(crate) fn witness(&self) -> Witness {
        let seed = self.timestamp_ms.unwrap_or(-1) as u64;
        let key_digest = xxh3_64_with_seed(self.key.unwrap_or_default(), seed);
        Witness {
            offset: self.offset,
            digest: xxh3_64_with_seed(self.value.unwrap_or_default(), key_digest),
            leader_epoch: self.leader_epoch,
            timestamp_ms: self.timestamp_ms,
            decoding: None,
        }
    }

    /// The schema id and the payload of a part that is in the wire format.
    pub(crate) fn framed(&self, part: Part) -> Option<(SchemaId, Payload<'a>)> {
        let (bytes, header) = match part {
            Part::Key => (self.key?, "__key_schema_id"),
            Part::Value => (self.value?, "__value_schema_id"),
        };
        split_schema_id(bytes, self.headers.get(header))
    }

    /// The 8 bytes of Kafka's `LongSerializer` mostly start with a zero, as the wire format does.
    pub(crate) fn key_may_be_long(&self) -> bool {
        self.key.is_some_and(|key| key.len() == 8) && self.headers.get("__key_schema_id").is_none()
    }
}
