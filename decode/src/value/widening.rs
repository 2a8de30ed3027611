//! When a value that does not fit asks for a wider column instead of being rejected.

use arrow::datatypes::{DataType, TimeUnit};
use memwal_schema::widens;

use super::fixed::{FixedCells, Rounding};
use super::{decimal, scalar};
use crate::Value;

/// How far a column may grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Widening {
    #[default]
    Never,
    /// From int32 to int64, to a wider float, to a decimal with more digits, and to a finer unit of time.
    Width,
    /// Also from any smaller integer to int64, for a fraction from any integer to float64, and from a
    /// vector to a list.
    Kind,
}

impl Widening {
    /// The type that a column must take for a value that it cannot hold.
    pub(crate) fn wider(self, data_type: &DataType, value: &Value<'_>) -> Option<DataType> {
        use DataType::*;
        use TimeUnit::*;
        let finer = |unit: &TimeUnit, with_unit: &dyn Fn(TimeUnit) -> DataType| {
            let units = [Millisecond, Microsecond, Nanosecond].into_iter();
            units.filter(|finer| finer > unit).map(with_unit).collect()
        };
        let candidates = match (self, data_type) {
            (Self::Never, _) => return None,
            // The last digits of a binary float are often noise.
            (_, Decimal128(..) | Decimal256(..))
                if matches!(value, Value::Float32(_) | Value::Float64(_)) =>
            {
                return None;
            }
            (_, Decimal128(..) | Decimal256(..)) => {
                return decimal::decimal_type_with(data_type, value)
                    .filter(|wider| widens(data_type, wider));
            }
            (_, Timestamp(unit, zone)) => finer(unit, &|unit| Timestamp(unit, zone.clone())),
            (_, Duration(unit)) => finer(unit, &Duration),
            (_, Time32(unit) | Time64(unit)) => finer(unit, &|unit| {
                if unit == Millisecond {
                    Time32(unit)
                } else {
                    Time64(unit)
                }
            }),
            (_, Float16) => vec![Float32, Float64],
            (_, Float32) => vec![Float64],
            (Self::Kind, integer) if integer.is_integer() && scalar::exact(value, 0).is_none() => {
                vec![Float64]
            }
            (_, Int32) | (Self::Kind, Int8 | Int16 | UInt8 | UInt16 | UInt32) => vec![Int64],
            _ => return None,
        };
        let holds_it = |wider: &DataType| {
            FixedCells::new(wider, Rounding::All).is_some_and(|cells| cells.bits(value).is_some())
        };
        candidates.into_iter().find(holds_it)
    }
}
