//! A merger outside a cluster. It finds its tables as a node does, in a cluster of one.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use memwal_storage::TableName;
use tokio::sync::watch;

use super::{CallFailure, Cluster, Membership, Node, Role, TableLease};
use crate::Result;

#[derive(Debug)]
pub(crate) struct LoneMerger(watch::Sender<Arc<Membership>>);

impl LoneMerger {
    pub(crate) fn new() -> Self {
        let membership = Membership {
            nodes: vec![Node::new(String::new(), String::new(), Role::Merger)],
            ..Membership::default()
        };
        Self(watch::Sender::new(membership.into()))
    }
}

#[async_trait]
impl Cluster for LoneMerger {
    fn membership(&self) -> watch::Receiver<Arc<Membership>> {
        self.0.subscribe()
    }

    async fn refresh(&self) -> Result<()> {
        Ok(())
    }

    async fn lease_table(&self, _: &TableName) -> Result<TableLease> {
        Ok(Box::new(()))
    }

    async fn call(&self, _: &Node, _: Bytes) -> std::result::Result<Bytes, CallFailure> {
        let reason = "this merger is in no cluster";
        Err(CallFailure::Undelivered(reason.into()))
    }
}
