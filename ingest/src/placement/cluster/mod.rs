//! Several nodes on one data directory.
//!
//! A [`Cluster`] says which nodes are alive. From that, `membership` works out on each node alike who has
//! which shard, and the engine opens its tables accordingly. A node decodes the requests that it gets;
//! `forward` takes each shard's part to the owner, in the form of `wire`, and `answer` carries it out.
//!
//! Nodes may disagree for a moment, and one may have been paused.

mod answer;
mod clustered;
mod discovery;
mod forward;
mod lone_merger;
mod membership;
mod wire;

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use memwal_storage::TableName;
use tokio::sync::watch;

use crate::Result;

pub(crate) use clustered::Clustered;
pub(crate) use lone_merger::LoneMerger;
pub use membership::{Membership, Node, Role};

/// What an engine needs from the world to be a node.
#[async_trait]
pub trait Cluster: std::fmt::Debug + Send + Sync {
    fn membership(&self) -> watch::Receiver<Arc<Membership>>;

    /// Returns once the roster is no older than this call.
    async fn refresh(&self) -> Result<()>;

    /// Returns once the roster gives this node the whole table. That lasts until the value is dropped.
    async fn lease_table(&self, table: &TableName) -> Result<TableLease>;

    /// Gives `call` to [`crate::Engine::answer`] on another node, and returns the answer.
    async fn call(&self, node: &Node, call: Bytes) -> std::result::Result<Bytes, CallFailure>;
}

pub type TableLease = Box<dyn Send + Sync>;

#[derive(Debug)]
pub enum CallFailure {
    /// The node has done nothing.
    Undelivered(String),
    /// The node may have carried the call out, or may still.
    Unanswered(String),
}
