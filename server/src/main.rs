//! The `memwal` binary: the server, the commands that call it or read storage directly, and the query worker.

// The futures of Lance's commits nest deeper than the default allows.
#![recursion_limit = "256"]

mod auth;
mod cli;
mod config;
mod data;
mod health;
mod http;
mod kubernetes;
mod messages;
mod process;
mod readers;
mod reload;
mod tls;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use rustix::process::{Resource, Rlimit, setrlimit};

use cli::{
    Cli, Command, ConfigCommand, blob, change, check, load, read, serve, source, sql, status,
    table, terminal,
};
use config::Config;
use process::{allocator, environment, exit};

/// Why a command failed, in words for its user.
type Failure = Box<dyn std::error::Error + Send + Sync>;

fn main() -> ExitCode {
    // SAFETY: this is the first thing that the only thread does.
    #[allow(unsafe_code)]
    unsafe {
        environment::configure()
    };
    allocator::tune();
    memwal_decode::silence_caught_panics();
    let outcome = match std::env::args_os().nth(1) {
        Some(first) if first == memwal_query::WORKER_COMMAND => query_worker(),
        _ => run(Cli::parse().command),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            eprintln!("error: {}", messages::printable(&failure.to_string()));
            exit::code_of(&failure).into()
        }
    }
}

fn query_worker() -> Result<(), Failure> {
    // A query that exhausts its memory aborts the worker, and that needs no core file.
    let none = Rlimit {
        current: Some(0),
        maximum: Some(0),
    };
    setrlimit(Resource::Core, none)?;
    Ok(memwal_query::run_worker(allocator::map_buffers_singly)?)
}

fn run(command: Command) -> Result<(), Failure> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Serve(flags) => serve::run(*flags).await,
            Command::Config(ConfigCommand::Check(flags)) => {
                terminal::print(Config::load(*flags)?.summary())
            }
            Command::Table(command) => table::run(command).await,
            Command::Read(command) => read::run(command).await,
            Command::Errors(report) => {
                report
                    .list(&["errors"], "errors", &["time", "table", "message"])
                    .await
            }
            Command::Nodes(report) => {
                report
                    .list(&["cluster"], "nodes", &["address", "role"])
                    .await
            }
            Command::Load(flags) => load::run(*flags).await,
            Command::Sql(flags) => sql::run(flags).await,
            Command::Blob(flags) => blob::run(flags).await,
            Command::Change(command) => change::run(command).await,
            Command::Check { table, data } => {
                check::check(&data::existing(&data.data).await?, table).await
            }
            Command::Repair { table, yes, data } => {
                check::repair(&data::existing(&data.data).await?, &table, yes).await
            }
            Command::Status(flags) => status::run(flags).await,
            Command::Sync { table, report } => {
                report.post(&["tables", table.as_str(), "sync"]).await
            }
            Command::Optimize { table, report } => {
                report.post(&["tables", table.as_str(), "optimize"]).await
            }
            Command::Source(command) => source::run(command).await,
            Command::Replay { source, report } => {
                report.post(&["sources", &source, "replay"]).await
            }
            Command::Purge { table, report } => {
                report.post(&["tables", table.as_str(), "purge"]).await
            }
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "memwal", &mut script);
                terminal::print(script)
            }
        }
    });
    // A call to a stalled disk or broker must not keep the process alive.
    runtime.shutdown_background();
    outcome
}
