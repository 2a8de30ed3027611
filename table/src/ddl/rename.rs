//! Renaming and dropping columns, and the members of their structs. Neither rewrites a row.

use std::collections::HashMap;

use arrow::datatypes::{Field, Schema};
use lance::dataset::transaction::Operation;
use lance_table::format::IndexMetadata;
use memwal_schema::{FieldPath, Settings, validate};

use super::alter::lance_schema;
use crate::{Base, Commit, CommitLock, Error, Result, Table};

/// Fails if the column cannot take the name.
pub fn check_rename(base: &Base, old: &str, new: &str) -> Result<()> {
    renamed(base, old, new).map(drop)
}

/// The column, or the member of a struct, that a name such as `address.city` stands for.
pub fn find_field<'a>(base: &'a Base, dotted: &str) -> Result<(FieldPath, &'a Field)> {
    FieldPath::find(base.layout().columns(), dotted)
        .ok_or_else(|| Error::NoSuchColumn(dotted.into()))
}

pub(super) fn check_not_key(base: &Base, name: &str) -> Result<()> {
    if base.settings().key.iter().any(|column| column == name) {
        return Err(Error::Conflict(format!(
            "column `{name}` is a part of the key, which cannot change"
        )));
    }
    Ok(())
}

fn renamed(base: &Base, old: &str, new: &str) -> Result<(Schema, Settings)> {
    let (path, _) = find_field(base, old)?;
    check_not_key(base, old)?;
    let sibling = [&path.0[..path.0.len() - 1], &[new.to_owned()]]
        .concat()
        .join(".");
    if find_field(base, &sibling).is_ok() {
        let what = if path.is_nested() { "field" } else { "column" };
        return Err(Error::Conflict(format!(
            "there is a {what} `{sibling}` already"
        )));
    }
    let columns = path.change(base.layout().columns(), |field| {
        Some(field.clone().with_name(new))
    });
    let mut settings = base.settings().clone();
    settings.rename(old, &sibling);
    validate(&columns, &settings)?;
    Ok((columns, settings))
}

/// The commit that gives the table these columns, which add no field, together with these settings.
pub(super) fn projection(base: &Base, columns: &Schema, settings: &Settings) -> Result<Commit> {
    let operation = Operation::Project {
        schema: lance_schema(base, columns)?,
        preserves_nullability: true,
    };
    Commit::from(operation).with_settings(settings)
}

/// The column keeps its id, so rows that are not merged yet follow it. So do its indexes.
pub async fn rename_column(table: &Table, old: &str, new: &str) -> Result<()> {
    let lock = CommitLock::acquire(table).await;
    let before = table.refresh().await?;
    let (_, after) = renamed(&before, old, new)?;
    lock.commit_plan(|base| match renamed(base, old, new) {
        Err(Error::NoSuchColumn(_)) => Ok(None),
        planned => planned
            .and_then(|(columns, settings)| projection(base, &columns, &settings))
            .map(Some),
    })
    .await?;
    // Without this, an unnamed index would be dropped and built again for the column's new name.
    let pairs = before.settings().indexes.iter().zip(&after.indexes);
    let names = pairs.map(|(old, new)| (old.name(), new.name()));
    let new_names: HashMap<_, _> = names.filter(|(old, new)| old != new).collect();
    lock.commit_plan(|base| {
        let (mut new_indices, mut removed_indices) = (Vec::new(), Vec::new());
        for segment in base.indexes().segments() {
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

/// Drops all of them in one commit. Call it only while every row is merged: a column's field id may later
/// be given to another column.
pub async fn drop_columns(table: &Table, names: &[String]) -> Result<()> {
    let lock = CommitLock::acquire(table).await;
    let before = table.refresh().await?;
    for name in names {
        find_field(&before, name)?;
    }
    lock.commit_plan(|base| {
        let mut columns = Schema::clone(base.layout().columns());
        let mut settings = base.settings().clone();
        for name in names {
            drop_field(base, name, &mut columns, &mut settings)?;
        }
        let is_needed = columns.fields() != base.layout().columns().fields();
        is_needed
            .then(|| projection(base, &columns, &settings))
            .transpose()
    })
    .await
}

fn drop_field(
    base: &Base,
    name: &str,
    columns: &mut Schema,
    settings: &mut Settings,
) -> Result<()> {
    let Some((path, _)) = FieldPath::find(columns, name) else {
        return Ok(());
    };
    check_not_key(base, name)?;
    *columns = path.change(columns, |_| None);
    settings.forget(name);
    if path.is_nested() && validate(columns, settings).is_err() {
        return Err(Error::Conflict(format!(
            "`{name}` is the only field of its struct"
        )));
    }
    if settings.sequence.as_deref() == Some(name) || columns.fields().is_empty() {
        return Err(Error::Conflict(format!(
            "column `{name}` is the table's sequence or its only column"
        )));
    }
    Ok(())
}
