//! What decides a column's cells besides its type.

use arrow::datatypes::Field;
use memwal_schema::{Origin, canonical_type, is_binary};

use super::fixed::Rounding;
use crate::error::ValueError;
use crate::format::options::Conventions;
use crate::{Error, Limits, Target, UnknownFields, Widening};

/// What all the columns of one body share.
#[derive(Debug)]
pub(crate) struct Context {
    unknown_fields: UnknownFields,
    pub(crate) limits: Limits,
    limit_bytes: usize,
    used_bytes: usize,
    /// Whether some text was not plain, so that other rows may tell how to read it.
    pub(crate) has_respelled: bool,
}

impl Context {
    pub(crate) fn new(target: &Target) -> Self {
        Self {
            unknown_fields: target.unknown_fields,
            // Offsets are 32 bits wide.
            limit_bytes: target.limits.decoded_bytes.min(i32::MAX as usize),
            used_bytes: 0,
            limits: target.limits,
            has_respelled: false,
        }
    }

    /// Accounts for memory before it is allocated.
    #[inline]
    pub(crate) fn spend(&mut self, bytes: usize) -> Result<(), Error> {
        self.used_bytes = self.used_bytes.saturating_add(bytes);
        if self.used_bytes > self.limit_bytes {
            return Err(Error::too_many_rows(self.limit_bytes));
        }
        Ok(())
    }

    /// Decides on a value, other than null, in a field that the table lacks.
    pub(crate) fn unknown_field(&self, name: &str) -> Result<(), ValueError> {
        match self.unknown_fields {
            UnknownFields::Ignore => Ok(()),
            UnknownFields::Report => Err(Error::NewFields.into()),
            UnknownFields::Reject => {
                Err(ValueError::from("the table has no such column").within(name))
            }
        }
    }
}

/// The settings of one column. Nested fields share them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rules {
    pub(crate) conventions: Conventions,
    pub(crate) widening: Widening,
    pub(crate) origin: Origin,
}

impl Rules {
    pub(super) fn is_inferred(self) -> bool {
        self.origin != Origin::Declared
    }

    /// Whether the column has its type from a source's schema, and may change with that.
    pub(super) fn follows_source(self) -> bool {
        self.origin == Origin::Schema && self.widening == Widening::Kind
    }

    pub(super) fn rounding(self) -> Rounding {
        match self.widening {
            _ if self.is_inferred() => Rounding::None,
            Widening::Never => Rounding::All,
            _ => Rounding::OnlyText,
        }
    }

    /// A value that its format declares to be text may be a code, such as `007` or `NA`. Only a user can
    /// say otherwise: by declaring the column, or by an option on how to read values of its type.
    pub(super) fn takes_text_literally(self, field: &Field) -> bool {
        let given = self.conventions;
        let has_option = match canonical_type(field).as_ref().unwrap_or(field).data_type() {
            temporal if temporal.is_temporal() => given.dates.is_some() || given.epoch.is_some(),
            number => given.decimal.is_some() && number.is_numeric() && !number.is_integer(),
        };
        let holds_text = field.data_type().is_string() || is_binary(field);
        self.is_inferred() && !has_option && !holds_text
    }
}
