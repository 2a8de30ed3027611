//! Changes to a live table: its settings, and new nullable fields.
//!
//! Neither needs the writers to pause. Rows that were logged before a field existed read as null
//! in it, wherever they are.

use arrow::datatypes::{DataType, Field, Schema};
use lance::Dataset;
use lance::dataset::transaction::Operation;
use lance_core::datatypes::Schema as LanceSchema;
use lance_file::version::ConcreteFileVersion::{V2_0, V2_1};
use memwal_schema::{
    Definition, SETTINGS_KEY, Settings, as_declared, blob_bytes_field, canonical_type, contains,
    extended, is_blob, is_lance_json, json_field, map_children, origin, satisfies, type_name,
    validate, validate_indexes, validate_roles, wider_column, with_origin,
};

use super::retype::check_retyping;
use crate::commit::config_update;
use crate::index::params::check_params;
use crate::index::redefined_names;
use crate::lance_schema::to_lance_field;
use crate::{Base, Commit, CommitLock, Error, Result, Table, mem_wal_index};

/// Applies `definition`. If any part of it is not allowed, nothing changes.
pub async fn alter(table: &Table, definition: &Definition) -> Result<()> {
    let plan = |base: &Base| -> Result<Option<Commit>> {
        let (settings, grown, wider) = planned(base, definition)?;
        if let Some(field) = wider.first() {
            let (name, wanted) = (field.name(), type_name(field));
            return Err(Error::Conflict(format!(
                "column `{name}` must first be widened to {wanted}"
            )));
        }
        if let Some(update) = schema_update(base, &grown)? {
            return Ok(Some(update.into()));
        }
        if &settings != base.settings() {
            return settings_commit(base, &settings).map(Some);
        }
        match (definition.mem_wal_index, base.has_mem_wal_index()) {
            (Some(true), false) => mem_wal_index::publish(base).map(Some),
            (Some(false), true) => mem_wal_index::withdraw(base).map(Some),
            _ => Ok(None),
        }
    };
    CommitLock::acquire(table).await.commit_plan(plan).await
}

/// Stores `settings`, and drops each named index whose definition they change. Maintenance builds it anew.
fn settings_commit(base: &Base, settings: &Settings) -> Result<Commit> {
    let names = redefined_names(&base.settings().indexes, &settings.indexes);
    match base.indexes().removal(&names) {
        Some(removal) => Commit::from(removal).with_settings(settings),
        None => Commit::from(settings_update(settings)?).with_settings(settings),
    }
}

/// Drops the index of this name, whoever created it, and takes it out of the definition.
pub async fn drop_index(table: &Table, name: &str) -> Result<()> {
    let plan = |base: &Base| {
        let mut settings = base.settings().clone();
        settings.indexes.retain(|index| index.name() != name);
        match base.indexes().removal(&[name.into()]) {
            Some(removal) => Commit::from(removal).with_settings(&settings).map(Some),
            None if settings == *base.settings() => Ok(None),
            None => Ok(Some(settings_update(&settings)?.into())),
        }
    };
    CommitLock::acquire(table).await.commit_plan(plan).await
}

/// Adds the fields that only `seen` has.
pub async fn add_fields(table: &Table, seen: &Schema) -> Result<()> {
    let plan = |base: &Base| {
        let seen = seen.fields().iter().map(|field| within_format(base, field));
        let seen = Schema::new(seen.collect::<Vec<_>>());
        let grown = extended(base.layout().columns(), &seen);
        if base.has_mem_wal_index() {
            let mut changed = grown.fields().to_vec();
            changed.retain(|column| {
                !base
                    .layout()
                    .columns()
                    .fields()
                    .iter()
                    .any(|old| old == column)
            });
            mem_wal_index::check_publishable(&Schema::new(changed), &[])?;
        }
        schema_update(base, &grown)
    };
    CommitLock::acquire(table).await.commit_plan(plan).await
}

/// The field in the nearest types that this table can have.
fn within_format(base: &Base, field: &Field) -> Field {
    let instead = |nearest: Field| with_origin(nearest, origin(field));
    match field.data_type() {
        _ if is_blob(field) => with_storable_blobs(base.dataset(), field),
        _ if is_lance_json(field) && base.has_mem_wal_index() => instead(json_field(field.name())),
        DataType::Map(..) if has_old_format(base.dataset()) => instead(json_field(field.name())),
        _ => map_children(field, |child| within_format(base, child)),
    }
}

/// The field with each blob in the form that the table's file format has.
fn with_storable_blobs(dataset: &Dataset, field: &Field) -> Field {
    match is_blob(field) && has_old_format(dataset) {
        true => with_origin(blob_bytes_field(field.name()), origin(field)),
        false => map_children(field, |child| with_storable_blobs(dataset, child)),
    }
}

/// Whether its file format is from before maps, managed blobs and new nested fields.
pub(super) fn has_old_format(dataset: &Dataset) -> bool {
    matches!(dataset.manifest().data_storage_format.version, V2_0 | V2_1)
}

/// The columns that `definition` asks to widen. Fails if it asks for anything that is not allowed.
pub fn columns_to_widen(base: &Base, definition: &Definition) -> Result<Vec<Field>> {
    planned(base, definition).map(|(.., wider)| wider)
}

fn planned(base: &Base, definition: &Definition) -> Result<(Settings, Schema, Vec<Field>)> {
    let settings = base.settings().updated(definition)?;
    let (grown, wider) = declared_changes(base.dataset(), base.layout().columns(), definition)?;
    validate_indexes(&settings.indexes, &grown)?;
    check_params(definition.indexes.as_deref().unwrap_or_default(), &grown)?;
    validate_roles(&grown, &settings)?;
    if definition.mem_wal_index.unwrap_or(base.has_mem_wal_index()) {
        mem_wal_index::check_publishable(&grown, &settings.key)?;
    }
    for field in &wider {
        check_retyping(base, field)?;
    }
    Ok((settings, grown, wider))
}

/// The table's schema plus what `definition` adds, and the columns that it widens. Fails if it asks
/// for any other change.
pub(crate) fn declared_changes(
    dataset: &Dataset,
    current: &Schema,
    definition: &Definition,
) -> Result<(Schema, Vec<Field>)> {
    let stable_row_ids = dataset.manifest().uses_stable_row_ids();
    if definition.stable_row_ids == Some(!stable_row_ids) {
        return Err(Error::Conflict(format!(
            "`stable_row_ids` is {stable_row_ids} and cannot change"
        )));
    }
    let (mut grown, mut wider) = (current.clone(), Vec::new());
    for column in &definition.columns {
        let name = &column.name;
        let conflict = |problem: String| Error::Conflict(format!("column `{name}` {problem}"));
        let existing = grown.field_with_name(name).ok();
        let nullable = existing.is_none_or(|field| field.is_nullable());
        if column.nullable.is_some_and(|wanted| wanted != nullable) {
            return Err(conflict(format!(
                "must have `nullable` {nullable} in an existing table"
            )));
        }
        if column.canonical.is_some()
            && existing.is_some_and(|field| {
                canonical_type(field).as_ref().map(type_name) != column.canonical
            })
        {
            return Err(conflict("cannot change its `canonical`".into()));
        }
        let is_named_as_stored = existing.is_some_and(|field| type_name(field) == column.type_name);
        if !column.is_inferred() {
            grown = as_declared(&grown, name);
        }
        // Comparing names first also accepts the types that a definition cannot create.
        if is_named_as_stored {
            continue;
        }
        let declared = Schema::new(vec![with_storable_blobs(dataset, &column.field()?)]);
        grown = extended(&grown, &declared);
        let (stored, declared) = (grown.field_with_name(name)?, declared.field(0));
        let widened = wider_column(stored, declared);
        if !satisfies(widened.as_ref().unwrap_or(stored), declared) {
            return Err(conflict(format!(
                "is {} and cannot become {}",
                type_name(stored),
                type_name(declared)
            )));
        }
        wider.extend(widened);
    }
    Ok((grown, wider))
}

/// The commit that brings the table to `grown`, which only adds fields. `None` if it adds none.
fn schema_update(base: &Base, grown: &Schema) -> Result<Option<Operation>> {
    let current = base.layout().columns();
    if grown.fields() == current.fields() {
        return Ok(None);
    }
    // A missing column that has a role may be among the new ones, but does not have to be.
    let mut settings = base.settings().without_upkeep();
    settings.sequence = None;
    validate(grown, &settings)?;
    let manifest = base.dataset().manifest();
    let mut pairs = current.fields().iter().zip(grown.fields());
    let adds_nested = pairs.any(|(old, new)| old.data_type() != new.data_type());
    let is_map = |field: &Field| matches!(field.data_type(), DataType::Map(..));
    let has_map = grown.fields().iter().any(|column| contains(column, is_map));
    if (adds_nested || has_map) && has_old_format(base.dataset()) {
        return Err(Error::Conflict(
            "a map or a new nested field needs Lance's file format 2.2".into(),
        ));
    }
    Ok(Some(Operation::Merge {
        fragments: manifest.fragments.to_vec(),
        schema: lance_schema(base, grown)?,
        preserves_nullability: true,
    }))
}

/// Existing fields carry their ids. New ones get ids that no data file has ever used.
pub(crate) fn lance_schema(base: &Base, columns: &Schema) -> Result<LanceSchema> {
    let manifest = base.dataset().manifest();
    let fields = columns.fields().iter();
    let fields = fields.map(|field| to_lance_field(field));
    let mut schema = LanceSchema {
        fields: fields.collect::<Result<_>>()?,
        metadata: manifest.schema.metadata.clone(),
    };
    schema.try_set_field_id(Some(manifest.max_field_id()))?;
    Ok(schema)
}

pub(crate) fn settings_update(settings: &Settings) -> Result<Operation> {
    let entry = (SETTINGS_KEY.to_owned(), settings.encode()?);
    Ok(config_update(vec![entry.into()]))
}
