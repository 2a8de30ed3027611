//! Opening a Lance dataset, and telling a damaged file from a storage failure.
//!
//! Lance reports both alike, so the files are read again from a copy in memory, where only their bytes
//! can be at fault.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::BoxFuture;
use lance::Dataset;
use lance_core::datatypes::{Field as LanceField, Schema as LanceSchema};
use lance_table::io::commit::ManifestNamingScheme;
use lance_table::io::manifest::read_manifest_indexes;
use memwal_storage::Storage;
use object_store::ObjectMeta;
use object_store::memory::InMemory;
use object_store::path::Path;

use crate::error::guard;
use crate::{Error, Result};

/// The dataset's directory in the storage that [`copy_to_memory`] returns.
pub(crate) const COPY: &str = "copy";

/// The latest version of the Lance dataset in `dir`, if there is one.
pub(crate) async fn open_dataset(storage: &Storage, dir: &Path) -> Result<Option<Dataset>> {
    match load_dataset(storage, dir).await {
        Err(error) => Err(blame_manifest(storage, dir, error).await),
        found => found,
    }
}

/// Like [`open_dataset`], but does not look for the cause of a failure.
pub(crate) fn load_dataset<'a>(
    storage: &'a Storage,
    dir: &'a Path,
) -> BoxFuture<'a, Result<Option<Dataset>>> {
    Box::pin(async move {
        let builder = storage.dataset_builder(dir, storage.store())?;
        match guard(builder.load()).await {
            Ok(dataset) => Ok(Some(dataset)),
            Err(lance::Error::DatasetNotFound { .. }) => Ok(None),
            Err(error) => Err(error.into()),
        }
    })
}

/// The manifests of the dataset in `dir`, by version.
pub async fn manifests(storage: &Storage, dir: &Path) -> Result<BTreeMap<u64, ObjectMeta>> {
    let files = storage.list(&dir.clone().join("_versions")).await?;
    let manifests = files.into_iter().filter_map(|file| {
        let name = file.location.filename();
        let name = name.filter(|name| name.ends_with(".manifest"))?;
        let version = ManifestNamingScheme::detect_scheme(name)?.parse_version(name)?;
        Some((version, file))
    });
    Ok(manifests.collect())
}

/// The highest version of the dataset in `dir`, by a listing.
pub(crate) async fn newest_version(storage: &Storage, dir: &Path) -> Result<Option<u64>> {
    Ok(manifests(storage, dir).await?.into_keys().max())
}

/// The latest version of `dataset` in storage, at the least cost. That its own version has no successor
/// would prove nothing: a cleanup can remove the successor, while a tag keeps this one.
pub(crate) async fn latest_version(storage: &Storage, dataset: &Dataset) -> Result<u64> {
    // These names sort from the newest down.
    let naming = ManifestNamingScheme::V2;
    if dataset.manifest_location().naming_scheme == naming
        && let Some(first) = storage.first_file(&dataset.versions_dir()).await?
        && let Some(version) = naming.parse_version(&first)
    {
        return Ok(version);
    }
    Ok(dataset.latest_version_id().await?)
}

/// All files below `dir`, at any depth.
pub(crate) async fn list_paths(storage: &Storage, dir: &Path) -> Result<Vec<Path>> {
    let files = storage.list(dir).await?;
    Ok(files.into_iter().map(|file| file.location).collect())
}

/// Unlike Lance's own lookup, this does not read `name` as a path to a nested field.
pub(crate) fn top_level_field<'a>(schema: &'a LanceSchema, name: &str) -> Option<&'a LanceField> {
    schema.fields.iter().find(|field| field.name == name)
}

/// Storage in memory that has `files`, from the dataset in `dir`, in [`COPY`].
pub(crate) async fn copy_to_memory(
    storage: &Storage,
    dir: &Path,
    files: Vec<Path>,
) -> Result<Storage> {
    let copy = Storage::on(
        Arc::new(InMemory::new()),
        &memwal_memory::Accountant::new(0),
    );
    for file in files {
        let gone = || Error::Storage(format!("/{file} was deleted while it was being read").into());
        let bytes = storage.read(&file).await?.ok_or_else(gone)?;
        let within = file.prefix_match(dir).into_iter().flatten();
        let target = within.fold(Path::from(COPY), Path::join);
        copy.create(&target, bytes.into()).await?;
    }
    Ok(copy)
}

/// The newest manifest of the dataset in `dir`, if it is damaged.
pub(crate) async fn damaged_manifest(storage: &Storage, dir: &Path) -> Result<Option<Path>> {
    let Some((_, ObjectMeta { location: path, .. })) = manifests(storage, dir).await?.pop_last()
    else {
        return Ok(None);
    };
    let copy = copy_to_memory(storage, dir, vec![path.clone()]).await?;
    let read = async {
        let dataset = load_dataset(&copy, &COPY.into()).await?;
        let dataset = dataset.ok_or(Error::NotFound)?;
        // Unlike `load_indices`, this needs no other file.
        let store = dataset.object_store(None).await?;
        let (location, manifest) = (dataset.manifest_location(), dataset.manifest());
        guard(read_manifest_indexes(&store, location, manifest)).await?;
        Ok(())
    };
    // `Invalid` means that the manifest needs a newer Lance, which is not damage.
    Ok((!matches!(read.await, Ok(()) | Err(Error::Invalid(_)))).then_some(path))
}

/// Explains a `failure` to open the dataset in `dir`: [`Error::Damaged`] if its newest manifest is
/// damaged, and otherwise `failure` itself.
pub(crate) async fn blame_manifest(storage: &Storage, dir: &Path, failure: Error) -> Error {
    match damaged_manifest(storage, dir).await {
        Ok(Some(path)) => Error::Damaged(format!("manifest /{path} is damaged")),
        _ => failure,
    }
}
