//! A prefix of a bucket in S3 or Google Cloud Storage, or of a container in Azure.
//!
//! Lance's client finds the credentials and the region, pages listings, uploads in parts, and backs
//! off when it is throttled. This adds what a conditional write needs, and listings in order.

mod hints;
mod probe;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use futures::future::try_join_all;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use lance_io::object_store::{
    ObjectStore as LanceStore, ObjectStoreParams, ObjectStoreRegistry, ReadDirOptions,
};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{
    CopyMode, CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult,
};
use uuid::Uuid;

use crate::storage::Backend;
use crate::{Cause, Error, Result};
use hints::PacedHints;

pub(crate) const CLOUDS: [(&str, Cloud); 3] = [
    ("s3", Cloud::S3),
    ("gs", Cloud::Google),
    ("az", Cloud::Azure),
];
const COPY_PART_BYTES: u64 = 8 << 20;
/// A store that lists in random order passes a probe of this many files once in 3.6 million times.
const ORDER_PROBE_FILES: usize = 10;
/// How long to wait before each repeat of a write that met another one in flight.
const CONFLICT_WAITS_MS: [u64; 6] = [20, 50, 100, 200, 400, 800];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Cloud {
    S3,
    Google,
    Azure,
}

#[derive(Debug)]
pub(crate) struct Bucket {
    files: Arc<dyn ObjectStore>,
    /// The whole bucket, for listings of a chosen length.
    client: LanceStore,
    prefix: Path,
    cloud: Cloud,
    hints: Arc<PacedHints>,
    /// Whether the store is known to list by name, which S3 Express does not. Lance takes the first manifest
    /// of a listing for the newest, so until then each listing is read to its end and sorted.
    lists_in_order: AtomicBool,
}

impl Bucket {
    /// Also returns the I/O parameters, such as the block size, that Lance would use with this store.
    pub(crate) async fn connect(url: &str) -> Result<(Self, ObjectStoreParams)> {
        let invalid = || {
            let forms = "s3://bucket/prefix, gs://bucket/prefix or az://container/prefix";
            Error::Invalid(format!("`{url}` is not of the form {forms}"))
        };
        let (scheme, rest) = url.split_once("://").ok_or_else(invalid)?;
        let &(_, cloud) = CLOUDS
            .iter()
            .find(|(known, _)| *known == scheme)
            .ok_or_else(invalid)?;
        let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let is_allowed = |next: char| next.is_ascii_alphanumeric() || "._-".contains(next);
        if name.is_empty() || !name.chars().all(is_allowed) {
            return Err(invalid());
        }
        let prefix = Path::parse(prefix).map_err(|_| invalid())?;
        let root = format!("{scheme}://{name}/")
            .parse()
            .map_err(|_| invalid())?;

        let provider = ObjectStoreRegistry::default()
            .get_provider(scheme)
            .ok_or_else(invalid)?;
        let store = provider
            .new_store(root, &ObjectStoreParams::default())
            .await
            .map_err(unusable)?;
        let io_params = ObjectStoreParams {
            block_size: Some(store.block_size()),
            use_constant_size_upload_parts: store.use_constant_size_upload_parts,
            ..ObjectStoreParams::default()
        };
        let bucket = Self {
            files: Arc::new(PrefixStore::new(store.inner.clone(), prefix.clone())),
            client: store,
            prefix,
            cloud,
            hints: Arc::default(),
            lists_in_order: false.into(),
        };
        Ok((bucket, io_params))
    }

    /// Azure's own copy may finish after it has answered, and its target is incomplete meanwhile.
    async fn copy_by_upload(&self, from: &Path, to: &Path) -> object_store::Result<()> {
        let size = self.files.head(from).await?.size;
        let mut upload = self.files.put_multipart(to).await?;
        for start in (0..size).step_by(COPY_PART_BYTES as usize) {
            let part = self
                .files
                .get_range(from, start..size.min(start + COPY_PART_BYTES))
                .await?;
            upload.put_part(part.into()).await?;
        }
        upload.complete().await.map(drop)
    }
}

fn unusable(error: lance::Error) -> Error {
    match error {
        lance::Error::InvalidInput { source, .. } => Error::Invalid(source.to_string()),
        other => Error::Failed(Cause::new(other)),
    }
}

/// The S3 client reports a 409 like a 412. But only a 412 says that the file exists: after a 409, the
/// other write may yet fail, or be an earlier attempt of this one.
fn is_unsettled(error: &object_store::Error) -> bool {
    matches!(error, object_store::Error::AlreadyExists { source, .. } if !source.is::<object_store::Error>())
}

#[async_trait]
impl Backend for Bucket {
    async fn put_hint(&self, path: &Path, bytes: Vec<u8>) -> Result<()> {
        match self.cloud {
            Cloud::Google => self.hints.put(&self.files, path, bytes).await,
            _ => Ok(self.files.put(path, bytes.into()).await.map(drop)?),
        }
    }

    async fn learn_listing_order(&self, scratch: &Path) -> Result<()> {
        if !self.client.list_is_lexically_ordered {
            return Ok(());
        }
        let name = || Uuid::new_v4().simple().to_string();
        let dir = scratch.clone().join(name());
        let paths: Vec<_> = (0..ORDER_PROBE_FILES)
            .map(|_| dir.clone().join(name()))
            .collect();
        try_join_all(
            paths
                .iter()
                .map(|path| self.files.put(path, vec![0].into())),
        )
        .await?;
        let listed: Vec<_> = self.files.list(Some(&dir)).try_collect().await?;
        let is_sorted = listed.is_sorted_by_key(|file| &file.location);
        self.lists_in_order
            .store(is_sorted && listed.len() == paths.len(), Relaxed);
        let deletions = self
            .files
            .delete_stream(stream::iter(paths).map(Ok).boxed());
        // Failed deletions are ignored: the probe files are tiny and harmless.
        deletions.count().await;
        Ok(())
    }

    async fn first_file(&self, dir: &Path) -> Result<Option<String>> {
        if !self.lists_in_order.load(Relaxed) {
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
                Err(error) if self.cloud == Cloud::S3 && is_unsettled(&error) => match waits.next()
                {
                    Some(wait) => tokio::time::sleep(wait).await,
                    None => {
                        return Err(object_store::Error::Generic {
                            store: "S3",
                            source: format!("writes to /{path} keep conflicting").into(),
                        });
                    }
                },
                // Azure also answers 409 for a lease, an immutable blob or a container that is being deleted.
                Err(error @ object_store::Error::AlreadyExists { .. })
                    if self.cloud == Cloud::Azure =>
                {
                    return Err(match self.files.head(path).await {
                        Ok(_) => error,
                        Err(_) => object_store::Error::Generic {
                            store: "Azure",
                            source: error.into(),
                        },
                    });
                }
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
        match self.cloud {
            Cloud::Azure if options.mode == CopyMode::Overwrite => {
                self.copy_by_upload(from, to).await
            }
            _ => self.files.copy_opts(from, to, options).await,
        }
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
        let listing = self.files.list(prefix);
        if self.lists_in_order.load(Relaxed) {
            return listing;
        }
        let sorted = async move {
            let mut files: Vec<_> = listing.try_collect().await?;
            files.sort_unstable_by(|one, other| one.location.cmp(&other.location));
            Ok::<_, object_store::Error>(stream::iter(files).map(Ok::<_, object_store::Error>))
        };
        stream::once(sorted).try_flatten().boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> object_store::Result<ListResult> {
        self.files.list_with_delimiter(prefix).await
    }
}
