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
use crate::blob::mark_managed;

pub(crate) struct OnlyVersion {
    pub(crate) version: u64,
    pub(crate) amendments: Vec<Amendment>,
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
    mut indices: Option<Vec<IndexMetadata>>,
    dir: &Path,
    store: &ObjectStore,
    writer: ManifestWriter,
    naming: ManifestNamingScheme,
    transaction: Option<format::Transaction>,
) -> std::result::Result<ManifestLocation, CommitError> {
    mark_managed(manifest);
    let has_corrected =
        correct_index_places(indices.as_deref_mut().unwrap_or_default(), dir, store).await?;
    let (version, memory) = (manifest.version, ObjectStore::memory());
    let path = naming.manifest_path(dir, version);
    writer(&memory, manifest, indices, &path, transaction).await?;
    let bytes = memory.read_one_all(&path).await?;
    let size = Some(bytes.len() as u64);
    let create = store
        .inner
        .put_opts(&path, bytes.into(), PutMode::Create.into());
    let e_tag = match create.await {
        // Lance caches its own list of indexes under this tag, where no reader may find a wrong one.
        Ok(created) => created.e_tag.filter(|_| !has_corrected),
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

/// When a shallow clone remaps an index of its source, Lance writes the new files here, but still says
/// that they lie in the source. Returns whether that was so for any.
async fn correct_index_places(
    indices: &mut [IndexMetadata],
    dir: &Path,
    store: &ObjectStore,
) -> lance::Result<bool> {
    let mut has_corrected = false;
    for index in indices.iter_mut().filter(|index| index.base_id.is_some()) {
        let here = dir.clone().join("_indices").join(index.uuid.to_string());
        if !store.read_dir(here).await?.is_empty() {
            (index.base_id, has_corrected) = (None, true);
        }
    }
    Ok(has_corrected)
}
