//! Old versions of the base table. Lance deletes them, with the files that only they name, and deletes
//! files that no version names once they are seven days old.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant, SystemTime};

use lance::dataset::cleanup::CleanupPolicy;
use memwal_table::gc::PastStates;
use memwal_table::{Base, Error, Result, Table, manifests, root_version};
use object_store::ObjectMeta;

use crate::Effort;

#[derive(Default)]
pub(crate) struct Retention {
    began_at: Option<Instant>,
}

impl Retention {
    /// Lance reads every version to delete any. With a pause of a tenth of `retain` between rounds, each
    /// is read about ten times in its life, however long that is.
    pub(crate) async fn run(
        &mut self,
        table: &Table,
        grace: Duration,
        effort: Effort,
    ) -> Result<()> {
        let pause = table.base().settings().retain().unwrap_or_default() / 10;
        if effort == Effort::Thorough || self.began_at.is_none_or(|at| at.elapsed() >= pause) {
            let began_at = Instant::now();
            delete_unretained(table, grace).await?;
            self.began_at = Some(began_at);
        }
        Ok(())
    }
}

/// A version's retention starts when its successor is committed, since until then readers still open it.
async fn delete_unretained(table: &Table, grace: Duration) -> Result<()> {
    let base = table.refresh().await?;
    let Some(keep_for) = base.settings().retain().map(|retain| retain.max(grace)) else {
        return Ok(());
    };
    let versions = manifests(table.storage(), table.dir()).await?;
    let is_old = |manifest: &ObjectMeta| {
        let age = SystemTime::from(manifest.last_modified).elapsed();
        age.is_ok_and(|age| age >= keep_for)
    };
    let last_old = versions.iter().rfind(|(_, manifest)| is_old(manifest));
    let last_old = last_old.map_or(0, |(version, _)| *version);
    delete_older(table, &base, &versions, last_old)
        .await
        .map(drop)
}

/// Deletes the versions before `first` that no tag or branch keeps. False if some stay because they are in use.
pub(crate) async fn delete_versions_before(table: &Table, first: u64) -> Result<bool> {
    let base = table.refresh().await?;
    delete_older(
        table,
        &base,
        &manifests(table.storage(), table.dir()).await?,
        first,
    )
    .await
}

async fn delete_older(
    table: &Table,
    base: &Base,
    versions: &BTreeMap<u64, ObjectMeta>,
    first: u64,
) -> Result<bool> {
    // Whatever reads or plans in this process holds its version, and later ones may rebase on it.
    let _no_checkout = table.lock_old_versions().await;
    let first_kept = table
        .in_use()
        .iter()
        .map(|held| held.version())
        .fold(first, u64::min);

    let older = versions.range(..first_kept);
    let mut expired: HashSet<_> = older.map(|(version, _)| *version).collect();
    if expired.is_empty() {
        return Ok(first_kept == first);
    }
    let tags = base.dataset().tags().list().await?;
    for tag in tags.values().filter(|tag| tag.branch.is_none()) {
        expired.remove(&tag.version);
    }
    // Lance knows a branch's files by the table's URI, and we open it under another. So the
    // version that a branch starts from stays, and keeps them.
    for (name, branch) in base.dataset().list_branches().await? {
        let root = root_version(&branch);
        if !versions.contains_key(&root) {
            return Err(Error::Conflict(format!(
                "branch `{name}` starts from version {root}, which is gone, so old versions must be deleted with Lance itself"
            )));
        }
        expired.remove(&root);
    }
    if expired.is_empty() {
        return Ok(first_kept == first);
    }
    let past_states = PastStates::find(table, &expired, versions.keys().copied()).await?;
    let policy = CleanupPolicy {
        versions: Some(expired),
        error_if_tagged_old_versions: false,
        ..CleanupPolicy::default()
    };
    base.dataset().cleanup_with_policy(policy).await?;
    past_states.delete(table).await?;
    Ok(first_kept == first)
}
