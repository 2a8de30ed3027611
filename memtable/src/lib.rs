//! Rows held in memory, and the key lookup that the merger shares with them.

mod coalesce;
mod key_map;
mod keys;
mod memtable;
mod shared;
mod slots;
#[cfg(test)]
mod tests;

pub use coalesce::{batch_bytes, coalesce};
pub use key_map::{KeyMap, RowRef, RunId};
pub use keys::{Key, Keys};
pub use memtable::{MemTable, Snapshot};
pub use shared::{MemTables, SharedMemTable};
