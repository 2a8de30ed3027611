//! Log entries and large files on a local disk, written under a temporary name and then given their own.
//!
//! An fsync waits for all writes queued on the disk before it. So a data file is synced part by part, and
//! an acknowledgement never waits behind a whole file. A large log entry uses direct I/O: its writer
//! reads it back only after a crash, and allocating page cache for it costs more than the write. So do the
//! later parts of a generation, which only heavy load makes so large.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use bytes::Bytes;
use object_store::{MultipartUpload, PutPayload, PutResult, UploadPart};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use uuid::Uuid;

use super::is_unsupported;

/// A smaller log entry gains nothing by going around the page cache.
const UNCACHED_FROM_BYTES: usize = 256 << 10;
/// The alignment that direct I/O needs, in memory and in the file.
const BLOCK_BYTES: usize = 4096;
const PIECE_BYTES: usize = 2 << 20;
/// A part that is written directly shares no page, of any size, with one that is cached.
const ALIGNED_PART_BYTES: u64 = 64 << 10;

/// A file under a temporary name that listings skip. Dropping this unlinks that name.
#[derive(Debug)]
struct Staged {
    file: File,
    name: PathBuf,
    target: PathBuf,
}

impl Staged {
    fn create(target: PathBuf, options: &mut std::fs::OpenOptions) -> io::Result<Self> {
        let mut name = target.clone().into_os_string();
        name.push(format!("#{}", Uuid::new_v4().as_fields().0));
        let opened = options.write(true).create_new(true).open(&name);
        if opened
            .as_ref()
            .is_err_and(|error| error.kind() == ErrorKind::InvalidInput)
        {
            // Linux creates the file before it finds that a flag is not supported.
            std::fs::remove_file(&name).ok();
        }
        Ok(Self {
            file: opened?,
            name: name.into(),
            target,
        })
    }

    /// `give_name` links or renames. Returns once the file is durable under its name.
    fn publish(&self, give_name: impl FnOnce(&Self) -> io::Result<()>) -> io::Result<()> {
        self.file.sync_all()?;
        give_name(self)?;
        self.target
            .parent()
            .map_or(Ok(()), |dir| File::open(dir)?.sync_all())
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        // If this fails, garbage collection deletes it with the other half-written files.
        std::fs::remove_file(&self.name).ok();
    }
}

/// Creates a log entry, which must not exist yet. False, with nothing written, if the file system does not
/// support the way that this takes, or the directory is missing.
pub(super) fn create_entry(target: PathBuf, payload: &PutPayload) -> io::Result<bool> {
    let write = || {
        if payload.content_length() < UNCACHED_FROM_BYTES {
            let staged = Staged::create(target, &mut File::options())?;
            (&staged.file).write_all(&Bytes::from(payload.clone()))?;
            return Ok(staged);
        }
        let staged = Staged::create(target, &mut uncached()?)?;
        write_blocks(&staged.file, 0, payload)?;
        staged.file.set_len(payload.content_length() as u64)?;
        Ok::<_, io::Error>(staged)
    };
    match write() {
        Err(error) if is_unsupported(&error) || error.kind() == ErrorKind::NotFound => Ok(false),
        staged => staged?.publish(rename_if_absent).map(|()| true),
    }
}

/// NFS has no such rename, and a sandbox may forbid it, but they have links.
fn rename_if_absent(Staged { name, target, .. }: &Staged) -> io::Result<()> {
    match renameat_with(CWD, name, CWD, target, RenameFlags::NOREPLACE).map_err(io::Error::from) {
        Err(error) if is_unsupported(&error) || error.kind() == ErrorKind::PermissionDenied => {
            std::fs::hard_link(name, target)?;
            std::fs::remove_file(name)
        }
        outcome => outcome,
    }
}

#[cfg(target_os = "linux")]
fn uncached() -> io::Result<std::fs::OpenOptions> {
    use std::os::unix::fs::OpenOptionsExt;
    Ok(File::options()
        .custom_flags(rustix::fs::OFlags::DIRECT.bits() as i32)
        .clone())
}

#[cfg(not(target_os = "linux"))]
fn uncached() -> io::Result<std::fs::OpenOptions> {
    Err(ErrorKind::Unsupported.into())
}

/// Writes whole blocks from an aligned buffer, and pads the last.
fn write_blocks(file: &File, mut offset: u64, payload: &PutPayload) -> io::Result<()> {
    let length = payload.content_length();
    let piece_bytes = length.next_multiple_of(BLOCK_BYTES).min(PIECE_BYTES);
    let mut buffer = Vec::<u8>::with_capacity(BLOCK_BYTES + piece_bytes);
    let start = buffer.as_ptr().addr().wrapping_neg() % BLOCK_BYTES;
    buffer.resize(start, 0);
    for chunk in payload.iter() {
        let mut rest = chunk.as_ref();
        while !rest.is_empty() {
            let room = start + piece_bytes - buffer.len();
            buffer.extend_from_slice(rest.split_off(..room.min(rest.len())).unwrap_or_default());
            if buffer.len() == start + piece_bytes {
                file.write_all_at(&buffer[start..], offset)?;
                offset += piece_bytes as u64;
                buffer.truncate(start);
            }
        }
    }
    buffer.resize(
        start + (buffer.len() - start).next_multiple_of(BLOCK_BYTES),
        0,
    );
    file.write_all_at(&buffer[start..], offset)
}

/// An upload whose parts are each synced as they come.
#[derive(Debug)]
pub(super) struct Upload {
    /// `None` once it is complete or given up.
    staged: Option<Arc<Staged>>,
    /// The same file, for direct I/O.
    uncached: Option<Arc<File>>,
    length: u64,
    /// Remembers a failed part. The kernel reports an fsync error only once, so the final sync would succeed.
    has_failed: Arc<AtomicBool>,
}

impl Upload {
    pub(super) fn start(target: PathBuf, is_generation: bool) -> io::Result<Self> {
        target.parent().map(super::create_synced).transpose()?;
        let staged = Staged::create(target, &mut File::options())?;
        // Not every file system has direct I/O.
        let open = || uncached().ok()?.write(true).open(&staged.name).ok();
        Ok(Self {
            uncached: is_generation.then(open).flatten().map(Arc::new),
            staged: Some(staged.into()),
            length: 0,
            has_failed: Arc::default(),
        })
    }
}

#[async_trait]
impl MultipartUpload for Upload {
    fn put_part(&mut self, part: PutPayload) -> UploadPart {
        let (staged, mut offset, has_failed) =
            (self.staged.clone(), self.length, self.has_failed.clone());
        self.length += part.content_length() as u64;
        let is_aligned = [offset, self.length]
            .iter()
            .all(|end| end.is_multiple_of(ALIGNED_PART_BYTES));
        let uncached = self.uncached.clone().filter(|_| is_aligned && offset > 0);
        let write = move || {
            let staged = staged.ok_or_else(over)?;
            match uncached.map(|file| write_blocks(&file, offset, &part)) {
                Some(Ok(())) => {}
                Some(Err(error)) if !is_unsupported(&error) => return Err(error),
                _ => {
                    for chunk in part.iter() {
                        staged.file.write_all_at(chunk, offset)?;
                        offset += chunk.len() as u64;
                    }
                }
            }
            staged.file.sync_data()
        };
        Box::pin(blocking(move || {
            write().inspect_err(|_| has_failed.store(true, Ordering::Release))
        }))
    }

    async fn complete(&mut self) -> object_store::Result<PutResult> {
        let staged = self
            .staged
            .take()
            .filter(|_| !self.has_failed.load(Ordering::Acquire));
        blocking(move || {
            staged
                .ok_or_else(over)?
                .publish(|staged| std::fs::rename(&staged.name, &staged.target))
        })
        .await?;
        Ok(stored())
    }

    async fn abort(&mut self) -> object_store::Result<()> {
        let staged = self.staged.take();
        blocking(move || {
            drop(staged);
            Ok(())
        })
        .await
    }
}

fn over() -> io::Error {
    io::Error::other("the upload has ended, or a part of it has failed")
}

pub(super) fn stored() -> PutResult {
    PutResult {
        e_tag: None,
        version: None,
        extensions: Default::default(),
    }
}

pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> object_store::Result<T> {
    let outcome = tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|crash| Err(crash.into()));
    outcome.map_err(failure)
}

pub(super) fn failure(error: io::Error) -> object_store::Error {
    object_store::Error::Generic {
        store: "LocalFileSystem",
        source: error.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_hold_the_payload() -> io::Result<()> {
        for length in [
            1,
            BLOCK_BYTES,
            BLOCK_BYTES + 1,
            PIECE_BYTES,
            2 * PIECE_BYTES + 7,
        ] {
            let bytes: Vec<_> = (0..length).map(|index| (index % 251) as u8).collect();
            let payload = bytes.chunks(700_001).map(Bytes::copy_from_slice).collect();
            let dir = tempfile::tempdir()?;
            let path = dir.path().join("entry");
            write_blocks(&File::create(&path)?, 0, &payload)?;
            let written = std::fs::read(path)?;
            assert_eq!(written.len(), length.next_multiple_of(BLOCK_BYTES));
            assert!(written.starts_with(&bytes), "{length} bytes");
        }
        Ok(())
    }

    #[tokio::test]
    async fn direct_and_cached_parts_make_one_file() -> io::Result<()> {
        let dir = tempfile::tempdir()?;
        let (path, mut whole) = (dir.path().join("file"), Vec::new());
        let mut upload = Upload::start(path.clone(), true)?;
        let mut parts = Vec::new();
        for (fill, length) in (1..).zip([1 << 20, 5 << 20, 1 << 20, 777, 1 << 20]) {
            whole.extend(vec![fill; length]);
            parts.push(upload.put_part(vec![fill; length].into()));
        }
        futures::future::try_join_all(parts.into_iter().rev()).await?;
        upload.complete().await?;
        assert!(std::fs::read(path)? == whole);
        Ok(())
    }
}
