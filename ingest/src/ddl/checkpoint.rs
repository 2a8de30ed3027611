//! A version of a table together with the Kafka offsets that it holds, so that a restore can rewind both.

use std::sync::Arc;

use memwal_storage::TableName;
use memwal_table::Base;
use serde::{Deserialize, Serialize};

use crate::offsets::{AppliedOffset, AppliedOffsets, TopicPartition};
use crate::{Catalog, Error, Paused, Result, now_ms};

/// A checkpoint is retried while the shards' offsets differ, because a batch has reached only some of them.
const MAX_ATTEMPTS: usize = 8;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Checkpoint {
    pub version: u64,
    at_ms: u64,
    offsets: AppliedOffsets,
}

impl Checkpoint {
    /// The first offset that the version lacks. `start` is where the partition's present round began.
    pub fn next_offset(&self, partition: &TopicPartition, start: AppliedOffset) -> i64 {
        // A round is numbered by the time at which it began.
        match self.offsets.stored(partition) {
            Some(applied) if start.round > self.at_ms => applied.next,
            _ => self.offsets.get(partition, start).next,
        }
    }

    /// Pauses the table until a version holds exactly what its shards have applied.
    pub async fn take(catalog: &Catalog, name: &TableName) -> Result<(Self, Arc<Base>)> {
        for _ in 0..MAX_ATTEMPTS {
            let paused = Paused::new(catalog, catalog.table(name).await?).await?;
            let (base, mut of_shards) =
                (paused.table().refresh().await?, paused.applied_offsets()?);
            let offsets = of_shards.pop().unwrap_or_default();
            let agrees = |other: &AppliedOffsets| other.cover(&offsets) && offsets.cover(other);
            if of_shards.iter().all(agrees)
                && paused
                    .offsets_before_resharding()
                    .all(|ahead| offsets.cover(ahead))
            {
                let checkpoint = Self {
                    version: base.version(),
                    at_ms: now_ms(),
                    offsets,
                };
                return Ok((checkpoint, base));
            }
        }
        Err(Error::Overloaded(
            "a source is half-way through a batch; if it is paused, resume it",
        ))
    }
}
