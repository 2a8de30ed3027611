//! What all simulated processes share: the storage, the dice and the record of what happened.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use object_store::path::Path;
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokio::sync::watch;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::disk::Disk;
use crate::faults::{Call, Fault, Odds};
use crate::host;
use crate::process::{Life, Process};

/// A run in which this many processes have started stops no more of them.
const MAX_PROCESSES: usize = 9;

#[derive(Debug)]
pub(crate) struct World {
    /// Every change to a bucket is durable at once.
    pub(crate) is_bucket: bool,
    pub(crate) disk: Mutex<Disk>,
    pub(crate) random: Mutex<SmallRng>,
    pub(crate) odds: Mutex<Odds>,
    pub(crate) processes: Mutex<Vec<Arc<Process>>>,
    pub(crate) journal: Mutex<Journal>,
    pub(crate) violation: watch::Sender<Option<String>>,
}

#[derive(Debug, Default)]
pub(crate) struct Journal {
    pub(crate) lines: Vec<String>,
    /// Covers every line and every call to storage, with its time.
    pub(crate) digest: u64,
    pub(crate) counts: BTreeMap<String, u64>,
    /// Print everything as it happens, calls to storage too.
    pub(crate) is_verbose: bool,
}

impl Journal {
    fn add(&mut self, who: &str, what: impl Display) -> String {
        let line = format!("{:8.3} {who}: {what}", host::elapsed().as_secs_f64());
        self.digest = xxh3_64_with_seed(line.as_bytes(), self.digest);
        if self.is_verbose {
            eprintln!("{line}");
        }
        line
    }
}

impl World {
    pub(crate) fn new(seed: u64, is_bucket: bool) -> Arc<Self> {
        Arc::new(Self {
            is_bucket,
            disk: Mutex::default(),
            random: SmallRng::seed_from_u64(seed).into(),
            odds: Mutex::default(),
            processes: Mutex::default(),
            journal: Mutex::default(),
            violation: watch::Sender::new(None),
        })
    }

    pub(crate) fn note(&self, who: &str, what: impl Display) {
        let mut journal = self.journal.lock();
        let line = journal.add(who, what);
        journal.lines.push(line);
    }

    pub(crate) fn count(&self, what: &str) {
        *self.journal.lock().counts.entry(what.into()).or_default() += 1;
    }

    /// Ends the run if `outcome` is a violation.
    pub(crate) fn require(&self, outcome: crate::Outcome) {
        if let Err(violation) = outcome {
            self.violation
                .send_modify(|first| *first = first.take().or(Some(violation.to_string())));
        }
    }

    pub(crate) fn chance(&self, odds: f64) -> bool {
        self.random.lock().random_bool(odds)
    }

    pub(crate) fn pick(&self, range: Range<i64>) -> i64 {
        self.random.lock().random_range(range)
    }

    pub(crate) fn one_of<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.pick(0..choices.len() as i64) as usize].clone()
    }

    pub(crate) async fn wait(&self, millis: Range<i64>) {
        tokio::time::sleep(Duration::from_millis(self.pick(millis) as u64)).await;
    }

    /// The fault that this call meets, if any.
    pub(crate) fn fault_for(&self, process: &Process, call: Call, path: &Path) -> Option<Fault> {
        let may_stop = self.processes.lock().len() < MAX_PROCESSES;
        let by_chance = || {
            self.odds
                .lock()
                .strike(&mut *self.random.lock(), call, self.is_bucket, may_stop)
        };
        let fault = process.spring_trap(call, path).or_else(by_chance);
        self.count("calls");
        match fault {
            Some(fault) => {
                let spelling = format!("{fault:?}");
                self.count(spelling.split('(').next().unwrap_or_default());
                self.note(&process.name, format_args!("{spelling} at {call:?} {path}"));
            }
            None => drop(
                self.journal
                    .lock()
                    .add(&process.name, format_args!("{call:?} {path}")),
            ),
        }
        fault
    }

    pub(crate) fn wake_all(&self) {
        self.processes
            .lock()
            .iter()
            .for_each(|process| process.set(Life::Running));
    }

    /// Some of what was not synced may survive.
    pub(crate) fn lose_power(&self) {
        self.cut_power(|changes| {
            if self.chance(0.7) {
                0
            } else {
                self.pick(0..changes as i64 + 1) as usize
            }
        });
    }

    pub(crate) fn loses_call(&self) -> bool {
        let odds = self.odds.lock().fail;
        self.chance(odds)
    }

    pub(crate) fn lose_all_unsynced(&self) {
        self.cut_power(|_| 0);
    }

    fn cut_power(&self, kept: impl Fn(usize) -> usize) {
        self.processes
            .lock()
            .iter()
            .for_each(|process| process.set(Life::Dead));
        self.disk.lock().lose_power(kept);
    }
}
