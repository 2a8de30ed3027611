//! The idempotency keys that a table remembers. There is no I/O here.
//!
//! A request's rows spread over shards, and each logs the request's receipt with its part. A
//! repeat is written only to the shards that lack the receipt.

use std::collections::{BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

const MAX_AGE_MS: u64 = 24 * 3600 * 1000;
const MAX_KEYS: usize = 100_000;

/// Proof that a shard has logged its part of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Receipt {
    /// The hash of the idempotency key.
    pub(crate) key: u128,
    /// The hash of the body and of the parameters that change its meaning.
    pub(crate) body: u64,
    /// When the key was first seen. It tells two uses of one key, a day apart, from each other.
    pub(crate) at_ms: u64,
    /// How many rows of this shard's part were stale, so that a repeat gets the same answer.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) stale: u32,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

/// A request, and the shards that have logged their part, ascending, each with its stale rows.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Logged {
    pub(crate) receipt: Receipt,
    pub(crate) shards: Vec<(u32, u32)>,
}

impl Logged {
    pub(crate) fn of_shard(&self, shard: u32) -> Option<Receipt> {
        let position = self
            .shards
            .binary_search_by_key(&shard, |(shard, _)| *shard)
            .ok()?;
        Some(Receipt {
            stale: self.shards[position].1,
            ..self.receipt
        })
    }
}

/// What a shard should do with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Write(Receipt),
    Repeat(Receipt),
    OtherBody,
}

#[derive(Debug, Default)]
pub(crate) struct Receipts {
    by_key: HashMap<u128, Logged>,
    by_age: BTreeSet<(u64, u128)>,
}

impl Receipt {
    /// The shard that settles whether a request is this key's.
    pub(crate) fn home(&self, shards: u32) -> usize {
        (self.key % u128::from(shards)) as usize
    }

    pub(crate) fn is_valid_at(&self, now_ms: u64) -> bool {
        now_ms <= self.at_ms + MAX_AGE_MS
    }

    /// The verdict on `offered`, given this earlier receipt of the same key.
    pub(crate) fn judge(self, offered: Self, is_logged: bool) -> Verdict {
        match (self.body == offered.body, is_logged) {
            (false, _) => Verdict::OtherBody,
            (true, true) => Verdict::Repeat(self),
            (true, false) => Verdict::Write(Self { stale: 0, ..self }),
        }
    }
}

impl Receipts {
    pub(crate) fn judge(&self, shard: u32, offered: Receipt) -> Verdict {
        match self.by_key.get(&offered.key) {
            Some(logged) if logged.receipt.is_valid_at(offered.at_ms) => {
                let own = logged.of_shard(shard);
                own.unwrap_or(logged.receipt).judge(offered, own.is_some())
            }
            _ => Verdict::Write(offered),
        }
    }

    /// Shards recover side by side, so receipts arrive in any order of time.
    pub(crate) fn record(&mut self, shard: u32, receipt: Receipt) {
        let Logged {
            receipt: known,
            shards,
        } = self.by_key.entry(receipt.key).or_insert(Logged {
            receipt,
            shards: Vec::new(),
        });
        if known.at_ms > receipt.at_ms {
            return;
        }
        if known.at_ms < receipt.at_ms {
            self.by_age.remove(&(known.at_ms, known.key));
            (*known, *shards) = (receipt, Vec::new());
        }
        if let Err(position) = shards.binary_search_by_key(&shard, |(shard, _)| *shard) {
            shards.insert(position, (shard, receipt.stale));
        }
        self.by_age.insert((receipt.at_ms, receipt.key));

        while let Some(&(at_ms, key)) = self.by_age.first()
            && (self.by_age.len() > MAX_KEYS || at_ms + MAX_AGE_MS < receipt.at_ms)
        {
            self.by_age.pop_first();
            self.by_key.remove(&key);
        }
    }

    pub(crate) fn of_shard(&self, shard: u32) -> Vec<Receipt> {
        self.by_key
            .values()
            .filter_map(|logged| logged.of_shard(shard))
            .collect()
    }

    pub(crate) fn all(&self) -> HashMap<u128, Logged> {
        self.by_key.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn receipt(key: u128, body: u64, at_ms: u64) -> Receipt {
        Receipt {
            key,
            body,
            at_ms,
            stale: 0,
        }
    }

    #[test]
    fn a_repeat_is_written_only_where_it_is_missing() {
        let mut receipts = Receipts::default();
        let first = receipt(1, 7, 100);
        receipts.record(0, first);
        assert_eq!(
            receipts.judge(0, receipt(1, 7, 200)),
            Verdict::Repeat(first)
        );
        assert_eq!(receipts.judge(1, receipt(1, 7, 200)), Verdict::Write(first));
        assert_eq!(receipts.judge(0, receipt(1, 8, 200)), Verdict::OtherBody);
    }

    #[test]
    fn a_key_is_free_again_after_a_day_whatever_the_order_of_recovery() {
        let (old, new) = (receipt(1, 7, 0), receipt(1, 8, MAX_AGE_MS + 1));
        let mut receipts = Receipts::default();
        receipts.record(1, old);
        assert_eq!(receipts.judge(0, new), Verdict::Write(new));
        receipts.record(0, new);
        receipts.record(2, old);
        assert_eq!(
            [0, 1, 2].map(|shard| receipts.of_shard(shard).len()),
            [1, 0, 0]
        );
    }

    #[test]
    fn only_the_latest_keys_are_kept() {
        let mut receipts = Receipts::default();
        (0..=MAX_KEYS as u64).for_each(|n| receipts.record(0, receipt(n.into(), 0, n)));
        assert!(matches!(
            receipts.judge(0, receipt(0, 0, 0)),
            Verdict::Write(_)
        ));
        assert!(matches!(
            receipts.judge(0, receipt(1, 0, 0)),
            Verdict::Repeat(_)
        ));
    }
}
