//! Creating, changing and dropping a table.

mod alter;
mod create;
pub(crate) mod drop;
mod late_key;
mod overwrite;
mod rename;
mod reshard;
pub(crate) mod restore;
mod rewrite;
pub(crate) mod upgrade;

pub use alter::{add_fields, alter, columns_to_widen};
pub use create::{check_index_columns, create, is_unmanaged};
pub use drop::{drop_table, is_being_dropped, last_dropped_version};
pub use late_key::{check_key, check_key_columns, set_key};
pub use overwrite::{check_not_overwritten, overwrite};
pub use rename::{check_rename, drop_column, rename_column};
pub use reshard::{carried_over, check_shards, reshard};
pub use restore::accept_restore;
pub use rewrite::{allowed_widening, overwrite_cells, widen_column};
pub use upgrade::needs_upgrade;
