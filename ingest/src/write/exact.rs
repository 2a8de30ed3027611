//! DDL that comes with rows: creating or overwriting a table with a body's exact Arrow columns, and
//! setting a first key.

use memwal_schema::Definition;
use memwal_storage::TableName;
use memwal_table::{ddl, marked_key};

use super::ShardBatch;
use crate::{Result, WritePath, WriteRequest};

impl WritePath {
    /// Creates the table from an Arrow body, and writes the rows. False if it exists and stays as it is.
    /// With `replace`, one that exists gets these columns and rows in place of its own, in one commit.
    pub async fn create_exact(
        &self,
        name: &TableName,
        mut request: WriteRequest,
        replace: bool,
    ) -> Result<bool> {
        if !replace && self.catalog.existing(name).await?.is_some() {
            return Ok(false);
        }
        let (row_pool, options) = (self.catalog.row_pool(), self.catalog.options());
        self.decoder.unpack(row_pool, &mut request).await?;
        let columns = request.body.arrow_schema(&options.limits)?;
        let marked = marked_key(&columns)?;
        let definition = match options.tables.get(name) {
            Some(declared) => declared.clone().with_arrow_schema(&columns, marked)?,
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
        let rows = ShardBatch::new(0, batches);
        let bytes = rows.memory_bytes().max(request.memory.bytes());
        row_pool
            .reserve_rows(name, &mut request.memory, bytes)
            .await?;
        if replace && let Some(table) = self.catalog.existing(name).await? {
            self.ddl
                .overwrite(table, &definition, &rows.batches)
                .await?;
            return Ok(true);
        }
        drop(rows);
        if !self.ddl.create_from_rows(name, &definition).await?.1 {
            return Ok(false);
        }
        self.write(name, request).await.map(|_| true)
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
        let columns = base.layout().columns();
        self.decoder.try_rows(rows, columns, key, None).await?;
        drop(base);
        self.ddl.set_key(table, key).await.map(drop)
    }
}
