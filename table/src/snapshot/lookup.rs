//! Reads by key, from the newest level down, with no query plan.

use arrow::array::RecordBatch;
use memwal_memtable::Keys;

use super::error::Result;
use super::layer::Layer;
use super::reader::{Levels, MAX_ATTEMPTS, keeps_changing};
use super::{At, Extent, FoundRows, Level, Location, Snapshot, TableReader};
use crate::{Base, Hit, Probe, Router};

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

/// A version from before an overwrite may have another key, or none.
fn check_key_types(base: &Base, keys: &RecordBatch) -> Result<()> {
    let types_then = base
        .layout()
        .key()
        .fields()
        .iter()
        .map(|field| field.data_type());
    if types_then.eq(keys.columns().iter().map(|cells| cells.data_type())) {
        return Ok(());
    }
    let problem = format!(
        "version {} has another key; read it with SQL",
        base.version()
    );
    Err(crate::Error::Invalid(problem).into())
}

impl TableReader {
    /// Finds the row of each key as of `at`, for a read. The snapshot is good only for fetching those.
    pub async fn locate_at(&self, keys: &RecordBatch, at: At) -> Result<(Snapshot, Vec<Location>)> {
        let (snapshot, found) = match self.versions().past(at).await? {
            None => {
                self.check_current().await?;
                self.locate(keys).await?
            }
            Some(base) => {
                check_key_types(&base, keys)?;
                let mut found = vec![Found::Unknown; keys.num_rows()];
                let keys = Keys::new(keys.columns())?;
                let probes = unknown(&keys, &found);
                note_hits(
                    self.key_index.find_in_past(&base, &probes).await?,
                    &mut found,
                );
                (Snapshot::of_base(base), found)
            }
        };
        let found = self.found_rows(snapshot, found).await?;
        Ok((
            found.snapshot,
            found.locations.into_iter().flatten().collect(),
        ))
    }

    /// Finds the newest acknowledged row of each key. The batch has the key's columns.
    pub async fn find(&self, keys: &RecordBatch) -> Result<FoundRows<'_>> {
        let (snapshot, found) = self.locate(keys).await?;
        self.found_rows(snapshot, found).await
    }

    /// Like [`Self::find`], in the base table alone.
    pub(crate) async fn find_merged(&self, batch: &RecordBatch) -> Result<FoundRows<'_>> {
        let (keys, mut found) = (
            Keys::new(batch.columns())?,
            vec![Found::Unknown; batch.num_rows()],
        );
        for _ in 0..MAX_ATTEMPTS {
            let base = self.table.base();
            if let Some(hits) = self.key_index.find(&base, &unknown(&keys, &found)).await? {
                note_hits(hits, &mut found);
                return self.found_rows(Snapshot::of_base(base), found).await;
            }
        }
        Err(keeps_changing())
    }

    async fn found_rows(&self, snapshot: Snapshot, found: Vec<Found>) -> Result<FoundRows<'_>> {
        let found = FoundRows {
            reader: self,
            snapshot,
            locations: found.into_iter().map(Found::location).collect(),
            expired: Vec::new(),
        };
        found.without_expired().await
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
                search_layers(&layers, first, &keys, rows.values(), &mut found);
                for layer in &layers {
                    let unmasked = layer.masked(*shard, Extent::default());
                    snapshot.layers.push(unmasked);
                }
            }
            if !self.has_columns_of(&snapshot.base) {
                continue;
            }
            if found.contains(&Found::Unknown) {
                let probes = unknown(&keys, &found);
                match self.key_index.find(&snapshot.base, &probes).await? {
                    Some(hits) => note_hits(hits, &mut found),
                    None => continue,
                }
            }
            return Ok((snapshot, found));
        }
        Err(keeps_changing())
    }
}

/// `first` is the index that the oldest of `layers` has in the snapshot.
fn search_layers(layers: &[Layer], first: usize, keys: &Keys, rows: &[u32], found: &mut [Found]) {
    let mut wanted = rows.to_vec();
    for (index, layer) in layers.iter().enumerate().rev() {
        layer.find_all(keys, wanted.iter().copied(), |row, offset, is_delete| {
            found[row as usize] = match is_delete {
                true => Found::Deleted,
                false => Found::At(Location(Level::Layer(first + index), offset)),
            };
        });
        wanted.retain(|row| found[*row as usize] == Found::Unknown);
    }
}

/// The keys that no layer has.
fn unknown<'a>(keys: &'a Keys, found: &[Found]) -> [Probe<'a>; 1] {
    let rows = (0..keys.rows()).filter(|row| found[*row as usize] == Found::Unknown);
    let rows = rows.collect();
    [Probe { keys, rows }]
}

/// Of several rows with one key, the last counts.
fn note_hits(hits: Vec<Hit>, found: &mut [Found]) {
    for Hit { row, address, .. } in hits {
        let (found, location) = (&mut found[row as usize], Location::from(address));
        let other = found.location().unwrap_or(location);
        *found = Found::At(other.max(location));
    }
}
