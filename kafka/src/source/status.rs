//! What a source is doing, and how far behind it is.

use std::collections::BTreeMap;

use memwal_storage::TableName;
use serde::Serialize;

use super::brokers::Offsets;
use super::native::Topic;
use crate::offsets::partition::SourcePartition;
use crate::{Context, Error};

#[derive(Clone, Debug, Default, Serialize, schemars::JsonSchema)]
pub struct SourceStatus {
    pub name: String,
    pub state: SourceState,
    pub group: Option<String>,
    /// The sum over the partitions, once all are known.
    pub lag: Option<i64>,
    pub last_error: Option<String>,
    /// The tables that need a decision, with the reasons. The source is `stopped` once all of its tables are.
    pub stopped_tables: BTreeMap<String, String>,
    pub partitions: Vec<PartitionStatus>,
    /// What a request defined it with. A source of the config file has none.
    pub definition: Option<serde_json::Value>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum SourceState {
    #[default]
    Starting,
    Running,
    /// It will go on by itself.
    Stalled,
    Paused,
    Stopped,
}

#[derive(Clone, Debug, Serialize, schemars::JsonSchema)]
pub struct PartitionStatus {
    pub topic: String,
    pub partition: i32,
    pub table: String,
    /// The next offset to apply. All before it are durable.
    pub offset: Option<i64>,
    pub end: i64,
    pub lag: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Mode {
    #[default]
    Running,
    Paused,
    Stopped(String),
}

/// The components of a source, which fail and recover independently. The status shows the first that fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Component {
    Brokers,
    /// Some table could not be planned. The others are read.
    Planning,
    Load,
    Backpressure,
    Consumer,
    /// Some topic may not be read. The others are.
    Access,
    /// Some topic has a partition without a leader. The others are read.
    Leader,
    /// Some topic is missing or has no valid table. The others are read.
    Topics,
}

#[derive(Debug, Default)]
pub(crate) struct State {
    pub(crate) mode: Mode,
    /// Set once the first plan is made.
    pub(crate) group: Option<String>,
    /// Left out of every plan until the source is resumed or reset.
    pub(crate) stopped_tables: BTreeMap<TableName, String>,
    troubles: BTreeMap<Component, String>,
    partitions: BTreeMap<(String, i32), Progress>,
}

#[derive(Debug)]
struct Progress {
    table: TableName,
    offset: Option<i64>,
    end: i64,
    first_end: Option<i64>,
}

impl State {
    pub(crate) fn status(&self, name: &str) -> SourceStatus {
        let mut partitions = Vec::new();
        for ((topic, partition), progress) in &self.partitions {
            partitions.push(PartitionStatus {
                topic: topic.clone(),
                partition: *partition,
                table: progress.table.to_string(),
                offset: progress.offset,
                end: progress.end.max(progress.offset.unwrap_or(0)),
                lag: progress.offset.map(|offset| (progress.end - offset).max(0)),
            });
        }
        let lag: Option<i64> = partitions.iter().map(|partition| partition.lag).sum();
        let trouble = self.troubles.first_key_value();
        let (state, reason) = match &self.mode {
            Mode::Stopped(reason) => (SourceState::Stopped, Some(reason)),
            Mode::Paused => (SourceState::Paused, None),
            Mode::Running if !self.is_running() => (SourceState::Stopped, None),
            Mode::Running if trouble.is_some_and(|(part, _)| *part != Component::Topics) => {
                (SourceState::Stalled, None)
            }
            Mode::Running if self.group.is_none() => (SourceState::Starting, None),
            Mode::Running => (SourceState::Running, None),
        };
        SourceStatus {
            name: name.into(),
            state,
            group: self.group.clone(),
            lag: lag.filter(|_| self.group.is_some()),
            last_error: reason
                .or(self.stopped_tables.values().next())
                .or(trouble.map(|(_, message)| message))
                .cloned(),
            stopped_tables: self
                .stopped_tables
                .iter()
                .map(|(table, reason)| (table.to_string(), reason.clone()))
                .collect(),
            partitions,
            definition: None,
        }
    }

    /// Whether it is neither paused nor stopped, as a whole or in all of its tables.
    pub(crate) fn is_running(&self) -> bool {
        let has_work = self.stopped_tables.is_empty() || self.running_partitions().next().is_some();
        self.mode == Mode::Running && has_work
    }

    fn running_partitions(&self) -> impl Iterator<Item = &Progress> {
        let partitions = self.partitions.values();
        partitions.filter(|progress| !self.stopped_tables.contains_key(&progress.table))
    }

    pub(crate) fn feeds(&self, table: &TableName) -> bool {
        self.partitions
            .values()
            .any(|progress| &progress.table == table)
    }

    /// Stopped tables do not count.
    pub(crate) fn is_caught_up(&self) -> bool {
        let has_reached = |progress: &Progress| {
            progress
                .first_end
                .is_some_and(|first| progress.offset >= Some(first.min(progress.end)))
        };
        let is_planned = self.mode == Mode::Running && self.group.is_some();
        is_planned
            && !self.troubles.contains_key(&Component::Topics)
            && self.running_partitions().all(has_reached)
    }

    /// A partition that `ends` lacks keeps the end that it had.
    pub(crate) fn set_ends(&mut self, topics: &[(Topic, TableName)], ends: &Offsets) {
        let mut before = std::mem::take(&mut self.partitions);
        for (topic, table) in topics {
            for partition in 0..topic.partitions {
                let key = (topic.name.clone(), partition);
                let mut progress = before.remove(&key).unwrap_or_else(|| Progress {
                    table: table.clone(),
                    offset: None,
                    end: 0,
                    first_end: None,
                });
                if let Some(&end) = ends.get(&key) {
                    progress.end = end;
                    progress.first_end.get_or_insert(end);
                }
                self.partitions.insert(key, progress);
            }
        }
    }

    pub(crate) fn raise_offset(&mut self, partition: &SourcePartition, offset: i64) {
        if let Some(progress) = self.partitions.get_mut(&partition.key()) {
            progress.offset = progress.offset.max(Some(offset));
        }
    }

    pub(crate) fn set_offset(&mut self, partition: &SourcePartition, offset: i64) {
        if let Some(progress) = self.partitions.get_mut(&partition.key()) {
            progress.offset = Some(offset);
        }
    }
}

/// Records that a component is failing, or with `None` that it works. Each new failure is logged once.
pub(crate) fn report(context: &Context, part: Component, trouble: Option<String>) {
    context.state.send_if_modified(|state| {
        let Some(message) = trouble else {
            return state.troubles.remove(&part).is_some();
        };
        if !state.troubles.contains_key(&part) {
            tracing::warn!(source = context.settings.name, "{message}");
        }
        state.troubles.insert(part, message);
        true
    });
}

/// Records that a table cannot go on. An outdated plan is no reason for that.
pub(crate) fn stop_table(context: &Context, table: &TableName, error: &Error) {
    if !matches!(error, Error::OutOfStep) {
        tracing::error!(source = context.settings.name, %table, "source stopped: {error}");
        let stop = |state: &mut State| {
            drop(
                state
                    .stopped_tables
                    .insert(table.clone(), error.to_string()),
            )
        };
        context.state.send_modify(stop);
    }
}
