//! What all tables of an engine share.

use std::sync::Arc;

use memwal_merger::MaintenanceOptions;
use memwal_table::KeyIndexMemory;
use memwal_table::snapshot::TailMemory;
use tokio::runtime::{Handle, Runtime};

use crate::Options;
use crate::dedup::deletes::DeletesMemory;
use crate::memory::budget::Budget;

/// With two, one table's long job does not keep all others waiting.
const MAX_JOBS_AT_ONCE: usize = 2;
/// A job's buffers are outside the budget, so a small one allows only one job.
const MEMORY_PER_JOB: usize = 512 << 20;

#[derive(Debug)]
pub(crate) struct Resources {
    pub(crate) options: Options,
    pub(crate) budget: Arc<Budget>,
    pub(crate) key_index_memory: Arc<KeyIndexMemory>,
    pub(crate) deletes_memory: Arc<DeletesMemory>,
    pub(crate) tail_memory: TailMemory,
    pub(crate) maintenance: MaintenanceOptions,
    runtime: Option<Runtime>,
}

impl Resources {
    pub(crate) fn new(options: Options) -> std::io::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // The spare threads keep flushes going while merges compute.
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder
            .worker_threads(cores + 2)
            .thread_name("memwal-background")
            .enable_all();
        let runtime = (!crate::has_one_thread())
            .then(|| builder.build())
            .transpose()?;
        let jobs_at_once = (options.memory_bytes / MEMORY_PER_JOB).clamp(1, MAX_JOBS_AT_ONCE);
        Ok(Self {
            budget: Budget::new(options.row_bytes()).into(),
            key_index_memory: KeyIndexMemory::new(options.key_index_bytes()),
            tail_memory: TailMemory::new(options.tail_bytes()),
            deletes_memory: DeletesMemory::new(options.deletes_bytes()),
            maintenance: MaintenanceOptions::new(options.gc_grace, jobs_at_once),
            runtime,
            options,
        })
    }

    /// Where flushes and merges run, apart from the threads that acknowledge.
    pub(crate) fn background(&self) -> Handle {
        self.runtime
            .as_ref()
            .map_or_else(Handle::current, |runtime| runtime.handle().clone())
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        // Dropping a runtime blocks, which is not allowed inside another.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
