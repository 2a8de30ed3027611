//! Changing a field's metadata, and whether it may be null. Neither rewrites a row.

use std::collections::HashMap;

use arrow::datatypes::Field;

use super::find_field;
use super::rename::{check_not_key, projection};
use crate::{Base, CommitLock, Error, Result, Table};

/// The entries of a field's metadata that say how its values are stored.
const RESERVED_PREFIXES: [&str; 4] = [
    "memwal:",
    "lance:",
    "lance-encoding:blob",
    "ARROW:extension:",
];

#[derive(Clone, Debug, Default)]
pub struct FieldChange {
    pub nullable: Option<bool>,
    /// `None` removes an entry.
    pub metadata: HashMap<String, Option<String>>,
    /// Removes the entries that `metadata` does not name.
    pub replaces_metadata: bool,
}

impl FieldChange {
    /// Fails unless the field at `dotted` can change so, as far as that can be told without reading rows.
    pub fn check(&self, base: &Base, dotted: &str) -> Result<()> {
        if self.nullable == Some(true) && !find_field(base, dotted)?.1.is_nullable() {
            check_not_key(base, dotted)?;
        }
        match self.metadata.keys().find(|key| is_reserved(key)) {
            Some(key) => Err(Error::Invalid(format!(
                "the metadata `{key}` cannot be changed"
            ))),
            None => Ok(()),
        }
    }

    /// Fails if it forbids nulls, and the field has some.
    pub async fn check_rows(&self, base: &Base, dotted: &str) -> Result<()> {
        let (path, field) = find_field(base, dotted)?;
        if self.nullable == Some(false) && field.is_nullable() {
            let is_null = format!("`{}` IS NULL", path.0.join("`.`"));
            if Box::pin(base.dataset().count_rows(Some(is_null))).await? > 0 {
                return Err(Error::Conflict(format!("column `{dotted}` has nulls")));
            }
        }
        Ok(())
    }

    fn applied_to(&self, field: &Field) -> Field {
        let mut metadata = field.metadata().clone();
        metadata.retain(|key, _| is_reserved(key) || !self.replaces_metadata);
        for (key, value) in &self.metadata {
            match value {
                Some(value) => metadata.insert(key.clone(), value.clone()),
                None => metadata.remove(key),
            };
        }
        let is_nullable = self.nullable.unwrap_or(field.is_nullable());
        field
            .clone()
            .with_metadata(metadata)
            .with_nullable(is_nullable)
    }
}

fn is_reserved(key: &str) -> bool {
    RESERVED_PREFIXES
        .iter()
        .any(|prefix| key.starts_with(prefix))
}

/// To forbid nulls, the caller must have merged all earlier writes, and must block new ones meanwhile.
pub async fn change_field(table: &Table, dotted: &str, change: &FieldChange) -> Result<()> {
    let lock = CommitLock::acquire(table).await;
    change.check_rows(&*table.refresh().await?, dotted).await?;
    lock.commit_plan(|base| {
        let (path, field) = find_field(base, dotted)?;
        let changed = change.applied_to(field);
        let columns = path.change(base.layout().columns(), |_| Some(changed.clone()));
        (changed != *field)
            .then(|| projection(base, &columns, base.settings()))
            .transpose()
    })
    .await
}
