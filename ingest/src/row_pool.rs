//! The memory for rows. A reservation follows its rows from the socket to the flush, so this one
//! pool bounds every queue on the way.
//!
//! No stage or table may take all of it. Arriving bodies leave room for the rows that are decoded from
//! them, or they would deadlock, and each table leaves room for the others.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use memwal_memory::{Charge, Pool};
use memwal_storage::TableName;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

use crate::{Error, Result};

/// How long a request waits for room before it is refused.
pub(crate) const MAX_WAIT_FOR_ROOM: Duration = Duration::from_secs(2);
const NUDGE_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stage {
    /// A body, or a source's batch, that is not admitted yet.
    Arriving,
    /// Rows of an admitted request, or too few to matter.
    Decoded,
    /// Rows from the log. They may exceed the ceiling, since key indexes and queries have not begun.
    Replayed,
    /// Rows from another node. They may exceed it too, or two nodes that are full of rows for each other
    /// would deadlock.
    Forwarded,
}

impl Stage {
    /// How many eighths of the ceiling may be in use after a reservation: in all, and by its table.
    fn eighths(self) -> (usize, usize) {
        match self {
            Self::Arriving => (6, 5),
            Self::Decoded => (8, 7),
            Self::Replayed | Self::Forwarded => (10, 10),
        }
    }
}

#[derive(Debug)]
pub struct RowPool {
    pool: Pool,
    /// Each table's quota holds a clone.
    totals: Arc<Totals>,
    quotas: Mutex<HashMap<Option<TableName>, Weak<Quota>>>,
    /// The MemTables that take writes: how many have rows, and their size together.
    memtables: AtomicUsize,
    memtable_bytes: AtomicUsize,
    pressure: watch::Sender<()>,
}

/// What all tables hold together.
#[derive(Debug)]
struct Totals {
    charge: Mutex<Charge>,
    released: Notify,
    queue: Queue,
}

/// New reservations wait in order: first for room in their table's quota, and then in the pool.
#[derive(Debug, Default)]
struct Queue {
    lock: tokio::sync::Mutex<()>,
    /// Each waiter that finds no room holds a clone, so the reference count shows whether any waits.
    waiting: Arc<()>,
}

/// What one table has taken from the pool.
#[derive(Debug)]
pub(crate) struct Quota {
    totals: Arc<Totals>,
    used_bytes: AtomicUsize,
    queue: Queue,
}

/// Memory that is set aside until this is dropped.
#[derive(Debug, Default)]
pub struct Reservation {
    quota: Option<Arc<Quota>>,
    bytes: usize,
}

impl RowPool {
    pub(crate) fn new(pool: &Pool) -> Self {
        let totals = Totals {
            charge: pool.charge(0).into(),
            released: Notify::new(),
            queue: Queue::default(),
        };
        Self {
            totals: totals.into(),
            pool: pool.clone(),
            quotas: Mutex::default(),
            memtables: AtomicUsize::new(0),
            memtable_bytes: AtomicUsize::new(0),
            pressure: watch::Sender::new(()),
        }
    }

    pub(crate) fn ceiling_bytes(&self) -> usize {
        self.pool.ceiling_bytes()
    }

    /// Grows or shrinks a reservation. If memory is short, waits briefly and then refuses.
    pub async fn reserve(&self, reservation: &mut Reservation, bytes: usize) -> Result<()> {
        self.resize(reservation, bytes, Stage::Decoded).await
    }

    /// Like [`Self::reserve`], for a body that is arriving. It counts against its table's quota, and
    /// gives way to rows that are further along.
    pub async fn reserve_body(
        &self,
        table: Option<&TableName>,
        reservation: &mut Reservation,
        bytes: usize,
    ) -> Result<()> {
        self.assign(reservation, table);
        self.resize(reservation, bytes, Stage::Arriving).await
    }

    /// Like [`Self::reserve`], for rows that are decoded already. `bytes` includes an estimate for their
    /// keys, so it is capped at half the ceiling to keep the reservation satisfiable.
    pub async fn reserve_rows(
        &self,
        table: &TableName,
        reservation: &mut Reservation,
        bytes: usize,
    ) -> Result<()> {
        const FEW_BYTES: usize = 4 * Reservation::FREE_BYTES;
        let stage = if reservation.bytes() == 0 && bytes > FEW_BYTES {
            Stage::Arriving
        } else {
            Stage::Decoded
        };
        self.assign(reservation, Some(table));
        self.resize(reservation, bytes.min(self.ceiling_bytes() / 2), stage)
            .await
    }

    /// Like [`Self::reserve`], for a call from another node that is arriving.
    pub async fn reserve_call(&self, bytes: usize) -> Result<Reservation> {
        let mut memory = Reservation::default();
        self.resize(&mut memory, bytes, Stage::Forwarded).await?;
        Ok(memory)
    }

    /// Charges the reservation to this table's quota, unless it has a quota already.
    pub(crate) fn assign(
        &self,
        reservation: &mut Reservation,
        table: Option<&TableName>,
    ) -> Arc<Quota> {
        let find = || {
            let mut quotas = self.quotas.lock();
            if let Some(quota) = quotas.get(&table.cloned()).and_then(Weak::upgrade) {
                return quota;
            }
            let quota = Arc::new(Quota {
                totals: self.totals.clone(),
                used_bytes: 0.into(),
                queue: Queue::default(),
            });
            quotas.retain(|_, quota| quota.strong_count() > 0);
            quotas.insert(table.cloned(), Arc::downgrade(&quota));
            quota
        };
        reservation.quota.get_or_insert_with(find).clone()
    }

    /// Grows or shrinks a reservation. Growing waits briefly.
    pub(crate) async fn resize(
        &self,
        reservation: &mut Reservation,
        bytes: usize,
        stage: Stage,
    ) -> Result<()> {
        let held = reservation.bytes;
        if bytes <= held {
            drop(reservation.split(held - bytes));
            return Ok(());
        }
        let (quota, more) = (self.assign(reservation, None), bytes - held);
        let is_new = held == 0 && stage == Stage::Arriving;
        if !is_new && self.take(&quota, held, more, stage) {
            reservation.bytes = bytes;
            return Ok(());
        }
        let wait = async {
            let fits_quota = || self.has_quota(&quota, held, more, stage);
            let _in_quota = self.wait_in(&quota.queue, is_new, fits_quota).await;
            self.wait_in(&self.totals.queue, is_new, || {
                self.take(&quota, held, more, stage)
            })
            .await;
        };
        timeout(MAX_WAIT_FOR_ROOM, wait)
            .await
            .map_err(|_| Error::Overloaded("the memory budget is used up"))?;
        reservation.bytes = bytes;
        Ok(())
    }

    pub(crate) fn try_reserve(
        &self,
        table: &TableName,
        bytes: usize,
        stage: Stage,
    ) -> Option<Reservation> {
        let mut reservation = Reservation::default();
        let quota = self.assign(&mut reservation, Some(table));
        if !self.take(&quota, 0, bytes, stage) {
            self.pressure.send_replace(());
            return None;
        }
        reservation.bytes = bytes;
        Some(reservation)
    }

    /// Fires when memory is short. A writer then asks [`Self::is_large`] whether to flush.
    pub(crate) fn pressure(&self) -> watch::Receiver<()> {
        self.pressure.subscribe()
    }

    /// Whether a MemTable is worth flushing early. The largest always is.
    pub(crate) fn is_large(&self, bytes: usize) -> bool {
        bytes > 0 && bytes * self.memtables.load(Relaxed) >= self.memtable_bytes.load(Relaxed)
    }

    pub(crate) fn memtable_resized(&self, from_bytes: usize, to_bytes: usize) {
        // Wrapping arithmetic lets one addition also subtract.
        let [was_counted, is_counted] = [from_bytes, to_bytes].map(|bytes| usize::from(bytes > 0));
        self.memtables
            .fetch_add(is_counted.wrapping_sub(was_counted), Relaxed);
        let total = self
            .memtable_bytes
            .fetch_add(to_bytes.wrapping_sub(from_bytes), Relaxed);
        if to_bytes > from_bytes && total > self.pool.limit_bytes() / 2 {
            self.pressure.send_replace(());
        }
    }

    /// Waits until `is_done`. With `takes_lock`, it first queues for the lock, and returns the guard.
    async fn wait_in<'a>(
        &self,
        queue: &'a Queue,
        takes_lock: bool,
        is_done: impl Fn() -> bool,
    ) -> Option<tokio::sync::MutexGuard<'a, ()>> {
        let lock = match takes_lock {
            true => Some(queue.lock.lock().await),
            false => None,
        };
        let (mut waiting, mut nudged_at) = (None, None);
        loop {
            let released = self.totals.released.notified();
            if is_done() {
                return lock;
            }
            waiting.get_or_insert_with(|| queue.waiting.clone());
            if nudged_at.is_none_or(|at: Instant| at.elapsed() >= NUDGE_INTERVAL) {
                self.pressure.send_replace(());
                nudged_at = Some(Instant::now());
            }
            timeout(NUDGE_INTERVAL, released).await.ok();
        }
    }

    fn has_room(&self, used_bytes: usize, more_bytes: usize, eighths: usize) -> bool {
        used_bytes.saturating_add(more_bytes) <= self.ceiling_bytes() / 8 * eighths
    }

    /// Whether a table may add `bytes` to a reservation that has `held`.
    ///
    /// When the pool has to give memory back, the tables that hold more than their part of its limit get no
    /// new bodies. Rows that are further along are freed by going on, and a table's only reservation is
    /// exempt, so that none starves.
    fn has_quota(&self, quota: &Quota, held: usize, bytes: usize, stage: Stage) -> bool {
        let (used, (_, of_table)) = (quota.used_bytes.load(Relaxed), stage.eighths());
        let must_yield = || {
            let (limit, tables) = (self.pool.limit_bytes(), Arc::strong_count(&self.totals) - 1);
            self.pool.used_bytes() + bytes > limit && used + bytes > limit / tables
        };
        self.has_room(used, bytes, of_table)
            && !(stage == Stage::Arriving && used > held && must_yield())
    }

    fn take(&self, quota: &Quota, held: usize, bytes: usize, stage: Stage) -> bool {
        let (mut charge, (of_all, _)) = (self.totals.charge.lock(), stage.eighths());
        let used = charge.bytes();
        let has_room =
            self.has_room(used, bytes, of_all) && self.has_quota(quota, held, bytes, stage);
        if has_room {
            charge.set(used + bytes);
            quota.used_bytes.fetch_add(bytes, Relaxed);
        }
        has_room
    }
}

impl Reservation {
    /// A body this small needs no reservation until it is decoded. Connections are limited instead.
    pub const FREE_BYTES: usize = 16 << 10;

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether somebody is waiting for memory that this holds.
    pub fn is_in_the_way(&self) -> bool {
        let has_waiter = |queue: &Queue| Arc::strong_count(&queue.waiting) > 1;
        let quota = self.quota.as_ref().filter(|_| self.bytes > 0);
        quota.is_some_and(|quota| has_waiter(&quota.queue) || has_waiter(&quota.totals.queue))
    }

    /// Moves up to `bytes` into a reservation of their own.
    pub(crate) fn split(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self {
            quota: self.quota.clone(),
            bytes,
        }
    }

    pub(crate) fn absorb(&mut self, mut other: Self) {
        let Some(theirs) = other.quota.take() else {
            return;
        };
        let ours = self.quota.get_or_insert_with(|| theirs.clone());
        if !Arc::ptr_eq(ours, &theirs) {
            theirs.used_bytes.fetch_sub(other.bytes, Relaxed);
            ours.used_bytes.fetch_add(other.bytes, Relaxed);
        }
        self.bytes += other.bytes;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(quota) = self.quota.as_ref().filter(|_| self.bytes > 0) {
            quota.used_bytes.fetch_sub(self.bytes, Relaxed);
            let mut charge = quota.totals.charge.lock();
            let used = charge.bytes();
            charge.set(used - self.bytes);
            drop(charge);
            quota.totals.released.notify_waiters();
        }
    }
}

#[cfg(test)]
#[allow(clippy::unwrap_used)]
mod tests {
    use memwal_memory::{Accountant, PoolName};

    use super::*;

    async fn reserve(
        pool: &RowPool,
        table: &str,
        bytes: usize,
        stage: Stage,
    ) -> Result<Reservation> {
        let mut reservation = Reservation::default();
        pool.assign(&mut reservation, Some(&table.parse().unwrap()));
        pool.resize(&mut reservation, bytes, stage).await?;
        Ok(reservation)
    }

    #[tokio::test(start_paused = true)]
    async fn a_table_leaves_room_for_its_decoded_rows_and_for_other_tables() {
        let rows = Accountant::new(1600).pool(PoolName::Rows);
        let pool = RowPool::new(&rows);
        let mut body = reserve(&pool, "a", 500, Stage::Arriving).await.unwrap();
        assert!(reserve(&pool, "a", 1, Stage::Arriving).await.is_err());
        let other = reserve(&pool, "b", 100, Stage::Arriving).await.unwrap();
        pool.resize(&mut body, 700, Stage::Decoded).await.unwrap();
        body.absorb(other);
        let part = body.split(300);
        drop(body);
        assert_eq!((part.bytes(), rows.used_bytes()), (300, 300));
        drop(part);
        let again = reserve(&pool, "a", 500, Stage::Arriving).await.unwrap();
        assert_eq!(again.bytes(), 500);
    }

    #[tokio::test(start_paused = true)]
    async fn while_memory_is_lent_out_only_the_largest_table_waits() {
        let memory = Accountant::new(1600);
        let pool = RowPool::new(&memory.pool(PoolName::Rows));
        let merge = memory.pool(PoolName::Merges).charge(1500);
        let _first = reserve(&pool, "a", 400, Stage::Arriving).await.unwrap();
        assert!(reserve(&pool, "a", 50, Stage::Arriving).await.is_err());
        let _other = reserve(&pool, "b", 50, Stage::Arriving).await.unwrap();
        let _more = reserve(&pool, "b", 50, Stage::Arriving).await.unwrap();
        drop(merge);
        assert!(reserve(&pool, "a", 50, Stage::Arriving).await.is_ok());
    }

    #[tokio::test(start_paused = true)]
    async fn a_large_body_is_not_overtaken_by_smaller_ones() {
        let pool = RowPool::new(&Accountant::new(1600).pool(PoolName::Rows));
        let held = reserve(&pool, "a", 300, Stage::Arriving).await.unwrap();
        let stream = async {
            tokio::time::sleep(NUDGE_INTERVAL).await;
            assert!(held.is_in_the_way());
            let release = async {
                tokio::time::sleep(NUDGE_INTERVAL).await;
                drop(held);
            };
            tokio::join!(reserve(&pool, "c", 300, Stage::Arriving), release).0
        };
        let (large, small) = tokio::join!(reserve(&pool, "b", 400, Stage::Arriving), stream);
        assert_eq!((large.is_ok(), small.is_ok()), (true, false));
    }
}
