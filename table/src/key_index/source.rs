//! Identifies the keys of a fragment, so that what is known of them outlasts deletions and backfills.

use lance::dataset::fragment::FileFragment;
use lance_table::format::{DataFile, Fragment};
use xxhash_rust::xxh3::Xxh3;

use crate::dataset::top_level_field;
use crate::{Base, Error, Result};

/// A fragment of one version of the base table.
#[derive(Clone, Copy, Debug)]
pub(super) struct KeySource {
    pub(super) fragment: u64,
    /// A hash of the names of the files that hold its key columns. Data files never change, so two
    /// fragments with one identity have the same key in each row. Key files store it, so it must not change.
    pub(super) identity: u128,
    /// Deleted ones too.
    pub(super) rows: usize,
}

impl KeySource {
    pub(super) fn all(base: &Base) -> Vec<Self> {
        let (dataset, key) = (base.dataset(), &base.settings().key);
        let fields = key
            .iter()
            .map(|name| top_level_field(dataset.schema(), name));
        let ids: Vec<_> = fields.flatten().map(|field| field.id).collect();
        let of = |fragment: &Fragment| Self {
            fragment: fragment.id,
            identity: identity(fragment, &ids),
            rows: fragment.physical_rows.unwrap_or(0),
        };
        dataset.fragments().iter().map(of).collect()
    }

    pub(super) fn open(&self, base: &Base) -> Result<FileFragment> {
        open_fragment(base, self.fragment)
    }
}

pub(super) fn open_fragment(base: &Base, id: u64) -> Result<FileFragment> {
    let fragment = base.dataset().get_fragment(id as usize);
    fragment.ok_or_else(|| Error::Storage(format!("fragment {id} is not in the table").into()))
}

fn identity(fragment: &Fragment, key_field_ids: &[i32]) -> u128 {
    let mut hash = Xxh3::new();
    hash.update(&fragment.id.to_le_bytes());
    for id in key_field_ids {
        hash.update(&id.to_le_bytes());
        let has_column = |file: &&DataFile| file.fields.contains(id);
        let overlays = fragment.overlays.iter().map(|overlay| &overlay.data_file);
        for file in fragment.files.iter().chain(overlays).filter(has_column) {
            hash.update(file.path.as_bytes());
        }
    }
    hash.digest128()
}
