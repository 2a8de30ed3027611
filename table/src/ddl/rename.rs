//! Renaming and dropping columns, and the members of their structs. Neither rewrites a row.

use std::collections::HashMap;

use arrow::datatypes::{Field, FieldRef, Schema};
use lance::dataset::transaction::Operation;
use lance_core::datatypes::Schema as LanceSchema;
use lance_table::format::IndexMetadata;
use memwal_schema::{FieldPath, Settings, validate};

use super::alter::{lance_schema, settings_update};
use crate::base::stored_text;
use crate::dataset::top_level_field;
use crate::{Base, CommitLock, Error, Result, Table};

/// Fails if the column cannot take the name.
pub fn check_rename(base: &Base, old: &str, new: &str) -> Result<()> {
    let (path, _) = find_field(base, old)?;
    if path.is_nested() {
        return renamed_member(base, &path, new).map(drop);
    }
    check_not_key(base, old)?;
    if base.column(new).is_ok() {
        return Err(Error::Conflict(format!(
            "there is a column `{new}` already"
        )));
    }
    let mut settings = base.settings().clone();
    settings.rename(old, new);
    Ok(validate(&renamed(base, old, new), &settings)?)
}

/// The column, or the member of a struct, that a name such as `address.city` stands for.
pub fn find_field<'a>(base: &'a Base, dotted: &str) -> Result<(FieldPath, &'a Field)> {
    FieldPath::find(base.layout().columns(), dotted)
        .ok_or_else(|| Error::NoSuchColumn(dotted.into()))
}

fn renamed_member(base: &Base, path: &FieldPath, new: &str) -> Result<Schema> {
    let sibling = [&path.0[..path.0.len() - 1], &[new.to_owned()]]
        .concat()
        .join(".");
    if find_field(base, &sibling).is_ok() {
        return Err(Error::Conflict(format!(
            "there is a field `{sibling}` already"
        )));
    }
    let columns = path.change(base.layout().columns(), |member| {
        Some(member.clone().with_name(new))
    });
    validate(&columns, base.settings())?;
    Ok(columns)
}

/// Commits the columns that `change` makes, for as long as there is a member at `dotted`. No setting names
/// a member, so this takes one commit.
async fn change_member(
    lock: &CommitLock<'_>,
    dotted: &str,
    change: impl Fn(&Base, &FieldPath) -> Result<Schema>,
) -> Result<()> {
    lock.commit_plan(|base| {
        let Ok((path, _)) = find_field(base, dotted) else {
            return Ok(None);
        };
        Ok(Some(Operation::Project {
            schema: lance_schema(base, &change(base, &path)?)?,
            preserves_nullability: true,
        }))
    })
    .await
}

pub(super) fn check_not_key(base: &Base, name: &str) -> Result<()> {
    if base.settings().key.contains(base.column(name)?.name()) {
        return Err(Error::Conflict(format!(
            "column `{name}` is a part of the key, which cannot change"
        )));
    }
    Ok(())
}

fn renamed(base: &Base, old: &str, new: &str) -> Schema {
    let rename = |field: &FieldRef| {
        if field.name() == old {
            field.as_ref().clone().with_name(new).into()
        } else {
            field.clone()
        }
    };
    let fields = base.layout().columns().fields();
    Schema::new(fields.iter().map(rename).collect::<Vec<_>>())
}

fn field_id(base: &Base, name: &str) -> Option<i32> {
    top_level_field(base.dataset().schema(), name).map(|field| field.id)
}

/// The commit that stores `settings`, unless they are stored.
fn settings_commit(base: &Base, settings: &Settings) -> Result<Option<Operation>> {
    let is_stored = stored_text(base.dataset()) == Some(&settings.encode()?);
    (!is_stored).then(|| settings_update(settings)).transpose()
}

/// The next commit of a change that first stores `settings`, and then projects the table to `schema`.
fn settings_then_schema(
    base: &Base,
    settings: &Settings,
    schema: LanceSchema,
) -> Result<Option<Operation>> {
    let projection = Operation::Project {
        schema,
        preserves_nullability: true,
    };
    Ok(settings_commit(base, settings)?.or(Some(projection)))
}

/// The column keeps its id, so rows that are not merged yet follow it. So do its indexes.
pub async fn rename_column(table: &Table, old: &str, new: &str) -> Result<()> {
    let lock = CommitLock::acquire(table).await;
    let before = table.refresh().await?;
    check_rename(&before, old, new)?;
    if find_field(&before, old)?.0.is_nested() {
        return change_member(&lock, old, |base, path| renamed_member(base, path, new)).await;
    }
    let id = field_id(&before, old);
    let rename = |base: &Base| {
        if field_id(base, new) == id {
            return settings_commit(base, base.settings());
        }
        check_rename(base, old, new)?;
        let mut settings = base.settings().clone();
        settings.renaming = id.zip(Some(old.into()));
        let schema = lance_schema(base, &renamed(base, old, new))?;
        settings_then_schema(base, &settings, schema)
    };
    lock.commit_plan(rename).await?;
    // Without this, an index of ours would be dropped and built again under its new name.
    let mut new_names = HashMap::new();
    for index in &before.settings().indexes {
        if index.column == old {
            let mut moved = index.clone();
            moved.column = new.into();
            new_names.insert(index.name(), moved.name());
        }
    }
    lock.commit_plan(|base| {
        let (mut new_indices, mut removed_indices) = (Vec::new(), Vec::new());
        for segment in base.index_segments() {
            if let Some(name) = new_names.get(&segment.name) {
                removed_indices.push(segment.clone());
                new_indices.push(IndexMetadata {
                    name: name.clone(),
                    ..segment.clone()
                });
            }
        }
        let is_needed = !removed_indices.is_empty();
        Ok(is_needed.then_some(Operation::CreateIndex {
            new_indices,
            removed_indices,
        }))
    })
    .await
}

/// Call it only while every row is merged: the column's field id may later be given to another column.
pub async fn drop_column(table: &Table, name: &str) -> Result<()> {
    let lock = CommitLock::acquire(table).await;
    let before = table.refresh().await?;
    if find_field(&before, name)?.0.is_nested() {
        let without_it = |base: &Base, path: &FieldPath| {
            let columns = path.change(base.layout().columns(), |_| None);
            let last = |_| Error::Conflict(format!("`{name}` is the only field of its struct"));
            validate(&columns, base.settings())
                .map_err(last)
                .map(|()| columns)
        };
        return change_member(&lock, name, without_it).await;
    }
    check_not_key(&before, name)?;
    lock.commit_plan(|base| {
        let Some(id) = field_id(base, name) else {
            return Ok(None);
        };
        let (mut settings, mut schema) = (base.settings().clone(), base.dataset().schema().clone());
        settings.indexes.retain(|index| index.column != name);
        settings.renaming = None;
        schema.fields.retain(|field| field.id != id);
        if settings.sequence.as_deref() == Some(name) || schema.fields.is_empty() {
            return Err(Error::Conflict(format!(
                "column `{name}` is the table's sequence or its only column"
            )));
        }
        settings_then_schema(base, &settings, schema)
    })
    .await
}
