//! Mending the faults that a check has found. No file is deleted: it is set aside.

use std::time::SystemTime;

use lance::dataset::transaction::Operation;
use memwal_storage::{Storage, TableName};
use object_store::ObjectStoreExt;
use object_store::path::Path;

use super::check::{Fault, Remedy};
use crate::ddl::accept_restore;
use crate::fragment::file::{data_paths, deletion_paths};
use crate::shard::faults::{list_again, mend_shard, mend_shard_manifest, set_generations_aside};
use crate::{CommitLock, Error, Result, Table, newer_lance};

/// The directory of a table in which repairs leave the files that they replace.
pub const SET_ASIDE_DIR: &str = "_memwal_set_aside";

/// Where one repair puts files, each under its old path within the table.
pub(crate) struct Aside<'a> {
    pub(crate) storage: &'a Storage,
    pub(crate) table_dir: Path,
    dir: Path,
}

impl Aside<'_> {
    /// Returns whether the file is there.
    pub(crate) async fn copy(&self, path: &Path) -> Result<bool> {
        let within = path.prefix_match(&self.table_dir).into_iter().flatten();
        let target = self.dir.parts().chain(within).collect();
        match self.storage.store().copy(path, &target).await {
            Ok(()) => Ok(true),
            Err(object_store::Error::NotFound { .. }) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Moves the file, if it is there.
    pub(crate) async fn take(&self, path: &Path) -> Result<()> {
        if !self.copy(path).await? {
            return Ok(());
        }
        self.storage.delete([path.clone()]).await?;
        let parent = path.parent().unwrap_or_default();
        Ok(self.storage.sync_dir(&parent).await?)
    }

    pub(crate) async fn take_dir(&self, dir: &Path) -> Result<()> {
        for file in self.storage.list(dir).await? {
            self.take(&file.location).await?;
        }
        Ok(())
    }
}

/// Mends those of `faults` that can be. No server may be running the table. A repair that is
/// cut off leaves faults for the next check, and loses no more than it would have.
pub async fn repair(storage: &Storage, name: &TableName, faults: &[Fault]) -> Result<()> {
    let table_dir = storage.table_dir(name);
    let time = humantime::format_rfc3339_millis(SystemTime::now());
    let time = time.to_string().replace(':', "");
    let aside = Aside {
        storage,
        dir: table_dir.clone().join(SET_ASIDE_DIR).join(time),
        table_dir,
    };
    for (_, remedy) in faults.iter().filter_map(|fault| fault.remedy.as_ref()) {
        storage.forget_cached();
        Box::pin(apply(remedy, name, &aside)).await?;
    }
    Ok(())
}

async fn apply(remedy: &Remedy, name: &TableName, aside: &Aside<'_>) -> Result<()> {
    let open = async || {
        let table = Table::peek(aside.storage, name).await?;
        table.ok_or(Error::NotFound)
    };
    match remedy {
        Remedy::GoBack(manifest) => aside.take(manifest).await,
        Remedy::ShardManifest(id, base) => mend_shard_manifest(aside, *id, base).await,
        Remedy::Shard(id, remedy) => {
            let table = open().await?;
            let shard = table.shards().iter().find(|shard| shard.id() == *id);
            mend_shard(&table, shard.ok_or(Error::NotFound)?, remedy, aside).await
        }
        Remedy::ClearNewerFlag => newer_lance::clear_flag(aside).await,
        Remedy::MergeAgain(survivors) => {
            let table = open().await?;
            for shard in table.shards() {
                if let Some((_, found)) = survivors.iter().find(|(id, _)| *id == shard.id()) {
                    list_again(shard, found).await?;
                }
                let lost =
                    table.base().merged(shard.id()).next()..shard.manifest().oldest_generation();
                set_generations_aside(shard, aside, |number| lost.contains(&number)).await?;
            }
            accept_restore(&table).await
        }
        Remedy::DropFragment(fragment) => {
            let table = open().await?;
            let base = table.base();
            if !base.dataset().fragments().contains(fragment) {
                return Err(Error::CommitLost);
            }
            // Sets the fragment's undamaged files aside too, or garbage collection would delete them.
            let mut files = data_paths(fragment, table.dir());
            files.extend(deletion_paths(fragment, table.dir()));
            for file in files {
                aside.take(&file).await?;
            }
            let operation = Operation::Delete {
                updated_fragments: Vec::new(),
                deleted_fragment_ids: vec![fragment.id],
                predicate: "a damaged fragment".into(),
            };
            let lock = CommitLock::acquire(&table).await;
            lock.commit(&base, operation).await.map(drop)
        }
    }
}
