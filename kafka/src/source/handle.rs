//! The handle on one source, through which it is started, watched, commanded and ended.

use std::sync::Arc;
use std::time::Duration;

use memwal_ingest::{Checkpoint, Error as IngestError};
use memwal_storage::TableName;
use memwal_table::Error as TableError;
use parking_lot::Mutex;
use serde_json::Value as Json;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::status::{SourceState, SourceStatus};
use super::supervisor::{Command, Supervisor};
use crate::{Context, Error, Reset, Result};

const QUEUED_COMMANDS: usize = 8;
/// [`Source::caught_up`] gives up on a source that has been failing for this long.
const MAX_FAILING: Duration = Duration::from_secs(30);

pub struct Source {
    name: String,
    /// The definition that a request supplied. A source of the configuration file has none.
    pub(crate) definition: Option<Json>,
    /// The error is why a stored definition cannot be used on this node.
    context: std::result::Result<Arc<Context>, String>,
    commands: mpsc::Sender<(Command, oneshot::Sender<Result<()>>)>,
    unstarted: Mutex<Option<Supervisor>>,
    ending: CancellationToken,
    task: TaskTracker,
}

impl Source {
    pub(crate) fn new(
        name: String,
        definition: Option<Json>,
        context: std::result::Result<Context, String>,
    ) -> Self {
        let context = context.map(Arc::new);
        let (commands, inbox) = mpsc::channel(QUEUED_COMMANDS);
        let supervisor = context
            .clone()
            .map(|context| Supervisor::new(context, inbox));
        Self {
            name,
            definition,
            context,
            commands,
            unstarted: supervisor.ok().into(),
            ending: CancellationToken::new(),
            task: TaskTracker::new(),
        }
    }

    pub(crate) fn start(&self) {
        if let Some(supervisor) = self.unstarted.lock().take() {
            self.task.spawn(supervisor.run(self.ending.clone()));
        }
    }

    /// Leaves the consumer group. It waits for the batches in flight, unless they are slow.
    pub(crate) async fn end(&self) {
        self.unstarted.lock().take();
        self.ending.cancel();
        self.task.close();
        self.task.wait().await;
    }

    pub(crate) fn is_ended(&self) -> bool {
        self.ending.is_cancelled()
    }

    pub(crate) fn context(&self) -> Result<&Arc<Context>> {
        let unusable = |reason: &String| TableError::Conflict(reason.clone()).into();
        self.context.as_ref().map_err(unusable)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn status(&self) -> SourceStatus {
        let mut status = match &self.context {
            Ok(context) => context.state.borrow().status(&self.name),
            Err(reason) => SourceStatus {
                name: self.name.clone(),
                state: SourceState::Stopped,
                last_error: Some(reason.clone()),
                ..SourceStatus::default()
            },
        };
        if let (Ok(context), Some(_)) = (&self.context, &self.definition) {
            // A variable may stand anywhere in a definition, and whoever wrote that must not read it back.
            let texts = [&mut status.group, &mut status.last_error]
                .into_iter()
                .flatten();
            for text in texts.chain(status.stopped_tables.values_mut()) {
                *text = context.settings.secrets.redact(&text);
            }
        }
        status.definition = self.definition.clone();
        status
    }

    /// Returns once the source begins no more batches. It stays paused through restarts.
    pub async fn pause(&self) -> Result<()> {
        self.ask(Command::Pause).await
    }

    /// Returns once a paused source has finished its batches for `table`, or by default for all tables. The
    /// supervisor does not wait for those, so that it serves commands while a table hangs.
    pub async fn finish_batches(&self, table: Option<&TableName>) -> Result<()> {
        let context = self.context()?;
        match table {
            Some(table) => context.tasks.finish_table(table).await,
            None => context.tasks.finish().await,
        }
        match self.is_running() {
            true => Err(TableError::Conflict(
                "it was resumed before its last batch had finished".into(),
            )
            .into()),
            false => Ok(()),
        }
    }

    /// Also restarts a source, or those of its tables, that have stopped.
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
        self.context
            .as_ref()
            .is_ok_and(|context| context.feeds(table))
    }

    /// Whether it feeds the table, and is neither paused nor stopped for it.
    pub fn is_writing_to(&self, table: &TableName) -> bool {
        let is_stopped =
            |context: &Arc<Context>| context.state.borrow().stopped_tables.contains_key(table);
        self.feeds(table) && self.is_running() && !self.context.as_ref().is_ok_and(is_stopped)
    }

    pub fn is_running(&self) -> bool {
        self.context
            .as_ref()
            .is_ok_and(|context| context.state.borrow().is_running())
    }

    /// Restarts from the stored positions, after another node has run [`Self::reset`].
    pub async fn replan(&self) -> Result<()> {
        self.ask(Command::Replan).await
    }

    async fn ask(&self, command: Command) -> Result<()> {
        self.context()?;
        let (reply, answer) = oneshot::channel();
        self.commands
            .try_send((command, reply))
            .map_err(|_| IngestError::Overloaded("the source is busy"))?;
        answer.await.unwrap_or(Err(TableError::Closed.into()))
    }

    /// Returns once it has applied what its topics held when it first saw them, or has been ended.
    pub(crate) async fn caught_up(&self) -> Result<()> {
        let name = self.name();
        let failed = |error: &str| Error::Halted(format!("source `{name}`: {error}"));
        let context = self.context.as_ref().map_err(|reason| failed(reason))?;
        let mut last_well = Instant::now();
        let mut last_offsets = 0;
        let mut state = context.state.subscribe();
        while !self.is_ended() {
            let is_caught_up = state.borrow_and_update().is_caught_up();
            let status = self.status();
            if is_caught_up {
                let stopped = status.stopped_tables.values().next();
                return stopped.map_or(Ok(()), |reason| Err(failed(reason)));
            }
            if status.state == SourceState::Paused {
                let advice = format!("source `{name}` is paused; resume it");
                return Err(Error::Halted(advice));
            }
            let partitions = status.partitions.iter();
            let offsets: i64 = partitions.filter_map(|partition| partition.offset).sum();
            match status.last_error {
                Some(error)
                    if status.state == SourceState::Stopped
                        || last_well.elapsed() > MAX_FAILING =>
                {
                    return Err(failed(&error));
                }
                Some(_) if offsets == last_offsets => {}
                _ => (last_well, last_offsets) = (Instant::now(), offsets),
            }
            drop(timeout(Duration::from_millis(200), state.changed()).await);
        }
        Ok(())
    }
}
