//! Reading, fencing and trimming a log.

use std::cmp::Reverse;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};

use crate::{
    Appender, EncodedEntry, Entry, Epoch, Error, Position, Result, name_number, numbered_name,
};

const EXTENSION: &str = "arrow";

/// No fence, ours or Lance's, is larger. Trimming reads only entries this small.
pub(crate) const MAX_FENCE_BYTES: u64 = 512;
/// Only the fences of overtaken claimants follow the owner's, and they are rare.
const NEWEST_FENCES: usize = 4;

/// The log directory of one shard.
#[derive(Clone, Debug)]
pub struct Log {
    store: Arc<dyn ObjectStore>,
    dir: Path,
}

impl Log {
    /// Durability is the store's: its `put` must return only once the file is synced.
    pub fn new(store: Arc<dyn ObjectStore>, dir: Path) -> Self {
        Self { store, dir }
    }

    /// Puts a fence in the first free slot after `after`, and returns the appender that follows
    /// it. From then on no earlier writer can append.
    ///
    /// The slot may be one that was trimmed while the caller was paused, so the caller must check
    /// that `epoch` still owns the shard before it uses the appender.
    pub async fn fence(&self, epoch: Epoch, claimant: &str, after: Position) -> Result<Appender> {
        let fence = EncodedEntry::fence(epoch, claimant)?;
        let mut position = self.last().await?.max(after).next();
        while let Some(occupant) = self.put(position, &fence).await? {
            if occupant.epoch > epoch {
                return Err(Error::Fenced(occupant.epoch));
            }
            position = position.next();
        }
        Ok(Appender::new(self.clone(), epoch, position))
    }

    /// Gives up a lost entry: its empty slot gets a fence, which has no rows and is never trimmed.
    pub async fn fill(&self, position: Position, epoch: Epoch) -> Result<()> {
        self.put(position, &EncodedEntry::fence(epoch, "repair")?)
            .await
            .map(drop)
    }

    /// The last slot that is filled.
    pub async fn last(&self) -> Result<Position> {
        let positions = self.list().await?.into_iter().map(|(position, _)| position);
        Ok(positions.max().unwrap_or_default())
    }

    /// Reads an entry that must exist.
    pub async fn read(&self, position: Position) -> Result<Entry> {
        let entry = self.try_read(position).await?;
        entry.ok_or_else(|| self.damaged(position, "is missing".into()))
    }

    /// Deletes the entries up to and including `through`, except fences. Returns how many.
    ///
    /// A replaced writer's next slot always holds a fence. Because fences stay, that writer
    /// collides however long it was paused. `trimmed` is where an earlier trim ended: the small entries
    /// that it left are fences, and are not read again.
    pub async fn trim(&self, trimmed: Position, through: Position) -> Result<usize> {
        let mut covered = Vec::new();
        for (position, file) in self.list().await? {
            let is_known_fence = position <= trimmed && file.size <= MAX_FENCE_BYTES;
            if position <= through && !is_known_fence && !self.may_be_fence(position, &file).await?
            {
                covered.push(file.location);
            }
        }
        let count = covered.len();
        self.delete(covered).await.map(|()| count)
    }

    /// Like [`Self::trim`], without listing the log's fences. These entries must all lie after the fence of
    /// the writer that has flushed them. A fence among them is an overtaken claimant's, and stops nobody.
    pub async fn trim_after_fence(&self, trimmed: Position, through: Position) -> Result<()> {
        let paths = (trimmed.next().0..=through.0).map(|position| self.path(Position(position)));
        self.delete(paths.collect()).await
    }

    /// Where the fence of `epoch` is, if it is among the newest.
    pub async fn fence_of(&self, epoch: Epoch) -> Result<Option<Position>> {
        let mut small = self.list().await?;
        small.retain(|(_, file)| file.size <= MAX_FENCE_BYTES);
        small.sort_by_key(|(position, _)| Reverse(*position));
        for (position, _) in small.into_iter().take(NEWEST_FENCES) {
            match self.try_read(position).await {
                Ok(Some(entry)) if entry.is_fence() && entry.epoch == epoch => {
                    return Ok(Some(position));
                }
                Ok(_) | Err(Error::Damaged { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    async fn delete(&self, paths: Vec<Path>) -> Result<()> {
        let mut deletions = self
            .store
            .delete_stream(stream::iter(paths).map(Ok).boxed());
        while let Some(deletion) = deletions.next().await {
            match deletion {
                Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    /// The error for an entry that cannot be used. `problem` completes "the entry ...".
    pub fn damaged(&self, position: Position, problem: String) -> Error {
        let path = self.path(position);
        Error::Damaged { path, problem }
    }

    /// `None` if the slot is not filled yet, or was trimmed.
    pub async fn try_read(&self, position: Position) -> Result<Option<Entry>> {
        let bytes = self.get(position).await?;
        bytes.map(|bytes| self.decode(position, &bytes)).transpose()
    }

    /// Makes `entry` durable in the slot, or returns the different entry that is there.
    pub(crate) async fn put(
        &self,
        position: Position,
        entry: &EncodedEntry,
    ) -> Result<Option<Entry>> {
        let path = self.path(position);
        let create = self
            .store
            .put_opts(&path, entry.payload(), PutMode::Create.into());
        let refusal = match create.await {
            Ok(_) => return Ok(None),
            Err(refusal @ object_store::Error::AlreadyExists { .. }) => refusal,
            Err(error) => return Err(error.into()),
        };
        let occupant = self.get(position).await?.ok_or(refusal)?;
        if occupant != entry.to_bytes() {
            return self.decode(position, &occupant).map(Some);
        }
        // An earlier attempt landed but reported failure, perhaps of its sync. Writing the same
        // bytes over it syncs them.
        self.store.put(&path, occupant.into()).await?;
        Ok(None)
    }

    async fn may_be_fence(&self, position: Position, file: &ObjectMeta) -> Result<bool> {
        if file.size > MAX_FENCE_BYTES {
            return Ok(false);
        }
        match self.try_read(position).await {
            Ok(entry) => Ok(entry.is_some_and(|entry| entry.is_fence())),
            Err(Error::Damaged { .. }) => Ok(true),
            Err(error) => Err(error),
        }
    }

    async fn get(&self, position: Position) -> Result<Option<Bytes>> {
        match self.store.get(&self.path(position)).await {
            Ok(found) => Ok(Some(found.bytes().await?)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    async fn list(&self) -> Result<Vec<(Position, ObjectMeta)>> {
        let files: Vec<ObjectMeta> = self.store.list(Some(&self.dir)).try_collect().await?;
        let entries = files.into_iter().filter_map(|file| {
            let number = name_number(file.location.filename()?, EXTENSION)?;
            Some((Position(number), file))
        });
        Ok(entries.collect())
    }

    fn decode(&self, position: Position, bytes: &Bytes) -> Result<Entry> {
        Entry::decode(bytes).map_err(|problem| self.damaged(position, problem))
    }

    pub fn path(&self, position: Position) -> Path {
        self.dir.clone().join(numbered_name(position.0, EXTENSION))
    }
}
