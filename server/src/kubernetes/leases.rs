//! The cluster's membership and table leases, kept in Kubernetes Leases.
//!
//! Each node renews a Lease of its own, and deletes any that has expired. So the membership is simply the
//! node Leases that exist, and two nodes that list them at the same time agree. A node that needs a table
//! exclusively creates a table Lease too, which is deleted when it is done or its node Lease is gone.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use memwal_ingest::{Error, Membership, Node, Role, TableLease};
use memwal_storage::{TableName, root_cause};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use super::Settings;
use super::api::{Lease, LeaseApi};
use super::expiry::LeaseExpiry;
use crate::Failure;

const ADDRESS: &str = "memwal/address";
const ROLE: &str = "memwal/role";
const TABLE: &str = "memwal/table";

const INTERVAL: Duration = Duration::from_secs(1);
/// The least time between two rounds, however many requests ask for a refresh.
const MIN_INTERVAL: Duration = Duration::from_millis(50);
const MAX_ROUND_TIME: Duration = Duration::from_secs(5);
const RENEWALS_PER_LEASE: u32 = 4;
const MAX_TABLE_LEASE_WAIT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub(crate) struct Leases {
    api: LeaseApi,
    pub(crate) address: String,
    role: Role,
    membership: watch::Sender<Arc<Membership>>,
    /// When the latest round began, and why it failed.
    rounds: watch::Sender<(Instant, Option<String>)>,
    hurry: Arc<Notify>,
    wanted: Mutex<BTreeMap<TableName, Weak<HeldTableLease>>>,
    is_leaving: AtomicBool,
}

/// A handle on a table lease, shared by its users on this node. Dropping the last wakes the loop to release it.
#[derive(Debug)]
struct HeldTableLease(Arc<Notify>);

/// What one round leaves to the next.
struct State {
    id: String,
    has_joined: bool,
    renewed_at: Instant,
    expiry: LeaseExpiry,
}

impl Drop for HeldTableLease {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

impl Leases {
    pub(super) async fn new(
        settings: &Settings,
        address: String,
        role: Role,
    ) -> Result<Self, Failure> {
        Ok(Self {
            api: LeaseApi::new(settings).await?,
            address,
            role,
            membership: watch::Sender::default(),
            rounds: watch::Sender::new((Instant::now(), None)),
            hurry: Arc::default(),
            wanted: Mutex::default(),
            is_leaving: AtomicBool::new(false),
        })
    }

    pub(super) fn membership(&self) -> watch::Receiver<Arc<Membership>> {
        self.membership.subscribe()
    }

    /// Returns once this node is a member, and keeps renewing its Lease in the background.
    pub(crate) async fn join(self: &Arc<Self>) -> Result<(), Error> {
        tokio::spawn(self.clone().run());
        self.refresh().await
    }

    /// Gives this node's shards up now, rather than when its Lease runs out.
    pub(crate) async fn leave(&self) -> Result<(), Error> {
        self.is_leaving.store(true, Ordering::Release);
        self.refresh().await
    }

    pub(super) async fn refresh(&self) -> Result<(), Error> {
        let (asked_at, mut rounds) = (Instant::now(), self.rounds.subscribe());
        self.hurry.notify_one();
        let round = rounds.wait_for(|(began_at, _)| *began_at >= asked_at).await;
        let failure = round.ok().and_then(|round| round.1.clone());
        failure.map_or(Ok(()), |failure| Err(Error::Upstream(failure)))
    }

    pub(super) async fn lease_table(&self, table: &TableName) -> Result<TableLease, Error> {
        let held = {
            let mut wanted = self.wanted.lock();
            let shared = wanted.get(table).and_then(Weak::upgrade);
            let held = shared.unwrap_or_else(|| HeldTableLease(self.hurry.clone()).into());
            wanted.insert(table.clone(), Arc::downgrade(&held));
            held
        };
        let began_at = Instant::now();
        while began_at.elapsed() < MAX_TABLE_LEASE_WAIT && !self.is_leaving.load(Ordering::Acquire)
        {
            self.refresh().await?;
            let membership = self.membership.borrow().clone();
            if membership.leased.get(table) == Some(&membership.own_id) {
                return Ok(Box::new(held));
            }
            sleep(INTERVAL / 5).await;
        }
        let message = "another node is changing it, or this one is leaving; try again";
        Err(Error::Upstream(message.into()))
    }

    async fn run(self: Arc<Self>) {
        let mut state = State {
            id: new_id(),
            has_joined: false,
            renewed_at: Instant::now(),
            expiry: LeaseExpiry::default(),
        };
        loop {
            let began_at = Instant::now();
            let round = async {
                while self.reconcile(&mut state).await? {}
                Ok::<_, Failure>(())
            };
            let failure = match timeout(MAX_ROUND_TIME, round).await {
                Ok(Ok(())) => None,
                Ok(Err(error)) => Some(root_cause(&*error).to_string()),
                Err(_) => Some("it does not answer".into()),
            };
            let failure = failure.map(|cause| {
                format!("cannot use the Leases of the Kubernetes API server: {cause}")
            });
            let (_, previous_failure) = self.rounds.send_replace((began_at, failure.clone()));
            if let (Some(failure), None) = (failure, previous_failure) {
                tracing::warn!("{failure}; shards stay where they are");
            }
            sleep(MIN_INTERVAL).await;
            let _ = timeout(INTERVAL - MIN_INTERVAL, self.hurry.notified()).await;
        }
    }

    /// Lists the Leases, publishes the membership, and renews, creates or deletes a Lease as needed.
    /// Returns whether the listing is now out of date.
    async fn reconcile(&self, state: &mut State) -> Result<bool, Failure> {
        let leases = self.api.list().await?;
        let versions = leases.iter().map(|lease| lease.version().into());
        state.expiry.observe(versions, Instant::now());
        let membership = self.publish(&leases, &state.id);
        let is_leaving = self.is_leaving.load(Ordering::Acquire);
        let own = leases
            .iter()
            .find(|lease| lease.annotation(ADDRESS) == Some(&self.address));
        match own {
            None if !is_leaving => {
                if std::mem::replace(&mut state.has_joined, true) {
                    tracing::warn!("this node's Lease ran out; joining again");
                    state.id = new_id();
                }
                let annotations = json!({ADDRESS: self.address, ROLE: self.role});
                let (id, address) = (&state.id, &self.address);
                self.api.create(id, "node", address, annotations).await?;
                return Ok(true);
            }
            // Delete the Lease of a dead predecessor at our address, or our own if we are leaving.
            Some(own) if !state.has_joined || (is_leaving && own.holder() == state.id) => {
                return self.api.delete(own).await.map(|()| true);
            }
            Some(own)
                if own.holder() == state.id
                    && state.renewed_at.elapsed() >= self.api.duration / RENEWALS_PER_LEASE =>
            {
                if !self.api.renew(own).await? {
                    return Ok(true);
                }
                state.renewed_at = Instant::now();
            }
            _ => {}
        }

        let wanted: Vec<_> = {
            let mut wanted = self.wanted.lock();
            wanted.retain(|_, held| held.strong_count() > 0);
            wanted.keys().cloned().collect()
        };
        let is_over = |lease: &&Lease| match lease.annotation(TABLE) {
            Some(table) if lease.holder() == state.id => {
                !wanted.iter().any(|wanted| wanted.as_str() == table)
            }
            Some(_) => !membership.has(lease.holder()),
            None => {
                lease.holder() != state.id && state.expiry.of(lease.version()) >= lease.duration()
            }
        };
        if let Some(lease) = leases.iter().find(is_over) {
            return self.api.delete(lease).await.map(|()| true);
        }
        for table in &wanted {
            if membership.has(&state.id) && !membership.leased.contains_key(table) {
                let (table, id) = (table.as_str(), &state.id);
                let annotations = json!({TABLE: table});
                self.api.create(id, "table", table, annotations).await?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn publish(&self, leases: &[Lease], own_id: &str) -> Arc<Membership> {
        let node = |lease: &Lease| {
            let role = serde_json::from_value(lease.annotation(ROLE)?.into()).ok()?;
            let address = lease.annotation(ADDRESS)?;
            Some(Node::new(lease.holder().into(), address.into(), role))
        };
        let leased = |lease: &Lease| {
            let table = lease.annotation(TABLE)?.parse().ok()?;
            Some((table, lease.holder().into()))
        };
        let mut nodes: Vec<_> = leases.iter().filter_map(node).collect();
        nodes.sort_by(|one, other| one.address.cmp(&other.address));

        let known = self.membership.borrow().clone();
        if known.nodes != nodes {
            let addresses: Vec<_> = nodes.iter().map(|node| node.address.as_str()).collect();
            tracing::info!("the cluster's nodes are now {addresses:?}");
        }
        let membership = Arc::new(Membership {
            own_id: own_id.into(),
            nodes,
            leased: leases.iter().filter_map(leased).collect(),
        });
        if known != membership {
            self.membership.send_replace(membership.clone());
        }
        membership
    }
}

fn new_id() -> String {
    Uuid::new_v4().to_string()
}
