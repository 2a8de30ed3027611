//! The idempotency keys that a table remembers. There is no I/O here.
//!
//! A request's rows spread over shards, and each logs the request's receipt with its part. A
//! repeat is written only to the shards that lack the receipt.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use memwal_decode::Rejection;
use serde::{Deserialize, Serialize};

const MAX_AGE_MS: u64 = 24 * 3600 * 1000;
const MAX_KEYS: usize = 100_000;

/// Beyond this many listed rows and keys, the oldest replies keep only their counts.
const MAX_LISTED: usize = 20_000;

/// Proof that a shard has logged its part of a request.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Receipt {
    /// The hash of the idempotency key.
    pub(crate) key: u128,
    /// The hash of the body and of the parameters that change its meaning.
    pub(crate) body: u64,
    /// When the key was first seen. It tells two uses of one key, a day apart, from each other.
    pub(crate) at_ms: u64,
    /// How many rows of this shard's part were stale, so that a repeat gets the same answer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) stale: u32,
    /// The generation that holds this shard's part. A restore that removes it voids the receipt.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) generation: u64,
    /// The number that a backfill was committed under. A restore that removes it voids the receipt.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) backfill: u64,
    /// How many shards the request went to. 0 if the receipt does not record the reply.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) parts: u32,
    /// The request's good rows, in all shards.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) rows: usize,
    /// Only the home shard logs these.
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) remarks: Option<Box<Remarks>>,
}

/// What a reply says besides its counts of accepted and stale rows.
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
pub(crate) struct Logged {
    pub(crate) receipt: Receipt,
    pub(crate) shards: Vec<LoggedPart>,
}

/// The shard, and its receipt's `stale` and `generation`.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct LoggedPart(u32, u32, #[serde(default)] u64);

impl Logged {
    pub(crate) fn stale(&self) -> usize {
        self.shards
            .iter()
            .map(|LoggedPart(_, stale, _)| *stale as usize)
            .sum()
    }

    pub(crate) fn has_shard(&self, shard: u32) -> bool {
        self.position_of(shard).is_ok()
    }

    fn position_of(&self, shard: u32) -> Result<usize, usize> {
        self.shards.binary_search_by_key(&shard, |part| part.0)
    }

    pub(crate) fn of_shard(&self, shard: u32) -> Option<Receipt> {
        let LoggedPart(_, stale, generation) = self.shards[self.position_of(shard).ok()?];
        Some(Receipt {
            stale,
            generation,
            ..self.receipt.clone()
        })
    }
}

/// What a shard should do with a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Write(Receipt),
    Repeat(Receipt),
    OtherBody,
}

#[derive(Debug, Default)]
pub(crate) struct Receipts {
    by_key: HashMap<u128, Logged>,
    by_age: BTreeSet<(u64, u128)>,
    /// The lengths of the lists in the remarks, by age and key, and their sum.
    lists: BTreeMap<(u64, u128), usize>,
    listed: usize,
}

impl Receipt {
    /// The shard that settles whether a request is this key's.
    pub(crate) fn home(&self, shards: u32) -> usize {
        (self.key % u128::from(shards)) as usize
    }

    /// Adds the length of its lists to `listed`, or gives them up if those are many already.
    pub(crate) fn bound_lists(&mut self, listed: &mut usize) {
        match &mut self.remarks {
            Some(remarks) if *listed > MAX_LISTED => remarks.keep_only_counts(),
            Some(remarks) => *listed += remarks.listed(),
            None => {}
        }
    }

    pub(crate) fn is_valid_at(&self, now_ms: u64) -> bool {
        now_ms <= self.at_ms + MAX_AGE_MS
    }

    /// The verdict on `offered`, given this earlier receipt of the same key.
    pub(crate) fn judge(self, offered: &Self, is_logged: bool) -> Verdict {
        match (self.body == offered.body, is_logged) {
            (false, _) => Verdict::OtherBody,
            (true, true) => Verdict::Repeat(self),
            (true, false) => Verdict::Write(Self { stale: 0, ..self }),
        }
    }
}

impl Receipts {
    pub(crate) fn judge(&self, shard: u32, offered: &Receipt) -> Verdict {
        let Some(logged) = self.find(offered) else {
            return Verdict::Write(offered.clone());
        };
        match logged.of_shard(shard) {
            Some(own) => own.judge(offered, true),
            None => logged.receipt.clone().judge(offered, false),
        }
    }

    /// The earlier request with this key, whatever its body.
    pub(crate) fn find(&self, offered: &Receipt) -> Option<&Logged> {
        let logged = self.by_key.get(&offered.key);
        logged.filter(|logged| logged.receipt.is_valid_at(offered.at_ms))
    }

    /// Shards recover side by side, so receipts arrive in any order of time.
    pub(crate) fn record(&mut self, shard: u32, receipt: &Receipt) {
        let (key, now_ms) = (receipt.key, receipt.at_ms);
        match self.by_key.get(&key).map(|known| known.receipt.at_ms) {
            Some(at_ms) if at_ms > now_ms => return,
            Some(at_ms) if at_ms < now_ms => self.forget(at_ms, key),
            _ => {}
        }
        let logged = self.by_key.entry(key).or_insert_with(|| Logged {
            receipt: Receipt {
                remarks: None,
                ..receipt.clone()
            },
            shards: Vec::new(),
        });
        if let Err(position) = logged.position_of(shard) {
            logged.shards.insert(
                position,
                LoggedPart(shard, receipt.stale, receipt.generation),
            );
        }
        if let (None, Some(remarks)) = (&logged.receipt.remarks, &receipt.remarks) {
            logged.receipt.remarks = Some(remarks.clone());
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
            if let Some(remarks) = self
                .by_key
                .get_mut(&key)
                .and_then(|old| old.receipt.remarks.as_mut())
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

    pub(crate) fn of_shard(&self, shard: u32) -> Vec<Receipt> {
        self.by_key
            .values()
            .filter_map(|logged| logged.of_shard(shard))
            .collect()
    }

    pub(crate) fn last_backfill(&self) -> u64 {
        last_backfill(&self.by_key)
    }

    pub(crate) fn all(&self) -> HashMap<u128, Logged> {
        self.by_key.clone()
    }
}

pub(crate) fn last_backfill(requests: &HashMap<u128, Logged>) -> u64 {
    let numbers = requests.values().map(|logged| logged.receipt.backfill);
    numbers.max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn receipt(key: u128, body: u64, at_ms: u64) -> Receipt {
        Receipt {
            key,
            body,
            at_ms,
            ..Receipt::default()
        }
    }

    #[test]
    fn a_repeat_is_written_only_where_it_is_missing() {
        let mut receipts = Receipts::default();
        let first = receipt(1, 7, 100);
        receipts.record(0, &first);
        assert_eq!(
            receipts.judge(0, &receipt(1, 7, 200)),
            Verdict::Repeat(first.clone())
        );
        assert_eq!(
            receipts.judge(1, &receipt(1, 7, 200)),
            Verdict::Write(first)
        );
        assert_eq!(receipts.judge(0, &receipt(1, 8, 200)), Verdict::OtherBody);
    }

    #[test]
    fn a_key_is_free_again_after_a_day_whatever_the_order_of_recovery() {
        let (old, new) = (receipt(1, 7, 0), receipt(1, 8, MAX_AGE_MS + 1));
        let mut receipts = Receipts::default();
        receipts.record(1, &old);
        assert_eq!(receipts.judge(0, &new), Verdict::Write(new.clone()));
        receipts.record(0, &new);
        receipts.record(2, &old);
        assert_eq!(
            [0, 1, 2].map(|shard| receipts.of_shard(shard).len()),
            [1, 0, 0]
        );
    }

    #[test]
    fn the_oldest_replies_give_up_their_lists_and_keep_their_counts() {
        let mut receipts = Receipts::default();
        let remarks = Remarks {
            unknown_keys: vec![String::new(); MAX_LISTED],
            unknown_count: MAX_LISTED,
            ..Remarks::default()
        };
        let offered = [1, 2].map(|n| Receipt {
            remarks: Some(remarks.clone().into()),
            ..receipt(n.into(), 0, n)
        });
        offered
            .iter()
            .for_each(|offered| receipts.record(0, offered));
        let kept = offered.map(|offered| {
            let remarks = receipts.find(&offered)?.receipt.remarks.as_ref()?;
            Some((remarks.unknown_keys.len(), remarks.unknown_count))
        });
        assert_eq!(
            kept,
            [Some((0, MAX_LISTED)), Some((MAX_LISTED, MAX_LISTED))]
        );
    }

    #[test]
    fn only_the_latest_keys_are_kept() {
        let mut receipts = Receipts::default();
        (0..=MAX_KEYS as u64).for_each(|n| receipts.record(0, &receipt(n.into(), 0, n)));
        assert!(matches!(
            receipts.judge(0, &receipt(0, 0, 0)),
            Verdict::Write(_)
        ));
        assert!(matches!(
            receipts.judge(0, &receipt(1, 0, 0)),
            Verdict::Repeat(_)
        ));
    }
}
