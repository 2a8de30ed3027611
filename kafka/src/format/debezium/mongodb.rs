//! What is particular to MongoDB's events: documents are JSON text, and the key calls `_id` by the name `id`.

use memwal_decode::{Value, parse_extended_json};

use super::event::{Event, field};
use crate::format::message::Fields;
use crate::format::reader::Reader;

pub(super) const ID: &str = "_id";
const ID_IN_KEY: &str = "id";
const NEEDS_DOCUMENT: &str = "set the connector's `capture.mode` to `change_streams_update_full`";

pub(super) fn is_event(envelope: &Value<'_>) -> bool {
    envelope.member("source").member("connector").as_text() == Some("mongodb")
        || envelope.member("after").as_text().is_some()
}

/// The documents before and after the event.
pub(super) fn rows<'a>(
    reader: &Reader<'a>,
    envelope: &Value<'_>,
) -> Result<[Option<Fields<'a>>; 2], String> {
    let before = document(reader, envelope.member("before"))?;
    let after = match (
        document(reader, envelope.member("after"))?,
        envelope.member("updateDescription"),
    ) {
        (None, description @ Value::Object(_)) => Some(patch(reader, description)?),
        (after, _) => after,
    };
    Ok([before, after])
}

fn document(reader: &Reader<'_>, text: &Value<'_>) -> Result<Option<Fields<'static>>, String> {
    match text
        .as_text()
        .map(|text| parse_extended_json(text, &reader.limits))
        .transpose()?
    {
        Some(Value::Object(fields)) => Ok(Some(fields)),
        Some(_) => Err("the event's document is not an object".into()),
        None => Ok(None),
    }
}

/// An update lacks its document if the connector does not look that up, or if it was deleted first. The
/// fields that the update does not name are marked as unchanged later, once they have their columns' names.
fn patch<'a>(reader: &Reader<'a>, description: &Value<'_>) -> Result<Fields<'a>, String> {
    let mut fields = document(reader, description.member("updatedFields"))?.unwrap_or_default();
    if let Value::List(removed) = description.member("removedFields") {
        let names = removed.iter().filter_map(Value::as_text);
        fields.extend(names.map(|name| (name.to_owned().into(), Value::Null)));
    }
    let has_shortened =
        matches!(description.member("truncatedArrays"), Value::List(all) if !all.is_empty());
    if has_shortened || fields.iter().any(|(name, _)| name.contains('.')) {
        return Err(format!(
            "the update changes a part of a field, and lacks the whole document; {NEEDS_DOCUMENT}"
        ));
    }
    if reader.decoding.filter.is_some() {
        return Err(format!(
            "`where` needs the whole document, which the update lacks; {NEEDS_DOCUMENT}"
        ));
    }
    Ok(fields)
}

/// Whether `after` has only the fields that have changed.
pub(super) fn is_patch(envelope: &Value<'_>) -> bool {
    envelope.member("after").as_text().is_none()
        && matches!(envelope.member("updateDescription"), Value::Object(_))
}

/// Whether these are the key and the row of a flattened document.
pub(super) fn is_key_of(key: &Fields<'_>, row: &Fields<'_>) -> bool {
    matches!(&key[..], [(name, _)] if name == ID_IN_KEY) && field(row, ID).is_some()
}

/// If this is a document's key, makes it the document's `_id`. `event` is `None` for a tombstone. Returns
/// whether it did.
pub(super) fn adapt_key<'a>(
    reader: &Reader<'a>,
    key: &mut Fields<'a>,
    event: Option<&Event<'a>>,
    topic: &str,
) -> Result<bool, String> {
    let [(name, id)] = &key[..] else {
        return Ok(false);
    };
    if name != ID_IN_KEY {
        return Ok(false);
    }
    let is_envelope = event.is_some_and(|event| is_event(&event.envelope));
    let is_document = match event {
        Some(event) if event.envelope != Value::Null => is_envelope,
        Some(Event {
            after: Some(row), ..
        }) => field(&row.fields, ID).is_some_and(|own| own == id),
        _ => is_keyed_by_id(reader, topic),
    };
    if !is_document {
        return Ok(false);
    }
    let id = match id.as_text() {
        Some(text) if is_envelope || (event.is_none() && text.starts_with(['{', '"'])) => {
            parse_extended_json(text, &reader.limits)?
        }
        // A tombstone does not show whether a transform has parsed its key. The column's type decides.
        Some(text) if event.is_none() => Value::Cell(text.to_owned().into()),
        _ => id.clone(),
    };
    let id = match id {
        nested @ Value::Object(_) => Value::Text(nested.to_string().into()),
        scalar => scalar,
    };
    *key = vec![(ID.into(), id)];
    Ok(true)
}

fn is_keyed_by_id(reader: &Reader<'_>, topic: &str) -> bool {
    let mut id = vec![(ID.into(), Value::Null)];
    if let Some(projection) = &reader.decoding.projection {
        projection.rename_key(&mut id);
    }
    // The table may have another key than its source.
    reader.is_key(&id[0].0)
        || reader
            .lineage
            .is_some_and(|lineage| lineage.has_key(topic, &id[0].0))
}
