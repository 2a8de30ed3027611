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
