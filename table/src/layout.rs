//! The Arrow schemas of a table's rows in the log, the MemTables and the base table, and conversions
//! between them.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, FixedSizeListArray, GenericListArray, OffsetSizeTrait,
    RecordBatch, RecordBatchOptions, StructArray, new_null_array,
};
use arrow::buffer::BooleanBuffer;
use arrow::compute::cast;
use arrow::datatypes::{
    ArrowPrimitiveType, DataType, Field, FieldRef, Fields, Int64Type, Schema, SchemaRef, UInt64Type,
};
use lance::dataset::mem_wal::{
    arrow_schema_with_field_ids, relax_non_pk_nullability, schema_with_tombstone,
};
use lance_core::datatypes::{LANCE_FIELD_ID_KEY, Schema as LanceSchema};
use memwal_memtable::{Keys, MemTable};
use memwal_schema::{widens, wider_column};
use memwal_wal::Position;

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
        let columns = Schema::new(arrow_schema_with_field_ids(schema).fields);
        let key_indices = key.iter().map(|name| {
            let gone = |_| Error::Damaged(format!("the key column `{name}` is gone"));
            columns.index_of(name).map_err(gone)
        });
        let key_indices = key_indices.collect::<Result<Vec<_>>>()?;
        let nullable = relax_non_pk_nullability(&columns, key);
        let key: SchemaRef = columns.project(&key_indices)?.into();
        Ok(Self {
            plain: Schema::from(schema).into(),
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

    /// The table's columns as Lance's scans give them.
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

    pub(crate) fn has_wider_column_than(&self, earlier: &Self) -> bool {
        let is_wider = |now: &FieldRef| {
            let is_narrower =
                |then: &FieldRef| is_same(then, now) && wider_column(then, now).is_some();
            earlier.columns.fields().iter().any(is_narrower)
        };
        self.columns.fields().iter().any(is_wider)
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

/// Brings rows to `wanted`. Fields are matched by id where both have one, and otherwise by name.
pub fn conform(batch: &RecordBatch, wanted: &SchemaRef) -> Result<RecordBatch> {
    let columns = conform_columns(batch, wanted.fields())?;
    new_batch(wanted.clone(), columns, batch.num_rows())
}

/// Unlike [`RecordBatch::try_new`], this allows rows without columns.
pub(crate) fn new_batch(
    schema: SchemaRef,
    columns: Vec<ArrayRef>,
    rows: usize,
) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    RecordBatch::try_new_with_options(schema, columns, &options).map_err(Error::from)
}

/// One column of [`conform`]'s result. `None` if the rows lack it.
pub fn conform_column(batch: &RecordBatch, wanted: &Field) -> Result<Option<ArrayRef>> {
    let fields = batch.schema_ref().fields();
    match fields.iter().position(|field| is_same(field, wanted)) {
        Some(position) => conform_array(batch.column(position), wanted).map(Some),
        None => Ok(None),
    }
}

fn conform_columns(batch: &RecordBatch, wanted: &[FieldRef]) -> Result<Vec<ArrayRef>> {
    let fields = batch.schema_ref().fields();
    conform_members(fields, batch.columns(), wanted, batch.num_rows())
}

/// Picks the `wanted` fields from `arrays`. One that was added since is null, and one that was
/// dropped since is left out.
fn conform_members(
    fields: &Fields,
    arrays: &[ArrayRef],
    wanted: &[FieldRef],
    rows: usize,
) -> Result<Vec<ArrayRef>> {
    let pick = |(index, wanted): (usize, &FieldRef)| {
        let found = match fields.get(index) {
            Some(in_place) if is_same(in_place, wanted) => Some(index),
            _ => fields.iter().position(|field| is_same(field, wanted)),
        };
        match found {
            Some(found) => conform_array(&arrays[found], wanted),
            None => Ok(new_null_array(wanted.data_type(), rows)),
        }
    };
    wanted.iter().enumerate().map(pick).collect()
}

/// The id identifies a field across renames. A generation's `_tombstone` has an id that the base
/// table may give to a later column.
fn is_same(field: &Field, wanted: &Field) -> bool {
    match [field, wanted].map(|field| field.metadata().get(LANCE_FIELD_ID_KEY)) {
        [Some(id), Some(wanted_id)] => id == wanted_id && field.name() != TOMBSTONE,
        _ => field.name() == wanted.name(),
    }
}

fn conform_array(array: &ArrayRef, wanted: &Field) -> Result<ArrayRef> {
    use DataType::*;
    Ok(match (array.data_type(), wanted.data_type()) {
        (from, to) if from == to => array.clone(),
        (Struct(from), Struct(to)) => {
            let members = conform_members(from, array.as_struct().columns(), to, array.len())?;
            let nulls = array.nulls().cloned();
            Arc::new(StructArray::try_new(to.clone(), members, nulls)?)
        }
        (List(_), List(item)) => conform_list(array.as_list::<i32>(), item)?,
        (LargeList(_), LargeList(item)) => conform_list(array.as_list::<i64>(), item)?,
        (FixedSizeList(_, length), FixedSizeList(item, same)) if length == same => {
            let items = conform_array(array.as_fixed_size_list().values(), item)?;
            let (item, nulls) = (item.clone(), array.nulls().cloned());
            Arc::new(FixedSizeListArray::try_new(item, *length, items, nulls)?)
        }
        (FixedSizeList(own, _), List(item)) => {
            conform_list(cast(array, &List(own.clone()))?.as_list::<i32>(), item)?
        }
        (from, to) if from.equals_datatype(to) => cast(array, to)?,
        (from, to) if widens(from, to) => cast_wider(array, wanted)?,
        (from, to) => {
            let name = wanted.name();
            return Err(Error::Conflict(format!(
                "`{name}` is {to}, but these rows have {from}"
            )));
        }
    })
}

fn conform_list<O: OffsetSizeTrait>(
    list: &GenericListArray<O>,
    item: &FieldRef,
) -> Result<ArrayRef> {
    let items = conform_array(list.values(), item)?;
    let (offsets, nulls) = (list.offsets().clone(), list.nulls().cloned());
    let list = GenericListArray::try_new(item.clone(), offsets, items, nulls)?;
    Ok(Arc::new(list))
}

/// Fails rather than round an integer.
fn cast_wider(array: &ArrayRef, wanted: &Field) -> Result<ArrayRef> {
    let rounded = match (array.data_type(), wanted.data_type()) {
        (DataType::Int64, DataType::Float64) => first_rounded::<Int64Type>(array),
        (DataType::UInt64, DataType::Float64) => first_rounded::<UInt64Type>(array),
        _ => None,
    };
    match rounded {
        Some(number) => Err(Error::Conflict(format!(
            "`{}` holds {number}, which float64 would round",
            wanted.name()
        ))),
        None => Ok(cast(array, wanted.data_type())?),
    }
}

/// The first of these integers that a float64 cannot hold exactly.
fn first_rounded<T: ArrowPrimitiveType<Native: Into<i128>>>(array: &ArrayRef) -> Option<i128> {
    let numbers = array.as_primitive::<T>().iter().flatten();
    let is_rounded = |number: &i128| *number as f64 as i128 != *number;
    numbers.map(Into::<i128>::into).find(is_rounded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_schema_crate_knows_the_names_that_lance_uses() {
        assert_eq!(memwal_schema::FIELD_ID_KEY, LANCE_FIELD_ID_KEY);
        for name in memwal_schema::RESERVED_NAMES {
            assert!(name == TOMBSTONE || lance_core::is_system_column(name));
        }
    }
}
