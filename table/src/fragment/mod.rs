//! Reading and writing single fragments, of the base table and of generations alike.

pub(crate) mod cells_id;
pub(crate) mod columns;
pub(crate) mod file;
pub(crate) mod keys;
pub(crate) mod rows;
