//! Creating, changing and dropping tables while they take writes.

pub(crate) mod alter;
mod declared;
