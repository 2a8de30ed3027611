//! A running source: its consumer, and the loading of its batches.

pub(crate) mod batch;
pub(crate) mod brokers;
pub(crate) mod client;
pub(crate) mod consumer;
pub(crate) mod fetcher;
mod group;
pub(crate) mod handle;
mod load;
mod load_table;
pub(crate) mod msk;
pub(crate) mod native;
pub(crate) mod share;
mod stalled;
pub(crate) mod status;
mod supervisor;
mod waiting;
