//! Replacing a table's columns, key and rows in one commit. Its earlier versions stay.

use arrow::array::RecordBatch;
use lance::dataset::transaction::Operation;
use lance_core::datatypes::Schema as LanceSchema;

use crate::settings::SETTINGS_KEY;
use crate::{Base, Definition, FragmentWriter, Layout, Result, Table, new_data_file_name};

impl Table {
    /// Like [`Self::reshard`]. `rows` have the columns of `definition`, and no key twice.
    pub async fn overwrite(
        &self,
        definition: &Definition,
        rows: &[RecordBatch],
        inheritance: Vec<u8>,
    ) -> Result<()> {
        let (base, sweeps) = (self.refresh().await?, self.sweeps().await?);
        let schema = LanceSchema::try_from(&definition.stored_schema()?)?;
        let mut fragments = Vec::new();
        if !rows.is_empty() {
            let layout = Layout::new(&schema, &[])?;
            let name = new_data_file_name();
            let mut writer =
                FragmentWriter::create(base.dataset(), self.dir(), name, schema.clone()).await?;
            for batch in rows {
                writer.write(&layout.to_base(batch)?).await?;
            }
            fragments.push(writer.finish(0).await?);
        }
        let switch = |base: &Base, era| {
            let settings = base.settings().overwritten(definition, era)?;
            Ok(Operation::Overwrite {
                fragments: fragments.clone(),
                schema: schema.clone(),
                config_upsert_values: Some([(SETTINGS_KEY.into(), settings.encode()?)].into()),
                initial_bases: None,
            })
        };
        let shards = definition.shards.unwrap_or(1);
        self.begin_era(shards, inheritance, Some(sweeps), switch)
            .await
    }
}
