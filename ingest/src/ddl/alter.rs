//! Changes to a table's definition, shards, key and whole contents, while it takes writes.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use memwal_schema::Definition;
use memwal_storage::TableName;
use memwal_table::{Base, Error as TableError, ddl};

use crate::dedup::carried_over::CarriedOver;
use crate::dedup::offsets::AppliedOffsets;
use crate::{Ddl, LiveTable, Paused, Result, now_ms};

/// A change after which the shards log or route rows differently.
enum Switch<'a> {
    Shards(u32),
    Key(&'a [String]),
    Overwrite(&'a Definition, &'a [RecordBatch]),
    Restore(&'a Base),
    /// With the applied offsets that the emptied table starts from.
    Truncate(AppliedOffsets),
}

impl Ddl {
    /// Fails unless [`Self::alter`] may apply `definition`, as far as that can be told without reading rows.
    pub(super) fn check_alteration(
        base: &Base,
        definition: &Definition,
    ) -> memwal_table::Result<()> {
        let mut rest = definition.clone();
        if let Some(shards) = rest
            .shards
            .take()
            .filter(|count| *count != base.settings().shards)
        {
            ddl::check_shards(base, shards)?;
        }
        ddl::columns_to_widen(base, &rest).map(drop)
    }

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
        Self::check_alteration(&base, definition)?;
        let needs_pause = shards.is_some()
            || !ddl::columns_to_widen(&base, &rest)?.is_empty()
            || settings.updated(&rest)?.embedded != settings.embedded
            || rest.mem_wal_index == Some(!base.has_mem_wal_index())
            || (rest.sequence.is_some() && rest.sequence != settings.sequence);
        drop(base);
        if !needs_pause {
            table.alter(&rest).await?;
            return Ok(table);
        }
        let paused = Paused::new(&self.catalog, table).await?;
        let wider = ddl::columns_to_widen(&paused.base(), &rest)?;
        // Each widening is a commit of its own, so no later one may be refused.
        for column in wider.iter().skip(1) {
            Box::pin(ddl::check_values_fit(
                &*paused.table().refresh().await?,
                column,
            ))
            .await?;
        }
        for column in &wider {
            ddl::widen_column(paused.table(), column).await?;
        }
        paused.alter(&rest).await?;
        let shards = shards.filter(|count| *count != paused.base().settings().shards);
        match shards.map(Switch::Shards) {
            Some(switch) => self.begin_sharding_epoch(paused, switch).await,
            None => Ok(paused.resume()),
        }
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
        let switch = Switch::Overwrite(definition, rows);
        let outcome = self.begin_sharding_epoch(paused, switch).await.map(drop);
        self.catalog.placement().announce(&name).await;
        outcome
    }

    /// Commits a new version with the columns and rows of `earlier`, and returns its number. Writes wait
    /// meanwhile. Kafka sources go on where they were.
    pub async fn restore(&self, name: &TableName, earlier: &Base) -> Result<u64> {
        let table = self.catalog.table(name).await?;
        ddl::check_restore(&table.base(), earlier)?;
        let paused = Paused::new(&self.catalog, table).await?;
        let switch = Switch::Restore(earlier);
        let reopened = self.begin_sharding_epoch(paused, switch).await;
        self.catalog.placement().announce(name).await;
        Ok(reopened?.base().version())
    }

    /// Deletes all rows, and in the same commit moves the applied offsets to `starts`, which fences off
    /// writers of earlier rounds. It does nothing if `is_done` holds of the shards' applied offsets, which
    /// is checked while writes are paused.
    pub async fn truncate(
        &self,
        table: Arc<LiveTable>,
        starts: AppliedOffsets,
        is_done: impl Fn(&[AppliedOffsets]) -> bool,
    ) -> Result<()> {
        let name = table.name().clone();
        let paused = Paused::new(&self.catalog, table).await?;
        if is_done(&paused.applied_offsets()?) {
            return Ok(());
        }
        let emptied = self
            .begin_sharding_epoch(paused, Switch::Truncate(starts))
            .await;
        self.catalog.placement().announce(&name).await;
        emptied.map(drop)
    }

    /// Gives a key to a table that [awaits one](memwal_schema::Settings::awaits_key).
    pub async fn set_key(&self, table: Arc<LiveTable>, key: &[String]) -> Result<Arc<LiveTable>> {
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
        let replaces_rows = matches!(
            switch,
            Switch::Overwrite(..) | Switch::Restore(_) | Switch::Truncate(_)
        );
        let deletes = match replaces_rows {
            true => Default::default(),
            false => Box::pin(paused.shared.deletes.carry_over()).await?,
        };
        let mut carried_over = CarriedOver::new(
            paused.past_sharding_epochs().to_vec(),
            paused.applied_offsets()?,
            paused.shared.records.lock().all(),
            deletes,
            now_ms(),
        );
        if replaces_rows {
            // Idempotency records and remembered deletes describe rows that are gone. Only the applied
            // offsets carry over, so that sources resume where they were.
            carried_over = CarriedOver {
                applied_offsets: carried_over.applied_offsets,
                ..CarriedOver::default()
            };
        }
        if let Switch::Truncate(starts) = &switch {
            carried_over.applied_offsets.extend(starts.clone());
        }
        let carried_over = serde_json::to_vec(&carried_over)
            .map_err(|error| TableError::Invalid(error.to_string()))?;

        paused.close(TableError::Resharded).await;
        let switched = match switch {
            Switch::Shards(shards) => ddl::reshard(table, shards, carried_over).await,
            Switch::Key(key) => Box::pin(ddl::set_key(table, key, carried_over)).await,
            Switch::Restore(earlier) => Box::pin(ddl::restore(table, earlier, carried_over)).await,
            Switch::Truncate(_) => Box::pin(ddl::truncate(table, carried_over)).await,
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
