//! Holds the records of tables that have failed for now, until their next attempts. There is no I/O here.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use memwal_storage::{Backoff, TableName};
use tokio::time::Instant;

use super::batch::Batch;
use super::share::Share;
use crate::Error;

const MAX_RETRY_WAIT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Stalled(BTreeMap<TableName, Stall>);

struct Stall {
    /// `None` during an attempt. Once all that is held fills a batch, its partitions are paused.
    records: Option<Batch>,
    partition_indexes: BTreeSet<usize>,
    reason: String,
    backoff: Backoff,
    retry_at: Instant,
}

impl Stalled {
    /// Takes out the records of the tables whose next attempt is due.
    pub(crate) fn take_due(&mut self) -> Vec<Batch> {
        let due = self
            .0
            .values_mut()
            .filter(|stall| stall.retry_at <= Instant::now());
        due.filter_map(|stall| stall.records.take()).collect()
    }

    /// Whether `table` is still waiting for its next attempt. If so, `share` is added to its records.
    pub(crate) fn defers(&mut self, table: &TableName, share: &Share<'_>) -> bool {
        let waiting = self
            .0
            .get_mut(table)
            .filter(|stall| stall.records.is_some());
        waiting.map(|stall| stall.add(share)).is_some()
    }

    /// Holds what a failed attempt has left.
    pub(crate) fn hold(&mut self, table: &TableName, share: &Share<'_>, error: &Error) {
        let stall = self.0.entry(table.clone()).or_insert_with(|| Stall {
            records: None,
            partition_indexes: BTreeSet::new(),
            reason: String::new(),
            backoff: Backoff::up_to(MAX_RETRY_WAIT),
            retry_at: Instant::now(),
        });
        stall.reason = error.to_string();
        stall.retry_at = Instant::now() + stall.backoff.failed();
        stall.add(share);
    }

    pub(crate) fn recover(&mut self, table: &TableName) {
        self.0.remove(table);
    }

    pub(crate) fn reason(&self) -> Option<String> {
        self.0.values().next().map(|stall| stall.reason.clone())
    }

    pub(crate) fn partition_indexes(&self) -> impl Iterator<Item = usize> {
        self.0
            .values()
            .flat_map(|stall| stall.partition_indexes.iter().copied())
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.0
            .values()
            .flat_map(|stall| &stall.records)
            .map(Batch::size_bytes)
            .sum()
    }
}

impl Stall {
    fn add(&mut self, share: &Share<'_>) {
        share.copy_to(self.records.get_or_insert_default());
        let ends = share.ends(share.messages.len());
        self.partition_indexes
            .extend(ends.iter().map(|end| end.partition_index));
    }
}
