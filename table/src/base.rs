//! One version of the base table.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::FieldRef;
use lance::Dataset;
use lance::dataset::mem_wal::DatasetMemWalExt;
use lance::index::DatasetIndexExt;
use lance_table::format::IndexMetadata;

use crate::settings::SETTINGS_KEY;
use crate::{Definition, Error, Generation, Layout, Result, Settings, ShardId};

/// A version of the base table, with what memwal keeps in it.
#[derive(Debug)]
pub struct Base {
    dataset: Arc<Dataset>,
    settings: Settings,
    layout: Arc<Layout>,
    merged: HashMap<ShardId, Generation>,
    indexes: Arc<Vec<IndexMetadata>>,
}

impl Base {
    /// `previous` lends its layout if the schema is the same, which lets writers compare layouts
    /// by address.
    pub(crate) async fn new(dataset: Dataset, previous: Option<&Self>) -> Result<Self> {
        let details = dataset.mem_wal_index_details().await?;
        let (Some(settings), Some(details)) = (stored_settings(&dataset)?, details) else {
            return Err(Error::Damaged(format!(
                "version {} was overwritten, or restored to before memwal took it on; restart \
                 the server and PUT the table's definition to go on from it",
                dataset.version_id()
            )));
        };
        if previous.is_some_and(|previous| previous.settings.id != settings.id) {
            return Err(Error::Fenced("it was dropped and created again".into()));
        }
        if previous.is_some_and(|previous| {
            previous.settings.era != settings.era && previous.version() < dataset.version_id()
        }) {
            return Err(Error::Fenced(
                "its key or its number of shards was changed".into(),
            ));
        }
        let layout = match previous {
            Some(same) if same.dataset.schema() == dataset.schema() => same.layout.clone(),
            _ => Layout::new(dataset.schema(), &settings.key)?.into(),
        };
        let progress = details.compacted_sstables.iter();
        let merged = progress.map(|done| (ShardId(done.shard_id), Generation(done.generation)));
        Ok(Self {
            indexes: dataset.load_indices().await?,
            dataset: dataset.into(),
            settings,
            layout,
            merged: merged.collect(),
        })
    }

    /// An earlier version, which may be from before memwal took the table on. It borrows our settings
    /// and our merge progress, because it is read without any generation.
    pub(crate) async fn earlier(&self, dataset: Dataset) -> Result<Self> {
        let layout = Layout::new(dataset.schema(), &self.settings.key);
        Ok(Self {
            layout: layout
                .map_err(|error| Error::Conflict(format!("in that version, {error}")))?
                .into(),
            indexes: dataset.load_indices().await?,
            dataset: dataset.into(),
            settings: self.settings.clone(),
            merged: self.merged.clone(),
        })
    }

    pub fn dataset(&self) -> &Arc<Dataset> {
        &self.dataset
    }

    pub fn version(&self) -> u64 {
        self.dataset.version_id()
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    /// The sequence column, if the table has one. Fails if another program has dropped it.
    pub fn sequence(&self) -> Result<Option<&FieldRef>> {
        let find = |name: &String| {
            let found = self
                .layout
                .columns()
                .fields()
                .find(name)
                .map(|(_, field)| field);
            found.ok_or_else(|| {
                Error::Conflict(format!(
                    "the sequence column `{name}` is gone; add it again"
                ))
            })
        };
        self.settings.sequence.as_ref().map(find).transpose()
    }

    /// The last generation of `shard` that this version holds.
    pub fn merged(&self, shard: ShardId) -> Generation {
        self.merged.get(&shard).copied().unwrap_or_default()
    }

    /// Every segment of every index, Lance's internal ones too.
    pub fn index_metadata(&self) -> &[IndexMetadata] {
        &self.indexes
    }

    pub fn rows(&self) -> usize {
        self.rows_in(|_| true)
    }

    pub fn fragments(&self) -> usize {
        self.dataset.count_fragments()
    }

    pub fn has_stable_row_ids(&self) -> bool {
        self.dataset.manifest().uses_stable_row_ids()
    }

    /// The definition in full, with every default spelled out.
    pub fn definition(&self) -> Definition {
        let mut definition = self.settings.definition();
        definition.stable_row_ids = Some(self.has_stable_row_ids());
        definition.with_columns(self.layout.columns())
    }
}

/// `None` for a Lance table that memwal has not taken on.
pub(crate) fn stored_settings(dataset: &Dataset) -> Result<Option<Settings>> {
    let mut settings = stored_text(dataset)
        .map(|text| Settings::decode(text))
        .transpose()?;
    settings
        .iter_mut()
        .for_each(|settings| settings.follow_rename(dataset.schema()));
    Ok(settings)
}

pub(crate) fn stored_text(dataset: &Dataset) -> Option<&String> {
    dataset.manifest().config.get(SETTINGS_KEY)
}
