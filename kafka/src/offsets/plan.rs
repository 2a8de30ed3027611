//! Plans what a source reads: each partition's table and resume offset, checked against what the brokers
//! still hold. A partition's round rises with every reset, and offsets compare only within a round.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use memwal_ingest::Engine;
use memwal_ingest::offsets::{self, AppliedOffset, AppliedOffsets};
use memwal_storage::TableName;
use tokio::time::timeout;

use super::partition::SourcePartition;
use super::starts::{StartOffsets, first_topics};
use super::truncate;
use crate::config::OnLostOffsets;
use crate::format::debezium::departures::Departures;
use crate::source::brokers::{Bounds, OffsetSpec};
use crate::source::native::Topic;
use crate::{Context, Error, Result};

const ADVICE: &str =
    "to go on from the earliest record, set `on_lost_offsets = \"earliest\"`, or reset the source";

pub(crate) struct Planned {
    pub(crate) partitions: Vec<SourcePartition>,
    /// The tables that are left out.
    pub(crate) failed: BTreeMap<TableName, Error>,
}

/// Plans tables against bounds that it has read for all their topics at once.
struct Planner {
    context: Arc<Context>,
    first_topics: BTreeSet<String>,
    bounds: Bounds,
    leaderless: BTreeSet<String>,
}

/// Stores start offsets for the topics that have none, and finishes truncates. A table fails if records were lost,
/// unless `on_lost_offsets` allows that. If no table finishes planning within `plan_timeout`, the remaining
/// ones fail with a transient error.
pub(crate) async fn make(
    context: &Arc<Context>,
    topics: &[(Topic, TableName)],
    plan_timeout: Duration,
) -> Result<Planned> {
    let all: Vec<_> = topics.iter().map(|(topic, _)| topic.clone()).collect();
    context.settings.decoding.store(context).await?;
    let described = context
        .brokers
        .describe(all.iter().map(|topic| topic.name.clone()).collect())
        .await?;
    let led: Vec<_> = all
        .iter()
        .filter(|topic| !described.leaderless.contains(&topic.name))
        .cloned()
        .collect();
    let planner = Arc::new(Planner {
        context: context.clone(),
        first_topics: first_topics(context, &all).await?,
        bounds: Bounds::read(&context.brokers, &led).await?,
        leaderless: described.leaderless,
    });
    let mut unplanned = BTreeMap::<_, Vec<_>>::new();
    for (topic, table) in topics {
        unplanned.entry(table).or_default().push(topic.clone());
    }
    let mut planning = FuturesUnordered::new();
    for (&table, topics) in &unplanned {
        let task = planner.clone().plan_table(table.clone(), topics.clone());
        planning.push(async move { (table, context.tasks.run(table, task).await) });
    }
    let (mut partitions, mut failed) = (Vec::new(), BTreeMap::new());
    while let Ok(Some((table, outcome))) = timeout(plan_timeout, planning.next()).await {
        unplanned.remove(table);
        match outcome {
            Ok(of_table) => partitions.extend(of_table),
            Err(error) => drop(failed.insert(table.clone(), error)),
        }
    }
    for table in unplanned.into_keys() {
        let slow = format!("table `{table}`: starting to read is waiting for storage");
        failed.insert(table.clone(), Error::Upstream(slow));
    }
    Ok(Planned { partitions, failed })
}

impl Planner {
    async fn plan_table(
        self: Arc<Self>,
        table: TableName,
        topics: Vec<Topic>,
    ) -> Result<Vec<SourcePartition>> {
        let mut partitions = Vec::new();
        for topic in &topics {
            partitions.extend(self.plan(topic, &table).await?);
        }
        Ok(partitions)
    }

    async fn plan(&self, topic: &Topic, table: &TableName) -> Result<Vec<SourcePartition>> {
        let context = &self.context;
        if self.leaderless.contains(&topic.name) {
            return Err(Error::leaderless(&topic.name));
        }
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
            let mut held = self.bounds.of(topic, number);
            if highest.next > *held.end() {
                // Another node may have read on since we asked.
                let now = Bounds::read(&context.brokers, std::slice::from_ref(topic)).await?;
                held = now.of(topic, number);
            }
            let round = (stored_as.clone(), start.round);
            let is_cut = context.cut.lock().contains(&round);
            if !is_fresh && let Some(loss) = loss(resume, highest.next, &held, is_cut) {
                let name = &topic.name;
                self.accept_loss(format!("topic `{name}`, partition {number}: {loss}"))?;
                resume = *held.start();
                starts.reset(number, resume);
                highest = starts.of(number);
            }
            let checked = AppliedOffset {
                last: highest.last.filter(|last| held.contains(&last.offset)),
                ..highest
            };
            let partition =
                SourcePartition::new(topic, table, stored_as, starts.of(number), resume, checked);
            partition.note_time(highest.next, highest.last);
            partitions.push(partition);
        }
        stored.replace(&starts).await?;
        let truncate = starts.truncate.take().map(Arc::new);
        for partition in &mut partitions {
            partition.letters_start = starts.letters_of(partition.number());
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
/// has been reset. A table that is slow or fails does not hide another table's reset.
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
        partition.raise_highest(next, last);
        if partition.raise_passed(next) {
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
