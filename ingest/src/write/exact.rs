//! Creating a table that has exactly the Arrow columns of its first rows.

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, FieldRef, Schema};
use memwal_decode::UnknownFields;
use memwal_schema::Definition;
use memwal_storage::TableName;
use memwal_table::marked_key;

use super::condition::refuse_repeats;
use super::evolve::target;
use super::route::ShardBatch;
use crate::ddl::alter::Switch;
use crate::shard_writer::resolve::keys_of;
use crate::{Engine, Result, WriteRequest};

impl Engine {
    /// Creates the table from an Arrow body, and writes the rows. False if it exists and stays as it is.
    /// With `replace`, one that exists gets these columns and rows in place of its own, in one commit.
    pub async fn create_exact(
        &self,
        name: &TableName,
        mut request: WriteRequest,
        replace: bool,
    ) -> Result<bool> {
        if !replace && self.existing(name).await?.is_some() {
            return Ok(false);
        }
        self.unpack(&mut request).await?;
        let columns = request.body.arrow_schema(&self.options().limits)?;
        let marked = marked_key(&columns)?;
        let definition = match self.options().tables.get(name) {
            Some(declared) => declared.clone().with_arrow_schema(&columns, marked)?,
            None => {
                let mut definition = Definition::default().with_arrow_schema(&columns, marked)?;
                definition.evolve = Some(false);
                definition.awaiting_key()
            }
        };
        let key = definition.key.as_deref().unwrap_or_default();
        let batches = self
            .try_rows(
                &request,
                &definition.whole_schema()?,
                key,
                definition.sequence.as_ref(),
            )
            .await?;
        let rows = ShardBatch { shard: 0, batches };
        let bytes = rows.memory_bytes().max(request.memory.bytes());
        self.reserve_rows(name, &mut request.memory, bytes).await?;
        if replace && let Some(table) = self.existing(name).await? {
            let paused = self.pause(table).await?;
            // An overwrite removes every index.
            let kept = Definition {
                mem_wal_index: Some(paused.table().base().has_mem_wal_index()),
                ..Definition::default()
            };
            let switch = Switch::Overwrite(&definition, &rows.batches);
            let overwritten = async {
                self.begin_sharding_epoch(paused, switch)
                    .await?
                    .alter(&kept)
                    .await
            };
            let outcome = overwritten.await;
            self.announce(name).await;
            return outcome.map(|()| true);
        }
        drop(rows);
        if !self.create_from_rows(name, &definition).await?.1 {
            return Ok(false);
        }
        self.write(name, request).await.map(|_| true)
    }

    /// Decodes the rows for a table that is not so yet. Fails unless they fit, and no key comes twice.
    pub(crate) async fn try_rows(
        &self,
        request: &WriteRequest,
        columns: &Schema,
        key: &[String],
        sequence: Option<&String>,
    ) -> Result<Vec<RecordBatch>> {
        let with_key = |field: &FieldRef| {
            Field::clone(field).with_nullable(field.is_nullable() && !key.contains(field.name()))
        };
        let columns = Schema::new(columns.fields().iter().map(with_key).collect::<Vec<_>>());
        let mut key_columns = columns.fields().to_vec();
        key_columns.retain(|field| key.contains(field.name()));
        let trial = target(
            request.op,
            &columns.into(),
            key,
            sequence,
            UnknownFields::Reject,
            self.options().limits,
        );
        let batches = self.decode(request, trial).await?.batches;
        if !key.is_empty() {
            refuse_repeats(&keys_of(&Schema::new(key_columns).into(), &batches)?)?;
        }
        Ok(batches)
    }
}
