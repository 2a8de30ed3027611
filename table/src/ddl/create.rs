//! Creating a table, and taking on a Lance table that is already there.
//!
//! Both end with two commits: one stores the settings, the next the merge progress. Opening a table
//! makes the second if a crash came between them.

use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt, stream};
use lance::Dataset;
use lance::dataset::mem_wal::DatasetMemWalExt;
use lance::dataset::transaction::Operation;
use lance::dataset::{ColumnAlteration, CommitBuilder};
use lance_file::version::ConcreteFileVersion;
use memwal_schema::{Definition, SETTINGS_KEY, Settings, validate};
use memwal_storage::{Storage, TableName};
use object_store::path::Path;

use super::alter::has_old_format;
use super::alter::{alter, declared_changes, settings_update};
use super::drop;
use crate::base::stored_settings;
use crate::commit::Commit;
use crate::commit::progress::Progress;
use crate::dataset::{open_dataset, top_level_field};
use crate::lance_schema::{columns_of, to_lance};
use crate::mem_wal_index::check_publishable;
use crate::newer_lance::{check_writable, refuse_newer_layout};
use crate::shard::{SHARDS_AT_ONCE, bucket_count, shards_on_disk};
use crate::{Error, Result, Shard, ShardId, Table};

/// Creates the table, or takes on the Lance table of that name without rewriting it.
pub fn create<'a>(
    storage: &'a Storage,
    name: &'a TableName,
    definition: &'a Definition,
) -> BoxFuture<'a, Result<Table>> {
    Box::pin(async move {
        drop::clear_remains(storage, name).await?;
        let dir = storage.table_dir(name);
        match open_dataset(storage, &dir).await? {
            Some(dataset) => take_on(storage, &dir, dataset, definition).await?,
            None => create_empty(storage, &dir, definition).await?,
        }
        let table = Table::open(storage, name).await?.ok_or(Error::NotFound)?;
        alter(&table, definition).await?;
        Ok(table)
    })
}

/// Fails if `definition` asks for an index on a column that neither it nor the table has.
pub async fn check_index_columns(
    storage: &Storage,
    name: &TableName,
    definition: &Definition,
) -> Result<()> {
    let declared = &definition.columns;
    for index in definition.indexes.iter().flatten() {
        let column = &index.column;
        if declared.iter().any(|declared| declared.name == *column) {
            continue;
        }
        let dataset = open_dataset(storage, &storage.table_dir(name)).await?;
        if dataset.is_none_or(|dataset| top_level_field(dataset.schema(), column).is_none()) {
            let problem = format!("there is no column `{column}` to index");
            return Err(Error::Invalid(problem));
        }
    }
    Ok(())
}

/// Whether there is a Lance table of this name that memwal has not taken on.
pub async fn is_unmanaged(storage: &Storage, name: &TableName) -> Result<bool> {
    let dir = storage.table_dir(name);
    match open_dataset(storage, &dir).await? {
        Some(dataset) => Ok(!is_managed(storage, &dir, &dataset).await?),
        None => Ok(false),
    }
}

/// A shallow clone of one of our tables inherits its settings and merge progress, but not its shards.
pub(crate) async fn is_managed(storage: &Storage, dir: &Path, dataset: &Dataset) -> Result<bool> {
    let manifest = dataset.manifest();
    let may_be_inherited = !manifest.base_paths.is_empty() && Progress::has_merged(manifest);
    Ok(stored_settings(dataset)?.is_some()
        && !(may_be_inherited && shards_on_disk(storage, dir).await?.is_empty()))
}

async fn create_empty(storage: &Storage, dir: &Path, definition: &Definition) -> Result<()> {
    let (settings, columns) = (Settings::new(definition)?, definition.stored_schema()?);
    if definition.mem_wal_index == Some(true) {
        check_publishable(&columns, &settings.key)?;
    }
    let operation = Operation::Overwrite {
        fragments: Vec::new(),
        schema: to_lance(&columns)?,
        config_upsert_values: Some([(SETTINGS_KEY.into(), settings.encode()?)].into()),
        initial_bases: None,
    };
    let first_version = drop::last_dropped_version(storage, dir).await? + 1;
    // With no retries, an overwrite of version 0 cannot replace a table that appeared meanwhile.
    let uri = storage.uri(dir)?;
    let builder = CommitBuilder::new(uri.as_str())
        .with_store_params(storage.params())
        .with_session(storage.session())
        .use_stable_row_ids(definition.stable_row_ids.unwrap_or(false))
        .with_max_retries(0);
    Commit::from(operation)
        .amend(move |manifest| manifest.version = first_version)
        .execute(builder, 0)
        .await?;
    Ok(())
}

async fn take_on(
    storage: &Storage,
    dir: &Path,
    mut dataset: Dataset,
    definition: &Definition,
) -> Result<()> {
    if is_managed(storage, dir, &dataset).await? {
        return Ok(());
    }
    if dataset.manifest().data_storage_format.version == ConcreteFileVersion::V1 {
        return Err(Error::Conflict(
            "it has Lance's legacy file format; rewrite it first".into(),
        ));
    }
    if has_old_format(&dataset)
        && dataset
            .schema()
            .fields_pre_order()
            .any(|field| field.is_blob_v2())
    {
        return Err(Error::Conflict(
            "it has blobs of file format 2.2 in an older format; rewrite it first".into(),
        ));
    }
    refuse_newer_layout(storage, dir, &dataset).await?;
    check_writable(&dataset).map_err(|_| {
        Error::Conflict("it uses a feature of a newer Lance, which memwal cannot write".into())
    })?;
    let marked = dataset.schema().unenforced_primary_key();
    let marked: Vec<String> = marked.iter().map(|field| field.name.clone()).collect();
    let details = dataset.mem_wal_index_details().await?;

    // The table's existing key and shard count replace the defaults. A definition that differs is refused.
    let mut fixed = definition.clone();
    if !marked.is_empty() {
        fixed.key = Some(marked.clone());
    }
    let stored_shards = details.as_ref().and_then(bucket_count);
    fixed.shards = stored_shards.or(definition.shards);
    let settings = Settings::taking_on(&fixed)?.updated(definition)?;
    let schema = columns_of(dataset.schema());
    validate(&schema, &settings)?;
    if let (_, wider) = declared_changes(&dataset, &schema, definition)?
        && let Some(field) = wider.first()
    {
        return Err(Error::Conflict(format!(
            "column `{}` has another type; take the table on first, then widen it",
            field.name()
        )));
    }

    require_key_values(&mut dataset, &settings.key).await?;
    let commit = Commit::from(settings_update(&settings)?).amend(Progress::remove);
    commit.apply(dataset.into()).await.map(|_| ())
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

/// The commit that completes a creation.
///
/// A dropped table of this name leaves sealed shards. The new table continues their epochs, log positions
/// and generation numbers, so that a paused process of the old table cannot mistake them for its own.
pub(crate) async fn last_step(storage: &Storage, dir: &Path, dataset: &Dataset) -> Result<Commit> {
    let settings = stored_settings(dataset)?.ok_or(Error::NotFound)?;
    let buckets = ShardId::buckets(settings.shards);
    let resume = async |id: ShardId| {
        let shard = Shard::load(storage, dir, id).await?;
        if buckets.contains(&id) {
            shard.unseal().await?;
        }
        Ok::<_, Error>((id, shard.manifest().last_unlisted()))
    };
    let shards = shards_on_disk(storage, dir).await?;
    let resuming: Vec<_> = shards.into_iter().map(resume).collect();
    let mut resumed = stream::iter(resuming).buffered(SHARDS_AT_ONCE);
    let mut progress = Progress::default();
    while let Some((id, merged)) = resumed.try_next().await? {
        progress.skip(id, merged);
    }
    Ok(Commit::from(settings_update(&settings.in_current_format())?).with_progress(progress))
}
