//! DDL that comes with rows: creating or overwriting a table with a body's exact Arrow columns, and
//! setting a first key.

use arrow::array::{RecordBatch, new_null_array};
use arrow::datatypes::Schema;
use memwal_schema::{ColumnDefinition, Definition};
use memwal_storage::TableName;
use memwal_table::{ddl, marked_key};

use super::ShardBatch;
use crate::{Result, WritePath, WriteRequest};

/// What becomes of a table that is to be created, and exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfExists {
    Keep,
    /// It gets the new columns, key and rows in place of its own, in one commit.
    Replace,
    /// Like `Replace`, but it keeps its key, sequence, shards and embedded columns if the rows have the key's columns.
    ReplaceRows,
}

impl WritePath {
    /// Creates the table from an Arrow body, with its rows. False if it exists and stays as it is.
    pub async fn create_exact(
        &self,
        name: &TableName,
        mut request: WriteRequest,
        if_exists: IfExists,
    ) -> Result<bool> {
        let existing = self.catalog.existing(name).await?;
        if existing.is_some() && if_exists == IfExists::Keep {
            return Ok(false);
        }
        let (row_pool, options) = (self.catalog.row_pool(), self.catalog.options());
        self.decoder.unpack(row_pool, &mut request).await?;
        let columns = request.body.arrow_schema(&options.limits)?;
        let marked = marked_key(&columns)?;
        let has_column = |name: &String| columns.field_with_name(name).is_ok();
        let kept = existing
            .filter(|_| if_exists == IfExists::ReplaceRows)
            .map(|table| table.base());
        let kept = kept
            .filter(|base| base.layout().is_keyed() && base.settings().key.iter().all(has_column));
        let is_fed = |column: &ColumnDefinition| {
            column
                .embed
                .iter()
                .flatten()
                .any(|embed| has_column(&embed.from))
        };
        let kept = kept.map(|base| Definition {
            indexes: None,
            columns: base
                .definition()
                .columns
                .into_iter()
                .filter(is_fed)
                .map(ColumnDefinition::without_metadata)
                .collect(),
            ..base.settings().definition()
        });
        let definition = match options.tables.get(name).cloned().or(kept) {
            Some(declared) => declared.with_arrow_schema(&columns, marked)?,
            None => {
                let mut definition = Definition::default().with_arrow_schema(&columns, marked)?;
                definition.evolve = Some(false);
                definition.awaiting_key()
            }
        };
        let key = definition.key.as_deref().unwrap_or_default();
        let (whole, sequence) = (definition.whole_schema()?, definition.sequence.as_ref());
        let batches = self
            .decoder
            .try_rows(&request, &whole, key, sequence)
            .await?;
        let batches = batches
            .iter()
            .map(|batch| without_vectors(batch, &definition));
        let rows = ShardBatch::new(0, batches.collect::<memwal_table::Result<_>>()?);
        let bytes = rows.memory_bytes().max(request.memory.bytes());
        row_pool
            .reserve_rows(name, &mut request.memory, bytes)
            .await?;
        if if_exists != IfExists::Keep
            && let Some(table) = self.catalog.existing(name).await?
        {
            self.ddl
                .overwrite(table, &definition, &rows.batches)
                .await?;
            return Ok(true);
        }
        Ok(self
            .ddl
            .create_new(name, &definition, Some(&rows.batches))
            .await?
            .1)
    }

    /// The request's rows in these columns, as they would be written. Fails if one does not fit, or if a
    /// value of `key` comes twice.
    pub async fn preview(
        &self,
        rows: &WriteRequest,
        columns: &Schema,
        key: &[String],
    ) -> Result<Vec<RecordBatch>> {
        self.decoder.try_rows(rows, columns, key, None).await
    }

    /// Gives a key to a table that [awaits one](memwal_schema::Settings::awaits_key), for the sake of
    /// `rows`. It writes none of them, but changes nothing unless they could be written with that key.
    pub async fn set_key(
        &self,
        name: &TableName,
        key: &[String],
        rows: &WriteRequest,
    ) -> Result<()> {
        let table = self.catalog.table(name).await?;
        let base = table.base();
        if base.settings().key == key {
            return Ok(());
        }
        ddl::check_key_columns(&base, key)?;
        self.preview(rows, base.layout().columns(), key).await?;
        drop(base);
        self.ddl.set_key(table, key).await.map(drop)
    }
}

/// With nulls in the embedded columns, since a given vector may be that of another text.
fn without_vectors(
    batch: &RecordBatch,
    definition: &Definition,
) -> memwal_table::Result<RecordBatch> {
    let mut cells = batch.columns().to_vec();
    for column in &definition.columns {
        if let (Some(Some(_)), Ok(position)) =
            (&column.embed, batch.schema_ref().index_of(&column.name))
        {
            cells[position] = new_null_array(cells[position].data_type(), batch.num_rows());
        }
    }
    Ok(RecordBatch::try_new(batch.schema(), cells)?)
}
