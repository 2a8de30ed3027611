//! Runs the real engine, mergers and readers on faulty storage, and checks them against a model.
//!
//! `host` makes a run repeatable. `disk`, `store` and `process` are the storage and its faults, and
//! `deployment`, `writes` and `reads` drive the engine. A run is either `random` or one of the scripts
//! in `races`, and closes with the checks in `ending`.
// The futures of Lance's commits nest deeper than the default allows.
#![recursion_limit = "256"]

mod batch;
mod clients;
mod deployment;
mod disk;
mod ending;
mod faults;
mod host;
mod model;
mod network;
mod process;
mod races;
mod random;
mod shape;
mod source;
mod store;
mod world;

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use clap::{Parser, Subcommand};
use futures::future::LocalBoxFuture;

use world::World;

/// An error is a violation.
type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Script = fn(Arc<World>) -> LocalBoxFuture<'static, Outcome>;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const TIME_LIMIT: Duration = Duration::from_secs(300);

/// Simulates memwal servers on faulty storage.
#[derive(Parser)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Show every call to storage, and the servers' logs
    #[arg(long, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run many seeds, each in a process of its own
    Seeds(batch::Flags),
    /// Run one seed
    Seed { seed: u64 },
    /// Run one scripted race, or list them all
    Race { name: Option<String> },
}

fn main() -> ExitCode {
    let Cli { command, verbose } = Cli::parse();
    let outcome = match command {
        Command::Seeds(flags) => batch::run(&flags),
        Command::Seed { seed } => simulate(
            seed,
            seed % 3 == 0,
            |world| Box::pin(random::run(world)),
            verbose,
        ),
        Command::Race { name: None } => {
            races::ALL.iter().for_each(|(name, ..)| println!("{name}"));
            Ok(())
        }
        Command::Race { name: Some(wanted) } => {
            match races::ALL.iter().find(|(name, _)| *name == wanted) {
                Some((_, script)) => simulate(0, false, *script, verbose),
                None => Err("there is no such race".into()),
            }
        }
    };
    outcome.map_or_else(
        |failure| {
            eprintln!("FAILED: {failure}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Prints a line of JSON about the run, and if it fails, all that led there.
fn simulate(seed: u64, is_bucket: bool, script: Script, is_verbose: bool) -> Outcome {
    let world = World::new(seed, is_bucket);
    world.journal.lock().is_verbose = is_verbose;
    // The logs are written either way, so that asking for them changes no run.
    let log = move || -> Box<dyn std::io::Write> {
        if is_verbose {
            Box::new(std::io::stderr())
        } else {
            Box::new(std::io::sink())
        }
    };
    let logs = tracing_subscriber::fmt()
        .with_env_filter("off,memwal=debug")
        .without_time()
        .with_ansi(false)
        .with_writer(log);
    let violation = world.violation.clone();
    std::panic::set_hook(Box::new(move |panic| {
        drop(violation.send_replace(Some(panic.to_string())))
    }));
    let mut violation = world.violation.subscribe();
    let outcome = host::run(seed, async {
        logs.init();
        tokio::select! {
            biased;
            _ = violation.changed() => Ok(()),
            outcome = tokio::time::timeout(TIME_LIMIT, script(world.clone())) => outcome.unwrap_or_else(|_| Err("the run does not end".into())),
        }
    })?;
    world.require(outcome);
    let journal = world.journal.lock();
    println!(
        "{}",
        serde_json::json!({"digest": journal.digest, "counts": journal.counts})
    );
    let Some(violation) = world.violation.borrow().clone() else {
        return Ok(());
    };
    if !is_verbose {
        eprintln!("{}", journal.lines.join("\n"));
    }
    Err(format!("seed {seed}: {violation}").into())
}
