//! Turns bytes into Arrow batches of a table's schema, infers schemas, and encodes batches for answers.
//!
//! Every `format` is read into [`Value`]s. One set of rules (`value::scalar`, `value::temporal`, and
//! `value::text_format` for text that is not plain) turns a value into a column's cell: it is stored as
//! meant, or rejected with its row and column. Arrow columns that already have the table's type skip that
//! and are shared, not copied.

mod decoded;
mod encode;
mod error;
mod format;
mod guard;
mod infer;
#[cfg(test)]
mod tests;
mod value;

pub use decoded::{Decoded, OnError};
pub use encode::{Encoder, Encoding, row_of_blobs, row_texts, write_json_row};
pub use error::{Error, Problem, Rejection};
pub use format::body::{Body, Format};
pub use format::constants::Constants;
pub use format::ipc::join_streams;
pub use format::json::parse_json;
pub use format::options::ReadOptions;
pub use format::parts::{Part, Parts};
pub use format::wire::{
    ConnectRecord, ConnectRow, ConnectSchemas, Payload, SchemaId, WriterSchema, finite_date,
    parse_extended_json, spelled_infinity, split_schema_id,
};
pub use guard::{guarded, silence_caught_panics};
pub use infer::Inference;
pub use infer::join::joined;
pub use value::Value;
pub use value::blob::blob_cells;
pub use value::column::slot_bytes;
pub use value::convert::convert_column;
pub use value::decimal::decimal_type_with;
pub use value::partial::{KEPT_COLUMN, kept_flag};
pub use value::rows::{RowsBuilder, Target, UnknownFields};
pub use value::widening::Widening;

/// Bounds on what one body may hold.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The size of the rows in memory. Decompression, dictionaries and absent fields can all make
    /// that far larger than the body.
    pub decoded_bytes: usize,
    pub nesting: usize,
    pub columns: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            decoded_bytes: 256 << 20,
            nesting: 64,
            columns: 4096,
        }
    }
}

/// A row is held as a tree of values while it is converted; this bounds the tree.
const MAX_VALUES_PER_ROW: usize = 1 << 21;
