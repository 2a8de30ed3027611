//! A table's name, which is also part of a path.

use std::fmt;
use std::str::FromStr;

use crate::Error;

const MAX_LENGTH: usize = 128;

/// Matches `[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}`, so it can never leave the data directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TableName(String);

impl TableName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for TableName {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let allowed = |next: char| next.is_ascii_alphanumeric() || "_.-".contains(next);
        let is_valid = (1..=MAX_LENGTH).contains(&name.len())
            && name.chars().all(allowed)
            && !name.starts_with(['.', '-']);
        is_valid.then(|| Self(name.into())).ok_or_else(|| {
            Error::Invalid(format!(
                "a table name has 1 to {MAX_LENGTH} letters, digits, `_`, `.` or `-`, and does \
                 not start with `.` or `-`"
            ))
        })
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
