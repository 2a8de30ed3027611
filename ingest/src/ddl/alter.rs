//! Changes to a table's columns, settings and shards, while it takes writes.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use memwal_schema::Definition;
use memwal_storage::TableName;
use memwal_table::{Base, Error as TableError, ddl};
use serde::Deserialize;

use crate::dedup::carried_over::CarriedOver;
use crate::{Ddl, LiveTable, Paused, Result, now_ms};

/// A new name for a column or a member of a struct, another type, or both.
#[derive(Clone, Debug, Default, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ColumnChange {
    #[serde(alias = "rename")]
    pub name: Option<String>,
    #[serde(rename = "type")]
    pub type_name: Option<String>,
}

/// A change after which the shards log or route rows differently.
enum Switch<'a> {
    Shards(u32),
    Key(&'a [String]),
    Overwrite(&'a Definition, &'a [RecordBatch]),
}

impl Ddl {
    /// Applies a definition to a table that exists. If any part of it is not allowed, nothing changes.
    pub(super) async fn alter(
        &self,
        table: Arc<LiveTable>,
        definition: &Definition,
    ) -> Result<Arc<LiveTable>> {
        table.refresh_if_shared().await?;
        let (base, mut rest) = (table.base(), definition.clone());
        let settings = base.settings();
        let shards = rest.shards.take().filter(|count| *count != settings.shards);
        if let Some(shards) = shards {
            ddl::check_shards(&base, shards)?;
        }
        let needs_pause = shards.is_some()
            || !ddl::columns_to_widen(&base, &rest)?.is_empty()
            || rest.mem_wal_index == Some(!base.has_mem_wal_index())
            || (rest.sequence.is_some() && rest.sequence != settings.sequence);
        drop(base);
        if !needs_pause {
            table.alter(&rest).await?;
            return Ok(table);
        }
        let paused = Paused::new(&self.catalog, table).await?;
        for column in ddl::columns_to_widen(&paused.base(), &rest)? {
            ddl::widen_column(paused.table(), &column).await?;
        }
        paused.alter(&rest).await?;
        let shards = shards.filter(|count| *count != paused.base().settings().shards);
        match shards.map(Switch::Shards) {
            Some(switch) => self.begin_sharding_epoch(paused, switch).await,
            None => Ok(paused.resume()),
        }
    }

    /// Changes a field's type, then its name. Both are checked before either is done.
    pub async fn change_column(
        &self,
        table: &TableName,
        column: &str,
        change: &ColumnChange,
    ) -> Result<Arc<LiveTable>> {
        if change.name.is_none() && change.type_name.is_none() {
            let advice = "give the column's new `name`, its new `type`, or both";
            return Err(TableError::Invalid(advice.into()).into());
        }
        let new_name = change.name.as_deref().filter(|name| *name != column);
        let check = |base: &Base| {
            ddl::find_field(base, column)?;
            if let Some(name) = new_name {
                ddl::check_rename(base, column, name)?;
            }
            match &change.type_name {
                Some(type_name) => ddl::retyped_column(base, column, type_name).map(drop),
                None => Ok(()),
            }
        };
        let table = self.catalog.table(table).await?;
        check(&table.base())?;
        let paused = Paused::new(&self.catalog, table).await?;
        check(&paused.base())?;
        if let Some(type_name) = &change.type_name {
            ddl::retype_field(paused.table(), column, type_name).await?;
        }
        if let Some(name) = new_name {
            ddl::rename_column(paused.table(), column, name).await?;
        }
        Ok(self.unpause(paused).await)
    }

    pub async fn drop_column(&self, table: &TableName, column: &str) -> Result<Arc<LiveTable>> {
        let table = self.catalog.table(table).await?;
        ddl::find_field(&table.base(), column)?;
        let paused = Paused::new(&self.catalog, table).await?;
        ddl::drop_column(paused.table(), column).await?;
        Ok(self.unpause(paused).await)
    }

    /// Ends a pause in which the columns have changed.
    async fn unpause(&self, paused: Paused) -> Arc<LiveTable> {
        paused.unwidenable.lock().clear();
        let table = paused.resume();
        self.catalog.placement().announce(table.name()).await;
        table
    }

    /// Widens the column `name` to its type in `wanted`, because rows need that. If it cannot be, such
    /// rows are rejected from now on. The caller must have left the table.
    pub(crate) async fn widen_for_rows(
        &self,
        table: Arc<LiveTable>,
        wanted: &Schema,
        name: &str,
    ) -> Result<()> {
        let (column, table_name) = (wanted.field_with_name(name)?, table.name().clone());
        let paused = Paused::new(&self.catalog, table).await?;
        match ddl::widen_column(paused.table(), column).await {
            Err(error @ TableError::Conflict(_)) => {
                tracing::warn!(table = %paused.name(), "{error}");
                paused.unwidenable.lock().insert(name.into());
            }
            Err(TableError::NoSuchColumn(_)) => {}
            outcome => {
                outcome?;
                drop(paused);
                self.catalog.placement().announce(&table_name).await;
            }
        }
        Ok(())
    }

    /// Replaces the table's columns, key and rows in one commit. `rows` have no key twice.
    pub(crate) async fn overwrite(
        &self,
        table: Arc<LiveTable>,
        definition: &Definition,
        rows: &[RecordBatch],
    ) -> Result<()> {
        let name = table.name().clone();
        let paused = Paused::new(&self.catalog, table).await?;
        // An overwrite removes every index.
        let kept = Definition {
            mem_wal_index: Some(paused.base().has_mem_wal_index()),
            ..Definition::default()
        };
        let switch = Switch::Overwrite(definition, rows);
        let outcome = match self.begin_sharding_epoch(paused, switch).await {
            Ok(reopened) => reopened.alter(&kept).await,
            Err(error) => Err(error),
        };
        self.catalog.placement().announce(&name).await;
        outcome
    }

    /// Gives a key to a table that [awaits one](memwal_schema::Settings::awaits_key).
    pub(crate) async fn set_key(
        &self,
        table: Arc<LiveTable>,
        key: &[String],
    ) -> Result<Arc<LiveTable>> {
        let name = &table.name().clone();
        let paused = Paused::new(&self.catalog, table).await?;
        let base = paused.base();
        if base.settings().key == key {
            return Ok(paused.resume());
        }
        Box::pin(ddl::check_key(&base, key)).await?;
        drop(base);
        let keyed = self.begin_sharding_epoch(paused, Switch::Key(key)).await;
        self.catalog.placement().announce(name).await;
        keyed
    }

    /// Closes the table, commits the switch with the carried-over state, and opens the table again.
    /// Writes that wait at the barrier continue on the reopened table.
    async fn begin_sharding_epoch(
        &self,
        paused: Paused,
        switch: Switch<'_>,
    ) -> Result<Arc<LiveTable>> {
        let (table, name) = (paused.table(), paused.name());
        let _name = self.catalog.lock_name(name).await?;
        table.check_running()?;
        let deletes = match switch {
            Switch::Overwrite(..) => Default::default(),
            _ => Box::pin(paused.shared.deletes.carry_over()).await?,
        };
        let mut carried_over = CarriedOver::new(
            paused.past_sharding_epochs().to_vec(),
            paused.applied_offsets()?,
            paused.shared.records.lock().all(),
            deletes,
            now_ms(),
        );
        if let Switch::Overwrite(..) = switch {
            // Idempotency records and remembered deletes describe rows that are gone. Only the applied
            // offsets carry over, so that sources resume where they were.
            carried_over = CarriedOver {
                applied_offsets: carried_over.applied_offsets,
                ..CarriedOver::default()
            };
        }
        let carried_over = serde_json::to_vec(&carried_over)
            .map_err(|error| TableError::Invalid(error.to_string()))?;

        paused.close(TableError::Resharded).await;
        let switched = match switch {
            Switch::Shards(shards) => ddl::reshard(table, shards, carried_over).await,
            Switch::Key(key) => Box::pin(ddl::set_key(table, key, carried_over)).await,
            Switch::Overwrite(definition, rows) => {
                Box::pin(ddl::overwrite(table, definition, rows, carried_over)).await
            }
        };
        if let Err(fatal) = switched.clone()
            && fatal.is_fatal()
        {
            self.catalog.set_slot(name, Some(Err(fatal.clone())));
            return Err(fatal.into());
        }
        // After a non-fatal failure the commit is indeterminate. Reopening reads whichever state is stored.
        let reopened = self.catalog.open(name).await;
        Ok(switched.and(reopened)?)
    }
}
