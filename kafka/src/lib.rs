//! Kafka sources. They use only the public write path of `memwal-ingest`.
//!
//! To follow one record: `source::consumer` polls it into a batch, `source::load` has `format::convert`
//! turn the batch into rows and dead letters, and the write path gives every shard its rows with their
//! offset ranges. `source::supervisor` runs a consumer for as long as its plan (`offsets::plan`) is valid.
//! `dead_letters` stores and replays bad records, and `registry` fetches schemas.

// The futures of Lance's commits nest deeper than the default allows.
#![recursion_limit = "256"]

mod dead_letters;
mod error;
mod format;
mod offsets;
mod registry;
mod source;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use memwal_ingest::offsets::TopicPartition;
use memwal_ingest::{Checkpoint, Engine, Error as IngestError};
use memwal_storage::TableName;
use memwal_table::Error as TableError;
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use dead_letters::replay;
use registry::Registry;
use source::brokers::{self, Brokers};
use source::config::Settings;
use source::status::{Mode, State};
use source::supervisor::{Command, Supervisor};

pub use dead_letters::replay::Replayed;
pub use error::{Error, Result};
pub use offsets::plan::Reset;
pub use source::config::SourceConfig;
pub use source::secrets::expand_variables;
pub use source::status::{PartitionStatus, SourceStatus};

const QUEUED_COMMANDS: usize = 8;
/// [`Sources::caught_up`] gives up on a source that has been failing for this long.
const MAX_FAILING: Duration = Duration::from_secs(30);

/// All the sources of an engine.
pub struct Sources {
    all: Vec<Source>,
    unstarted: Mutex<Vec<Supervisor>>,
    closing: CancellationToken,
    tasks: TaskTracker,
}

/// The handle on one source.
pub struct Source {
    context: Arc<Context>,
    commands: mpsc::Sender<(Command, oneshot::Sender<Result<()>>)>,
}

/// What the parts of one source share.
struct Context {
    engine: Arc<Engine>,
    settings: Settings,
    brokers: Brokers,
    registry: Option<Registry>,
    /// The partitions, each with its round, in which the broker has replaced a record that was applied.
    cut: Mutex<BTreeSet<(TopicPartition, u64)>>,
    state: watch::Sender<State>,
}

impl Sources {
    /// Checks the configurations. Nothing is read before [`Self::start`].
    pub fn new(engine: Arc<Engine>, configs: Vec<SourceConfig>) -> Result<Self> {
        let checked = settle_all(configs, engine.options().memory.budget_bytes())?;
        let (mut all, mut unstarted) = (Vec::new(), Vec::new());
        for (index, settings) in checked.into_iter().enumerate() {
            let context = Context::new(engine.clone(), settings);
            let context = Arc::new(context.map_err(|problem| misconfigured(index, problem))?);
            let (commands, inbox) = mpsc::channel(QUEUED_COMMANDS);
            unstarted.push(Supervisor::new(context.clone(), inbox));
            all.push(Source { context, commands });
        }
        Ok(Self {
            all,
            unstarted: unstarted.into(),
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
        })
    }

    /// Validates these configurations, without connecting to anything.
    pub fn check(configs: Vec<SourceConfig>, memory_bytes: usize) -> Result<()> {
        settle_all(configs, memory_bytes).map(drop)
    }

    pub fn start(&self) {
        for supervisor in self.unstarted.lock().drain(..) {
            self.tasks.spawn(supervisor.run(self.closing.clone()));
        }
    }

    pub fn all(&self) -> &[Source] {
        &self.all
    }

    /// The name of a source that writes to this table and is neither paused nor stopped.
    pub fn feeding(&self, table: &TableName) -> Option<&str> {
        let feeds = |source: &&Source| source.is_running() && source.feeds(table);
        self.all.iter().find(feeds).map(Source::name)
    }

    /// Tries the dead letters of `source` again, and removes those that now go in.
    pub async fn replay(&self, source: &Source) -> Result<Replayed> {
        let all: Vec<_> = self.all.iter().map(|each| each.context.clone()).collect();
        replay::run(&source.context, &all).await
    }

    /// Returns once every source has applied what its topics held when it first saw them.
    pub async fn caught_up(&self) -> Result<()> {
        try_join_all(self.all.iter().map(Source::caught_up)).await?;
        Ok(())
    }

    /// Lets the batches in flight finish, and leaves the consumer groups.
    pub async fn shut_down(&self) {
        self.unstarted.lock().clear();
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

impl Source {
    pub fn name(&self) -> &str {
        &self.context.settings.name
    }

    pub fn status(&self) -> SourceStatus {
        self.context.state.borrow().status(self.name())
    }

    /// Returns once the source has stopped writing. It stays paused through restarts.
    pub async fn pause(&self) -> Result<()> {
        self.ask(Command::Pause).await
    }

    /// Also restarts a source that has stopped.
    pub async fn resume(&self) -> Result<()> {
        self.ask(Command::Resume).await
    }

    /// Returns once the new positions are durable. A source that had stopped goes on from them.
    pub async fn reset(&self, reset: Reset) -> Result<()> {
        self.ask(Command::Reset(reset)).await
    }

    /// Like [`Self::reset`], to the offsets that `table` had applied at a checkpoint.
    pub async fn rewind(&self, table: &TableName, to: &Checkpoint) -> Result<()> {
        self.ask(Command::Rewind(table.clone(), to.clone())).await
    }

    /// Whether it writes to the table when it runs.
    pub fn feeds(&self, table: &TableName) -> bool {
        self.context.feeds(table)
    }

    pub fn is_running(&self) -> bool {
        self.context.state.borrow().mode == Mode::Running
    }

    /// Restarts from the stored positions, after another node has run [`Self::reset`].
    pub async fn replan(&self) -> Result<()> {
        self.ask(Command::Replan).await
    }

    async fn ask(&self, command: Command) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        self.commands
            .try_send((command, reply))
            .map_err(|_| IngestError::Overloaded("the source is busy"))?;
        answer.await.unwrap_or(Err(TableError::Closed.into()))
    }

    async fn caught_up(&self) -> Result<()> {
        let name = self.name();
        let mut last_well = Instant::now();
        let mut last_offsets = 0;
        loop {
            let status = self.status();
            if self.context.state.borrow().is_caught_up() {
                return Ok(());
            }
            if status.state == "paused" {
                let advice = format!("source `{name}` is paused; resume it");
                return Err(Error::Halted(advice));
            }
            let partitions = status.partitions.iter();
            let offsets: i64 = partitions.filter_map(|partition| partition.offset).sum();
            match status.last_error {
                Some(error) if status.state == "stopped" || last_well.elapsed() > MAX_FAILING => {
                    return Err(Error::Halted(format!("source `{name}`: {error}")));
                }
                Some(_) if offsets == last_offsets => {}
                _ => (last_well, last_offsets) = (Instant::now(), offsets),
            }
            let mut state = self.context.state.subscribe();
            drop(timeout(Duration::from_millis(200), state.changed()).await);
        }
    }
}

fn settle_all(configs: Vec<SourceConfig>, memory_bytes: usize) -> Result<Vec<Settings>> {
    let mut all = Vec::<Settings>::new();
    for (index, config) in configs.into_iter().enumerate() {
        let invalid = |problem| misconfigured(index, problem);
        let settings = config.settle(memory_bytes).map_err(invalid)?;
        let properties = settings.client.create_native_config();
        properties.map_err(|error| invalid(brokers::explain(error, &settings.secrets)))?;
        if all.iter().any(|other| other.name == settings.name) {
            let problem = format!("`{}` is taken; give it another `name`", settings.name);
            return Err(invalid(problem));
        }
        all.push(settings);
    }
    Ok(all)
}

fn misconfigured(index: usize, problem: String) -> Error {
    TableError::Invalid(format!("[[kafka]] number {}: {problem}", index + 1)).into()
}

impl Context {
    fn new(engine: Arc<Engine>, settings: Settings) -> std::result::Result<Self, String> {
        Ok(Self {
            brokers: Brokers::new(&settings)?,
            registry: settings.registry.clone().map(Registry::new).transpose()?,
            cut: Mutex::default(),
            state: watch::Sender::default(),
            settings,
            engine,
        })
    }

    fn feeds(&self, table: &TableName) -> bool {
        self.settings.names_table(table) || self.state.borrow().feeds(table)
    }
}
