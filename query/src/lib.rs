//! Reads that see every acknowledged write, wherever it is: in a MemTable, in a generation or in
//! the base table.
//!
//! `reader` gathers those levels so that no row is missed or seen twice. A read by key (`lookup`)
//! tries them from the newest down. Every other read takes a `snapshot`, in which `masks` has hidden
//! each row that a newer one replaces, before any filter or top-k can see it.
//!
//! What a user writes, SQL or a filter, is planned and evaluated in a `worker` process.

// The futures of Lance's scanner nest deeper than the default allows.
#![recursion_limit = "256"]

mod changes;
mod encode;
mod error;
mod filter;
mod follow;
mod found;
mod history;
mod layer;
mod lookup;
mod masks;
mod offline;
mod predicate;
mod reader;
mod runner;
mod scan;
mod search;
mod snapshot;
mod sql;
mod worker;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::stream::BoxStream;

pub use changes::{Changes, ChangesRequest};
pub use encode::encode;
pub use error::{Error, Result};
pub use follow::TailMemory;
pub use found::FoundRows;
pub use history::At;
pub use offline::StorageCatalog;
pub use reader::TableReader;
pub use runner::{Cost, Runner};
pub use scan::Scan;
pub use search::Search;
pub use sql::Catalog;
pub use worker::{WORKER_COMMAND, run_worker};

/// The answer to a read. It keeps the files that it reads for as long as it lives.
pub struct Rows {
    pub schema: SchemaRef,
    pub batches: BoxStream<'static, Result<RecordBatch>>,
}
