//! Shard manifests: who owns a shard, how much of its log is flushed, and which generations it has.

use lance_table::system_index::mem_wal::{self as spec, ShardStatus};
use memwal_wal::{Epoch, Position};

use super::ShardId;
use crate::{Generation, GenerationRef, Result};

/// One version of a shard's manifest.
#[derive(Clone, Debug)]
pub struct ShardManifest(pub(super) spec::ShardManifest);

impl ShardManifest {
    pub(super) fn unwritten(id: ShardId) -> Self {
        Self(spec::ShardManifest {
            shard_id: id.0,
            version: 0,
            shard_spec_id: 0,
            shard_field_values: Default::default(),
            writer_epoch: 0,
            replay_after_wal_entry_position: 0,
            wal_entry_position_last_seen: 0,
            current_generation: 1,
            sstables: Vec::new(),
            status: ShardStatus::Active,
        })
    }

    pub fn version(&self) -> u64 {
        self.0.version
    }

    pub fn epoch(&self) -> Epoch {
        Epoch(self.0.writer_epoch)
    }

    /// The last entry that is flushed.
    pub fn replay_after(&self) -> Position {
        Position(self.0.replay_after_wal_entry_position)
    }

    pub fn next_generation(&self) -> Generation {
        Generation(self.0.current_generation)
    }

    pub fn has_generations(&self) -> bool {
        !self.0.sstables.is_empty()
    }

    /// The listed generations, oldest first.
    pub fn generations(&self) -> impl Iterator<Item = GenerationRef> + '_ {
        self.0.sstables.iter().map(GenerationRef::from)
    }

    /// Every generation before this one has been merged and taken off the list.
    pub fn oldest_generation(&self) -> Generation {
        let oldest = self.generations().next();
        oldest.map_or(self.next_generation(), |listed| listed.number)
    }

    /// The last generation that has been merged and taken off the list, or 0.
    pub(crate) fn last_unlisted(&self) -> Generation {
        Generation(self.oldest_generation().0.saturating_sub(1))
    }

    pub(crate) fn is_sealed(&self) -> bool {
        self.0.status == ShardStatus::Sealed
    }

    pub(super) fn check_owner(&self, epoch: Epoch) -> Result<()> {
        if self.epoch() != epoch {
            return Err(memwal_wal::Error::Fenced(self.epoch()).into());
        }
        Ok(())
    }

    pub(super) fn follows(&self, earlier: &Self) -> bool {
        self.epoch() >= earlier.epoch()
            && self.replay_after() >= earlier.replay_after()
            && self.next_generation() >= earlier.next_generation()
    }

    pub(super) fn flushed(&self, through: Position, generation: Option<&GenerationRef>) -> Self {
        let mut next = self.0.clone();
        next.replay_after_wal_entry_position = through.0;
        next.wal_entry_position_last_seen = next.wal_entry_position_last_seen.max(through.0);
        if let Some(generation) = generation {
            debug_assert_eq!(generation.number, self.next_generation(), "invariant 4");
            next.sstables.push(generation.into());
            next.current_generation += 1;
        }
        Self(next)
    }

    pub(super) fn without(&self, merged: Generation) -> Option<Self> {
        let mut next = self.0.clone();
        next.sstables.retain(|listed| listed.generation > merged.0);
        (next.sstables.len() < self.0.sstables.len()).then_some(Self(next))
    }
}
