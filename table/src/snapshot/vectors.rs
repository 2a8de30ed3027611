//! The vectors that a write can keep, because their texts have not changed.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array, new_null_array};
use arrow::compute::kernels::cmp::not_distinct;
use arrow::compute::{interleave, take, take_record_batch};
use arrow::datatypes::{FieldRef, Schema};
use futures::TryStreamExt;

use super::text_digests::digests_of;
use super::{FoundRows, Location, RowStore, TableReader};
use crate::{EmbeddedColumn, Result};

/// For each key, the vector that the table has for it and that same text, or else a null.
///
/// If the key's newest row is not merged, its row in the base table counts too. Vectors arrive there, so
/// a row that is rewritten between any two merges would otherwise never get one.
pub async fn known_vectors(
    reader: &TableReader,
    column: &EmbeddedColumn,
    keys: &RecordBatch,
    texts: &ArrayRef,
) -> Result<ArrayRef> {
    const NULL: (usize, usize) = (0, 0);
    let [text, vector] =
        [&column.text, &column.vector].map(|field| Arc::new(Schema::new([field.clone()])));
    let mut sources = vec![new_null_array(column.vector.data_type(), 1)];
    let digests = digests_of(texts)?;
    let mut picks = vec![NULL; texts.len()];
    let mut wanted: Vec<_> = (0..texts.len() as u32)
        .filter(|row| texts.is_valid(*row as usize))
        .collect();
    for only_merged in [false, true] {
        let rows = std::mem::take(&mut wanted);
        if rows.is_empty() {
            break;
        }
        let keys = take_record_batch(keys, &UInt32Array::from(rows.clone()))?;
        let found = match only_merged {
            false => reader.find(&keys).await?,
            true => reader.find_merged(&keys).await?,
        };
        let present: Vec<_> = (0..rows.len()).filter(|key| found.has_row(*key)).collect();
        let alike = with_same_digest(&found, &column.text, |key| digests[rows[key] as usize])?;
        let (mut batches, mut rest, mut same) = (found.rows(&alike, &text), &alike[..], Vec::new());
        while let Some(stored) = batches.try_next().await? {
            let of_batch = rest.split_off(..stored.num_rows()).unwrap_or_default();
            let given: UInt32Array = of_batch.iter().map(|key| rows[*key]).collect();
            let is_same = not_distinct(&take(texts, &given, None)?, stored.column(0))?;
            same.extend(is_same.values().set_indices().map(|at| of_batch[at]));
        }
        let (mut batches, mut rest) = (found.rows(&same, &vector), same.iter());
        while let Some(stored) = batches.try_next().await? {
            for (at, key) in rest.by_ref().take(stored.num_rows()).enumerate() {
                picks[rows[*key] as usize] = match stored.column(0).is_valid(at) {
                    true => (sources.len(), at),
                    false => NULL,
                };
            }
            sources.push(stored.column(0).clone());
        }
        let unmerged = present.iter().filter(|key| found.address(**key).is_none());
        wanted.extend(
            unmerged
                .map(|key| rows[*key])
                .filter(|row| picks[*row as usize] == NULL),
        );
    }
    let sources: Vec<_> = sources.iter().map(AsRef::as_ref).collect();
    Ok(interleave(&sources, &picks)?)
}

/// The keys that have a row whose text may be the one with that `digest`.
fn with_same_digest(
    found: &FoundRows<'_>,
    text: &FieldRef,
    digest: impl Fn(usize) -> u32,
) -> Result<Vec<usize>> {
    let (mut by_level, mut keys) = (HashMap::new(), Vec::new());
    for (key, location) in found.locations.iter().enumerate() {
        let Some(Location(level, offset)) = *location else {
            continue;
        };
        let stored = match by_level.entry(level) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(match found.snapshot.source(level)? {
                RowStore::File(fragment) => found.reader.text_digests.get(&fragment, text),
                RowStore::Memory(_) => None,
            }),
        };
        let stored = stored
            .as_ref()
            .and_then(|stored| stored.0.get(offset as usize));
        if stored.is_none_or(|stored| *stored == digest(key)) {
            keys.push(key);
        }
    }
    Ok(keys)
}
