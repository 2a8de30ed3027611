//! The entry to scans, searches and SQL. Each call gives a future, which a [`Runner`] must run.

use std::sync::Arc;
use std::time::Duration;

use datafusion::prelude::SessionContext;
use memwal_memory::{Accountant, PoolName};

use crate::sql::{Resources, Strategy};
use crate::worker::Workers;
use crate::{Result, Runner};

/// What one query may take.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub time: Duration,
    /// For its sorts, joins and aggregates.
    pub memory_bytes: usize,
    /// On disk, for what they cannot hold in memory.
    pub spill_bytes: u64,
}

impl Limits {
    /// For a query that has the memory to itself.
    pub(crate) fn alone(&self) -> Resources {
        Resources {
            fair_bytes: self.memory_bytes,
            max_bytes: self.memory_bytes,
            spill_bytes: self.spill_bytes,
        }
    }
}

#[derive(Debug)]
pub struct Queries {
    pub(crate) workers: Arc<Workers>,
}

impl Queries {
    /// Workers count against `memory`. To run a filter or [`Self::sql_in_worker`], this program must call
    /// [`crate::run_worker`] when its argument is [`crate::WORKER_COMMAND`].
    pub fn new(runner: &Runner, limits: Limits, memory: &Accountant) -> Result<Self> {
        let resources = limits.alone();
        let config = resources.config(Strategy::Fast).with_target_partitions(1);
        let environment = resources.environment(resources.pool(Strategy::Fast))?;
        let session = SessionContext::new_with_config_rt(config, environment).state();
        let pool = memory.pool(PoolName::Queries);
        let workers = Workers::new(session, limits, pool, runner.prompt_threads()).into();
        Ok(Self { workers })
    }
}
