//! When a value that does not fit asks for a wider column instead of being rejected.

use arrow::datatypes::DataType;

use super::fixed::{FixedCells, Rounding};
use super::scalar;
use crate::Value;

/// How far a column may grow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Widening {
    #[default]
    Never,
    /// From int32 to int64, and from float32 to float64.
    Width,
    /// Also from any smaller integer to int64, for a fraction from any integer to float64, and from a
    /// vector to a list.
    Kind,
}

impl Widening {
    /// The type that a column must take for a value that it cannot hold.
    pub(crate) fn wider(self, data_type: &DataType, value: &Value<'_>) -> Option<DataType> {
        use DataType::*;
        let wider = match (self, data_type) {
            (Self::Never, _) => return None,
            (_, Float32) => Float64,
            (Self::Kind, integer) if integer.is_integer() && scalar::exact(value, 0).is_none() => {
                Float64
            }
            (_, Int32) | (Self::Kind, Int8 | Int16 | UInt8 | UInt16 | UInt32) => Int64,
            _ => return None,
        };
        let cells = FixedCells::new(&wider, Rounding::All)?;
        cells.bits(value).map(|_| wider)
    }
}
