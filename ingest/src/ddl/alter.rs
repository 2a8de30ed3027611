//! Changes to a table's columns, settings and shards, while it takes writes.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema};
use memwal_decode::{Target, Widening};
use memwal_schema::Definition;
use memwal_storage::TableName;
use memwal_table::{Base, Error as TableError, ddl};
use serde::Deserialize;

use crate::dedup::carried_over::CarriedOver;
use crate::{Ddl, LiveTable, Paused, Result, now_ms};

/// A new name for a column, a wider type, or both.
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

impl LiveTable {
    /// Makes decoding into `target` stop at a value that needs a wider column, if that column may be widened.
    pub fn widening(&self, base: &Base, target: Target) -> Target {
        let unwidenable = self.unwidenable.lock();
        target.widening(|column| {
            if unwidenable.contains(column.name()) {
                Widening::Never
            } else {
                ddl::allowed_widening(base, column)
            }
        })
    }
}

impl Ddl {
    /// Applies a definition to a table that exists. If any part of it is not allowed, nothing changes.
    pub(super) async fn alter(
        &self,
        table: Arc<LiveTable>,
        definition: &Definition,
    ) -> Result<Arc<LiveTable>> {
        table.refresh_if_shared().await?;
        let (base, mut rest) = (table.table().base(), definition.clone());
        let shards = rest
            .shards
            .take()
            .filter(|shards| *shards != base.settings().shards);
        shards
            .map(|shards| ddl::check_shards(&base, shards))
            .transpose()?;
        let needs_pause = shards.is_some()
            || !ddl::columns_to_widen(&base, &rest)?.is_empty()
            || rest
                .mem_wal_index
                .is_some_and(|wanted| wanted != base.has_mem_wal_index())
            || (rest.sequence.is_some() && rest.sequence != base.settings().sequence);
        drop(base);
        if !needs_pause {
            table.alter(&rest).await?;
            return Ok(table);
        }
        let paused = Paused::new(&self.catalog, table).await?;
        for column in ddl::columns_to_widen(&paused.table().base(), &rest)? {
            ddl::widen_column(paused.table(), &column).await?;
        }
        paused.alter(&rest).await?;
        match shards.filter(|shards| *shards != paused.table().base().settings().shards) {
            Some(shards) => {
                self.begin_sharding_epoch(paused, Switch::Shards(shards))
                    .await
            }
            None => Ok(paused.resume()),
        }
    }

    /// Widens a column, then renames it. Both are checked before either is done.
    pub async fn change_column(
        &self,
        table: &TableName,
        column: &str,
        change: &ColumnChange,
    ) -> Result<Arc<LiveTable>> {
        if change.name.is_none() && change.type_name.is_none() {
            return Err(TableError::Invalid(
                "give the column's new `name`, its new `type`, or both".into(),
            )
            .into());
        }
        let new_name = change.name.as_deref().filter(|name| *name != column);
        let plan = |base: &Base| {
            base.column(column)?;
            new_name
                .map(|name| ddl::check_rename(&base, column, name))
                .transpose()?;
            let definition = change
                .type_name
                .as_ref()
                .map(|type_name| Definition::of_column(column, type_name));
            definition.map_or(Ok(Vec::new()), |definition| {
                ddl::columns_to_widen(&base, &definition)
            })
        };
        let table = self.catalog.table(table).await?;
        plan(&table.table().base())?;
        let paused = Paused::new(&self.catalog, table).await?;
        for wider in plan(&paused.table().base())? {
            ddl::widen_column(paused.table(), &wider).await?;
        }
        if let Some(name) = new_name {
            ddl::rename_column(paused.table(), column, name).await?;
        }
        Ok(self.unpause(paused).await)
    }

    pub async fn drop_column(&self, table: &TableName, column: &str) -> Result<Arc<LiveTable>> {
        let table = self.catalog.table(table).await?;
        table.table().base().column(column)?;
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
        let (column, table_name): (&Field, _) =
            (wanted.field_with_name(name)?, table.name().clone());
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
            mem_wal_index: Some(paused.table().base().has_mem_wal_index()),
            ..Definition::default()
        };
        let switch = Switch::Overwrite(definition, rows);
        let outcome = async {
            self.begin_sharding_epoch(paused, switch)
                .await?
                .alter(&kept)
                .await
        }
        .await;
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
        let base = paused.table().base();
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
        let _name = self.catalog.lock_name(paused.name()).await?;
        paused.table().check_running()?;
        let mut carried_over = CarriedOver::new(
            paused.shared.carried_over.sharding_epochs.clone(),
            paused.applied_offsets()?,
            paused.shared.records.lock().all(),
            paused.shared.deletes.read().chosen(|_| true),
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
            Switch::Shards(shards) => ddl::reshard(paused.table(), shards, carried_over).await,
            Switch::Key(key) => Box::pin(ddl::set_key(paused.table(), key, carried_over)).await,
            Switch::Overwrite(definition, rows) => {
                Box::pin(ddl::overwrite(
                    paused.table(),
                    definition,
                    rows,
                    carried_over,
                ))
                .await
            }
        };
        if let Err(fatal) = switched.clone()
            && fatal.is_fatal()
        {
            self.catalog
                .set_slot(paused.name(), Some(Err(fatal.clone())));
            return Err(fatal.into());
        }
        // After a non-fatal failure the commit is indeterminate. Reopening reads whichever state is stored.
        let reopened = self.catalog.open(paused.name()).await;
        Ok(switched.and(reopened)?)
    }
}
