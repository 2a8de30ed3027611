//! Plans what a source reads: each partition's table and resume offset, checked against what the brokers
//! still hold. A partition's round rises with every reset, and offsets compare only within a round.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};

use memwal_ingest::offsets::{self, AppliedOffset, AppliedOffsets, TopicPartition, Witness};
use memwal_ingest::{Error, Result};
use memwal_storage::TableName;
use memwal_table::Error as TableError;
use parking_lot::Mutex;
use serde::Deserialize;

use super::starts::StartOffsets;
use crate::Context;
use crate::format::departures::Departures;
use crate::source::brokers::{OffsetSpec, Offsets};
use crate::source::config::OnLostOffsets;
use crate::source::topic_ids::Topic;

const ADVICE: &str =
    "to go on from the earliest record, set `on_lost_offsets = \"earliest\"`, or reset the source";

/// One partition to read.
#[derive(Clone, Debug)]
pub(crate) struct SourcePartition {
    pub(crate) topic: Topic,
    pub(crate) table: TableName,
    /// The partition's name in the table's applied offsets.
    pub(crate) stored_as: TopicPartition,
    pub(crate) start: AppliedOffset,
    /// The first offset that the table may lack.
    pub(crate) resume: i64,
    known: Arc<Known>,
}

/// What has been learnt about a partition since it was planned.
#[derive(Debug)]
struct Known {
    /// The lowest applied offset among the shards, including the work of other nodes.
    passed: AtomicI64,
    /// The last record that any shard has applied.
    witness: Mutex<Option<Witness>>,
    /// Set by a new plan or a rebalance: the previous consumer may have delivered a batch to only some shards.
    is_in_doubt: AtomicBool,
}

/// Moves a source: all its partitions, or those named. Give `to` or `offset`.
#[derive(Clone, Debug, Default, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Reset {
    /// `earliest`, `latest` or an RFC 3339 time.
    pub to: Option<String>,
    pub offset: Option<i64>,
    pub topic: Option<String>,
    pub partition: Option<i32>,
}

/// The earliest and latest offset that the brokers hold for each partition.
struct Bounds {
    earliest: Offsets,
    latest: Offsets,
}

impl SourcePartition {
    pub(crate) fn passed(&self) -> i64 {
        self.known.passed.load(Relaxed)
    }

    pub(crate) fn witness(&self) -> Option<Witness> {
        *self.known.witness.lock()
    }

    pub(crate) fn raise_witness(&self, to: Option<Witness>) {
        let mut witness = self.known.witness.lock();
        *witness = to.max(*witness);
    }

    pub(crate) fn put_in_doubt(&self) {
        self.known.is_in_doubt.store(true, Relaxed);
    }

    /// Whether the partition was put in doubt since the last call.
    pub(crate) fn take_doubt(&self) -> bool {
        self.known.is_in_doubt.swap(false, Relaxed)
    }

    pub(crate) fn number(&self) -> i32 {
        self.stored_as.partition
    }
}

impl Bounds {
    fn of(&self, topic: &Topic, partition: i32) -> RangeInclusive<i64> {
        let find = |offsets: &Offsets| {
            offsets
                .get(&(topic.name.clone(), partition))
                .copied()
                .unwrap_or(0)
        };
        find(&self.earliest)..=find(&self.latest)
    }
}

impl Context {
    /// Stores start offsets for the topics that have none. Fails if records were lost, unless
    /// `on_lost_offsets` allows that.
    pub(crate) async fn plan(&self, topics: &[(Topic, TableName)]) -> Result<Vec<SourcePartition>> {
        let all: Vec<_> = topics.iter().map(|(topic, _)| topic.clone()).collect();
        let first_topics = self.first_topics(&all).await?;
        let mut bounds = self.bounds(&all).await?;
        let mut source_partitions = Vec::new();
        for (topic, table) in topics {
            // Finish a pending drop first, since it deletes the start offsets.
            self.engine.catalog().finish_drop(table).await?;
            let stored = self.stored_starts(table, &topic.name).await?;
            let kept = stored
                .value
                .as_ref()
                .and_then(|starts| starts.for_topic(topic.id));
            // A start offset that is looked up below can be past `bounds`, which is older. That is no loss.
            let is_fresh = kept.is_none();
            let mut starts = match (kept, &stored.value) {
                (Some(starts), _) => starts,
                (None, Some(before)) => {
                    self.accept_loss(format!(
                        "topic `{}` was deleted and created again",
                        topic.name
                    ))?;
                    self.starts_at(OffsetSpec::Earliest, topic, Some(before))
                        .await?
                }
                _ if first_topics.contains(&topic.name) => {
                    self.starts_at(self.settings.start, topic, None).await?
                }
                _ => self.starts_at(OffsetSpec::Earliest, topic, None).await?,
            };
            let applied_offsets = self.applied_offsets(table).await?;
            for partition in 0..topic.partitions {
                let stored_as = TopicPartition {
                    topic: self.settings.stored_name(&topic.name),
                    partition,
                };
                let start = starts.of(partition);
                let mut resume = offsets::lowest(&applied_offsets, &stored_as, start).next;
                if offsets::highest(&applied_offsets, &stored_as, start).next
                    > *bounds.of(topic, partition).end()
                {
                    // Another node may have read on since we asked.
                    bounds = self.bounds(&all).await?;
                }
                let held = bounds.of(topic, partition);
                let mut foremost = offsets::highest(&applied_offsets, &stored_as, start);
                let is_cut = self.cut.lock().contains(&(stored_as.clone(), start.round));
                if let Some(loss) =
                    loss(resume..=foremost.next, &held, is_cut).filter(|_| !is_fresh)
                {
                    self.accept_loss(format!(
                        "topic `{}`, partition {partition}: {loss}",
                        topic.name
                    ))?;
                    resume = *held.start();
                    starts.reset(partition, resume);
                    foremost = starts.of(partition);
                }
                let known = Known {
                    passed: resume.into(),
                    witness: foremost
                        .last
                        .filter(|last| held.contains(&last.offset))
                        .into(),
                    is_in_doubt: true.into(),
                };
                source_partitions.push(SourcePartition {
                    topic: topic.clone(),
                    table: table.clone(),
                    stored_as,
                    start: starts.of(partition),
                    resume,
                    known: known.into(),
                });
            }
            stored.replace(&starts).await?;
            if self.settings.format.is_debezium() {
                Departures::of(&self.engine, table).sweep().await?;
            }
        }
        Ok(source_partitions)
    }

    /// Catches up with the offsets that other nodes have applied. Fails if a partition has been reset.
    pub(crate) async fn follow(&self, source_partitions: &[SourcePartition]) -> Result<()> {
        for of_table in source_partitions.chunk_by(|one, other| one.table == other.table) {
            // Skip a table that is not open: opening it could outlast the caller's timeout.
            let Some(Ok(table)) = self.engine.catalog().slot(&of_table[0].table) else {
                continue;
            };
            table.table().check_running()?;
            let applied_offsets = self.engine.writes().applied_offsets(&table, false).await?;
            for source_partition in of_table {
                let AppliedOffset { round, next, last } = offsets::lowest(
                    &applied_offsets,
                    &source_partition.stored_as,
                    source_partition.start,
                );
                if round != source_partition.start.round {
                    return Err(Error::OutOfStep);
                }
                if source_partition.known.passed.fetch_max(next, Relaxed) < next {
                    source_partition.raise_witness(last);
                    self.state
                        .send_modify(|state| state.raise_offset(source_partition, next));
                }
            }
        }
        Ok(())
    }

    /// The applied offsets of each shard. A table that does not exist has none.
    pub(crate) async fn applied_offsets(&self, table: &TableName) -> Result<Vec<AppliedOffsets>> {
        let applied_offsets = async {
            match self.engine.catalog().existing(table).await? {
                Some(live) => self.engine.writes().applied_offsets(&live, true).await,
                None => Ok(Vec::new()),
            }
        };
        applied_offsets.await.map_err(|error| {
            self.engine
                .catalog()
                .map_to_retryable(error)
                .in_table(table)
        })
    }

    /// Stores a new round for the chosen partitions. Nothing changes unless all of it is valid.
    pub(crate) async fn reset(&self, topics: &[(Topic, TableName)], reset: &Reset) -> Result<()> {
        let invalid = |problem: String| Error::from(TableError::Invalid(problem));
        let mut changes = Vec::new();
        for (topic, table) in topics
            .iter()
            .filter(|(topic, _)| reset.topic.as_ref().is_none_or(|name| name == &topic.name))
        {
            let only = std::slice::from_ref(topic);
            let found = match (&reset.to, reset.offset) {
                (Some(to), None) => {
                    self.brokers
                        .offsets(
                            only,
                            to.parse()
                                .map_err(|problem| invalid(format!("`to` {problem}")))?,
                        )
                        .await?
                }
                (None, Some(offset)) => (0..topic.partitions)
                    .map(|partition| ((topic.name.clone(), partition), offset))
                    .collect(),
                _ => return Err(invalid("give either `to` or `offset`".into())),
            };
            let bounds = self.bounds(only).await?;
            let stored = self.stored_starts(table, &topic.name).await?;
            let mut starts = match stored
                .value
                .as_ref()
                .and_then(|starts| starts.for_topic(topic.id))
            {
                Some(starts) => starts,
                None => {
                    self.starts_at(OffsetSpec::Earliest, topic, stored.value.as_ref())
                        .await?
                }
            };
            let chosen: Vec<_> = found
                .into_iter()
                .filter(|((_, partition), _)| reset.partition.is_none_or(|only| only == *partition))
                .collect();
            for ((name, partition), offset) in &chosen {
                let held = bounds.of(topic, *partition);
                if !held.contains(offset) {
                    let (first, last) = held.into_inner();
                    return Err(invalid(format!(
                        "topic `{name}`, partition {partition} can be read from {first} to {last}, not from {offset}"
                    )));
                }
                starts.reset(*partition, *offset);
            }
            changes.extend((!chosen.is_empty()).then_some((stored, starts)));
        }
        if changes.is_empty() {
            return Err(invalid("it reads no such topic or partition".into()));
        }
        for (stored, starts) in changes {
            stored.replace(&starts).await?;
        }
        Ok(())
    }

    async fn starts_at(
        &self,
        place: OffsetSpec,
        topic: &Topic,
        before: Option<&StartOffsets>,
    ) -> Result<StartOffsets> {
        let offsets = self
            .brokers
            .offsets(std::slice::from_ref(topic), place)
            .await?;
        Ok(StartOffsets::new(
            topic.id,
            before,
            offsets
                .into_iter()
                .map(|((_, partition), offset)| (partition, offset)),
        ))
    }

    async fn bounds(&self, topics: &[Topic]) -> Result<Bounds> {
        Ok(Bounds {
            earliest: self.brokers.offsets(topics, OffsetSpec::Earliest).await?,
            latest: self.brokers.offsets(topics, OffsetSpec::Latest).await?,
        })
    }

    fn accept_loss(&self, loss: String) -> Result<()> {
        if self.settings.on_lost_offsets == OnLostOffsets::Stop {
            return Err(Error::Halted(format!("{loss}; {ADVICE}")));
        }
        tracing::warn!(source = self.settings.name, "{loss}; going on");
        Ok(())
    }
}

/// Describes the records that were lost, if any. `applied_offsets` goes from the lowest shard's to the
/// highest's, and `held` is what the broker has.
fn loss(
    applied_offsets: RangeInclusive<i64>,
    held: &RangeInclusive<i64>,
    is_cut: bool,
) -> Option<String> {
    let ((lowest, highest), (first, end)) =
        (applied_offsets.into_inner(), held.clone().into_inner());
    if lowest < first {
        Some(format!(
            "offsets {lowest}-{} were deleted before they were read",
            first - 1
        ))
    } else if highest > end {
        Some(format!(
            "it was read up to offset {highest}, but now ends at {end}"
        ))
    } else {
        is_cut.then(|| format!("it was read up to offset {highest}, but the broker has since replaced records before that"))
    }
}
