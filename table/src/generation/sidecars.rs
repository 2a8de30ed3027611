//! The two files by which Lance's readers find keys in a generation.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::{cast, concat, sort_to_indices, take};
use arrow::datatypes::{DataType, Int32Type, Int64Type};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use lance::dataset::mem_wal::util::pk_index_path;
use lance_core::cache::LanceCache;
use lance_core::utils::bloomfilter::sbbf::Sbbf;
use lance_index::scalar::btree::train_btree_index;
use lance_index::scalar::lance_format::LanceIndexStore;
use memwal_memtable::Keys;
use object_store::ObjectStoreExt;
use object_store::path::Path;

use crate::{Base, Error, Result};

const PAGE_ROWS: u64 = 8192;
const FALSE_POSITIVE_RATE: f64 = 0.01;

pub(super) async fn write(base: &Base, dir: &Path, batches: &[RecordBatch]) -> Result<()> {
    if !base.layout().is_keyed() {
        return Ok(());
    }
    let pieces: Vec<_> = batches
        .iter()
        .map(|batch| base.layout().key_columns(batch))
        .collect();
    let key_count = base.layout().key().fields().len();
    let build = move || -> Result<_> {
        let whole = |index: usize| {
            concat(
                &pieces
                    .iter()
                    .map(|piece| piece[index].as_ref())
                    .collect::<Vec<_>>(),
            )
        };
        let columns = (0..key_count)
            .map(whole)
            .collect::<arrow::error::Result<Vec<_>>>()?;
        Ok((sorted_keys(&columns)?, bloom_filter(&columns)?))
    };
    let (sorted, bloom) = lance_core::utils::tokio::spawn_cpu(build).await?;

    let store = base.dataset().object_store(None).await?;
    store
        .inner
        .put(&dir.clone().join("bloom_filter.bin"), bloom.into())
        .await?;
    let index_store =
        LanceIndexStore::new(store, pk_index_path(dir), Arc::new(LanceCache::no_cache()));
    let pages = RecordBatchStreamAdapter::new(sorted.schema(), futures::stream::iter([Ok(sorted)]));
    train_btree_index(Box::pin(pages), &index_store, PAGE_ROWS, None, None).await?;
    Ok(())
}

/// Each key with its row's offset, in key order.
fn sorted_keys(columns: &[ArrayRef]) -> Result<RecordBatch> {
    let keys = match columns {
        [single] => single.clone(),
        composite => cast(&Keys::tuples(composite)?, &DataType::Binary)?,
    };
    let order = sort_to_indices(&keys, None, None)?;
    Ok(RecordBatch::try_from_iter([
        ("value", take(&keys, &order, None)?),
        (lance_core::ROW_ADDR, cast(&order, &DataType::UInt64)?),
    ])?)
}

/// The specification names no hash. This is the one that Lance's writer uses, in which key
/// types other than these four count only as "not null".
fn bloom_filter(columns: &[ArrayRef]) -> Result<Vec<u8>> {
    let rows = columns.first().map_or(0, |column| column.len());
    let mut filter = Sbbf::with_ndv_fpp(rows.max(1) as u64, FALSE_POSITIVE_RATE)
        .map_err(|error| Error::Invalid(error.to_string()))?;
    for row in 0..rows {
        let mut hasher = DefaultHasher::new();
        for column in columns {
            false.hash(&mut hasher);
            match column.data_type() {
                DataType::Int32 => column
                    .as_primitive::<Int32Type>()
                    .value(row)
                    .hash(&mut hasher),
                DataType::Int64 => column
                    .as_primitive::<Int64Type>()
                    .value(row)
                    .hash(&mut hasher),
                DataType::Utf8 => column.as_string::<i32>().value(row).hash(&mut hasher),
                DataType::Binary => column.as_binary::<i32>().value(row).hash(&mut hasher),
                _ => {}
            }
        }
        filter.insert_hash(hasher.finish());
    }
    Ok(filter.to_bytes())
}
