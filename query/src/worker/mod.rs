//! The processes in which users' SQL and filters are planned and evaluated.
//!
//! DataFusion counts the memory of sorts, joins and aggregates, but not that of single values or of a
//! plan, and it cannot be interrupted in the middle of either. A process can be measured and killed
//! whatever it does. A worker has no access to storage: the server reads the tables for it.
//!
//! `pool` starts, watches and reuses workers. `host` serves one query from the server's side, and
//! `process` and `remote_table` are the worker's side. They speak `protocol` over a socket.

mod host;
mod pool;
mod process;
mod protocol;
mod remote_table;

pub(crate) use host::run_sql;
pub(crate) use pool::{Lease, Workers};
pub use process::{WORKER_COMMAND, run_worker};
pub(crate) use protocol::{FromWorker, ToWorker, from_ipc, to_ipc};
