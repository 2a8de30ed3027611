//! Turns bytes into Arrow batches of a table's schema.
//!
//! Every format is read into [`Value`]s, and one set of rules (`scalar`, `temporal`, and
//! `spelling` for text that is not plain) turns a
//! value into a column's cell: it is stored as meant, or rejected with its row and column. Arrow
//! columns that already have the table's type skip that and are shared, not copied.

mod body;
mod cell;
mod column;
mod constants;
mod csv;
mod decoded;
mod encode;
mod error;
mod fixed;
mod flat;
mod guard;
mod infer;
mod ipc;
mod join;
mod json;
mod lines;
mod members;
mod options;
mod parquet;
mod partial;
mod parts;
mod rows;
mod scalar;
mod spelling;
mod temporal;
#[cfg(test)]
mod tests;
mod types;
mod unpack;
mod value;
mod widening;
mod wire;
mod word;

pub use body::{Body, Format};
pub use column::slot_bytes;
pub use constants::Constants;
pub use decoded::{Decoded, OnError};
pub use encode::{Encoder, Encoding, row_texts, write_json_row};
pub use error::{Error, Problem, Rejection};
pub use guard::{guarded, silence_caught_panics};
pub use infer::Inference;
pub use join::joined;
pub use json::parse_json;
pub use options::ReadOptions;
pub use partial::KEPT_COLUMN;
pub use parts::{Part, Parts};
pub use rows::{RowsBuilder, Target, UnknownFields};
pub use types::{
    canonical_field, canonical_type, is_inferred, parse_type, type_name, with_inferred,
};
pub use value::Value;
pub use widening::Widening;
pub use wire::{ConnectRecord, ConnectRow, WriterSchema, split_wire_header};

/// Bounds on what one body may hold.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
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
