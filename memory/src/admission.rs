//! Lets work wait for its memory, first come, first served.
//!
//! Work that is alone in its pool is always admitted, however large, so every pool makes progress.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::{Charge, Pool};

/// A limit rises without notice when another pool frees memory.
const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Work that takes longer may be stuck on one table's storage, which must not stop the other tables.
const STALL_TIME: Duration = Duration::from_secs(2);
/// Smaller work does not wait, so that it is not stuck behind large work.
const SMALL_BYTES: usize = 256 << 10;

#[derive(Debug, Default)]
pub(crate) struct Queue {
    /// Held by the first in line. It counts the admissions, which gives each an id.
    front: tokio::sync::Mutex<u64>,
    running: Mutex<BTreeMap<u64, Running>>,
    finished: Notify,
}

#[derive(Debug)]
struct Running {
    bytes: usize,
    since: Instant,
}

/// The memory of one piece of work, until this is dropped.
#[derive(Debug)]
pub struct Admission {
    charge: Charge,
    /// `None` for small work.
    id: Option<u64>,
}

impl Pool {
    /// Waits until there is room for work that will take about `bytes`. Work that has stalled still counts
    /// as used memory, but no longer keeps others waiting.
    pub async fn admit(&self, bytes: usize) -> Admission {
        self.admit_past(bytes, STALL_TIME).await
    }

    /// Like [`Self::admit`], in a pool whose work normally takes long, and so never counts as stalled.
    pub async fn admit_long(&self, bytes: usize) -> Admission {
        self.admit_past(bytes, Duration::MAX).await
    }

    async fn admit_past(&self, bytes: usize, stall_time: Duration) -> Admission {
        if bytes <= SMALL_BYTES {
            let charge = self.charge(bytes);
            return Admission { charge, id: None };
        }
        let queue = &self.account().queue;
        let mut admitted = queue.front.lock().await;
        loop {
            let finished = queue.finished.notified();
            let active = queue.active_bytes(stall_time);
            if active == 0 || active.saturating_add(bytes) <= self.limit_bytes() {
                break;
            }
            drop(timeout(POLL_INTERVAL, finished).await);
        }
        *admitted += 1;
        let since = Instant::now();
        queue
            .running
            .lock()
            .insert(*admitted, Running { bytes, since });
        Admission {
            charge: self.charge(bytes),
            id: Some(*admitted),
        }
    }
}

impl Queue {
    fn active_bytes(&self, stall_time: Duration) -> usize {
        let running = self.running.lock();
        let active = running
            .values()
            .filter(|work| work.since.elapsed() < stall_time);
        active.map(|work| work.bytes).sum()
    }
}

impl Admission {
    /// Corrects an estimate that has turned out too low. It does not wait.
    pub fn raise_to(&mut self, bytes: usize) {
        self.charge.set(bytes.max(self.charge.bytes()));
        let mut running = self.charge.pool().account().queue.running.lock();
        if let Some(work) = self.id.and_then(|id| running.get_mut(&id)) {
            work.bytes = self.charge.bytes();
        }
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            let queue = &self.charge.pool().account().queue;
            queue.running.lock().remove(&id);
            queue.finished.notify_waiters();
        }
    }
}

#[cfg(test)]
#[allow(clippy::unwrap_used)]
mod tests {
    use super::*;
    use crate::{Accountant, PoolName};

    const MIB: usize = 1 << 20;

    fn pool_of(mebibytes: usize) -> Pool {
        let name = PoolName::Flushes;
        Accountant::with_fixed(0, &[(name, mebibytes * MIB)]).pool(name)
    }

    #[tokio::test(start_paused = true)]
    async fn work_waits_for_room_in_order_and_oversized_work_runs_alone() {
        let (pool, start) = (pool_of(10), Instant::now());
        let run = async |mebibytes| {
            let _admission = pool.admit(mebibytes * MIB).await;
            let began = start.elapsed().as_secs();
            tokio::time::sleep(Duration::from_secs(1)).await;
            began
        };
        let began = tokio::join!(biased; run(4), run(6), run(50), run(1), run(0));
        assert_eq!((began, pool.used_bytes()), ((0, 0, 1, 2, 0), 0));
    }

    #[tokio::test(start_paused = true)]
    async fn stalled_work_still_counts_but_keeps_nobody_waiting() {
        let pool = pool_of(10);
        let _stalled = pool.admit(10 * MIB).await;
        assert!(timeout(STALL_TIME * 9, pool.admit_long(MIB)).await.is_err());
        let _next = timeout(POLL_INTERVAL, pool.admit(MIB)).await.unwrap();
        assert_eq!(pool.used_bytes(), 11 * MIB);
    }
}
