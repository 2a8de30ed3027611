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

/// The pick of the one null in the first source.
const NULL: (usize, usize) = (0, 0);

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
    let mut kept = KeptVectors {
        column,
        texts,
        digests: digests_of(texts)?,
        sources: vec![new_null_array(column.vector.data_type(), 1)],
        picks: vec![NULL; texts.len()],
    };
    let keys_of = |rows: &[u32]| take_record_batch(keys, &UInt32Array::from(rows.to_vec()));
    let rows: Vec<_> = (0..texts.len() as u32)
        .filter(|row| texts.is_valid(*row as usize))
        .collect();
    let mut unmerged = Vec::new();
    if !rows.is_empty() {
        let newest = reader.find(&keys_of(&rows)?).await?;
        kept.take_from(&newest, &rows).await?;
        for (key, row) in rows.iter().enumerate() {
            let is_unmerged = newest.has_row(key) && newest.address(key).is_none();
            if is_unmerged && kept.picks[*row as usize] == NULL {
                unmerged.push(*row);
            }
        }
    }
    if !unmerged.is_empty() {
        let merged = reader.find_merged(&keys_of(&unmerged)?).await?;
        kept.take_from(&merged, &unmerged).await?;
    }
    let sources: Vec<_> = kept.sources.iter().map(AsRef::as_ref).collect();
    Ok(interleave(&sources, &kept.picks)?)
}

/// The vectors found so far for the rows of a write.
struct KeptVectors<'a> {
    column: &'a EmbeddedColumn,
    texts: &'a ArrayRef,
    digests: Vec<u32>,
    sources: Vec<ArrayRef>,
    /// For each row, the index of a source and a position in it.
    picks: Vec<(usize, usize)>,
}

impl KeptVectors<'_> {
    /// Picks the vectors of the found rows whose texts are unchanged. Key n of `found` is that of `rows[n]`.
    async fn take_from(&mut self, found: &FoundRows<'_>, rows: &[u32]) -> Result<()> {
        let alone = |field: &FieldRef| Arc::new(Schema::new([field.clone()]));
        let digest = |key: usize| self.digests[rows[key] as usize];
        let alike = with_same_digest(found, &self.column.text, digest)?;

        let mut batches = found.rows(&alike, &alone(&self.column.text));
        let (mut rest, mut same) = (&alike[..], Vec::new());
        while let Some(stored) = batches.try_next().await? {
            let of_batch = rest.split_off(..stored.num_rows()).unwrap_or_default();
            let given: UInt32Array = of_batch.iter().map(|key| rows[*key]).collect();
            let is_same = not_distinct(&take(self.texts, &given, None)?, stored.column(0))?;
            same.extend(is_same.values().set_indices().map(|at| of_batch[at]));
        }

        let mut batches = found.rows(&same, &alone(&self.column.vector));
        let mut rest = same.iter();
        while let Some(stored) = batches.try_next().await? {
            for (at, key) in rest.by_ref().take(stored.num_rows()).enumerate() {
                if stored.column(0).is_valid(at) {
                    self.picks[rows[*key] as usize] = (self.sources.len(), at);
                }
            }
            self.sources.push(stored.column(0).clone());
        }
        Ok(())
    }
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
