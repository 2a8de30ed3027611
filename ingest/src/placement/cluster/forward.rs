//! Takes tasks to their shards' owners, and follows a shard that moves.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use memwal_storage::{Backoff, TableName};
use memwal_table::Fingerprint;
use tokio::time::{Instant, sleep, timeout};

use super::answer::carry_out;
use super::wire::{Answers, Call, Reply, Request, Task, TaskError, memory_bytes};
use super::{CallFailure, Cluster, Node};
use crate::write::ShardBatch;
use crate::{Catalog, Error, LiveTable, Reservation, Result, compute};

/// Long enough for a dead node's lease to run out, and for its shards to be replayed.
const MAX_MOVE_TIME: Duration = Duration::from_secs(20);
const MAX_RETRY_WAIT: Duration = Duration::from_millis(400);
const MAX_ANNOUNCEMENT_TIME: Duration = Duration::from_secs(5);

type Tasks = Vec<(ShardBatch, Task)>;

pub(super) struct Forwarder<'a> {
    pub(super) catalog: &'a Catalog,
    pub(super) cluster: &'a dyn Cluster,
}

impl Forwarder<'_> {
    /// Returns the replies in any order; the tasks of one shard are queued in the order given. Some tasks
    /// may have run when this fails, so it never returns an error that blames the request.
    pub(super) async fn route(
        &self,
        table: &LiveTable,
        fingerprint: Fingerprint,
        mut tasks: Tasks,
        mut memory: Reservation,
    ) -> Result<Vec<Reply>> {
        let deadline = Instant::now() + MAX_MOVE_TIME;
        let mut backoff = Backoff::up_to(MAX_RETRY_WAIT);
        let (cluster, mut replies) = (self.cluster, Vec::new());
        loop {
            let membership = cluster.membership().borrow().clone();
            let mut by_owner: BTreeMap<Option<&str>, (Option<&Node>, Tasks)> = BTreeMap::new();
            for task in std::mem::take(&mut tasks) {
                let owner = membership.owner(table.name(), task.0.shard);
                let id = owner.map(|node| node.id.as_str());
                let (_, of_owner) = by_owner.entry(id).or_insert((owner, Vec::new()));
                of_owner.push(task);
            }
            let mut deliveries = Vec::new();
            for (owner, tasks) in by_owner.values() {
                let is_local = owner.is_some_and(|node| node.id == membership.own_id);
                let memory = is_local.then(|| memory.split(memory_bytes(tasks)));
                deliveries.push(self.deliver_to(*owner, table.name(), fingerprint, tasks, memory));
            }
            let answers: Vec<_> = join_all(deliveries).await.into_iter().flatten().collect();
            let sent = by_owner.into_values().flat_map(|(_, tasks)| tasks);

            let mut obstacle = None;
            for (task, answer) in sent.zip(answers) {
                match answer {
                    Ok(reply) => replies.push(reply),
                    Err(TaskError::NotNow(reason)) => {
                        let shard = task.0.shard;
                        obstacle = Some(format!("shard {shard} cannot be reached: {reason}"));
                        tasks.push(task);
                    }
                    Err(TaskError::Outdated) => {
                        drop(table.table().refresh().await);
                        return Err(Error::changed());
                    }
                    Err(TaskError::Failed(reason)) => return Err(Error::Upstream(reason)),
                }
            }
            match obstacle {
                None => return Ok(replies),
                Some(obstacle) if Instant::now() > deadline => {
                    return Err(Error::Upstream(obstacle));
                }
                Some(_) => sleep(backoff.failed()).await,
            }
            drop(timeout(MAX_RETRY_WAIT, cluster.refresh()).await);
        }
    }

    /// `local_memory` is given if the owner is this node.
    async fn deliver_to(
        &self,
        owner: Option<&Node>,
        table: &TableName,
        fingerprint: Fingerprint,
        tasks: &Tasks,
        local_memory: Option<Reservation>,
    ) -> Answers {
        let Some(node) = owner else {
            return vec![Err(TaskError::NotNow("no writer is alive".into())); tasks.len()];
        };
        let (catalog, cluster, to) = (self.catalog, self.cluster, &node.id);
        if let Some(memory) = local_memory {
            let tasks = tasks.clone();
            return carry_out(catalog, cluster, to, table, fingerprint, tasks, memory).await;
        }
        let call = Call {
            to: to.clone(),
            table: table.to_string(),
            request: Request::Shards {
                fingerprint,
                tasks: tasks.clone(),
            },
        };
        let outcome = async {
            let call = compute(memory_bytes(tasks), || call.encode())
                .map_err(|error| CallFailure::Undelivered(error.to_string()))?;
            let answers = serde_json::from_slice::<Answers>(&cluster.call(node, call).await?).ok();
            answers
                .filter(|answers| answers.len() == tasks.len())
                .ok_or(CallFailure::Unanswered("its answer is malformed".into()))
        };
        outcome.await.unwrap_or_else(|failure| {
            let task_error = |(_, task): &(ShardBatch, Task)| match &failure {
                CallFailure::Unanswered(reason) if !task.is_repeatable() => {
                    TaskError::Failed(format!("node {} did not answer: {reason}", node.address))
                }
                CallFailure::Unanswered(reason) | CallFailure::Undelivered(reason) => {
                    TaskError::NotNow(format!("node {}: {reason}", node.address))
                }
            };
            tasks.iter().map(task_error).map(Err).collect()
        })
    }
}

/// Asks the other writers to reload a table, and waits briefly for them.
pub(super) async fn announce(cluster: &dyn Cluster, table: &TableName) {
    let membership = cluster.membership().borrow().clone();
    let tell = async |node: &Node| {
        let call = Call {
            to: node.id.clone(),
            table: table.to_string(),
            request: Request::Reload,
        };
        if let Ok(call) = call.encode() {
            drop(timeout(MAX_ANNOUNCEMENT_TIME, cluster.call(node, call)).await);
        }
    };
    let mut telling = Vec::new();
    for node in membership.other_writers() {
        telling.push(tell(node));
    }
    join_all(telling).await;
}
