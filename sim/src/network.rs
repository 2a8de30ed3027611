//! What the nodes of a simulated cluster share: their membership, table leases and calls.
//!
//! Each node sees the membership as of its last refresh, so nodes disagree for a while. One that does not
//! refresh in time is dropped from it, and joins again under a new id.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use memwal_ingest::{CallFailure, Cluster, Engine, Membership, Node, Result, Role, TableLease};
use memwal_storage::TableName;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::process::{Life, Process};

const RENEWAL_INTERVAL: Duration = Duration::from_millis(500);
const EXPIRY: Duration = Duration::from_secs(2);
const MAX_CALL_TIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct Network(Mutex<State>);

#[derive(Default)]
struct State {
    /// The members by address, each with the time of its last refresh.
    members: BTreeMap<String, (Node, Instant)>,
    leases: BTreeMap<TableName, String>,
    listeners: BTreeMap<String, (Arc<Process>, Weak<Engine>)>,
    joins: u64,
}

/// One node's connection to the network. Its address is the name of its process.
pub(crate) struct Link {
    network: Arc<Network>,
    process: Arc<Process>,
    view: watch::Sender<Arc<Membership>>,
}

struct Lease {
    network: Arc<Network>,
    table: TableName,
    holder: String,
}

impl Link {
    pub(crate) fn new(network: &Arc<Network>, process: &Arc<Process>) -> Arc<Self> {
        Arc::new(Self {
            network: network.clone(),
            process: process.clone(),
            view: watch::Sender::default(),
        })
    }

    /// Joins the cluster, takes calls for `engine`, and stays a member for as long as the process runs.
    pub(crate) async fn join(self: Arc<Self>, engine: &Arc<Engine>) {
        let listener = (self.process.clone(), Arc::downgrade(engine));
        self.network
            .0
            .lock()
            .listeners
            .insert(self.process.name.clone(), listener);
        self.renew().await;
        tokio::spawn(async move {
            loop {
                sleep(RENEWAL_INTERVAL).await;
                self.renew().await;
            }
        });
    }

    async fn renew(&self) {
        self.process.world.wait(1..10).await;
        self.process.until(Life::Running).await;
        let (mut state, address) = (self.network.0.lock(), &self.process.name);
        let State {
            members,
            leases,
            joins,
            ..
        } = &mut *state;
        members.retain(|_, (_, renewed)| renewed.elapsed() < EXPIRY);
        let (own, renewed) = members.entry(address.clone()).or_insert_with(|| {
            *joins += 1;
            self.process
                .world
                .note(address, format_args!("joins as {joins}"));
            (
                Node::new(joins.to_string(), address.clone(), Role::All),
                Instant::now(),
            )
        });
        *renewed = Instant::now();
        let own_id = own.id.clone();
        let nodes: Vec<_> = members.values().map(|(node, _)| node.clone()).collect();
        leases.retain(|_, holder| nodes.iter().any(|node| node.id == *holder));
        let now = Arc::new(Membership {
            own_id,
            nodes,
            leased: leases.clone(),
        });
        self.view
            .send_if_modified(|view| std::mem::replace(view, now.clone()) != now);
    }
}

#[async_trait]
impl Cluster for Link {
    fn membership(&self) -> watch::Receiver<Arc<Membership>> {
        self.view.subscribe()
    }

    async fn refresh(&self) -> Result<()> {
        self.renew().await;
        Ok(())
    }

    async fn lease_table(&self, table: &TableName) -> Result<TableLease> {
        loop {
            self.renew().await;
            let holder = self.view.borrow().own_id.clone();
            let is_free = !self.view.borrow().leased.contains_key(table);
            if is_free {
                self.network
                    .0
                    .lock()
                    .leases
                    .insert(table.clone(), holder.clone());
                let lease = Lease {
                    network: self.network.clone(),
                    table: table.clone(),
                    holder,
                };
                self.renew().await;
                return Ok(Box::new(lease));
            }
            self.process.world.wait(50..200).await;
        }
    }

    async fn call(&self, node: &Node, call: Bytes) -> std::result::Result<Bytes, CallFailure> {
        let world = &self.process.world;
        world.wait(1..10).await;
        self.process.until(Life::Running).await;
        let listener = self.network.0.lock().listeners.get(&node.address).cloned();
        let alive = listener.filter(|(process, _)| process.life() != Life::Dead);
        let Some((process, Some(engine))) =
            alive.map(|(process, engine)| (process, engine.upgrade()))
        else {
            return Err(CallFailure::Undelivered("the connection is refused".into()));
        };
        if world.loses_call() {
            return Err(CallFailure::Undelivered("the call is lost".into()));
        }
        world.count("forwarded");
        // Like a real call, it goes on if the caller stops waiting.
        let answering = tokio::spawn(async move {
            process.until(Life::Running).await;
            let answer = engine.answer(call, Default::default()).await;
            process.until(Life::Running).await;
            answer
        });
        match timeout(MAX_CALL_TIME, answering).await {
            Ok(Ok(Ok(answer))) if !world.loses_call() => Ok(answer.into()),
            Ok(Ok(Err(error))) => Err(CallFailure::Unanswered(error.to_string())),
            _ => Err(CallFailure::Unanswered("no answer comes".into())),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut state = self.network.0.lock();
        if state.leases.get(&self.table) == Some(&self.holder) {
            state.leases.remove(&self.table);
        }
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.process.fmt(f)
    }
}
