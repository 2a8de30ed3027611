//! The small values that a source keeps in storage, as JSON in registers.

use memwal_table::{Error as TableError, Register, TableName};
use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_128;

use super::Context;
use crate::{Error, Result};

/// A register's value as it was read.
pub(super) struct Stored<T> {
    register: Register,
    version: u64,
    pub(super) value: Option<T>,
}

impl<T: Serialize + DeserializeOwned + PartialEq> Stored<T> {
    pub(super) async fn read(
        context: &Context,
        table: Option<&TableName>,
        name: &str,
    ) -> Result<Self> {
        let register = Register::new(&context.engine.storage, table, name);
        let (version, bytes) = register.read().await?;
        let value = bytes
            .map(|bytes| serde_json::from_slice(&bytes))
            .transpose();
        let damaged = |error| {
            TableError::Damaged(format!(
                "/{}/{version}.json is damaged: {error}",
                register.dir()
            ))
        };
        Ok(Self {
            value: value.map_err(damaged)?,
            register,
            version,
        })
    }

    /// Stores `value` unless it is there. Fails if another value was stored since this was read.
    pub(super) async fn replace(self, value: &T) -> Result<()> {
        let bytes =
            serde_json::to_vec(value).map_err(|error| TableError::Invalid(error.to_string()))?;
        let is_stored = self.value.as_ref() == Some(value)
            || self.register.replace(self.version, bytes).await?;
        is_stored.then_some(()).ok_or(Error::OutOfStep)
    }
}

/// A topic's name alone can be as long as a file's may be.
pub(super) fn file_name(kind: &str, name: &str) -> String {
    format!("{kind}-{:032x}", xxh3_128(name.as_bytes()))
}
