//! Starts workers, keeps some for the next query, and kills the largest when they take too much memory.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use datafusion::execution::SessionState;
use memwal_memory::{Charge, Pool};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::WORKER_COMMAND;
use super::protocol::{self, FromWorker, LENGTHS_BYTES, ToWorker};
use crate::error::{failed_to_run, invalid};
use crate::sql::Resources;
use crate::{Error, Limits, Result, SpillDir};

/// How often a worker's memory is measured. It can grow by only some tens of megabytes in between.
const WATCH_INTERVAL: Duration = Duration::from_millis(10);
/// What a worker may hold outside the budget: the program's own data, and the batches on their way.
const ALLOWANCE_BYTES: usize = 96 << 20;
/// What each busy worker but the first adds to that. Few need all of it at once.
const FURTHER_ALLOWANCE_BYTES: usize = 48 << 20;
const EXTRA_SCANS: usize = 32;
/// Hash tables and sorts briefly take about twice what DataFusion has counted for them.
const OVERSHOOT: usize = 2;
const MAX_IDLE_WORKERS: usize = 4;
/// A worker that still computes this long after its answer is killed.
const MAX_RELEASE_TIME: Duration = Duration::from_millis(500);
/// SIGKILL, from the kernel or from us; and SIGABRT, from a failed allocation or a stack overflow.
const OUT_OF_MEMORY_SIGNALS: [i32; 2] = [9, 6];

#[derive(Debug)]
pub(crate) struct Workers {
    /// For the scans and predicates that the server runs for workers.
    pub(crate) session: SessionState,
    pub(crate) limits: Limits,
    memory: Pool,
    pub(super) extra_scans: Arc<Semaphore>,
    idle: Mutex<Vec<Worker>>,
    /// What each busy worker holds, by process id.
    usage: Mutex<HashMap<u32, Charge>>,
    /// The runtime that watches the workers' memory. Its threads are never busy for long.
    watchers: Handle,
}

/// Dropping it kills the process.
#[derive(Debug)]
struct Worker {
    id: u32,
    process: Arc<tokio::sync::Mutex<Child>>,
    socket: BufReader<UnixStream>,
    /// `None` if it could not be created. Only a query that spills then fails.
    _spill_dir: Option<SpillDir>,
}

/// A worker for one query. It is killed when this is dropped, unless it has answered all that it was asked.
#[derive(Debug)]
pub(crate) struct Lease {
    pool: Arc<Workers>,
    worker: Option<Worker>,
    is_waiting: bool,
    _watcher: AbortOnDropHandle<()>,
}

impl Workers {
    pub(crate) fn new(
        session: SessionState,
        limits: Limits,
        memory: Pool,
        watchers: Handle,
    ) -> Self {
        Self {
            session,
            limits,
            memory,
            extra_scans: Semaphore::new(EXTRA_SCANS).into(),
            idle: Mutex::default(),
            usage: Mutex::default(),
            watchers,
        }
    }

    /// For a query that starts now. The more are running, the sooner it spills.
    pub(super) fn resources(&self) -> Resources {
        let free_bytes = self
            .limits
            .memory_bytes
            .min(self.memory.limit_bytes() / OVERSHOOT);
        Resources {
            fair_bytes: free_bytes / (self.usage.lock().len() + 1),
            ..self.limits.alone()
        }
    }

    pub(crate) fn lease(self: &Arc<Self>) -> Result<Lease> {
        let idle = std::iter::from_fn(|| self.idle.lock().pop()).find(Worker::is_alive);
        let worker = idle
            .map_or_else(Worker::start, Ok)
            .map_err(|error| Error::NoWorker(error.to_string()))?;
        self.usage.lock().insert(worker.id, self.memory.charge(0));
        let watch = self.clone().watch(worker.id, worker.process.clone());
        Ok(Lease {
            pool: self.clone(),
            worker: Some(worker),
            is_waiting: true,
            _watcher: AbortOnDropHandle::new(self.watchers.spawn(watch)),
        })
    }

    async fn watch(self: Arc<Self>, id: u32, process: Arc<tokio::sync::Mutex<Child>>) {
        while !self.is_to_blame(id, private_bytes(id)) {
            sleep(WATCH_INTERVAL).await;
        }
        drop(process.lock().await.start_kill());
        self.usage.lock().remove(&id);
    }

    /// Records a worker's memory. True if all hold too much together, and none holds more than this one.
    fn is_to_blame(&self, id: u32, bytes: usize) -> bool {
        let mut usage = self.usage.lock();
        usage.entry(id).and_modify(|charge| charge.set(bytes));
        let allowance = ALLOWANCE_BYTES + usage.len().saturating_sub(1) * FURTHER_ALLOWANCE_BYTES;
        self.memory.used_bytes() > self.limits.memory_bytes * OVERSHOOT + allowance
            && usage.values().all(|other| other.bytes() <= bytes)
    }

    async fn take_back(self: Arc<Self>, mut worker: Worker) {
        let release = async {
            worker.send(&ToWorker::Release, &[]).await?;
            worker.receive().await
        };
        let answer = timeout(MAX_RELEASE_TIME, release).await;
        let is_idle = matches!(answer, Ok(Ok((FromWorker::Done, _))));
        // Only the end of a process is sure to give back what a large query has used.
        if is_idle && private_bytes(worker.id) < ALLOWANCE_BYTES / 3 * 2 {
            let mut idle = self.idle.lock();
            idle.push(worker);
            idle.truncate(MAX_IDLE_WORKERS);
        }
    }
}

impl Worker {
    fn start() -> io::Result<Self> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let spill_dir = SpillDir::create().ok();
        let temp_dir = spill_dir
            .as_ref()
            .map_or_else(std::env::temp_dir, |dir| dir.path().into());
        // This path stays valid when an upgrade replaces the file. No secret is passed on, and in its own
        // group a worker does not get the Ctrl-C that lets the server finish its requests.
        let process = Command::new("/proc/self/exe")
            .arg0("memwal")
            .arg(WORKER_COMMAND)
            .env_clear()
            .env("TMPDIR", temp_dir)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .process_group(0)
            .kill_on_drop(true)
            .spawn()?;
        Ok(Self {
            id: process.id().unwrap_or_default(),
            process: Arc::new(process.into()),
            socket: BufReader::new(UnixStream::from_std(ours)?),
            _spill_dir: spill_dir,
        })
    }

    fn is_alive(&self) -> bool {
        let process = self.process.try_lock();
        process.is_ok_and(|mut process| matches!(process.try_wait(), Ok(None)))
    }

    async fn send(&mut self, message: &ToWorker, body: &[u8]) -> io::Result<()> {
        let head = protocol::head(message, body)?;
        self.socket.write_all(&head).await?;
        self.socket.write_all(body).await
    }

    async fn receive(&mut self) -> io::Result<(FromWorker, Vec<u8>)> {
        let mut lengths = [0; LENGTHS_BYTES];
        self.socket.read_exact(&mut lengths).await?;
        let [mut json, mut body] = protocol::buffers(&lengths);
        self.socket.read_exact(&mut json).await?;
        self.socket.read_exact(&mut body).await?;
        Ok((serde_json::from_slice(&json)?, body))
    }

    /// Why its socket has failed.
    async fn cause_of_death(&self) -> Error {
        let wait = async { self.process.lock().await.wait().await };
        let exit = timeout(MAX_RELEASE_TIME, wait).await;
        match exit.map(|status| status.ok()?.signal()) {
            Ok(Some(signal)) if !OUT_OF_MEMORY_SIGNALS.contains(&signal) => Error::Crashed,
            Ok(None) => Error::Crashed,
            // SIGKILL, SIGABRT or no exit yet: a large process that was killed takes a while to exit.
            _ => Error::OutOfMemory,
        }
    }
}

impl Lease {
    pub(crate) async fn ask(
        &mut self,
        message: &ToWorker,
        body: &[u8],
    ) -> Result<(FromWorker, Vec<u8>)> {
        self.send(message, body).await?;
        self.receive().await
    }

    pub(super) async fn send(&mut self, message: &ToWorker, body: &[u8]) -> Result<()> {
        let worker = self.worker.as_mut().ok_or(Error::Crashed)?;
        self.is_waiting = false;
        match worker.send(message, body).await {
            Ok(()) => Ok(()),
            Err(_) => Err(worker.cause_of_death().await),
        }
    }

    /// A failure that the worker reports is an error here.
    pub(super) async fn receive(&mut self) -> Result<(FromWorker, Vec<u8>)> {
        let worker = self.worker.as_mut().ok_or(Error::Crashed)?;
        let Ok((message, body)) = worker.receive().await else {
            return Err(worker.cause_of_death().await);
        };
        self.is_waiting = message.is_last();
        match message {
            FromWorker::Invalid(problem) => Err(invalid(problem)),
            FromWorker::Failed(problem) => Err(failed_to_run(problem)),
            FromWorker::OutOfMemory => Err(Error::OutOfMemory),
            FromWorker::NoWorker(cause) => Err(Error::NoWorker(cause)),
            FromWorker::NoSpill(cause) => Err(Error::NoSpill(cause)),
            message => Ok((message, body)),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(worker) = self.worker.take() {
            self.pool.usage.lock().remove(&worker.id);
            if self.is_waiting {
                let take_back = self.pool.clone().take_back(worker);
                self.pool.watchers.spawn(take_back);
            }
        }
    }
}

/// The process's resident memory, without the program's file, which it shares with the server.
fn private_bytes(process_id: u32) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{process_id}/status")).unwrap_or_default();
    let kib = |name: &str| {
        let (_, rest) = status.split_once(name)?;
        rest.split_whitespace().next()?.parse::<usize>().ok()
    };
    (kib("RssAnon:").unwrap_or(0) + kib("VmSwap:").unwrap_or(0)) << 10
}
