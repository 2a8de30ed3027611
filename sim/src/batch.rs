//! Many seeds, side by side. Each has a process of its own, so that none depends on another.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use clap::Args;
use parking_lot::Mutex;
use serde_json::Value;

use crate::Outcome;

#[derive(Args)]
pub(crate) struct Flags {
    count: u64,
    /// The first seed
    #[arg(long, default_value = "0")]
    from: u64,
    /// Go on after a failure, and show only its last line
    #[arg(long)]
    keep_going: bool,
}

#[derive(Default)]
struct Tally {
    counts: BTreeMap<String, u64>,
    failed: Vec<u64>,
}

pub(crate) fn run(flags: &Flags) -> Outcome {
    let (started, tally) = (AtomicU64::new(0), Mutex::new(Tally::default()));
    let work = |core| {
        // If this fails, the runs share a core.
        crate::host::stay_on_core(core).ok();
        while let number = started.fetch_add(1, Relaxed)
            && number < flags.count
            && (flags.keep_going || tally.lock().failed.is_empty())
        {
            let seed = flags.from.wrapping_add(number);
            let outcome = run_seed(seed);
            let mut tally = tally.lock();
            match outcome {
                Ok(counts) => counts
                    .into_iter()
                    .chain([("seeds".into(), 1)])
                    .for_each(|(name, count)| *tally.counts.entry(name).or_default() += count),
                Err(report) => {
                    let report = report.to_string();
                    let last = report.rfind("FAILED").filter(|_| flags.keep_going);
                    eprintln!("{}", report[last.unwrap_or(0)..].trim_end());
                    tally.failed.push(seed);
                }
            }
        }
    };
    let cores = std::thread::available_parallelism()?.get();
    std::thread::scope(|scope| (0..cores).for_each(|core| drop(scope.spawn(move || work(core)))));
    let Tally { counts, failed } = tally.into_inner();
    println!("{}", serde_json::to_string(&counts)?);
    match failed.is_empty() {
        true => Ok(()),
        false => Err(format!("seeds {failed:?}; `seed N --verbose` repeats one").into()),
    }
}

fn run_seed(seed: u64) -> Outcome<BTreeMap<String, u64>> {
    let output = Command::new(std::env::current_exe()?)
        .args(["seed", &seed.to_string()])
        .output()?;
    match output.status.code() {
        Some(0) => Ok(serde_json::from_value(
            serde_json::from_slice::<Value>(&output.stdout)?["counts"].take(),
        )?),
        Some(1) => Err(String::from_utf8_lossy(&output.stderr).into()),
        _ => Err(format!("FAILED: seed {seed} ended with {}", output.status).into()),
    }
}
