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

impl Fingerprint {
    pub fn of(base: &Base) -> Self {
        let last_field_id = base.dataset().schema().max_field_id().unwrap_or(0);
        Self {
            state_id: base.settings().state_id(),
            last_field_id,
            hash: hash_through(base, last_field_id),
        }
    }

    /// Whether `base` is the same table, with the same shards.
    pub fn has_shards_of(&self, base: &Base) -> bool {
        self.state_id == base.settings().state_id()
    }

    /// Whether `base` differs at most by fields that were added since.
    pub fn is_extended_by(&self, base: &Base) -> bool {
        self.has_shards_of(base) && self.hash == hash_through(base, self.last_field_id)
    }
}

fn hash_through(base: &Base, last_field_id: i32) -> u64 {
    let mut hash = Xxh3::new();
    let sequence = base.settings().sequence.as_deref();
    hash.update(sequence.unwrap_or_default().as_bytes());
    let fields = base.dataset().schema().fields_pre_order();
    for field in fields.filter(|field| field.id <= last_field_id) {
        let (id, kind, name) = (field.id, &field.logical_type, &field.name);
        hash.update(format!("\0{id} {kind} {} {name}", field.nullable).as_bytes());
    }
    hash.digest()
}
