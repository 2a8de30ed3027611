//! Expiry: rows are deleted once the time in one of their columns is old enough.

use arrow::datatypes::{DataType, Schema};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Expire {
    /// A timestamp or a date. A row with a null there never expires.
    pub column: String,
    /// A duration such as `30d`. `forever` turns expiry off.
    pub after: String,
}

/// [`Expire`], as a table stores it.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Expiry {
    pub column: String,
    pub after_ms: u64,
}

impl Expiry {
    pub fn check(&self, schema: &Schema) -> Result<()> {
        let column = &self.column;
        match schema
            .field_with_name(column)
            .map(|field| field.data_type())
        {
            Ok(DataType::Timestamp(..) | DataType::Date32 | DataType::Date64) => Ok(()),
            _ => Err(Error::Invalid(format!(
                "`expire` names `{column}`, which must be a timestamp or date column"
            ))),
        }
    }
}
