//! Key files for a process that does not maintain the table.
//!
//! The maintainer writes key files only when its own key index outgrows memory. A process with a smaller
//! budget would scan fragments for every lookup, so after a wait it writes the missing files itself.

use std::sync::Arc;
use std::time::Duration;

use memwal_table::{KeyFileUpkeep, KeyIndex, Result, Table};
use tokio::time::sleep;

use crate::count_failure;

/// A maintainer that is writing key files adds one in less time than this.
const MAX_WAIT: Duration = Duration::from_secs(3);

/// Returns when the table stops.
pub async fn stand_in_for_key_files(table: Arc<Table>, index: Arc<KeyIndex>) {
    let upkeep = KeyFileUpkeep::new(index);
    let work = async {
        let mut awaited = None;
        loop {
            sleep(MAX_WAIT).await;
            if let Err(error) = Box::pin(step(&table, &upkeep, &mut awaited)).await
                && table.check_running().is_ok()
            {
                count_failure(&table, "key file writing", &error);
            }
        }
    };
    tokio::select! {
        () = work => {}
        _ = table.stopped() => {}
    }
}

/// `awaited` is the listing that had gaps at the last step.
async fn step(table: &Table, upkeep: &KeyFileUpkeep, awaited: &mut Option<u64>) -> Result<()> {
    let before = std::mem::replace(awaited, upkeep.listing_with_gaps().await?);
    if before.is_some() && before == *awaited {
        let base = table.refresh().await?;
        upkeep.write_files(&base).await?;
        upkeep.merge_files(&base, false).await?;
    }
    Ok(())
}
