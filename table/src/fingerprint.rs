//! Schema fingerprints, which tell whether rows that one process has decoded and routed are valid in another.

use serde::{Deserialize, Serialize};
use uuid::Uuid;
use xxhash_rust::xxh3::Xxh3;

use crate::Base;

/// A digest of a table's sharding epoch, fields and sequence column.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Fingerprint {
    state_id: Uuid,
    last_field_id: i32,
    hash: u64,
}

impl Base {
    pub fn fingerprint(&self) -> Fingerprint {
        let last_field_id = self.dataset().schema().max_field_id().unwrap_or(0);
        Fingerprint {
            state_id: self.settings().state_id(),
            last_field_id,
            hash: self.hash_through(last_field_id),
        }
    }

    /// Whether this is the same table, with the same shards.
    pub fn has_shards_of(&self, fingerprint: &Fingerprint) -> bool {
        self.settings().state_id() == fingerprint.state_id
    }

    /// Whether this version differs from `fingerprint` at most by fields that were added since.
    pub fn extends(&self, fingerprint: &Fingerprint) -> bool {
        self.has_shards_of(fingerprint)
            && self.hash_through(fingerprint.last_field_id) == fingerprint.hash
    }

    fn hash_through(&self, last_field_id: i32) -> u64 {
        let mut hash = Xxh3::new();
        hash.update(
            self.settings()
                .sequence
                .as_deref()
                .unwrap_or_default()
                .as_bytes(),
        );
        for field in self
            .dataset()
            .schema()
            .fields_pre_order()
            .filter(|field| field.id <= last_field_id)
        {
            hash.update(format!("\0{} {} {}", field.id, field.logical_type, field.name).as_bytes());
        }
        hash.digest()
    }
}
