//! The data directory, and the one store through which everything in it is written.

use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use lance::dataset::builder::DatasetBuilder;
use lance::session::Session;
use lance_io::object_store::{ObjectStoreParams, WrappingObjectStore};
use memwal_memory::Accountant;
use object_store::list::PaginatedListStore;
use object_store::local::LocalFileSystem;
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};
use parking_lot::Mutex;

use crate::cache::{Caches, DerivedCache};
use crate::data_files::{Checksum, DataFileLog, WatchedStore};
use crate::error::at;
use crate::immutable_file::DiskCache;
use crate::{Cause, Error, Result, TableName, bucket, disk};

const TABLE_SUFFIX: &str = ".lance";
const CHECKSUM_READ_BYTES: u64 = 4 << 20;

/// What holds the files. A `put` or a `copy` that succeeds is durable.
#[async_trait]
pub trait Backend: ObjectStore {
    /// Makes durable whatever is visible in `dir`, and whatever was deleted from it.
    async fn sync_dir(&self, _dir: &Path) -> std::io::Result<()> {
        Ok(())
    }

    /// The file directly in `dir` whose name sorts first, if one small request can tell.
    async fn first_file(&self, _dir: &Path) -> Result<Option<String>> {
        Ok(None)
    }

    /// The names of the files in `dir`, which has no directories. Half-written ones may be among them.
    async fn file_names(&self, dir: &Path) -> Result<Vec<String>> {
        let files: Vec<_> = self.list(Some(dir)).try_collect().await?;
        let names = files.iter().filter_map(|file| file.location.filename());
        Ok(names.map(String::from).collect())
    }

    /// See [`Storage::write_hint`].
    async fn put_hint(&self, path: &Path, bytes: Vec<u8>) -> Result<()> {
        Ok(self.put(path, bytes.into()).await.map(drop)?)
    }

    /// Finds out whether listings come in order by themselves, with some files below `scratch`.
    async fn learn_listing_order(&self, _scratch: &Path) -> Result<()> {
        Ok(())
    }
}

impl Backend for InMemory {}

/// A handle on the data directory. Clones share it.
#[derive(Clone, Debug)]
pub struct Storage(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    root: Path,
    backend: Arc<dyn Backend>,
    /// The backend as Lance gets it.
    store: Arc<WatchedStore>,
    /// Set if the backend is a local disk, which has directories and half-written files besides its objects.
    disk: Option<Arc<LocalFileSystem>>,
    /// Set if the backend is a bucket.
    disk_cache: Option<DiskCache>,
    /// The bucket and the prefix, as `s3://bucket/prefix`.
    bucket_url: Option<String>,
    params: ObjectStoreParams,
    caches: Caches,
    session: Mutex<Arc<Session>>,
    verification: tokio::sync::Mutex<()>,
}

#[derive(Debug)]
struct UseStore(Arc<dyn ObjectStore>);

impl WrappingObjectStore for UseStore {
    /// Our own tables have no URL of a bucket. The source of a shallow clone may, and Lance then reaches it.
    fn wrap(&self, store_prefix: &str, original: Arc<dyn ObjectStore>) -> Arc<dyn ObjectStore> {
        match bucket::CLOUDS
            .iter()
            .any(|(scheme, _)| store_prefix.starts_with(scheme))
        {
            true => original,
            false => self.0.clone(),
        }
    }

    fn wrap_paginated(
        &self,
        _: &str,
        _: Arc<dyn PaginatedListStore>,
    ) -> Option<Arc<dyn PaginatedListStore>> {
        None
    }
}

impl Inner {
    fn new(backend: Arc<dyn Backend>, root: Path, memory: &Accountant) -> Self {
        let (caches, store) = (
            Caches::new(memory),
            Arc::new(WatchedStore::new(backend.clone())),
        );
        Self {
            root,
            params: with_store(ObjectStoreParams::default(), store.clone()),
            backend,
            store,
            disk: None,
            disk_cache: None,
            bucket_url: None,
            session: caches.new_session().into(),
            caches,
            verification: Default::default(),
        }
    }
}

impl Storage {
    /// Opens a local directory, creating it if need be.
    pub fn local(dir: &std::path::Path, memory: &Accountant) -> Result<Self> {
        let in_dir = |error| Error::Failed(Cause::new(error).context(dir.display()));
        let dir = disk::create_synced(dir).map_err(in_dir)?;
        let root = Path::from_absolute_path(&dir).map_err(object_store::Error::from)?;
        let disk = Arc::new(LocalFileSystem::new().with_fsync(true));
        let inner = Inner::new(Arc::new(disk::Disk::new(disk.clone(), &dir)), root, memory);
        Ok(Self(Arc::new(Inner {
            disk: Some(disk),
            ..inner
        })))
    }

    /// Opens a URL such as `s3://bucket/prefix`, with the settings and credentials of the environment.
    pub async fn bucket(url: &str, memory: &Accountant, disk_cache_bytes: u64) -> Result<Self> {
        let (bucket, io_params) = bucket::Bucket::connect(url).await?;
        let mut inner = Inner::new(Arc::new(bucket), Path::default(), memory);
        inner.params = with_store(io_params, inner.store.clone());
        inner.disk_cache = Some(DiskCache::new(disk_cache_bytes));
        inner.bucket_url = Some(url.trim_end_matches('/').into());
        Ok(Self(inner.into()))
    }

    /// A data directory at the root of any backend.
    pub fn on(backend: Arc<dyn Backend>, memory: &Accountant) -> Self {
        Self(Inner::new(backend, Path::default(), memory).into())
    }

    /// Whether each call is a request that is paid for.
    pub fn is_bucket(&self) -> bool {
        self.0.disk_cache.is_some()
    }

    pub(crate) fn disk(&self) -> Option<&LocalFileSystem> {
        self.0.disk.as_deref()
    }

    pub(crate) fn disk_cache(&self) -> Option<&DiskCache> {
        self.0.disk_cache.as_ref()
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
        self.0.store.clone()
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.0.backend
    }

    /// What has lately been done to Lance's data files through [`Self::store`].
    pub fn data_files(&self) -> Arc<DataFileLog> {
        self.0.store.log.clone()
    }

    /// The checksum of the file's bytes as they are now, or `None` if there is no such file.
    pub async fn checksum(&self, path: &Path) -> Result<Option<Checksum>> {
        let read = async {
            let (size, mut hasher) = (
                self.0.backend.head(path).await?.size,
                crc32fast::Hasher::new(),
            );
            let ranges = (0..size)
                .step_by(CHECKSUM_READ_BYTES as usize)
                .map(|start| start..size.min(start + CHECKSUM_READ_BYTES));
            for range in ranges {
                hasher.update(&self.0.backend.get_range(path, range).await?);
            }
            Ok(hasher.finalize())
        };
        match read.await {
            Ok(checksum) => Ok(Some(checksum)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// The file's bytes, or `None` if there is no such file.
    pub async fn read(&self, path: &Path) -> Result<Option<Bytes>> {
        match self.0.backend.get(path).await {
            Ok(found) => Ok(Some(found.bytes().await?)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub async fn exists(&self, path: &Path) -> Result<bool> {
        match self.0.backend.head(path).await {
            Ok(_) => Ok(true),
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Writes the file durably unless it exists. Returns whether it did.
    pub async fn create(&self, path: &Path, bytes: Vec<u8>) -> Result<bool> {
        let put = self
            .0
            .backend
            .put_opts(path, bytes.into(), PutMode::Create.into());
        match put.await {
            Ok(_) => Ok(true),
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Writes the file durably, over any that is there.
    pub async fn write(&self, path: &Path, bytes: Vec<u8>) -> Result<()> {
        self.0.backend.put(path, bytes.into()).await?;
        Ok(())
    }

    /// Like [`Self::write`], for a file that changes often, and that readers may find out of date. The bytes
    /// may be written a second later, or give way to later ones.
    pub async fn write_hint(&self, path: &Path, bytes: Vec<u8>) -> Result<()> {
        self.0.backend.put_hint(path, bytes).await
    }

    /// Gives a file a second name, which nobody has used: a hard link, or a copy within the bucket.
    pub async fn link(&self, from: &Path, to: &Path) -> Result<()> {
        Ok(match self.is_bucket() {
            // S3 would take three requests for a copy with a condition.
            true => self.0.backend.copy(from, to).await,
            false => self.0.backend.copy_if_not_exists(from, to).await,
        }?)
    }

    /// All files below `dir`, at any depth.
    pub async fn list(&self, dir: &Path) -> Result<Vec<ObjectMeta>> {
        Ok(self.0.backend.list(Some(dir)).try_collect().await?)
    }

    /// See [`Backend::first_file`].
    pub async fn first_file(&self, dir: &Path) -> Result<Option<String>> {
        self.0.backend.first_file(dir).await
    }

    /// The names of the directories directly in `dir`.
    pub async fn list_dirs(&self, dir: &Path) -> Result<Vec<String>> {
        let dirs = self
            .0
            .backend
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
        let mut deletions = self.0.backend.delete_stream(stream::iter(paths).boxed());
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
        if let Some(disk) = &self.0.disk {
            return disk::run(disk, dir, std::fs::remove_dir_all)
                .await
                .map_err(at(dir));
        }
        let files = self.list(dir).await?;
        self.delete(files.into_iter().map(|file| file.location))
            .await
    }

    /// Deletes `dir` and the directories below it, as far as they hold no file.
    pub async fn delete_empty_dirs(&self, dir: &Path) -> Result<()> {
        let Some(disk) = &self.0.disk else {
            return Ok(());
        };
        disk::run(disk, dir, disk::delete_empty_dirs)
            .await
            .map_err(at(dir))
    }

    /// Makes durable whatever is visible in `dir`. A process that dies in the middle of a write
    /// can leave a file that others see although its directory was never synced.
    pub async fn sync_dir(&self, dir: &Path) -> Result<()> {
        self.0.backend.sync_dir(dir).await.map_err(at(dir))
    }

    /// Deletes the half-written files below `dir` that were last written before `before`, and whose final
    /// path `is_chosen` accepts.
    pub async fn delete_staged(
        &self,
        dir: &Path,
        before: SystemTime,
        is_chosen: impl Fn(&Path) -> bool + Send + 'static,
    ) -> Result<()> {
        let Some(disk) = &self.0.disk else {
            return Ok(());
        };
        let delete = move |root| disk::delete_staged(root, before, is_chosen);
        disk::run(disk, dir, delete).await.map_err(at(dir))
    }

    /// Allows one verification at a time; `None` while another runs. A verification tells damage from a
    /// storage failure by copying files into memory, outside the memory budget.
    pub fn try_lock_verification(&self) -> Option<tokio::sync::MutexGuard<'_, ()>> {
        self.0.verification.try_lock().ok()
    }

    /// Opens the Lance dataset in `dir` on `store`, which is [`Self::store`] or wraps it.
    pub fn dataset_builder(
        &self,
        dir: &Path,
        store: Arc<dyn ObjectStore>,
    ) -> Result<DatasetBuilder> {
        let builder = DatasetBuilder::from_uri(self.uri(dir)?);
        Ok(builder
            .with_store_params(with_store(self.params(), store))
            .with_session(self.session()))
    }

    /// The URI that Lance gets for `dir`. Its scheme only selects Lance's I/O defaults: the store is
    /// always ours.
    pub fn uri(&self, dir: &Path) -> Result<String> {
        match &self.0.disk {
            Some(disk) => disk::uri(disk, dir),
            None => Ok(format!("memory:///{dir}")),
        }
    }

    /// The URI under which other programs open `dir`.
    pub fn public_uri(&self, dir: &Path) -> Result<String> {
        match (&self.0.disk, &self.0.bucket_url) {
            (Some(disk), _) => Ok(disk.path_to_filesystem(dir)?.display().to_string()),
            (_, Some(url)) => Ok(format!("{url}/{dir}")),
            _ => self.uri(dir),
        }
    }

    pub fn params(&self) -> ObjectStoreParams {
        self.0.params.clone()
    }

    pub fn session(&self) -> Arc<Session> {
        self.0.session.lock().clone()
    }

    /// Datasets that are opened from now on see nothing that was cached before. Lance keys its caches by path
    /// and version, which a table reuses after a drop or a repair.
    pub fn forget_cached(&self) {
        *self.0.session.lock() = self.0.caches.new_session();
    }

    /// Unlike [`Self::forget_cached`], this also empties the caches of the datasets that are open.
    pub fn clear_caches(&self) {
        self.0.caches.clear();
    }

    pub fn derived_cache(&self) -> DerivedCache {
        self.0.caches.derived()
    }

    /// Evicts what the caches have borrowed and must now give back.
    pub fn resize_caches(&self) {
        self.0.caches.resize();
    }
}

fn with_store(params: ObjectStoreParams, store: Arc<dyn ObjectStore>) -> ObjectStoreParams {
    ObjectStoreParams {
        object_store_wrapper: Some(Arc::new(UseStore(store))),
        ..params
    }
}
