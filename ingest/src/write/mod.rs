//! The write path. Rows from HTTP, LanceDB's client and Kafka all take these steps:
//!
//! 1. `evolve`: the table gains and widens the columns that the rows need.
//! 2. `admit`: the rows wait for memory, and for the levels below their shards to keep up.
//! 3. `route`: each shard's writer gets its part, and the write returns once all parts are durable.

pub(crate) mod admit;
mod backfill;
mod body;
mod condition;
mod create;
mod decoder;
mod evolve;
pub(crate) mod expired;
mod patch;
mod path;
mod records;
pub(crate) mod request;
mod route;

pub use condition::{Chosen, Condition, Decision};
pub use create::{Creation, IfExists};
pub use evolve::{Attempt, Evolution, Input, target};
pub use path::WritePath;
pub use records::{Records, route_by_partition};
pub use request::{Op, WriteRequest, Written};
pub(crate) use route::ShardBatch;
