//! What all tables of an engine share.

use std::sync::Arc;

use memwal_memory::PoolName;
use memwal_merger::MaintenanceOptions;
use tokio::runtime::{Handle, Runtime};

use crate::Options;
use crate::compute::{cores, has_one_thread};
use crate::row_pool::RowPool;

/// Each thread for the local disk keeps most of a megabyte in its allocator's heap.
const BUDGET_PER_IO_THREAD: usize = 16 << 20;
const MIN_IO_THREADS: usize = 32;
const MAX_IO_THREADS: usize = 512;

#[derive(Debug)]
pub(crate) struct Resources {
    pub(crate) options: Options,
    pub(crate) row_pool: Arc<RowPool>,
    pub(crate) maintenance: MaintenanceOptions,
    runtime: Option<Runtime>,
}

impl Resources {
    pub(crate) fn new(options: Options) -> std::io::Result<Self> {
        let io_threads = options.memory.budget_bytes() / BUDGET_PER_IO_THREAD;
        // The spare threads keep flushes going while merges compute.
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        builder
            .worker_threads(cores() + 2)
            .max_blocking_threads(io_threads.clamp(MIN_IO_THREADS, MAX_IO_THREADS))
            .thread_name("memwal-background")
            .enable_all();
        let runtime = (!has_one_thread()).then(|| builder.build()).transpose()?;
        Ok(Self {
            row_pool: RowPool::new(&options.memory.pool(PoolName::Rows)).into(),
            maintenance: MaintenanceOptions::new(
                options.gc_grace,
                &options.memory,
                options.providers.clone(),
            ),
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
