//! Creating a table, and taking on a Lance table that is already there.
//!
//! Both end with two commits: one stores the settings, the next adds the MemWAL index. Opening a
//! table makes the second if a crash came between them.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt, stream};
use lance::Dataset;
use lance::dataset::mem_wal::DatasetMemWalExt;
use lance::dataset::transaction::{Operation, Transaction, UpdateMap};
use lance::dataset::{ColumnAlteration, CommitBuilder};
use lance::index::DatasetIndexExt;
use lance_file::version::ConcreteFileVersion;
use lance_table::format::pb;
use lance_table::system_index::mem_wal::{
    CompactedSsTable, MEM_WAL_INDEX_NAME, MemWalIndexDetails, new_mem_wal_index_meta,
};
use object_store::path::Path;
use prost::Message;

use crate::alter::{declared_changes, settings_update};
use crate::base::stored_settings;
use crate::commit::commit_successor;
use crate::reshard::finish_resharding;
use crate::schema::{key_markers, validate};
use crate::settings::SETTINGS_KEY;
use crate::shard::{SHARDS_AT_ONCE, bucket_count, sharding_spec, shards_on_disk};
use crate::{Definition, Error, Result, Settings, Shard, ShardId, Storage, Table, TableName, drop};

impl Table {
    /// Creates the table, or takes on the Lance table of that name without rewriting it.
    pub fn create<'a>(
        storage: &'a Storage,
        name: &'a TableName,
        definition: &'a Definition,
    ) -> BoxFuture<'a, Result<Self>> {
        Box::pin(async move {
            drop::finish_if_begun(storage, name).await?;
            let dir = storage.table_dir(name);
            match storage.open_dataset(&dir).await? {
                Some(dataset) => take_on(storage, &dir, dataset, definition).await?,
                None => create_empty(storage, &dir, definition).await?,
            }
            let table = Self::open(storage, name).await?.ok_or(Error::NotFound)?;
            table.alter(definition).await?;
            Ok(table)
        })
    }

    /// Fails if `definition` asks for an index on a column that neither it nor the table has.
    pub async fn check_index_columns(
        storage: &Storage,
        name: &TableName,
        definition: &Definition,
    ) -> Result<()> {
        let is_declared = |column: &String| {
            definition
                .columns
                .iter()
                .any(|declared| &declared.name == column)
        };
        for index in definition
            .indexes
            .iter()
            .flatten()
            .filter(|index| !is_declared(&index.column))
        {
            let dataset = storage.open_dataset(&storage.table_dir(name)).await?;
            if !dataset.is_some_and(|dataset| {
                dataset
                    .schema()
                    .fields
                    .iter()
                    .any(|field| field.name == index.column)
            }) {
                return Err(Error::Invalid(format!(
                    "there is no column `{}` to index",
                    index.column
                )));
            }
        }
        Ok(())
    }

    /// Whether there is a Lance table of this name that memwal has not taken on.
    pub async fn is_unmanaged(storage: &Storage, name: &TableName) -> Result<bool> {
        match storage.open_dataset(&storage.table_dir(name)).await? {
            Some(dataset) => Ok(stored_settings(&dataset)?.is_none()),
            None => Ok(false),
        }
    }
}

async fn create_empty(storage: &Storage, dir: &Path, definition: &Definition) -> Result<()> {
    let settings = Settings::new(definition)?;
    let declared = definition.whole_schema()?;
    let mut fields: Vec<Field> = Vec::new();
    for (field, column) in declared.fields().iter().zip(&definition.columns) {
        let mut field = field.as_ref().clone();
        if let Some(index) = settings.key.iter().position(|name| name == field.name()) {
            if column.nullable == Some(true) {
                let name = field.name();
                return Err(Error::Invalid(format!(
                    "key column `{name}` cannot be nullable"
                )));
            }
            field.set_nullable(false);
            field.metadata_mut().extend(key_markers(index));
        }
        fields.push(field);
    }
    let operation = Operation::Overwrite {
        fragments: Vec::new(),
        schema: (&Schema::new(fields)).try_into()?,
        config_upsert_values: Some([(SETTINGS_KEY.into(), settings.encode()?)].into()),
        initial_bases: None,
    };
    // With no retries, an overwrite of version 0 cannot replace a table that appeared meanwhile.
    CommitBuilder::new(storage.uri(dir)?.as_str())
        .with_store_params(storage.params())
        .with_session(storage.session())
        .use_stable_row_ids(definition.stable_row_ids.unwrap_or(false))
        .with_max_retries(0)
        .execute(Transaction::new(0, operation, None))
        .await?;
    Ok(())
}

async fn take_on(
    storage: &Storage,
    dir: &Path,
    mut dataset: Dataset,
    definition: &Definition,
) -> Result<()> {
    if stored_settings(&dataset)?.is_some() {
        return Ok(());
    }
    if dataset.manifest().data_storage_format.version == ConcreteFileVersion::V1 {
        return Err(Error::Conflict(
            "it has Lance's legacy file format; rewrite it first".into(),
        ));
    }
    refuse_newer_layout(storage, dir, &dataset).await?;
    let marked = dataset.schema().unenforced_primary_key();
    let marked: Vec<String> = marked.iter().map(|field| field.name.clone()).collect();
    let details = dataset.mem_wal_index_details().await?;

    // What the table already fixes stands in for the defaults.
    let mut fixed = definition.clone();
    if !marked.is_empty() {
        fixed.key = Some(marked.clone());
    }
    fixed.shards = details
        .as_ref()
        .and_then(bucket_count)
        .or(definition.shards);
    let settings = Settings::new(&fixed)?.updated(definition)?;
    let schema = Schema::from(dataset.schema());
    validate(&schema, &settings)?;
    if let (_, wider) = declared_changes(&dataset, &schema, definition)?
        && let Some(field) = wider.first()
    {
        return Err(Error::Conflict(format!(
            "column `{}` has another type; take the table on first, then widen it",
            field.name()
        )));
    }

    let mut key_updates = HashMap::new();
    if marked.is_empty() {
        require_key_values(&mut dataset, &settings.key).await?;
        key_updates = marking_key(&dataset, &settings.key);
    }
    commit_successor(dataset.into(), settings_update(&settings, key_updates)?).await?;
    Ok(())
}

/// The changes to fields, by their ids, that tell Lance of the key.
pub(crate) fn marking_key(dataset: &Dataset, key: &[String]) -> HashMap<i32, UpdateMap> {
    let mark = |(index, name): (usize, &String)| {
        let field = dataset
            .schema()
            .fields
            .iter()
            .find(|field| &field.name == name)?;
        let update_entries = key_markers(index).map(Into::into).into();
        Some((
            field.id,
            UpdateMap {
                update_entries,
                replace: false,
            },
        ))
    };
    key.iter().enumerate().filter_map(mark).collect()
}

/// Makes the key columns non-null. Lance checks the rows, and rewrites none.
async fn require_key_values(dataset: &mut Dataset, key: &[String]) -> Result<()> {
    let fields = dataset.schema().fields.iter();
    let nullable = fields.filter(|field| field.nullable && key.contains(&field.name));
    let tighten =
        nullable.map(|field| ColumnAlteration::new(field.name.clone()).set_nullable(false));
    let tighten: Vec<_> = tighten.collect();
    if tighten.is_empty() {
        return Ok(());
    }
    match dataset.alter_columns(&tighten).await.map_err(Error::from) {
        Err(Error::Invalid(why)) => Err(Error::Conflict(format!("a key cannot be null: {why}"))),
        other => other,
    }
}

/// Lance 15 keeps shards in `_<id>_mem_wal/`, with the id in the MemWAL index. Lance 14 would
/// erase that id with the first merge, and so hide the rows in those shards.
async fn refuse_newer_layout(storage: &Storage, dir: &Path, dataset: &Dataset) -> Result<()> {
    let is_newer_dir = |name: &String| name.ends_with("_mem_wal") && name != "_mem_wal";
    let index = dataset.load_index_by_name(MEM_WAL_INDEX_NAME).await?;
    let has_unknown_details = index
        .and_then(|index| index.index_details)
        .is_some_and(|details| {
            let known = pb::MemWalIndexDetails::decode(details.value.as_slice());
            known.is_ok_and(|known| known.encoded_len() < details.value.len())
        });
    if has_unknown_details || storage.list_dirs(dir).await?.iter().any(is_newer_dir) {
        return Err(Error::Conflict(
            "its MemWAL was initialised by Lance 15 or later, whose layout memwal cannot write"
                .into(),
        ));
    }
    Ok(())
}

/// Adds the MemWAL index if it is missing.
pub(crate) async fn ensure_mem_wal(
    storage: &Storage,
    dir: &Path,
    dataset: Dataset,
    settings: &Settings,
) -> Result<Dataset> {
    refuse_newer_layout(storage, dir, &dataset).await?;
    if let Some(details) = dataset.mem_wal_index_details().await? {
        return finish_resharding(dataset, details, settings).await;
    }
    // A dropped table of this name leaves sealed shards. Their numbering goes on, so that nothing
    // a paused process knows about the old table is true of the new one.
    let buckets: Vec<_> = (0..settings.shards).map(ShardId::of_bucket).collect();
    let resume = async |id: ShardId| {
        let shard = Shard::load(storage, dir, id).await?;
        if buckets.contains(&id) {
            shard.unseal().await?;
        }
        let before_first = shard.manifest().oldest_generation().0.saturating_sub(1);
        Ok::<_, Error>(CompactedSsTable::new(id.0, before_first))
    };
    let resuming: Vec<_> = shards_on_disk(storage, dir)
        .await?
        .into_iter()
        .map(resume)
        .collect();
    let details = MemWalIndexDetails {
        num_shards: settings.shards,
        sharding_specs: sharding_spec(dataset.schema(), settings)
            .into_iter()
            .collect(),
        compacted_sstables: stream::iter(resuming)
            .buffered(SHARDS_AT_ONCE)
            .try_collect()
            .await?,
        ..MemWalIndexDetails::default()
    };
    let operation = Operation::CreateIndex {
        new_indices: vec![new_mem_wal_index_meta(dataset.version_id(), details)?],
        removed_indices: Vec::new(),
    };
    commit_successor(Arc::new(dataset), operation).await
}
