//! What differs between runs, in the table and in its servers.

use std::time::Duration;

use memwal_memory::{Accountant, PoolName};
use memwal_schema::Definition;
use serde_json::json;

use crate::Outcome;

/// How the table is defined and served.
#[derive(Clone, Debug)]
pub(crate) struct Shape {
    pub(crate) shards: u32,
    /// How many nodes a cluster should have. `None` for servers that each want the directory alone.
    pub(crate) nodes: Option<usize>,
    pub(crate) is_keyed: bool,
    /// The table is created without its key, and gets it while it takes writes.
    pub(crate) has_late_key: bool,
    /// Upserts bring a column `c`, which is renamed and dropped, and `b` starts as `int32` and is widened.
    pub(crate) changes_columns: bool,
    pub(crate) has_sequence: bool,
    pub(crate) has_index: bool,
    pub(crate) has_stable_row_ids: bool,
    /// If not, the first write that has `b` adds it.
    pub(crate) declares_b: bool,
    /// Every so many writes are large enough for a merge to adopt their generation.
    pub(crate) large_every: i64,
    pub(crate) freshness: &'static str,
    pub(crate) gc_grace: Duration,
    /// With little, some or all keys and remembered deletes go to files.
    pub(crate) spill_bytes: usize,
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            shards: 1,
            nodes: None,
            is_keyed: true,
            has_late_key: false,
            changes_columns: false,
            has_sequence: false,
            has_index: false,
            has_stable_row_ids: false,
            declares_b: true,
            large_every: i64::MAX,
            freshness: "1h",
            gc_grace: Duration::ZERO,
            spill_bytes: 1 << 20,
        }
    }
}

impl Shape {
    /// The budget of one process.
    pub(crate) fn memory(&self) -> Accountant {
        let small = [
            (PoolName::KeyIndexes, self.spill_bytes),
            (PoolName::KeySorts, self.spill_bytes / 4),
            (PoolName::Deletes, self.spill_bytes),
        ];
        Accountant::with_fixed(1 << 30, &small)
    }

    pub(crate) fn definition(&self) -> Outcome<Definition> {
        let column = |name, spelling| json!({"name": name, "type": spelling});
        let mut columns = vec![
            column("id", "int64"),
            column("a", "int64"),
            column("seq", "int64"),
            column("pad", "binary"),
        ];
        if self.declares_b {
            columns.push(column(
                "b",
                if self.changes_columns {
                    "int32"
                } else {
                    "int64"
                },
            ));
        }
        let definition: Definition = serde_json::from_value(json!({
            "columns": columns,
            "key": Vec::from_iter((self.is_keyed && !self.has_late_key).then_some("id")),
            "sequence": self.has_sequence.then_some("seq"),
            "indexes": Vec::from_iter(self.has_index.then(|| json!({"column": "a", "type": "btree"}))),
            "stable_row_ids": self.has_stable_row_ids,
            "shards": self.shards,
            "freshness": self.freshness,
            "retain": "0s",
        }))?;
        Ok(if self.has_late_key {
            definition.awaiting_key()
        } else {
            definition
        })
    }
}
