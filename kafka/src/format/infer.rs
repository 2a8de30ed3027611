//! Infers columns from messages. There is no I/O here.

use std::collections::HashSet;

use arrow::datatypes::Schema;
use memwal_decode::Inference;
use memwal_ingest::Result;
use memwal_schema::is_storable;

use super::message::{Message, Part};
use super::reader::Reader;
use crate::config::OnBadRecord;

/// Infers columns from only the messages that will be written, since a bad one must not change the table.
/// Also returns the bad ones, which `trial` finds, in ascending order, given the columns of all messages.
pub(crate) fn infer_from_good<'a>(
    reader: &Reader<'a>,
    messages: &[Message<'a>],
    trial: impl FnOnce(&Schema) -> Result<Vec<(usize, String)>>,
) -> Result<(Schema, Vec<(usize, String)>)> {
    let of_all = infer(reader, messages);
    let bad = trial(&of_all)?;
    let reached = match (bad.first(), reader.settings.on_error) {
        (None, _) => return Ok((of_all, bad)),
        (Some((first, _)), OnBadRecord::Stop) => *first,
        (Some(_), OnBadRecord::DeadLetter) => messages.len(),
    };
    let good =
        (0..reached).filter(|index| bad.binary_search_by_key(index, |(bad, _)| *bad).is_err());
    let good: Vec<_> = good.map(|index| messages[index]).collect();
    Ok((infer(reader, &good), bad))
}

/// The columns of those messages that a table can hold.
fn infer<'a>(reader: &Reader<'a>, messages: &[Message<'a>]) -> Schema {
    let is_storable = |schema: &Schema| schema.fields().iter().all(|field| is_storable(field));
    if let Some(all) = observe(reader, messages).ok().filter(is_storable) {
        return all;
    }
    let fits_alone = |message: &&Message<'a>| {
        observe(reader, &[**message]).is_ok_and(|alone| is_storable(&alone))
    };
    let fitting: Vec<_> = messages.iter().filter(fits_alone).copied().collect();
    let inferred = observe(reader, &fitting).or_else(|index| observe(reader, &fitting[..index]));
    inferred.unwrap_or_else(|_| Schema::empty())
}

/// Fails with the index of the message that makes the columns too many.
fn observe<'a>(
    reader: &Reader<'a>,
    messages: &[Message<'a>],
) -> std::result::Result<Schema, usize> {
    let mut inference = Inference::new(&reader.limits);
    let mut expected = HashSet::new();
    for (index, message) in messages.iter().enumerate() {
        let change = reader.read(message).unwrap_or_default();
        let Some(row) = change
            .upsert
            .as_ref()
            .filter(|row| !reader.has_nested_key(row))
        else {
            continue;
        };
        let schema = (message.topic, message.framed(Part::Value).map(|(id, _)| id));
        if change.typed.is_some() || expected.insert(schema) {
            inference.expect(&reader.typed_fields(message, &change));
        }
        inference.observe(row).map_err(|_| index)?;
    }
    Ok(inference.finish())
}
