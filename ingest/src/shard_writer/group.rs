//! Turns the writes that are waiting into one log entry, and an entry back into its contents.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use arrow::array::RecordBatch;
use arrow::compute::filter_record_batch;
use memwal_table::{Base, Error, Result, to_logged};
use memwal_wal::{EncodedEntry, Entry, Epoch};

use super::materialize::{self, Fate, before_expiry};
use super::resolve::is_partial;
use super::state::{PendingDelta, ShardState, StateDelta};
use super::vectors::follow_texts;
use super::{Applied, Origin, Outcome, Write, WriterContext};
use crate::dedup::idempotency::DuplicateCheck;
use crate::dedup::offsets::RowSource;
use crate::{Reservation, compute, now_ms};

const TABLE_KEY: &str = "memwal:table";
const TIME_KEY: &str = "memwal:time";
const DELTA_KEY: &str = "memwal:notes";

pub(super) struct Group {
    /// One for each write, in order.
    pub(super) outcomes: Vec<Outcome>,
    /// `None` if the writes change nothing.
    pub(super) logged: Option<PendingEntry>,
}

pub(super) struct PendingEntry {
    pub(super) entry: EncodedEntry,
    pub(super) contents: Contents,
}

/// What one entry adds to its shard. Rows and state delta share an entry, so both survive or neither.
#[derive(Default)]
pub(super) struct Contents {
    pub(super) batches: Vec<RecordBatch>,
    pub(super) delta: StateDelta,
    pub(super) memory: Reservation,
    /// When a replayed entry was written, if its metadata says.
    pub(super) written_at: Option<SystemTime>,
}

impl Group {
    /// Every earlier entry must have been applied, since these writes build on what is readable.
    pub(super) async fn resolve(
        writes: Vec<Write>,
        shared: &WriterContext,
        shard_state: &ShardState,
        epoch: Epoch,
    ) -> Result<Self> {
        let (base, shard) = (shared.table.base(), shard_state.shard());
        let mut admitted = Admitted::new(&writes, shard_state, |_| true)?;
        if !admitted.materialize(shared, &base, shard).await? {
            // There is no memory to materialise the patches. Refuse only those, and log the other writes.
            let has_no_patch = |write: &Write| !write.batches.iter().any(is_partial);
            admitted = Admitted::new(&writes, shard_state, has_no_patch)?;
            admitted.materialize(shared, &base, shard).await?;
        }
        let Admitted {
            mut contents,
            mut pending_delta,
            outcomes,
            row_counts,
            ..
        } = admitted;
        if let [
            Write {
                origin: Origin::Expiry(step),
                batches,
                ..
            },
        ] = &writes[..]
        {
            pending_delta.deletes =
                Box::pin(before_expiry(shared, &base, shard, batches, *step)).await?;
        }
        follow_texts(shared, &base, &mut contents.batches).await?;
        for (write, rows) in writes.into_iter().zip(row_counts) {
            if rows > 0 {
                contents.memory.absorb(write.memory);
            }
        }
        contents.delta = pending_delta.into_delta();
        let is_empty = contents.batches.is_empty() && contents.delta.is_empty();
        let logged = (!is_empty)
            .then(|| compute(contents.memory.bytes(), || contents.encode(&base, epoch)))
            .transpose()?;
        Ok(Self { outcomes, logged })
    }
}

/// The writes of a group, after the duplicate and offset checks against the shard state.
#[derive(Default)]
struct Admitted {
    contents: Contents,
    pending_delta: PendingDelta,
    /// For each write, its answer and the number of its rows in `contents`.
    outcomes: Vec<Outcome>,
    row_counts: Vec<usize>,
    held_bytes: usize,
}

impl Admitted {
    fn new(
        writes: &[Write],
        shard_state: &ShardState,
        has_room: impl Fn(&Write) -> bool,
    ) -> Result<Self> {
        let mut all = Self::default();
        for write in writes {
            let (outcome, batches) = match has_room(write) {
                true => admit(write, shard_state, &mut all.pending_delta)?,
                false => (Outcome::NoRoom, Vec::new()),
            };
            all.outcomes.push(outcome);
            all.row_counts
                .push(batches.iter().map(RecordBatch::num_rows).sum());
            all.contents.batches.extend(batches);
            all.held_bytes += write.memory.bytes();
        }
        Ok(all)
    }

    /// Drops stale rows and materialises patches. False if there is no memory for the patched rows.
    async fn materialize(
        &mut self,
        shared: &WriterContext,
        base: &Base,
        shard: usize,
    ) -> Result<bool> {
        if !materialize::is_needed(base, &self.contents.batches) {
            return Ok(true);
        }
        let (contents, delta) = (&mut self.contents, &mut self.pending_delta);
        let fates =
            materialize::resolve(shared, base, shard, contents, self.held_bytes, delta).await?;
        if let Some(fates) = &fates {
            count(&mut self.outcomes, &self.row_counts, fates, delta);
        }
        Ok(fates.is_some())
    }
}

/// The answer to a write, and those of its rows that are not in the log yet.
fn admit(
    write: &Write,
    shard_state: &ShardState,
    pending_delta: &mut PendingDelta,
) -> Result<(Outcome, Vec<RecordBatch>)> {
    let batches = write.batches.clone();
    let durable = |origin, stale: u32| {
        Outcome::Durable(Applied {
            origin,
            stale: stale as usize,
            had_nothing_to_keep: 0,
            conflicts: Vec::new(),
        })
    };
    Ok(match &write.origin {
        Origin::Anonymous => (durable(Origin::Anonymous, 0), batches),
        Origin::Expiry(step) => (durable(Origin::Expiry(*step), 0), Vec::new()),
        Origin::Request(offered) => match shard_state.check_duplicate(offered, pending_delta) {
            DuplicateCheck::Write(record) => (durable(Origin::Request(record), 0), batches),
            DuplicateCheck::Repeat(record) => {
                let stale = record.stale;
                (durable(Origin::Request(record), stale), Vec::new())
            }
            DuplicateCheck::OtherBody => (Outcome::KeyReused, Vec::new()),
        },
        Origin::Records(offset_ranges, sources) => {
            match shard_state.admit(offset_ranges, pending_delta) {
                Some(firsts) => (
                    durable(Origin::Anonymous, 0),
                    past_applied_offsets(batches, sources, &firsts)?,
                ),
                None => (Outcome::OutOfStep, Vec::new()),
            }
        }
    })
}

/// Adds the rows' fates to each write's outcome. A repeat follows its original in the group, and gets the
/// same stale count.
fn count(
    outcomes: &mut [Outcome],
    row_counts: &[usize],
    mut fates: &[Fate],
    pending_delta: &mut PendingDelta,
) {
    for (outcome, rows) in outcomes.iter_mut().zip(row_counts) {
        let own = fates.split_off(..*rows).unwrap_or_default();
        let with = |fate| own.iter().filter(|own| **own == fate).count();
        if let Outcome::Durable(applied) = outcome {
            applied.stale += with(Fate::Stale) + with(Fate::LackedRequired);
            applied.had_nothing_to_keep = with(Fate::HadNothingToKeep) + with(Fate::LackedRequired);
            if let Origin::Request(record) = &applied.origin
                && let Some(pending) = pending_delta.records.get_mut(&record.key)
            {
                pending.stale += applied.stale as u32;
                applied.stale = pending.stale as usize;
            }
        }
    }
}

fn past_applied_offsets(
    mut batches: Vec<RecordBatch>,
    sources: &[RowSource],
    firsts: &[i64],
) -> Result<Vec<RecordBatch>> {
    let is_new = |source: &RowSource| source.offset >= firsts[source.range_index as usize];
    if let [batch] = batches.as_mut_slice()
        && !sources.iter().all(is_new)
    {
        *batch = filter_record_batch(batch, &sources.iter().map(is_new).collect())?;
    }
    batches.retain(|batch| batch.num_rows() > 0);
    Ok(batches)
}

impl Contents {
    fn encode(mut self, base: &Base, epoch: Epoch) -> Result<PendingEntry> {
        let (whole, deletes) = to_logged(base, &self.batches)?;
        let mut metadata = HashMap::from([
            (TABLE_KEY.to_owned(), base.settings().state_id().to_string()),
            (TIME_KEY.to_owned(), now_ms().to_string()),
        ]);
        if !self.delta.is_empty() {
            let delta = serde_json::to_string(&self.delta)
                .map_err(|error| Error::Invalid(error.to_string()))?;
            metadata.insert(DELTA_KEY.into(), delta);
        }
        let schema = base.layout().logged();
        let entry = EncodedEntry::new(epoch, &schema, &whole, deletes.as_ref(), metadata)?;
        self.batches = whole.into_iter().chain(deletes).collect();
        Ok(PendingEntry {
            entry,
            contents: self,
        })
    }

    /// The error completes the sentence "the entry ...".
    pub(super) fn decode(entry: Entry, base: &Base) -> std::result::Result<Self, String> {
        let (metadata, layout) = (&entry.metadata, base.layout());
        let table = metadata.get(TABLE_KEY);
        if table.is_some_and(|id| *id != base.settings().state_id().to_string()) {
            return Err("belongs to another table, or to another number of shards or key".into());
        }
        let delta = match metadata.get(DELTA_KEY) {
            Some(json) => serde_json::from_str(json)
                .map_err(|error| format!("has a damaged state delta ({error})"))?,
            None => StateDelta::default(),
        };
        let to_stored = |batch: &RecordBatch| layout.to_stored_or_slim(batch);
        let batches: Result<Vec<_>> = entry.batches.iter().map(to_stored).collect();
        let time_ms = metadata.get(TIME_KEY).and_then(|text| text.parse().ok());
        Ok(Self {
            batches: batches.map_err(|error| format!("does not fit the table ({error})"))?,
            delta,
            memory: Reservation::default(),
            written_at: time_ms.map(|ms| SystemTime::UNIX_EPOCH + Duration::from_millis(ms)),
        })
    }
}
