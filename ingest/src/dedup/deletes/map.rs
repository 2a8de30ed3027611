//! Remembered deletes in memory, and in the JSON of the shard state. There is no I/O here.

use hashbrown::HashMap;
use memwal_memory::{Charge, Pool};
use memwal_memtable::Key;
use memwal_table::{DeletedBy, Generation, RememberedDelete};
use serde::{Deserialize, Serialize};

/// The memory of a remembered delete besides its key's bytes, including its share of the hash table.
const DELETE_BYTES: usize = 128;

/// A remembered delete, as stored in the state delta of a log entry or a state file.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Delete {
    key: StoredKey,
    sequence: i128,
    at_ms: u64,
    /// In a log entry, `None` stands for a write in the generation of the entry's rows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(rename = "generation")]
    pub(crate) by: Option<DeletedBy>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(untagged)]
enum StoredKey {
    Word(u64),
    Bytes(#[serde(with = "as_base64")] Box<[u8]>),
}

/// The last delete of each key.
#[derive(Debug)]
pub(crate) struct DeleteMap {
    by_key: HashMap<StoredKey, RememberedDelete>,
    memory: Charge,
}

impl Delete {
    pub(crate) fn new(key: Key<'_>, sequence: i128, at_ms: u64) -> Self {
        Self {
            key: key.into(),
            sequence,
            at_ms,
            by: None,
        }
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.key.memory_bytes()
    }
}

impl From<Key<'_>> for StoredKey {
    fn from(key: Key<'_>) -> Self {
        match key {
            Key::Word(word) => Self::Word(word),
            Key::Bytes(bytes) => Self::Bytes(bytes.into()),
        }
    }
}

impl StoredKey {
    fn memory_bytes(&self) -> usize {
        match self {
            Self::Word(_) => DELETE_BYTES,
            Self::Bytes(bytes) => DELETE_BYTES + bytes.len(),
        }
    }
}

impl DeleteMap {
    pub(crate) fn new(memory: &Pool) -> Self {
        Self {
            by_key: HashMap::new(),
            memory: memory.charge(0),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    /// Whether it should move to a file. A map may grow to half of what is still free, so however many
    /// there are, some memory is left. One that is tiny stays, so that idle shards cannot make
    /// a busy one write a file at every flush.
    pub(crate) fn is_too_large(&self) -> bool {
        let (limit, used) = (
            self.memory.pool().limit_bytes(),
            self.memory.pool().used_bytes(),
        );
        self.memory.bytes() > (limit.saturating_sub(used) / 2).max(limit / 256)
    }

    #[inline]
    pub(crate) fn get(&self, key: Key<'_>) -> Option<&RememberedDelete> {
        self.by_key.get(&StoredKey::from(key))
    }

    /// A key's deletes arrive in the order in which they happened.
    pub(crate) fn record(&mut self, delete: &Delete) {
        let remembered = RememberedDelete {
            sequence: delete.sequence,
            at_ms: delete.at_ms,
            by: delete.by.unwrap_or(DeletedBy::Write(Generation(0))),
        };
        if self.by_key.insert(delete.key.clone(), remembered).is_none() {
            self.memory.set(self.memory.bytes() + delete.memory_bytes());
        }
    }

    /// Leaves an empty map in its place.
    pub(crate) fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(self.memory.pool()))
    }

    pub(crate) fn forget_before(&mut self, since_ms: u64) {
        let old = self.by_key.extract_if(|_, delete| delete.at_ms < since_ms);
        let freed: usize = old.map(|(key, _)| key.memory_bytes()).sum();
        self.memory.set(self.memory.bytes() - freed);
        self.by_key.shrink_to(self.by_key.len() * 2);
    }

    pub(crate) fn to_list(&self) -> Vec<Delete> {
        let stored = |(key, delete): (&StoredKey, &RememberedDelete)| Delete {
            key: key.clone(),
            sequence: delete.sequence,
            at_ms: delete.at_ms,
            by: Some(delete.by),
        };
        self.by_key.iter().map(stored).collect()
    }

    pub(crate) fn for_each(&self, visit: &mut dyn FnMut(Key<'_>, RememberedDelete)) {
        for (key, delete) in &self.by_key {
            match key {
                StoredKey::Word(word) => visit(Key::Word(*word), *delete),
                StoredKey::Bytes(bytes) => visit(Key::Bytes(bytes), *delete),
            }
        }
    }
}

mod as_base64 {
    use base64::Engine;
    use base64::prelude::BASE64_STANDARD;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    pub(super) fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Box<[u8]>, D::Error> {
        let bytes = BASE64_STANDARD.decode(String::deserialize(from)?);
        bytes.map(Vec::into).map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use memwal_memory::{Accountant, PoolName};

    use super::*;

    #[test]
    fn a_delete_is_remembered_until_it_expires_and_then_frees_its_memory() {
        let memory = Accountant::with_fixed(0, &[(PoolName::Deletes, 5 * DELETE_BYTES)]);
        let mut deletes = DeleteMap::new(&memory.pool(PoolName::Deletes));
        let written = [
            Delete::new(Key::Word(u64::MAX), i128::MIN, 1000),
            Delete::new(Key::Bytes(b"1"), 9, 2000),
        ];
        let read: Vec<Delete> =
            serde_json::from_slice(&serde_json::to_vec(&written).unwrap()).unwrap();
        read.iter().for_each(|delete| deletes.record(delete));
        let sequence = |deletes: &DeleteMap, key| deletes.get(key).map(|found| found.sequence);
        assert_eq!(sequence(&deletes, Key::Word(u64::MAX)), Some(i128::MIN));
        assert!(deletes.is_too_large());
        deletes.forget_before(1001);
        assert!(!deletes.is_too_large());
        assert_eq!(sequence(&deletes, Key::Word(u64::MAX)), None);
        assert_eq!(sequence(&deletes, Key::Bytes(b"1")), Some(9));
    }
}
