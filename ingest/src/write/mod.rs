//! The write path. Rows from HTTP, LanceDB's client and Kafka all take these steps:
//!
//! 1. `evolve`: the table gains and widens the columns that the rows need.
//! 2. `admit`: the rows wait for memory, and for the levels below their shards to keep up.
//! 3. `route`: each shard's writer gets its part, and the write returns once all parts are durable.

pub(crate) mod admit;
mod backfill;
mod body;
mod condition;
mod decoder;
mod evolve;
mod exact;
mod patch;
mod records;
pub(crate) mod request;
mod route;

use std::sync::Arc;

use crate::{Catalog, Ddl};
use decoder::BodyDecoder;

pub use condition::{Chosen, Condition, Decision};
pub use evolve::{Attempt, Input, target};
pub use exact::IfExists;
pub use records::route_by_partition;
pub use request::{Op, WriteRequest, Written};
pub(crate) use route::ShardBatch;

#[derive(Debug)]
pub struct WritePath {
    catalog: Arc<Catalog>,
    ddl: Arc<Ddl>,
    decoder: BodyDecoder,
}

impl WritePath {
    pub(crate) fn new(catalog: Arc<Catalog>, ddl: Arc<Ddl>) -> Self {
        Self {
            decoder: BodyDecoder::new(catalog.options()),
            catalog,
            ddl,
        }
    }
}
