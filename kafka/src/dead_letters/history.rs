//! Finds out whether later records have superseded a table's dead letters.
//!
//! A table does not know which record wrote a row, nor that a key was ever deleted. The topics do, so a
//! replay reads them from the oldest dead letter onwards.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use memwal_ingest::offsets::{AppliedOffsets, TopicPartition, Witness};
use memwal_ingest::{Error, LiveTable, Result};
use memwal_memtable::{Key, Keys};
use rdkafka::consumer::Consumer;
use rdkafka::error::KafkaError;
use rdkafka::{Offset, TopicPartitionList};
use tokio::sync::mpsc;
use xxhash_rust::xxh3::xxh3_128;

use crate::Context;
use crate::format::keys::{Mention, keys_of};
use crate::format::message::Message;
use crate::offsets::starts::group_id;
use crate::source::brokers::{ClientErrors, OffsetSpec, Offsets, create_consumer};
use crate::source::consumer::{crashed, upstream};

const MAX_SILENCE: Duration = Duration::from_secs(30);
const POLL_WAIT: Duration = Duration::from_millis(100);

/// Where a record is. `log` is a hash of its topic and partition.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Position {
    log: u128,
    witness: Witness,
    timestamp_ms: Option<i64>,
}

/// What should become of a letter.
#[derive(Clone, PartialEq)]
pub(crate) enum ReplayDecision {
    Write,
    /// A later record of its key has overwritten everything that it would write.
    Superseded,
    Keep(String),
}

#[derive(Default)]
pub(crate) struct History {
    /// The letters, and whether the topic was seen to hold each.
    letters: HashMap<Position, bool>,
    /// By topic and partition, the offset and the time of the first letter.
    first: BTreeMap<(String, i32), (i64, Option<i64>)>,
    /// By the hash of each letter's key, the records of that key that no later one in their partition
    /// supersedes.
    latest: HashMap<u128, Vec<(Position, Mention)>>,
    /// How far each partition has been read.
    read: Offsets,
}

impl Position {
    fn of(message: &Message<'_>) -> Self {
        Self {
            log: xxh3_128(message.topic.as_bytes()).wrapping_add(message.partition as u128),
            witness: message.witness(),
            timestamp_ms: message.timestamp_ms,
        }
    }
}

impl History {
    pub(crate) fn letters(&self) -> usize {
        self.letters.len()
    }

    /// All letters must be added before the first [`Self::catch_up`].
    pub(crate) async fn add_letters(
        &mut self,
        context: &Context,
        table: &LiveTable,
        letters: &[Message<'_>],
    ) -> Result<()> {
        for (key, mention) in keys(context, table, letters).await? {
            let letter = &letters[mention.index];
            self.latest.entry(key).or_default();
            self.letters.insert(Position::of(letter), false);
            let (offset, timestamp_ms) = (letter.offset, letter.timestamp_ms);
            let place = (letter.topic.to_owned(), letter.partition);
            let first = self.first.entry(place).or_insert((offset, timestamp_ms));
            *first = (offset.min(first.0), timestamp_ms.min(first.1));
        }
        Ok(())
    }

    /// Reads each partition up to the highest applied offset of any shard, and at least past its first letter.
    pub(crate) async fn catch_up(
        &mut self,
        context: &Arc<Context>,
        table: &LiveTable,
        applied_offsets: &[AppliedOffsets],
    ) -> Result<()> {
        if self.read.is_empty() {
            self.read = self.starts(context, table).await?;
        }
        let mut unread = BTreeMap::new();
        for (place @ (topic, partition), next) in &mut self.read {
            let stored_as = TopicPartition {
                topic: context.settings.stored_name(topic),
                partition: *partition,
            };
            let shards = applied_offsets.iter();
            let applied = shards.filter_map(|shard| shard.stored(&stored_as)).max();
            let after_letter = self.first.get(place).map_or(0, |(offset, _)| offset + 1);
            let end = applied.map_or(0, |applied| applied.next).max(after_letter);
            if *next < end {
                unread.insert(place.clone(), *next..end);
                *next = end;
            }
        }
        if unread.is_empty() {
            return Ok(());
        }
        let (sender, mut batches) = mpsc::channel(1);
        let (reader, group) = (context.clone(), group_id(context).await?);
        let reading = tokio::task::spawn_blocking(move || fetch(&reader, &group, unread, &sender));
        while let Some(records) = batches.recv().await {
            let messages = records.iter().map(Message::of);
            let applied: Vec<_> = messages
                .filter(|message| !self.finds_letter(message))
                .collect();
            self.note_applied(context, table, &applied).await?;
        }
        reading.await.unwrap_or_else(|_| Err(crashed()))
    }

    /// For each partition of the table, the offset of the first record that may be later than some letter.
    async fn starts(&self, context: &Context, table: &LiveTable) -> Result<Offsets> {
        let times = self.first.values().map(|(_, timestamp_ms)| *timestamp_ms);
        let Some(oldest_ms) = times.min() else {
            return Ok(Offsets::new());
        };
        let (brokers, settings) = (&context.brokers, &context.settings);
        let mut topics = brokers.topics(settings).await?;
        topics.retain(|topic| settings.maps(&topic.name, table.name()));
        let earliest = brokers.offsets(&topics, OffsetSpec::Earliest).await?;
        let oldest = OffsetSpec::Time(oldest_ms.unwrap_or(0).max(0));
        let mut starts = brokers.offsets(&topics, oldest).await?;
        for (place, start) in &mut starts {
            if let (Some((letter, _)), Some(earliest)) =
                (self.first.get(place), earliest.get(place))
            {
                *start = (*start).min(*letter.max(earliest));
            }
        }
        Ok(starts)
    }

    /// Whether the message is one of the letters. If so, notes that the topic still holds it.
    fn finds_letter(&mut self, message: &Message<'_>) -> bool {
        self.letters
            .get_mut(&Position::of(message))
            .map(|is_held| *is_held = true)
            .is_some()
    }

    pub(crate) async fn note_applied(
        &mut self,
        context: &Context,
        table: &LiveTable,
        messages: &[Message<'_>],
    ) -> Result<()> {
        for (key, new) in keys(context, table, messages).await? {
            if let Some(latest) = self.latest.get_mut(&key) {
                let position = Position::of(&messages[new.index]);
                latest.retain(|(earlier, old)| {
                    let is_earlier =
                        earlier.log == position.log && earlier.witness < position.witness;
                    let is_outranked = new.sequence.is_none()
                        || (old.sequence.is_some() && old.sequence <= new.sequence);
                    !(is_earlier && is_outranked && old.kept == new.kept)
                });
                latest.push((position, new));
            }
        }
        Ok(())
    }

    /// One decision for each letter. A letter whose key cannot be read gets `Write`, so that its conversion
    /// fails and gives the reason.
    pub(crate) async fn decisions(
        &self,
        context: &Context,
        table: &LiveTable,
        letters: &[Message<'_>],
    ) -> Result<Vec<ReplayDecision>> {
        let mut decisions = vec![ReplayDecision::Write; letters.len()];
        let mut previous = None;
        for (key, mention) in keys(context, table, letters).await? {
            let index = mention.index;
            let mut decision = self.decision(key, Position::of(&letters[index]), &mention);
            // A letter that changes a key has two mentions, which must agree.
            if previous.replace(index) == Some(index) && decisions[index] != decision {
                let reason =
                    "it changes a key, and a later record has replaced only a part of that";
                decision = ReplayDecision::Keep(reason.into());
            }
            decisions[index] = decision;
        }
        Ok(decisions)
    }

    fn decision(&self, key: u128, letter: Position, own: &Mention) -> ReplayDecision {
        let Some(&is_held) = self.letters.get(&letter) else {
            return ReplayDecision::Keep(
                "it was not among the letters that this replay began with; run it again".into(),
            );
        };
        // Offsets order two records only within a partition that still has the letter. Otherwise timestamps do.
        let is_later = |record: &Position| match record.log == letter.log && is_held {
            true => record.witness > letter.witness,
            false => record.timestamp_ms > letter.timestamp_ms,
        };
        let records = self.latest.get(&key).into_iter().flatten();
        let later = records.filter(|(record, other)| {
            is_later(record) && (other.sequence.is_none() || other.sequence >= own.sequence)
        });
        // The columns that the letter has a value for, and that every later record leaves unchanged.
        let has_value = |name: &&String| !own.kept.contains(name) && !own.nulls.contains(name);
        let only_in_letter = later
            .map(|(_, other)| other.kept.iter().filter(has_value).collect::<HashSet<_>>())
            .reduce(|all, next| &all & &next);
        match only_in_letter.map(|columns| columns.into_iter().min()) {
            Some(None) => ReplayDecision::Superseded,
            Some(Some(column)) => ReplayDecision::Keep(format!(
                "a later record of its key is applied, but only the letter has `{column}`"
            )),
            None if is_held => ReplayDecision::Write,
            None => ReplayDecision::Keep(
                "the topic no longer has the records since, so one may have replaced it".into(),
            ),
        }
    }
}

/// The hash of each key that the messages name.
async fn keys(
    context: &Context,
    table: &LiveTable,
    messages: &[Message<'_>],
) -> Result<Vec<(u128, Mention)>> {
    let (keys, mentions) = keys_of(context, table, messages).await?;
    let keys = Keys::new(keys.columns())?;
    let hash = |row| match keys.get(row) {
        Key::Word(word) => word.into(),
        Key::Bytes(bytes) => xxh3_128(bytes),
    };
    Ok((0..keys.rows()).map(hash).zip(mentions).collect())
}

/// Sends the records at these offsets in batches, from a consumer outside the group.
fn fetch(
    context: &Context,
    group: &str,
    unread: BTreeMap<(String, i32), std::ops::Range<i64>>,
    batches: &mpsc::Sender<Vec<rdkafka::message::OwnedMessage>>,
) -> Result<()> {
    let settings = &context.settings;
    let mut config = settings.client.clone();
    config.set("group.id", group).remove("group.instance.id");
    config
        .set("enable.partition.eof", "true")
        .set("fetch.wait.max.ms", "10");
    let consumer = create_consumer(&config, ClientErrors::new(settings), &settings.secrets)
        .map_err(Error::Halted)?;
    // `PartitionEOF` does not name the topic, so partitions are read one at a time.
    for ((topic, partition), offsets) in unread {
        let mut assigned = TopicPartitionList::new();
        assigned
            .add_partition_offset(&topic, partition, Offset::Offset(offsets.start))
            .map_err(upstream)?;
        consumer.assign(&assigned).map_err(upstream)?;
        let (mut records, mut bytes, mut heard, mut is_done) =
            (Vec::new(), 0, Instant::now(), false);
        while !is_done {
            match consumer.poll(POLL_WAIT) {
                Some(Ok(record)) => {
                    let message = Message::of(&record);
                    (heard, is_done) = (Instant::now(), message.offset + 1 >= offsets.end);
                    let [key, value] = [message.key, message.value].map(Option::unwrap_or_default);
                    bytes += size_of::<Message<'_>>() + key.len() + value.len();
                    if offsets.contains(&message.offset) {
                        records.push(record.detach());
                    }
                }
                Some(Err(KafkaError::PartitionEOF(_))) => is_done = true,
                Some(Err(error)) => return Err(upstream(error)),
                None if heard.elapsed() > MAX_SILENCE => {
                    let problem = format!("Kafka: topic `{topic}` does not answer");
                    return Err(Error::Upstream(problem));
                }
                None => {}
            }
            if is_done || bytes >= settings.batch_bytes {
                bytes = 0;
                batches
                    .blocking_send(std::mem::take(&mut records))
                    .map_err(|_| Error::OutOfStep)?;
            }
        }
    }
    Ok(())
}
