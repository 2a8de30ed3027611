//! Column types, table definitions and the rules of schema evolution. There is no I/O here, and no Lance.

mod definition;
mod error;
mod evolve;
mod index;
mod settings;
mod types;
mod validate;
mod widen;

pub use definition::{ColumnDefinition, Definition, FIELD_ID_KEY};
pub use error::{Error, Result, shorten};
pub use evolve::{columns_for_key, extended, needed_for};
pub use index::{INDEX_NAME_PREFIX, IndexDefinition, IndexKind, Metric, validate_indexes};
pub use settings::{SETTINGS_KEY, Settings};
pub use types::{
    canonical_type, is_inferred, is_json, json_field, parse_type, timestamp_type, type_name,
    vector_type,
};
pub use validate::{RESERVED_NAMES, is_binary, storable, validate, validate_sequence};
pub use widen::{as_declared, as_inferred, satisfies, widens, wider_column, with_type_at};
