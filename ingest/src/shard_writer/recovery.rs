//! Starting the writer of a claimed shard: load its state, then replay its log.

use std::sync::Arc;
use std::time::SystemTime;

use futures::future::join_all;
use memwal_memtable::{MemTables, batch_bytes};
use memwal_table::ddl::check_not_overwritten;
use memwal_table::{Error, LogTail, Ownership, Result, Shard, Table, first_write_of};
use memwal_wal::Position;
use tokio::sync::{mpsc, watch};

use super::buffer::Buffer;
use super::flush::{Flusher, Frozen};
use super::group::Contents;
use super::handle::{Flushed, Unflushed};
use super::lag::Lag;
use super::state::{ShardState, StateDelta};
use super::{ShardWriter, Writer, WriterContext};
use crate::row_pool::Stage;

impl ShardWriter {
    /// Returns once every write that any earlier writer acknowledged is recovered.
    pub(crate) async fn start(
        shared: Arc<WriterContext>,
        index: usize,
        claim: Ownership,
        memtables: Arc<MemTables>,
    ) -> Result<Self> {
        let table = shared.table.clone();
        let shard = table.shards()[index].clone();
        let (appender, replay_after) = (claim.appender, claim.replay_after);
        let shard_state = load_shard_state(&shared, index, replay_after).await?;

        let unflushed = Arc::new(Unflushed {
            memtables,
            lag: inherited_lag(&table, &shard).await.into(),
            ..Unflushed::default()
        });
        let (frozen, queue) = mpsc::channel(1);
        // Each MemTable in it holds a reservation, so the memory budget bounds this queue.
        let (replayed, backlog) = mpsc::unbounded_channel();
        let (commands, inbox) = mpsc::unbounded_channel();
        let (progress, flushed) = watch::channel(Flushed {
            through: replay_after,
            ..Flushed::default()
        });
        let flusher = Flusher {
            shared: shared.clone(),
            shard: shard.clone(),
            epoch: appender.epoch(),
            flushed: progress,
            unflushed: unflushed.clone(),
        };
        let flushing = table.clone().supervise(flusher.run(backlog, queue));
        shared.tasks.spawn_on(flushing, &shared.background);

        let applied_offsets = shard_state.applied_offsets();
        let mut buffer = Buffer::new(
            shared.clone(),
            unflushed.clone(),
            shard_state,
            replay_after,
            shard.manifest().next_generation(),
        );
        let handle = Self {
            table: table.clone(),
            shard: shard.id(),
            commands,
            flushed,
            unflushed,
            applied_offsets,
        };
        let entries = LogTail::between(shard.log(), replay_after, Position(appender.last().0 - 1));
        handle
            .replay(&shared, &shard, entries, &mut buffer, replayed)
            .await?;

        let writer = Writer::new(shared.clone(), appender, buffer);
        shared
            .tasks
            .spawn(table.supervise(writer.run(inbox, frozen)));
        Ok(handle)
    }

    /// Every slot up to our fence was filled once, so a missing entry is an error, not the end.
    async fn replay(
        &self,
        shared: &WriterContext,
        shard: &Shard,
        mut entries: LogTail,
        buffer: &mut Buffer,
        flusher: mpsc::UnboundedSender<Frozen>,
    ) -> Result<()> {
        let (log, base) = (&shard.log(), shared.table.base());
        // Flushes are held back until the replay ends, so that the table is served sooner.
        let mut backlog = Vec::new();
        let hand_over = |backlog: &mut Vec<Frozen>| {
            for frozen in backlog.drain(..) {
                drop(flusher.send(frozen));
            }
        };
        let mut checked = None;
        while let Some((position, entry)) = entries.next().await? {
            if let Some(columns) = entry.batches.first().map(|batch| batch.schema())
                && checked.as_ref() != Some(&columns)
            {
                Box::pin(check_not_overwritten(&base, checked.insert(columns))).await?;
            }
            let mut contents =
                Contents::decode(entry, &base).map_err(|problem| log.damaged(position, problem))?;
            if contents.batches.is_empty() && contents.delta.is_empty() {
                continue;
            }
            // Acknowledged rows cannot be refused. Without room for them, they are flushed at once.
            let bytes = contents.batches.iter().map(batch_bytes).sum();
            let name = shared.table.name();
            let memory = shared.row_pool.try_reserve(name, bytes, Stage::Replayed);
            let must_flush = memory.is_none();
            contents.memory = memory.unwrap_or_default();
            buffer.apply(position, contents)?;
            if must_flush || buffer.is_due() {
                backlog.push(buffer.freeze());
            }
            if must_flush {
                hand_over(&mut backlog);
                self.flushed_through(position).await?;
            }
        }
        hand_over(&mut backlog);
        // These rows have been waiting since before the restart.
        buffer.make_due();
        Ok(())
    }
}

async fn inherited_lag(table: &Table, shard: &Shard) -> Lag {
    let unmerged: Vec<_> = shard.manifest().generations().collect();
    let times = unmerged
        .iter()
        .map(|listed| first_write_of(table, shard, listed));
    let times = join_all(times.collect::<Vec<_>>()).await;
    let mut lag = Lag::default();
    for (listed, time) in unmerged.iter().zip(times) {
        lag.add_generation(time.unwrap_or_else(SystemTime::now), listed.number);
    }
    lag
}

async fn load_shard_state(
    shared: &WriterContext,
    index: usize,
    position: Position,
) -> Result<ShardState> {
    let shard = &shared.table.shards()[index];
    let base = shared.table.base();
    let table_id = base.settings().state_id();
    let mut shard_state = ShardState::new(index as u32, shared);
    for file in shard.state(table_id).chain(position).await? {
        let delta = serde_json::from_slice(&shard.state(table_id).read(file).await?);
        let mut delta: StateDelta = delta
            .map_err(|error| Error::Damaged(format!("state of shard {}: {error}", shard.id())))?;
        delta.forget(|generation| base.is_undone(shard.id(), generation));
        shard_state.load(file, &delta);
        if delta.deletes_through > 0 {
            let store = shared.deletes.of_shard(index);
            store.load_files(Position(delta.deletes_through)).await?;
        }
    }
    Ok(shard_state)
}
