//! The column that stores a field of Arrow input.

use arrow::datatypes::{DataType, Field, FieldRef};

use super::{
    BLOB_KEY, EXTENSION_KEY, EXTENSION_METADATA_KEY, INTERVAL_EXTENSION, blob_field, is_any_blob,
    is_lance_json, with_extension,
};
use crate::{children, map_children};

/// The field metadata in which Lance keeps a field's id.
pub const FIELD_ID_KEY: &str = "lance:field_id";

/// The field in its own type if Lance stores that, and otherwise in the nearest that holds its values.
/// Field ids are stripped, since they belong to the table that the field came from.
pub fn stored_field(field: &Field) -> Field {
    use DataType::*;
    let mut field = field.clone();
    field.metadata_mut().remove(FIELD_ID_KEY);
    if is_any_blob(&field) {
        let blob = blob_field(field.name());
        field.metadata_mut().remove(BLOB_KEY);
        field.metadata_mut().extend(blob.metadata().clone());
        return field.with_data_type(blob.data_type().clone());
    }
    if field.extension_type_name() == Some(INTERVAL_EXTENSION) {
        return Field::new(field.name(), Utf8, field.is_nullable());
    }
    if let Some(extension) = field.extension_type_name().map(String::from)
        && !field.metadata().contains_key(EXTENSION_METADATA_KEY)
    {
        // Lance tells an absent entry from the empty one that pyarrow writes.
        field = with_extension(field, &extension);
    }
    let data_type = match field.data_type() {
        _ if is_lance_json(&field) => Utf8,
        // Each write would bring its own dictionary. The metadata of such a field describes that.
        Dictionary(_, values) => {
            return stored_field(&Field::new(
                field.name(),
                *values.clone(),
                field.is_nullable(),
            ));
        }
        RunEndEncoded(_, values) => {
            return stored_field(&Field::clone(values).with_name(field.name()));
        }
        Utf8View | Interval(_) => Utf8,
        BinaryView => Binary,
        Decimal32(precision, scale) | Decimal64(precision, scale) => Decimal128(*precision, *scale),
        List(item) | ListView(item) => List(named(item)),
        LargeList(item) | LargeListView(item) => LargeList(named(item)),
        FixedSizeList(item, length) => {
            let stored = stored_field(item);
            if *length > 0 && fits_fixed_list(&stored) {
                let item = Field::new_list_field(stored.data_type().clone(), true);
                let item = item.with_metadata(bfloat16_marker(&stored));
                return field
                    .clone()
                    .with_data_type(FixedSizeList(item.into(), *length));
            }
            List(named(item))
        }
        Map(entries, _) => Map(entries.clone(), false),
        other => other.clone(),
    };
    map_children(&field.with_data_type(data_type), stored_field)
}

/// DuckDB gives some items no name.
fn named(item: &FieldRef) -> FieldRef {
    match item.name().as_str() {
        "" => Field::clone(item).with_name("item").into(),
        _ => item.clone(),
    }
}

/// Lance reads back a list of fixed length only if its items have a fixed width, and no other meaning.
pub(crate) fn fits_fixed_list(item: &Field) -> bool {
    use DataType::*;
    let is_plain = item.extension_type_name().is_none() || !bfloat16_marker(item).is_empty();
    is_plain
        && match item.data_type() {
            FixedSizeList(..) => children(item).iter().all(|inner| fits_fixed_list(inner)),
            Boolean | FixedSizeBinary(_) => true,
            other => other.is_primitive(),
        }
}

/// The only metadata that Lance keeps on the items of a list of fixed length.
fn bfloat16_marker(item: &Field) -> std::collections::HashMap<String, String> {
    let mut metadata = item.metadata().clone();
    let is_bfloat16 = item.extension_type_name() == Some("lance.bfloat16");
    metadata.retain(|key, _| {
        is_bfloat16 && [EXTENSION_KEY, EXTENSION_METADATA_KEY].contains(&key.as_str())
    });
    metadata
}
