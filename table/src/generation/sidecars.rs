//! A generation's bloom filter and key B-tree, by which Lance's readers find keys in it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::{cast, concat, max, min, sort_to_indices, take};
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

use crate::mem_wal_index::is_lance_key;
use crate::{Base, Error, Result};

const PAGE_ROWS: u64 = 8192;
const CHUNK_ROWS: usize = 256;
const FALSE_POSITIVE_RATE: f64 = 0.01;

pub(super) async fn write(base: &Base, dir: &Path, batches: &[RecordBatch]) -> Result<()> {
    let layout = base.layout();
    // Only Lance's own readers use these files. They need the MemWAL index, and know fewer types of key.
    if !base.has_mem_wal_index()
        || !layout.is_keyed()
        || !layout
            .key()
            .fields()
            .iter()
            .all(|column| is_lance_key(column))
    {
        return Ok(());
    }
    let pieces = batches.iter().map(|batch| layout.key_columns(batch));
    let pieces: Vec<_> = pieces.collect();
    let key_count = layout.key().fields().len();
    let build = move || -> Result<_> {
        let mut columns = Vec::new();
        for index in 0..key_count {
            let parts: Vec<_> = pieces.iter().map(|piece| piece[index].as_ref()).collect();
            columns.push(concat(&parts)?);
        }
        Ok((sorted_keys(&columns)?, bloom_filter(&columns)?))
    };
    let (sorted, bloom) = lance_core::utils::tokio::spawn_cpu(build).await?;

    let store = base.dataset().object_store(None).await?;
    let bloom_path = dir.clone().join("bloom_filter.bin");
    store.inner.put(&bloom_path, bloom.into()).await?;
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
    let order =
        order_of_near_integers(&keys).map_or_else(|| sort_to_indices(&keys, None, None), Ok)?;
    Ok(RecordBatch::try_from_iter([
        ("value", take(&keys, &order, None)?),
        (lance_core::ROW_ADDR, cast(&order, &DataType::UInt64)?),
    ])?)
}

/// Where the keys span less than 32 bits, a key and its row fit one word, which sorts much faster.
fn order_of_near_integers(keys: &ArrayRef) -> Option<UInt32Array> {
    let keys = keys.as_primitive_opt::<Int64Type>()?;
    let lowest = min(keys)?;
    u32::try_from(max(keys)?.checked_sub(lowest)?).ok()?;
    let rows = keys.values().iter().zip(0..);
    let words = rows.map(|(key, row)| key.abs_diff(lowest) << 32 | row);
    let mut words: Vec<u64> = words.collect();
    words.sort_unstable();
    let order = words.into_iter().map(|word| word as u32);
    Some(UInt32Array::from_iter_values(order))
}

/// The specification names no hash. This is the one that Lance's writer uses, in which key
/// types other than these four count only as "not null".
fn bloom_filter(columns: &[ArrayRef]) -> Result<Vec<u8>> {
    let rows = columns.first().map_or(0, |column| column.len());
    let mut filter = Sbbf::with_ndv_fpp(rows.max(1) as u64, FALSE_POSITIVE_RATE)
        .map_err(|error| Error::Invalid(error.to_string()))?;
    // Hashing a whole chunk before inserting it lets the cache misses of the inserts overlap.
    for first in (0..rows).step_by(CHUNK_ROWS) {
        let mut hashers = vec![DefaultHasher::new(); CHUNK_ROWS.min(rows - first)];
        for column in columns {
            let chunk = column.slice(first, hashers.len());
            match chunk.data_type() {
                DataType::Int32 => feed(&mut hashers, chunk.as_primitive::<Int32Type>().values()),
                DataType::Int64 => feed(&mut hashers, chunk.as_primitive::<Int64Type>().values()),
                DataType::Utf8 => feed(&mut hashers, chunk.as_string::<i32>().iter().flatten()),
                DataType::Binary => feed(&mut hashers, chunk.as_binary::<i32>().iter().flatten()),
                _ => feed(&mut hashers, std::iter::repeat(())),
            }
        }
        let hashes: Vec<_> = hashers.iter().map(Hasher::finish).collect();
        hashes.into_iter().for_each(|hash| filter.insert_hash(hash));
    }
    Ok(filter.to_bytes())
}

fn feed(hashers: &mut [DefaultHasher], values: impl IntoIterator<Item = impl Hash>) {
    for (hasher, value) in hashers.iter_mut().zip(values) {
        (false, value).hash(hasher);
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::Int64Array;

    use super::*;

    #[test]
    fn near_integers_are_ordered_and_far_ones_are_left_to_arrow() {
        let order = |keys: &[i64]| {
            order_of_near_integers(&(Arc::new(Int64Array::from(keys.to_vec())) as _))
        };
        assert_eq!(
            order(&[5, -7, (1 << 32) - 8, 5]),
            Some(vec![1, 0, 3, 2].into())
        );
        assert_eq!(order(&[-7, (1 << 32) - 7]), None);
        assert_eq!(order(&[i64::MIN, i64::MAX]), None);
    }
}
