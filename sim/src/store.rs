//! The simulated disk as an object store.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use memwal_storage::Backend;
use object_store::path::Path;
use object_store::{
    CopyMode, CopyOptions, Error, GetOptions, GetResult, GetResultPayload, ListResult,
    MultipartUpload, ObjectMeta, ObjectStore, PutMode, PutMultipartOptions, PutOptions, PutPayload,
    PutResult, Result, UploadPart,
};

use crate::disk::Disk;
use crate::faults::Call;
use crate::process::Process;
use crate::world::World;

#[derive(Clone)]
pub(crate) enum Store {
    Faulty(Arc<Process>),
    /// For the checks: it takes no time, never fails and syncs nothing.
    Observing(Arc<World>),
}

impl Store {
    async fn call<T: Send + 'static>(
        &self,
        call: Call,
        path: &Path,
        effect: impl FnOnce(&mut Disk) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        match self {
            Self::Faulty(process) => process.call(call, path, effect).await,
            Self::Observing(world) => effect(&mut world.disk.lock()),
        }
    }

    async fn files(&self, dir: Path) -> Result<Vec<ObjectMeta>> {
        self.call(Call::List, &dir.clone(), move |disk| {
            Ok(disk.list(&dir).cloned().collect())
        })
        .await
    }
}

#[async_trait]
impl Backend for Store {
    async fn sync_dir(&self, dir: &Path) -> std::io::Result<()> {
        let Self::Faulty(process) = self else {
            return Ok(());
        };
        let path = dir.clone();
        let sync = move |disk: &mut Disk| {
            disk.sync(&path);
            Ok(())
        };
        Ok(process.call(Call::Sync, dir, sync).await?)
    }
}

#[async_trait]
impl ObjectStore for Store {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        let (target, may_replace) = (path.clone(), options.mode == PutMode::Overwrite);
        let meta = self
            .call(Call::Put, path, move |disk| {
                disk.put(&target, payload.into(), may_replace)
            })
            .await?;
        Ok(PutResult {
            e_tag: meta.e_tag,
            version: None,
            extensions: Default::default(),
        })
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        Ok(Box::new(Upload {
            store: self.clone(),
            path: path.clone(),
            parts: Vec::new(),
        }))
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        let (source, target, may_replace) = (
            from.clone(),
            to.clone(),
            options.mode == CopyMode::Overwrite,
        );
        let copy = move |disk: &mut Disk| {
            disk.put(&target, disk.get(&source)?.bytes.clone(), may_replace)
                .map(drop)
        };
        self.call(Call::Put, to, copy).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let wanted = path.clone();
        let file = self
            .call(Call::Get, path, move |disk| disk.get(&wanted).cloned())
            .await?;
        let range = options.range.map_or(Ok(0..file.meta.size), |range| {
            range.as_range(file.meta.size)
        });
        let range = range.map_err(|error| Error::Generic {
            store: "simulated",
            source: error.into(),
        })?;
        let bytes = file.bytes.slice(range.start as usize..range.end as usize);
        Ok(GetResult {
            payload: GetResultPayload::Stream(stream::iter([Ok(bytes)]).boxed()),
            meta: file.meta,
            range,
            attributes: Default::default(),
            extensions: Default::default(),
        })
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let this = self.clone();
        let delete = move |path: Result<Path>| {
            let this = this.clone();
            async move {
                let path = path?;
                this.call(Call::Delete, &path.clone(), move |disk| {
                    disk.delete(&path);
                    Ok(path)
                })
                .await
            }
        };
        paths.map(delete).buffered(10).boxed()
    }

    fn list(&self, dir: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let (this, dir) = (self.clone(), dir.cloned().unwrap_or_default());
        let files = stream::once(async move { this.files(dir).await });
        files
            .map_ok(|files| stream::iter(files).map(Ok))
            .try_flatten()
            .boxed()
    }

    async fn list_with_delimiter(&self, dir: Option<&Path>) -> Result<ListResult> {
        let dir = dir.cloned().unwrap_or_default();
        let (mut objects, mut dirs) = (Vec::new(), BTreeSet::new());
        for file in self.files(dir.clone()).await? {
            let child: Path = file.location.parts().take(dir.parts_count() + 1).collect();
            match child == file.location {
                true => objects.push(file),
                false => drop(dirs.insert(child)),
            }
        }
        Ok(ListResult {
            common_prefixes: dirs.into_iter().collect(),
            objects,
            extensions: Default::default(),
        })
    }
}

#[derive(Debug)]
struct Upload {
    store: Store,
    path: Path,
    parts: Vec<PutPayload>,
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, part: PutPayload) -> UploadPart {
        self.parts.push(part);
        Box::pin(async { Ok(()) })
    }

    async fn complete(&mut self) -> Result<PutResult> {
        self.store
            .put_opts(
                &self.path,
                self.parts.drain(..).flatten().collect(),
                PutOptions::default(),
            )
            .await
    }

    async fn abort(&mut self) -> Result<()> {
        Ok(())
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("simulated")
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
