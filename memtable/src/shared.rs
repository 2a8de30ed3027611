//! A shard's MemTables, as its writer, its flusher and its readers share them.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use crate::MemTable;

pub type SharedMemTable = Arc<RwLock<MemTable>>;

#[derive(Debug, Default)]
pub struct MemTables(Mutex<Inner>);

#[derive(Debug, Default)]
struct Inner {
    /// Oldest first.
    frozen: VecDeque<SharedMemTable>,
    active: SharedMemTable,
}

impl MemTables {
    /// The one that takes writes.
    pub fn active(&self) -> SharedMemTable {
        self.0.lock().active.clone()
    }

    /// Starts a new MemTable, and returns the one before. That stays readable until it is released.
    pub fn freeze(&self) -> SharedMemTable {
        let mut inner = self.0.lock();
        let next = RwLock::new(inner.active.read().successor());
        let frozen = std::mem::replace(&mut inner.active, next.into());
        inner.frozen.push_back(frozen.clone());
        frozen
    }

    /// Call this once the oldest frozen MemTable can be read as a generation.
    pub fn release_oldest(&self) {
        self.0.lock().frozen.pop_front();
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<SharedMemTable> {
        let inner = self.0.lock();
        inner
            .frozen
            .iter()
            .chain([&inner.active])
            .cloned()
            .collect()
    }
}
