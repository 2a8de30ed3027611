//! Moves a source to other offsets, at an operator's request.

use memwal_storage::TableName;
use memwal_table::Error as TableError;
use serde::Deserialize;

use super::starts::StartOffsets;
use crate::source::brokers::{Bounds, Brokers, OffsetSpec, Offsets};
use crate::source::native::Topic;
use crate::{Context, Error, Result};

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
            context.tasks.finish_table(table).await;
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
