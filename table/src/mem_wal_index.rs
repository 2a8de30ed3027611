//! Publishing a table's shards to Lance's own LSM readers and writers.
//!
//! That takes the MemWAL system index, and a marker on each key column. Both change how LanceDB reads
//! and writes a table, so a table has them only on request.

use arrow::datatypes::{DataType, Field, FieldRef, Schema};
use lance::dataset::transaction::Operation;
use lance_core::datatypes::{
    LANCE_UNENFORCED_PRIMARY_KEY, LANCE_UNENFORCED_PRIMARY_KEY_POSITION, Schema as LanceSchema,
};
use lance_table::system_index::mem_wal::{
    MEM_WAL_INDEX_NAME, MemWalIndexDetails, new_mem_wal_index_meta,
};
use memwal_schema::{
    contains, is_binary, is_blob, is_lance_json, stored_field, type_name, without_history,
};

use crate::commit::Commit;
use crate::commit::progress::Progress;
use crate::lance_schema::to_lance;
use crate::shard::sharding_spec;
use crate::{Base, Error, Result};

/// In the table's config: whether it should have the index. An overwrite or a restore sets this, and
/// [`catch_up`] applies and removes it.
const WANTED_KEY: &str = "memwal.wants_mem_wal_index";

/// The table's schema, with its key marked as Lance marks one.
pub fn schema_with_key_markers(base: &Base) -> Schema {
    let mut schema = base.dataset().schema().clone();
    // Lance takes no nullable column for a key. A table that was given its key later may have one.
    if base
        .layout()
        .key()
        .fields()
        .iter()
        .all(|column| !column.is_nullable())
    {
        mark_key(&mut schema, &base.settings().key);
    }
    let stored = Schema::from(&schema);
    let for_clients = stored
        .fields()
        .iter()
        .map(|field| without_history(&lance_arrow::json::lance_json_to_arrow_json(field)));
    Schema::new_with_metadata(for_clients.collect::<Vec<_>>(), stored.metadata)
}

/// The columns that Lance's metadata marks as the key.
pub fn marked_key(schema: &Schema) -> Result<Vec<String>> {
    let schema = to_lance(&Schema::new(
        schema
            .fields()
            .iter()
            .map(|field| stored_field(field))
            .collect::<Vec<_>>(),
    ))?;
    let marked = schema.unenforced_primary_key();
    if marked.iter().any(|field| !schema.fields.contains(field)) {
        return Err(Error::Invalid(
            "a nested field cannot be a part of the key".into(),
        ));
    }
    Ok(marked.iter().map(|field| field.name.clone()).collect())
}

/// Whether Lance's own writers allow a key column of this type.
pub(crate) fn is_lance_key(column: &Field) -> bool {
    let data_type = column.data_type();
    data_type.is_integer()
        || data_type.is_string()
        || is_binary(column)
        || data_type == &DataType::Boolean
}

/// Fails if Lance's own readers and writers could not use the log of a table with these columns.
pub(crate) fn check_publishable(columns: &Schema, key: &[String]) -> Result<()> {
    let is_foreign = |column: &&FieldRef| {
        contains(column, is_blob)
            || contains(column, is_lance_json)
            || (key.contains(column.name()) && !is_lance_key(column))
    };
    match columns.fields().iter().find(is_foreign) {
        Some(column) => Err(Error::Invalid(format!(
            "with `mem_wal_index`, column `{}` cannot be {}",
            column.name(),
            type_name(column)
        ))),
        None => Ok(()),
    }
}

pub(crate) fn publish(base: &Base) -> Result<Commit> {
    publish_from(base, MemWalIndexDetails::default())
}

/// Publishes the table's shards, key and merge progress, with the other details of `earlier`.
fn publish_from(base: &Base, earlier: MemWalIndexDetails) -> Result<Commit> {
    let (key, shards) = (base.settings().key.clone(), base.settings().shards);
    let details = MemWalIndexDetails {
        num_shards: shards,
        sharding_specs: Vec::from_iter(sharding_spec(base.dataset().schema(), &key, shards)),
        compacted_sstables: base.progress().since(&Progress::default()),
        ..earlier
    };
    let operation = replacing_index(base, Some(details))?;
    Ok(Commit::from(operation).amend(move |manifest| mark_key(&mut manifest.schema, &key)))
}

pub(crate) fn withdraw(base: &Base) -> Result<Commit> {
    let commit = Commit::from(replacing_index(base, None)?);
    let commit = commit.with_progress(base.progress().clone());
    Ok(commit.amend(|manifest| unmark_key(&mut manifest.schema)))
}

/// An overwrite removes the index, and a restore brings back that of its time. So their commit notes
/// the setting of `base`, for [`catch_up`]. `restored` is the version that a restore goes back to.
pub(crate) fn keeping_setting(commit: Commit, base: &Base, restored: Option<&Base>) -> Commit {
    let is_wanted = base.has_mem_wal_index();
    let mut returning = restored.into_iter().flat_map(Base::index_metadata);
    let must_mend = is_wanted || returning.any(|index| index.name == MEM_WAL_INDEX_NAME);
    commit.amend(move |manifest| {
        manifest.config.remove(WANTED_KEY);
        if must_mend {
            let value = is_wanted.to_string();
            manifest.config.insert(WANTED_KEY.into(), value);
        }
    })
}

fn noted_setting(base: &Base) -> Option<bool> {
    let config = &base.dataset().manifest().config;
    config.get(WANTED_KEY)?.parse().ok()
}

/// The commit for a table that [is behind](is_behind).
pub(crate) fn catch_up(base: &Base) -> Result<Commit> {
    let commit = match noted_setting(base) {
        Some(true) => publish(base)?,
        Some(false) => withdraw(base)?,
        None => publish_from(base, base.mem_wal_index().cloned().unwrap_or_default())?,
    };
    Ok(commit.amend(|manifest| drop(manifest.config.remove(WANTED_KEY))))
}

/// Whether the table has begun a sharding epoch, and its index does not say so yet.
pub(crate) fn is_behind(base: &Base) -> bool {
    if noted_setting(base).is_some() {
        return true;
    }
    let settings = base.settings();
    base.mem_wal_index().is_some_and(|index| {
        let lacks_key = index.sharding_specs.is_empty() && !settings.key.is_empty();
        settings.sharding_epoch.is_some() && (index.num_shards != settings.shards || lacks_key)
    })
}

/// Whether the index has settings that only Lance's own writers use.
pub(crate) fn is_another_programs(index: &MemWalIndexDetails) -> bool {
    index.maintain_all_indexes
        || !index.maintained_indexes.is_empty()
        || !index.writer_config_defaults.is_empty()
}

fn replacing_index(base: &Base, details: Option<MemWalIndexDetails>) -> Result<Operation> {
    let new = details.map(|details| new_mem_wal_index_meta(base.version(), details));
    let segments = base.index_metadata().iter();
    let old = segments.filter(|index| index.name == MEM_WAL_INDEX_NAME);
    Ok(Operation::CreateIndex {
        new_indices: new.transpose()?.into_iter().collect(),
        removed_indices: old.cloned().collect(),
    })
}

fn mark_key(schema: &mut LanceSchema, key: &[String]) {
    for field in &mut schema.fields {
        if let Some(index) = key.iter().position(|name| *name == field.name) {
            let position = index as u32 + 1;
            field.nullable = false;
            field.unenforced_primary_key_position = Some(position);
            let metadata = &mut field.metadata;
            metadata.insert(LANCE_UNENFORCED_PRIMARY_KEY.into(), "true".into());
            let position = position.to_string();
            metadata.insert(LANCE_UNENFORCED_PRIMARY_KEY_POSITION.into(), position);
        }
    }
}

fn unmark_key(schema: &mut LanceSchema) {
    for field in &mut schema.fields {
        field.unenforced_primary_key_position = None;
        field.metadata.remove(LANCE_UNENFORCED_PRIMARY_KEY);
        field.metadata.remove(LANCE_UNENFORCED_PRIMARY_KEY_POSITION);
    }
}
