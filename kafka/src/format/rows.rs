//! Builds the rows of some messages, for a table whose columns stay as they are.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, StructArray};
use arrow::compute::interleave_record_batch;
use arrow::datatypes::{Field, Fields, Schema, SchemaRef};
use memwal_decode::{
    Error as DecodeError, KEPT_COLUMN, Problem, RowsBuilder, Target, UnknownFields, Value,
    kept_flag,
};
use memwal_ingest::{LiveTable, Op, Result, is_partial, target};
use memwal_schema::with_type_at;
use memwal_table::Base;

use super::debezium::ambiguities::{Ambiguity, Check, Test};
use super::message::{Change, KeyChange, Message};
use super::reader::Reader;

/// Bounds the padding in a batch that also has upserts, where each delete is a whole row of nulls.
const MAX_NULL_BYTES: usize = 8 << 20;
/// Each check reads a stored cell, which may be large.
const MAX_CHECKS: usize = 2048;
/// Dead letters store this, and a replay knows them by it, so its words must not change.
pub(crate) const NO_DEPARTURE: &str = "the row's key has changed, and the delete that has its large values has not come; with `REPLICA IDENTITY FULL` on the source's table, none is needed";
const UPSERTS: usize = 0;
const DELETES: usize = 1;
const ARRIVAL: usize = 2;

pub(crate) struct Builder<'a> {
    pub(crate) reader: &'a Reader<'a>,
    pub(crate) table: &'a LiveTable,
    pub(crate) base: &'a Base,
    pub(crate) unknown_fields: UnknownFields,
}

/// What the first `taken` messages become.
pub(crate) struct Built {
    pub(crate) taken: usize,
    /// In the stored form and perhaps partial, or only deletes.
    pub(crate) rows: RecordBatch,
    /// The index of each row's message.
    pub(crate) good: Vec<usize>,
    pub(crate) bad: Vec<(usize, String)>,
    pub(crate) checks: Vec<Check>,
}

/// The rows so far, as upserts and deletes, and the order in which they came.
struct Rows {
    builders: [(RowsBuilder, usize); 2],
    order: Vec<(usize, usize)>,
    checks: Vec<Check>,
}

impl<'a> Builder<'a> {
    /// `arrival` is the saved old row, if the first message is the create of a change of key.
    pub(crate) fn build(
        &self,
        messages: &[Message<'a>],
        arrival: Option<&RecordBatch>,
    ) -> Result<Built> {
        let columns = self.base.layout().columns();
        let builders = [
            (self.builder_for(Op::Upsert, columns)?, 0),
            (self.builder_for(Op::Delete, columns)?, 0),
        ];
        let mut rows = Rows {
            builders,
            order: Vec::with_capacity(messages.len()),
            checks: Vec::new(),
        };
        let mut built = Built {
            taken: messages.len(),
            rows: RecordBatch::new_empty(self.base.layout().stored().clone()),
            good: Vec::new(),
            bad: Vec::new(),
            checks: Vec::new(),
        };
        for (index, message) in messages.iter().enumerate() {
            let change = match self.reader.read(message) {
                Ok(change) if index > 0 && self.must_come_first(&rows, &change) => {
                    built.taken = index;
                    break;
                }
                Ok(change) if arrival.is_none() && needs_arrival(message, &change) => {
                    Err(NO_DEPARTURE.into())
                }
                other => other,
            };
            let problem = match change.map(|change| self.add(&mut rows, change)) {
                Ok(Ok(problem)) => problem.map(|problem| problem.to_string()),
                Ok(Err(DecodeError::TooLarge(reason))) if messages.len() == 1 => {
                    built.bad.push((index, reason));
                    return Ok(built);
                }
                Ok(Err(narrow @ DecodeError::TooNarrow { .. })) => {
                    match self.problems_with(columns, &[*message])?.pop() {
                        Some((_, problem)) => Some(problem),
                        None if index == 0 => return Err(narrow.into()),
                        // Apply the earlier rows first, since they affect whether the column can widen.
                        None => {
                            built.taken = index;
                            break;
                        }
                    }
                }
                Ok(Err(error)) => return Err(error.into()),
                Err(reason) => Some(reason),
            };
            if index == 0
                && arrival.is_some_and(|row| row.num_rows() > 0)
                && rows.order.last() == Some(&(UPSERTS, 0))
            {
                rows.order.insert(rows.order.len() - 1, (ARRIVAL, 0));
                rows.checks.iter_mut().for_each(|check| check.row += 1);
            }
            built.good.resize(rows.order.len(), index);
            built.bad.extend(problem.map(|reason| (index, reason)));
        }
        built.checks = std::mem::take(&mut rows.checks);
        built.rows = self.finish(rows, arrival)?;
        Ok(built)
    }

    /// Whether the change must start a new batch: it must see the earlier rows applied, or this batch is full.
    fn must_come_first(&self, rows: &Rows, change: &Change<'_>) -> bool {
        let [(_, upserts), (_, deletes)] = rows.builders;
        let is_mixed = deletes > 0 && (upserts > 0 || change.upsert.is_some());
        change.interruption.is_some()
            || change.position.is_some()
            || rows.checks.len() >= MAX_CHECKS
            || (is_mixed && deletes * self.base.layout().null_row_bytes() > MAX_NULL_BYTES)
    }

    /// The messages that would be bad even if the table had these columns, or wider ones.
    pub(crate) fn problems_with(
        &self,
        columns: &SchemaRef,
        messages: &[Message<'a>],
    ) -> Result<Vec<(usize, String)>> {
        problems(self.reader, columns, messages, |columns| {
            self.builder_for(Op::Upsert, columns)
        })
    }

    /// Reads only these columns of a row.
    fn builder_of(&self, columns: SchemaRef) -> RowsBuilder {
        let target = Target::new(columns, UnknownFields::Ignore, self.reader.limits);
        RowsBuilder::new(&target.with_options(&self.reader.decoding.text_formats.0))
    }

    fn builder_for(&self, op: Op, columns: &SchemaRef) -> Result<RowsBuilder> {
        let sequence = self.base.sequence()?.map(|column| column.name());
        let target = self
            .reader
            .target(op, columns, sequence, self.unknown_fields);
        Ok(RowsBuilder::new(&self.table.widening(self.base, target)))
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
        rows.order
            .extend(added[DELETES].into_iter().chain(added[UPSERTS]));
        if self.base.layout().is_keyed() {
            for ambiguity in change.ambiguities {
                rows.checks
                    .extend(self.check(rows.order.len() - 1, ambiguity));
            }
        }
        Ok(None)
    }

    /// `None` if the table lacks the column to check, or the value does not fit that column.
    fn check(&self, row: usize, ambiguity: Ambiguity<'_>) -> Option<Check> {
        let name = match &ambiguity {
            Ambiguity::Kept(_) => self.base.settings().key.first()?.as_str(),
            Ambiguity::Null(name)
            | Ambiguity::SourceKey((name, _))
            | Ambiguity::Sequence((name, _)) => name,
        };
        let column = self.base.layout().nullable().fields().find(name)?.1.clone();
        let cell = |field| {
            let mut builder = self.builder_of(Schema::new([column.clone()]).into());
            builder.push(&Value::Object(vec![field])).ok()?;
            let cells = builder.finish().ok()?;
            (cells.num_rows() == 1).then(|| cells.column(0).clone())
        };
        let test = match ambiguity {
            Ambiguity::Kept(name) => Test::Exists(name),
            Ambiguity::Null(_) => Test::IsSmall,
            Ambiguity::SourceKey(field) => Test::Equals(cell(field)?),
            Ambiguity::Sequence(field) => Test::AtMost(cell(field)?),
        };
        Some(Check { row, column, test })
    }

    fn finish(&self, rows: Rows, arrival: Option<&RecordBatch>) -> Result<RecordBatch> {
        let layout = self.base.layout();
        let [(upserts, upsert_count), (deletes, delete_count)] = rows.builders;
        if upsert_count == 0 && delete_count > 0 && rows.order.len() == delete_count {
            return Ok(memwal_table::to_deletes(self.base, &deletes.finish()?)?);
        }
        let upserts = upserts.finish()?;
        let mut sources = vec![
            layout.to_stored(&upserts)?,
            layout.to_whole_deletes(&deletes.finish()?)?,
        ];
        if let Some(row) = arrival.filter(|_| rows.order.contains(&(ARRIVAL, 0))) {
            let mut columns = layout.to_stored(row)?.columns().to_vec();
            for name in &self.base.settings().key {
                let position = layout.stored().index_of(name)?;
                columns[position] = sources[UPSERTS].column(position).slice(0, 1);
            }
            sources.push(RecordBatch::try_new(layout.stored().clone(), columns)?);
        }
        let is_only_upserts = rows.order.len() == upsert_count
            && rows.order.iter().all(|(source, _)| *source == UPSERTS);
        let stored = match is_only_upserts {
            true => sources.swap_remove(UPSERTS),
            false => interleave_record_batch(&sources.iter().collect::<Vec<_>>(), &rows.order)?,
        };
        if !is_partial(&upserts) {
            return Ok(stored);
        }
        let kept = upserts[KEPT_COLUMN].as_struct();
        with_kept_cells(stored, layout.nullable().fields(), kept, &rows.order)
    }
}

impl Reader<'_> {
    pub(crate) fn target(
        &self,
        op: Op,
        columns: &SchemaRef,
        sequence: Option<&String>,
        unknown_fields: UnknownFields,
    ) -> Target {
        let key: Vec<_> = self.key.iter().map(|column| column.name.clone()).collect();
        let mut target = target(op, columns, &key, sequence, unknown_fields, self.limits);
        if op == Op::Upsert && self.decoding.format.is_debezium() && !key.is_empty() {
            target = target.partial(&key, false);
        }
        target.with_options(&self.decoding.text_formats.0)
    }
}

/// The messages that these columns cannot hold, even if they widen as far as `builder` lets them.
pub(crate) fn problems<'a>(
    reader: &Reader<'a>,
    columns: &SchemaRef,
    messages: &[Message<'a>],
    builder: impl Fn(&SchemaRef) -> Result<RowsBuilder>,
) -> Result<Vec<(usize, String)>> {
    let (mut columns, mut problems) = (columns.clone(), Vec::new());
    let (mut rows, mut is_empty) = (builder(&columns)?, true);
    for (index, message) in messages.iter().enumerate() {
        let problem = loop {
            let pushed = match reader.read(message) {
                Ok(change) => change.upsert.map_or(Ok(None), |row| rows.push(&row)),
                Err(reason) => break Some(reason),
            };
            match pushed {
                Err(DecodeError::TooNarrow { path, to }) => {
                    columns = with_type_at(&columns, &path, &to).into()
                }
                Err(DecodeError::TooLarge(reason)) if is_empty => {
                    rows = builder(&columns)?;
                    break Some(reason);
                }
                Err(DecodeError::TooLarge(_)) => {}
                pushed => break pushed?.map(|problem| problem.to_string()),
            }
            (rows, is_empty) = (builder(&columns)?, true);
        };
        is_empty &= problem.is_some();
        problems.extend(problem.map(|problem| (index, problem)));
    }
    Ok(problems)
}

/// Whether this is the create of a change of key, and may lack a value that only the old row has.
fn needs_arrival(message: &Message<'_>, change: &Change<'_>) -> bool {
    let is_overdue = message.key_change == KeyChange::Overdue;
    change.position.is_some()
        && (change.kept_cells().next().is_some() || (is_overdue && !change.ambiguities.is_empty()))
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
        let field = kept_flag(column);
        (Arc::new(field), Arc::new(flags) as ArrayRef)
    };
    let flags = StructArray::from(columns.iter().map(flags_of).collect::<Vec<_>>());
    let keeps_none = |flags: &ArrayRef| flags.as_boolean().true_count() == 0;
    if flags.columns().iter().all(keeps_none) {
        return Ok(stored);
    }
    let mut fields = stored.schema_ref().fields().to_vec();
    let mut cells = stored.columns().to_vec();
    fields.push(Field::new_struct(KEPT_COLUMN, flags.fields().clone(), false).into());
    cells.push(Arc::new(flags));
    Ok(RecordBatch::try_new(Schema::new(fields).into(), cells)?)
}
