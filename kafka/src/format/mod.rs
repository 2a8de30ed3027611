//! Turns messages into rows.

pub(crate) mod convert;
mod create;
pub(crate) mod debezium;
pub(crate) mod decoding;
pub(crate) mod departures;
mod doubts;
mod infer;
mod input;
pub(crate) mod keys;
pub(crate) mod message;
pub(crate) mod rows;
