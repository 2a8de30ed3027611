//! The idempotency keys that a table remembers. There is no I/O here.
//!
//! A request's rows spread over shards, and each logs the request's idempotency record with its part. A
//! repeat is written only to the shards that lack the record.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::iter::Sum;

use memwal_decode::Rejection;
use serde::{Deserialize, Serialize};

const MAX_AGE_MS: u64 = 24 * 3600 * 1000;
const MAX_KEYS: usize = 100_000;

/// Beyond this many listed rows and keys, the oldest replies keep only their counts.
const MAX_LISTED: usize = 20_000;

/// Proof that a shard has logged its part of a request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct IdempotencyRecord {
    /// The hash of the idempotency key.
    pub(crate) key: u128,
    /// The hash of the body and of the parameters that change its meaning.
    pub(crate) body: u64,
    /// When the key was first seen. It distinguishes a reuse of the key after it has expired.
    pub(crate) at_ms: u64,
    /// How many rows of this shard's part were stale, so that a repeat gets the same answer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) stale: u32,
    /// What became of the deletes in this shard's part.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) deletions: Deletions,
    /// The generation that holds this shard's part. A restore that removes it voids this record.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) generation: u64,
    /// The number that a backfill was committed under. A restore that removes it voids this record.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) backfill: u64,
    /// The records of this key's backfills up to this number are void.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) undone_backfill: u64,
    /// How many shards the request went to. 0 if this record does not hold the reply.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) parts: u32,
    /// The request's good rows, in all shards.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) rows: usize,
    /// Only the home shard logs these.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) remarks: Option<Box<Remarks>>,
}

/// The deletes that a request was to make besides writing its rows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Deletions {
    pub(crate) made: usize,
    /// Those of rows that had changed since they were read. They are left to the next round.
    pub(crate) in_conflict: usize,
}

impl Sum for Deletions {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |all, part| Self {
            made: all.made + part.made,
            in_conflict: all.in_conflict + part.in_conflict,
        })
    }
}

/// What a reply says besides its counts of accepted, stale and deleted rows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Remarks {
    /// The first rows that were skipped.
    pub rejected: Vec<Rejection>,
    pub rejected_count: usize,
    /// See [`memwal_decode::Decoded::left_out`].
    pub left_out: Vec<String>,
    /// The first keys of a backfill that have no row, each as a JSON object.
    pub unknown_keys: Vec<String>,
    pub unknown_count: usize,
    pub(crate) has_created: bool,
}

impl Remarks {
    fn listed(&self) -> usize {
        self.rejected.len() + self.left_out.len() + self.unknown_keys.len()
    }

    fn keep_only_counts(&mut self) {
        (self.rejected, self.left_out, self.unknown_keys) = Default::default();
    }
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A request, and the shards that have logged their part, ascending.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct LoggedRequest {
    #[serde(rename = "receipt")]
    pub(crate) record: IdempotencyRecord,
    pub(crate) shards: Vec<LoggedPart>,
}

/// The shard, and its idempotency record's `stale`, `generation` and `deletions`.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct LoggedPart(
    u32,
    u32,
    #[serde(default)] u64,
    #[serde(default, skip_serializing_if = "is_default")] Deletions,
);

impl LoggedRequest {
    pub(crate) fn stale(&self) -> usize {
        let stale = |LoggedPart(_, stale, ..): &LoggedPart| *stale as usize;
        self.shards.iter().map(stale).sum()
    }

    pub(crate) fn deletions(&self) -> Deletions {
        self.shards
            .iter()
            .map(|LoggedPart(.., deletions)| *deletions)
            .sum()
    }

    pub(crate) fn has_shard(&self, shard: u32) -> bool {
        self.position_of(shard).is_ok()
    }

    fn position_of(&self, shard: u32) -> Result<usize, usize> {
        self.shards.binary_search_by_key(&shard, |part| part.0)
    }

    pub(crate) fn of_shard(&self, shard: u32) -> Option<IdempotencyRecord> {
        let LoggedPart(_, stale, generation, deletions) =
            self.shards[self.position_of(shard).ok()?];
        Some(IdempotencyRecord {
            stale,
            deletions,
            generation,
            ..self.record.clone()
        })
    }
}

/// What a shard should do with a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum DuplicateCheck {
    Write(IdempotencyRecord),
    Repeat(IdempotencyRecord),
    OtherBody,
}

#[derive(Debug, Default)]
pub(crate) struct IdempotencyRecords {
    by_key: HashMap<u128, LoggedRequest>,
    by_age: BTreeSet<(u64, u128)>,
    /// The lengths of the lists in the remarks, by age and key, and their sum.
    lists: BTreeMap<(u64, u128), usize>,
    listed: usize,
}

impl IdempotencyRecord {
    /// The key's home shard, whose duplicate check decides which request the key belongs to.
    pub(crate) fn home(&self, shards: u32) -> usize {
        (self.key % u128::from(shards)) as usize
    }

    /// Adds the length of the remarks' lists to `listed`, or drops the lists if that is past [`MAX_LISTED`].
    pub(crate) fn bound_lists(&mut self, listed: &mut usize) {
        match &mut self.remarks {
            Some(remarks) if *listed > MAX_LISTED => remarks.keep_only_counts(),
            Some(remarks) => *listed += remarks.listed(),
            None => {}
        }
    }

    /// Whether this earlier record of the key still applies to `offered`: it has not expired, and is not
    /// that of a backfill which a restore has undone.
    pub(crate) fn binds(&self, offered: &Self) -> bool {
        self.is_valid_at(offered.at_ms) && !(1..=offered.undone_backfill).contains(&self.backfill)
    }

    pub(crate) fn is_valid_at(&self, now_ms: u64) -> bool {
        now_ms <= self.at_ms + MAX_AGE_MS
    }

    /// Checks `offered` against this earlier record of the same key. `is_logged` says whether the shard
    /// has logged its part.
    pub(crate) fn check_duplicate(self, offered: &Self, is_logged: bool) -> DuplicateCheck {
        match (self.body == offered.body, is_logged) {
            (false, _) => DuplicateCheck::OtherBody,
            (true, true) => DuplicateCheck::Repeat(self),
            (true, false) => DuplicateCheck::Write(Self {
                stale: 0,
                deletions: offered.deletions,
                ..self
            }),
        }
    }
}

impl IdempotencyRecords {
    pub(crate) fn check_duplicate(
        &self,
        shard: u32,
        offered: &IdempotencyRecord,
    ) -> DuplicateCheck {
        let Some(logged) = self.find(offered) else {
            return DuplicateCheck::Write(offered.clone());
        };
        match logged.of_shard(shard) {
            Some(own) => own.check_duplicate(offered, true),
            None => logged.record.clone().check_duplicate(offered, false),
        }
    }

    /// The earlier request with this key, whatever its body.
    pub(crate) fn find(&self, offered: &IdempotencyRecord) -> Option<&LoggedRequest> {
        let logged = self.by_key.get(&offered.key);
        logged.filter(|logged| logged.record.binds(offered))
    }

    /// Shards recover concurrently, so records may arrive out of time order.
    pub(crate) fn record(&mut self, shard: u32, record: &IdempotencyRecord) {
        let (key, now_ms) = (record.key, record.at_ms);
        match self.by_key.get(&key).map(|known| known.record.at_ms) {
            Some(at_ms) if at_ms > now_ms => return,
            Some(at_ms) if at_ms < now_ms => self.forget(at_ms, key),
            _ => {}
        }
        let logged = self.by_key.entry(key).or_insert_with(|| LoggedRequest {
            record: IdempotencyRecord {
                remarks: None,
                ..record.clone()
            },
            shards: Vec::new(),
        });
        if let Err(position) = logged.position_of(shard) {
            let part = LoggedPart(shard, record.stale, record.generation, record.deletions);
            logged.shards.insert(position, part);
        }
        if let (None, Some(remarks)) = (&logged.record.remarks, &record.remarks) {
            logged.record.remarks = Some(remarks.clone());
            self.lists.insert((now_ms, key), remarks.listed());
            self.listed += remarks.listed();
        }
        self.by_age.insert((now_ms, key));

        while let Some(&(at_ms, key)) = self.by_age.first()
            && (self.by_age.len() > MAX_KEYS || at_ms + MAX_AGE_MS < now_ms)
        {
            self.forget(at_ms, key);
        }
        while self.listed > MAX_LISTED
            && let Some(((_, key), length)) = self.lists.pop_first()
        {
            self.listed -= length;
            if let Some(old) = self.by_key.get_mut(&key)
                && let Some(remarks) = &mut old.record.remarks
            {
                remarks.keep_only_counts();
            }
        }
    }

    fn forget(&mut self, at_ms: u64, key: u128) {
        self.by_key.remove(&key);
        self.by_age.remove(&(at_ms, key));
        self.listed -= self.lists.remove(&(at_ms, key)).unwrap_or(0);
    }

    pub(crate) fn of_shard(&self, shard: u32) -> Vec<IdempotencyRecord> {
        self.by_key
            .values()
            .filter_map(|logged| logged.of_shard(shard))
            .collect()
    }

    pub(crate) fn last_backfill(&self) -> u64 {
        last_backfill(&self.by_key)
    }

    pub(crate) fn all(&self) -> HashMap<u128, LoggedRequest> {
        self.by_key.clone()
    }
}

pub(crate) fn last_backfill(requests: &HashMap<u128, LoggedRequest>) -> u64 {
    let numbers = requests.values().map(|logged| logged.record.backfill);
    numbers.max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::DuplicateCheck::{OtherBody, Repeat, Write};
    use super::*;

    fn record(key: u128, body: u64, at_ms: u64) -> IdempotencyRecord {
        IdempotencyRecord {
            key,
            body,
            at_ms,
            ..IdempotencyRecord::default()
        }
    }

    #[test]
    fn a_repeat_is_written_only_where_it_is_missing() {
        let mut records = IdempotencyRecords::default();
        let first = record(1, 7, 100);
        records.record(0, &first);
        let check = |shard, body| records.check_duplicate(shard, &record(1, body, 200));
        assert_eq!(check(0, 7), Repeat(first.clone()));
        assert_eq!(check(1, 7), Write(first));
        assert_eq!(check(0, 8), OtherBody);
    }

    #[test]
    fn a_key_is_free_again_after_a_day_whatever_the_order_of_recovery() {
        let (old, new) = (record(1, 7, 0), record(1, 8, MAX_AGE_MS + 1));
        let mut records = IdempotencyRecords::default();
        records.record(1, &old);
        assert_eq!(records.check_duplicate(0, &new), Write(new.clone()));
        records.record(0, &new);
        records.record(2, &old);
        let counts = [0, 1, 2].map(|shard| records.of_shard(shard).len());
        assert_eq!(counts, [1, 0, 0]);
    }

    #[test]
    fn the_oldest_replies_give_up_their_lists_and_keep_their_counts() {
        let mut records = IdempotencyRecords::default();
        let remarks = Remarks {
            unknown_keys: vec![String::new(); MAX_LISTED],
            unknown_count: MAX_LISTED,
            ..Remarks::default()
        };
        let offered = [1, 2].map(|n| IdempotencyRecord {
            remarks: Some(remarks.clone().into()),
            ..record(n.into(), 0, n)
        });
        offered
            .iter()
            .for_each(|offered| records.record(0, offered));
        let kept = offered.map(|offered| {
            let remarks = records.find(&offered)?.record.remarks.as_ref()?;
            Some((remarks.unknown_keys.len(), remarks.unknown_count))
        });
        assert_eq!(
            kept,
            [Some((0, MAX_LISTED)), Some((MAX_LISTED, MAX_LISTED))]
        );
    }

    #[test]
    fn a_key_that_a_restore_has_freed_is_kept_for_a_day_from_its_second_use() {
        let undone = IdempotencyRecord {
            backfill: 1,
            ..record(1, 7, 0)
        };
        let again = IdempotencyRecord {
            undone_backfill: 1,
            ..record(1, 8, MAX_AGE_MS - 1)
        };
        let mut records = IdempotencyRecords::default();
        records.record(0, &undone);
        assert_eq!(records.check_duplicate(0, &again), Write(again.clone()));
        records.record(0, &again);
        let next_day = record(1, 8, MAX_AGE_MS + 1);
        assert_eq!(records.check_duplicate(0, &next_day), Repeat(again));
    }

    #[test]
    fn only_the_latest_keys_are_kept() {
        let mut records = IdempotencyRecords::default();
        (0..=MAX_KEYS as u64).for_each(|n| records.record(0, &record(n.into(), 0, n)));
        let check = |key| records.check_duplicate(0, &record(key, 0, 0));
        assert!(matches!(check(0), Write(_)));
        assert!(matches!(check(1), Repeat(_)));
    }
}
