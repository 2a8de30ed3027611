//! Stores which large fragments have all their vectors, so that a start need not read them again.
//!
//! A fragment is named by a digest of its cells, so an outdated or damaged file only causes more reading.

use std::collections::BTreeSet;

use lance_table::format::Fragment;
use memwal_table::{Base, EmbeddedColumn, Result, Table};
use object_store::path::Path;
use xxhash_rust::xxh3::xxh3_128;

use super::progress::{Cells, Progress};

const DIR: &str = "_memwal_embedded";
/// Most merges make a smaller fragment, which is not worth a write.
const MIN_ROWS: usize = 16_384;

type Digest = [u8; 16];

pub(super) struct Checkpoint {
    path: Path,
    stored: BTreeSet<Digest>,
}

impl Checkpoint {
    /// Notes the complete fragments in `progress`.
    pub(super) async fn load(
        table: &Table,
        column: &EmbeddedColumn,
        progress: &Progress,
    ) -> Result<Self> {
        let name = format!("{:032x}", xxh3_128(column.name().as_bytes()));
        let path = table.dir().clone().join(DIR).join(name);
        let bytes = table.storage().read(&path).await?.unwrap_or_default();
        let stored: BTreeSet<Digest> = bytes.as_chunks().0.iter().copied().collect();
        let base = table.base();
        for fragment in base.dataset().fragments().iter() {
            if digest(&base, fragment, column).is_some_and(|digest| stored.contains(&digest)) {
                progress.note_scan(fragment, column, 0);
            }
        }
        Ok(Self { path, stored })
    }

    pub(super) async fn store(
        &mut self,
        table: &Table,
        column: &EmbeddedColumn,
        progress: &Progress,
    ) -> Result<()> {
        let (base, mut complete) = (table.base(), BTreeSet::new());
        for fragment in base.dataset().fragments().iter() {
            if let Some(digest) = digest(&base, fragment, column)
                && progress.is_complete(fragment, column)
            {
                complete.insert(digest);
            }
        }
        if !complete.is_subset(&self.stored) {
            table.check_owner().await?;
            table
                .storage()
                .write(&self.path, complete.iter().flatten().copied().collect())
                .await?;
            self.stored = complete;
        }
        Ok(())
    }
}

/// `None` for a small fragment. A restore can revive rows that have no vector, and changes the state's id.
fn digest(base: &Base, fragment: &Fragment, column: &EmbeddedColumn) -> Option<Digest> {
    fragment.physical_rows.filter(|rows| *rows >= MIN_ROWS)?;
    let named =
        serde_json::to_vec(&(base.settings().state_id(), Cells::of(fragment, column))).ok()?;
    Some(xxh3_128(&named).to_le_bytes())
}
