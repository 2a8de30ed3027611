//! Reads scattered ranges of a file that never changes.
//!
//! In a bucket, what has been fetched is kept in a sparse local copy, so a lookup does not download it
//! again. The copy has no name, so the system removes it however the process ends.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::{ObjectMeta, ObjectStoreExt};
use parking_lot::Mutex;
use roaring::RoaringBitmap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;

use crate::Storage;

/// The unit of fetching and of caching.
const PAGE_BYTES: u64 = 64 << 10;
/// Fetching this many needless pages costs less than another request.
const GAP_PAGES: u32 = 16;
const REQUEST_PAGES: u32 = 32;
/// Bounds the requests of one read that are in flight together.
const PAGES_AT_ONCE: usize = 128;
const MAX_REQUESTS_AT_ONCE: usize = 32;

/// The room on the local disk for all copies together, in pages.
#[derive(Debug)]
pub(crate) struct DiskCache(Arc<Semaphore>);

#[derive(Debug)]
pub struct ImmutableFile {
    storage: Storage,
    pub meta: ObjectMeta,
    copy: Mutex<Option<Arc<LocalCopy>>>,
}

#[derive(Debug)]
struct LocalCopy {
    file: File,
    /// The pages that have been written, and the room that they take.
    held: Mutex<(RoaringBitmap, OwnedSemaphorePermit)>,
}

/// One request to the bucket, and the indices of the ranges that lie in it.
#[derive(Debug, PartialEq)]
struct Request {
    pages: Range<u32>,
    ranges: Vec<usize>,
}

impl DiskCache {
    pub(crate) fn new(bytes: u64) -> Self {
        Self(Semaphore::new((bytes / PAGE_BYTES) as usize).into())
    }

    fn take(&self, pages: usize) -> Option<OwnedSemaphorePermit> {
        self.0.clone().try_acquire_many_owned(pages as u32).ok()
    }
}

impl ImmutableFile {
    pub fn new(storage: &Storage, meta: ObjectMeta) -> Self {
        let (storage, copy) = (storage.clone(), Mutex::default());
        Self {
            storage,
            meta,
            copy,
        }
    }

    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    /// The ranges ascend. One comes back short or empty if the file has been cut.
    pub async fn read(&self, ranges: &[Range<u64>]) -> object_store::Result<Vec<Bytes>> {
        let Some(cache) = self.storage.disk_cache() else {
            return self
                .storage
                .store()
                .get_ranges(&self.meta.location, ranges)
                .await;
        };
        let mut found = self.read_copy(ranges).await;
        let missing = (0..ranges.len()).filter(|index| found[*index].is_none());
        let requests = plan_requests(missing.map(|index| (index, pages_of(&ranges[index]))));
        let largest = requests.iter().map(|request| request.pages.len()).max();
        let at_once = (PAGES_AT_ONCE / largest.unwrap_or(1).max(1)).clamp(1, MAX_REQUESTS_AT_ONCE);
        let fetching: Vec<_> = requests
            .iter()
            .map(|request| self.fetch(cache, request, ranges))
            .collect();
        let mut fetched = stream::iter(fetching).buffer_unordered(at_once);
        while let Some(some) = fetched.try_next().await? {
            for (index, bytes) in some {
                found[index] = Some(bytes);
            }
        }
        Ok(found.into_iter().map(Option::unwrap_or_default).collect())
    }

    /// Drops the local copy, which may be what is damaged.
    pub fn forget_copy(&self) {
        *self.copy.lock() = None;
    }

    /// `None` for each range that the copy lacks, or cannot give.
    async fn read_copy(&self, ranges: &[Range<u64>]) -> Vec<Option<Bytes>> {
        let Some(copy) = self.copy.lock().clone() else {
            return vec![None; ranges.len()];
        };
        let wanted = ranges.to_vec();
        let read = move || wanted.iter().map(|range| copy.read(range)).collect();
        spawn_blocking(read)
            .await
            .unwrap_or_else(|_| vec![None; ranges.len()])
    }

    async fn fetch(
        &self,
        cache: &DiskCache,
        request: &Request,
        ranges: &[Range<u64>],
    ) -> object_store::Result<Vec<(usize, Bytes)>> {
        let start = u64::from(request.pages.start) * PAGE_BYTES;
        let end = (u64::from(request.pages.end) * PAGE_BYTES).min(self.meta.size);
        let bytes = self
            .storage
            .store()
            .get_range(&self.meta.location, start..end)
            .await?;
        let cut = |index: &usize| {
            let within =
                (ranges[*index].start - start) as usize..(ranges[*index].end - start) as usize;
            (
                *index,
                Bytes::copy_from_slice(bytes.get(within).unwrap_or_default()),
            )
        };
        let found = request.ranges.iter().map(cut).collect();
        if bytes.len() as u64 == end - start
            && let Some(room) = cache.take(request.pages.len())
            && let Err(error) = self.keep(request.pages.clone(), bytes, room).await
        {
            tracing::debug!(%error, "could not cache /{}", self.meta.location);
        }
        Ok(found)
    }

    async fn keep(
        &self,
        pages: Range<u32>,
        bytes: Bytes,
        mut room: OwnedSemaphorePermit,
    ) -> io::Result<()> {
        let copy = match &mut *self.copy.lock() {
            Some(copy) => copy.clone(),
            none => {
                let held = (
                    RoaringBitmap::new(),
                    room.split(0).ok_or(io::ErrorKind::Other)?,
                )
                    .into();
                let file = tempfile::tempfile()?;
                none.insert(LocalCopy { file, held }.into()).clone()
            }
        };
        spawn_blocking(move || copy.write(pages, &bytes, room)).await?
    }
}

impl LocalCopy {
    fn read(&self, range: &Range<u64>) -> Option<Bytes> {
        if !self.held.lock().0.contains_range(pages_of(range)) {
            return None;
        }
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.file.read_exact_at(&mut bytes, range.start).ok()?;
        Some(bytes.into())
    }

    fn write(
        &self,
        pages: Range<u32>,
        bytes: &[u8],
        mut room: OwnedSemaphorePermit,
    ) -> io::Result<()> {
        self.file
            .write_all_at(bytes, u64::from(pages.start) * PAGE_BYTES)?;
        let (written, taken) = &mut *self.held.lock();
        if let Some(for_new_pages) = room.split(written.insert_range(pages) as usize) {
            taken.merge(for_new_pages);
        }
        Ok(())
    }
}

fn pages_of(bytes: &Range<u64>) -> Range<u32> {
    (bytes.start / PAGE_BYTES) as u32..bytes.end.div_ceil(PAGE_BYTES) as u32
}

/// Joins the pages of ascending ranges into requests.
fn plan_requests(wanted: impl Iterator<Item = (usize, Range<u32>)>) -> Vec<Request> {
    let mut requests: Vec<Request> = Vec::new();
    for (index, pages) in wanted {
        match requests.last_mut() {
            Some(last)
                if pages.start <= last.pages.end + GAP_PAGES
                    && pages.end - last.pages.start <= REQUEST_PAGES =>
            {
                last.pages.end = pages.end;
                last.ranges.push(index);
            }
            _ => requests.push(Request {
                pages,
                ranges: vec![index],
            }),
        }
    }
    requests
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn near_pages_share_a_request_of_bounded_size() {
        let wanted = [0..1, 0..1, 17..18, 31..32, 32..33, 50..120];
        let requests = plan_requests(wanted.into_iter().enumerate());
        let found: Vec<_> = requests
            .into_iter()
            .map(|each| (each.pages, each.ranges))
            .collect();
        assert_eq!(
            found,
            [
                (0..32, vec![0, 1, 2, 3]),
                (32..33, vec![4]),
                (50..120, vec![5])
            ]
        );
    }
}
