//! Small reads that the kernel can answer from its caches, made on the caller's own thread.
//!
//! Handing a read to a blocking thread wakes two threads, which costs many times what the read does, and a
//! search makes dozens. These calls fail rather than wait for the disk, and the caller then hands it over.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use futures::{StreamExt, stream};
use object_store::path::Path;
use object_store::{GetOptions, GetResult, GetResultPayload, ObjectMeta};

/// Copying more would hold up the thread's other tasks.
const MAX_BYTES: u64 = 256 << 10;

#[derive(Debug)]
pub(super) struct CachedReads {
    /// Set once the kernel or the file system has turned out to lack reads that do not wait.
    is_unsupported: AtomicBool,
}

impl CachedReads {
    /// On a network's file system even opening a cached file can wait, so `root` must be on a local one.
    pub(super) fn new(root: &std::path::Path) -> Self {
        let is_unsupported = AtomicBool::new(!without_waiting::is_local(root));
        Self { is_unsupported }
    }

    /// What `LocalFileSystem` would answer. `None` if only it can tell.
    pub(super) fn get(
        &self,
        on_disk: &std::path::Path,
        path: &Path,
        options: &GetOptions,
    ) -> Option<object_store::Result<GetResult>> {
        if self.is_unsupported.load(Ordering::Relaxed) {
            return None;
        }
        match read(on_disk, path, options) {
            Ok(found) => found.map(Ok),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let (path, source) = (on_disk.display().to_string(), error.into());
                Some(Err(object_store::Error::NotFound { path, source }))
            }
            Err(error) => {
                if super::is_unsupported(&error) {
                    self.is_unsupported.store(true, Ordering::Relaxed);
                }
                None
            }
        }
    }
}

fn read(
    on_disk: &std::path::Path,
    path: &Path,
    options: &GetOptions,
) -> io::Result<Option<GetResult>> {
    let file = without_waiting::open(on_disk)?;
    let metadata = file.metadata()?;
    let (size, modified) = (metadata.len(), metadata.modified()?);
    let micros = modified
        .duration_since(UNIX_EPOCH)
        .unwrap_or_default()
        .as_micros();
    let meta = ObjectMeta {
        location: path.clone(),
        last_modified: modified.into(),
        size,
        e_tag: Some(format!("\"{:x}-{micros:x}-{size:x}\"", metadata.ino())),
        version: None,
    };
    let range = options
        .range
        .as_ref()
        .map_or(Ok(0..size), |range| range.as_range(size));
    let Ok(range) = range else { return Ok(None) };
    let length = if options.head {
        0
    } else {
        range.end - range.start
    };
    if length > MAX_BYTES || !metadata.is_file() || options.check_preconditions(&meta).is_err() {
        return Ok(None);
    }
    let mut bytes = vec![0; length as usize];
    if length > 0 && without_waiting::read_at(&file, &mut bytes, range.start)? < bytes.len() {
        return Ok(None);
    }
    Ok(Some(GetResult {
        payload: GetResultPayload::Stream(stream::iter([Ok(Bytes::from(bytes))]).boxed()),
        meta,
        range,
        attributes: Default::default(),
        extensions: Default::default(),
    }))
}

#[cfg(target_os = "linux")]
mod without_waiting {
    use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2, statfs};
    use rustix::io::{ReadWriteFlags, preadv2};

    use super::{File, io};

    pub(super) fn is_local(path: &std::path::Path) -> bool {
        const EXT4: u32 = 0xef53;
        const XFS: u32 = 0x5846_5342;
        const BTRFS: u32 = 0x9123_683e;
        statfs(path).is_ok_and(|found| [EXT4, XFS, BTRFS].contains(&(found.f_type as u32)))
    }

    pub(super) fn open(path: &std::path::Path) -> io::Result<File> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        Ok(openat2(CWD, path, flags, Mode::empty(), ResolveFlags::CACHED)?.into())
    }

    pub(super) fn read_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
        let buffers = &mut [io::IoSliceMut::new(bytes)];
        Ok(preadv2(file, buffers, offset, ReadWriteFlags::NOWAIT)?)
    }
}

#[cfg(not(target_os = "linux"))]
mod without_waiting {
    use super::{ErrorKind, File, io};

    pub(super) fn is_local(_: &std::path::Path) -> bool {
        false
    }

    pub(super) fn open(_: &std::path::Path) -> io::Result<File> {
        Err(ErrorKind::Unsupported.into())
    }

    pub(super) fn read_at(_: &File, _: &mut [u8], _: u64) -> io::Result<usize> {
        Err(ErrorKind::Unsupported.into())
    }
}
