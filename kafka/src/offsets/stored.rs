//! The small values that a source keeps in storage, as JSON in versioned files.

use memwal_ingest::Engine;
use memwal_storage::{Storage, TableName, VersionedFile};
use memwal_table::Error as TableError;
use memwal_table::ddl::last_dropped_version;
use object_store::path::Path;
use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_128;

use crate::{Context, Error, Result};

/// A versioned file's value, with the version that was read.
pub(crate) struct Stored<T> {
    file: VersionedFile,
    version: u64,
    pub(crate) value: Option<T>,
}

impl<T: Serialize + DeserializeOwned + PartialEq> Stored<T> {
    pub(crate) async fn read(
        engine: &Engine,
        table: Option<&TableName>,
        name: &str,
    ) -> Result<Self> {
        let storage = engine.catalog().storage();
        let file = VersionedFile::new(storage, source_dir(storage, table, name));
        let (version, bytes) = file.read().await?;
        let value = bytes.map(|bytes| serde_json::from_slice(&bytes));
        let damaged = |error| {
            let path = format!("/{}/{version}.json", file.dir());
            TableError::Damaged(format!("{path} is damaged: {error}"))
        };
        Ok(Self {
            value: value.transpose().map_err(damaged)?,
            file,
            version,
        })
    }

    /// A value that belongs to the table of this name, and to no earlier one.
    pub(crate) async fn read_of_table(
        engine: &Engine,
        table: &TableName,
        mut name: String,
    ) -> Result<Self> {
        // A drop that was paused may still delete the files of the previous table, so no name is used again.
        let storage = engine.catalog().storage();
        let dropped = last_dropped_version(storage, &storage.table_dir(table)).await?;
        if dropped > 0 {
            name = format!("{name}-after-{dropped}");
        }
        Self::read(engine, Some(table), &name).await
    }

    /// Compare-and-swap: fails if another value was stored since the read. An unchanged value is not written.
    pub(crate) async fn replace(self, value: &T) -> Result<()> {
        let bytes =
            serde_json::to_vec(value).map_err(|error| TableError::Invalid(error.to_string()))?;
        let is_stored =
            self.value.as_ref() == Some(value) || self.file.replace(self.version, bytes).await?;
        is_stored.then_some(()).ok_or(Error::OutOfStep)
    }
}

/// Whether the source of this name is paused.
pub(crate) async fn stored_pause(engine: &Engine, source: &str) -> Result<Stored<bool>> {
    Stored::read(engine, None, &file_name("paused", source)).await
}

/// The value stored as `name`, which is `proposed` if there was none.
pub(crate) async fn get_or_store<T: Serialize + DeserializeOwned + PartialEq>(
    context: &Context,
    name: &str,
    proposed: T,
) -> Result<T> {
    let stored = Stored::read(&context.engine, None, name).await?;
    match stored.value {
        Some(value) => Ok(value),
        None => stored.replace(&proposed).await.map(|()| proposed),
    }
}

/// The directory in which sources keep `name`. One under a table can be written before the table exists,
/// and is deleted when it is dropped.
pub(crate) fn source_dir(storage: &Storage, table: Option<&TableName>, name: &str) -> Path {
    let owner = table.map_or_else(|| storage.root().clone(), |table| storage.table_dir(table));
    owner.join("_memwal_sources").join(name)
}

/// Hashes `name`, since a topic's name can by itself nearly reach the length limit of a file name.
pub(crate) fn file_name(kind: &str, name: &str) -> String {
    format!("{kind}-{:032x}", xxh3_128(name.as_bytes()))
}
