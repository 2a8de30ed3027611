//! Column types, table definitions and the rules of schema evolution. There is no I/O here, and no Lance.

mod definition;
mod embed;
mod error;
mod evolve;
mod expire;
mod index;
mod names;
mod nested;
mod origin;
mod settings;
mod types;
mod validate;
mod widen;

pub use definition::{ColumnDefinition, Definition};
pub use embed::Embed;
pub use error::{Error, Result, shorten};
pub use evolve::{MAX_SPARSE_MEMBERS, columns_for_key, extended, needed_for};
pub use expire::{Expire, Expiry};
pub use index::{
    INDEX_NAME_PREFIX, IndexDefinition, IndexKind, Metric, validate_indexes, vector_shape,
};
pub use names::{column_for, key_columns, source_name, takes_dotted_name};
pub use nested::{FieldPath, children, contains, count_fields, map_children};
pub use origin::{Origin, as_declared, is_inferred, origin, with_origin};
pub use settings::{SETTINGS_KEY, Settings};
pub use types::name::{parse_type, type_name};
pub use types::stored::{FIELD_ID_KEY, stored_field};
pub use types::{
    INTERVAL_EXTENSION, blob_bytes_field, blob_field, canonical_type, decimal_digits, decimal_type,
    is_any_blob, is_blob, is_blob_bytes, is_json, is_lance_json, is_uuid, is_vector_number,
    json_field, map_field, timestamp_type, uuid_field, vector_type, with_extension,
};
pub use validate::{RESERVED_NAMES, is_binary, is_storable, validate, validate_roles};
pub use widen::{
    converted, is_converted, satisfies, widens, wider_column, with_type_at, without_history,
};
