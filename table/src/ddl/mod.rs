//! Creating, changing and dropping a table.

pub(crate) mod alter;
pub(crate) mod by_address;
mod computed;
pub(crate) mod create;
pub(crate) mod drop;
mod field;
mod late_key;
mod overwrite;
mod rename;
pub(crate) mod reshard;
pub(crate) mod restore;
mod retype;
pub(crate) mod rewrite;
mod truncate;
pub(crate) mod upgrade;

pub use alter::{add_fields, alter, columns_to_widen, drop_index};
pub use computed::{Compute, Computed, add_computed, new_columns};
pub use create::{check_index_columns, create, create_with_rows, is_unmanaged};
pub use drop::{drop_table, is_being_dropped, last_dropped_version};
pub use field::{FieldChange, change_field};
pub use late_key::{check_key, check_key_columns, set_key};
pub use overwrite::{check_not_overwritten, overwrite};
pub use rename::{check_rename, drop_columns, find_field, rename_column};
pub use reshard::{carried_over, check_shards, reshard};
pub use restore::{accept_restore, check_restore, restore};
pub use retype::{allowed_widening, check_values_fit, retype_field, retyped_column, widen_column};
pub use rewrite::overwrite_cells;
pub use truncate::truncate;
pub use upgrade::needs_upgrade;
