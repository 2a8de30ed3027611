//! A running source: its settings, its consumer, and the loading of its batches.

mod batch;
pub(crate) mod brokers;
pub(crate) mod config;
pub(crate) mod consumer;
pub(crate) mod fetcher;
mod group;
mod load;
pub(crate) mod native;
pub(crate) mod secrets;
pub(crate) mod share;
pub(crate) mod status;
pub(crate) mod supervisor;
mod waiting;
