//! Carries out tasks on the shards of this node, for itself or for another.

use bytes::Bytes;
use futures::future::{BoxFuture, join_all, ready};
use futures::{FutureExt, TryFutureExt};
use memwal_storage::TableName;
use memwal_table::{Base, Error as TableError, Fingerprint};

use super::Cluster;
use super::wire::{Answers, Call, Reply, Request, Task, TaskError, malformed, memory_bytes};
use crate::dedup::repeats::record_of;
use crate::row_pool::Stage;
use crate::write::ShardBatch;
use crate::write::admit::admit;
use crate::{Catalog, Entered, Error, LiveTable, Reservation, Result, compute};

/// Answers a [`Cluster::call`]. `memory` covers `call`.
pub(super) async fn answer(
    catalog: &Catalog,
    cluster: &dyn Cluster,
    call: Bytes,
    memory: Reservation,
) -> Result<Vec<u8>> {
    let Call { to, table, request } = compute(call.len(), move || Call::decode(&call))?;
    drop(memory);
    let table = table.parse()?;
    let answers = match request {
        Request::Reload => catalog.reload(&table).await.map(|()| Answers::new())?,
        Request::Shards { fingerprint, tasks } => {
            let memory = Reservation::default();
            carry_out(catalog, cluster, &to, &table, fingerprint, tasks, memory).await
        }
    };
    serde_json::to_vec(&answers).map_err(malformed)
}

pub(super) async fn carry_out(
    catalog: &Catalog,
    cluster: &dyn Cluster,
    to: &str,
    table: &TableName,
    fingerprint: Fingerprint,
    tasks: Vec<(ShardBatch, Task)>,
    mut memory: Reservation,
) -> Answers {
    let count = tasks.len();
    let answers = async {
        let mut table = catalog.table(table).await?;
        let shards: Vec<_> = tasks.iter().map(|(part, _)| part.shard).collect();
        let has_shards =
            |table: &LiveTable| shards.iter().all(|shard| table.writer(*shard).is_ok());
        if !has_shards(&table) {
            // The sender may know of a move before we do.
            cluster.refresh().await?;
            table = catalog.table_as_assigned(table.name()).await?;
        }
        let is_write = tasks.iter().any(|(_, task)| matches!(task, Task::Write(_)));
        let entered = match is_write {
            true => Some(Entered::here(catalog, table.clone()).await?),
            false => None,
        };
        let table: &LiveTable = entered.as_deref().unwrap_or(&table);
        if !suits(table, &fingerprint, is_write).await? {
            return Ok(vec![Err(TaskError::Outdated); count]);
        }
        // A node that joins again has a new id. The sender of a call to the old id has given up on it.
        if !has_shards(table) || cluster.membership().borrow().own_id != to {
            return Err(Error::moving());
        }
        if is_write {
            admit(catalog, table, tasks.iter().map(|(part, _)| part)).await?;
            let row_pool = catalog.row_pool();
            let bytes = memory_bytes(&tasks).min(row_pool.ceiling_bytes() / 2);
            row_pool.assign(&mut memory, Some(table.name()));
            row_pool
                .resize(&mut memory, bytes, Stage::Forwarded)
                .await?;
        }
        let mut started = Vec::new();
        for (part, task) in tasks {
            started.push(begin(table, part, task, &mut memory)?);
        }
        let replies = join_all(started).await.into_iter();
        let answers = replies.map(|reply| reply.map_err(task_error_of_started));
        Ok::<Answers, _>(answers.collect())
    };
    answers
        .await
        .unwrap_or_else(|error| vec![Err(task_error_of_unstarted(error)); count])
}

/// Whether tasks that were made for `fingerprint` are right for this table.
async fn suits(table: &LiveTable, fingerprint: &Fingerprint, has_rows: bool) -> Result<bool> {
    let fits = |base: &Base| match has_rows {
        true => fingerprint.is_extended_by(base),
        false => fingerprint.has_shards_of(base),
    };
    // Our version may be the stale one, so refresh before refusing. Writing on it would drop a column
    // that the sender has added.
    Ok(fits(&table.base()) || fits(&*table.table().refresh().await?))
}

/// Queues the task at once.
fn begin<'a>(
    table: &'a LiveTable,
    part: ShardBatch,
    task: Task,
    memory: &mut Reservation,
) -> Result<BoxFuture<'a, memwal_table::Result<Reply>>> {
    let (shard, writer) = (part.shard, table.writer(part.shard)?);
    // A reply that appends nothing cannot collide with a fence, so it must check ownership itself.
    let confirm = move || table.table().refresh_shards([shard]);
    Ok(match task {
        Task::Write(origin) => writer
            .write(part.into_write(origin, memory))
            .map_ok(Reply::Written)
            .boxed(),
        Task::Flush => writer
            .flush()
            .and_then(move |()| confirm())
            .map_ok(|()| Reply::Flushed)
            .boxed(),
        Task::Recall(offered) => {
            ready(Ok(Reply::Recalled(record_of(table, shard, &offered)))).boxed()
        }
        Task::AppliedOffsets { must_confirm } => async move {
            if must_confirm {
                confirm().await?;
            }
            Ok(Reply::AppliedOffsets(writer.applied_offsets()))
        }
        .boxed(),
    })
}

fn task_error_of_unstarted(error: Error) -> TaskError {
    match error {
        Error::Table(TableError::NotFound) => TaskError::Outdated,
        Error::Table(TableError::Damaged(reason)) => TaskError::Failed(reason),
        transient => TaskError::NotNow(transient.to_string()),
    }
}

/// A writer that is fenced or closed still answers every write that it has begun to append. So a write
/// that gets only the reason for the stop is not in the log, and is safe to send again.
fn task_error_of_started(error: TableError) -> TaskError {
    match error {
        TableError::Fenced(_)
        | TableError::Resharded
        | TableError::Closed
        | TableError::NotFound => task_error_of_unstarted(error.into()),
        indeterminate => TaskError::Failed(indeterminate.to_string()),
    }
}
