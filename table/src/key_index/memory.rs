//! The memory budget of the key indexes, and a smaller one for the caches beside them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The memory that all tables' key indexes share.
#[derive(Debug)]
pub struct KeyIndexMemory {
    limit_bytes: usize,
    used_bytes: AtomicUsize,
    lent_bytes: AtomicUsize,
}

impl KeyIndexMemory {
    pub fn new(limit_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            limit_bytes,
            used_bytes: AtomicUsize::new(0),
            lent_bytes: AtomicUsize::new(0),
        })
    }

    /// Reserves memory for a cache. All loans together may take a quarter of the indexes' limit, on top of it.
    pub(super) fn lend(self: &Arc<Self>, bytes: usize) -> Option<Loan> {
        let more = |used: usize| Some(used + bytes).filter(|total| *total <= self.limit_bytes / 4);
        self.lent_bytes
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, more)
            .ok()?;
        Some(Loan {
            memory: self.clone(),
            bytes,
        })
    }

    /// Changes one index's share, unless that would exceed the limit.
    pub(super) fn resize(&self, from_bytes: usize, to_bytes: usize) -> bool {
        let update = |used: usize| {
            Some(used - from_bytes + to_bytes).filter(|total| *total <= self.limit_bytes)
        };
        self.used_bytes
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, update)
            .is_ok()
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(Ordering::Relaxed)
    }
}

/// Memory that is set aside until this is dropped.
#[derive(Debug)]
pub(crate) struct Loan {
    memory: Arc<KeyIndexMemory>,
    bytes: usize,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.memory
            .lent_bytes
            .fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
