//! A table at one moment, in which each key has at most one row that is not masked.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::interleave_record_batch;
use arrow::datatypes::{Schema, SchemaRef};
use futures::{StreamExt, TryStreamExt, stream};
use lance::dataset::scanner::Scanner;
use memwal_table::{Base, Error as TableError, RowAddress, conform};
use roaring::RoaringTreemap;

use crate::error::invalid;
use crate::layer::{Extent, Source};
use crate::reader::{MAX_ATTEMPTS, keeps_changing};
use crate::{At, Result, TableReader, masks};

/// Rows are fetched this many at a time, however many a read asks for.
pub(crate) const FETCH_ROWS: usize = 1024;
const FILES_AT_ONCE: usize = 8;

#[derive(Debug)]
pub(crate) struct Snapshot {
    pub(crate) base: Arc<Base>,
    /// The addresses of the base table's rows that a layer replaces or deletes.
    pub(crate) masked: RoaringTreemap,
    pub(crate) layers: Vec<MaskedLayer>,
}

#[derive(Clone, Debug)]
pub(crate) struct MaskedLayer {
    pub(crate) shard: usize,
    pub(crate) source: Source,
    pub(crate) extent: Extent,
}

/// A layer by its index in the snapshot, or a fragment of the base table by its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Place {
    Fragment(u64),
    Layer(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Location(pub(crate) Place, pub(crate) u32);

impl From<RowAddress> for Location {
    fn from(address: RowAddress) -> Self {
        Self(Place::Fragment(address.fragment), address.offset)
    }
}

/// Some of a table's columns, in two forms.
#[derive(Clone, Debug)]
pub(crate) struct Columns {
    /// As the levels have them: nullable, and known by their field ids.
    pub(crate) stored: SchemaRef,
    /// As a user sees them.
    pub(crate) plain: SchemaRef,
}

impl Columns {
    pub(crate) fn all(base: &Base) -> Result<Self> {
        Self::named(base, None)
    }

    pub(crate) fn named(base: &Base, names: Option<&[String]>) -> Result<Self> {
        let all = base.layout().columns();
        let index_of = |name: &String| {
            all.index_of(name)
                .map_err(|_| invalid(format!("there is no column `{name}`")))
        };
        let mut indices = Vec::new();
        match names {
            None => indices.extend(0..all.fields().len()),
            Some(names) => {
                for index in names.iter().map(index_of).collect::<Result<Vec<_>>>()? {
                    indices.extend((!indices.contains(&index)).then_some(index));
                }
            }
        }
        Ok(Self {
            stored: base.layout().nullable().project(&indices)?.into(),
            plain: Schema::new(base.layout().plain().project(&indices)?.fields).into(),
        })
    }

    /// Takes live rows in the stored form.
    pub(crate) fn to_plain(&self, stored: &RecordBatch) -> Result<RecordBatch> {
        Ok(conform(stored, &self.plain)?)
    }
}

impl TableReader {
    pub(crate) async fn snapshot(&self, at: At) -> Result<Snapshot> {
        if let Some(base) = self.past(at).await? {
            return Ok(Snapshot::of_base(base));
        }
        self.refresh().await?;
        // Under this lock, each read's levels are at least as new as those of the masks it finds.
        let mut cached = self.masks.lock().await;
        for _ in 0..MAX_ATTEMPTS {
            let Some(levels) = self.levels(&self.all_shards()).await? else {
                continue;
            };
            // A read that is stopped half-way leaves no masks rather than wrong ones.
            let Some(masks) =
                masks::update(std::mem::take(&mut cached), &levels, &self.key_index).await?
            else {
                continue;
            };
            let mut snapshot = Snapshot::of_base(levels.base);
            for (shard, (masks, layers)) in masks.iter().zip(&levels.layers).enumerate() {
                snapshot.masked |= &masks.base;
                let masked = layers.iter().zip(masks.extents());
                snapshot
                    .layers
                    .extend(masked.map(|(layer, extent)| MaskedLayer {
                        shard,
                        source: layer.source(),
                        extent,
                    }));
            }
            *cached = masks;
            return Ok(snapshot);
        }
        Err(keeps_changing())
    }
}

impl Snapshot {
    pub(crate) fn of_base(base: Arc<Base>) -> Self {
        Self {
            base,
            masked: RoaringTreemap::new(),
            layers: Vec::new(),
        }
    }

    pub(crate) fn source(&self, place: Place) -> Result<Source> {
        match place {
            Place::Layer(index) => Ok(self.layers[index].source.clone()),
            Place::Fragment(id) => {
                let fragment = self.base.dataset().get_fragment(id as usize);
                Ok(Source::File(
                    fragment
                        .ok_or_else(|| {
                            TableError::Storage(
                                format!("an index names fragment {id}, which is gone").into(),
                            )
                        })?
                        .into(),
                ))
            }
        }
    }

    /// The rows at `locations`, in that order.
    pub(crate) async fn fetch(
        &self,
        columns: &Columns,
        locations: &[Location],
    ) -> Result<RecordBatch> {
        if locations.is_empty() || columns.plain.fields().is_empty() {
            let options =
                arrow::array::RecordBatchOptions::new().with_row_count(Some(locations.len()));
            let empty = RecordBatch::new_empty(columns.plain.clone());
            return Ok(RecordBatch::try_new_with_options(
                empty.schema(),
                empty.columns().to_vec(),
                &options,
            )?);
        }
        let mut sorted = locations.to_vec();
        sorted.sort_unstable();
        sorted.dedup();
        let (mut takes, mut picks) = (Vec::new(), BTreeMap::new());
        for same in sorted.chunk_by(|one, other| one.0 == other.0) {
            picks.extend(
                same.iter()
                    .enumerate()
                    .map(|(row, location)| (*location, (takes.len(), row))),
            );
            let (source, offsets): (_, Vec<_>) = (
                self.source(same[0].0)?,
                same.iter().map(|location| location.1).collect(),
            );
            takes.push(async move { source.take(&columns.stored, &offsets).await });
        }
        let parts: Vec<_> = stream::iter(takes)
            .buffered(FILES_AT_ONCE)
            .try_collect()
            .await?;
        let picks: Vec<_> = locations.iter().map(|location| picks[location]).collect();
        columns.to_plain(&interleave_record_batch(
            &parts.iter().collect::<Vec<_>>(),
            &picks,
        )?)
    }
}

/// The rows at `locations`, a batch at a time, each with the index of its first row.
pub(crate) fn fetch_all(
    snapshot: Snapshot,
    columns: Columns,
    locations: Vec<Location>,
) -> impl futures::Stream<Item = Result<(usize, RecordBatch)>> + Send + 'static {
    let mut batches: Vec<Range<usize>> = Vec::new();
    let mut seen = HashSet::new();
    for (index, location) in locations.iter().enumerate() {
        // A large row that is asked for again and again must not be copied into one batch.
        match (batches.last_mut(), seen.insert(*location)) {
            (Some(batch), true) if batch.len() < FETCH_ROWS => batch.end += 1,
            _ => {
                batches.push(index..index + 1);
                seen = HashSet::from([*location]);
            }
        }
    }
    let shared = Arc::new((snapshot, columns, locations));
    stream::iter(batches).then(move |batch| {
        let shared = shared.clone();
        async move {
            let (snapshot, columns, locations) = &*shared;
            Ok((
                batch.start,
                snapshot.fetch(columns, &locations[batch]).await?,
            ))
        }
    })
}

/// A scanner of these columns of the base table. Lance would read a bare name as an expression.
pub(crate) fn scanner_of(base: &Base, names: &[String]) -> Result<Scanner> {
    let columns: Vec<_> = names
        .iter()
        .map(|name| (name, format!("`{name}`")))
        .collect();
    let mut scanner = base.dataset().scan();
    scanner.project_with_transform(&columns)?;
    Ok(scanner)
}
