//! Reads a Debezium change event as a delete, an upsert or both. There is no I/O in this file.

pub(crate) mod ambiguities;
pub(crate) mod departures;
mod event;
mod key;
pub(crate) mod lineage;
mod mongodb;
pub(crate) mod position;

use std::borrow::Cow;
use std::ops::Deref;

use arrow::datatypes::{DataType, TimeUnit};
use memwal_decode::{ConnectRow, Value, finite_date, spelled_infinity};

use super::convert::held_type;
use super::message::{Change, Fields, Interruption, KeyChange, Message};
use super::reader::Reader;
use crate::config::OnTruncate;
use ambiguities::Ambiguity;
use event::{Event, Op, field};
use key::{SourceKey, is_same};
use position::SourcePosition;

pub(crate) use event::{DELETED, position_of};
pub(crate) use key::key_columns;

const NO_KEY: &str = "neither the message's key nor `before` has the table's key; the source's table needs `REPLICA IDENTITY FULL`";
/// Stands in the lineage for a key that is no object, and is not the table's key either.
const OTHER_FIELD: &str = "another field";

pub(super) struct DebeziumReader<'r, 'a>(pub(super) &'r Reader<'a>);

impl<'a> Deref for DebeziumReader<'_, 'a> {
    type Target = Reader<'a>;

    fn deref(&self) -> &Reader<'a> {
        self.0
    }
}

impl<'a> DebeziumReader<'_, 'a> {
    pub(super) fn read(&self, message: &Message<'a>) -> Result<Change<'a>, String> {
        // Only a delete depends on a key that can be read.
        let (mut key, mut unreadable) = match SourceKey::read(self, message) {
            Ok(key) => (key, None),
            Err(reason) => (SourceKey::None, Some(reason)),
        };
        let mut event = Event::read(self, message, &key)?;
        if event
            .as_ref()
            .is_some_and(|event| self.is_truncated(event, message.topic))
        {
            return Ok(Change::default());
        }
        if let Err(reason) = self.adapt_key(&mut key, &mut event, message.topic) {
            (key, unreadable) = (
                SourceKey::None,
                Some(format!("the message's key: {reason}")),
            );
        }
        if let Some(reason) =
            unreadable.filter(|_| event.as_ref().is_none_or(|event| event.op == Op::Delete))
        {
            return Err(reason);
        }
        let mut change = match &mut event {
            Some(event) => self.read_event(message, event, &key)?,
            None => self.read_tombstone(message, &key),
        };
        let source = event.as_ref().map_or(&Value::Null, Event::source);
        let origin = self.lineage.and_then(|lineage| match &key {
            SourceKey::Fields(key) => lineage.lacks(
                message.topic,
                source,
                key.fields.iter().map(|(name, _)| &**name),
            ),
            SourceKey::Scalar(key) => lineage.lacks(
                message.topic,
                source,
                self.name_of(key, &change).into_iter(),
            ),
            SourceKey::None => lineage.lacks(message.topic, source, None.into_iter()),
        });
        change.interruption = origin.map(Interruption::NewOrigin).or(change.interruption);
        Ok(change)
    }

    /// Whether the message is an event from before the latest truncate of its source table.
    pub(super) fn precedes_truncate(&self, message: &Message<'a>) -> bool {
        let event = Event::read(self, message, &SourceKey::None).ok().flatten();
        event.is_some_and(|event| self.is_truncated(&event, message.topic))
    }

    fn is_truncated(&self, event: &Event<'a>, topic: &str) -> bool {
        self.truncated_at
            .is_some_and(|truncate| SourcePosition::of(&event.envelope).is_at_or_before(&truncate))
            && self
                .lineage
                .is_none_or(|lineage| lineage.is_first(topic, event.source()))
    }

    /// Gives the key's fields the names and types of their columns.
    fn adapt_key(
        &self,
        key: &mut SourceKey<'a>,
        event: &mut Option<Event<'a>>,
        topic: &str,
    ) -> Result<(), String> {
        let SourceKey::Fields(key) = key else {
            return Ok(());
        };
        if mongodb::adapt_key(self, &mut key.fields, event.as_ref(), topic)? {
            // A document's own `_id` is in another dialect of JSON than its key.
            let rows = event
                .iter_mut()
                .flat_map(|event| [&mut event.before, &mut event.after]);
            for (name, value) in rows.flatten().flat_map(|row| &mut row.fields) {
                if name == mongodb::ID {
                    *value = key.fields[0].1.clone();
                }
            }
        }
        if let Some(projection) = &self.decoding.projection {
            projection.rename_key(&mut key.fields);
        }
        self.apply_table_types(key)
    }

    /// The column that a key which is no object stands for. Only an upsert shows that.
    fn name_of(&self, key: &Value<'a>, change: &Change<'a>) -> Option<&'a str> {
        Some(match (self.key, change.upsert.as_ref()?) {
            ([column], row) if is_same(key, row.member(&column.name)) => &column.name,
            _ => OTHER_FIELD,
        })
    }

    /// The fields of the message's key, as far as they are known.
    fn key_fields(&self, message: &Message<'a>, key: &SourceKey<'a>) -> Fields<'a> {
        let is_other = || {
            self.lineage
                .is_some_and(|lineage| lineage.has_key(message.topic, OTHER_FIELD))
        };
        match (key, self.key) {
            (SourceKey::Fields(key), _) => key.fields.clone(),
            (SourceKey::Scalar(value), [column]) if !is_other() => {
                vec![(column.name.as_str().into(), value.clone())]
            }
            _ => Fields::new(),
        }
    }

    /// A tombstone follows its delete event, so one that lacks the table's key can be skipped.
    fn read_tombstone(&self, message: &Message<'a>, key: &SourceKey<'a>) -> Change<'a> {
        Change {
            delete: self
                .only_key(&self.key_fields(message, key))
                .map(Value::Object),
            ..Change::default()
        }
    }

    fn read_event(
        &self,
        message: &Message<'a>,
        event: &mut Event<'a>,
        key: &SourceKey<'a>,
    ) -> Result<Change<'a>, String> {
        let mut change = Change::default();
        match event.op {
            Op::Truncate if self.settings.on_truncate != OnTruncate::Ignore => {
                change.interruption =
                    Some(Interruption::Truncate(SourcePosition::of(&event.envelope)));
            }
            Op::Truncate | Op::Message => {}
            Op::Update | Op::Delete if self.key.is_empty() && self.columns.is_some() => {
                return Err("it updates or deletes a row, but the table has no key".into());
            }
            Op::Delete => change = self.read_delete(message, event, key)?,
            Op::Read | Op::Create | Op::Update => change = self.read_upsert(message, event, key)?,
        }
        let is_half = !matches!(message.key_change, KeyChange::None | KeyChange::Unknown);
        if is_half || (event.op == Op::Create && change.kept_cells().next().is_some()) {
            let source = Some(event.source()).filter(|source| **source != Value::Null);
            change.position = source.map(|source| format!("{} {source}", message.topic));
        }
        Ok(change)
    }

    fn read_delete(
        &self,
        message: &Message<'a>,
        event: &mut Event<'a>,
        key: &SourceKey<'a>,
    ) -> Result<Change<'a>, String> {
        let mut change = Change::default();
        let before = self.before(event, key)?;
        let source_key = self.key_fields(message, key);
        let mut fields = match (key, self.only_key(&source_key), self.only_key(&before)) {
            (SourceKey::Scalar(_), _, Some(fields)) | (_, Some(fields), _) => fields,
            (_, None, fields) => {
                change.ambiguities = source_key.into_iter().map(Ambiguity::SourceKey).collect();
                fields.ok_or(NO_KEY)?
            }
        };
        let sequence = before
            .into_iter()
            .find(|(name, value)| self.sequence == Some(name) && !is_zero(value));
        if event.connector() == Some("postgresql") {
            change
                .ambiguities
                .extend(sequence.clone().map(Ambiguity::Sequence));
        }
        fields.extend(sequence);
        self.add_metadata(&mut fields, message);
        change.delete = Some(Value::Object(fields));
        Ok(change)
    }

    fn read_upsert(
        &self,
        message: &Message<'a>,
        event: &mut Event<'a>,
        key: &SourceKey<'a>,
    ) -> Result<Change<'a>, String> {
        let mut change = Change::default();
        let mut after = event.after.take().ok_or("the event has no `after`")?;
        let passes = self.passes(&mut after.fields, message)?;
        self.adapt_row(&mut after, event, key)?;
        let mut fields = std::mem::take(&mut after.fields);
        self.add_metadata(&mut fields, message);
        let before = self.before(event, key)?;
        // If the table's key differs from the source's, a plain update can change it.
        let old_key = self
            .only_key(&before)
            .filter(|old| self.only_key(&fields).as_ref() != Some(old));
        if !passes {
            // The old row may have passed the `where` filter, so its key is deleted.
            let sequence = fields.iter().find(|(name, _)| self.sequence == Some(name));
            let key = old_key
                .or_else(|| self.only_key(&fields))
                .filter(|_| event.op != Op::Create);
            change.delete =
                key.map(|key| Value::Object(key.into_iter().chain(sequence.cloned()).collect()));
            return Ok(change);
        }
        change.delete = old_key.map(Value::Object);

        // PostgreSQL may have left out the large values that did not change. A flattened row does not name its connector.
        let had_row = event.op == Op::Update
            || (event.op == Op::Create && message.key_change != KeyChange::None);
        let may_be_postgres = event.connector() == Some("postgresql")
            || (event.envelope == Value::Null && field(&fields, mongodb::ID).is_none());
        if had_row && may_be_postgres && !self.is_whole(&before, &fields) {
            let had_value =
                |name: &str| field(&before, name).is_some_and(|value| *value != Value::Null);
            let ambiguous = self
                .ambiguous_nulls(&fields, &after)
                .filter(|name| !had_value(name));
            change.ambiguities.extend(ambiguous.map(Ambiguity::Null));
        }
        if mongodb::is_patch(&event.envelope) {
            self.keep_absent(&mut fields);
        }
        change.has_long_times = has_long_times(event);
        (change.upsert, change.typed) = (Some(Value::Object(fields)), Some(after));
        let kept = change.kept_cells().next().map(String::from);
        change.ambiguities.extend(kept.map(Ambiguity::Kept));
        Ok(change)
    }

    fn keep_absent(&self, fields: &mut Fields<'a>) {
        for column in self.columns.iter().flat_map(|columns| columns.fields()) {
            if field(fields, column.name()).is_none() {
                fields.push((column.name().into(), Value::Unchanged));
            }
        }
    }

    /// The old row, or no fields if the event has none.
    fn before(&self, event: &mut Event<'a>, key: &SourceKey<'a>) -> Result<Fields<'a>, String> {
        let Some(mut before) = event.before.take() else {
            return Ok(Fields::new());
        };
        self.adapt_row(&mut before, event, key)?;
        Ok(before.fields)
    }

    /// Gives a row's fields the names and types of their columns, and adds the key columns that only the
    /// message's key has, such as the one by which a router tells its source tables apart.
    fn adapt_row(
        &self,
        row: &mut ConnectRow<'a>,
        event: &Event<'a>,
        key: &SourceKey<'a>,
    ) -> Result<(), String> {
        self.project(&mut row.fields);
        self.apply_table_types(row)?;
        if has_long_times(event) {
            self.times_to_durations(&mut row.fields);
        }
        if let SourceKey::Fields(key) = key {
            for (name, value) in &key.fields {
                if self.is_key(name) && field(&row.fields, name).is_none() {
                    row.fields.push((name.clone(), value.clone()));
                }
            }
        }
        Ok(())
    }

    fn column_type(&self, name: &str) -> Option<DataType> {
        Some(held_type(self.columns?.fields().find(name)?.1))
    }

    fn times_to_durations(&self, fields: &mut Fields<'a>) {
        for (name, value) in fields {
            if let Value::Time { nanos } = *value
                && matches!(self.column_type(name), None | Some(DataType::Duration(_)))
            {
                let (count, unit) = (nanos / 1000, TimeUnit::Microsecond);
                *value = Value::Duration { count, unit };
            }
        }
    }

    /// Without a schema, only the table can say what a value is. A date is always in days, but a time
    /// has one of three units, and a decimal's bytes mean nothing without their scale.
    fn apply_table_types(&self, row: &mut ConnectRow<'a>) -> Result<(), String> {
        if row.is_typed() {
            return Ok(());
        }
        for (name, value) in &mut row.fields {
            match (self.column_type(name), &*value) {
                (Some(DataType::Date32), Value::Number(_)) => {
                    if let Some(days) = value.as_integer() {
                        *value = finite_date(days);
                    }
                }
                (
                    Some(moment @ (DataType::Date32 | DataType::Timestamp(..))),
                    Value::Quoted(text),
                ) => {
                    if let Some(finite) = spelled_infinity(text, &moment) {
                        *value = finite;
                    }
                }
                (Some(DataType::Decimal128(_, scale)), Value::Quoted(text))
                    if text.ends_with('=')
                        || (scale > 0 && text.len() % 4 == 0 && !text.contains('.')) =>
                {
                    return Err(format!(
                        "column `{name}`: the decimal {value} has no scale; have the connector send schemas, or set its `decimal.handling.mode` to string"
                    ));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Whether `before` is the complete old row: it shares a non-zero value outside the key with `after`.
    /// An update that changes the replica identity has a `before` too, but with fillers outside the key.
    fn is_whole(&self, before: &Fields<'a>, after: &Fields<'a>) -> bool {
        before
            .iter()
            .zip(after)
            .any(|(old, new)| old == new && !is_zero(&old.1) && !self.is_key(&old.0))
    }

    /// The null fields of those types that Debezium may have no placeholder for.
    fn ambiguous_nulls(
        &self,
        fields: &Fields<'a>,
        typed: &ConnectRow<'a>,
    ) -> impl Iterator<Item = Cow<'a, str>> {
        let may_lack_placeholder = move |name: &str| {
            let column = self.columns.and_then(|columns| columns.fields().find(name));
            column.is_some_and(|(_, column)| match column.data_type() {
                DataType::Binary | DataType::LargeBinary | DataType::Utf8 | DataType::LargeUtf8 => {
                    typed.may_be_bits(name)
                }
                other => other.is_nested(),
            })
        };
        let nulls = fields
            .iter()
            .filter(move |(name, value)| *value == Value::Null && may_lack_placeholder(name));
        nulls.map(|(name, _)| name.clone())
    }

    /// `None` unless the fields have a value for every key column.
    fn only_key(&self, fields: &Fields<'a>) -> Option<Fields<'a>> {
        let mut key = Fields::new();
        for column in self.key {
            let field = fields.iter().find(|(name, value)| {
                *name == column.name && !matches!(value, Value::Null | Value::Unchanged)
            });
            key.push(field?.clone());
        }
        (!key.is_empty()).then_some(key)
    }
}

impl Change<'_> {
    /// The columns whose stored values the upsert leaves as they are.
    pub(crate) fn kept_cells(&self) -> impl Iterator<Item = &str> {
        self.cells_with(Value::Unchanged)
    }

    pub(crate) fn cells_with(&self, wanted: Value<'static>) -> impl Iterator<Item = &str> {
        let fields = match &self.upsert {
            Some(Value::Object(fields)) => &fields[..],
            _ => &[],
        };
        let found = fields.iter().filter(move |(_, value)| *value == wanted);
        found.map(|(name, _)| name.as_ref())
    }
}

/// MySQL's `TIME` is a duration of up to 838 hours, of either sign.
fn has_long_times(event: &Event<'_>) -> bool {
    matches!(event.connector(), Some("mysql" | "mariadb"))
}

/// Whether this may be a filler, which `before` has outside the primary key unless the source logs whole
/// old rows.
fn is_zero(value: &Value<'_>) -> bool {
    match value {
        Value::Quoted(text) | Value::Text(text) => {
            let rest = text.strip_prefix("1970-01-01");
            text.is_empty()
                || rest.is_some_and(|rest| rest.chars().all(|next| "T0:.Z".contains(next)))
        }
        other => matches!(
            other,
            Value::Null
                | Value::Bool(false)
                | Value::Number("0" | "0.0")
                | Value::Int(0)
                | Value::Date { days: 0 }
                | Value::Timestamp { nanos: 0 }
                | Value::Decimal { unscaled: 0, .. }
                | Value::Duration { count: 0, .. }
                | Value::Unchanged
        ),
    }
}
