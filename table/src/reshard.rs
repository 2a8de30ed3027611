//! Beginning a new era, with another number of shards or a first key, while the shards are empty.
//!
//! One commit of the settings makes the switch. Opening the table then brings the MemWAL index up to
//! date. Shards that are no longer routed to stay on disk, since a paused writer must still collide.

use std::collections::HashMap;

use lance::Dataset;
use lance::dataset::mem_wal::DatasetMemWalExt;
use lance::dataset::transaction::Operation;
use lance::index::DatasetIndexExt;
use lance_table::system_index::mem_wal::{
    MEM_WAL_INDEX_NAME, MemWalIndexDetails, new_mem_wal_index_meta,
};
use uuid::Uuid;

use crate::alter::{MAX_ATTEMPTS, settings_update};
use crate::commit::commit_successor;
use crate::schema::validate;
use crate::shard::{sharding_spec, shards_on_disk};
use crate::{Base, Error, Result, Settings, Shard, ShardId, StateFile, Table};

const WHOLE: StateFile = StateFile {
    through: memwal_wal::Position(1),
    after: None,
};

impl Base {
    /// Fails if the table cannot have this many shards.
    pub fn check_shards(&self, shards: u32) -> Result<()> {
        validate(
            self.layout().columns(),
            &self.settings().resharded(shards, Uuid::nil())?,
        )
    }
}

impl Table {
    /// Call it once every acknowledged write is in the base table, and this handle has been stopped.
    /// `inheritance` is what the new shards must know of the old ones.
    pub async fn reshard(&self, shards: u32, inheritance: Vec<u8>) -> Result<()> {
        let switch = |base: &Base, era| {
            settings_update(&base.settings().resharded(shards, era)?, HashMap::new())
        };
        self.begin_era(shards, inheritance, switch).await
    }

    pub(crate) async fn begin_era(
        &self,
        shards: u32,
        inheritance: Vec<u8>,
        switch: impl Fn(&Base, Uuid) -> Result<Operation>,
    ) -> Result<()> {
        let era = Uuid::new_v4();
        self.first_shard()?
            .write_state(inheritance_id(era), WHOLE, inheritance)
            .await?;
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
            match commit_successor(base.dataset().clone(), switch(&base, era)?).await {
                Err(Error::CommitLost) => {}
                outcome => return outcome.map(drop),
            }
        }
        Err(Error::CommitLost)
    }

    /// Whether a resharding has made its switch, and the MemWAL index is not up to date yet.
    pub async fn is_half_resharded(&self) -> Result<bool> {
        let base = self.base();
        let details = base.dataset().mem_wal_index_details().await?;
        Ok(details.is_some_and(|details| is_behind(&details, base.settings())))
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

fn is_behind(details: &MemWalIndexDetails, settings: &Settings) -> bool {
    let lacks_key = details.sharding_specs.is_empty() && !settings.key.is_empty();
    settings.era.is_some() && (details.num_shards != settings.shards || lacks_key)
}

/// Other readers find a key's shard by the specification in the MemWAL index.
pub(crate) async fn finish_resharding(
    dataset: Dataset,
    details: MemWalIndexDetails,
    settings: &Settings,
) -> Result<Dataset> {
    if !is_behind(&details, settings) {
        return Ok(dataset);
    }
    let details = MemWalIndexDetails {
        num_shards: settings.shards,
        sharding_specs: sharding_spec(dataset.schema(), settings)
            .into_iter()
            .collect(),
        ..details
    };
    let operation = Operation::CreateIndex {
        new_indices: vec![new_mem_wal_index_meta(dataset.version_id(), details)?],
        removed_indices: dataset.load_indices_by_name(MEM_WAL_INDEX_NAME).await?,
    };
    commit_successor(dataset.into(), operation).await
}
