//! Kafka sources. They use only the public write path of `memwal-ingest`.
//!
//! To follow one record: `source::consumer` polls it into a batch, `source::load_table` has `format::convert`
//! turn the batch into rows and dead letters, and the write path gives every shard its rows with their
//! offset ranges. `source::supervisor` runs a consumer for as long as its plan (`offsets::plan`) is valid.
//! `dead_letters` stores and replays bad records, `registry` fetches schemas, and `sources` keeps the set
//! of sources in line with their definitions.

// The futures of Lance's commits nest deeper than the default allows.
#![recursion_limit = "256"]

mod config;
mod dead_letters;
mod error;
mod format;
mod offsets;
mod registry;
mod source;
mod sources;

use std::collections::BTreeSet;
use std::sync::Arc;

use memwal_ingest::Engine;
use memwal_ingest::offsets::TopicPartition;
use memwal_storage::TableName;
use parking_lot::Mutex;
use tokio::sync::watch;

use config::Settings;
use registry::Registry;
use source::brokers::Brokers;
use source::status::State;
use source::table_tasks::TableTasks;

pub use config::SourceConfig;
pub use config::secrets::{Allowed, expand_variables};
pub use dead_letters::replay::Replayed;
pub use dead_letters::waiting_dead_letters;
pub use error::{Error, Result};
pub use offsets::reset::Reset;
pub use source::handle::Source;
pub use source::status::{PartitionStatus, SourceState, SourceStatus};
pub use sources::Sources;

/// What the parts of one source share.
struct Context {
    engine: Arc<Engine>,
    settings: Settings,
    brokers: Brokers,
    registry: Option<Registry>,
    /// The partitions, each with its round, in which the broker has replaced a record that was applied.
    cut: Mutex<BTreeSet<(TopicPartition, u64)>>,
    state: watch::Sender<State>,
    /// Shared with the sources of this name that it has replaced.
    tasks: Arc<TableTasks>,
}

impl Context {
    fn new(
        engine: Arc<Engine>,
        settings: Settings,
        tasks: Arc<TableTasks>,
    ) -> std::result::Result<Self, String> {
        Ok(Self {
            brokers: Brokers::new(&settings)?,
            registry: settings.registry.clone().map(Registry::new),
            cut: Mutex::default(),
            state: watch::Sender::default(),
            tasks,
            settings,
            engine,
        })
    }

    fn feeds(&self, table: &TableName) -> bool {
        self.settings.names_table(table) || self.state.borrow().feeds(table)
    }
}
