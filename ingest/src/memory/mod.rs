//! How memory is accounted for.

pub(crate) mod budget;
