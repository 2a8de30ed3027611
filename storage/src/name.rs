//! A table's name, which is also part of a path.

use std::fmt;
use std::str::FromStr;

use crate::Error;

const MAX_LENGTH: usize = 128;

/// Stands between a namespace and a name in it, as in the Lance Namespace protocol.
pub const NAMESPACE_SEPARATOR: char = '$';

/// One or more parts that match `[A-Za-z0-9_][A-Za-z0-9_.-]*`, so it can never leave the data directory.
/// All but the last are namespaces.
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
        let is_part = |part: &str| {
            !part.is_empty() && part.chars().all(allowed) && !part.starts_with(['.', '-'])
        };
        let is_valid = name.len() <= MAX_LENGTH && name.split(NAMESPACE_SEPARATOR).all(is_part);
        is_valid.then(|| Self(name.into())).ok_or_else(|| {
            Error::Invalid(format!(
                "a table name has 1 to {MAX_LENGTH} letters, digits, `_`, `.` or `-`, and does \
                 not start with `.` or `-`; `$` comes only after a namespace"
            ))
        })
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
