//! A prefix of an S3 bucket.
//!
//! Lance's client finds the credentials and the region, pages listings, uploads in parts, and backs
//! off when it is throttled. This adds what a conditional write needs.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::try_join_all;
use futures::stream::BoxStream;
use lance_io::object_store::{
    ObjectStore as LanceStore, ObjectStoreParams, ObjectStoreRegistry, ReadDirOptions,
};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult,
};
use uuid::Uuid;

use crate::storage::{Backend, Storage};
use crate::{Cause, Error, Result};

const PROBE_DIR: &str = "_memwal_probe";
const PROBE_RIVALS: u8 = 3;
/// How long to wait before each repeat of a write that met another one in flight.
const CONFLICT_WAITS_MS: [u64; 6] = [20, 50, 100, 200, 400, 800];

#[derive(Debug)]
pub(crate) struct Bucket {
    files: PrefixStore<Arc<dyn ObjectStore>>,
    /// The whole bucket, for listings of a chosen length.
    client: LanceStore,
    prefix: Path,
}

impl Bucket {
    /// Also returns the I/O parameters, such as the block size, that Lance would use with this store.
    pub(crate) async fn connect(url: &str) -> Result<(Self, ObjectStoreParams)> {
        let invalid = || Error::Invalid(format!("`{url}` is not of the form s3://bucket/prefix"));
        let rest = url.strip_prefix("s3://").ok_or_else(invalid)?;
        let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_allowed = |next: char| next.is_ascii_alphanumeric() || "._-".contains(next);
        if name.is_empty() || !name.chars().all(is_allowed) {
            return Err(invalid());
        }
        let prefix = Path::parse(prefix).map_err(|_| invalid())?;
        let root = format!("s3://{name}/").parse().map_err(|_| invalid())?;

        let provider = ObjectStoreRegistry::default()
            .get_provider("s3")
            .ok_or_else(invalid)?;
        let store = provider
            .new_store(root, &ObjectStoreParams::default())
            .await
            .map_err(unusable)?;
        let habits = ObjectStoreParams {
            block_size: Some(store.block_size()),
            list_is_lexically_ordered: Some(store.list_is_lexically_ordered),
            use_constant_size_upload_parts: store.use_constant_size_upload_parts,
            ..ObjectStoreParams::default()
        };
        let bucket = Self {
            files: PrefixStore::new(store.inner.clone(), prefix.clone()),
            client: store,
            prefix,
        };
        Ok((bucket, habits))
    }
}

impl Storage {
    /// Fails unless the store lets exactly one writer create a file, and then shows that file.
    /// Fences and commits rest on that, and some stores accept the condition but ignore it.
    pub async fn probe(&self) -> Result<()> {
        if !self.is_bucket() {
            return Ok(());
        }
        let dir = self.root().clone().join(PROBE_DIR);
        let path = dir.clone().join(Uuid::new_v4().to_string());
        let trial = async {
            let create = |rival: u8| self.create(&path, vec![rival]);
            let mut has_won = try_join_all((0..PROBE_RIVALS).map(create)).await?;
            has_won.push(create(PROBE_RIVALS).await?);
            let stored = self
                .read(&path)
                .await?
                .and_then(|bytes| bytes.first().copied());
            let is_listed = self
                .list(&dir)
                .await?
                .iter()
                .any(|file| file.location == path);
            // The winner may have been told that it lost, if the client retried its write.
            let is_fair = (0..)
                .zip(has_won)
                .all(|(rival, has_won)| !has_won || stored == Some(rival));
            Ok::<_, Error>(is_fair && stored.is_some_and(|rival| rival < PROBE_RIVALS) && is_listed)
        };
        if !trial.await? {
            drop(self.delete([path]).await);
            return Err(Error::Invalid("this store does not honour conditional writes (If-None-Match), or does not list a file at once; two writers could overwrite each other in it".into()));
        }
        self.delete([path]).await
    }
}

fn unusable(error: lance::Error) -> Error {
    match error {
        lance::Error::InvalidInput { source, .. } => Error::Invalid(source.to_string()),
        other => Error::Failed(Cause::new(other)),
    }
}

/// The client reports a 409 like a 412. But only a 412 says that the file exists: after a 409, the
/// other write may yet fail, or be an earlier attempt of this one.
fn is_unsettled(error: &object_store::Error) -> bool {
    matches!(error, object_store::Error::AlreadyExists { source, .. } if !source.is::<object_store::Error>())
}

#[async_trait]
impl Backend for Bucket {
    async fn first_file(&self, dir: &Path) -> Result<Option<String>> {
        if !self.client.list_is_lexically_ordered {
            return Ok(None);
        }
        let dir: Path = self.prefix.parts().chain(dir.parts()).collect();
        let one = ReadDirOptions {
            limit: Some(1),
            page_token: None,
        };
        let page = self
            .client
            .read_dir_page(dir, one)
            .await
            .map_err(|error| Error::Failed(Cause::new(error)))?;
        let first = page.result.objects.first();
        Ok(first
            .and_then(|file| file.location.filename())
            .map(String::from))
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.files.fmt(f)
    }
}

#[async_trait]
impl ObjectStore for Bucket {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> object_store::Result<PutResult> {
        let mut waits = CONFLICT_WAITS_MS.into_iter().map(Duration::from_millis);
        loop {
            match self
                .files
                .put_opts(path, payload.clone(), options.clone())
                .await
            {
                Err(error) if is_unsettled(&error) => match waits.next() {
                    Some(wait) => tokio::time::sleep(wait).await,
                    None => {
                        return Err(object_store::Error::Generic {
                            store: "S3",
                            source: format!("writes to /{path} keep conflicting").into(),
                        });
                    }
                },
                outcome => return outcome,
            }
        }
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> object_store::Result<Box<dyn MultipartUpload>> {
        self.files.put_multipart_opts(path, options).await
    }

    async fn copy_opts(
        &self,
        from: &Path,
        to: &Path,
        options: CopyOptions,
    ) -> object_store::Result<()> {
        self.files.copy_opts(from, to, options).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> object_store::Result<GetResult> {
        self.files.get_opts(path, options).await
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

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> object_store::Result<ListResult> {
        self.files.list_with_delimiter(prefix).await
    }
}
