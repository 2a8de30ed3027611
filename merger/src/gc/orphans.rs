//! Files of ours that no version names: those of work that crashed, or whose commit was in doubt.
//!
//! Their process may be alive, or only paused. But a merge commits only as the successor of the version
//! that it had before it wrote a file, and a job only if no sweep has begun since it did. So once
//! ours has begun, none of the files listed before can ever land.

use std::collections::HashSet;

use lance_table::io::manifest::read_manifest_indexes;
use memwal_table::{Result, Table, TableFile, manifests};

/// Must not run beside a job of this process.
pub(crate) async fn run(table: &Table) -> Result<()> {
    let turn = table.turn().await;
    let (claimed, mut suspects) = (table.claimed_files().await?, table.marked_files().await?);
    drop(turn);
    table.check_owner().await?;
    table.delete_half_written(&claimed).await?;
    if !table.base().dataset().list_branches().await?.is_empty() {
        // A branch can need files of versions that are gone. Lance's own rule knows which.
        return table.settle_files([].iter(), &claimed).await;
    }

    suspects.extend(claimed.iter().cloned());
    let checked = acquit(table, &mut suspects, 0).await?;
    if !suspects.is_empty() {
        table.begin_sweep().await?;
        acquit(table, &mut suspects, checked).await?;
    }
    table.settle_files(suspects.iter(), &claimed).await
}

/// Removes from `suspects` the files of every version after `after`. Returns the latest.
async fn acquit(table: &Table, suspects: &mut HashSet<TableFile>, after: u64) -> Result<u64> {
    let base = table.refresh().await?;
    let store = base.dataset().object_store(None).await?;
    let versions = manifests(table.storage(), table.dir()).await?;
    for version in versions
        .into_keys()
        .rev()
        .take_while(|version| *version > after)
    {
        if suspects.is_empty() {
            break;
        }
        let dataset = base.dataset().checkout_version(version).await?;
        // `load_indices` would leave out those that this Lance is too old to use.
        let indexes =
            read_manifest_indexes(&store, dataset.manifest_location(), dataset.manifest()).await?;
        let needed = TableFile::of_version(dataset.manifest(), &indexes);
        suspects.retain(|file| !needed.contains(file));
    }
    Ok(base.version())
}
