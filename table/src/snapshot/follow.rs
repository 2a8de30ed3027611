//! Reading shards that other nodes write.
//!
//! Before a read, the follower catches up: it reads each such log on from where it had stopped, then the
//! shard's manifest, then the base table. So it has every write that was acknowledged before, whether or
//! not the shard's owner is alive. For this node's own shards, it checks that it still owns them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use arrow::array::RecordBatch;
use futures::{StreamExt, TryStreamExt, stream};
use memwal_memory::{Charge, Pool};
use memwal_memtable::{SharedMemTable, batch_bytes};
use memwal_wal::{Entry, Position};
use parking_lot::Mutex;

use super::error::{Error, Result};
use super::reader::{MAX_ATTEMPTS, Unflushed, keeps_changing};
use crate::{LogTail, Router, Shard, ShardManifest, Table};

const SHARDS_AT_ONCE: usize = 16;
/// What a row takes in a MemTable besides its values.
const BYTES_PER_ROW: usize = 16;

/// Keeps up with the logs of one table's shards. Reads that wait together share one catch-up.
#[derive(Debug)]
pub struct Follower {
    table: Arc<Table>,
    /// For each shard. `None` if it is ours.
    tails: Vec<Option<Arc<Mutex<Tail>>>>,
    memory: Pool,
    /// Issues an increasing ticket to each read.
    clock: AtomicU64,
    /// For each shard, the highest ticket that has asked for it; `served` has the highest that a catch-up
    /// has covered.
    wanted: Vec<AtomicU64>,
    served: tokio::sync::Mutex<Vec<u64>>,
}

/// The unflushed entries of another node's shard.
#[derive(Debug, Default)]
pub(crate) struct Tail {
    /// Every entry up to this one is here, or is flushed, or has no rows.
    reached: Position,
    entries: VecDeque<TailEntry>,
    /// The rows of the first `inserted` entries.
    memtable: SharedMemTable,
    inserted: usize,
}

#[derive(Debug)]
struct TailEntry {
    position: Position,
    batches: Vec<RecordBatch>,
    _memory: Charge,
}

impl Tail {
    /// The shard's latest manifest, and exactly the rows that come after it.
    pub(crate) fn view(
        &mut self,
        table: &Table,
        shard: &Shard,
    ) -> Result<(SharedMemTable, Arc<ShardManifest>)> {
        let (manifest, base) = (self.release_flushed(shard), table.base());
        for entry in self.entries.iter().skip(self.inserted) {
            base.layout()
                .insert(&mut self.memtable.write(), entry.position, &entry.batches)?;
            self.inserted += 1;
        }
        Ok((self.memtable.clone(), manifest))
    }

    fn release_flushed(&mut self, shard: &Shard) -> Arc<ShardManifest> {
        let (manifest, count) = (shard.manifest(), self.entries.len());
        self.entries
            .retain(|entry| entry.position > manifest.replay_after());
        if self.entries.len() < count {
            (self.memtable, self.inserted) = Default::default();
        }
        manifest
    }
}

impl Follower {
    pub(super) fn new(table: Arc<Table>, shards: &[Unflushed], memory: Pool) -> Self {
        let tail = |unflushed: &Unflushed| match unflushed {
            Unflushed::Followed(tail) => Some(tail.clone()),
            Unflushed::Own(_) => None,
        };
        Self {
            table,
            tails: shards.iter().map(tail).collect(),
            memory,
            clock: AtomicU64::new(0),
            wanted: shards.iter().map(|_| AtomicU64::new(0)).collect(),
            served: vec![0; shards.len()].into(),
        }
    }

    /// After this returns, a read sees every write that was acknowledged before the call, or only those
    /// to the shards of `keys` if given.
    pub(super) async fn catch_up(&self, keys: Option<&RecordBatch>) -> Result<()> {
        let shards = match keys {
            Some(keys) => {
                let routed = Router::shards_of(&self.table.base(), keys)?;
                routed.into_iter().map(|(shard, _)| shard).collect()
            }
            None => Vec::from_iter(0..self.tails.len()),
        };
        let ticket = self.clock.fetch_add(1, SeqCst) + 1;
        for shard in &shards {
            self.wanted[*shard].fetch_max(ticket, SeqCst);
        }
        let mut served = self.served.lock().await;
        if shards.iter().all(|shard| served[*shard] >= ticket) {
            return Ok(());
        }

        let now = self.clock.load(SeqCst);
        let mut due = Vec::from_iter(0..self.tails.len());
        due.retain(|shard| {
            shards.contains(shard) || self.wanted[*shard].swap(0, SeqCst) > served[*shard]
        });
        let reads = due.iter().map(|shard| self.read_on(*shard));
        let reading = stream::iter(reads.collect::<Vec<_>>()).buffered(SHARDS_AT_ONCE);
        let news: Vec<_> = reading.try_collect().await?;
        // The entries may have a column that we do not know yet, so refresh the schema before adding them.
        self.table.refresh().await?;
        for (shard, (reached, entries)) in due.into_iter().zip(news) {
            if let Some(tail) = self.tail(shard) {
                let mut tail = tail.lock();
                tail.reached = reached;
                tail.entries.extend(entries);
            }
            served[shard] = now;
        }
        Ok(())
    }

    /// Frees the entries that their owners are known to have flushed. Returns the shards that have more.
    pub fn release_flushed(&self) -> Vec<usize> {
        let has_more = |shard: &usize| {
            self.tail(*shard).is_some_and(|tail| {
                let mut tail = tail.lock();
                tail.release_flushed(&self.table.shards()[*shard]);
                !tail.entries.is_empty()
            })
        };
        (0..self.tails.len()).filter(has_more).collect()
    }

    fn tail(&self, shard: usize) -> Option<&Mutex<Tail>> {
        self.tails[shard].as_deref()
    }

    /// The end of the shard's log, and the entries up to it that we lack.
    async fn read_on(&self, index: usize) -> Result<(Position, Vec<TailEntry>)> {
        let (shard, mut entries) = (&self.table.shards()[index], Vec::new());
        let Some(tail) = self.tail(index) else {
            self.table.refresh_shards([index]).await?;
            return Ok(Default::default());
        };
        let mut reached = tail.lock().reached;
        for _ in 0..MAX_ATTEMPTS {
            let flushed = tail.lock().release_flushed(shard).replay_after();
            entries.retain(|entry: &TailEntry| entry.position > flushed);
            reached = reached.max(flushed);
            let before = reached;
            let outcome = read_to_a_gap(shard, &mut reached, &mut entries, &self.memory).await;
            if reached > before {
                // On a disk, an entry is visible a moment before it is durable.
                shard.sync_log().await?;
            }
            self.table.refresh_shards([index]).await?;
            let flushed_now = shard.manifest().replay_after();
            match outcome {
                // Only flushed entries are deleted. So unless a flush has passed the gap, the log ends there.
                Ok(()) if flushed_now <= reached => return Ok((reached, entries)),
                Err(error) if flushed_now == flushed => return Err(error),
                _ => {}
            }
        }
        Err(keeps_changing())
    }
}

async fn read_to_a_gap(
    shard: &Shard,
    reached: &mut Position,
    entries: &mut Vec<TailEntry>,
    memory: &Pool,
) -> Result<()> {
    let mut tail = LogTail::to_first_gap(shard.log(), *reached);
    while let Some((position, Entry { batches, .. })) = tail.next().await? {
        if !batches.is_empty() {
            let size = |batch: &RecordBatch| batch_bytes(batch) + batch.num_rows() * BYTES_PER_ROW;
            let charge = memory.try_charge(batches.iter().map(size).sum());
            let _memory = charge.ok_or(Error::TailsTooLarge)?;
            entries.push(TailEntry {
                position,
                batches,
                _memory,
            });
        }
        *reached = position;
    }
    Ok(())
}
