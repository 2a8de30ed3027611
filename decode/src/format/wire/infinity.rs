//! PostgreSQL's infinite dates and timestamps. Arrow has none, so they become the ends of the range that
//! Python, pandas and most databases can load: the years 1 and 9999.

use arrow::datatypes::{DataType, TimeUnit};

use crate::Value;
use crate::value::temporal::{NANOS_PER_DAY, nanos_per};

const FIRST_DAY: i64 = -719_162;
const LAST_DAY: i64 = 2_932_896;
/// PostgreSQL has no later date.
const LAST_SOURCE_DAY: i64 = 2_145_042_905;

/// What Debezium sends for `infinity`. A date differs between streaming, and snapshots west and east of UTC.
const HIGHEST: Infinity = Infinity {
    days: [-2_147_472_692, -622_191_234, -622_191_233],
    micros: 9_223_372_036_825_200_000,
    texts: [
        "infinity",
        "-5877611-06-21",
        "+292278994-",
        "+294247-01-10T04",
    ],
};
/// The same for `-infinity`.
const LOWEST: Infinity = Infinity {
    days: [-2_147_472_691, -625_821_272, -625_821_271],
    micros: -9_223_372_036_832_400_000,
    texts: [
        "-infinity",
        "-5877611-06-22",
        "+292269055-",
        "-290308-12-21T19",
    ],
};

struct Infinity {
    days: [i64; 3],
    micros: i64,
    /// The prefixes by which its text is recognised.
    texts: [&'static str; 4],
}

/// The date that Debezium means by this count of days.
pub fn finite_date(days: i64) -> Value<'static> {
    let days = match days {
        _ if days > LAST_SOURCE_DAY || HIGHEST.days.contains(&days) => LAST_DAY,
        _ if LOWEST.days.contains(&days) => FIRST_DAY,
        _ => days,
    };
    Value::Date { days }
}

/// By its version, Debezium converts an infinity to the column's unit, keeps its count, or sends an end of an `i64`.
/// In nanoseconds those ends stay, but pandas takes the lowest for a null.
pub(super) fn finite_timestamp(count: i64, unit: &TimeUnit) -> Value<'static> {
    let nanos = i128::from(count.max(i64::MIN + 1)) * nanos_per(unit);
    let nanos = if nanos >= i128::from(HIGHEST.micros) * 1000 {
        i128::from(LAST_DAY + 1) * NANOS_PER_DAY - nanos_per(unit)
    } else if nanos <= i128::from(LOWEST.micros) * 1000 {
        i128::from(FIRST_DAY) * NANOS_PER_DAY
    } else {
        nanos
    };
    Value::Timestamp { nanos }
}

/// `None` unless `text` is an infinity.
pub fn spelled_infinity(text: &str, data_type: &DataType) -> Option<Value<'static>> {
    let is_it = |infinity: &&Infinity| infinity.texts.iter().any(|start| text.starts_with(start));
    let infinity = [&HIGHEST, &LOWEST].into_iter().find(is_it)?;
    match data_type {
        DataType::Date32 => Some(finite_date(infinity.days[0])),
        DataType::Timestamp(..) => Some(finite_timestamp(infinity.micros, &TimeUnit::Microsecond)),
        _ => None,
    }
}
