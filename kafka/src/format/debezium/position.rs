//! Where an event stands in its database's log, which orders it with a truncate. There is no I/O here.

use memwal_decode::Value;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct SourcePosition {
    /// A file's number and an offset in it. The rows of an incremental snapshot may have none.
    log: Option<(u64, u64)>,
    /// By the database's clock.
    committed_ms: Option<i64>,
    /// By the connector's clock.
    emitted_ns: Option<i64>,
}

impl SourcePosition {
    pub(super) fn of(envelope: &Value<'_>) -> Self {
        let source = envelope.member("source");
        let number = |name| source.member(name).plain_text()?.parse::<u64>().ok();
        let in_binlog = || {
            let (_, suffix) = source.member("file").as_text()?.rsplit_once('.')?;
            suffix.parse().ok().zip(number("pos"))
        };
        let in_one_log = number("lsn").or_else(|| number("scn"));
        let emitted = |(name, nanos)| envelope.member(name).as_integer()?.checked_mul(nanos);
        Self {
            log: in_one_log.map(|offset| (0, offset)).or_else(in_binlog),
            committed_ms: source.member("ts_ms").as_integer(),
            emitted_ns: [("ts_ns", 1), ("ts_us", 1_000), ("ts_ms", 1_000_000)]
                .into_iter()
                .find_map(emitted),
        }
    }

    pub(crate) fn is_known(&self) -> bool {
        self.log.is_some() || self.committed_ms.is_some() || self.emitted_ns.is_some()
    }

    /// A truncate locks its table, so the log orders it with every change of that table. But a failover or
    /// a restore can start the log anew. So the log is overruled where both clocks contradict it.
    pub(crate) fn is_at_or_before(&self, truncate: &Self) -> bool {
        let order = |own: Option<i64>, other: Option<i64>| Some(own?.cmp(&other?));
        let committed = order(self.committed_ms, truncate.committed_ms);
        let emitted = order(self.emitted_ns, truncate.emitted_ns);
        match (self.log.zip(truncate.log), committed.zip(emitted)) {
            (_, Some((committed, emitted))) if committed == emitted && committed.is_ne() => {
                committed.is_lt()
            }
            (Some((own, other)), _) => own <= other,
            (None, _) => emitted.or(committed).is_some_and(|order| order.is_lt()),
        }
    }
}

#[test]
fn the_log_decides_unless_both_clocks_contradict_it() {
    let at = |offset: Option<u64>, committed, emitted| SourcePosition {
        log: offset.map(|offset| (0, offset)),
        committed_ms: Some(committed),
        emitted_ns: Some(emitted),
    };
    let truncate = at(Some(50), 50, 50);
    for (event, is_before) in [
        (at(Some(49), 50, 50), true),
        (at(Some(51), 50, 50), false),
        (at(Some(40), 40, 90), true),  // sent again
        (at(Some(50), 50, 90), true),  // the truncate, sent again
        (at(Some(51), 40, 60), false), // it waited for the truncate's lock
        (at(Some(1), 60, 60), false),  // a new log
        (at(Some(99), 40, 40), true),  // an old log
        (at(None, 60, 40), true),
        (at(None, 40, 60), false),
    ] {
        assert_eq!(event.is_at_or_before(&truncate), is_before, "{event:?}");
    }
}
