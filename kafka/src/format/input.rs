//! Decodes a batch of messages for a table that exists, and finds the columns that they need.

use std::collections::HashMap;

use arrow::datatypes::SchemaRef;
use memwal_decode::{Error as DecodeError, UnknownFields};
use memwal_ingest::{Attempt, Entered, Error, Input, Result, compute};
use memwal_schema::{count_fields, extended, with_type_at};
use memwal_table::Error as TableError;

use super::convert::{Converter, TYPICAL_MESSAGE_BYTES};
use super::debezium::ambiguities::without_refused;
use super::debezium::departures::Departures;
use super::infer::infer_from_good;
use super::message::{Interruption, KeyChange, Message};
use super::rows::{Builder, Built};
use crate::registry::Schemas;

pub(super) struct RecordsInput<'a> {
    converter: &'a Converter<'a>,
    schemas: &'a Schemas,
    /// Shrinks if their rows would be too large together.
    messages: &'a [Message<'a>],
    /// Set once new columns have been inferred: the errors of the messages that were left out of that.
    /// A later decode would only blame the columns that were not added for them.
    reasons: Option<HashMap<usize, String>>,
    /// Whether the columns last asked for were new ones, rather than wider ones.
    is_adding_columns: bool,
}

pub(super) enum Decoded {
    Rows {
        built: Built,
        half: Option<Half>,
    },
    /// The first message is the create of a change of key, whose delete has not been applied.
    MustWait,
    /// The source must act on the first message.
    Interrupted(Interruption),
}

/// The first message's part in a change of key, with the position that both halves share.
pub(super) enum Half {
    Delete(String),
    /// The row that the delete saved has been found.
    Create(String),
}

impl<'a> RecordsInput<'a> {
    pub(super) fn new(
        converter: &'a Converter<'a>,
        schemas: &'a Schemas,
        messages: &'a [Message<'a>],
    ) -> Self {
        Self {
            converter,
            schemas,
            messages,
            reasons: None,
            is_adding_columns: false,
        }
    }

    /// The table's columns, and those that the good messages add.
    fn infer_columns(&mut self, builder: &Builder<'_>) -> Result<SchemaRef> {
        let (columns, messages) = (builder.base.layout().columns(), self.messages);
        let trial = Builder {
            unknown_fields: UnknownFields::Reject,
            ..*builder
        };
        let (inferred, bad) = compute(messages.len() * TYPICAL_MESSAGE_BYTES, || {
            infer_from_good(builder.reader, messages, |inferred| {
                trial.problems_with(&extended(columns, inferred).into(), messages)
            })
        })?;
        self.reasons = Some(bad.into_iter().collect());
        Ok(extended(columns, &inferred).into())
    }

    fn restore_reasons(&self, built: &mut Built) {
        for (index, reason) in &mut built.bad {
            if let Some(first) = self.reasons.as_ref().and_then(|reasons| reasons.get(index)) {
                reason.clone_from(first);
            }
        }
    }
}

impl Input for RecordsInput<'_> {
    type Rows = Decoded;

    async fn decode(&mut self, table: &Entered) -> Result<Attempt<Decoded>> {
        let converter = self.converter;
        let (base, key) = (table.table().base(), converter.key_columns(Some(table)));
        let reader = converter.reader_for(&base, self.schemas, &key);

        let (mut half, mut arrival) = (None, None);
        if let Some(first) = self.messages.first() {
            let change = reader.read(first).unwrap_or_default();
            if let Some(interruption) = change.interruption {
                return Ok(Attempt::Decoded(Decoded::Interrupted(interruption)));
            }
            match change.position {
                Some(position) if first.key_change == KeyChange::Delete => {
                    half = Some(Half::Delete(position));
                }
                Some(position) => {
                    let departures = Departures::of(converter.engine, converter.name);
                    arrival = departures.find(&position).await?;
                    if arrival.is_some() {
                        half = Some(Half::Create(position));
                    } else if first.key_change == KeyChange::Create {
                        return Ok(Attempt::Decoded(Decoded::MustWait));
                    }
                }
                None => {}
            }
        }

        loop {
            let unknown_fields = match base.settings().evolve && self.reasons.is_none() {
                true => UnknownFields::Report,
                false => UnknownFields::Reject,
            };
            let builder = Builder {
                reader: &reader,
                table,
                base: &base,
                unknown_fields,
            };
            let messages = self.messages;
            let cost = messages.len() * TYPICAL_MESSAGE_BYTES;
            match compute(cost, || builder.build(messages, arrival.as_ref())) {
                Ok(built) => {
                    let mut built = without_refused(table, &base, built).await?;
                    self.restore_reasons(&mut built);
                    return Ok(Attempt::Decoded(Decoded::Rows { built, half }));
                }
                Err(Error::Decode(DecodeError::NewFields)) => {
                    let wanted = self.infer_columns(&builder)?;
                    if count_fields(wanted.fields()) <= reader.limits.columns {
                        self.is_adding_columns = true;
                        return Ok(Attempt::NeedsColumns(wanted));
                    }
                }
                Err(Error::Decode(DecodeError::TooNarrow { path, to })) => {
                    self.is_adding_columns = false;
                    let wider = with_type_at(base.layout().columns(), &path, &to);
                    return Ok(Attempt::NeedsColumns(wider.into()));
                }
                Err(Error::Decode(DecodeError::TooLarge(_))) if messages.len() > 1 => {
                    self.messages = &messages[..messages.len() / 2];
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn has_bad_rows(rows: &Decoded) -> bool {
        matches!(rows, Decoded::Rows { built, .. } if !built.bad.is_empty())
    }

    /// Columns that cannot be added are left out, and the records that have them become dead letters.
    fn on_failed_evolution(&mut self, error: Error) -> Result<()> {
        match error {
            Error::Table(TableError::Invalid(_) | TableError::Conflict(_))
                if self.is_adding_columns =>
            {
                tracing::warn!(table = %self.converter.name, "cannot add columns: {error}");
                Ok(())
            }
            other => Err(other),
        }
    }
}
