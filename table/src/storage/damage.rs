//! Telling a damaged file from storage that fails. Lance reports both alike, so the files are read
//! again from a copy in memory, where nothing but their bytes can be at fault.

use std::collections::BTreeMap;
use std::sync::Arc;

use lance_table::io::commit::ManifestNamingScheme;
use lance_table::io::manifest::read_manifest_indexes;
use object_store::ObjectMeta;
use object_store::memory::InMemory;
use object_store::path::Path;

use super::Storage;
use crate::error::guard;
use crate::{Error, Result};

/// Where a copy has its dataset.
pub(crate) const COPY: &str = "copy";

impl Storage {
    /// A copy is outside the memory budget, so a server makes one large one at a time.
    pub(crate) fn try_search_turn(&self) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        self.0.search.try_lock().ok()
    }

    /// The manifests of the dataset in `dir`, by version.
    pub async fn manifests(&self, dir: &Path) -> Result<BTreeMap<u64, ObjectMeta>> {
        let files = self.list(&dir.clone().join("_versions")).await?;
        let manifests = files.into_iter().filter_map(|file| {
            let name = file
                .location
                .filename()
                .filter(|name| name.ends_with(".manifest"))?;
            Some((
                ManifestNamingScheme::detect_scheme(name)?.parse_version(name)?,
                file,
            ))
        });
        Ok(manifests.collect())
    }

    /// Storage in memory that has `files`, from the dataset in `dir`, in [`COPY`].
    pub(crate) async fn copy_to_memory(&self, dir: &Path, files: Vec<Path>) -> Result<Self> {
        let copy = Self::on(Arc::new(InMemory::new()), 0);
        for file in files {
            let gone = || Error::Storage(format!("/{file} was deleted while it was being read"));
            let bytes = self.read(&file).await?.ok_or_else(gone)?;
            let target = Path::from(COPY)
                .parts()
                .chain(file.prefix_match(dir).into_iter().flatten())
                .collect();
            copy.create(&target, bytes.into()).await?;
        }
        Ok(copy)
    }

    /// The newest manifest of the dataset in `dir`, if it is damaged.
    pub(crate) async fn damaged_manifest(&self, dir: &Path) -> Result<Option<Path>> {
        let Some((_, ObjectMeta { location: path, .. })) = self.manifests(dir).await?.pop_last()
        else {
            return Ok(None);
        };
        let copy = self.copy_to_memory(dir, vec![path.clone()]).await?;
        let read = async {
            let dataset = copy
                .load_dataset(&COPY.into())
                .await?
                .ok_or(Error::NotFound)?;
            // Unlike `load_indices`, this needs no other file.
            let store = dataset.object_store(None).await?;
            guard(read_manifest_indexes(
                &store,
                dataset.manifest_location(),
                dataset.manifest(),
            ))
            .await?;
            Ok(())
        };
        // A manifest that asks for a newer Lance is whole.
        Ok((!matches!(read.await, Ok(()) | Err(Error::Invalid(_)))).then_some(path))
    }

    /// `failure` was met in opening the dataset in `dir`. Returns it, or the damage behind it.
    pub(crate) async fn blame_manifest(&self, dir: &Path, failure: Error) -> Error {
        match self.damaged_manifest(dir).await {
            Ok(Some(path)) => Error::Damaged(format!("manifest /{path} is damaged")),
            _ => failure,
        }
    }
}
