//! Replacing a table's columns, key and rows in one commit. Its earlier versions stay.
//!
//! Also detects an overwrite by another program, whose columns must not receive our unmerged rows.

use arrow::array::RecordBatch;
use arrow::datatypes::{FieldRef, Schema};
use lance::Dataset;
use lance::dataset::transaction::Operation;
use lance_core::datatypes::LANCE_FIELD_ID_KEY;
use memwal_schema::{Definition, SETTINGS_KEY};

use super::reshard::begin_sharding_epoch;
use crate::base::{OVERWRITE_KEY, stored_settings};
use crate::gc::sweeps::count_sweeps;
use crate::lance_schema::to_lance;
use crate::layout::TOMBSTONE;
use crate::{
    Base, Error, FragmentWriter, Layout, Result, Table, mem_wal_index, new_data_file_name,
};

/// Like [`super::reshard()`]. `rows` have the columns of `definition`, and no key twice.
pub async fn overwrite(
    table: &Table,
    definition: &Definition,
    rows: &[RecordBatch],
    carried_over: Vec<u8>,
) -> Result<()> {
    let (base, sweeps) = (table.refresh().await?, count_sweeps(table).await?);
    let columns = definition.stored_schema()?;
    if base.has_mem_wal_index() {
        mem_wal_index::check_publishable(&columns, definition.key.as_deref().unwrap_or_default())?;
    }
    let schema = to_lance(&columns)?;
    let mut fragments = Vec::new();
    if !rows.is_empty() {
        let layout = Layout::new(&schema, &[])?;
        let name = new_data_file_name(base.version());
        let mut writer =
            FragmentWriter::create(base.dataset(), table.dir(), name, schema.clone()).await?;
        for batch in rows {
            writer.write(&layout.to_base(batch)?).await?;
        }
        fragments.push(writer.finish(0).await?);
    }
    let switch = |base: &Base, sharding_epoch| {
        let settings = base.settings().overwritten(definition, sharding_epoch)?;
        let config = [
            (SETTINGS_KEY.into(), settings.encode()?),
            (OVERWRITE_KEY.into(), sharding_epoch.to_string()),
        ];
        let overwrite = Operation::Overwrite {
            fragments: fragments.clone(),
            schema: schema.clone(),
            config_upsert_values: Some(config.into()),
            initial_bases: None,
        };
        Ok(mem_wal_index::keeping_setting(overwrite.into(), base, None))
    };
    let shards = definition.shards.unwrap_or(1);
    begin_sharding_epoch(table, shards, carried_over, Some(sweeps), switch).await
}

/// Fails if an overwrite, or a restore across one, has given a field id of `written_for` to a column
/// of another name. Unmerged rows are matched to columns by id, so they would land in the wrong one.
pub async fn check_not_overwritten(base: &Base, written_for: &Schema) -> Result<()> {
    let Ok(old) = to_lance(written_for) else {
        return Ok(());
    };
    let has_ids = |field: &FieldRef| field.metadata().contains_key(LANCE_FIELD_ID_KEY);
    let is_renamed_in = |dataset: &Dataset| {
        old.fields_pre_order().any(|old| {
            let now = dataset.schema().field_by_id(old.id);
            old.name != TOMBSTONE && now.is_some_and(|now| now.name != old.name)
        })
    };
    let mut dataset = base.dataset().as_ref().clone();
    while written_for.fields().iter().any(has_ids) && is_renamed_in(&dataset) {
        let version = dataset.version_id();
        let made = dataset.read_transaction().await?.map(|made| made.operation);
        let before = predecessor(&dataset).await?;
        let settings_before = before.as_ref().map_or(Ok(None), stored_settings)?;
        let is_renumbered = match made {
            Some(Operation::Overwrite { .. }) => true,
            Some(Operation::Restore { .. }) => settings_before
                .is_some_and(|then| then.sharding_epoch != base.settings().sharding_epoch),
            _ => false,
        };
        if is_renumbered {
            return Err(Error::Damaged(format!(
                "another program gave it other columns in version {version}; to keep the writes \
                 that were not merged, restore the version before that and resume it; to go on \
                 without them, resume it, and run `memwal repair` if the log holds some"
            )));
        }
        let Some(before) = before else { break };
        dataset = before;
    }
    Ok(())
}

/// `None` for the first version, or if the one before has been deleted.
async fn predecessor(dataset: &Dataset) -> Result<Option<Dataset>> {
    use lance::Error::{DatasetNotFound, NotFound, VersionNotFound};
    if dataset.version_id() == 1 {
        return Ok(None);
    }
    match dataset.checkout_version(dataset.version_id() - 1).await {
        Err(NotFound { .. } | DatasetNotFound { .. } | VersionNotFound { .. }) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}
