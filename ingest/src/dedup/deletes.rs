//! The deletes that a table with a sequence column remembers, so that a late write cannot bring a row
//! back. There is no I/O here.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hashbrown::HashMap;
use memwal_memtable::Key;
use serde::{Deserialize, Serialize};

use super::idempotency::is_default;

/// The memory of a remembered delete besides its key's bytes, including its share of the hash table.
const DELETE_BYTES: usize = 128;
const MAX_SWEEP_INTERVAL_MS: u64 = 60_000;

/// A remembered delete, as stored in the state delta of a log entry or a state file.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Delete {
    key: StoredKey,
    sequence: i128,
    at_ms: u64,
    /// The generation that holds the delete. A restore that removes it voids this record.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) generation: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(untagged)]
enum StoredKey {
    Word(u64),
    Base64(Box<str>),
}

/// What the remembered deletes of all tables take together.
#[derive(Debug)]
pub(crate) struct DeletesMemory {
    limit_bytes: usize,
    used_bytes: AtomicUsize,
}

#[derive(Debug)]
pub(crate) struct Deletes {
    by_key: HashMap<StoredKey, Remembered>,
    memory: Arc<DeletesMemory>,
    swept_at_ms: u64,
}

#[derive(Debug)]
struct Remembered {
    sequence: i128,
    at_ms: u64,
    generation: u64,
    /// `None` for one from before the table was resharded.
    shard: Option<u32>,
}

impl Delete {
    pub(crate) fn new(key: Key<'_>, sequence: i128, at_ms: u64) -> Self {
        Self {
            key: key.into(),
            sequence,
            at_ms,
            generation: 0,
        }
    }
}

impl From<Key<'_>> for StoredKey {
    fn from(key: Key<'_>) -> Self {
        match key {
            Key::Word(word) => Self::Word(word),
            Key::Bytes(bytes) => Self::Base64(BASE64_STANDARD.encode(bytes).into()),
        }
    }
}

impl StoredKey {
    fn memory_bytes(&self) -> usize {
        match self {
            Self::Word(_) => DELETE_BYTES,
            Self::Base64(text) => DELETE_BYTES + text.len(),
        }
    }
}

impl DeletesMemory {
    pub(crate) fn new(limit_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            limit_bytes,
            used_bytes: AtomicUsize::new(0),
        })
    }

    pub(crate) fn is_full(&self) -> bool {
        self.used_bytes.load(Relaxed) >= self.limit_bytes
    }
}

impl Deletes {
    pub(crate) fn new(memory: Arc<DeletesMemory>) -> Self {
        Self {
            by_key: HashMap::new(),
            memory,
            swept_at_ms: 0,
        }
    }

    /// The sequence of the key's delete, if that was after `since_ms`.
    #[inline]
    pub(crate) fn get(&self, key: Key<'_>, since_ms: u64) -> Option<i128> {
        let found = (!self.by_key.is_empty()).then(|| self.by_key.get(&StoredKey::from(key)))??;
        (found.at_ms >= since_ms).then_some(found.sequence)
    }

    /// A key's deletes arrive in the order in which they happened.
    pub(crate) fn record(&mut self, shard: Option<u32>, delete: &Delete) {
        let remembered = Remembered {
            sequence: delete.sequence,
            at_ms: delete.at_ms,
            generation: delete.generation,
            shard,
        };
        if self.by_key.insert(delete.key.clone(), remembered).is_none() {
            let bytes = delete.key.memory_bytes();
            self.memory.used_bytes.fetch_add(bytes, Relaxed);
        }
    }

    /// Frees the deletes that are older than `lifetime`. Does nothing if the last sweep was recent.
    pub(crate) fn sweep(&mut self, now_ms: u64, lifetime: Duration) {
        let lifetime_ms = lifetime.as_millis() as u64;
        if now_ms.abs_diff(self.swept_at_ms) >= lifetime_ms.min(MAX_SWEEP_INTERVAL_MS) {
            self.swept_at_ms = now_ms;
            self.forget(|delete| delete.at_ms + lifetime_ms < now_ms);
        }
    }

    pub(crate) fn chosen(&self, by_shard: impl Fn(Option<u32>) -> bool) -> Vec<Delete> {
        self.by_key
            .iter()
            .filter(|(_, delete)| by_shard(delete.shard))
            .map(|(key, delete)| Delete {
                key: key.clone(),
                sequence: delete.sequence,
                at_ms: delete.at_ms,
                generation: delete.generation,
            })
            .collect()
    }

    fn forget(&mut self, is_old: impl Fn(&Remembered) -> bool) {
        let old = self.by_key.extract_if(|_, delete| is_old(delete));
        let freed = old.map(|(key, _)| key.memory_bytes()).sum();
        self.memory.used_bytes.fetch_sub(freed, Relaxed);
        self.by_key.shrink_to(self.by_key.len() * 2);
    }
}

impl Drop for Deletes {
    fn drop(&mut self) {
        self.forget(|_| true);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delete_is_remembered_for_its_lifetime_and_then_frees_its_memory() {
        let mut deletes = Deletes::new(DeletesMemory::new(2 * DELETE_BYTES));
        let written = [
            Delete::new(Key::Word(u64::MAX), i128::MIN, 1000),
            Delete::new(Key::Bytes(b"1"), 9, 2000),
        ];
        let read: Vec<Delete> =
            serde_json::from_slice(&serde_json::to_vec(&written).unwrap()).unwrap();
        read.iter()
            .for_each(|delete| deletes.record(Some(0), delete));
        assert_eq!(deletes.get(Key::Word(u64::MAX), 1000), Some(i128::MIN));
        assert_eq!(deletes.get(Key::Word(u64::MAX), 1001), None);
        assert!(deletes.memory.is_full());
        deletes.sweep(2500, Duration::from_secs(1));
        assert!(!deletes.memory.is_full());
        assert_eq!(deletes.get(Key::Bytes(b"1"), 0), Some(9));
    }
}
