//! One partition of a plan, and how far it is known to be applied. There is no I/O here.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64};

use memwal_ingest::offsets::{self, AppliedOffset, AppliedOffsets, TopicPartition, Witness};
use memwal_storage::TableName;
use parking_lot::Mutex;

use super::log_check::LogCheck;
use super::truncate::Truncate;
use crate::source::native::Topic;

const MIN_LULL_MS: i64 = 1000;
const MAX_LULLS: usize = 256;

/// One partition to read.
#[derive(Clone, Debug)]
pub(crate) struct SourcePartition {
    pub(crate) topic: Topic,
    pub(crate) table: TableName,
    /// The partition's name in the table's applied offsets.
    pub(crate) stored_as: TopicPartition,
    pub(crate) start: AppliedOffset,
    /// Where the dead-letter table's round began.
    pub(crate) letters_start: AppliedOffset,
    /// The first offset that the table may lack.
    pub(crate) resume: i64,
    /// The latest truncate of its topic, which earlier records must not outlive.
    pub(crate) truncate: Option<Arc<Truncate>>,
    known: Arc<Known>,
}

/// What has been learnt about a partition since it was planned.
#[derive(Debug)]
struct Known {
    /// This node has processed every record before this offset.
    applied: AtomicI64,
    /// The offset up to which this node has written to the table. It lags `applied` while no record has been able
    /// to create the table.
    stored: AtomicI64,
    /// The lowest applied offset among the shards, including the work of other nodes.
    passed: AtomicI64,
    highest: Mutex<HighestApplied>,
    /// Applied offsets after which no record came for a while, each with the time of the record before it.
    lulls: Mutex<VecDeque<(i64, i64)>>,
    /// Set by a new plan or a rebalance: the previous consumer may have delivered a batch to only some shards.
    may_have_partial_batch: AtomicBool,
}

/// The highest offset that any shard is known to have applied, and the last record before it.
#[derive(Clone, Copy, Debug)]
struct HighestApplied {
    next: i64,
    last: Option<Witness>,
}

impl SourcePartition {
    /// `highest` is the highest applied offset among the shards.
    pub(super) fn new(
        topic: &Topic,
        table: &TableName,
        stored_as: TopicPartition,
        start: AppliedOffset,
        resume: i64,
        highest: AppliedOffset,
    ) -> Self {
        Self {
            topic: topic.clone(),
            table: table.clone(),
            stored_as,
            start,
            letters_start: start,
            resume,
            truncate: None,
            known: Arc::new(Known {
                applied: resume.into(),
                stored: resume.into(),
                passed: resume.into(),
                highest: Mutex::new(HighestApplied {
                    next: highest.next,
                    last: highest.last,
                }),
                lulls: Mutex::default(),
                may_have_partial_batch: true.into(),
            }),
        }
    }

    /// Raises the offset that every shard has applied. Returns whether it rose.
    pub(super) fn raise_passed(&self, next: i64) -> bool {
        self.known.passed.fetch_max(next, Relaxed) < next
    }

    /// Notes the time of the `last` record before `next`.
    pub(super) fn note_time(&self, next: i64, last: Option<Witness>) {
        let Some(time_ms) = last.and_then(|last| last.timestamp_ms) else {
            return;
        };
        let mut lulls = self.known.lulls.lock();
        lulls.pop_back_if(|(_, before)| time_ms.saturating_sub(*before) < MIN_LULL_MS);
        lulls.push_back((next, time_ms));
        if lulls.len() > MAX_LULLS {
            lulls.pop_front();
        }
    }

    /// Whether the records before `offset`, which the broker may have deleted, are known to be no later than `time_ms`.
    pub(super) fn were_written_by(&self, offset: i64, time_ms: i64) -> bool {
        self.known
            .lulls
            .lock()
            .iter()
            .any(|(next, written)| *next >= offset && *written <= time_ms)
    }

    pub(crate) fn passed(&self) -> i64 {
        self.known.passed.load(Relaxed)
    }

    /// The first offset that neither this node nor another is known to have applied.
    pub(crate) fn applied(&self) -> i64 {
        self.known.applied.load(Relaxed).max(self.passed())
    }

    pub(crate) fn stored(&self) -> i64 {
        self.known.stored.load(Relaxed)
    }

    /// Notes that the records before `next` are durable.
    pub(crate) fn advance(&self, next: i64, is_in_table: bool) {
        self.known.applied.store(next, Relaxed);
        if is_in_table {
            self.known.stored.store(next, Relaxed);
        }
    }

    /// What the broker's log must hold, if a record of it is known to be applied.
    pub(crate) fn log_check(&self) -> Option<LogCheck> {
        let HighestApplied { next, last } = *self.known.highest.lock();
        Some(LogCheck::new(last?, next))
    }

    /// The last record that is known to be applied, if it lies before `next`.
    pub(crate) fn last_applied_before(&self, next: i64) -> Option<Witness> {
        let last = self.known.highest.lock().last;
        last.filter(|last| last.offset < next)
    }

    pub(crate) fn raise_highest(&self, next: i64, last: Option<Witness>) {
        let mut highest = self.known.highest.lock();
        if next > highest.next {
            *highest = HighestApplied { next, last };
            self.note_time(next, last);
        }
    }

    pub(crate) fn mark_partial_batch(&self) {
        self.known.may_have_partial_batch.store(true, Relaxed);
    }

    /// Whether a batch may have reached only some shards since the last call. Clears the flag.
    pub(crate) fn take_partial_batch(&self) -> bool {
        self.known.may_have_partial_batch.swap(false, Relaxed)
    }

    pub(crate) fn number(&self) -> i32 {
        self.stored_as.partition
    }

    /// The partition's key in [`Offsets`](crate::source::brokers::Offsets).
    pub(crate) fn key(&self) -> (String, i32) {
        (self.topic.name.clone(), self.number())
    }

    pub(crate) fn lowest(&self, of_shards: &[AppliedOffsets]) -> AppliedOffset {
        offsets::lowest(of_shards, &self.stored_as, self.start)
    }

    pub(crate) fn highest(&self, of_shards: &[AppliedOffsets]) -> AppliedOffset {
        offsets::highest(of_shards, &self.stored_as, self.start)
    }
}
