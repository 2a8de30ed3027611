//! Reads by key, from the newest level down, with no query plan.

use std::collections::HashMap;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::UInt64Type;
use datafusion::common::ScalarValue;
use datafusion::prelude::{ident, lit};
use futures::TryStreamExt;
use lance_core::ROW_ADDR;
use memwal_memtable::{Key, Keys};

use super::error::{Result, invalid};
use super::layer::Layer;
use super::reader::{Levels, MAX_ATTEMPTS, keeps_changing};
use super::{At, Extent, FoundRows, Level, Location, Snapshot, TableReader, scanner_of};
use crate::{Base, KeyIndex, KeyIndexAt, Router, RowAddress};

/// What is known of a key so far.
#[derive(Clone, Copy, PartialEq)]
enum Found {
    Unknown,
    Deleted,
    At(Location),
}

impl Found {
    fn location(self) -> Option<Location> {
        match self {
            Self::At(location) => Some(location),
            _ => None,
        }
    }
}

impl TableReader {
    /// Finds the row of each key as of `at`, for a read. The snapshot is good only for fetching those.
    pub async fn locate_at(&self, keys: &RecordBatch, at: At) -> Result<(Snapshot, Vec<Location>)> {
        let (snapshot, found) = match self.past(at).await? {
            None => {
                self.check_current().await?;
                self.locate(keys).await?
            }
            Some(base) => {
                let mut found = vec![Found::Unknown; keys.num_rows()];
                filter_base(&base, keys, &mut found).await?;
                (Snapshot::of_base(base), found)
            }
        };
        let locations = found.into_iter().filter_map(Found::location).collect();
        Ok((snapshot, locations))
    }

    /// Finds the newest acknowledged row of each key. The batch has the key's columns.
    pub async fn find(&self, keys: &RecordBatch) -> Result<FoundRows<'_>> {
        let (snapshot, found) = self.locate(keys).await?;
        Ok(FoundRows {
            reader: self,
            snapshot,
            locations: found.into_iter().map(Found::location).collect(),
        })
    }

    /// The snapshot is good only for fetching: it has no masks.
    async fn locate(&self, batch: &RecordBatch) -> Result<(Snapshot, Vec<Found>)> {
        let keys = Keys::new(batch.columns())?;
        let routed = Router::shards_of(&self.table.base(), batch)?;
        let shards: Vec<_> = routed.iter().map(|(shard, _)| *shard).collect();
        for _ in 0..MAX_ATTEMPTS {
            let Some(Levels { base, layers }) = self.levels(&shards).await? else {
                continue;
            };
            let mut snapshot = Snapshot::of_base(base);
            let mut found = vec![Found::Unknown; batch.num_rows()];
            for ((shard, rows), layers) in routed.iter().zip(layers) {
                let first = snapshot.layers.len();
                for row in rows.values() {
                    found[*row as usize] = search_layers(&layers, first, keys.get(*row));
                }
                for layer in &layers {
                    let unmasked = layer.masked(*shard, Extent::default());
                    snapshot.layers.push(unmasked);
                }
            }
            if found.contains(&Found::Unknown) {
                match self.key_index.at(&snapshot.base).await? {
                    KeyIndexAt::Later => continue,
                    KeyIndexAt::TooLarge => filter_base(&snapshot.base, batch, &mut found).await?,
                    KeyIndexAt::Ready(index) => look_up_base(&index, &keys, &mut found),
                }
            }
            return Ok((snapshot, found));
        }
        Err(keeps_changing())
    }
}

/// `first` is the index that the oldest of `layers` has in the snapshot.
fn search_layers(layers: &[Layer], first: usize, key: Key<'_>) -> Found {
    for (index, layer) in layers.iter().enumerate().rev() {
        match layer.find(key) {
            None => {}
            Some((_, true)) => return Found::Deleted,
            Some((offset, false)) => {
                return Found::At(Location(Level::Layer(first + index), offset));
            }
        }
    }
    Found::Unknown
}

/// Of several rows with one key, the last counts.
fn look_up_base(index: &KeyIndex, keys: &Keys, found: &mut [Found]) {
    let unknown: Vec<_> = (0..keys.rows())
        .filter(|row| found[*row as usize] == Found::Unknown)
        .collect();
    index.find_all(keys, unknown.into_iter(), |row, address| {
        let (found, location) = (&mut found[row as usize], Location::from(address));
        let other = found.location().unwrap_or(location);
        *found = Found::At(other.max(location));
    });
}

/// Without the key index, Lance filters on the first key column, through a `btree` if it has one.
async fn filter_base(base: &Base, batch: &RecordBatch, found: &mut [Found]) -> Result<()> {
    if batch.num_rows() == 0 {
        return Ok(());
    }
    let names = &base.settings().key;
    let mut scanner = scanner_of(base, names)?;
    scanner.with_row_address();
    let mut first_values = Vec::new();
    for row in 0..batch.num_rows() {
        let value = ScalarValue::try_from_array(batch.column(0), row);
        first_values.push(lit(value.map_err(|error| invalid(error.to_string()))?));
    }
    scanner.filter_expr(ident(&names[0]).in_list(first_values, false));

    let keys = Keys::new(batch.columns())?;
    let mut newest = vec![None; batch.num_rows()];
    let mut matches = scanner.try_into_stream().await?;
    while let Some(rows) = matches.try_next().await? {
        let candidates = Keys::new(&rows.columns()[..names.len()])?;
        let addresses = rows[ROW_ADDR].as_primitive::<UInt64Type>().values();
        let row_keys = (0..candidates.rows()).map(|row| candidates.get(row));
        let by_key: HashMap<_, _> = row_keys.zip(addresses.iter().copied()).collect();
        for (newest, row) in newest.iter_mut().zip(0..) {
            *newest = by_key.get(&keys.get(row)).copied().max(*newest);
        }
    }
    for (found, address) in found.iter_mut().zip(newest) {
        if let (Found::Unknown, Some(address)) = (*found, address) {
            *found = Found::At(RowAddress::from(address).into());
        }
    }
    Ok(())
}
