//! The memory for rows. A reservation follows its rows from the socket to the flush, so this one
//! budget bounds every queue on the way.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::timeout;

use crate::{Error, Result};

/// How long a request waits for room before it is refused.
pub(crate) const PATIENCE: Duration = Duration::from_secs(2);
const UNIT_BYTES: usize = 256;
const NUDGE_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub(crate) struct Budget {
    free: Arc<Semaphore>,
    total_bytes: usize,
    /// The MemTables that take writes: how many have rows, and their size together.
    memtables: AtomicUsize,
    memtable_bytes: AtomicUsize,
    pressure: watch::Sender<()>,
}

/// Memory that is set aside until this is dropped.
#[derive(Debug, Default)]
pub struct Reservation(Option<OwnedSemaphorePermit>);

impl Budget {
    pub(crate) fn new(total_bytes: usize) -> Self {
        Self {
            free: Semaphore::new(total_bytes / UNIT_BYTES).into(),
            total_bytes,
            memtables: AtomicUsize::new(0),
            memtable_bytes: AtomicUsize::new(0),
            pressure: watch::Sender::new(()),
        }
    }

    pub(crate) fn total_bytes(&self) -> usize {
        self.total_bytes
    }

    pub(crate) fn used_bytes(&self) -> usize {
        self.total_bytes - self.free.available_permits() * UNIT_BYTES
    }

    /// Grows or shrinks a reservation. Growing waits briefly, first come first served.
    pub(crate) async fn resize(&self, reservation: &mut Reservation, bytes: usize) -> Result<()> {
        let held = reservation.bytes();
        if bytes <= held {
            drop(reservation.split(held - bytes.next_multiple_of(UNIT_BYTES)));
            return Ok(());
        }
        if let Some(more) = self.try_reserve(bytes - held) {
            reservation.absorb(more);
            return Ok(());
        }
        let waiting = async {
            let mut turn =
                std::pin::pin!(self.free.clone().acquire_many_owned(units(bytes - held)));
            loop {
                match timeout(NUDGE_INTERVAL, &mut turn).await {
                    Ok(permit) => return permit.ok(),
                    Err(_) => self.pressure.send_replace(()),
                }
            }
        };
        let permit = timeout(PATIENCE, waiting).await.ok().flatten();
        reservation.absorb(Reservation(Some(
            permit.ok_or(Error::Overloaded("the memory budget is used up"))?,
        )));
        Ok(())
    }

    pub(crate) fn try_reserve(&self, bytes: usize) -> Option<Reservation> {
        let permit = self.free.clone().try_acquire_many_owned(units(bytes)).ok();
        if permit.is_none() {
            self.pressure.send_replace(());
        }
        permit.map(|permit| Reservation(Some(permit)))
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
        if to_bytes > from_bytes && total > self.total_bytes / 2 {
            self.pressure.send_replace(());
        }
    }
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.0
            .as_ref()
            .map_or(0, |permit| permit.num_permits() * UNIT_BYTES)
    }

    /// Moves up to `bytes` into a reservation of their own.
    pub(crate) fn split(&mut self, bytes: usize) -> Self {
        let units = units(bytes.min(self.bytes())) as usize;
        Self(self.0.as_mut().and_then(|permit| permit.split(units)))
    }

    pub(crate) fn absorb(&mut self, other: Self) {
        match (&mut self.0, other.0) {
            (Some(permit), Some(more)) => permit.merge(more),
            (None, more) => self.0 = more,
            (Some(_), None) => {}
        }
    }
}

fn units(bytes: usize) -> u32 {
    bytes.div_ceil(UNIT_BYTES).try_into().unwrap_or(u32::MAX)
}
