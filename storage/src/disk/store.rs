//! A local disk as an object store.

use std::fmt;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult, RenameOptions,
};

use super::cached::CachedReads;
use super::staged;
use crate::storage::Backend;

/// `LocalFileSystem`, except that log entries and multipart uploads are written by [`staged`], and small
/// reads are first tried in the kernel's caches.
#[derive(Debug)]
pub(crate) struct Disk {
    files: Arc<LocalFileSystem>,
    cached: CachedReads,
}

impl Disk {
    pub(crate) fn new(files: Arc<LocalFileSystem>, root: &std::path::Path) -> Self {
        let cached = CachedReads::new(root);
        Self { files, cached }
    }
}

impl fmt::Display for Disk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.files.fmt(f)
    }
}

#[async_trait]
impl ObjectStore for Disk {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> object_store::Result<PutResult> {
        if options.mode == PutMode::Create && path.extension() == Some("arrow") {
            let (target, payload) = (self.files.path_to_filesystem(path)?, payload.clone());
            match staged::blocking(move || Ok(staged::create_entry(target, &payload))).await? {
                Ok(true) => return Ok(staged::stored()),
                Ok(false) => {}
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    return Err(object_store::Error::AlreadyExists {
                        path: path.to_string(),
                        source: error.into(),
                    });
                }
                Err(error) => return Err(staged::failure(error)),
            }
        }
        self.files.put_opts(path, payload, options).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        _: PutMultipartOptions,
    ) -> object_store::Result<Box<dyn MultipartUpload>> {
        let target = self.files.path_to_filesystem(path)?;
        let is_generation = path.as_ref().contains("/_mem_wal/");
        Ok(Box::new(
            staged::blocking(move || staged::Upload::start(target, is_generation)).await?,
        ))
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> object_store::Result<GetResult> {
        let on_disk = self.files.path_to_filesystem(path)?;
        match self.cached.get(&on_disk, path, &options) {
            Some(answer) => answer,
            None => self.files.get_opts(path, options).await,
        }
    }

    async fn get_ranges(
        &self,
        path: &Path,
        ranges: &[Range<u64>],
    ) -> object_store::Result<Vec<Bytes>> {
        self.files.get_ranges(path, ranges).await
    }

    async fn copy_opts(
        &self,
        from: &Path,
        to: &Path,
        options: CopyOptions,
    ) -> object_store::Result<()> {
        self.files.copy_opts(from, to, options).await
    }

    async fn rename_opts(
        &self,
        from: &Path,
        to: &Path,
        options: RenameOptions,
    ) -> object_store::Result<()> {
        self.files.rename_opts(from, to, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, object_store::Result<Path>>,
    ) -> BoxStream<'static, object_store::Result<Path>> {
        self.files.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, object_store::Result<ObjectMeta>> {
        self.files.list(prefix)
    }

    fn list_with_offset(
        &self,
        prefix: Option<&Path>,
        offset: &Path,
    ) -> BoxStream<'static, object_store::Result<ObjectMeta>> {
        self.files.list_with_offset(prefix, offset)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> object_store::Result<ListResult> {
        self.files.list_with_delimiter(prefix).await
    }
}

#[async_trait]
impl Backend for Disk {
    async fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        self.files.sync_dir(dir).await
    }

    /// A listing would also resolve each file's path and read its metadata.
    async fn file_names(&self, dir: &Path) -> crate::Result<Vec<String>> {
        let on_disk = self.files.path_to_filesystem(dir)?;
        let list = move || {
            let entries = match std::fs::read_dir(on_disk) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
                entries => entries?,
            };
            let name = |entry: std::fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
            entries.map(|entry| entry.map(name)).collect()
        };
        Ok(staged::blocking(list).await?)
    }
}

#[cfg(test)]
mod tests {
    use object_store::{GetRange, ObjectStoreExt};

    use super::*;

    fn disk_in(dir: &tempfile::TempDir) -> Disk {
        Disk::new(
            LocalFileSystem::new_with_prefix(dir).unwrap().into(),
            dir.path(),
        )
    }

    #[tokio::test]
    async fn every_read_gets_the_answer_of_the_plain_store() {
        async fn answer(store: &dyn ObjectStore, path: &str, options: GetOptions) -> String {
            let is_head = options.head;
            match store.get_opts(&path.into(), options).await {
                Ok(found) if is_head => format!("{:?}", found.meta),
                Ok(found) => format!("{:?}", (found.meta.clone(), found.bytes().await.unwrap())),
                Err(error) => error.to_string(),
            }
        }
        let dir = tempfile::tempdir().unwrap();
        let disk = disk_in(&dir);
        for (path, length) in [("dir/empty", 0), ("dir/small", 100), ("dir/large", 300_000)] {
            let bytes: Vec<_> = (0..length).map(|index| index as u8).collect();
            disk.put(&path.into(), bytes.into()).await.unwrap();
        }
        let ranged = |range: GetRange| GetOptions::new().with_range(Some(range));
        for path in ["dir/empty", "dir/small", "dir/large", "dir", "missing"] {
            for options in [
                GetOptions::new(),
                GetOptions::new().with_head(true),
                GetOptions::new().with_if_match(Some("other")),
                ranged(GetRange::Bounded(7..50)),
                ranged(GetRange::Bounded(90..200)),
                ranged(GetRange::Offset(400_000)),
                ranged(GetRange::Suffix(9)),
            ] {
                let expected = answer(&*disk.files, path, options.clone()).await;
                assert_eq!(answer(&disk, path, options).await, expected);
            }
        }
    }

    #[tokio::test]
    async fn an_entry_is_created_once_and_leaves_no_other_file() {
        let dir = tempfile::tempdir().unwrap();
        let disk = disk_in(&dir);
        for (name, length) in [
            ("log/1.arrow", 1),
            ("log/2.arrow", 9),
            ("log/3.arrow", 300_000),
        ] {
            let path = Path::from(name);
            let create =
                |fill| disk.put_opts(&path, vec![fill; length].into(), PutMode::Create.into());
            create(1).await.unwrap();
            let refusal = create(2).await.unwrap_err();
            assert!(matches!(refusal, object_store::Error::AlreadyExists { .. }));
            assert!(std::fs::read(dir.path().join(name)).unwrap() == vec![1; length]);
        }
        assert_eq!(disk.file_names(&"log".into()).await.unwrap().len(), 3);
        assert!(disk.file_names(&"none".into()).await.unwrap().is_empty());
    }
}
