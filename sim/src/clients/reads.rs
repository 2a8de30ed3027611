//! Reads the table in each way that there is, and holds every answer to the model.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::compute::{cast, filter_record_batch};
use arrow::datatypes::{DataType, Int64Type};
use async_trait::async_trait;
use futures::TryStreamExt;
use memwal_memory::Accountant;
use memwal_query::{Catalog, StorageCatalog};
use memwal_storage::{Cause, Storage, TableName};
use memwal_table::snapshot::{At, TableReader};
use memwal_table::{Error as TableError, Table, live_rows, scan_columns};

use super::Clients;
use super::writes::cell_of_c;
use crate::Outcome;
use crate::deployment::Server;
use crate::model::{Bearing, Key, ReadStart, Row, Rows};
use crate::process::Process;
use crate::store::Store;

/// The keys of client n are those from n times this on.
pub(crate) const KEYS_PER_CLIENT: Key = 1000;
pub(crate) const MAX_SHARDS: u32 = 3;

#[derive(Debug)]
struct OneTable(Arc<TableReader>);

#[async_trait]
impl Catalog for OneTable {
    async fn names(&self) -> memwal_query::Result<Vec<TableName>> {
        Ok(vec![self.0.table().name().clone()])
    }

    async fn reader(&self, _: &TableName) -> memwal_query::Result<Option<Arc<TableReader>>> {
        Ok(Some(self.0.clone()))
    }
}

impl Clients {
    async fn reader(&self, server: &Server) -> memwal_ingest::Result<Arc<TableReader>> {
        self.deployment.open(server).await?;
        let reader = server.engine.reader(&self.deployment.table, None).await;
        Ok(reader.map_err(TableError::from)?)
    }

    /// A node reads other nodes' logs, and so can see an entry before its writer knows that it has landed.
    fn bearing(&self) -> Bearing {
        if self.deployment.shape.nodes.is_some() {
            Bearing::Durable
        } else {
            Bearing::Binding
        }
    }

    /// Returns whether there was an answer.
    pub(crate) async fn look_up(self: &Arc<Self>, server: &Server) -> bool {
        let (this, asked) = (self.clone(), server.clone());
        let read = async move {
            let start = this.model.lock().begin_read();
            let keys = this.model.lock().keys();
            let reader = this.reader(&asked).await?;
            let found = async {
                memwal_query::lookup(&reader, &key_batch(&keys)?, None, At::Now)
                    .await?
                    .batches
                    .try_collect::<Vec<_>>()
                    .await
            };
            let batches = found.await.map_err(as_failure)?;
            this.check(
                &asked.process.name,
                "a lookup",
                &start,
                Some(&keys),
                &batches,
                this.bearing(),
            );
            Ok(())
        };
        self.ask(server, read).await.is_some()
    }

    pub(crate) async fn scan(self: &Arc<Self>, server: &Server) -> bool {
        let (this, asked) = (self.clone(), server.clone());
        let read = async move {
            let start = this.model.lock().begin_read();
            let batches = this
                .select_all(Arc::new(OneTable(this.reader(&asked).await?)))
                .await?;
            this.check(
                &asked.process.name,
                "a scan",
                &start,
                None,
                &batches,
                this.bearing(),
            );
            Ok(())
        };
        self.ask(server, read).await.is_some()
    }

    /// Scans from storage alone, in a process that has no claim.
    pub(crate) async fn scan_offline(&self, process: &Arc<Process>) -> bool {
        let start = self.model.lock().begin_read();
        match self
            .select_all(Arc::new(StorageCatalog(process.storage())))
            .await
        {
            Ok(batches) => self.check(
                &process.name,
                "a scan",
                &start,
                None,
                &batches,
                Bearing::Durable,
            ),
            Err(error) => {
                self.judge(&process.name, &error.into());
                return false;
            }
        }
        true
    }

    /// After a sync, the base table alone must hold all that was acknowledged before.
    pub(crate) async fn sync(self: &Arc<Self>, server: &Server) -> bool {
        let (this, asked) = (self.clone(), server.clone());
        let sync = async move {
            let start = this.model.lock().begin_read();
            this.deployment.open(&asked).await?;
            let version = asked.engine.sync(&this.deployment.table).await?;
            this.world.note(
                &asked.process.name,
                format_args!("has synced to version {version}"),
            );
            this.world.require(this.check_base(&start).await);
            Ok(())
        };
        self.ask(server, sync).await.is_some()
    }

    pub(crate) fn observer(&self) -> Storage {
        Storage::on(
            Arc::new(Store::Observing(self.world.clone())),
            &Accountant::new(0),
        )
    }

    /// The latest version must be readable, and hold a prefix of each client's writes to each shard.
    pub(crate) async fn check_base(&self, start: &ReadStart) -> Outcome {
        let table = Table::peek(&self.observer(), &self.deployment.table)
            .await?
            .ok_or("the table is gone")?;
        let (base, mut batches) = (table.base(), Vec::new());
        for fragment in base.dataset().get_fragments() {
            let (live, mut offsets) = (live_rows(&fragment).await?, 0..);
            for batch in scan_columns(&fragment, base.layout().nullable())
                .await?
                .try_collect::<Vec<_>>()
                .await?
            {
                let is_live = offsets
                    .by_ref()
                    .take(batch.num_rows())
                    .map(|offset| Some(live.contains(offset)));
                batches.push(filter_record_batch(&batch, &is_live.collect())?);
            }
        }
        self.check(
            "observer",
            &format!("version {}", base.version()),
            start,
            None,
            &batches,
            Bearing::None,
        );
        let (model, rows) = (self.model.lock(), by_key(&batches)?);
        // After a resharding, only keys that share a shard however many there are can be compared.
        let counts = if base.settings().sharding_epoch.is_some() {
            1..=MAX_SHARDS
        } else {
            base.settings().shards..=base.settings().shards
        };
        let keys = model.keys();
        let mut places: Vec<_> = keys.iter().map(|key| vec![key / KEYS_PER_CLIENT]).collect();
        for count in counts.filter(|_| self.deployment.shape.is_keyed) {
            for (indices, shard) in memwal_table::Router::with_shards(&base, count)
                .route(&key_batch(&keys)?)?
                .iter()
                .zip(0..)
            {
                indices
                    .values()
                    .iter()
                    .for_each(|index| places[*index as usize].push(shard));
            }
        }
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        places
            .into_iter()
            .zip(keys)
            .for_each(|(place, key)| groups.entry(place).or_default().push(key));
        // Without a key, a row may be in any shard.
        let is_comparable = self.deployment.shape.is_keyed
            || base.settings().shards == 1 && base.settings().sharding_epoch.is_none();
        groups
            .values()
            .filter(|_| is_comparable)
            .try_for_each(|keys| model.check_prefix(keys, &rows))
    }

    async fn select_all(
        &self,
        catalog: Arc<dyn Catalog>,
    ) -> memwal_table::Result<Vec<RecordBatch>> {
        let rows = async {
            self.queries
                .sql(catalog, "SELECT * EXCEPT (pad) FROM t".into(), At::Now)
                .await?
                .batches
                .try_collect()
                .await
        };
        rows.await.map_err(|error| match error {
            memwal_query::Error::InTable(_, cause) => as_failure(*cause),
            memwal_query::Error::Table(cause) => cause,
            other => as_failure(other),
        })
    }

    /// `keys` are those that were asked for, if not all were.
    fn check(
        &self,
        who: &str,
        read: &str,
        start: &ReadStart,
        keys: Option<&[Key]>,
        batches: &[RecordBatch],
        bearing: Bearing,
    ) {
        self.world.note(who, format_args!("reads {read}"));
        self.world.count("reads");
        let mut model = self.model.lock();
        let keys = keys.map_or_else(|| model.keys(), Vec::from);
        let outcome = by_key(batches).and_then(|rows| model.end_read(start, &keys, &rows, bearing));
        self.world
            .require(outcome.map_err(|problem| format!("{who}, in {read}: {problem}").into()));
    }
}

fn key_batch(keys: &[Key]) -> arrow::error::Result<RecordBatch> {
    RecordBatch::try_from_iter([("id", Arc::new(Int64Array::from(keys.to_vec())) as ArrayRef)])
}

fn by_key(batches: &[RecordBatch]) -> Outcome<Rows> {
    let mut rows = Rows::new();
    for batch in batches {
        for index in 0..batch.num_rows() {
            let cell = |name| {
                let column = cast(batch.column_by_name(name)?, &DataType::Int64).ok()?;
                let column = column.as_primitive::<Int64Type>();
                column.is_valid(index).then(|| column.value(index))
            };
            let key = cell("id").ok_or("a row has no key")?;
            if let Some(other) = ["c", "d"]
                .into_iter()
                .filter_map(cell)
                .find(|cell| *cell != cell_of_c(key))
            {
                return Err(format!(
                    "key {key} has {other} in a column that was renamed or added again"
                )
                .into());
            }
            if rows
                .insert(
                    key,
                    Row {
                        a: cell("a"),
                        b: cell("b"),
                    },
                )
                .is_some()
            {
                return Err(format!("key {key} is there twice").into());
            }
        }
    }
    Ok(rows)
}

/// The simulation's reads are valid, so whatever else goes wrong with one counts as a failure of storage.
fn as_failure(error: memwal_query::Error) -> TableError {
    match error {
        memwal_query::Error::Table(error) => error.of_job(),
        other => TableError::Storage(Cause::new(other)),
    }
}
