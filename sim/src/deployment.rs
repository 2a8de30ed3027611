//! The servers and spare mergers of a run, all on one table.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use memwal_ingest::{Cluster, Engine, Error, LiveTable, Options};
use memwal_merger::Merger;
use memwal_query::Runner;
use memwal_schema::Definition;
use memwal_storage::TableName;
use memwal_table::{Error as TableError, KeyIndex, KeyIndexMemory, Table};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use crate::Outcome;
use crate::model::Model;
use crate::network::{Link, Network};
use crate::process::{Life, Process};
use crate::world::World;

/// How the table is defined and served.
#[derive(Clone, Debug)]
pub(crate) struct Shape {
    pub(crate) shards: u32,
    /// How many nodes a cluster should have. `None` for servers that each want the directory alone.
    pub(crate) nodes: Option<usize>,
    pub(crate) is_keyed: bool,
    /// The table is created without its key, and gets it while it takes writes.
    pub(crate) has_late_key: bool,
    /// Upserts bring a column `c`, which is renamed and dropped, and `b` starts as `int32` and is widened.
    pub(crate) changes_columns: bool,
    pub(crate) has_sequence: bool,
    pub(crate) has_index: bool,
    pub(crate) has_stable_row_ids: bool,
    /// If not, the first write that has `b` adds it.
    pub(crate) declares_b: bool,
    /// Every so many writes are large enough for a merge to adopt their generation.
    pub(crate) large_every: i64,
    pub(crate) freshness: &'static str,
    pub(crate) gc_grace: Duration,
    /// With little, some or all keys and remembered deletes go to files.
    pub(crate) spill_bytes: usize,
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            shards: 1,
            nodes: None,
            is_keyed: true,
            has_late_key: false,
            changes_columns: false,
            has_sequence: false,
            has_index: false,
            has_stable_row_ids: false,
            declares_b: true,
            large_every: i64::MAX,
            freshness: "1h",
            gc_grace: Duration::ZERO,
            spill_bytes: 1 << 20,
        }
    }
}

impl Shape {
    pub(crate) fn definition(&self) -> Outcome<Definition> {
        let column = |name, spelling| json!({"name": name, "type": spelling});
        let mut columns = vec![
            column("id", "int64"),
            column("a", "int64"),
            column("seq", "int64"),
            column("pad", "binary"),
        ];
        if self.declares_b {
            columns.push(column(
                "b",
                if self.changes_columns {
                    "int32"
                } else {
                    "int64"
                },
            ));
        }
        let definition: Definition = serde_json::from_value(json!({
            "columns": columns,
            "key": Vec::from_iter((self.is_keyed && !self.has_late_key).then_some("id")),
            "sequence": self.has_sequence.then_some("seq"),
            "indexes": Vec::from_iter(self.has_index.then(|| json!({"column": "a", "type": "btree"}))),
            "stable_row_ids": self.has_stable_row_ids,
            "shards": self.shards,
            "freshness": self.freshness,
            "retain": "0s",
        }))?;
        Ok(if self.has_late_key {
            definition.awaiting_key()
        } else {
            definition
        })
    }
}

pub(crate) struct Deployment {
    pub(crate) world: Arc<World>,
    pub(crate) shape: Shape,
    pub(crate) table: TableName,
    pub(crate) model: Mutex<Model>,
    pub(crate) runner: Runner,
    /// While servers are started as nodes.
    network: Mutex<Option<Arc<Network>>>,
    servers: Mutex<Vec<Server>>,
    /// The rank of the newest server that has taken the table over.
    serving: AtomicUsize,
}

#[derive(Clone)]
pub(crate) struct Server {
    pub(crate) process: Arc<Process>,
    pub(crate) engine: Arc<Engine>,
    rank: usize,
}

impl Deployment {
    pub(crate) fn new(world: &Arc<World>, shape: Shape) -> Outcome<Arc<Self>> {
        world.note("table", format_args!("{shape:?}"));
        Ok(Arc::new(Self {
            world: world.clone(),
            network: Mutex::new(shape.nodes.map(|_| Arc::default())),
            shape,
            table: "t".parse()?,
            model: Mutex::default(),
            runner: Runner::new(64 << 20, Duration::from_secs(3600))?,
            servers: Mutex::default(),
            serving: AtomicUsize::new(0),
        }))
    }

    /// The server has touched nothing yet when this returns, so that traps can be set.
    pub(crate) fn launch(self: &Arc<Self>) -> Outcome<Server> {
        let process = Process::start(&self.world, "server");
        let options = Options {
            gc_grace: self.shape.gc_grace,
            spill_bytes: Some(self.shape.spill_bytes),
            ..Options::default()
        };
        let link = self
            .network
            .lock()
            .as_ref()
            .map(|network| Link::new(network, &process));
        let cluster = link.clone().map(|link| link as Arc<dyn Cluster>);
        let engine = Arc::new(Engine::new(process.storage(), options, cluster)?);
        let mut servers = self.servers.lock();
        let server = Server {
            process,
            engine,
            rank: servers.len(),
        };
        servers.push(server.clone());
        let (this, started) = (self.clone(), server.clone());
        tokio::spawn(async move {
            if let Some(link) = link {
                link.join(&started.engine).await;
            }
            drop(started.engine.start().await);
            let notice = async {
                while this.open(&started).await.is_err() {
                    sleep(Duration::from_secs(1)).await;
                }
            };
            tokio::select! {
                _ = futures::future::join(started.engine.run(), notice) => {}
                () = started.process.until(Life::Dead) => {}
            }
        });
        Ok(server)
    }

    /// Starts a server, and waits until it has the table.
    pub(crate) async fn serve(self: &Arc<Self>) -> Outcome<Server> {
        // Of two that start at the same instant, either may win.
        sleep(Duration::from_millis(1)).await;
        let server = self.launch()?;
        match self.open(&server).await {
            Err(Error::Table(TableError::NotFound)) => drop(
                server
                    .engine
                    .ddl()
                    .define(&self.table, &self.shape.definition()?)
                    .await?,
            ),
            opened => drop(opened?),
        }
        Ok(server)
    }

    pub(crate) async fn open(&self, server: &Server) -> memwal_ingest::Result<Arc<LiveTable>> {
        let table = server.engine.catalog().table(&self.table).await?;
        if table.table().check_running().is_ok() {
            self.serving.fetch_max(server.rank, Relaxed);
        }
        Ok(table)
    }

    pub(crate) fn servers(&self) -> Vec<Server> {
        self.servers.lock().clone()
    }

    pub(crate) fn newest(&self) -> Server {
        let servers = self.servers.lock();
        let is_candidate =
            |server: &&Server| !self.is_cluster() || server.process.life() != Life::Dead;
        servers
            .iter()
            .rfind(is_candidate)
            .unwrap_or(&servers[servers.len() - 1])
            .clone()
    }

    pub(crate) fn is_cluster(&self) -> bool {
        self.network.lock().is_some()
    }

    /// Call it once all nodes are dead. From then on, a server that starts wants the directory alone.
    pub(crate) fn end_cluster(&self) {
        self.network.lock().take();
    }

    pub(crate) fn is_newest(&self, server: &Server) -> bool {
        server.rank + 1 == self.servers.lock().len()
    }

    pub(crate) fn is_replaced(&self, server: &Server) -> bool {
        !self.is_cluster() && server.rank < self.serving.load(Relaxed)
    }

    /// Waits for an answer until the server is dead or replaced. The request itself goes on.
    pub(crate) async fn ask<T: Send + 'static>(
        self: &Arc<Self>,
        server: &Server,
        request: impl Future<Output = memwal_ingest::Result<T>> + Send + 'static,
    ) -> Option<T> {
        let (this, name) = (self.clone(), server.process.name.clone());
        let answer = tokio::spawn(async move {
            request
                .await
                .inspect_err(|error| this.judge(&name, error))
                .ok()
        });
        let replaced = async {
            loop {
                sleep(Duration::from_millis(500)).await;
                if self.is_replaced(server) {
                    break;
                }
            }
        };
        tokio::select! {
            biased;
            answer = answer => answer.ok().flatten(),
            () = server.process.until(Life::Dead) => None,
            () = replaced => None,
        }
    }

    /// No fault damages a file and no request is wrong, so a table must never say so.
    pub(crate) fn judge(&self, who: &str, error: &Error) {
        self.world.note(who, format_args!("answers: {error}"));
        if let Error::Table(TableError::Damaged(_) | TableError::Invalid(_))
        | Error::Decode(_)
        | Error::KeyReused = error
            && !error.to_string().contains("a background task crashed")
        {
            self.world
                .require(Err(format!("{who} answers: {error}").into()));
        }
    }

    /// Starts a process that only merges, beside the server's own merger.
    pub(crate) fn launch_merger(&self) -> Arc<Process> {
        let process = Process::start(&self.world, "merger");
        let (storage, name) = (process.storage(), self.table.clone());
        let spill_bytes = self.shape.spill_bytes;
        tokio::spawn(async move {
            let Ok(Some(table)) = Table::peek(&storage, &name).await else {
                return;
            };
            let key_index = KeyIndex::new(&table, KeyIndexMemory::new(spill_bytes));
            let table = Arc::new(table);
            let merger = Merger::start(
                table.clone(),
                key_index,
                &TaskTracker::new(),
                &tokio::runtime::Handle::current(),
            );
            while table.check_running().is_ok() {
                for shard in table.shards() {
                    let known = shard.manifest().next_generation();
                    if shard
                        .refresh()
                        .await
                        .is_ok_and(|manifest| manifest.next_generation() > known)
                    {
                        merger.wake();
                    }
                }
                sleep(Duration::from_millis(250)).await;
            }
        });
        process
    }
}
