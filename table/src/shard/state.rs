//! State files: a shard's idempotency records, applied offsets and remembered deletes, as of a flushed entry.
//!
//! The shard manifest has no room for them, so a flush writes a state file before it updates the
//! manifest. A file holds either the whole state at a position, or a delta on an earlier file. The state
//! is a function of the log, so a file is valid even if a fenced writer wrote it.

use std::collections::BTreeMap;

use memwal_storage::Storage;
use memwal_wal::Position;
use object_store::path::Path;
use uuid::Uuid;

use crate::{Error, Result};

/// The place of one state file in its chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateFile {
    /// The last entry that it accounts for.
    pub through: Position,
    /// The `through` of the file that this is a delta on. `None` if it holds the whole state.
    pub after: Option<Position>,
}

impl StateFile {
    fn name(self) -> String {
        let after = self.after.unwrap_or_default();
        format!("{}_{}.state", self.through.0, after.0)
    }

    fn parse(name: &str) -> Option<Self> {
        let (through, after) = name.strip_suffix(".state")?.split_once('_')?;
        let after = Some(Position(after.parse().ok()?)).filter(|after| after.0 > 0);
        let through = Position(through.parse().ok()?);
        (after < Some(through)).then_some(Self { through, after })
    }
}

/// Where a shard keeps its state for one table and sharding epoch.
#[derive(Clone, Debug)]
pub struct StateDir {
    pub(super) storage: Storage,
    pub(super) path: Path,
}

impl StateDir {
    /// Returns once the file is durable.
    pub async fn write(&self, file: StateFile, mut bytes: Vec<u8>) -> Result<()> {
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        let path = self.path_of(file);
        Ok(self.storage.write(&path, bytes).await?)
    }

    pub async fn read(&self, file: StateFile) -> Result<Vec<u8>> {
        let path = self.path_of(file);
        let bytes = self.storage.read(&path).await?.unwrap_or_default();
        match bytes.split_last_chunk() {
            Some((state, sum)) if crc32fast::hash(state) == u32::from_le_bytes(*sum) => {
                Ok(state.to_vec())
            }
            _ => Err(Error::Damaged(format!("state file /{path} is damaged"))),
        }
    }

    /// The files that make up the state at `position`, oldest first.
    pub async fn chain(&self, position: Position) -> Result<Vec<StateFile>> {
        let chain = self.chain_or_gap(position).await?;
        chain.map_err(|gap| self.missing(gap))
    }

    pub(super) fn missing(&self, gap: StateFile) -> Error {
        let (dir, through) = (&self.path, gap.through.0);
        Error::Damaged(format!("state file /{dir}/{through}_*.state is missing"))
    }

    /// The chain, or a file that would close its last gap.
    pub(super) async fn chain_or_gap(
        &self,
        position: Position,
    ) -> Result<std::result::Result<Vec<StateFile>, StateFile>> {
        let mut files = self.list().await?;
        files.retain(|file| file.through <= position);
        // Where two writers covered one position, the file that reaches furthest back is used.
        files.sort_by_key(|file| std::cmp::Reverse(file.after));
        let by_end: BTreeMap<_, _> = files.into_iter().map(|file| (file.through, file)).collect();

        let mut chain: Vec<_> = by_end.values().next_back().copied().into_iter().collect();
        while let Some(after) = chain.last().and_then(|file| file.after) {
            let Some(file) = by_end.get(&after) else {
                let before = by_end.range(..after).next_back();
                return Ok(Err(StateFile {
                    through: after,
                    after: before.map(|(through, _)| *through),
                }));
            };
            chain.push(*file);
        }
        chain.reverse();
        Ok(Ok(chain))
    }

    /// Deletes the files from before the last whole state at `position`. No later chain has them.
    pub(super) async fn delete_old(&self, position: Position) -> Result<()> {
        let Some(whole) = self.chain(position).await?.first().copied() else {
            return Ok(());
        };
        let mut files = self.list().await?;
        files.retain(|file| file.through < whole.through);
        let paths = files.iter().map(|file| self.path_of(*file));
        let paths: Vec<_> = paths.collect();
        Ok(self.storage.delete(paths).await?)
    }

    pub(super) async fn files_after(&self, position: Position) -> Result<Vec<Path>> {
        let files = self.list().await?.into_iter();
        let later = files.filter(|file| file.through > position);
        Ok(later.map(|file| self.path_of(file)).collect())
    }

    /// Deletes every state file, and the directory unless it has delete files.
    pub(crate) async fn delete_states(&self) -> Result<()> {
        self.storage
            .delete(self.files_after(Position::default()).await?)
            .await?;
        Ok(self.storage.delete_empty_dirs(&self.path).await?)
    }

    pub(crate) fn is_among(&self, state_ids: &[Uuid]) -> bool {
        let id = self.path.filename().and_then(|name| name.parse().ok());
        id.is_some_and(|id| state_ids.contains(&id))
    }

    pub(crate) async fn list(&self) -> Result<Vec<StateFile>> {
        let files = self.storage.list(&self.path).await?;
        let names = files.iter().filter_map(|file| file.location.filename());
        Ok(names.filter_map(StateFile::parse).collect())
    }

    pub(super) fn path_of(&self, file: StateFile) -> Path {
        self.path.clone().join(file.name())
    }
}
