//! Makes this server a node of a cluster: Kubernetes Leases say who is alive, and HTTP carries the calls.

mod api;
mod expiry;
mod leases;
pub(crate) mod peers;
mod settings;

use std::net::SocketAddr;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use memwal_ingest::{CallFailure, Cluster, Gathered, Node, Role, Roster};
use memwal_storage::TableName;
use tokio::sync::watch;

use crate::Failure;
use leases::Leases;
use peers::Peers;

pub(crate) use settings::{Given, Settings};

#[derive(Debug)]
pub(crate) struct Member {
    pub(crate) leases: Arc<Leases>,
    pub(crate) peers: Peers,
}

impl Member {
    /// Nobody hears of this node before [`Leases::join`].
    pub(crate) async fn new(
        settings: &Settings,
        role: Role,
        listening: SocketAddr,
        authority: Option<Vec<reqwest::Certificate>>,
    ) -> Result<Self, Failure> {
        let leases = Leases::new(settings, settings.address(listening)?, role).await?;
        Ok(Self {
            peers: Peers::new(&settings.secret, leases.roster(), authority)?,
            leases: leases.into(),
        })
    }
}

#[async_trait]
impl Cluster for Member {
    fn roster(&self) -> watch::Receiver<Arc<Roster>> {
        self.leases.roster()
    }

    async fn refresh(&self) -> memwal_ingest::Result<()> {
        self.leases.refresh().await
    }

    async fn gather(&self, table: &TableName) -> memwal_ingest::Result<Gathered> {
        self.leases.gather(table).await
    }

    async fn call(&self, node: &Node, call: Bytes) -> Result<Bytes, CallFailure> {
        self.peers.post(node, peers::CALL_ROUTE, call).await
    }
}
