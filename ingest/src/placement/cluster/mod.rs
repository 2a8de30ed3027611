//! Several nodes on one data directory.
//!
//! A [`Cluster`] says which nodes are alive. From that, `membership` computes the same shard owners on
//! every node, and `discovery` opens the catalog's tables accordingly. A node decodes the requests that
//! it gets; `forward` sends each shard's part to its owner, encoded by `wire`, and `answer` carries it
//! out.
//!
//! Nodes may briefly disagree on the membership, and one may have been paused. Fencing keeps both safe.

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

/// What an engine needs to be a node: the membership, table leases, and calls to other nodes.
#[async_trait]
pub trait Cluster: std::fmt::Debug + Send + Sync {
    fn membership(&self) -> watch::Receiver<Arc<Membership>>;

    /// Returns once the membership is no older than this call.
    async fn refresh(&self) -> Result<()>;

    /// Returns once the membership shows this node's lease on the table. Dropping the value releases it.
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
