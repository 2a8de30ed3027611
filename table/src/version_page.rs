//! Lists the versions of the base table, a page at a time.

use std::future::ready;
use std::time::SystemTime;

use futures::{StreamExt, TryStreamExt, stream};
use lance_table::io::manifest::read_manifest;

use crate::{Base, Result};

const MANIFESTS_AT_ONCE: usize = 8;

/// Which versions to list. Each costs a read of its manifest.
#[derive(Clone, Copy, Debug, Default)]
pub struct VersionPage {
    pub newest_first: bool,
    /// The last version of the page before.
    pub beyond: Option<u64>,
    pub limit: Option<usize>,
}

impl VersionPage {
    /// Those of the table, or of the branch that `base` is on, each with the time of its commit.
    pub async fn read(self, base: &Base) -> Result<Vec<(u64, SystemTime)>> {
        let dataset = base.dataset();
        let mut versions: Vec<_> = dataset
            .version_refs()
            .await?
            .iter()
            .map(|stored| stored.version)
            .collect();
        if self.newest_first {
            versions.reverse();
        }
        if let Some(beyond) = self.beyond {
            versions
                .retain(|version| *version != beyond && (*version < beyond) == self.newest_first);
        }
        let (store, dir) = (
            &dataset.object_store(None).await?,
            &dataset.branch_location().path,
        );
        let naming = dataset.manifest_location().naming_scheme;
        let read = |version| async move {
            match read_manifest(store, &naming.manifest_path(dir, version), None).await {
                Ok(manifest) => Ok(Some((version, manifest.timestamp().into()))),
                // It has expired since the listing.
                Err(error) if error.is_not_found() => Ok(None),
                Err(error) => Err(error.into()),
            }
        };
        let limit = self.limit.unwrap_or(usize::MAX);
        let found = stream::iter(versions)
            .map(read)
            .buffered(limit.clamp(1, MANIFESTS_AT_ONCE));
        found
            .try_filter_map(|found| ready(Ok(found)))
            .take(limit)
            .try_collect()
            .await
    }
}
