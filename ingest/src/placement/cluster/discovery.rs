//! Keeps a node's catalog in step with the membership, and with the tables that others create and drop.

use std::time::Duration;

use memwal_storage::ChangeNotifications;
use tokio::time::{Instant, sleep, timeout};

use super::Cluster;
use crate::{Catalog, Result};

const INTERVAL: Duration = Duration::from_secs(1);
/// A table is found after this long even if its creator died before it could post a notification.
const MAX_SCAN_INTERVAL: Duration = Duration::from_secs(60);

/// Runs for as long as the node serves.
pub(super) async fn run(catalog: &Catalog, cluster: &dyn Cluster) {
    let notifications = ChangeNotifications::new(catalog.storage());
    let mut membership = cluster.membership();
    let (mut known, mut scan_at) = (None, Instant::now());
    loop {
        catalog.reassign(&catalog.moved_tables()).await;
        match notifications.read().await {
            Ok(None) => drop(notifications.post().await),
            Ok(latest) => {
                let is_notified = latest != known;
                let is_due = is_notified || Instant::now() >= scan_at;
                if is_due && scan(catalog, cluster, is_notified).await.is_ok() {
                    (known, scan_at) = (latest, Instant::now() + MAX_SCAN_INTERVAL);
                }
            }
            Err(error) => tracing::debug!(%error, "could not read the notifications"),
        }
        if membership.has_changed().is_err() {
            sleep(INTERVAL).await;
        } else if timeout(INTERVAL, membership.changed()).await.is_ok() {
            // The membership changed: a node may have died before it could post a notification.
            scan_at = Instant::now();
        }
    }
}

/// Opens new tables and completes abandoned drops. After a notification, it also reloads stopped tables
/// and has the running ones look for requests to optimize.
async fn scan(catalog: &Catalog, cluster: &dyn Cluster, is_notified: bool) -> Result<()> {
    let mut names = catalog.storage().table_names().await?;
    names.retain(|name| catalog.slot(name).is_none());
    catalog.reassign(&names).await;
    let membership = cluster.membership().borrow().clone();
    for name in &names {
        if catalog.slot(name).is_none() && !membership.leased.contains_key(name) {
            catalog.finish_drop(name).await?;
        }
    }
    if !is_notified {
        return Ok(());
    }
    for (name, slot) in catalog.tables() {
        match slot {
            Ok(table) if table.table().check_running().is_ok() => table.look_for_requests(),
            _ => catalog.reload(&name).await?,
        }
    }
    Ok(())
}
