//! The object store of a job. It records a write intent before each file, so that orphan files can be found.

use std::collections::HashSet;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult,
};

use crate::TableFile;

#[derive(Debug)]
pub(crate) struct WriteIntentStore {
    pub(crate) inner: Arc<dyn ObjectStore>,
    pub(crate) table_dir: Path,
    /// The version that the job began on.
    pub(crate) began_on: u64,
    pub(crate) intended: tokio::sync::Mutex<HashSet<TableFile>>,
}

impl WriteIntentStore {
    async fn declare(&self, path: &Path) -> object_store::Result<()> {
        let mut intended = self.intended.lock().await;
        if let Some(file) =
            TableFile::containing(&self.table_dir, path).filter(|file| !intended.contains(file))
        {
            let intent = file.intent_path(&self.table_dir);
            intended.insert(file);
            self.inner
                .put(&intent, self.began_on.to_string().into())
                .await?;
        }
        Ok(())
    }
}

impl fmt::Display for WriteIntentStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.inner.fmt(f)
    }
}

#[async_trait]
impl ObjectStore for WriteIntentStore {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> object_store::Result<PutResult> {
        self.declare(path).await?;
        self.inner.put_opts(path, payload, options).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> object_store::Result<Box<dyn MultipartUpload>> {
        self.declare(path).await?;
        self.inner.put_multipart_opts(path, options).await
    }

    async fn copy_opts(
        &self,
        from: &Path,
        to: &Path,
        options: CopyOptions,
    ) -> object_store::Result<()> {
        self.declare(to).await?;
        self.inner.copy_opts(from, to, options).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> object_store::Result<GetResult> {
        self.inner.get_opts(path, options).await
    }

    async fn get_ranges(
        &self,
        path: &Path,
        ranges: &[Range<u64>],
    ) -> object_store::Result<Vec<Bytes>> {
        self.inner.get_ranges(path, ranges).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, object_store::Result<Path>>,
    ) -> BoxStream<'static, object_store::Result<Path>> {
        self.inner.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, object_store::Result<ObjectMeta>> {
        self.inner.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> object_store::Result<ListResult> {
        self.inner.list_with_delimiter(prefix).await
    }
}
