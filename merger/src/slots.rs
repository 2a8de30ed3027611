//! Bounds the compactions and index builds of all tables, in number and in memory.

use std::sync::Arc;

use memwal_memory::{Admission, Pool};
use tokio::sync::{Semaphore, SemaphorePermit};

/// With two, one table's long job does not keep all others waiting.
const MAX_JOBS_AT_ONCE: usize = 2;
/// Lance's buffers hold what it has read, and the same again as it is written.
const BYTES_PER_INPUT_BYTE: u64 = 2;

#[derive(Clone, Debug)]
pub(crate) struct Slots {
    jobs: Arc<Semaphore>,
    memory: Pool,
}

/// The right to run one job, until this is dropped.
pub(crate) struct Slot<'a> {
    _job: Option<SemaphorePermit<'a>>,
    _memory: Admission,
}

impl Slots {
    pub(crate) fn new(memory: Pool) -> Self {
        let jobs = Semaphore::new(MAX_JOBS_AT_ONCE).into();
        Self { jobs, memory }
    }

    /// Waits for room for a job that reads `input_bytes`, and streams or spills beyond `max_bytes`.
    pub(crate) async fn take(&self, input_bytes: u64, max_bytes: u64) -> Slot<'_> {
        let bytes = (input_bytes * BYTES_PER_INPUT_BYTE).min(max_bytes);
        Slot {
            _memory: self.memory.admit_long(bytes as usize).await,
            _job: self.jobs.acquire().await.ok(),
        }
    }

    /// What a job can count on while all others run too.
    pub(crate) fn bytes_per_job(&self) -> u64 {
        (self.memory.ceiling_bytes() / MAX_JOBS_AT_ONCE) as u64
    }
}
