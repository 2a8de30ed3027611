//! Plans what a source reads: each partition's table and resume offset, checked against what the brokers
//! still hold. A partition's round rises with every reset, and offsets compare only within a round.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use memwal_ingest::Engine;
use memwal_ingest::offsets::{self, AppliedOffset, AppliedOffsets, TopicPartition, Witness};
use memwal_storage::TableName;
use memwal_table::Error as TableError;
use parking_lot::Mutex;
use serde::Deserialize;

use super::log_check::LogCheck;
use super::starts::{StartOffsets, first_topics};
use super::truncate::{self, Truncate};
use crate::config::OnLostOffsets;
use crate::format::debezium::departures::Departures;
use crate::source::brokers::{Brokers, OffsetSpec, Offsets};
use crate::source::native::Topic;
use crate::{Context, Error, Result};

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
    /// The latest truncate of its topic, which earlier records must not outlive.
    pub(crate) truncate: Option<Arc<Truncate>>,
    known: Arc<Known>,
}

pub(crate) struct Planned {
    pub(crate) partitions: Vec<SourcePartition>,
    /// The tables that are left out.
    pub(crate) failed: BTreeMap<TableName, Error>,
}

/// What has been learnt about a partition since it was planned.
#[derive(Debug)]
struct Known {
    /// This node has given all records before this offset their effect.
    applied: AtomicI64,
    /// What this node has delivered to the table. It lags `applied` while no record has been able to create that.
    stored: AtomicI64,
    /// The lowest applied offset among the shards, including the work of other nodes.
    passed: AtomicI64,
    /// The highest offset that any shard is known to have applied, and the last record before it.
    foremost: Mutex<(i64, Option<Witness>)>,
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

/// Plans one topic after another, against bounds that it reads for all of them at once.
struct Planner<'a> {
    context: &'a Context,
    first_topics: BTreeSet<String>,
    bounds: Bounds,
    topics: Vec<Topic>,
}

impl SourcePartition {
    pub(crate) fn passed(&self) -> i64 {
        self.known.passed.load(Relaxed)
    }

    /// The first offset that neither this node nor another is known to have applied.
    pub(crate) fn applied(&self) -> i64 {
        self.known.applied.load(Relaxed).max(self.passed())
    }

    pub(crate) fn stored(&self) -> i64 {
        self.known.stored.load(Relaxed)
    }

    /// Notes that the records before `next` are durable.
    pub(crate) fn advance(&self, next: i64, is_in_table: bool) {
        self.known.applied.store(next, Relaxed);
        if is_in_table {
            self.known.stored.store(next, Relaxed);
        }
    }

    /// What the broker's log must hold, if a record of it is known to be applied.
    pub(crate) fn log_check(&self) -> Option<LogCheck> {
        let (next, last) = *self.known.foremost.lock();
        Some(LogCheck::new(last?, next))
    }

    /// The last record that is known to be applied, if it lies before `next`.
    pub(crate) fn last_applied_before(&self, next: i64) -> Option<Witness> {
        self.known
            .foremost
            .lock()
            .1
            .filter(|last| last.offset < next)
    }

    pub(crate) fn raise_foremost(&self, next: i64, last: Option<Witness>) {
        let mut foremost = self.known.foremost.lock();
        if next > foremost.0 {
            *foremost = (next, last);
        }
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

    /// The partition's key in [`Offsets`].
    pub(crate) fn key(&self) -> (String, i32) {
        (self.topic.name.clone(), self.number())
    }

    pub(crate) fn lowest(&self, of_shards: &[AppliedOffsets]) -> AppliedOffset {
        offsets::lowest(of_shards, &self.stored_as, self.start)
    }

    pub(crate) fn highest(&self, of_shards: &[AppliedOffsets]) -> AppliedOffset {
        offsets::highest(of_shards, &self.stored_as, self.start)
    }
}

impl Bounds {
    async fn read(brokers: &Brokers, topics: &[Topic]) -> Result<Self> {
        Ok(Self {
            earliest: brokers.offsets(topics, OffsetSpec::Earliest).await?,
            latest: brokers.offsets(topics, OffsetSpec::Latest).await?,
        })
    }

    fn of(&self, topic: &Topic, partition: i32) -> RangeInclusive<i64> {
        let key = (topic.name.clone(), partition);
        let find = |offsets: &Offsets| offsets.get(&key).copied().unwrap_or(0);
        find(&self.earliest)..=find(&self.latest)
    }
}

/// Stores start offsets for the topics that have none, and finishes truncates. A table fails if
/// records were lost, unless `on_lost_offsets` allows that.
pub(crate) async fn make(context: &Context, topics: &[(Topic, TableName)]) -> Result<Planned> {
    let all: Vec<_> = topics.iter().map(|(topic, _)| topic.clone()).collect();
    context.settings.decoding.store(context).await?;
    let mut planner = Planner {
        context,
        first_topics: first_topics(context, &all).await?,
        bounds: Bounds::read(&context.brokers, &all).await?,
        topics: all,
    };
    let (mut partitions, mut failed) = (Vec::new(), BTreeMap::new());
    for (topic, table) in topics {
        match planner.plan(topic, table).await {
            Ok(of_topic) => partitions.extend(of_topic),
            Err(error) => drop(failed.insert(table.clone(), error)),
        }
    }
    partitions.retain(|partition| !failed.contains_key(&partition.table));
    Ok(Planned { partitions, failed })
}

impl Planner<'_> {
    async fn plan(&mut self, topic: &Topic, table: &TableName) -> Result<Vec<SourcePartition>> {
        let context = self.context;
        // Finish a pending drop first, since it deletes the start offsets.
        context.engine.catalog().finish_drop(table).await?;
        let stored = StartOffsets::read(context, table, &topic.name).await?;
        let kept = stored.for_topic(topic.id);
        // A start offset that is looked up below can be past `bounds`, which is older. That is no loss.
        let is_fresh = kept.is_none();
        let mut starts = match kept {
            Some(starts) => starts,
            None => self.fresh_starts(topic, stored.value.as_ref()).await?,
        };
        truncate::finish(context, table, topic, &mut starts).await?;
        let applied = applied_offsets(&context.engine, table).await?;
        let mut partitions = Vec::new();
        for number in 0..topic.partitions {
            let stored_as = context.settings.stored_partition(&topic.name, number);
            let start = starts.of(number);
            let mut resume = offsets::lowest(&applied, &stored_as, start).next;
            let mut highest = offsets::highest(&applied, &stored_as, start);
            if highest.next > *self.bounds.of(topic, number).end() {
                // Another node may have read on since we asked.
                self.bounds = Bounds::read(&context.brokers, &self.topics).await?;
            }
            let held = self.bounds.of(topic, number);
            let round = (stored_as.clone(), start.round);
            let is_cut = context.cut.lock().contains(&round);
            if !is_fresh && let Some(loss) = loss(resume, highest.next, &held, is_cut) {
                let name = &topic.name;
                self.accept_loss(format!("topic `{name}`, partition {number}: {loss}"))?;
                resume = *held.start();
                starts.reset(number, resume);
                highest = starts.of(number);
            }
            let witness = highest.last.filter(|last| held.contains(&last.offset));
            partitions.push(SourcePartition {
                topic: topic.clone(),
                table: table.clone(),
                stored_as,
                start: starts.of(number),
                resume,
                truncate: None,
                known: Arc::new(Known {
                    applied: resume.into(),
                    stored: resume.into(),
                    passed: resume.into(),
                    foremost: (highest.next, witness).into(),
                    is_in_doubt: true.into(),
                }),
            });
        }
        stored.replace(&starts).await?;
        let truncate = starts.truncate.map(Arc::new);
        for partition in &mut partitions {
            partition.truncate = truncate.clone();
        }
        if context.settings.decoding.format.is_debezium() {
            Departures::of(&context.engine, table).sweep().await?;
        }
        Ok(partitions)
    }

    /// `before` holds the start offsets of a deleted topic of the same name.
    async fn fresh_starts(
        &self,
        topic: &Topic,
        before: Option<&StartOffsets>,
    ) -> Result<StartOffsets> {
        let name = &topic.name;
        let mut spec = OffsetSpec::Earliest;
        if before.is_some() {
            self.accept_loss(format!("topic `{name}` was deleted and created again"))?;
        } else if self.first_topics.contains(name) {
            spec = self.context.settings.start;
        }
        StartOffsets::look_up(&self.context.brokers, topic, spec, before).await
    }

    fn accept_loss(&self, loss: String) -> Result<()> {
        if self.context.settings.on_lost_offsets == OnLostOffsets::Stop {
            return Err(Error::Halted(format!("{loss}; {ADVICE}")));
        }
        tracing::warn!(source = self.context.settings.name, "{loss}; going on");
        Ok(())
    }
}

/// Describes the records that were lost, if any. `lowest` and `highest` are the applied offsets among the
/// shards, and `held` is what the broker has.
fn loss(lowest: i64, highest: i64, held: &RangeInclusive<i64>, is_cut: bool) -> Option<String> {
    let (first, end) = (*held.start(), *held.end());
    let loss = if lowest < first {
        let last = first - 1;
        format!("offsets {lowest}-{last} were deleted before they were read")
    } else if highest > end {
        format!("it was read up to offset {highest}, but now ends at {end}")
    } else if is_cut {
        format!(
            "it was read up to offset {highest}, but the broker has since replaced records before that"
        )
    } else {
        return None;
    };
    Some(loss)
}

/// Catches up with the offsets that other nodes have applied. Returns false as soon as it finds that a partition
/// has been reset. A table that is slow or fails hides no other's reset.
pub(crate) async fn follow(context: &Context, partitions: &[SourcePartition]) -> bool {
    let mut following = FuturesUnordered::new();
    for of_table in partitions.chunk_by(|one, other| one.table == other.table) {
        following.push(follow_table(context, of_table));
    }
    while let Some(outcome) = following.next().await {
        if matches!(outcome, Err(Error::OutOfStep)) {
            return false;
        }
    }
    true
}

async fn follow_table(context: &Context, partitions: &[SourcePartition]) -> Result<()> {
    let Context { engine, state, .. } = context;
    // Skip a table that is not open: opening it could outlast the caller's timeout.
    let Some(Ok(table)) = engine.catalog().slot(&partitions[0].table) else {
        return Ok(());
    };
    table.table().check_running()?;
    let applied = engine
        .writes()
        .records()
        .applied_offsets(&table, false)
        .await?;
    for partition in partitions {
        let AppliedOffset { round, next, last } = partition.lowest(&applied);
        if round != partition.start.round {
            return Err(Error::OutOfStep);
        }
        partition.raise_foremost(next, last);
        if partition.known.passed.fetch_max(next, Relaxed) < next {
            state.send_modify(|state| state.raise_offset(partition, next));
        }
    }
    Ok(())
}

/// The applied offsets of each shard. A table that does not exist has none.
pub(crate) async fn applied_offsets(
    engine: &Engine,
    table: &TableName,
) -> Result<Vec<AppliedOffsets>> {
    let applied = match engine.catalog().existing(table).await {
        Ok(Some(live)) => engine.writes().records().applied_offsets(&live, true).await,
        Ok(None) => Ok(Vec::new()),
        Err(error) => Err(error),
    };
    applied.map_err(|error| Error::from(error).in_table(engine.catalog(), table))
}

impl Reset {
    /// Stores a new round for the chosen partitions. Nothing changes unless all of it is valid.
    pub(crate) async fn store(
        &self,
        context: &Context,
        topics: &[(Topic, TableName)],
    ) -> Result<()> {
        let brokers = &context.brokers;
        let mut changes = Vec::new();
        for (topic, table) in topics {
            if self.topic.as_ref().is_some_and(|name| *name != topic.name) {
                continue;
            }
            let targets = self.targets(brokers, topic).await?;
            let bounds = Bounds::read(brokers, std::slice::from_ref(topic)).await?;
            let stored = StartOffsets::read(context, table, &topic.name).await?;
            let before = stored.value.as_ref();
            let mut starts = match stored.for_topic(topic.id) {
                Some(starts) => starts,
                None => StartOffsets::look_up(brokers, topic, OffsetSpec::Earliest, before).await?,
            };
            for ((name, partition), offset) in &targets {
                let held = bounds.of(topic, *partition);
                if !held.contains(offset) {
                    let (first, last) = held.into_inner();
                    return Err(invalid(format!(
                        "topic `{name}`, partition {partition} can be read from {first} to {last}, not from {offset}"
                    )));
                }
                starts.reset(*partition, *offset);
            }
            if !targets.is_empty() {
                changes.push((stored, starts));
            }
        }
        if changes.is_empty() {
            return Err(invalid("it reads no such topic or partition".into()));
        }
        for (stored, starts) in changes {
            stored.replace(&starts).await?;
        }
        Ok(())
    }

    /// The new offset of each chosen partition of `topic`.
    async fn targets(&self, brokers: &Brokers, topic: &Topic) -> Result<Offsets> {
        let mut targets: Offsets = match (&self.to, self.offset) {
            (Some(to), None) => {
                let spec = to.parse().map_err(|why| invalid(format!("`to` {why}")))?;
                brokers.topic_offsets(topic, spec).await?
            }
            (None, Some(offset)) => (0..topic.partitions)
                .map(|partition| ((topic.name.clone(), partition), offset))
                .collect(),
            _ => return Err(invalid("give either `to` or `offset`".into())),
        };
        targets.retain(|(_, partition), _| self.partition.is_none_or(|only| only == *partition));
        Ok(targets)
    }
}

fn invalid(problem: String) -> Error {
    TableError::Invalid(problem).into()
}
