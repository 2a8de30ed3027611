//! What the engine asks of a table's shards, on whichever nodes they are.

use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::future::join_all;
use memwal_storage::TableName;
use memwal_table::snapshot::{Error as ReadError, TableReader};

use super::cluster::{Cluster, Reply, Task};
use crate::catalog::barrier::Entered;
use crate::dedup::offsets::AppliedOffsets;
use crate::shard_writer::{Applied, Origin, Outcome};
use crate::write::route::ShardBatch;
use crate::{Engine, Error, LiveTable, Reservation, Result};

/// Each further attempt means that shards have moved during the last one.
const MAX_ATTEMPTS: usize = 8;

impl Engine {
    /// Returns once every part is durable, with what became of each, in any order.
    pub(crate) async fn log_parts(
        &self,
        table: &Entered,
        parts: Vec<(ShardBatch, Origin)>,
        memory: Reservation,
    ) -> Result<Vec<Applied>> {
        let Some(cluster) = &self.cluster else {
            return table.log_parts(parts, memory).await;
        };
        let tasks = parts
            .into_iter()
            .map(|(part, origin)| (part, Task::Write(origin)))
            .collect();
        let replies = Box::pin(self.route(
            &**cluster,
            table,
            table.fingerprint_of_rows()?,
            tasks,
            memory,
        ))
        .await?;
        let written = replies.into_iter().filter_map(|reply| match reply {
            Reply::Written(outcome) => Some(settled(outcome)),
            _ => None,
        });
        written.collect()
    }

    /// The marks of each shard that rows are routed to. See [`Task::AppliedOffsets`] for `must_confirm`.
    pub(crate) async fn applied_offsets(
        &self,
        table: &LiveTable,
        must_confirm: bool,
    ) -> Result<Vec<AppliedOffsets>> {
        let Some(cluster) = &self.cluster else {
            return table.applied_offsets();
        };
        let replies = self
            .ask_all(&**cluster, table, Task::AppliedOffsets { must_confirm })
            .await?;
        let applied_offsets = replies.into_iter().filter_map(|reply| match reply {
            Reply::AppliedOffsets(applied_offsets) => Some(applied_offsets),
            _ => None,
        });
        Ok(applied_offsets.collect())
    }

    /// Returns a version of the base table that holds every write acknowledged so far, by any node.
    pub async fn sync(&self, name: &TableName) -> Result<u64> {
        self.retry_on_rebalance(name, |table| async move {
            if let Some(cluster) = &self.cluster {
                self.ask_all(&**cluster, &table, Task::Flush).await?;
                table
                    .table()
                    .refresh_shards(0..table.table().shards().len())
                    .await?;
            }
            Ok(table.sync().await?)
        })
        .await
    }

    /// Syncs, compacts, catches up indexes and collects garbage. Returns the version after that.
    pub async fn optimize(&self, name: &TableName) -> Result<u64> {
        self.sync(name).await?;
        self.retry_on_rebalance(name, |table| async move { Ok(table.maintain().await?) })
            .await
    }

    /// A reader that has every write acknowledged so far: to `keys`, if they are given.
    pub async fn reader(
        &self,
        name: &TableName,
        keys: Option<&RecordBatch>,
    ) -> std::result::Result<Arc<TableReader>, ReadError> {
        let mut attempts_left = MAX_ATTEMPTS;
        loop {
            attempts_left -= 1;
            let table = self.table(name).await.map_err(Error::into_table_error)?;
            let outcome = match table.table().check_running() {
                Ok(()) => table.reader().catch_up(keys).await,
                Err(reason) => Err(reason.into()),
            };
            if outcome.is_ok() || !self.is_outdated(&table) || attempts_left == 0 {
                return outcome.map(|()| table.reader().clone());
            }
        }
    }

    /// Like [`Self::table`], with what other processes have committed to it.
    pub async fn latest_table(&self, name: &TableName) -> Result<Arc<LiveTable>> {
        if self.is_shared() {
            drop(self.table(name).await?.table().refresh().await);
        }
        self.table(name).await
    }

    async fn ask_all(
        &self,
        cluster: &dyn Cluster,
        table: &LiveTable,
        task: Task,
    ) -> Result<Vec<Reply>> {
        let tasks = (0..table.routed_shards())
            .map(|shard| (ShardBatch::empty(shard), task.clone()))
            .collect();
        let fingerprint = table.table().base().fingerprint();
        self.route(cluster, table, fingerprint, tasks, Reservation::default())
            .await
    }

    async fn retry_on_rebalance<Work: Future<Output = Result<u64>>>(
        &self,
        name: &TableName,
        work: impl Fn(Arc<LiveTable>) -> Work,
    ) -> Result<u64> {
        for _ in 0..MAX_ATTEMPTS {
            let table = self.table(name).await?;
            match work(table.clone()).await {
                Err(_) if self.is_outdated(&table) => {}
                outcome => return outcome,
            }
        }
        Err(Error::moving())
    }
}

impl LiveTable {
    /// Like [`Engine::log_parts`], for shards of this process. The parts are queued in their order.
    pub(crate) async fn log_parts(
        &self,
        parts: Vec<(ShardBatch, Origin)>,
        mut memory: Reservation,
    ) -> Result<Vec<Applied>> {
        let (is_whole, mut answers) = (parts.len() == 1, Vec::new());
        for (part, origin) in parts {
            let writer = self.writer(part.shard)?;
            let mut write = part.into_write(origin, &mut memory);
            if is_whole {
                // Rows that were not copied keep the request's body alive.
                write.memory.absorb(std::mem::take(&mut memory));
            }
            answers.push(writer.write(write));
        }
        join_all(answers)
            .await
            .into_iter()
            .map(|answer| settled(answer?))
            .collect()
    }
}

fn settled(outcome: Outcome) -> Result<Applied> {
    match outcome {
        Outcome::Durable(applied) => Ok(applied),
        Outcome::NoRoom => Err(Error::NoRoom),
        Outcome::KeyReused => Err(Error::KeyReused),
        Outcome::OutOfStep => Err(Error::OutOfStep),
    }
}
