//! Beginning a new era, with another number of shards, a first key or new contents, while the shards are empty.
//!
//! One commit of the settings makes the switch. Opening the table then brings its MemWAL index, if any,
//! up to date. Shards that are no longer routed to stay on disk, since a paused writer must still collide.

use lance::dataset::transaction::Operation;
use memwal_schema::validate;
use uuid::Uuid;

use super::alter::{MAX_ATTEMPTS, settings_update};
use crate::commit::commit_successor;
use crate::gc::sweeps::Sweeps;
use crate::shard::shards_on_disk;
use crate::{Base, Error, Result, Shard, ShardId, StateFile, Table};

const WHOLE: StateFile = StateFile {
    through: memwal_wal::Position(1),
    after: None,
};

impl Base {
    /// Fails if the table cannot have this many shards.
    pub fn check_shards(&self, shards: u32) -> Result<()> {
        Ok(validate(
            self.layout().columns(),
            &self.settings().resharded(shards, Uuid::nil())?,
        )?)
    }
}

impl Table {
    /// Call it once every acknowledged write is in the base table, and this handle has been stopped.
    /// `inheritance` is what the new shards must know of the old ones.
    pub async fn reshard(&self, shards: u32, inheritance: Vec<u8>) -> Result<()> {
        let switch = |base: &Base, era| settings_update(&base.settings().resharded(shards, era)?);
        self.begin_era(shards, inheritance, None, switch).await
    }

    /// `sweeps` was noted before the files were written that `switch` adds, if it adds any.
    pub(crate) async fn begin_era(
        &self,
        shards: u32,
        inheritance: Vec<u8>,
        sweeps: Option<Sweeps>,
        switch: impl Fn(&Base, Uuid) -> Result<Operation>,
    ) -> Result<()> {
        let era = Uuid::new_v4();
        self.first_shard()?
            .write_state(inheritance_id(era), WHOLE, inheritance)
            .await?;
        self.check_claims().await?;
        // A dropped table of this name may have had more shards, and left them sealed.
        let buckets: Vec<_> = (0..shards).map(ShardId::of_bucket).collect();
        for id in shards_on_disk(self.storage(), self.dir())
            .await?
            .into_iter()
            .filter(|id| buckets.contains(id))
        {
            Shard::load(self.storage(), self.dir(), id)
                .await?
                .unseal()
                .await?;
        }
        for _ in 0..MAX_ATTEMPTS {
            let base = self.refresh().await?;
            self.check_claims().await?;
            if let Some(noted) = sweeps {
                self.check_unswept(noted).await?;
            }
            match commit_successor(base.dataset().clone(), switch(&base, era)?).await {
                Err(Error::CommitLost) => {}
                outcome => return outcome.map(drop),
            }
        }
        Err(Error::CommitLost)
    }

    /// What the last [`Self::reshard`] or [`Self::set_key`] was given.
    pub async fn inheritance(&self) -> Result<Option<Vec<u8>>> {
        match self.base().settings().era {
            Some(era) => self
                .first_shard()?
                .read_state(inheritance_id(era), WHOLE)
                .await
                .map(Some),
            None => Ok(None),
        }
    }
}

fn inheritance_id(era: Uuid) -> Uuid {
    Uuid::new_v5(&era, b"inheritance")
}
