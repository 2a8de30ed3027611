//! Makes this server a node of a cluster: Kubernetes Leases say who is alive, and HTTP carries the calls.

mod api;
mod expiry;
mod kubeconfig;
mod leases;
pub(crate) mod peers;
mod settings;
mod token;

use std::net::SocketAddr;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use memwal_ingest::{CallFailure, Cluster, Membership, Node, Role, TableLease};
use memwal_storage::TableName;
use tokio::sync::watch;

use crate::Failure;
use leases::Leases;
use peers::Peers;

pub(crate) use settings::{ClusterFlags, Settings};

#[derive(Debug)]
pub(crate) struct Member {
    pub(crate) leases: Arc<Leases>,
    pub(crate) peers: Peers,
}

impl Member {
    /// Other nodes do not see this one before [`Leases::join`].
    pub(crate) async fn new(
        settings: &Settings,
        role: Role,
        listening: SocketAddr,
        authority: Option<Vec<reqwest::Certificate>>,
    ) -> Result<Self, Failure> {
        let leases = Leases::new(settings, settings.address(listening)?, role).await?;
        Ok(Self {
            peers: Peers::new(&settings.secret, leases.membership(), authority)?,
            leases: leases.into(),
        })
    }
}

#[async_trait]
impl Cluster for Member {
    fn membership(&self) -> watch::Receiver<Arc<Membership>> {
        self.leases.membership()
    }

    async fn refresh(&self) -> memwal_ingest::Result<()> {
        self.leases.refresh().await
    }

    async fn lease_table(&self, table: &TableName) -> memwal_ingest::Result<TableLease> {
        self.leases.lease_table(table).await
    }

    async fn call(&self, node: &Node, call: Bytes) -> Result<Bytes, CallFailure> {
        self.peers.post(node, peers::CALL_ROUTE, call).await
    }
}
