//! A level above the base table, and reading rows from any level by their offsets.

use std::any::Any;
use std::sync::{Arc, Weak};

use arrow::array::{BooleanArray, BooleanBufferBuilder, RecordBatch};
use arrow::compute::{filter_record_batch, interleave_record_batch};
use arrow::datatypes::SchemaRef;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use lance::dataset::fragment::FileFragment;
use memwal_memtable::{KeyMap, Keys, SharedMemTable};
use roaring::RoaringBitmap;

use super::MaskedLayer;
use super::error::{Error, Result};
use crate::fragment::columns::take_columns;
use crate::{StoredGeneration, all_rows, conform, scan_columns};

/// A generation, with its keys ready to be looked up.
#[derive(Debug)]
pub(super) struct OpenGeneration {
    stored: StoredGeneration,
    newest: KeyMap,
}

#[derive(Clone, Debug)]
pub(super) enum Layer {
    Memory(SharedMemTable),
    Generation(Arc<OpenGeneration>),
}

/// What a layer held at one moment. A MemTable grows, but never changes a row.
#[derive(Clone, Debug, Default)]
pub struct Extent {
    pub rows: u32,
    /// Deletes, and rows that a later one replaces.
    pub dead: RoaringBitmap,
}

/// Where rows are read from.
#[derive(Clone, Debug)]
pub enum RowStore {
    Memory(SharedMemTable),
    File(Box<FileFragment>),
}

/// The live rows among some consecutive ones.
pub struct Chunk {
    pub batch: RecordBatch,
    first: u32,
    is_live: BooleanArray,
}

impl OpenGeneration {
    pub(super) fn new(stored: StoredGeneration) -> Self {
        let mut newest = KeyMap::default();
        if let Some(keys) = &stored.keys {
            let run = newest.add_run(keys.clone());
            let current = all_rows(stored.rows) - &stored.superseded;
            newest.insert_all(run, current.iter());
        }
        Self { stored, newest }
    }
}

impl Layer {
    /// `found` gets each of these rows of `keys` whose key is here, with the offset of the key's newest
    /// row, and whether that is a delete.
    pub(super) fn find_all(
        &self,
        keys: &Keys,
        rows: impl Iterator<Item = u32>,
        mut found: impl FnMut(u32, u32, bool),
    ) {
        match self {
            Self::Memory(memtable) => memtable.read().find_all(keys, rows, found),
            Self::Generation(generation) => generation.newest.find_all(keys, rows, |row, at| {
                found(row, at.row, generation.stored.tombstones.contains(at.row));
            }),
        }
    }

    /// The layer as it is now, and the keys of its rows after the `known` ones.
    pub(super) fn extent(&self, known: u32) -> (Extent, Vec<Keys>) {
        match self {
            Self::Memory(memtable) => {
                let memtable = memtable.read();
                let (rows, dead) = (memtable.rows() as u32, memtable.dead_rows());
                (Extent { rows, dead }, memtable.keys_after(known))
            }
            Self::Generation(generation) => {
                let stored = &generation.stored;
                let keys = stored.keys.iter().filter(|_| known == 0).cloned().collect();
                let (rows, dead) = (stored.rows, &stored.superseded | &stored.tombstones);
                (Extent { rows, dead }, keys)
            }
        }
    }

    /// Tells this layer from all others without keeping its rows in memory.
    pub(super) fn identity(&self) -> Weak<dyn Any + Send + Sync> {
        match self {
            Self::Memory(memtable) => Arc::downgrade(memtable) as _,
            Self::Generation(generation) => Arc::downgrade(generation) as _,
        }
    }

    /// This layer as a snapshot holds it.
    pub(super) fn masked(&self, shard: usize, extent: Extent) -> MaskedLayer {
        let source = match self {
            Self::Memory(memtable) => RowStore::Memory(memtable.clone()),
            Self::Generation(open) => RowStore::File(open.stored.fragment().clone().into()),
        };
        MaskedLayer {
            shard,
            source,
            extent,
        }
    }
}

impl RowStore {
    /// `columns` is a part of the stored form, and `offsets` ascend.
    pub async fn take(&self, columns: &SchemaRef, offsets: &[u32]) -> Result<RecordBatch> {
        let memtable = match self {
            Self::File(fragment) => return Ok(take_columns(fragment, columns, offsets).await?),
            Self::Memory(memtable) => memtable.read(),
        };
        let (mut batches, mut picks, mut current) = (Vec::new(), Vec::new(), None);
        for offset in offsets {
            let (batch, first) = memtable.batch_of(*offset);
            if current.replace(first) != Some(first) {
                batches.push(conform(batch, columns)?);
            }
            picks.push((batches.len() - 1, (offset - first) as usize));
        }
        let batches: Vec<_> = batches.iter().collect();
        Ok(interleave_record_batch(&batches, &picks)?)
    }

    pub fn scan(&self, columns: SchemaRef, extent: Extent) -> BoxStream<'static, Result<Chunk>> {
        let batches = match self.clone() {
            Self::Memory(memtable) => {
                let batches = memtable.read().batches_before(extent.rows).to_vec();
                stream::iter(batches).map(Ok).boxed()
            }
            Self::File(fragment) => {
                let columns = columns.clone();
                stream::once(async move { scan_columns(&fragment, &columns).await })
                    .try_flatten()
                    .boxed()
            }
        };
        let mut next = 0;
        let mut chunk = move |batch: RecordBatch| {
            let first = next;
            next += batch.num_rows() as u32;
            let mut is_live = BooleanBufferBuilder::new(batch.num_rows());
            is_live.append_n(batch.num_rows(), true);
            for row in extent.dead.range(first..next) {
                is_live.set_bit((row - first) as usize, false);
            }
            let is_live = BooleanArray::from(is_live.finish());
            // A batch of slim deletes has no live row. Skip it rather than allocate nulls for its missing
            // columns.
            let live = match is_live.true_count() {
                0 => RecordBatch::new_empty(columns.clone()),
                _ => filter_record_batch(&conform(&batch, &columns)?, &is_live)?,
            };
            Ok(Chunk {
                batch: live,
                first,
                is_live,
            })
        };
        // Batches in memory are always ready, so a long scan must yield to be cancellable.
        let yielding = batches.map_err(Error::from).then(|batch| async {
            tokio::task::consume_budget().await;
            batch
        });
        yielding.map(move |batch| chunk(batch?)).boxed()
    }
}

impl Chunk {
    /// The offset of each row of the batch.
    pub fn offsets(&self) -> impl Iterator<Item = u32> + '_ {
        let live = self.is_live.values().set_indices_u32();
        live.map(|row| self.first + row)
    }
}
