//! The engine: wires the catalog, DDL, write path and placement of one data directory together.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use bytes::Bytes;
use memwal_merger::Request;
use memwal_schema::Definition;
use memwal_storage::{Storage, TableName};
use memwal_table::snapshot::{Error as ReadError, TableReader};
use memwal_table::{Error as TableError, blob};

use crate::ddl::Declarations;
use crate::placement::cluster::{Clustered, LoneMerger};
use crate::placement::{Peers, Placement, Standalone};
use crate::resources::Resources;
use crate::{
    Catalog, Cluster, Ddl, Error, LiveTable, Membership, Options, Paused, Reservation, Result,
    Role, RowPool, WritePath, expiry,
};

/// Bounds the retries of an operation during which shards keep moving.
const MAX_ATTEMPTS: usize = 8;
const DAMAGE_INTERVAL: Duration = Duration::from_secs(300);

/// Serves the tables of one data directory. On a single-threaded runtime, all its work shares that thread.
#[derive(Debug)]
pub struct Engine {
    catalog: Arc<Catalog>,
    ddl: Arc<Ddl>,
    declarations: Declarations,
    writes: WritePath,
    /// The catalog's placement, if this is a node of a cluster.
    node: Option<Arc<Clustered>>,
}

impl Engine {
    /// With a `cluster`, the engine has only the shards that its membership assigns to it. No table is
    /// opened before [`Self::start`], or the first request.
    pub fn new(
        storage: Storage,
        options: Options,
        cluster: Option<Arc<dyn Cluster>>,
    ) -> Result<Self> {
        let role = options.role;
        let node = cluster.map(|cluster| Arc::new(Clustered::new(&storage, cluster, role)));
        let placement: Arc<dyn Placement> = match (&node, role) {
            (Some(node), _) => node.clone(),
            (None, Role::Merger) => {
                Arc::new(Clustered::new(&storage, Arc::new(LoneMerger::new()), role))
            }
            (None, Role::All | Role::Writer) => Arc::new(Standalone::new(&storage, role)),
        };
        let resources = Resources::new(options.fitted()).map_err(TableError::from)?;
        let catalog = Arc::new(Catalog::new(storage, resources, placement));
        let ddl = Arc::new(Ddl::new(catalog.clone()));
        Ok(Self {
            declarations: Declarations::new(ddl.clone()),
            writes: WritePath::new(catalog.clone(), ddl.clone()),
            catalog,
            ddl,
            node,
        })
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn ddl(&self) -> &Ddl {
        &self.ddl
    }

    pub fn writes(&self) -> &WritePath {
        &self.writes
    }

    /// The options in force, which a small memory budget may have lowered.
    pub fn options(&self) -> &Options {
        self.catalog.options()
    }

    /// The memory for rows.
    pub fn row_pool(&self) -> &RowPool {
        self.catalog.row_pool()
    }

    /// `None` outside a cluster.
    pub fn membership(&self) -> Option<Arc<Membership>> {
        self.node.as_ref().map(|node| node.membership())
    }

    /// Recovers the tables, then applies the declared definitions. It fails if one contradicts its
    /// table; a table that cannot be opened does not keep the others from being served.
    pub async fn start(&self) -> Result<()> {
        self.catalog.recover().await?;
        self.declarations.apply_all().await
    }

    /// Replaces the declared definitions, and applies them. If one contradicts its table, the old ones stay declared.
    pub async fn declare(&self, tables: BTreeMap<TableName, Definition>) -> Result<()> {
        self.declarations.replace(tables).await
    }

    /// The background loop: follows other processes, deletes due rows, and retries what an outage has held
    /// up. It fails as [`Self::start`] does, if a declared definition that had to wait contradicts its table.
    pub async fn run(&self) -> Result<()> {
        let follow = async {
            self.catalog.placement().follow(&self.catalog).await;
            std::future::pending().await
        };
        tokio::select! {
            never = follow => never,
            never = expiry::keep_deleting(&self.catalog) => never,
            never = self.keep_verifying_damage() => never,
            failure = self.declarations.keep_retrying() => failure,
        }
    }

    /// Notices the damaged files that have been put back, also of tables that another process maintains.
    async fn keep_verifying_damage(&self) -> ! {
        loop {
            tokio::time::sleep(DAMAGE_INTERVAL).await;
            for table in self.catalog.open_tables() {
                drop(table.table().damage().verify_again().await);
            }
        }
    }

    /// Answers a [`Cluster::call`], whose sender must have been authenticated. `memory` covers `call`.
    pub async fn answer(&self, call: Bytes, memory: Reservation) -> Result<Vec<u8>> {
        let outside = || TableError::Invalid("this server is in no cluster".into());
        let node = self.node.as_ref().ok_or_else(outside)?;
        node.answer(&self.catalog, call, memory).await
    }

    /// Returns a version of the base table that holds every write acknowledged so far, by any node.
    pub async fn sync(&self, name: &TableName) -> Result<u64> {
        self.retry_on_rebalance(name, |table| async move {
            let placement = self.catalog.placement();
            placement.flush_remote_shards(&self.catalog, &table).await?;
            Ok(table.sync().await?)
        })
        .await
    }

    /// Returns a version of the base table without the rows that were due to expire in it.
    pub async fn expire(&self, name: &TableName) -> Result<u64> {
        self.retry_on_rebalance(name, |table| async move {
            expiry::delete_due_rows(&self.catalog, &table).await?;
            Ok(table.base().version())
        })
        .await
    }

    /// Syncs, compacts, catches up indexes and collects garbage. Returns the version after that.
    pub async fn optimize(&self, name: &TableName) -> Result<u64> {
        self.sync(name).await?;
        // Maintenance runs even if expiry fails: on a full disk, garbage collection may free space.
        let expired = self.expire(name).await;
        let maintained = self.retry_on_rebalance(name, |table| async move {
            Ok(table.maintain(Request::Optimize).await?)
        });
        expired.and(maintained.await)
    }

    /// Returns a version once no file of the table holds a row that was deleted or replaced before this call.
    /// Fails, after doing all that it can, if tags or branches keep such files.
    pub async fn purge(&self, name: &TableName) -> Result<u64> {
        self.sync(name).await?;
        // A pack shows that it has dead blobs only once their rows are deleted.
        self.expire(name).await?;
        self.repack_blobs(name).await?;
        let version = self
            .retry_on_rebalance(name, |table| async move {
                let is_shared = table.assignment.peers != Peers::None;
                Ok(table.maintain(Request::Purge { is_shared }).await?)
            })
            .await?;
        let refs = self.catalog.table(name).await?.table().refs();
        match &refs.keeping_old_files().await?[..] {
            [] => Ok(version),
            keeping => Err(TableError::Conflict(format!(
                "old files, which may hold deleted rows, are kept by {}; delete those, and purge again",
                keeping.join(", ")
            )).into()),
        }
    }

    /// Leaves no live blob in a pack that also holds dead ones. Writes wait while any is copied.
    async fn repack_blobs(&self, name: &TableName) -> Result<()> {
        let table = self.catalog.table(name).await?;
        if blob::fragments_to_repack(table.table(), &table.base())
            .await?
            .is_empty()
        {
            return Ok(());
        }
        let paused = Paused::new(&self.catalog, table).await?;
        Box::pin(blob::repack(paused.table())).await?;
        drop(paused);
        self.catalog.placement().announce(name).await;
        Ok(())
    }

    /// A reader that has every write acknowledged so far: to `keys`, if they are given.
    pub async fn reader(
        &self,
        name: &TableName,
        keys: Option<&RecordBatch>,
    ) -> std::result::Result<Arc<TableReader>, ReadError> {
        let mut attempts_left = MAX_ATTEMPTS;
        loop {
            attempts_left -= 1;
            let found = self.catalog.table(name).await;
            let table = found.map_err(Error::into_table_error)?;
            let outcome = match table.table().check_running() {
                Ok(()) => table.reader().catch_up(keys).await,
                Err(reason) => Err(reason.into()),
            };
            if outcome.is_ok() || !self.catalog.is_outdated(&table) || attempts_left == 0 {
                return outcome.map(|()| table.reader().clone());
            }
        }
    }

    async fn retry_on_rebalance<Work: Future<Output = Result<u64>>>(
        &self,
        name: &TableName,
        work: impl Fn(Arc<LiveTable>) -> Work,
    ) -> Result<u64> {
        for _ in 0..MAX_ATTEMPTS {
            let table = self.catalog.table(name).await?;
            match work(table.clone()).await {
                Err(_) if self.catalog.is_outdated(&table) => {}
                outcome => return outcome,
            }
        }
        Err(Error::moving())
    }
}
