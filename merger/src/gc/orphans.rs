//! Orphan files: those of ours that no version names, left by a crash or an indeterminate commit.
//!
//! The process that wrote them may still be running, or be paused. But a merge commits only as the direct
//! successor of the version that it planned on, and a job only if no sweep has begun since it started.
//! Beginning a sweep makes a fence commit, so after that no candidate listed before it can be committed.

use std::collections::HashSet;

use lance_table::io::manifest::read_manifest_indexes;
use memwal_table::{CommitLock, Result, Table, TableFile, gc, manifests};

/// Must not run beside a job of this process.
pub(crate) async fn run(table: &Table) -> Result<()> {
    let lock = CommitLock::acquire(table).await;
    let intended = gc::intended_files(table).await?;
    let mut candidates = gc::marked_files(table).await?;
    drop(lock);
    table.check_owner().await?;
    gc::delete_half_written(table, &intended).await?;
    if !table.base().dataset().list_branches().await?.is_empty() {
        // A branch can need files of versions that are gone. Lance's own rule knows which.
        return gc::settle_files(table, [].iter(), &intended).await;
    }

    candidates.extend(intended.iter().cloned());
    let checked = mark_reachable(table, &mut candidates, 0).await?;
    if !candidates.is_empty() {
        gc::begin_sweep(table).await?;
        mark_reachable(table, &mut candidates, checked).await?;
    }
    gc::settle_files(table, candidates.iter(), &intended).await
}

/// Removes from `candidates` the files of every version after `after`. Returns the latest.
async fn mark_reachable(
    table: &Table,
    candidates: &mut HashSet<TableFile>,
    after: u64,
) -> Result<u64> {
    let base = table.refresh().await?;
    let store = base.dataset().object_store(None).await?;
    let versions = manifests(table.storage(), table.dir()).await?;
    for version in versions.into_keys().rev() {
        if version <= after || candidates.is_empty() {
            break;
        }
        let dataset = base.dataset().checkout_version(version).await?;
        // `load_indices` would leave out those that this Lance is too old to use.
        let indexes =
            read_manifest_indexes(&store, dataset.manifest_location(), dataset.manifest()).await?;
        let needed = TableFile::of_version(dataset.manifest(), &indexes);
        candidates.retain(|file| !needed.contains(file));
    }
    Ok(base.version())
}
