//! One pool, and the memory that is held in it.

use std::sync::atomic::Ordering::Relaxed;

use crate::accountant::Account;
use crate::{Accountant, PoolName};

/// A handle on one pool of an [`Accountant`].
#[derive(Clone, Debug)]
pub struct Pool {
    accountant: Accountant,
    name: PoolName,
}

/// Memory that counts against a pool until this is dropped.
#[derive(Debug)]
pub struct Charge {
    pool: Pool,
    bytes: usize,
}

impl Pool {
    pub(crate) fn new(accountant: Accountant, name: PoolName) -> Self {
        Self { accountant, name }
    }

    pub fn name(&self) -> PoolName {
        self.name
    }

    pub fn used_bytes(&self) -> usize {
        self.account().used_bytes.load(Relaxed)
    }

    /// What it can always take.
    pub fn share_bytes(&self) -> usize {
        self.account().share_bytes
    }

    /// What it can take while all others are idle.
    pub fn ceiling_bytes(&self) -> usize {
        self.account().ceiling_bytes
    }

    /// What it may hold at this moment: between its share and its ceiling.
    pub fn limit_bytes(&self) -> usize {
        self.accountant.limit_bytes(self.name)
    }

    /// Counts memory that is needed whatever the limit. Later pools make room for it.
    pub fn charge(&self, bytes: usize) -> Charge {
        self.account().used_bytes.fetch_add(bytes, Relaxed);
        let pool = self.clone();
        Charge { pool, bytes }
    }

    /// `None` if that would exceed the limit.
    pub fn try_charge(&self, bytes: usize) -> Option<Charge> {
        let mut charge = self.charge(0);
        charge.try_set(bytes).then_some(charge)
    }

    pub(crate) fn account(&self) -> &Account {
        self.accountant.account(self.name)
    }
}

impl Charge {
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Changes the charge, whatever the limit.
    pub fn set(&mut self, bytes: usize) {
        // Wrapping arithmetic lets one addition also subtract.
        let change = bytes.wrapping_sub(self.bytes);
        self.pool.account().used_bytes.fetch_add(change, Relaxed);
        self.bytes = bytes;
    }

    /// Changes the charge, unless the pool would then be past its limit.
    pub fn try_set(&mut self, bytes: usize) -> bool {
        let (used, limit) = (&self.pool.account().used_bytes, self.pool.limit_bytes());
        let update = |used: usize| {
            (used - self.bytes)
                .checked_add(bytes)
                .filter(|total| *total <= limit)
        };
        let has_room = used.fetch_update(Relaxed, Relaxed, update).is_ok();
        if has_room {
            self.bytes = bytes;
        }
        has_room
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
