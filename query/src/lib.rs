//! Queries over a table's snapshot: by key, SQL, vector and text search, and the change feed.
//!
//! What a user writes, SQL or a filter, is planned and evaluated in a `worker` process.

// The futures of Lance's scanner nest deeper than the default allows.
#![recursion_limit = "256"]

mod blobs;
mod changes;
mod encode;
mod error;
mod filter;
mod json;
mod lance_dialect;
mod lookup;
mod offline;
mod output;
mod predicate;
mod projection;
mod queries;
mod row_ids;
mod runner;
mod scan;
mod search;
mod spill;
mod sql;
mod stored_form;
mod worker;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};

pub use blobs::{blob, blob_by_id, blobs_by_id};
pub use changes::{Changes, ChangesRequest, changes};
pub use encode::encode;
pub use error::{Error, Result};
pub use lookup::lookup;
pub use offline::StorageCatalog;
pub use output::{Ordering, Output};
pub use projection::{Expressions, Projected, Projection};
pub use queries::{Limits, Queries};
pub use runner::{Cost, Runner};
pub use scan::Scan;
pub use search::{Explain, Read, Search};
pub use spill::SpillDir;
pub use sql::Catalog;
pub use worker::{WORKER_COMMAND, run_worker};

/// The answer to a read. It keeps the files that it reads for as long as it lives.
pub struct Rows {
    pub schema: SchemaRef,
    pub batches: BoxStream<'static, Result<RecordBatch>>,
}

impl Rows {
    fn new(
        schema: SchemaRef,
        batches: impl Stream<Item = Result<RecordBatch>> + Send + 'static,
    ) -> Self {
        let batches = batches.boxed();
        Self { schema, batches }
    }
}
