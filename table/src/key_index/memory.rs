//! The memory budget of the key indexes, and a smaller one for the caches beside them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::sync::{Mutex, MutexGuard};

/// The memory that all tables' key indexes share.
#[derive(Debug)]
pub struct KeyIndexMemory {
    limit_bytes: usize,
    used_bytes: AtomicUsize,
    lent_bytes: AtomicUsize,
    sort_buffer: Mutex<()>,
}

impl KeyIndexMemory {
    pub fn new(limit_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            limit_bytes,
            used_bytes: AtomicUsize::new(0),
            lent_bytes: AtomicUsize::new(0),
            sort_buffer: Mutex::new(()),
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

    /// Counts these bytes, even if that exceeds the limit.
    pub(super) fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        self.used_bytes.fetch_add(bytes, Ordering::Relaxed);
        Charge {
            memory: self.clone(),
            bytes,
        }
    }

    pub(super) fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    /// Waits until no other table sorts keys, and returns how many bytes the sort may take.
    pub(super) async fn lock_sort_buffer(&self) -> (MutexGuard<'_, ()>, usize) {
        (self.sort_buffer.lock().await, self.limit_bytes / 4)
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(Ordering::Relaxed)
    }
}

/// A share of the key indexes' memory, until this is dropped.
#[derive(Debug)]
pub(super) struct Charge {
    memory: Arc<KeyIndexMemory>,
    bytes: usize,
}

impl Charge {
    /// Changes the share, unless that would exceed the limit.
    pub(super) fn try_set(&mut self, bytes: usize) -> bool {
        let (used, limit) = (&self.memory.used_bytes, self.memory.limit_bytes);
        let update = |used: usize| Some(used - self.bytes + bytes).filter(|total| *total <= limit);
        let updated = used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, update);
        if updated.is_ok() {
            self.bytes = bytes;
        }
        updated.is_ok()
    }

    pub(super) fn set(&mut self, bytes: usize) {
        *self = self.memory.charge(bytes);
    }

    /// Whether memory is running short, and this is one of the larger shares. The last quarter is left for
    /// the keys that arrive while others move to files.
    pub(super) fn is_crowding(&self) -> bool {
        let used = self.memory.used_bytes();
        used > self.memory.limit_bytes / 4 * 3 && self.bytes > used / 8
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        let used = &self.memory.used_bytes;
        used.fetch_sub(self.bytes, Ordering::Relaxed);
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
