//! Everything about a table that is in storage: its definition, its base table, its shards and
//! their generations.
//!
//! ```text
//! <data>/<name>.lance/              the base table, an ordinary Lance dataset
//!     _mem_wal/<shard>/manifest/    who owns the shard, and which generations it has
//!     _mem_wal/<shard>/wal/         the log
//!     _mem_wal/<shard>/*_gen_<n>/   a flushed MemTable, itself a Lance dataset
//!     _mem_wal/<shard>/state/       idempotency records, applied offsets and remembered deletes
//! ```

// The futures of Lance's scanner nest deeper than the default allows.
#![recursion_limit = "256"]

mod base;
pub mod blob;
mod checksums;
mod commit;
mod conform;
mod damage;
mod dataset;
pub mod ddl;
mod embedded;
mod error;
mod expiry;
mod fingerprint;
mod fragment;
pub mod fsck;
pub mod gc;
mod generation;
mod history;
mod index;
mod key_index;
mod lance_schema;
mod lance_text;
mod layout;
mod mem_wal_index;
mod newer_lance;
mod refs;
mod shard;
mod slim_deletes;
pub mod snapshot;
mod sorted_file;
mod table;
#[cfg(test)]
mod tests;
mod version_page;

pub use base::Base;
pub use checksums::Checksums;
pub use commit::expiries::{Expiries, ExpiryNumber, ExpiryStep};
pub use commit::job::Job;
pub use commit::lock::{fence_former_owner, resolve_indeterminate_commit};
pub use commit::{Commit, CommitLock, MAX_COMMIT_ATTEMPTS, MayConflict, retry_on_conflict};
pub use conform::{conform, conform_array, conform_column};
pub use damage::Damage;
pub use dataset::manifests;
pub use ddl::by_address::{delete_addresses, delete_as_step, update_addresses};
pub use embedded::EmbeddedColumn;
pub use error::{Error, Result};
pub use fingerprint::Fingerprint;
pub use fragment::cells_id::CellsId;
pub use fragment::columns::scan_columns;
pub use fragment::file::{
    FragmentWriter, all_rows, batch_rows, deleted_rows, file_bytes, live_rows, with_deletions,
};
pub use fragment::rows::{AddressedRows, RowAddress, scan_rows, scan_rows_of};
pub use gc::own_files::{TableFile, new_data_file_name};
pub use generation::{
    Generation, GenerationRef, StoredGeneration, first_write_of, open_generation,
    verify_generation, write_generation,
};
pub use index::describe::IndexDetails;
pub use index::params::{VectorParams, distance_type, lance_params, text_params};
pub use index::{IndexStatus, Indexes, StoredIndex, segment_covers};
pub use key_index::{Hit, KeyFileUpkeep, KeyIndex, Probe};
pub use lance_text::{dotted_name, field_path, schema_as_json, type_from_json};
pub use layout::{Layout, tombstones};
pub use mem_wal_index::{marked_key, schema_with_key_markers};
pub use refs::{Refs, VersionRef, root_version};
pub use shard::{
    DeleteFiles, DeleteFilter, DeletedBy, LogTail, Ownership, RememberedDelete, Router, Shard,
    ShardGarbage, ShardId, ShardManifest, StateDir, StateFile,
};
pub use slim_deletes::{to_deletes, to_logged};
pub use table::Table;
pub use version_page::VersionPage;
