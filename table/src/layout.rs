//! The Arrow schemas of a table's rows in the log, the MemTables and the base table, and conversions
//! between them.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use lance::dataset::mem_wal::{relax_non_pk_nullability, schema_with_tombstone};
use lance_core::datatypes::Schema as LanceSchema;
use memwal_memtable::{Keys, MemTable};
use memwal_schema::{contains, is_blob, is_converted, type_name, wider_column};
use memwal_wal::Position;

use crate::conform::{conform, conform_columns, is_same};
use crate::lance_schema::{columns_of, plain_columns_of};
use crate::{Error, Result};

pub(crate) use lance::dataset::mem_wal::TOMBSTONE;

/// The Arrow schemas of one version of a table. All but the plain one carry Lance's field ids.
#[derive(Debug)]
pub struct Layout {
    plain: SchemaRef,
    columns: SchemaRef,
    key: SchemaRef,
    nullable: SchemaRef,
    stored: SchemaRef,
    key_only: SchemaRef,
    key_indices: Vec<usize>,
}

impl Layout {
    pub(crate) fn new(schema: &LanceSchema, key: &[String]) -> Result<Self> {
        let columns = columns_of(schema);
        let key_indices = key.iter().map(|name| {
            let gone = |_| Error::Damaged(format!("the key column `{name}` is gone"));
            columns.index_of(name).map_err(gone)
        });
        let key_indices = key_indices.collect::<Result<Vec<_>>>()?;
        let nullable = relax_non_pk_nullability(&columns, key);
        let key: SchemaRef = columns.project(&key_indices)?.into();
        Ok(Self {
            plain: plain_columns_of(schema).into(),
            key_only: schema_with_tombstone(&key),
            key,
            stored: schema_with_tombstone(&nullable),
            nullable,
            columns: columns.into(),
            key_indices,
        })
    }

    /// The table's columns.
    pub fn columns(&self) -> &SchemaRef {
        &self.columns
    }

    pub fn column_names(&self) -> impl Iterator<Item = &String> {
        self.columns().fields().iter().map(|field| field.name())
    }

    /// The table's columns as readers see them.
    pub fn plain(&self) -> &SchemaRef {
        &self.plain
    }

    /// The key columns, in key order. An append-only table has none.
    pub fn key(&self) -> &SchemaRef {
        &self.key
    }

    /// Rows in the log, a MemTable or a generation: the columns, then `_tombstone`. A delete is a
    /// row with only its key and `_tombstone` set, so all other columns are nullable here.
    pub fn stored(&self) -> &SchemaRef {
        &self.stored
    }

    /// The stored form without `_tombstone`.
    pub fn nullable(&self) -> &SchemaRef {
        &self.nullable
    }

    /// The stored form as a log entry declares it.
    ///
    /// Lance's replay refuses an entry with schema metadata of ours if the fields are exactly its
    /// own, but rebuilds the batches if they differ at all. So `_tombstone` gets a label here.
    pub fn logged(&self) -> Schema {
        let label = [("memwal:entry".to_owned(), "1".to_owned())];
        let tombstone = Field::new(TOMBSTONE, DataType::Boolean, false).with_metadata(label.into());
        let columns = self.nullable.fields().iter().cloned();
        Schema::new(columns.chain([tombstone.into()]).collect::<Fields>())
    }

    pub fn is_keyed(&self) -> bool {
        !self.key_indices.is_empty()
    }

    /// Brings rows of this or an earlier version of the table to the stored form.
    pub fn to_stored(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        if Arc::ptr_eq(batch.schema_ref(), &self.stored) {
            return Ok(batch.clone());
        }
        self.with_tombstones(batch, false)
    }

    /// The stored rows that delete these keys.
    pub fn to_whole_deletes(&self, keys: &RecordBatch) -> Result<RecordBatch> {
        self.with_tombstones(keys, true)
    }

    /// Deletes that have only their key and `_tombstone`. See [`crate::slim_deletes`].
    pub(crate) fn to_slim_deletes(&self, rows: &RecordBatch) -> Result<RecordBatch> {
        let mut columns = conform_columns(rows, self.key.fields())?;
        columns.push(all_true(rows.num_rows()));
        Ok(RecordBatch::try_new(self.key_only.clone(), columns)?)
    }

    /// Like [`Self::to_stored`], but slim deletes stay as they are.
    pub fn to_stored_or_slim(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        match self.is_slim(batch) {
            true => self.to_slim_deletes(batch),
            false => self.to_stored(batch),
        }
    }

    pub(crate) fn is_slim(&self, batch: &RecordBatch) -> bool {
        let only_deletes = |flags: &BooleanArray| flags.true_count() == flags.len();
        self.is_keyed()
            && batch.num_rows() > 0
            && batch.num_columns() == self.key_only.fields().len()
            && tombstones(batch).is_some_and(only_deletes)
    }

    /// Brings stored rows, none of them a delete, to the base table's form.
    pub fn to_base(&self, stored: &RecordBatch) -> Result<RecordBatch> {
        conform(stored, &self.columns)
    }

    pub fn has_blobs(&self) -> bool {
        self.columns
            .fields()
            .iter()
            .any(|column| contains(column, is_blob))
    }

    pub(crate) fn has_retyped_column_since(&self, earlier: &Self) -> bool {
        let is_retyped = |now: &FieldRef| {
            let differs = |then: &FieldRef| {
                wider_column(then, now).is_some()
                    || (contains(now, is_converted) && type_name(then) != type_name(now))
            };
            earlier
                .columns
                .fields()
                .iter()
                .any(|then| is_same(then, now) && differs(then))
        };
        self.columns.fields().iter().any(is_retyped)
    }

    pub(crate) fn key_columns(&self, stored: &RecordBatch) -> Vec<ArrayRef> {
        if Arc::ptr_eq(stored.schema_ref(), &self.key_only) {
            return stored.columns()[..self.key_indices.len()].to_vec();
        }
        let indices = self.key_indices.iter();
        indices.map(|index| stored.column(*index).clone()).collect()
    }

    /// Adds the rows of the log entry at `position` to a MemTable.
    pub fn insert(
        &self,
        memtable: &mut MemTable,
        position: Position,
        batches: &[RecordBatch],
    ) -> Result<()> {
        for batch in batches.iter().filter(|batch| batch.num_rows() > 0) {
            let stored = self.to_stored_or_slim(batch)?;
            let keys = self
                .is_keyed()
                .then(|| Keys::new(&self.key_columns(&stored)));
            memtable.insert(stored, keys.transpose()?);
        }
        memtable.set_last_entry(position.0);
        Ok(())
    }

    fn with_tombstones(&self, batch: &RecordBatch, default: bool) -> Result<RecordBatch> {
        let mut columns = conform_columns(batch, self.nullable.fields())?;
        let rows = batch.num_rows();
        columns.push(match batch.column_by_name(TOMBSTONE) {
            Some(tombstones) => tombstones.clone(),
            None if default => all_true(rows),
            None => Arc::new(BooleanArray::from(BooleanBuffer::new_unset(rows))),
        });
        Ok(RecordBatch::try_new(self.stored.clone(), columns)?)
    }
}

/// Which rows are deletes, if the batch says.
pub fn tombstones(batch: &RecordBatch) -> Option<&BooleanArray> {
    batch.column_by_name(TOMBSTONE)?.as_boolean_opt()
}

pub(crate) fn all_true(rows: usize) -> ArrayRef {
    Arc::new(BooleanArray::from(BooleanBuffer::new_set(rows)))
}

#[cfg(test)]
mod tests {
    use lance_core::datatypes::LANCE_FIELD_ID_KEY;

    use super::*;

    #[test]
    fn the_schema_crate_knows_the_names_that_lance_uses() {
        assert_eq!(memwal_schema::FIELD_ID_KEY, LANCE_FIELD_ID_KEY);
        for name in memwal_schema::RESERVED_NAMES {
            assert!(name == TOMBSTONE || lance_core::is_system_column(name));
        }
    }
}
