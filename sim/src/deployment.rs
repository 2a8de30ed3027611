//! The servers and spare mergers of a run, all on one table.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use memwal_ingest::{Cluster, Engine, Error, LiveTable, Options};
use memwal_merger::Merger;
use memwal_storage::TableName;
use memwal_table::{Error as TableError, KeyIndex, Table};
use parking_lot::Mutex;
use tokio::time::sleep;
use tokio_util::task::TaskTracker;

use crate::Outcome;
use crate::network::{Link, Network};
use crate::process::{Life, Process};
use crate::shape::Shape;
use crate::world::World;

pub(crate) struct Deployment {
    pub(crate) world: Arc<World>,
    pub(crate) shape: Shape,
    pub(crate) table: TableName,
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
            servers: Mutex::default(),
            serving: AtomicUsize::new(0),
        }))
    }

    /// The server has touched nothing yet when this returns, so that traps can be set.
    pub(crate) fn launch(self: &Arc<Self>) -> Outcome<Server> {
        let process = Process::start(&self.world, "server");
        let options = Options {
            gc_grace: self.shape.gc_grace,
            memory: self.shape.memory(),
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

    /// Starts a process that only merges, beside the server's own merger.
    pub(crate) fn launch_merger(&self) -> Arc<Process> {
        let process = Process::start(&self.world, "merger");
        let (storage, name) = (process.storage(), self.table.clone());
        let memory = self.shape.memory();
        tokio::spawn(async move {
            let Ok(Some(table)) = Table::peek(&storage, &name).await else {
                return;
            };
            let key_index = KeyIndex::new(&table, &memory);
            let table = Arc::new(table);
            let merger = Merger::start(
                table.clone(),
                key_index,
                &memory,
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
