//! Turns messages into rows.

pub(crate) mod convert;
mod create;
pub(crate) mod debezium;
pub(crate) mod decoding;
mod filter;
pub(crate) mod headers;
mod infer;
mod input;
pub(crate) mod keys;
pub(crate) mod message;
mod projection;
mod reader;
pub(crate) mod rows;
