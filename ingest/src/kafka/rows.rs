//! Builds the rows of some messages, for a table whose columns stay as they are.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, StructArray};
use arrow::compute::interleave_record_batch;
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use futures::TryStreamExt;
use memwal_decode::{
    Error as DecodeError, KEPT_COLUMN, Problem, RowsBuilder, UnknownFields, Value,
};
use memwal_memtable::batch_bytes;
use memwal_table::{Base, conform, with_type_at};
use parking_lot::Mutex;

use super::convert::Converted;
use super::message::{Change, Message, Reader};
use crate::resolve::is_partial;
use crate::{Error, LiveTable, Op, Result, fit};

const MAX_DEPARTED_BYTES: usize = 16 << 20;
const UPSERTS: usize = 0;
const DELETES: usize = 1;

/// The last rows that left their keys, each with the position of its event.
///
/// Debezium sends a change of key as a delete and a create, and the create lacks the large values that
/// did not change. By then only this has them.
#[derive(Debug, Default)]
pub(super) struct Departed(Mutex<VecDeque<(String, RecordBatch)>>);

pub(super) struct Builder<'a> {
    pub(super) reader: &'a Reader<'a>,
    pub(super) table: &'a LiveTable,
    pub(super) base: &'a Base,
    pub(super) unknown_fields: UnknownFields,
    pub(super) departed: &'a Departed,
}

/// The rows so far, as upserts and deletes, and the order in which they came.
struct Rows {
    builders: [(RowsBuilder, usize); 2],
    order: Vec<(usize, usize)>,
    /// Departed rows, each with the upsert whose key it takes. The nth is source `2 + n` in `order`.
    arrivals: Vec<(RecordBatch, usize)>,
}

impl<'a> Builder<'a> {
    /// Such a delete comes first among its messages, so all that came before it is applied.
    pub(super) async fn keep_departing_row(&self, first: Option<&Message<'a>>) -> Result<()> {
        let change = first
            .filter(|message| message.leaves_key)
            .and_then(|message| self.reader.read(message).ok());
        let Some(Change {
            delete: Some(key),
            position: Some(position),
            ..
        }) = change
        else {
            return Ok(());
        };
        let mut keys = self.rows_builder(Op::Delete)?;
        if !matches!(keys.push(&key), Ok(None)) {
            return Ok(());
        }
        let keys = conform(&keys.finish()?, self.base.layout().key())?;
        let reader = self.table.reader();
        reader
            .catch_up(Some(&keys))
            .await
            .map_err(memwal_table::Error::from)?;
        let found = reader
            .find(&keys)
            .await
            .map_err(memwal_table::Error::from)?;
        let row = found
            .rows(&[0], self.base.layout().nullable())
            .try_next()
            .await
            .map_err(memwal_table::Error::from)?;
        if let Some(row) = row.filter(|row| row.num_rows() > 0) {
            let mut departed = self.departed.0.lock();
            departed.truncate(63);
            departed.push_front((position, row));
            while departed.len() > 1
                && departed
                    .iter()
                    .map(|(_, row)| batch_bytes(row))
                    .sum::<usize>()
                    > MAX_DEPARTED_BYTES
            {
                departed.pop_back();
            }
        }
        Ok(())
    }

    pub(super) fn build(&self, messages: &[Message<'a>]) -> Result<(RecordBatch, Converted)> {
        let builders = [
            (self.rows_builder(Op::Upsert)?, 0),
            (self.rows_builder(Op::Delete)?, 0),
        ];
        let mut rows = Rows {
            builders,
            order: Vec::with_capacity(messages.len()),
            arrivals: Vec::new(),
        };
        let mut converted = Converted {
            taken: messages.len(),
            ..Converted::default()
        };
        for (index, message) in messages.iter().enumerate() {
            let change = self.reader.read(message);
            let is_truncate = change.as_ref().is_ok_and(|change| change.is_truncate);
            if index > 0 && (is_truncate || (message.leaves_key && message.value.is_some())) {
                converted.taken = index;
                break;
            }
            if is_truncate {
                return Err(truncated(message));
            }
            let problem = match change.map(|change| self.add(&mut rows, change)) {
                Ok(Ok(problem)) => problem.map(|problem| problem.to_string()),
                Ok(Err(DecodeError::TooLarge(reason))) if messages.len() == 1 => {
                    converted.bad.push((index, reason));
                    return Ok((
                        RecordBatch::new_empty(self.base.layout().stored().clone()),
                        converted,
                    ));
                }
                Ok(Err(narrow @ DecodeError::TooNarrow { .. })) => {
                    match self.problem_once_widened(message)? {
                        Some(problem) => Some(problem.to_string()),
                        None if index == 0 => return Err(narrow.into()),
                        // The rows so far have a say in whether the column can widen.
                        None => {
                            converted.taken = index;
                            break;
                        }
                    }
                }
                Ok(Err(error)) => return Err(error.into()),
                Err(reason) => Some(reason),
            };
            converted.good.resize(rows.order.len(), index);
            converted.bad.extend(problem.map(|reason| (index, reason)));
        }
        Ok((self.finish(rows)?, converted))
    }

    /// A message that is bad anyway must not change the table.
    fn problem_once_widened(&self, message: &Message<'a>) -> Result<Option<Problem>> {
        let mut columns = self.base.layout().columns().clone();
        while let Ok(Change {
            upsert: Some(row), ..
        }) = self.reader.read(message)
        {
            match self.builder_for(Op::Upsert, &columns)?.push(&row) {
                Err(DecodeError::TooNarrow { path, to }) => {
                    columns = with_type_at(&columns, &path, &to).into()
                }
                pushed => return Ok(pushed?),
            }
        }
        Ok(None)
    }

    fn rows_builder(&self, op: Op) -> Result<RowsBuilder> {
        self.builder_for(op, self.base.layout().columns())
    }

    fn builder_for(&self, op: Op, columns: &SchemaRef) -> Result<RowsBuilder> {
        let (settings, source) = (self.base.settings(), self.reader.settings);
        let sequence = self.base.sequence()?.map(|column| column.name());
        let mut target = fit::target(
            op,
            columns,
            &settings.key,
            sequence,
            self.unknown_fields,
            self.reader.limits,
        );
        if op == Op::Upsert && source.format.is_debezium() && self.base.layout().is_keyed() {
            target = target.partial(&settings.key, false);
        }
        Ok(RowsBuilder::new(
            &self
                .table
                .widening(self.base, target)
                .with_options(&source.spellings),
        ))
    }

    /// Adds all the rows of a change, or none.
    fn add(
        &self,
        rows: &mut Rows,
        change: Change<'_>,
    ) -> std::result::Result<Option<Problem>, DecodeError> {
        let mut added = [None; 2];
        for (kind, row) in [(DELETES, &change.delete), (UPSERTS, &change.upsert)] {
            let Some(row): &Option<Value<'_>> = row else {
                continue;
            };
            let (builder, count) = &mut rows.builders[kind];
            if let Some(problem) = builder.push(row)? {
                return Ok(Some(problem));
            }
            added[kind] = Some((kind, *count));
            *count += 1;
        }
        rows.order.extend(added[DELETES]);
        if let (Some((_, upsert)), Some(position)) = (added[UPSERTS], &change.position)
            && let Some((_, row)) = self
                .departed
                .0
                .lock()
                .iter()
                .find(|(departed, _)| departed == position)
        {
            rows.order
                .push((rows.builders.len() + rows.arrivals.len(), 0));
            rows.arrivals.push((row.clone(), upsert));
        }
        rows.order.extend(added[UPSERTS]);
        Ok(None)
    }

    fn finish(&self, rows: Rows) -> Result<RecordBatch> {
        let (layout, [(upserts, upsert_count), (deletes, _)]) = (self.base.layout(), rows.builders);
        let upserts = upserts.finish()?;
        let mut sources = vec![
            layout.to_stored(&upserts)?,
            layout.to_deletes(&deletes.finish()?)?,
        ];
        for (row, upsert) in &rows.arrivals {
            let mut columns = layout.to_stored(row)?.columns().to_vec();
            for name in &self.base.settings().key {
                let position = layout.stored().index_of(name)?;
                columns[position] = sources[UPSERTS].column(position).slice(*upsert, 1);
            }
            sources.push(RecordBatch::try_new(layout.stored().clone(), columns)?);
        }
        let stored = match rows.order.len() == upsert_count
            && rows.order.iter().all(|(source, _)| *source == UPSERTS)
        {
            true => sources.swap_remove(UPSERTS),
            false => interleave_record_batch(&sources.iter().collect::<Vec<_>>(), &rows.order)?,
        };
        if !is_partial(&upserts) {
            return Ok(stored);
        }
        with_kept_cells(
            stored,
            layout.nullable().fields(),
            upserts[KEPT_COLUMN].as_struct(),
            &rows.order,
        )
    }
}

/// Makes the rows partial if any upsert among them keeps a cell. `kept` has the upserts' flags.
fn with_kept_cells(
    stored: RecordBatch,
    columns: &Fields,
    kept: &StructArray,
    order: &[(usize, usize)],
) -> Result<RecordBatch> {
    let flags_of = |column: &Arc<Field>| {
        let given = kept.column_by_name(column.name()).map(AsArray::as_boolean);
        let is_kept = |(source, row): &(usize, usize)| {
            *source == UPSERTS && given.is_none_or(|flags| flags.value(*row))
        };
        let flags: BooleanArray = order.iter().map(is_kept).collect();
        (
            Arc::new(column.as_ref().clone().with_data_type(DataType::Boolean)),
            Arc::new(flags) as ArrayRef,
        )
    };
    let flags = StructArray::from(columns.iter().map(flags_of).collect::<Vec<_>>());
    if flags
        .columns()
        .iter()
        .all(|flags| flags.as_boolean().true_count() == 0)
    {
        return Ok(stored);
    }
    let (mut fields, mut cells) = (
        stored.schema_ref().fields().to_vec(),
        stored.columns().to_vec(),
    );
    fields.push(Field::new_struct(KEPT_COLUMN, flags.fields().clone(), false).into());
    cells.push(Arc::new(flags));
    Ok(RecordBatch::try_new(Schema::new(fields).into(), cells)?)
}

fn truncated(message: &Message<'_>) -> Error {
    let Message {
        topic,
        partition,
        offset,
        ..
    } = message;
    Error::Halted(format!(
        "topic `{topic}`, partition {partition}, offset {offset}: the source's table was truncated; to keep the rows and go on, set `on_truncate = \"ignore\"`; to follow it, delete them and reset the source past this record"
    ))
}
