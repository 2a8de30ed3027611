//! Turns the writes that are waiting into one log entry, and an entry back into its contents.
//! There is no I/O here.

use std::collections::HashMap;

use arrow::array::RecordBatch;
use arrow::compute::filter_record_batch;
use memwal_memtable::coalesce;
use memwal_table::{Base, Error, Result};
use memwal_wal::{EncodedEntry, Entry, Epoch};

use super::ledger::{Draft, Ledger, Notes};
use super::{Origin, Outcome, Write};
use crate::Reservation;
use crate::marks::RowSource;
use crate::receipts::Verdict;

const TABLE_KEY: &str = "memwal:table";
const NOTES_KEY: &str = "memwal:notes";

pub(super) struct Group {
    /// One for each write, in order.
    pub(super) outcomes: Vec<Outcome>,
    /// `None` if the writes change nothing.
    pub(super) logged: Option<Logged>,
}

pub(super) struct Logged {
    pub(super) entry: EncodedEntry,
    pub(super) contents: Contents,
}

/// What one entry adds to its shard. Rows and notes share an entry, so both survive or neither.
#[derive(Default)]
pub(super) struct Contents {
    pub(super) batches: Vec<RecordBatch>,
    pub(super) notes: Notes,
    pub(super) memory: Reservation,
}

impl Group {
    pub(super) fn resolve(
        writes: Vec<Write>,
        ledger: &Ledger,
        base: &Base,
        epoch: Epoch,
    ) -> Result<Self> {
        let mut draft = Draft::default();
        let mut contents = Contents::default();
        let mut outcomes = Vec::with_capacity(writes.len());
        for write in writes {
            let (outcome, batches) = admit(write.origin, write.batches, ledger, &mut draft)?;
            for batch in &batches {
                contents.batches.push(base.layout().to_stored(batch)?);
            }
            if !batches.is_empty() {
                contents.memory.absorb(write.memory);
            }
            outcomes.push(outcome);
        }
        contents.batches = coalesce(contents.batches)?;
        contents.notes = draft.into_notes();
        let is_empty = contents.batches.is_empty() && contents.notes.is_empty();
        let logged = (!is_empty)
            .then(|| contents.encode(base, epoch))
            .transpose()?;
        Ok(Self { outcomes, logged })
    }
}

/// The answer to a write, and those of its rows that are not in the log yet.
fn admit(
    origin: Origin,
    batches: Vec<RecordBatch>,
    ledger: &Ledger,
    draft: &mut Draft,
) -> Result<(Outcome, Vec<RecordBatch>)> {
    Ok(match origin {
        Origin::Anonymous => (Outcome::Durable(origin), batches),
        Origin::Request(offered) => match ledger.judge(offered, draft) {
            Verdict::Write(receipt) => (Outcome::Durable(Origin::Request(receipt)), batches),
            Verdict::Repeat(receipt) => (Outcome::Durable(Origin::Request(receipt)), Vec::new()),
            Verdict::OtherBody => (Outcome::KeyReused, Vec::new()),
        },
        Origin::Records(spans, sources) => match ledger.admit(&spans, draft) {
            Some(firsts) => (
                Outcome::Durable(Origin::Anonymous),
                past_marks(batches, &sources, &firsts)?,
            ),
            None => (Outcome::OutOfStep, Vec::new()),
        },
    })
}

fn past_marks(
    mut batches: Vec<RecordBatch>,
    sources: &[RowSource],
    firsts: &[i64],
) -> Result<Vec<RecordBatch>> {
    let is_new = |source: &RowSource| source.offset >= firsts[source.span as usize];
    if let [batch] = batches.as_mut_slice()
        && !sources.iter().all(is_new)
    {
        *batch = filter_record_batch(batch, &sources.iter().map(is_new).collect())?;
    }
    batches.retain(|batch| batch.num_rows() > 0);
    Ok(batches)
}

impl Contents {
    fn encode(self, base: &Base, epoch: Epoch) -> Result<Logged> {
        let mut metadata = HashMap::from([(TABLE_KEY.to_owned(), base.settings().id.to_string())]);
        if !self.notes.is_empty() {
            let notes = serde_json::to_string(&self.notes);
            metadata.insert(
                NOTES_KEY.into(),
                notes.map_err(|error| Error::Invalid(error.to_string()))?,
            );
        }
        let entry = EncodedEntry::new(epoch, &base.layout().logged(), &self.batches, metadata)?;
        Ok(Logged {
            entry,
            contents: self,
        })
    }

    /// The error completes the sentence "the entry ...".
    pub(super) fn decode(entry: Entry, base: &Base) -> std::result::Result<Self, String> {
        let table = entry.metadata.get(TABLE_KEY);
        if table.is_some_and(|id| *id != base.settings().id.to_string()) {
            return Err("belongs to another table".into());
        }
        let notes = entry
            .metadata
            .get(NOTES_KEY)
            .map(|notes| serde_json::from_str(notes));
        let notes = notes
            .transpose()
            .map_err(|error| format!("has damaged notes ({error})"))?;
        let stored = entry
            .batches
            .iter()
            .map(|batch| base.layout().to_stored(batch));
        let batches = stored.collect::<Result<_>>();
        Ok(Self {
            batches: batches.map_err(|error| format!("does not fit the table ({error})"))?,
            notes: notes.unwrap_or_default(),
            memory: Reservation::default(),
        })
    }
}
