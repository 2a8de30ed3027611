//! All the tables of a data directory.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::join_all;
use futures::{FutureExt, StreamExt, stream};
use memwal_schema::Definition;
use memwal_storage::{Storage, TableName};
use memwal_table::{Error as TableError, Table, ddl};
use parking_lot::RwLock;

use crate::catalog::live_table::Company;
use crate::catalog::locks::{Catalog, NameGuard};
use crate::memory::budget::Stage;
use crate::placement::directory_owner::DirectoryOwner;
use crate::resources::Resources;
use crate::{Cluster, LiveTable, Options, Reservation, Result};

pub(crate) const TABLES_AT_ONCE: usize = 4;

/// A table that is being served, or why it could not be opened.
pub(crate) type Slot = memwal_table::Result<Arc<LiveTable>>;

/// Serves the tables of one data directory. On a single-threaded runtime, all its work shares that thread.
#[derive(Debug)]
pub struct Engine {
    pub(crate) storage: Storage,
    pub(crate) resources: Resources,
    pub(crate) cluster: Option<Arc<dyn Cluster>>,
    tables: RwLock<BTreeMap<TableName, Slot>>,
    /// The id that each name's table had when it was last loaded.
    pub(crate) table_ids: parking_lot::Mutex<BTreeMap<TableName, uuid::Uuid>>,
    catalog: Catalog,
    is_recovered: AtomicBool,
    pub(crate) directory_owner: DirectoryOwner,
    pub(crate) is_replaced: AtomicBool,
    /// The declared tables whose definitions storage has kept from being applied.
    pub(crate) undeclared: parking_lot::Mutex<Vec<TableName>>,
}

impl Engine {
    /// Creates the directory if need be. No table is opened before [`Self::recover`].
    pub fn new(data: &Path, options: Options) -> Result<Self> {
        Self::on(Storage::local(data, options.cache_bytes())?, options)
    }

    /// Like [`Self::new`], on any storage.
    pub fn on(storage: Storage, options: Options) -> Result<Self> {
        Ok(Self {
            directory_owner: DirectoryOwner::new(&storage),
            is_replaced: AtomicBool::new(false),
            undeclared: Default::default(),
            storage,
            resources: Resources::new(options.fitted()).map_err(TableError::from)?,
            cluster: None,
            tables: RwLock::default(),
            table_ids: Default::default(),
            catalog: Catalog::default(),
            is_recovered: AtomicBool::new(false),
        })
    }

    /// Makes the engine a node, which has only the shards that the cluster's roster gives it.
    pub fn in_cluster(self, cluster: Arc<dyn Cluster>) -> Self {
        Self {
            cluster: Some(cluster),
            ..self
        }
    }

    /// Takes over every table. One that cannot be opened does not keep the others from it.
    /// Requests that come meanwhile wait.
    pub async fn recover(&self) -> Result<()> {
        if self.is_recovered() {
            return Ok(());
        }
        let _catalog = self.catalog.lock_all().await;
        if !self.is_recovered() {
            // If this fails, so does each table, and all are tried again.
            drop(self.check_directory().await);
            if self.cluster.is_some() && self.options().role.writes() {
                // A server that had the directory alone gives way to a cluster as to a successor.
                drop(self.directory_owner.check().await);
            }
            let names = self.storage.table_names().await?;
            let opening: Vec<_> = names.iter().map(|name| self.open(name)).collect();
            stream::iter(opening)
                .buffer_unordered(TABLES_AT_ONCE)
                .count()
                .await;
            self.is_recovered.store(true, Ordering::Release);
        }
        Ok(())
    }

    pub fn is_recovered(&self) -> bool {
        self.is_recovered.load(Ordering::Acquire)
    }

    /// The options in force, which a small memory budget may have lowered.
    pub fn options(&self) -> &Options {
        &self.resources.options
    }

    /// The memory that rows take now.
    pub fn row_bytes(&self) -> usize {
        self.resources.budget.used_bytes()
    }

    pub fn key_index_bytes(&self) -> usize {
        self.resources.key_index_memory.used_bytes()
    }

    /// Grows or shrinks a reservation. If memory is short, waits briefly and then refuses.
    pub async fn reserve(&self, reservation: &mut Reservation, bytes: usize) -> Result<()> {
        self.resources
            .budget
            .resize(reservation, bytes, Stage::Decoded)
            .await
    }

    /// Like [`Self::reserve`], for a body that is arriving. It counts against its table's share, and
    /// gives way to rows that are further along.
    pub async fn reserve_body(
        &self,
        table: Option<&TableName>,
        reservation: &mut Reservation,
        bytes: usize,
    ) -> Result<()> {
        let budget = &self.resources.budget;
        budget.assign(reservation, table);
        budget.resize(reservation, bytes, Stage::Arriving).await
    }

    /// Like [`Self::reserve`], for rows that are decoded already. Their count of bytes includes an
    /// estimate for their keys, which must not make them wait for more than there can ever be.
    pub(crate) async fn reserve_rows(
        &self,
        table: &TableName,
        reservation: &mut Reservation,
        bytes: usize,
    ) -> Result<()> {
        const FEW_BYTES: usize = 4 * Reservation::FREE_BYTES;
        let budget = &self.resources.budget;
        let stage = if reservation.bytes() == 0 && bytes > FEW_BYTES {
            Stage::Arriving
        } else {
            Stage::Decoded
        };
        budget.assign(reservation, Some(table));
        budget
            .resize(reservation, bytes.min(budget.total_bytes() / 2), stage)
            .await
    }

    /// Every table by name, with the reason if it could not be opened.
    pub fn tables(&self) -> Vec<(TableName, Result<Arc<LiveTable>>)> {
        let tables = self.tables.read();
        tables
            .iter()
            .map(|(name, slot)| (name.clone(), slot.clone().map_err(Into::into)))
            .collect()
    }

    pub async fn table(&self, name: &TableName) -> Result<Arc<LiveTable>> {
        match self.slot(name) {
            Some(Ok(table)) if !self.is_outdated(&table) => Ok(table),
            _ => Box::pin(self.table_as_assigned(name)).await,
        }
    }

    /// Creates the table or applies the definition to it. Returns whether it was created.
    pub async fn define(
        &self,
        name: &TableName,
        definition: &Definition,
    ) -> Result<(Arc<LiveTable>, bool)> {
        ddl::check_index_columns(&self.storage, name, definition).await?;
        self.apply(name, definition).await
    }

    /// Like [`Self::define`], but an index may wait for a column that rows will add.
    pub(crate) async fn apply(
        &self,
        name: &TableName,
        definition: &Definition,
    ) -> Result<(Arc<LiveTable>, bool)> {
        let (table, created) = self.find_or_create(name, definition).await?;
        if created {
            return Ok((table, true));
        }
        let altered = self.alter(table, definition).await;
        self.announce(name).await;
        Ok((altered?, false))
    }

    /// Opens a stopped table again. If it was restored to an old version, it goes on from there.
    pub async fn accept_restore(&self, name: &TableName) -> Result<Arc<LiveTable>> {
        self.change_catalog(name, self.resume(name)).await
    }

    pub async fn drop_table(&self, name: &TableName) -> Result<()> {
        self.change_catalog(name, self.remove(name)).await
    }

    /// Makes a change while no other node has the table and its name is locked, then tells the others.
    pub(crate) async fn change_catalog<T>(
        &self,
        name: &TableName,
        change: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let outcome = {
            let _lease = self.lease_table(name).await?;
            let _name = self.lock_name(name).await?;
            if self.is_one_of_many() {
                drop(self.find(name).await);
            }
            Box::pin(change).await
        };
        self.post_news().await;
        self.announce(name).await;
        outcome
    }

    async fn resume(&self, name: &TableName) -> Result<Arc<LiveTable>> {
        self.check_directory().await?;
        if let Ok(table) = self.slot(name).ok_or(TableError::NotFound)? {
            match table
                .table()
                .refresh()
                .await
                .and(table.table().check_running())
            {
                Err(reason @ TableError::Damaged(_)) => table.close(reason).await,
                other => return Ok(other.map(|()| table)?),
            }
        }
        self.storage.forget_cached();
        if let Some(table) = Table::open(&self.storage, name).await? {
            ddl::accept_restore(&table).await?;
        }
        Ok(self.open(name).await?)
    }

    async fn remove(&self, name: &TableName) -> Result<()> {
        self.check_directory().await?;
        let slot = self.slot(name);
        if slot.is_none() && !ddl::is_being_dropped(&self.storage, name).await? {
            return Err(TableError::NotFound.into());
        }
        if let Some(Ok(table)) = slot {
            if let Err(moved @ TableError::Fenced(_)) = table.table().check_running() {
                return Err(moved.into());
            }
            table.close(TableError::NotFound).await;
        }
        let deleted = ddl::drop_table(&self.storage, name).await;
        match &deleted {
            Ok(()) => self.tables.write().remove(name),
            Err(error) => self.tables.write().insert(name.clone(), Err(error.clone())),
        };
        Ok(deleted?)
    }

    /// Brings what is acknowledged into the base tables, then stops them. Nothing is lost if the
    /// caller gives up waiting: the next start replays the log.
    pub async fn shut_down(&self) {
        let _catalog = self.catalog.lock_all().await;
        let tables = self.tables().into_iter().filter_map(|(_, slot)| slot.ok());
        join_all(tables.map(finish).collect::<Vec<_>>()).await;
    }

    pub(crate) async fn find_or_create(
        &self,
        name: &TableName,
        definition: &Definition,
    ) -> Result<(Arc<LiveTable>, bool)> {
        if let Some(table) = self.existing(name).await? {
            return Ok((table, false));
        }
        let create = async {
            match self.find(name).await {
                Err(TableError::NotFound) => {}
                found => return Ok((found?, false)),
            }
            let table = ddl::create(&self.storage, name, definition).await?;
            self.note_table_id(name, Some(table.base().settings().id));
            Ok((self.serve(name, Ok(table)).await?, true))
        };
        self.change_catalog(name, create).await
    }

    pub(crate) async fn lock_name(&self, name: &TableName) -> Result<NameGuard<'_>> {
        self.recover().await?;
        Ok(self.catalog.lock(name).await)
    }

    /// A table that storage kept from opening is tried again.
    pub(crate) async fn find(&self, name: &TableName) -> Slot {
        match self.slot(name) {
            None if self.is_one_of_many() => self.open(name).await,
            // It may be a table of the server that has replaced us.
            None => self.check_directory().await.and(Err(TableError::NotFound)),
            Some(Ok(table)) if self.must_reopen(&table) => self.reopen(name).await,
            Some(Err(error)) if !error.is_fatal() => self.open(name).await,
            Some(slot) => slot,
        }
    }

    pub(crate) fn slot(&self, name: &TableName) -> Option<Slot> {
        self.tables.read().get(name).cloned()
    }

    pub(crate) async fn open(&self, name: &TableName) -> Slot {
        let opened = async {
            self.check_directory().await?;
            self.load(name).await
        };
        let crashed = |_| {
            Err(TableError::Damaged(
                "opening it crashed; see the log".into(),
            ))
        };
        let Some(opened) = AssertUnwindSafe(opened)
            .catch_unwind()
            .await
            .unwrap_or_else(crashed)
            .transpose()
        else {
            self.tables.write().remove(name);
            return Err(TableError::NotFound);
        };
        self.serve(name, opened).await
    }

    async fn serve(&self, name: &TableName, opened: memwal_table::Result<Table>) -> Slot {
        let start = async {
            let table = opened?;
            // A claim builds only on the epochs that were just read. Those are from before any later
            // server and any later roster, so we can take nothing from a rightful owner.
            self.check_directory().await?;
            self.freshen_membership().await;
            let company = Company {
                assignment: self.assignment(&table),
                is_shared: self.is_shared(),
                is_in_cluster: self.cluster.is_some(),
            };
            LiveTable::start(table, company, &self.resources)
                .await
                .map(Arc::new)
        };
        let slot = match start.await {
            // A later server deletes what we were to replay, and an earlier one can get in our way once.
            Err(error) if error.is_fatal() => self.check_directory().await.and(Err(match error {
                TableError::Fenced(_) => TableError::Storage(
                    "another process changed it while it was being opened".into(),
                ),
                damage => damage,
            })),
            slot => slot,
        };
        if let Err(error) = &slot {
            tracing::error!(table = %name, "cannot open the table: {error}");
        }
        self.set_slot(name, slot.clone());
        slot
    }

    pub(crate) fn set_slot(&self, name: &TableName, slot: Slot) {
        self.tables.write().insert(name.clone(), slot);
    }
}

async fn finish(table: Arc<LiveTable>) {
    let has_moved = matches!(table.table().check_running(), Err(TableError::Resharded));
    if !has_moved && let Err(error) = table.drain().await {
        tracing::warn!(table = %table.name(), "rows stay in the log until the next start: {error}");
    }
    table.close(TableError::Closed).await;
}
