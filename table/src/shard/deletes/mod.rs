//! Delete files: the remembered deletes of a shard that no longer fit in memory.
//!
//! Each file has the last delete of every key in a range of log entries. Like a state file it is a function
//! of the log, so it is valid even if a fenced writer wrote it. The ranges may overlap, and together cover
//! the log from its start. A file is deleted only once another covers its whole range.

mod faults;
mod range;
mod upkeep;

use std::sync::Arc;

use arrow::datatypes::Schema;
use futures::{StreamExt, TryStreamExt, stream};
use memwal_memtable::{Key, Keys};
use memwal_storage::Storage;
use memwal_wal::Position;
use object_store::ObjectMeta;
use object_store::path::Path;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::StateDir;
use crate::sorted_file::{Digest, Entry, FileError, SortedFile, Value, Width, Writer, array};
use crate::{Error, ExpiryNumber, Generation, Result};
use range::{LogRange, first_gap};

pub(crate) use faults::LostDeletes;

const FILES_AT_ONCE: usize = 4;
/// A listing can miss files that another process is replacing, so a gap is believed only after this many.
const MAX_LISTINGS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RememberedDelete {
    pub sequence: i128,
    pub at_ms: u64,
    pub by: DeletedBy,
}

/// What deleted a row. A restore that undoes it voids the remembered delete.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(from = "u64", into = "u64")]
pub enum DeletedBy {
    /// A write in this generation of the key's shard.
    Write(Generation),
    Expiry(ExpiryNumber),
}

impl DeletedBy {
    const EXPIRY_BIT: u64 = 1 << 63;
}

impl From<DeletedBy> for u64 {
    fn from(by: DeletedBy) -> Self {
        match by {
            DeletedBy::Write(Generation(number)) => number,
            DeletedBy::Expiry(ExpiryNumber(number)) => number | DeletedBy::EXPIRY_BIT,
        }
    }
}

impl From<u64> for DeletedBy {
    fn from(stored: u64) -> Self {
        match stored & Self::EXPIRY_BIT {
            0 => Self::Write(Generation(stored)),
            _ => Self::Expiry(ExpiryNumber(stored & !Self::EXPIRY_BIT)),
        }
    }
}

/// Says which deletes still count.
#[derive(Clone, Copy)]
pub struct DeleteFilter<'a> {
    /// Earlier ones have expired.
    pub since_ms: u64,
    pub is_void: &'a (dyn Fn(DeletedBy) -> bool + Sync),
}

/// The delete files in one state directory.
#[derive(Debug)]
pub struct DeleteFiles {
    storage: Storage,
    dir: Path,
    width: Width,
    /// The files that no other covers, newest first.
    current: Mutex<Arc<[Arc<DeleteFile>]>>,
    /// The last entry that the files must cover. It is locked for the length of a listing.
    through: tokio::sync::Mutex<Position>,
}

#[derive(Debug)]
struct DeleteFile {
    deletes: SortedFile<RememberedDelete>,
    range: LogRange,
    header: Header,
}

#[derive(Debug, Default, Deserialize, Serialize)]
struct Header {
    newest_ms: u64,
}

impl Value for RememberedDelete {
    const BYTES: usize = 32;

    fn encode(self, out: &mut Vec<u8>) {
        out.extend(self.sequence.to_le_bytes());
        out.extend(self.at_ms.to_le_bytes());
        out.extend(u64::from(self.by).to_le_bytes());
    }

    fn decode(bytes: &[u8]) -> Self {
        Self {
            sequence: i128::from_le_bytes(array(bytes, 0)),
            at_ms: u64::from_le_bytes(array(bytes, 16)),
            by: u64::from_le_bytes(array(bytes, 24)).into(),
        }
    }
}

impl DeleteFilter<'_> {
    pub fn accepts(&self, delete: &RememberedDelete) -> bool {
        delete.at_ms >= self.since_ms && !(self.is_void)(delete.by)
    }
}

impl DeleteFiles {
    /// Deletes that are carried over a resharding come from no log, so their file names this entry.
    pub const CARRIED: Position = Position(1);

    /// Knows of no file until it is loaded or written to. `key` has the table's key columns.
    pub fn new(StateDir { storage, path }: StateDir, key: &Schema) -> Self {
        Self {
            storage,
            dir: path,
            width: Width::of(key),
            current: Mutex::default(),
            through: Default::default(),
        }
    }

    /// Whether no file has a delete.
    pub fn is_empty(&self) -> bool {
        self.current().iter().all(|file| file.deletes.entries == 0)
    }

    fn current(&self) -> Arc<[Arc<DeleteFile>]> {
        self.current.lock().clone()
    }

    /// Opens the files. Fails unless they cover the entries up to `through`.
    pub async fn load(&self, through: Position) -> Result<()> {
        self.refresh(through).await.map(drop)
    }

    /// Like [`Self::load`]. Returns the files that others cover.
    async fn refresh(&self, through: Position) -> Result<Vec<Path>> {
        let mut needed = self.through.lock().await;
        *needed = through.max(*needed);
        let mut gap = None;
        for _ in 0..MAX_LISTINGS {
            let (files, covered) = range::without_covered(self.open_all().await?);
            gap = first_gap(files.iter().map(|file| file.range), *needed);
            if gap.is_none() {
                *self.current.lock() = files.into();
                let path = |file: &Arc<DeleteFile>| file.deletes.meta().location.clone();
                return Ok(covered.iter().map(path).collect());
            }
        }
        Err(Error::Damaged(self.missing(gap.unwrap_or_default())))
    }

    async fn open_all(&self) -> Result<Vec<Arc<DeleteFile>>> {
        let opening: Vec<_> = self
            .list()
            .await?
            .into_iter()
            .map(|file| self.open(file))
            .collect();
        let opened = stream::iter(opening).buffered(FILES_AT_ONCE);
        let opened: Vec<_> = opened.try_collect().await?;
        Ok(opened.into_iter().flatten().collect())
    }

    async fn list(&self) -> Result<Vec<(LogRange, ObjectMeta)>> {
        let with_range =
            |meta: ObjectMeta| Some((LogRange::parse(meta.location.filename()?)?, meta));
        let listed = self.storage.list(&self.dir).await?;
        Ok(listed.into_iter().filter_map(with_range).collect())
    }

    /// `None` if it is gone by now.
    async fn open(&self, (range, meta): (LogRange, ObjectMeta)) -> Result<Option<Arc<DeleteFile>>> {
        if let Some(known) = self.current().iter().find(|file| file.deletes.is(&meta)) {
            return Ok(Some(known.clone()));
        }
        let path = meta.location.clone();
        match SortedFile::open(&self.storage, meta).await {
            Ok((deletes, header)) => Ok(Some(Arc::new(DeleteFile {
                deletes,
                range,
                header,
            }))),
            Err(FileError::Failed(object_store::Error::NotFound { .. })) => Ok(None),
            Err(error) => Err(unreadable(&path, error)),
        }
    }

    fn missing(&self, gap: LogRange) -> String {
        let (dir, first, last) = (&self.dir, gap.after.next().0, gap.through.0);
        format!("the delete file in /{dir} for entries {first} to {last} is missing")
    }

    /// Stores the last delete of each key in the entries after `after` and up to `through`, durably.
    pub async fn write(
        &self,
        (after, through): (Position, Position),
        deletes: impl FnOnce(&mut dyn FnMut(Key<'_>, RememberedDelete)),
    ) -> Result<()> {
        let (mut entries, mut header) = (Vec::new(), Header::default());
        deletes(&mut |key, value| {
            header.newest_ms = header.newest_ms.max(value.at_ms);
            let digest = Digest::of(key);
            entries.push(Entry { digest, value });
        });
        entries.sort_unstable_by_key(|entry| entry.digest);
        let mut writer = self.writer(LogRange { after, through });
        writer.write(&entries).await?;
        writer.finish(header).await?;
        self.load(through).await
    }

    fn writer(&self, range: LogRange) -> Writer<RememberedDelete> {
        let path = self.dir.clone().join(range.new_file_name());
        Writer::new(&self.storage, path, self.width)
    }

    /// Sets each of `sequences` that is `None` to that of its key's last delete, if a file has one.
    pub async fn find(
        &self,
        keys: &Keys,
        filter: DeleteFilter<'_>,
        sequences: &mut [Option<i128>],
    ) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let unknown = (0..keys.rows()).filter(|row| sequences[*row as usize].is_none());
        let entry = |value| Entry {
            digest: Digest::of(keys.get(value)),
            value,
        };
        let mut wanted: Vec<_> = unknown.map(entry).collect();
        wanted.sort_unstable();
        for (row, delete) in self.find_all(&wanted).await? {
            if filter.accepts(&delete) {
                sequences[row as usize].get_or_insert(delete.sequence);
            }
        }
        Ok(())
    }

    /// The deletes of newer files come first.
    async fn find_all(&self, wanted: &[Entry<u32>]) -> Result<Vec<(u32, RememberedDelete)>> {
        let mut listings = 0;
        loop {
            let files = self.current();
            let finding: Vec<_> = files.iter().map(|file| file.find(wanted)).collect();
            match stream::iter(finding)
                .buffered(FILES_AT_ONCE)
                .try_concat()
                .await
            {
                Ok(found) => return Ok(found),
                Err((_, FileError::Failed(object_store::Error::NotFound { .. })))
                    if listings < MAX_LISTINGS =>
                {
                    listings += 1;
                    self.load(Position::default()).await?;
                }
                Err((path, error)) => return Err(unreadable(&path, error)),
            }
        }
    }
}

impl DeleteFile {
    async fn find(
        &self,
        wanted: &[Entry<u32>],
    ) -> std::result::Result<Vec<(u32, RememberedDelete)>, (Path, FileError)> {
        let found = self.deletes.find(wanted).await;
        found.map_err(|error| (self.deletes.meta().location.clone(), error))
    }
}

fn unreadable(path: &Path, error: FileError) -> Error {
    match error {
        FileError::Damaged => Error::Damaged(format!("delete file /{path} is damaged")),
        FileError::Failed(error) => error.into(),
    }
}
