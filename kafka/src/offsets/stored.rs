//! The small values that a source keeps in storage, as JSON in registers.

use memwal_ingest::{Error, Result};
use memwal_storage::{Storage, TableName, VersionedFile};
use memwal_table::Error as TableError;
use object_store::path::Path;
use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_128;

use crate::Context;

/// A register's value as it was read.
pub(crate) struct Stored<T> {
    file: VersionedFile,
    version: u64,
    pub(crate) value: Option<T>,
}

impl<T: Serialize + DeserializeOwned + PartialEq> Stored<T> {
    pub(crate) async fn read(
        context: &Context,
        table: Option<&TableName>,
        name: &str,
    ) -> Result<Self> {
        let storage = context.engine.catalog().storage();
        let file = VersionedFile::new(storage, source_dir(storage, table, name));
        let (version, bytes) = file.read().await?;
        let value = bytes
            .map(|bytes| serde_json::from_slice(&bytes))
            .transpose();
        let damaged = |error| {
            TableError::Damaged(format!(
                "/{}/{version}.json is damaged: {error}",
                file.dir()
            ))
        };
        Ok(Self {
            value: value.map_err(damaged)?,
            file,
            version,
        })
    }

    /// Stores `value` unless it is there. Fails if another value was stored since this was read.
    pub(crate) async fn replace(self, value: &T) -> Result<()> {
        let bytes =
            serde_json::to_vec(value).map_err(|error| TableError::Invalid(error.to_string()))?;
        let is_stored =
            self.value.as_ref() == Some(value) || self.file.replace(self.version, bytes).await?;
        is_stored.then_some(()).ok_or(Error::OutOfStep)
    }
}

/// Where sources keep `name`. What is under a table goes when that is dropped, and can be written
/// before it exists.
pub(crate) fn source_dir(storage: &Storage, table: Option<&TableName>, name: &str) -> Path {
    let owner = table.map_or_else(|| storage.root().clone(), |table| storage.table_dir(table));
    owner.join("_memwal_sources").join(name)
}

/// A topic's name alone can be as long as a file's may be.
pub(crate) fn file_name(kind: &str, name: &str) -> String {
    format!("{kind}-{:032x}", xxh3_128(name.as_bytes()))
}
