//! What a table remembers so that a repeated or late write has no second effect.

pub(crate) mod carried_over;
pub(crate) mod deletes;
pub(crate) mod idempotency;
pub mod offsets;
pub(crate) mod repeats;
