//! What all tables of an engine share.

use std::sync::Arc;

use memwal_memory::PoolName;
use memwal_merger::MaintenanceOptions;
use tokio::runtime::{Handle, Runtime};

use crate::Options;
use crate::row_pool::RowPool;

#[derive(Debug)]
pub(crate) struct Resources {
    pub(crate) options: Options,
    pub(crate) row_pool: Arc<RowPool>,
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
        Ok(Self {
            row_pool: RowPool::new(&options.memory.pool(PoolName::Rows)).into(),
            maintenance: MaintenanceOptions::new(options.gc_grace, &options.memory),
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
