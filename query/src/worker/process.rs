//! The worker's side: it takes one job at a time from the socket that is its standard input.

use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::physical_plan::PhysicalExpr;
use futures::TryStreamExt;
use lance_datafusion::planner::Planner;
use parking_lot::Mutex;
use tokio::runtime::Runtime;

use super::protocol::{self, CHUNK_BYTES, LENGTHS_BYTES, SqlJob};
use super::remote_table::RemoteTables;
use super::{FromWorker, ToWorker, from_ipc, to_ipc};
use crate::error::invalid;
use crate::predicate::Predicate;
use crate::projection::Evaluator;
use crate::runner::STACK_BYTES;
use crate::sql::spill_pool::{ON_SPILLING, note_spilling};
use crate::{Error, Result, encode, filter, sql};

/// The argument with which a server starts its own program as a worker.
pub const WORKER_COMMAND: &str = "query-worker";
const MAX_MESSAGE_CHARS: usize = 4096;

pub(super) struct Server {
    socket: BufReader<UnixStream>,
}

/// The socket while a query runs. It is taken away at the query's end, which stops its scans.
#[derive(Clone)]
pub(super) struct Link(Arc<Mutex<Option<Server>>>);

/// What outlives the answer to a job.
#[derive(Default)]
struct State {
    runtime: Option<Runtime>,
    filter: Option<Arc<dyn PhysicalExpr>>,
    projection: Option<Evaluator>,
}

/// Serves the process that started this one, until that ends. `on_spilling` is told when a query begins to
/// spill, and when that is over.
pub fn run_worker(on_spilling: fn(bool)) -> io::Result<()> {
    ON_SPILLING.get_or_init(|| on_spilling);
    // A panic is reported as the query's failure.
    std::panic::set_hook(Box::new(|_| {}));
    // If the machine runs out of memory, the kernel takes a worker before the server.
    drop(std::fs::write("/proc/self/oom_score_adj", "1000"));
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let server = Server {
        socket: BufReader::new(socket),
    };
    let parent = parent_id();
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
    let jobs = thread.spawn(|| {
        drop(serve(server));
        std::process::exit(0)
    })?;
    // A busy worker would not notice that the socket is closed.
    while parent_id() == parent && !jobs.is_finished() {
        std::thread::sleep(Duration::from_secs(1));
    }
    Ok(())
}

fn serve(mut server: Server) -> io::Result<()> {
    let mut state = State::default();
    loop {
        let (job, body) = server.receive()?;
        let link = Link(Arc::new(Some(server).into()));
        let outcome = catch_unwind(AssertUnwindSafe(|| state.run(job, body, &link)));
        let (answer, body) = match outcome.unwrap_or_else(|panic| Err(explain(&*panic))) {
            Ok(answer) => answer,
            Err(Error::OutOfMemory) => (FromWorker::OutOfMemory, Vec::new()),
            Err(Error::NoWorker(cause)) => (FromWorker::NoWorker(cause), Vec::new()),
            Err(Error::NoSpill(cause)) => (FromWorker::NoSpill(cause), Vec::new()),
            Err(error) => {
                let message = error.to_string().chars().take(MAX_MESSAGE_CHARS).collect();
                match error.may_be_from_damage() {
                    true => (FromWorker::Failed(message), Vec::new()),
                    false => (FromWorker::Invalid(message), Vec::new()),
                }
            }
        };
        server = link.0.lock().take().ok_or(io::ErrorKind::NotConnected)?;
        server.send(&answer, &body)?;
    }
}

fn explain(panic: &(dyn std::any::Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied());
    let text = text.unwrap_or("DataFusion gave up");
    invalid(format!("it cannot be computed: {text}"))
}

impl State {
    fn run(&mut self, job: ToWorker, body: Vec<u8>, link: &Link) -> Result<(FromWorker, Vec<u8>)> {
        match job {
            ToWorker::Sql(job) => {
                let runtime = tokio::runtime::Builder::new_multi_thread()
                    .thread_stack_size(STACK_BYTES)
                    .build();
                let runtime = runtime.map_err(|error| Error::NoWorker(error.to_string()))?;
                self.runtime.insert(runtime).block_on(run_sql(job, link))?;
                Ok((FromWorker::Done, Vec::new()))
            }
            ToWorker::Filter(text) => {
                Ok((self.plan_filter(&text, &from_ipc(body)?.0)?, Vec::new()))
            }
            ToWorker::Project(job) => {
                let projection = self
                    .projection
                    .insert(Evaluator::new(&job, &from_ipc(body)?.0)?);
                let planned = FromWorker::Planned {
                    predicates: Vec::new(),
                    needed_columns: Some(projection.needed.clone()),
                };
                Ok((planned, to_ipc(&projection.schema, &[])?))
            }
            ToWorker::Evaluate => Ok((FromWorker::Evaluated, self.evaluate(body)?)),
            ToWorker::Release => {
                // This waits for the runtime's tasks.
                *self = Self::default();
                note_spilling(false);
                Ok((FromWorker::Done, Vec::new()))
            }
            _ => Err(Error::Crashed),
        }
    }

    fn plan_filter(&mut self, text: &str, columns: &SchemaRef) -> Result<FromWorker> {
        let filter = filter::parse(text, columns)?;
        let parts = split_conjunction(&filter);
        let predicates = Predicate::of_each(parts.iter().copied());
        if predicates.len() == parts.len() {
            return Ok(FromWorker::Planned {
                predicates,
                needed_columns: None,
            });
        }
        let mut needed = Vec::new();
        for column in filter.column_refs() {
            needed.push(columns.index_of(&column.name)?);
        }
        if needed.is_empty() {
            // The filter reads no column, but a batch needs one to carry its row count.
            needed.push(0);
        }
        self.filter =
            Some(Planner::new(columns.project(&needed)?.into()).create_physical_expr(&filter)?);
        Ok(FromWorker::Planned {
            predicates,
            needed_columns: Some(needed),
        })
    }

    fn evaluate(&self, rows: Vec<u8>) -> Result<Vec<u8>> {
        let rows = from_ipc(rows)?.1.pop().ok_or(Error::Crashed)?;
        if let Some(projection) = &self.projection {
            return to_ipc(&projection.schema, &[projection.evaluate(rows)?]);
        }
        let filter = self.filter.as_ref().ok_or(Error::Crashed)?;
        let passes = filter.evaluate(&rows)?.into_array(rows.num_rows())?;
        if passes.as_boolean_opt().is_none() {
            return Err(invalid("it must be a condition"));
        }
        let passes = RecordBatch::try_from_iter([("passes", passes)])?;
        to_ipc(&passes.schema(), &[passes])
    }
}

async fn run_sql(job: SqlJob, link: &Link) -> Result<()> {
    let tables = Arc::new(RemoteTables(link.clone()));
    let rows = sql::run(tables, &job.tables, &job.sql, job.resources).await?;
    let mut answer = encode(rows, job.encoding, &[])?;
    while let Some(bytes) = answer.try_next().await? {
        for chunk in bytes.chunks(CHUNK_BYTES) {
            link.with(|server| server.send(&FromWorker::Chunk, chunk))?;
        }
    }
    Ok(())
}

impl Server {
    fn send(&mut self, message: &FromWorker, body: &[u8]) -> io::Result<()> {
        let socket = self.socket.get_mut();
        socket.write_all(&protocol::head(message, body)?)?;
        socket.write_all(body)
    }

    fn receive(&mut self) -> io::Result<(ToWorker, Vec<u8>)> {
        let mut lengths = [0; LENGTHS_BYTES];
        self.socket.read_exact(&mut lengths)?;
        let [mut json, mut body] = protocol::buffers(&lengths);
        self.socket.read_exact(&mut json)?;
        self.socket.read_exact(&mut body)?;
        Ok((serde_json::from_slice(&json)?, body))
    }
}

impl Link {
    pub(super) fn tell(&self, message: &FromWorker) -> Result<()> {
        self.with(|server| server.send(message, &[]))
    }

    pub(super) fn ask(&self, message: &FromWorker) -> Result<(ToWorker, Vec<u8>)> {
        self.with(|server| server.send(message, &[]).and_then(|()| server.receive()))
    }

    fn with<T>(&self, talk: impl FnOnce(&mut Server) -> io::Result<T>) -> Result<T> {
        // Unlocking fairly lets the end of a query overtake its busy scans.
        let mut server = self.0.lock();
        let outcome = server.as_mut().map(talk);
        parking_lot::MutexGuard::unlock_fair(server);
        outcome.and_then(io::Result::ok).ok_or(Error::Crashed)
    }
}

impl std::fmt::Debug for Link {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Link")
    }
}
