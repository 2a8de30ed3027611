//! The key files of one table: which there are, which fragment each answers for, and lookups across them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use memwal_memory::Pool;
use memwal_storage::Storage;
use object_store::ObjectMeta;
use object_store::path::Path;
use parking_lot::Mutex;
use tokio::time::Instant;
use uuid::Uuid;

use super::file::{FileRow, KeyFile};
use super::source::{KeySource, open_fragment};
use super::{Hit, Probe};
use crate::sorted_file::{Digest, Entry, FileError};
use crate::{Base, Error, Result, RowAddress, Table};

const DIR: &str = "_memwal_keys";
const EXTENSION: &str = "keys";
const MIN_LISTING_INTERVAL: Duration = Duration::from_secs(1);
const FILES_AT_ONCE: usize = 8;
/// Each further round of a lookup means that a file was replaced during the last one.
const MAX_ROUNDS: usize = 8;

#[derive(Debug)]
pub(super) struct Files {
    pub(super) storage: Storage,
    dir: Path,
    memory: Pool,
    current: Mutex<Arc<FileSet>>,
    /// When the last listing began. It is locked for the length of one.
    listed_at: tokio::sync::Mutex<Option<Instant>>,
    /// The files that are known to be damaged and are still there.
    damaged: Mutex<BTreeSet<Path>>,
}

/// The intact files of one listing.
#[derive(Debug, Default)]
pub(super) struct FileSet {
    /// Rises whenever the files change.
    pub(super) listing: u64,
    pub(super) files: Vec<Arc<KeyFile>>,
    /// By a fragment's identity, the index of the file that answers for it, and its slot there.
    owners: HashMap<u128, (usize, usize)>,
}

/// By the index of a file, the fragment that each of its slots answers for.
pub(super) type Assignments = BTreeMap<usize, Vec<Option<KeySource>>>;

impl FileSet {
    /// Where files overlap, the one of the highest rank answers.
    fn new(listing: u64, mut files: Vec<Arc<KeyFile>>) -> Self {
        files.sort_by_cached_key(|file| (file.header.rank, file.rows.meta().location.clone()));
        let mut owners = HashMap::new();
        for (index, file) in files.iter().enumerate() {
            for (slot, (identity, _)) in file.header.fragments.iter().enumerate() {
                owners.insert(*identity, (index, slot));
            }
        }
        Self {
            listing,
            files,
            owners,
        }
    }

    pub(super) fn covers(&self, source: &KeySource) -> bool {
        self.owners.contains_key(&source.identity)
    }

    /// Divides fragments among the files. Also returns those that none covers.
    pub(super) fn assign(&self, sources: &[KeySource]) -> (Assignments, Vec<KeySource>) {
        let (mut assignments, mut uncovered) = (Assignments::new(), Vec::new());
        for source in sources {
            let Some(&(index, slot)) = self.owners.get(&source.identity) else {
                uncovered.push(*source);
                continue;
            };
            let slots = || vec![None; self.files[index].header.fragments.len()];
            assignments.entry(index).or_insert_with(slots)[slot] = Some(*source);
        }
        (assignments, uncovered)
    }

    fn get(&self, meta: &ObjectMeta) -> Option<&Arc<KeyFile>> {
        let mut files = self.files.iter();
        files.find(|file| file.rows.is(meta))
    }
}

impl Files {
    pub(super) fn new(table: &Table, memory: Pool) -> Self {
        Self {
            storage: table.storage().clone(),
            dir: table.dir().clone().join(DIR),
            memory,
            current: Mutex::default(),
            listed_at: Default::default(),
            damaged: Mutex::default(),
        }
    }

    pub(super) fn current(&self) -> Arc<FileSet> {
        self.current.lock().clone()
    }

    pub(super) fn damaged(&self) -> Vec<Path> {
        self.damaged.lock().iter().cloned().collect()
    }

    pub(super) fn new_path(&self) -> Path {
        let name = format!("{}.{EXTENSION}", Uuid::new_v4().simple());
        self.dir.clone().join(name)
    }

    pub(super) async fn list(&self) -> Result<()> {
        self.list_unless(|_| false).await
    }

    pub(super) async fn list_once(&self) -> Result<()> {
        self.list_unless(|_| true).await
    }

    pub(super) async fn list_if_stale(&self) -> Result<()> {
        self.list_unless(|age| age < MIN_LISTING_INTERVAL).await
    }

    async fn list_unless(&self, is_recent: impl FnOnce(Duration) -> bool) -> Result<()> {
        let mut listed_at = self.listed_at.lock().await;
        if listed_at.is_some_and(|at| is_recent(at.elapsed())) {
            return Ok(());
        }
        let started = Instant::now();
        let mut listed = self.storage.list(&self.dir).await?;
        listed.retain(|meta| meta.location.extension() == Some(EXTENSION));
        {
            let mut damaged = self.damaged.lock();
            damaged.retain(|path| listed.iter().any(|meta| meta.location == *path));
            listed.retain(|meta| !damaged.contains(&meta.location));
        }
        let known = self.current();
        let opening: Vec<_> = listed
            .into_iter()
            .map(|meta| self.open(&known, meta))
            .collect();
        let opened: Vec<_> = stream::iter(opening)
            .buffered(FILES_AT_ONCE)
            .try_collect()
            .await?;
        let files: Vec<_> = opened.into_iter().flatten().collect();
        let is_known = |file: &Arc<KeyFile>| known.get(file.rows.meta()).is_some();
        if files.len() != known.files.len() || !files.iter().all(is_known) {
            *self.current.lock() = FileSet::new(known.listing + 1, files).into();
        }
        *listed_at = Some(started);
        Ok(())
    }

    /// `None` if the file is damaged, or gone by now.
    async fn open(&self, known: &FileSet, meta: ObjectMeta) -> Result<Option<Arc<KeyFile>>> {
        if let Some(file) = known.get(&meta) {
            return Ok(Some(file.clone()));
        }
        let path = meta.location.clone();
        match KeyFile::open(&self.storage, meta, &self.memory).await {
            Ok(file) => return Ok(Some(file.into())),
            Err(FileError::Damaged) => self.note_damage(path),
            Err(FileError::Failed(object_store::Error::NotFound { .. })) => {}
            Err(FileError::Failed(error)) => return Err(error.into()),
        }
        Ok(None)
    }

    fn note_damage(&self, path: Path) {
        tracing::warn!("the key file /{path} is damaged, and will be written again");
        self.damaged.lock().insert(path);
    }

    /// Stops using a file that could not be read. Fails if it is intact and still there.
    pub(super) async fn discard(&self, file: &KeyFile, error: FileError) -> Result<()> {
        if let FileError::Damaged = error {
            self.note_damage(file.rows.meta().location.clone());
        }
        self.list().await?;
        match error {
            FileError::Failed(error) if self.current().get(file.rows.meta()).is_some() => {
                Err(error.into())
            }
            _ => Ok(()),
        }
    }

    /// Finds the live rows with these keys among `sources`. Also returns the fragments that no file covers.
    pub(super) async fn find(
        &self,
        base: &Base,
        sources: &[KeySource],
        probes: &[Probe<'_>],
    ) -> Result<(Vec<Hit>, Vec<KeySource>)> {
        let known = self.current();
        if !sources.iter().all(|source| known.covers(source)) {
            self.list_if_stale().await?;
        }
        let mut wanted = None;
        let (mut hits, mut pending, mut uncovered) = (Vec::new(), sources.to_vec(), Vec::new());
        for _ in 0..MAX_ROUNDS {
            let set = self.current();
            let (assignments, rest) = set.assign(&std::mem::take(&mut pending));
            uncovered.extend(rest);
            if assignments.is_empty() {
                return Ok((without_deleted(base, hits).await?, uncovered));
            }
            let wanted = &*wanted.get_or_insert_with(|| Wanted::new(probes));
            let finding: Vec<_> = assignments
                .keys()
                .map(|index| set.files[*index].rows.find(&wanted.entries))
                .collect();
            let outcomes: Vec<_> = stream::iter(finding)
                .buffered(FILES_AT_ONCE)
                .collect()
                .await;
            for ((index, slots), outcome) in assignments.iter().zip(outcomes) {
                match outcome {
                    Ok(found) => {
                        for (key, row) in found {
                            hits.extend(wanted.hit(key, slots, set.files[*index].locate(row)));
                        }
                    }
                    Err(error) => {
                        self.discard(&set.files[*index], error).await?;
                        pending.extend(slots.iter().flatten());
                    }
                }
            }
        }
        Err(Error::Storage(
            "its key files change faster than they can be read".into(),
        ))
    }
}

/// The digests of some probes, sorted.
struct Wanted {
    /// Their values count through the keys of all the probes.
    entries: Vec<Entry<u32>>,
    first_rows: Vec<u32>,
}

impl Wanted {
    fn new(probes: &[Probe<'_>]) -> Self {
        let count: u64 = probes.iter().map(|probe| probe.rows.len()).sum();
        let (mut entries, mut first_rows) = (Vec::with_capacity(count as usize), Vec::new());
        let mut first = 0;
        for Probe { keys, rows } in probes {
            entries.extend(rows.iter().map(|row| Entry {
                digest: Digest::of(keys.get(row)),
                value: first + row,
            }));
            first_rows.push(first);
            first += keys.rows();
        }
        entries.sort_unstable_by_key(|entry| entry.digest);
        Self {
            entries,
            first_rows,
        }
    }

    /// `None` if the file does not answer for that row's fragment.
    fn hit(&self, row: u32, slots: &[Option<KeySource>], found: FileRow) -> Option<Hit> {
        let (fragment, offset) = (slots[found.slot]?.fragment, found.offset);
        let probe = self.first_rows.partition_point(|first| *first <= row) - 1;
        Some(Hit {
            probe,
            row: row - self.first_rows[probe],
            address: RowAddress { fragment, offset },
        })
    }
}

async fn without_deleted(base: &Base, mut hits: Vec<Hit>) -> Result<Vec<Hit>> {
    hits.sort_unstable_by_key(|hit| u64::from(hit.address));
    let same_fragment = |one: &Hit, other: &Hit| one.address.fragment == other.address.fragment;
    let reading: Vec<_> = hits
        .chunk_by(same_fragment)
        .map(|hits| live_among(base, hits))
        .collect();
    stream::iter(reading)
        .buffered(FILES_AT_ONCE)
        .try_concat()
        .await
}

/// The hits are all of one fragment.
async fn live_among(base: &Base, hits: &[Hit]) -> Result<Vec<Hit>> {
    let fragment = open_fragment(base, hits[0].address.fragment)?;
    let mut live = hits.to_vec();
    if let Some(deleted) = Box::pin(fragment.get_deletion_vector()).await? {
        live.retain(|hit| !deleted.contains(hit.address.offset));
    }
    Ok(live)
}
