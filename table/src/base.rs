//! One version of the base table.

use std::sync::Arc;

use arrow::datatypes::{Field, FieldRef};
use lance::Dataset;
use lance::dataset::mem_wal::DatasetMemWalExt;
use lance::dataset::transaction::Operation;
use lance::index::DatasetIndexExt;
use lance_table::format::{Fragment, IndexMetadata};
use lance_table::system_index::mem_wal::MemWalIndexDetails;
use memwal_schema::{Definition, SETTINGS_KEY, Settings};

use crate::commit::progress::Progress;
use crate::dataset::top_level_field;
use crate::gc::own_files::is_own_transaction;
use crate::{Error, Expiries, Generation, Indexes, Layout, Result, ShardId};

/// In the table's config: an id of the last overwrite, which numbered the fields anew.
pub(crate) const OVERWRITE_KEY: &str = "memwal.overwrite";

/// A version of the base table, with what memwal keeps in it.
#[derive(Debug)]
pub struct Base {
    dataset: Arc<Dataset>,
    settings: Settings,
    layout: Arc<Layout>,
    progress: Progress,
    mem_wal_index: Option<MemWalIndexDetails>,
    indexes: Arc<Vec<IndexMetadata>>,
}

impl Base {
    /// Reuses the layout of `previous` if the schema is the same, so that writers can compare layouts by
    /// pointer.
    pub(crate) async fn new(dataset: Dataset, previous: Option<&Self>) -> Result<Self> {
        let settings = stored_settings(&dataset)?;
        let mem_wal_index = dataset.mem_wal_index_details().await?;
        if let (Some(previous), Some(now)) = (previous, &settings)
            && previous.settings.id != now.id
        {
            return Err(Error::Fenced("it was dropped and created again".into()));
        }
        let progress = Progress::read(dataset.manifest(), mem_wal_index.as_ref())?;
        let (Some(settings), Some(progress)) = (settings, progress) else {
            return Err(Error::Damaged(format!(
                "version {} was restored to before memwal took it on; restart the server and PUT \
                 the table's definition to go on from it",
                dataset.version_id()
            )));
        };
        if previous.is_some_and(|previous| {
            previous.settings.sharding_epoch != settings.sharding_epoch
                && previous.version() < dataset.version_id()
        }) {
            let made = dataset
                .read_transaction()
                .await?
                .filter(|made| !is_own_transaction(&made.uuid));
            return Err(match made.map(|made| made.operation) {
                Some(Operation::Restore { version }) => Error::Damaged(format!(
                    "it was restored to version {version}, from before an overwrite or a change of \
                     its key or shards; resume it to go on from there"
                )),
                _ => Error::Fenced(
                    "it was overwritten or restored, or its key or its number of shards was changed".into(),
                ),
            });
        }
        let layout = match previous {
            Some(same) if same.dataset.schema() == dataset.schema() => same.layout.clone(),
            _ => Layout::new(dataset.schema(), &settings.key)?.into(),
        };
        Ok(Self {
            indexes: dataset.load_indices().await?,
            dataset: dataset.into(),
            settings,
            layout,
            progress,
            mem_wal_index,
        })
    }

    /// An earlier version, which may be from before memwal took the table on. It borrows our settings
    /// and our merge progress, because it is read without any generation. One that lacks our key
    /// columns is from before an overwrite, and is read as a table without a key.
    pub(crate) async fn earlier(&self, dataset: Dataset) -> Result<Self> {
        let mut settings = self.settings.clone();
        let has_column = |name: &String| top_level_field(dataset.schema(), name).is_some();
        if !settings.key.iter().all(has_column) {
            settings.key.clear();
        }
        // The columns that the settings name may have been renamed since, and then have the same field ids.
        let overwrite = |dataset: &Dataset| dataset.manifest().config.get(OVERWRITE_KEY).cloned();
        let has_our_ids = overwrite(&dataset) == overwrite(&self.dataset);
        let name_then = |name: &String| {
            let now = top_level_field(self.dataset.schema(), name)
                .filter(|_| has_our_ids && !has_column(name));
            let then = now.and_then(|now| dataset.schema().field_by_id(now.id));
            then.map_or(name, |then| &then.name).clone()
        };
        if let Some(expiry) = &mut settings.expiry {
            expiry.column = name_then(&expiry.column);
        }
        for (name, mut embed) in std::mem::take(&mut settings.embedded) {
            embed.from = name_then(&embed.from);
            settings.embedded.insert(name_then(&name), embed);
        }
        Ok(Self {
            layout: Layout::new(dataset.schema(), &settings.key)?.into(),
            indexes: dataset.load_indices().await?,
            dataset: dataset.into(),
            settings,
            progress: self.progress.clone(),
            mem_wal_index: None,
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

    pub fn column(&self, name: &str) -> Result<&Field> {
        let found = self.layout().columns().field_with_name(name);
        found.map_err(|_| Error::NoSuchColumn(name.into()))
    }

    /// The sequence column, if the table has one. Fails if another program has dropped it.
    pub fn sequence(&self) -> Result<Option<&FieldRef>> {
        let Some(name) = &self.settings.sequence else {
            return Ok(None);
        };
        let gone = || format!("the sequence column `{name}` is gone; add it again");
        match self.layout.columns().fields().find(name) {
            Some((_, field)) => Ok(Some(field)),
            None => Err(Error::Conflict(gone())),
        }
    }

    /// The last generation of `shard` that this version holds.
    pub fn merged(&self, shard: ShardId) -> Generation {
        self.progress.merged(shard)
    }

    /// Whether a restore has removed the rows of that generation.
    pub fn is_undone(&self, shard: ShardId, generation: Generation) -> bool {
        self.progress.is_undone(shard, generation)
    }

    pub fn expiries(&self) -> &Expiries {
        &self.progress.expiries
    }

    /// The highest number of a backfill that this version holds, or 0.
    pub fn last_backfill(&self) -> u64 {
        self.progress.last_backfill()
    }

    /// False if a restore has undone the backfill with this number.
    pub fn has_backfill(&self, number: u64) -> bool {
        self.progress.has_backfill(number)
    }

    pub(crate) fn progress(&self) -> &Progress {
        &self.progress
    }

    pub(crate) fn mem_wal_index(&self) -> Option<&MemWalIndexDetails> {
        self.mem_wal_index.as_ref()
    }

    pub fn has_mem_wal_index(&self) -> bool {
        self.mem_wal_index.is_some()
    }

    /// Every segment of every index, Lance's internal ones too.
    pub fn index_metadata(&self) -> &[IndexMetadata] {
        &self.indexes
    }

    pub fn indexes(&self) -> Indexes<'_> {
        Indexes(self)
    }

    pub fn rows(&self) -> usize {
        self.rows_in(|_| true)
    }

    /// What a row takes in the data files, on average.
    pub fn row_bytes(&self) -> usize {
        let bytes: u64 = self
            .dataset()
            .fragments()
            .iter()
            .map(crate::file_bytes)
            .sum();
        bytes as usize / self.rows().max(1)
    }

    /// The live rows of the fragments that `chosen` picks.
    pub fn rows_in(&self, chosen: impl Fn(&Fragment) -> bool) -> usize {
        let fragments = self.dataset.fragments().iter();
        let fragments = fragments.filter(|fragment| chosen(fragment));
        fragments.filter_map(Fragment::num_rows).sum()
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
        definition.mem_wal_index = Some(self.has_mem_wal_index());
        definition = definition.with_columns(self.layout.columns());
        for column in &mut definition.columns {
            column.embed = self.settings.embedded.get(&column.name).cloned().map(Some);
        }
        definition
    }
}

/// `None` for a Lance table that memwal has not taken on.
pub(crate) fn stored_settings(dataset: &Dataset) -> Result<Option<Settings>> {
    let Some(text) = dataset.manifest().config.get(SETTINGS_KEY) else {
        return Ok(None);
    };
    let mut settings = Settings::decode(text)?;
    settings.follow_rename(|id| Some(dataset.schema().field_by_id(id)?.name.clone()));
    Ok(Some(settings))
}
