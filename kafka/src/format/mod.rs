//! Turns messages into rows.

pub(crate) mod convert;
mod create;
pub(crate) mod debezium;
pub(crate) mod departures;
mod doubts;
mod infer;
pub(crate) mod keys;
pub(crate) mod message;
pub(crate) mod rows;
