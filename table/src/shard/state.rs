//! State files: a shard's idempotency records, applied offsets and remembered deletes, as of a flushed entry.
//!
//! The shard manifest has no room for them, so a flush writes a state file before it updates the
//! manifest. A file holds either the whole state at a position, or a delta on an earlier file. The state
//! is a function of the log, so a file is valid even if a fenced writer wrote it.

use std::collections::BTreeMap;

use memwal_wal::Position;
use object_store::path::Path;
use uuid::Uuid;

use super::Shard;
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

impl Shard {
    /// Returns once the file is durable.
    pub async fn write_state(
        &self,
        table_id: Uuid,
        file: StateFile,
        mut bytes: Vec<u8>,
    ) -> Result<()> {
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        let path = self.state_path(table_id, file);
        Ok(self.storage.write(&path, bytes).await?)
    }

    pub async fn read_state(&self, table_id: Uuid, file: StateFile) -> Result<Vec<u8>> {
        let path = self.state_path(table_id, file);
        let bytes = self.storage.read(&path).await?.unwrap_or_default();
        match bytes.split_last_chunk() {
            Some((state, sum)) if crc32fast::hash(state) == u32::from_le_bytes(*sum) => {
                Ok(state.to_vec())
            }
            _ => Err(Error::Damaged(format!("state file /{path} is damaged"))),
        }
    }

    /// The files that make up the state at `position`, oldest first.
    pub async fn state_chain(&self, table_id: Uuid, position: Position) -> Result<Vec<StateFile>> {
        let chain = self.chain_or_gap(table_id, position).await?;
        chain.map_err(|gap| self.missing_state(table_id, gap))
    }

    pub(super) fn missing_state(&self, table_id: Uuid, gap: StateFile) -> Error {
        let (dir, through) = (self.state_dir(table_id), gap.through.0);
        Error::Damaged(format!("state file /{dir}/{through}_*.state is missing"))
    }

    /// The chain, or a file that would close its last gap.
    pub(super) async fn chain_or_gap(
        &self,
        table_id: Uuid,
        position: Position,
    ) -> Result<std::result::Result<Vec<StateFile>, StateFile>> {
        let mut files = self.state_files(table_id).await?;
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
    pub(super) async fn delete_old_state(&self, table_id: Uuid, position: Position) -> Result<()> {
        let Some(whole) = self.state_chain(table_id, position).await?.first().copied() else {
            return Ok(());
        };
        let mut files = self.state_files(table_id).await?;
        files.retain(|file| file.through < whole.through);
        let paths = files.iter().map(|file| self.state_path(table_id, *file));
        let paths: Vec<_> = paths.collect();
        Ok(self.storage.delete(paths).await?)
    }

    pub(super) async fn state_after(
        &self,
        table_id: Uuid,
        position: Position,
    ) -> Result<Vec<Path>> {
        let files = self.state_files(table_id).await?.into_iter();
        let later = files.filter(|file| file.through > position);
        Ok(later.map(|file| self.state_path(table_id, file)).collect())
    }

    async fn state_files(&self, table_id: Uuid) -> Result<Vec<StateFile>> {
        let files = self.storage.list(&self.state_dir(table_id)).await?;
        let names = files.iter().filter_map(|file| file.location.filename());
        Ok(names.filter_map(StateFile::parse).collect())
    }

    pub(super) fn state_path(&self, table_id: Uuid, file: StateFile) -> Path {
        self.state_dir(table_id).join(file.name())
    }

    /// The table's id keeps a dropped table's paused writer out of its successor's state.
    pub(super) fn state_dir(&self, table_id: Uuid) -> Path {
        self.state_root().join(table_id.to_string())
    }

    /// The state directories of all tables and sharding epochs that the shard has served.
    pub(super) async fn state_dirs(&self) -> Result<Vec<Path>> {
        let names = self.storage.list_dirs(&self.state_root()).await?;
        let dirs = names.into_iter().map(|name| self.state_root().join(name));
        Ok(dirs.collect())
    }

    pub(super) fn state_root(&self) -> Path {
        self.dir.clone().join("state")
    }
}
