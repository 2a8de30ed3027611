//! A shard's writer: the one task that appends to its log and fills its MemTable.
//!
//! Group commit has no timer. An idle writer logs a write at once, and whatever arrives meanwhile
//! forms the next entry, unless `write_interval` holds that back. Nothing is acknowledged, and
//! nothing enters the MemTable, until its entry is durable.

mod buffer;
pub(crate) mod expected;
mod flush;
mod group;
mod handle;
mod lag;
mod materialize;
mod recovery;
pub(crate) mod resolve;
mod state;
mod vectors;

use std::sync::Arc;
use std::time::Duration;

use memwal_memory::Accountant;
use memwal_merger::Merger;
use memwal_storage::Backoff;
use memwal_table::snapshot::TableReader;
use memwal_table::{Error, Result, Table};
use memwal_wal::Appender;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep_until};
use tokio_util::task::TaskTracker;

use crate::dedup::carried_over::CarriedOver;
use crate::dedup::deletes::Deletes;
use crate::dedup::idempotency::{Deletions, IdempotencyRecords};
use crate::row_pool::RowPool;
use buffer::Buffer;
use flush::Frozen;
use group::{Group, PendingEntry};
use handle::Command;

pub(crate) use handle::{Applied, Origin, Outcome, ShardWriter, Write};

/// An entry takes no further writes once it is this large.
const MAX_GROUP_BYTES: usize = 16 << 20;
const MAX_RETRY_WAIT: Duration = Duration::from_secs(2);

/// What the writers of one table share.
#[derive(Debug)]
pub(crate) struct WriterContext {
    pub(crate) table: Arc<Table>,
    pub(crate) merger: Arc<Merger>,
    pub(crate) is_maintained_elsewhere: bool,
    pub(crate) row_pool: Arc<RowPool>,
    pub(crate) memory: Accountant,
    pub(crate) records: Arc<Mutex<IdempotencyRecords>>,
    pub(crate) deletes: Arc<Deletes>,
    pub(crate) carried_over: CarriedOver,
    pub(crate) reader: Arc<TableReader>,
    pub(crate) memtable_bytes: usize,
    pub(crate) write_interval: Duration,
    /// The most that one group's patches may take once they are materialised.
    pub(crate) completed_bytes: usize,
    pub(crate) tasks: TaskTracker,
    /// Where flushes run, apart from the threads that acknowledge.
    pub(crate) background: Handle,
}

impl WriterContext {
    /// Runs `task` in the background until it ends or the table stops.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let table = self.table.clone();
        let until_stopped = async move {
            tokio::select! {
                () = task => {}
                _ = table.stopped() => {}
            }
        };
        self.tasks.spawn_on(
            self.table.clone().supervise(until_stopped),
            &self.background,
        );
    }

    pub(crate) async fn close(&self, reason: Error) {
        self.table.stop(reason);
        self.tasks.close();
        self.tasks.wait().await;
    }
}

struct Writer {
    shared: Arc<WriterContext>,
    appender: Appender,
    buffer: Buffer,
    /// An entry whose append failed. It may have landed, or land later, so its slot can take no
    /// other bytes: it is repeated until it is durable, and then applied like any other.
    indeterminate: Option<PendingEntry>,
    retry_at: Instant,
    backoff: Backoff,
    /// When the next group may form.
    next_group_at: Instant,
}

impl Writer {
    fn new(shared: Arc<WriterContext>, appender: Appender, buffer: Buffer) -> Self {
        Self {
            shared,
            appender,
            buffer,
            indeterminate: None,
            retry_at: Instant::now(),
            next_group_at: Instant::now(),
            backoff: Backoff::up_to(MAX_RETRY_WAIT),
        }
    }

    async fn run(
        mut self,
        mut commands: mpsc::UnboundedReceiver<Command>,
        flusher: mpsc::Sender<Frozen>,
    ) {
        let table = self.shared.table.clone();
        let mut pressure = self.shared.row_pool.pressure();
        let mut stopped = std::pin::pin!(table.stopped());
        loop {
            let deadline = self.buffer.deadline();
            tokio::select! {
                biased;
                _ = &mut stopped => return,
                // While the flusher is behind, the MemTable just keeps growing within the budget.
                Ok(slot) = flusher.reserve(), if self.buffer.is_due() => slot.send(self.buffer.freeze()),
                () = sleep_until(deadline.unwrap_or(self.retry_at)), if deadline.is_some() => {
                    self.buffer.make_due();
                }
                Ok(()) = pressure.changed(), if deadline.is_some() => self.buffer.relieve_pressure(),
                Some(first) = commands.recv() => self.handle(first, &mut commands).await,
                () = sleep_until(self.retry_at), if self.indeterminate.is_some() => {
                    let appended = self.append_pending().await;
                    self.stop_if_fatal(&appended);
                }
            }
        }
    }

    async fn handle(&mut self, first: Command, commands: &mut mpsc::UnboundedReceiver<Command>) {
        if !self.shared.write_interval.is_zero() {
            sleep_until(self.next_group_at).await;
            self.next_group_at = Instant::now() + self.shared.write_interval;
        }
        let mut writes = Vec::new();
        let mut bytes = 0;
        let mut next = Some(first);
        while let Some(command) = next {
            match command {
                Command::Write(write, reply) => {
                    // A conditional write is checked against applied rows, so it starts a new group. An expiry
                    // reads those too, and later writes must see the deletes that it records, so it is alone.
                    let is_expiry = matches!(write.origin, Origin::Expiry(_));
                    if write.expected.is_some() || is_expiry {
                        self.answer(std::mem::take(&mut writes)).await;
                    }
                    bytes += write.memory.bytes();
                    writes.push((write, reply));
                    if is_expiry {
                        self.answer(std::mem::take(&mut writes)).await;
                    }
                }
                // A caller that has gone away needs no answer.
                Command::Flush(reply) => drop(reply.send(self.buffer.make_due())),
            }
            next = (bytes < MAX_GROUP_BYTES)
                .then(|| commands.try_recv().ok())
                .flatten();
        }
        self.answer(writes).await;
    }

    async fn answer(&mut self, writes: Vec<(Write, oneshot::Sender<Result<Outcome>>)>) {
        if writes.is_empty() {
            return;
        }
        let (writes, replies): (Vec<_>, Vec<_>) = writes.into_iter().unzip();
        let outcomes = self.commit(writes).await;
        self.stop_if_fatal(&outcomes);
        for (index, reply) in replies.into_iter().enumerate() {
            let outcome = outcomes.as_ref().map(|outcomes| outcomes[index].clone());
            drop(reply.send(outcome.map_err(Error::clone)));
        }
    }

    /// All outcomes of a group stand or fall together, since later ones can rest on earlier ones.
    async fn commit(&mut self, mut writes: Vec<Write>) -> Result<Vec<Outcome>> {
        self.append_pending().await?;
        let mut conflicts = Vec::new();
        if let Some(Write {
            expected: Some(expected),
            batches,
            origin,
            ..
        }) = writes.first_mut()
        {
            conflicts = Box::pin(expected.enforce(&self.shared.reader, batches)).await?;
            // Only a `replace` has both a record and expectations, and those are all for its deletes.
            if let Origin::Request(record) = origin {
                record.deletions = Deletions {
                    made: expected.key_count() - conflicts.len(),
                    in_conflict: conflicts.len(),
                };
            }
        }
        let (epoch, shard_state) = (self.appender.epoch(), self.buffer.shard_state());
        let Group {
            mut outcomes,
            logged,
        } = Group::resolve(writes, &self.shared, shard_state, epoch).await?;
        if let Some(Outcome::Durable(applied)) = outcomes.first_mut() {
            applied.conflicts = conflicts;
        }
        match logged {
            Some(logged) => {
                self.indeterminate = Some(logged);
                self.append_pending().await?;
            }
            // A group that appends nothing cannot collide with a fence, so check for one explicitly.
            None => self.appender.confirm().await?,
        }
        debug_assert!(self.indeterminate.is_none(), "invariant 2");
        Ok(outcomes)
    }

    /// Makes the indeterminate entry durable, if there is one.
    async fn append_pending(&mut self) -> Result<()> {
        let Some(logged) = self.indeterminate.take() else {
            return Ok(());
        };
        match self.appender.append(&logged.entry).await {
            Ok(position) => {
                self.backoff.reset();
                self.buffer.apply(position, logged.contents)
            }
            Err(error) => {
                self.indeterminate = Some(logged);
                self.retry_at = Instant::now() + self.backoff.failed();
                Err(error.into())
            }
        }
    }

    fn stop_if_fatal<T>(&self, result: &Result<T>) {
        match result {
            Err(error) if error.is_fatal() => self.shared.table.stop(error.clone()),
            Err(error) => {
                tracing::warn!(table = %self.shared.table.name(), "a group of writes failed: {error}")
            }
            Ok(_) => {}
        }
    }
}
