//! Compare-and-swap on rows: a write says what it read under each key, and a shard's writer logs only the
//! rows that still have it.
//!
//! What is compared is a digest of the cells that were read. So a write to other columns is no conflict,
//! and neither is a row's move from one level to the next.

use std::collections::{HashMap, HashSet};

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::{concat_batches, filter_record_batch};
use futures::TryStreamExt;
use memwal_decode::write_json_row;
use memwal_memtable::Keys;
use memwal_table::snapshot::{Columns, TableReader};
use memwal_table::{Base, Result, conform};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::resolve::keys_of;

/// A 128-bit hash that identifies a key, whatever the number and types of its columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct KeyDigest(u128);

/// What some keys had in some columns when they were read.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Expected {
    columns: Vec<String>,
    /// `None` for a key that had no row.
    rows: HashMap<KeyDigest, Option<u64>>,
}

/// The rows that some keys have now.
#[derive(Debug)]
pub struct Current {
    pub has_row: BooleanArray,
    /// In the order of their keys, as readers see them.
    pub rows: RecordBatch,
}

impl KeyDigest {
    /// One for each row. The batch has the key's columns, and may have others.
    pub fn of_rows(base: &Base, rows: &RecordBatch) -> Result<Vec<Self>> {
        let tuples = Keys::tuples(conform(rows, base.layout().key())?.columns())?;
        Ok(tuples
            .iter()
            .flatten()
            .map(|key| Self(xxh3_128(key)))
            .collect())
    }

    /// The rows whose keys pass the test.
    pub fn filter(
        base: &Base,
        rows: &RecordBatch,
        test: impl Fn(&Self) -> bool,
    ) -> Result<RecordBatch> {
        let passes: BooleanArray = Self::of_rows(base, rows)?.iter().map(test).collect();
        Ok(filter_record_batch(rows, &passes)?)
    }
}

impl Expected {
    pub fn new(columns: Vec<String>) -> Self {
        let rows = HashMap::new();
        Self { columns, rows }
    }

    /// Reads the columns of these keys' rows, and expects what it finds. `keys` has the key's columns, and
    /// `reader` has caught up with them.
    pub async fn read(&mut self, reader: &TableReader, keys: &RecordBatch) -> Result<Current> {
        let found = reader.find(keys).await?;
        let (base, indices) = (found.base(), Vec::from_iter(0..keys.num_rows()));
        let columns = Columns::named(base, Some(&self.columns))?;
        let (mut stored, mut digests, mut plain) = (
            found.rows(&indices, &columns.stored),
            Vec::new(),
            Vec::new(),
        );
        while let Some(rows) = stored.try_next().await? {
            digests.extend(row_digests(&rows));
            plain.extend(columns.to_plain(base, rows).try_collect::<Vec<_>>().await?);
        }
        let mut digests = digests.into_iter();
        for (index, key) in KeyDigest::of_rows(base, keys)?.into_iter().enumerate() {
            self.rows
                .insert(key, found.has_row(index).then(|| digests.next()).flatten());
        }
        Ok(Current {
            has_row: indices.iter().map(|index| found.has_row(*index)).collect(),
            rows: concat_batches(&columns.plain, &plain)?,
        })
    }

    pub(super) fn key_count(&self) -> usize {
        self.rows.len()
    }

    pub(crate) fn forget(&mut self, keys: &HashSet<KeyDigest>) {
        self.rows.retain(|key, _| !keys.contains(key));
    }

    /// What is expected of the keys in `batches`. `None` if nothing is.
    pub(crate) fn of_part(&self, base: &Base, batches: &[RecordBatch]) -> Result<Option<Self>> {
        let mut part = Self::new(self.columns.clone());
        for batch in batches {
            let keys = KeyDigest::of_rows(base, batch)?.into_iter();
            part.rows
                .extend(keys.filter_map(|key| Some((key, *self.rows.get(&key)?))));
        }
        Ok((!part.rows.is_empty()).then_some(part))
    }

    /// Takes out the rows whose keys do not have what is expected, and returns those keys. Every earlier
    /// write must be readable.
    pub(super) async fn enforce(
        &self,
        reader: &TableReader,
        batches: &mut Vec<RecordBatch>,
    ) -> Result<Vec<KeyDigest>> {
        reader.table().refresh_if_stale().await?;
        let base = reader.table().base();
        let keys = keys_of(base.layout().key(), batches)?;
        let keys = KeyDigest::filter(&base, &keys, |key| self.rows.contains_key(key))?;
        let (found, indices) = (
            reader.find(&keys).await?,
            Vec::from_iter(0..keys.num_rows()),
        );
        let mut digests = Vec::new();
        // If a column has gone meanwhile, every row conflicts.
        if let Ok(columns) = Columns::named(&base, Some(&self.columns)) {
            let mut stored = found.rows(&indices, &columns.stored);
            while let Some(rows) = stored.try_next().await? {
                digests.extend(row_digests(&rows));
            }
        }
        let (mut digests, mut conflicts) = (digests.into_iter(), HashSet::new());
        for (index, key) in KeyDigest::of_rows(&base, &keys)?.into_iter().enumerate() {
            let now = found
                .has_row(index)
                .then(|| digests.next().unwrap_or_default());
            if self.rows.get(&key) != Some(&now) {
                conflicts.insert(key);
            }
        }
        for batch in batches.iter_mut() {
            *batch = KeyDigest::filter(&base, batch, |key| !conflicts.contains(key))?;
        }
        batches.retain(|batch| batch.num_rows() > 0);
        Ok(conflicts.into_iter().collect())
    }
}

fn row_digests(rows: &RecordBatch) -> impl Iterator<Item = u64> + '_ {
    let mut text = String::new();
    (0..rows.num_rows()).map(move |row| {
        text.clear();
        write_json_row(&mut text, rows, row);
        xxh3_64(text.as_bytes())
    })
}
