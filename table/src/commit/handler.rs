//! Writes a manifest as one given version, or not at all.

use async_trait::async_trait;
use lance_io::object_store::ObjectStore;
use lance_table::format::{self, IndexMetadata, Manifest};
use lance_table::io::commit::{
    CommitError, CommitHandler, ManifestLocation, ManifestNamingScheme, ManifestWriter,
    uses_version_hint, write_version_hint,
};
use object_store::path::Path;
use object_store::{ObjectStoreExt, PutMode};

use super::Amendment;

pub(super) struct OnlyVersion {
    pub(super) version: u64,
    pub(super) amendments: Vec<Amendment>,
}

impl std::fmt::Debug for OnlyVersion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("OnlyVersion").field(&self.version).finish()
    }
}

#[async_trait]
impl CommitHandler for OnlyVersion {
    fn is_version_not_found_definitive(&self) -> bool {
        true
    }

    async fn commit(
        &self,
        manifest: &mut Manifest,
        indices: Option<Vec<IndexMetadata>>,
        dir: &Path,
        store: &ObjectStore,
        writer: ManifestWriter,
        naming: ManifestNamingScheme,
        transaction: Option<format::Transaction>,
    ) -> std::result::Result<ManifestLocation, CommitError> {
        if manifest.version != self.version {
            return Err(CommitError::CommitConflict);
        }
        self.amendments.iter().for_each(|amend| amend(manifest));
        put_manifest(manifest, indices, dir, store, writer, naming, transaction).await
    }
}

/// Creates the manifest's file unless that version exists.
///
/// Readers on a local disk start at a version hint, and stop at the first gap after it. A paused process
/// can commit a version that garbage collection has already deleted, and a hint to it would hide every
/// later version. So unlike Lance's own handler, this moves the hint only while the predecessor exists.
pub(super) async fn put_manifest(
    manifest: &mut Manifest,
    indices: Option<Vec<IndexMetadata>>,
    dir: &Path,
    store: &ObjectStore,
    writer: ManifestWriter,
    naming: ManifestNamingScheme,
    transaction: Option<format::Transaction>,
) -> std::result::Result<ManifestLocation, CommitError> {
    let (version, memory) = (manifest.version, ObjectStore::memory());
    let path = naming.manifest_path(dir, version);
    writer(&memory, manifest, indices, &path, transaction).await?;
    let bytes = memory.read_one_all(&path).await?;
    let size = Some(bytes.len() as u64);
    let create = store
        .inner
        .put_opts(&path, bytes.into(), PutMode::Create.into());
    let e_tag = match create.await {
        Ok(created) => created.e_tag,
        Err(
            object_store::Error::AlreadyExists { .. } | object_store::Error::Precondition { .. },
        ) => return Err(CommitError::CommitConflict),
        Err(error) => return Err(CommitError::OtherError(error.into())),
    };
    let predecessor = naming.manifest_path(dir, version - 1);
    if uses_version_hint(store) && store.inner.head(&predecessor).await.is_ok() {
        write_version_hint(store, dir, version).await;
    }
    Ok(ManifestLocation {
        version,
        path,
        size,
        naming_scheme: naming,
        e_tag,
        identity: None,
    })
}
