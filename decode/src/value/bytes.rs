//! The cells that are kept as bytes: text, JSON, binary values, UUIDs and the longest decimals.

use std::borrow::Cow;

use arrow::datatypes::{DataType, Decimal256Type, DecimalType, Field, i256};
use memwal_schema::{is_converted, is_json, is_lance_json, is_uuid};

use super::{decimal, scalar};
use crate::Value;

#[derive(Clone, Copy, Debug)]
pub(super) enum BytesRule {
    Text,
    /// For a column that was converted to text, whose sources may still send the old type.
    AnyAsText,
    Json,
    AnyAsJson,
    LanceJson,
    Binary,
    FixedBinary(usize),
    Uuid,
    Decimal {
        precision: u8,
        scale: i8,
    },
}

impl BytesRule {
    /// `None` for a field whose cells are kept in another way.
    pub(super) fn of(field: &Field) -> Option<Self> {
        use DataType::*;
        Some(match *field.data_type() {
            Utf8 | LargeUtf8 => match (is_json(field), is_converted(field)) {
                _ if is_lance_json(field) => Self::LanceJson,
                (true, true) => Self::AnyAsJson,
                (true, false) => Self::Json,
                (false, true) => Self::AnyAsText,
                (false, false) => Self::Text,
            },
            Binary | LargeBinary => Self::Binary,
            FixedSizeBinary(_) if is_uuid(field) => Self::Uuid,
            FixedSizeBinary(width) => Self::FixedBinary(width as usize),
            Decimal256(precision, scale) => Self::Decimal { precision, scale },
            _ => return None,
        })
    }

    /// Whether all cells have one length, so that the array has no offsets.
    pub(super) fn is_fixed(self) -> bool {
        matches!(
            self,
            Self::FixedBinary(_) | Self::Uuid | Self::Decimal { .. }
        )
    }

    #[inline(always)]
    pub(super) fn cell<'a>(self, value: &'a Value<'_>) -> Option<Cow<'a, [u8]>> {
        match (self, value.as_text()) {
            (Self::Text, Some(text)) => Some(text.as_bytes().into()),
            _ => self.converted(value),
        }
    }

    fn converted<'a>(self, value: &'a Value<'_>) -> Option<Cow<'a, [u8]>> {
        let text = match self {
            Self::Text => scalar::text(value)?,
            Self::AnyAsText => {
                scalar::text(value).or_else(|| value.plain_text().map(Cow::Owned))?
            }
            Self::Json => scalar::json(value)?,
            Self::AnyAsJson => scalar::any_json(value),
            Self::LanceJson => scalar::lance_json(value)?,
            Self::Binary => return scalar::bytes(value),
            Self::FixedBinary(width) => {
                return scalar::bytes(value).filter(|bytes| bytes.len() == width);
            }
            Self::Uuid => return Some(scalar::uuid(value)?.as_bytes().to_vec().into()),
            Self::Decimal { precision, scale } => {
                let unscaled: i256 = decimal::scaled(value, scale)?;
                let fits = Decimal256Type::is_valid_decimal_precision(unscaled, precision);
                return fits.then(|| unscaled.to_le_bytes().to_vec().into());
            }
        };
        Some(match text {
            Cow::Borrowed(text) => text.as_bytes().into(),
            Cow::Owned(text) => text.into_bytes().into(),
        })
    }
}
