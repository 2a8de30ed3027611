//! What one token may do.

use memwal_storage::TableName;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Right {
    Read,
    Write,
    /// It includes the other two.
    Admin,
}

impl Right {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Admin => "admin",
        }
    }
}

#[derive(Debug)]
pub(crate) struct Grant {
    rights: Vec<Right>,
    /// Table names, or prefixes followed by `*`.
    tables: Vec<String>,
}

impl Grant {
    pub(super) fn all() -> Self {
        Self {
            rights: vec![Right::Admin],
            tables: vec!["*".into()],
        }
    }

    pub(super) fn new(rights: Vec<Right>, tables: Option<Vec<String>>) -> Result<Self, String> {
        if rights.is_empty() {
            return Err("`rights` must have read, write or admin".into());
        }
        let tables = tables.unwrap_or(Self::all().tables);
        let is_valid = |pattern: &str| {
            let name = pattern.strip_suffix('*').unwrap_or(pattern);
            pattern == "*" || name.parse::<TableName>().is_ok()
        };
        match tables.iter().find(|pattern| !is_valid(pattern)) {
            Some(pattern) => Err(format!(
                "`{pattern}` is neither a table's name, nor the start of one and then `*`"
            )),
            None => Ok(Self { rights, tables }),
        }
    }

    /// Whether the token has this right on the tables that it covers.
    pub(crate) fn has(&self, right: Right) -> bool {
        self.rights.contains(&right) || self.rights.contains(&Right::Admin)
    }

    pub(crate) fn covers(&self, table: &str) -> bool {
        self.tables
            .iter()
            .any(|pattern| match pattern.strip_suffix('*') {
                Some(start) => table.starts_with(start),
                None => table == pattern,
            })
    }

    pub(crate) fn covers_all(&self) -> bool {
        self.tables.iter().any(|pattern| pattern == "*")
    }

    pub(crate) fn may_read(&self, table: &str) -> bool {
        self.has(Right::Read) && self.covers(table)
    }
}
