//! The data directory, and the one store through which everything in it is written.
//!
//! Lance never syncs, and on `file://` most of its writes bypass a store wrapper. So tables are
//! opened as `file-object-store://`, where Lance uses the store it is given: one that syncs each
//! file and its directory before a write returns.

use std::fs::File;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt, stream};
use lance::Dataset;
use lance::dataset::builder::DatasetBuilder;
use lance::session::Session;
use lance_io::object_store::{ObjectStoreParams, WrappingObjectStore};
use object_store::list::PaginatedListStore;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};
use parking_lot::Mutex;

use crate::{Error, Result, TableName};

const TABLE_SUFFIX: &str = ".lance";

/// A handle on the data directory. Clones share it.
#[derive(Clone, Debug)]
pub struct Storage(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    root: Path,
    local: Arc<LocalFileSystem>,
    params: ObjectStoreParams,
    cache_bytes: usize,
    session: Mutex<Arc<Session>>,
}

#[derive(Debug)]
struct UseStore(Arc<dyn ObjectStore>);

impl WrappingObjectStore for UseStore {
    fn wrap(&self, _: &str, _: Arc<dyn ObjectStore>) -> Arc<dyn ObjectStore> {
        self.0.clone()
    }

    fn wrap_paginated(
        &self,
        _: &str,
        _: Arc<dyn PaginatedListStore>,
    ) -> Option<Arc<dyn PaginatedListStore>> {
        None
    }
}

impl Storage {
    /// Opens a local directory, creating it if need be. Lance's caches may use `cache_bytes`.
    pub fn local(dir: &std::path::Path, cache_bytes: usize) -> Result<Self> {
        let in_dir = |error| Error::Storage(format!("{}: {error}", dir.display()));
        let dir = create_synced(dir).map_err(in_dir)?;
        let root = Path::from_absolute_path(&dir).map_err(object_store::Error::from)?;
        let local = Arc::new(LocalFileSystem::new().with_fsync(true));
        let params = params_for(local.clone());
        let session = Mutex::new(new_session(cache_bytes));
        Ok(Self(Arc::new(Inner {
            root,
            local,
            params,
            cache_bytes,
            session,
        })))
    }

    /// The names of all table directories, whether or not memwal manages them.
    pub async fn table_names(&self) -> Result<Vec<TableName>> {
        let dirs = self.list_dirs(&self.0.root).await?;
        let name = |dir: &String| dir.strip_suffix(TABLE_SUFFIX)?.parse().ok();
        Ok(dirs.iter().filter_map(name).collect())
    }

    pub fn root(&self) -> &Path {
        &self.0.root
    }

    pub fn table_dir(&self, name: &TableName) -> Path {
        self.0.root.clone().join(format!("{name}{TABLE_SUFFIX}"))
    }

    pub fn store(&self) -> Arc<dyn ObjectStore> {
        self.0.local.clone()
    }

    /// The file's bytes, or `None` if there is no such file.
    pub async fn read(&self, path: &Path) -> Result<Option<Bytes>> {
        match self.0.local.get(path).await {
            Ok(found) => Ok(Some(found.bytes().await?)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// Writes the file durably unless it exists. Returns whether it did.
    pub async fn create(&self, path: &Path, bytes: Vec<u8>) -> Result<bool> {
        let put = self
            .0
            .local
            .put_opts(path, bytes.into(), PutMode::Create.into());
        match put.await {
            Ok(_) => Ok(true),
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// All files below `dir`, at any depth.
    pub async fn list(&self, dir: &Path) -> Result<Vec<ObjectMeta>> {
        Ok(self.0.local.list(Some(dir)).try_collect().await?)
    }

    /// The names of the directories directly in `dir`.
    pub async fn list_dirs(&self, dir: &Path) -> Result<Vec<String>> {
        let dirs = self
            .0
            .local
            .list_with_delimiter(Some(dir))
            .await?
            .common_prefixes;
        Ok(dirs
            .iter()
            .filter_map(Path::filename)
            .map(String::from)
            .collect())
    }

    /// Deletes files. One that is gone already is no error.
    pub async fn delete(&self, paths: impl IntoIterator<Item = Path>) -> Result<()> {
        let paths: Vec<_> = paths.into_iter().map(Ok).collect();
        let mut deletions = self.0.local.delete_stream(stream::iter(paths).boxed());
        while let Some(deletion) = deletions.next().await {
            match deletion {
                Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// Deletes a directory and all that it holds.
    pub async fn delete_dir(&self, dir: &Path) -> Result<()> {
        self.on_disk(dir, std::fs::remove_dir_all).await
    }

    /// Makes durable whatever is visible in `dir`. A process that dies in the middle of a write
    /// can leave a file that others see although its directory was never synced.
    pub async fn sync_dir(&self, dir: &Path) -> Result<()> {
        self.on_disk(dir, |dir| File::open(dir)?.sync_all()).await
    }

    /// The store writes `x` as `x#1` and then renames it, and no listing shows such files. This
    /// deletes those below `dir` that were last written before `before` and whose `x` is chosen.
    pub(crate) async fn delete_staged(
        &self,
        dir: &Path,
        before: SystemTime,
        is_chosen: impl Fn(&Path) -> bool + Send + 'static,
    ) -> Result<()> {
        self.on_disk(dir, move |root| {
            let mut dirs = vec![root];
            while let Some(dir) = dirs.pop() {
                // Whatever is deleted meanwhile needs no visit.
                for entry in std::fs::read_dir(dir).into_iter().flatten().flatten() {
                    let (path, Ok(metadata)) = (entry.path(), entry.metadata()) else {
                        continue;
                    };
                    if metadata.is_dir() {
                        dirs.push(path);
                    } else if staged_target(&path).is_some_and(|target| is_chosen(&target))
                        && metadata.modified()? < before
                    {
                        std::fs::remove_file(path)?;
                    }
                }
            }
            Ok(())
        })
        .await
    }

    async fn on_disk(
        &self,
        path: &Path,
        work: impl FnOnce(PathBuf) -> std::io::Result<()> + Send + 'static,
    ) -> Result<()> {
        let on_disk = self.0.local.path_to_filesystem(path)?;
        let done = tokio::task::spawn_blocking(move || work(on_disk)).await;
        match done.map_err(std::io::Error::from).flatten() {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(Error::Storage(format!("/{path}: {error}")))
            }
            _ => Ok(()),
        }
    }

    /// The latest version of the Lance dataset in `dir`, if there is one.
    pub(crate) fn open_dataset<'a>(
        &'a self,
        dir: &'a Path,
    ) -> BoxFuture<'a, Result<Option<Dataset>>> {
        Box::pin(async move {
            let builder = DatasetBuilder::from_uri(self.uri(dir)?)
                .with_store_params(self.params())
                .with_session(self.session());
            match builder.load().await {
                Ok(dataset) => Ok(Some(dataset)),
                Err(lance::Error::DatasetNotFound { .. }) => Ok(None),
                Err(error) => Err(error.into()),
            }
        })
    }

    /// Opens the dataset in `dir` on a store that wraps ours.
    pub(crate) fn dataset_builder(
        &self,
        dir: &Path,
        store: Arc<dyn ObjectStore>,
    ) -> Result<DatasetBuilder> {
        let builder = DatasetBuilder::from_uri(self.uri(dir)?);
        Ok(builder
            .with_store_params(params_for(store))
            .with_session(self.session()))
    }

    pub(crate) fn uri(&self, dir: &Path) -> Result<String> {
        let unusable = || Error::Invalid(format!("/{dir} cannot be written as a URL"));
        let on_disk = self.0.local.path_to_filesystem(dir)?;
        let url = url::Url::from_file_path(on_disk).map_err(|()| unusable())?;
        Ok(format!("file-object-store://{}", url.path()))
    }

    pub(crate) fn params(&self) -> ObjectStoreParams {
        self.0.params.clone()
    }

    pub(crate) fn session(&self) -> Arc<Session> {
        self.0.session.lock().clone()
    }

    /// Lance caches by path and version number, and a table created after a drop reuses both.
    pub(crate) fn forget_cached(&self) {
        *self.0.session.lock() = new_session(self.0.cache_bytes);
    }
}

fn params_for(store: Arc<dyn ObjectStore>) -> ObjectStoreParams {
    ObjectStoreParams {
        object_store_wrapper: Some(Arc::new(UseStore(store))),
        ..ObjectStoreParams::default()
    }
}

fn new_session(cache_bytes: usize) -> Arc<Session> {
    Arc::new(Session::new(
        cache_bytes / 2,
        cache_bytes / 2,
        Arc::default(),
    ))
}

fn staged_target(path: &std::path::Path) -> Option<Path> {
    let (target, attempt) = path.to_str()?.rsplit_once('#')?;
    attempt
        .parse::<u32>()
        .ok()
        .and_then(|_| Path::from_absolute_path(target).ok())
}

fn create_synced(dir: &std::path::Path) -> std::io::Result<PathBuf> {
    let absolute = std::path::absolute(dir)?;
    let missing = absolute.ancestors().take_while(|dir| !dir.exists()).count();
    std::fs::create_dir_all(&absolute)?;
    for parent in absolute.ancestors().skip(1).take(missing) {
        File::open(parent)?.sync_all()?;
    }
    absolute.canonicalize()
}
