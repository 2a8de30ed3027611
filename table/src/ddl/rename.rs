//! Renaming and dropping columns. Neither rewrites a row.

use std::collections::HashMap;

use arrow::datatypes::{Field, FieldRef, Schema};
use lance::dataset::transaction::Operation;
use lance_table::format::IndexMetadata;
use memwal_schema::{IndexDefinition, Settings, validate};

use super::alter::{lance_schema, settings_update};
use crate::base::stored_text;
use crate::{Base, CommitLock, Error, Result, Table};

impl Base {
    pub fn column(&self, name: &str) -> Result<&Field> {
        let found = self.layout().columns().field_with_name(name);
        found.map_err(|_| Error::NoSuchColumn(name.into()))
    }

    /// Fails if the column cannot take the name.
    pub fn check_rename(&self, old: &str, new: &str) -> Result<()> {
        self.check_not_key(old)?;
        if self.column(new).is_ok() {
            return Err(Error::Conflict(format!(
                "there is a column `{new}` already"
            )));
        }
        let mut settings = self.settings().clone();
        settings.rename(old, new);
        Ok(validate(&self.renamed(old, new), &settings)?)
    }

    pub(crate) fn check_not_key(&self, name: &str) -> Result<()> {
        if self.settings().key.contains(self.column(name)?.name()) {
            return Err(Error::Conflict(format!(
                "column `{name}` is a part of the key, which cannot change"
            )));
        }
        Ok(())
    }

    fn renamed(&self, old: &str, new: &str) -> Schema {
        let rename = |field: &FieldRef| {
            if field.name() == old {
                field.as_ref().clone().with_name(new).into()
            } else {
                field.clone()
            }
        };
        Schema::new(
            self.layout()
                .columns()
                .fields()
                .iter()
                .map(rename)
                .collect::<Vec<_>>(),
        )
    }

    fn field_id(&self, name: &str) -> Option<i32> {
        let mut fields = self.dataset().schema().fields.iter();
        fields
            .find(|field| field.name == name)
            .map(|field| field.id)
    }

    /// The commit that stores `settings`, unless they are stored.
    fn store(&self, settings: &Settings) -> Result<Option<Operation>> {
        let is_stored = stored_text(self.dataset()) == Some(&settings.encode()?);
        (!is_stored).then(|| settings_update(settings)).transpose()
    }
}

/// The column keeps its id, so rows that are not merged yet follow it. So do its indexes.
pub async fn rename_column(table: &Table, old: &str, new: &str) -> Result<()> {
    let lock = CommitLock::acquire(table).await;
    let before = table.refresh().await?;
    before.check_rename(old, new)?;
    let id = before.field_id(old);
    let rename = |base: &Base| {
        if base.field_id(new) == id {
            return base.store(base.settings());
        }
        base.check_rename(old, new)?;
        let mut settings = base.settings().clone();
        settings.renaming = id.zip(Some(old.into()));
        let schema = lance_schema(base, &base.renamed(old, new))?;
        Ok(base.store(&settings)?.or(Some(Operation::Project {
            schema,
            preserves_nullability: true,
        })))
    };
    lock.commit_plan(rename).await?;
    // Without this, an index of ours would be dropped and built again under its new name.
    let declared = before
        .settings()
        .indexes
        .iter()
        .filter(|index| index.column == old);
    let names: HashMap<_, _> = declared
        .map(|index| {
            (
                index.name(),
                IndexDefinition {
                    column: new.into(),
                    ..index.clone()
                }
                .name(),
            )
        })
        .collect();
    lock.commit_plan(|base| {
        let removed_indices: Vec<_> = base
            .index_segments()
            .filter(|segment| names.contains_key(&segment.name))
            .cloned()
            .collect();
        let new_indices = removed_indices
            .iter()
            .map(|segment| IndexMetadata {
                name: names[&segment.name].clone(),
                ..segment.clone()
            })
            .collect();
        Ok(
            (!removed_indices.is_empty()).then_some(Operation::CreateIndex {
                new_indices,
                removed_indices,
            }),
        )
    })
    .await
}

/// Call it only while every row is merged: the column's field id may later be given to another column.
pub async fn drop_column(table: &Table, name: &str) -> Result<()> {
    let lock = CommitLock::acquire(table).await;
    table.refresh().await?.check_not_key(name)?;
    lock.commit_plan(|base| {
        let Some(id) = base.field_id(name) else {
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
        Ok(base.store(&settings)?.or(Some(Operation::Project {
            schema,
            preserves_nullability: true,
        })))
    })
    .await
}
