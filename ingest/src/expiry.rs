//! Deletes the rows that are due to expire: when a caller needs that now, and in the background for tables
//! with a sequence, whose shards must first remember it. The merger looks after the other tables.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use memwal_merger::{count_failure, delete_expired, rest_length};
use memwal_storage::{Backoff, TableName};
use memwal_table::{ExpiryNumber, ExpiryStep, MAX_COMMIT_ATTEMPTS, retry_on_conflict};
use parking_lot::Mutex;
use roaring::RoaringTreemap;
use tokio::sync::oneshot;
use tokio::time::{MissedTickBehavior, interval, sleep};

use crate::write::expired::remember_sequences;
use crate::{Catalog, Error, LiveTable, Result};

const SURVEY_INTERVAL: Duration = Duration::from_secs(1);
const MAX_RETRY_WAIT: Duration = Duration::from_secs(300);
const STEP_ROWS: u64 = 1 << 16;

/// The rounds of one table, which run one at a time.
#[derive(Debug, Default)]
pub(crate) struct ExpiryRounds {
    lock: Arc<tokio::sync::Mutex<()>>,
    last_step: Mutex<Option<ExpiryNumber>>,
    /// Why the latest background round failed.
    failure: Mutex<Option<String>>,
}

impl ExpiryRounds {
    pub(crate) fn last_error(&self) -> Option<String> {
        self.failure.lock().clone()
    }
}

/// Returns once the base table has lost the rows that were due in it. A round that has begun outlives a
/// caller that gives up.
pub(crate) async fn delete_due_rows(catalog: &Arc<Catalog>, live: &Arc<LiveTable>) -> Result<()> {
    if live.base().settings().expiry.is_none() {
        return Ok(());
    }
    let lock = live.expiry.lock.clone().lock_owned().await;
    let ((reply, answer), catalog, table) = (oneshot::channel(), catalog.clone(), live.clone());
    live.shared.spawn(async move {
        let attempt = || async { attempt(&catalog, &table).await.map(Some) };
        drop(reply.send(retry_on_conflict(MAX_COMMIT_ATTEMPTS, attempt).await));
        drop(lock);
    });
    match answer.await {
        Ok(outcome) => outcome,
        Err(_) => Err(live.table().stopped().await.into()),
    }
}

async fn attempt(catalog: &Catalog, live: &Arc<LiveTable>) -> Result<()> {
    let (table, base) = (live.table(), live.base());
    let due = table.due_rows(&base).await?;
    if base.settings().sequence.is_none() {
        return Ok(delete_expired(table, &base, &due, None).await?);
    }
    for rows in in_steps(&due) {
        let latest = table.refresh().await?;
        let step = ExpiryStep::new(&latest, *live.expiry.last_step.lock());
        *live.expiry.last_step.lock() = Some(step.number);
        remember_sequences(catalog, live, &base, &rows, step.number).await?;
        delete_expired(table, &base, &rows, Some(step)).await?;
    }
    Ok(())
}

/// Splits addresses between fragments, so that a compaction spoils only a part of a long round.
fn in_steps(addresses: &RoaringTreemap) -> Vec<RoaringTreemap> {
    let mut steps = Vec::<RoaringTreemap>::new();
    for (fragment, offsets) in addresses.bitmaps() {
        let more = RoaringTreemap::from_bitmaps([(fragment, offsets.clone())]);
        match steps.last_mut() {
            Some(step) if step.len() < STEP_ROWS => *step |= more,
            _ => steps.push(more),
        }
    }
    steps
}

/// Runs one expiry loop per table, concurrently, so that a table that hangs holds up no other.
pub(crate) async fn keep_deleting(catalog: &Arc<Catalog>) -> ! {
    let (mut loops, mut followed) = (FuturesUnordered::new(), HashSet::new());
    let mut surveys = interval(SURVEY_INTERVAL);
    surveys.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            Some(name) = loops.next() => drop(followed.remove(&name)),
            _ = surveys.tick() => {
                for table in catalog.open_tables() {
                    if is_ours(&table) && followed.insert(table.name().clone()) {
                        loops.push(follow(catalog, table));
                    }
                }
            }
        }
    }
}

/// The writer of a table's first shard acts for the whole table.
fn is_ours(live: &LiveTable) -> bool {
    let base = live.base();
    let is_needed = base.settings().expiry.is_some() && base.settings().sequence.is_some();
    is_needed && live.writer(0).is_ok() && live.table().check_running().is_ok()
}

async fn follow(catalog: &Arc<Catalog>, live: Arc<LiveTable>) -> TableName {
    let (table, mut backoff) = (live.table(), Backoff::up_to(MAX_RETRY_WAIT));
    while is_ours(&live) {
        let (outcome, mut rest) = (delete_due_rows(catalog, &live).await, rest_length(table));
        let failure = outcome
            .err()
            .filter(|_| is_ours(&live))
            .map(Error::into_table_error);
        match &failure {
            Some(error) => {
                count_failure(table, "expiry", error);
                rest += backoff.failed();
            }
            None => backoff.reset(),
        }
        *live.expiry.failure.lock() = failure.map(|error| format!("expiry failed: {error}"));
        tokio::select! {
            () = sleep(rest) => {}
            _ = table.stopped() => {}
        }
    }
    *live.expiry.failure.lock() = None;
    table.name().clone()
}
