//! Keeps one consumer running for a source, on an up-to-date plan.
//!
//! Every failure or change is handled alike: end the consumer, plan again from the stored offsets, and
//! start another. That is safe at any time, because shards skip the records before their applied offsets.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use memwal_ingest::{Checkpoint, DirectoryOwner};
use memwal_storage::TableName;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::brokers::OffsetSpec;
use super::consumer::Session;
use super::native::{Described, Topic};
use super::postponed::Postponed;
use super::status::{Component, Mode, State, report, stop_table};
use crate::config::Subscription;
use crate::offsets::partition::SourcePartition;
use crate::offsets::plan::{self, Planned};
use crate::offsets::starts::{group_id, rewind};
use crate::offsets::stored::stored_pause;
use crate::{Context, Error, Reset, Result};

const SURVEY_INTERVAL: Duration = Duration::from_secs(1);
const SLOW_PLAN: Duration = Duration::from_secs(5);
/// How long commands and the other tables wait for a table whose plan is not known to be slow.
const PLAN_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_PAUSED_PLAN_TIMEOUT: Duration = Duration::from_secs(24);

pub(crate) enum Command {
    Pause,
    Resume,
    Reset(Reset),
    Rewind(TableName, Checkpoint),
    /// Another node has reset the source.
    Replan,
}

type Topics = Vec<(Topic, TableName)>;
type Inbox = mpsc::Receiver<(Command, oneshot::Sender<Result<()>>)>;

pub(crate) struct Supervisor {
    context: Arc<Context>,
    inbox: Inbox,
    /// The running consumer, and what it was planned for.
    session: Option<(Session, Plan)>,
    /// The id that this node had when it last read whether the source is paused. The outer `None` means never,
    /// and the inner one that it is not in a cluster.
    pause_read_by: Option<Option<String>>,
    /// How long a paused source's next attempt to read its tables' offsets may take. It doubles with each attempt.
    paused_plan_timeout: Duration,
}

struct Plan {
    topics: Topics,
    partitions: Arc<[SourcePartition]>,
    postponed: Postponed,
    /// A node that has had to join again may have missed a reset.
    node_id: Option<String>,
}

impl Supervisor {
    pub(crate) fn new(context: Arc<Context>, inbox: Inbox) -> Self {
        Self {
            context,
            inbox,
            session: None,
            pause_read_by: None,
            paused_plan_timeout: PLAN_TIMEOUT,
        }
    }

    pub(crate) async fn run(mut self, closing: CancellationToken) {
        closing.run_until_cancelled(self.supervise()).await;
        self.end_session().await;
    }

    async fn supervise(&mut self) {
        loop {
            let outcome = self.reconcile().await;
            self.note(Component::Brokers, outcome);
            tokio::select! {
                () = sleep(SURVEY_INTERVAL) => {}
                Some((command, reply)) = self.inbox.recv() => drop(reply.send(self.obey(command).await)),
            }
        }
    }

    async fn reconcile(&mut self) -> Result<()> {
        if matches!(&self.session, Some((session, _)) if session.has_ended()) {
            self.end_session().await;
        }
        let engine = &self.context.engine;
        if engine.catalog().is_replaced() {
            // An idle consumer would keep its partitions from the new server.
            self.end_session().await;
            return Err(DirectoryOwner::lost().into());
        }
        let node_id = engine.membership().map(|members| members.own_id.clone());
        if self.pause_read_by.as_ref() != Some(&node_id) {
            self.follow_stored_pause().await?;
            self.pause_read_by = Some(node_id.clone());
        }
        let topics = self.without_stopped(self.survey().await?);
        let recovery = self
            .session
            .as_mut()
            .and_then(|(_, plan)| plan.postponed.poll(&self.context));
        if let Some((_, plan)) = &self.session
            && plan.topics == topics
            && plan.node_id == node_id
            && recovery.is_none()
        {
            if node_id.is_none() {
                return Ok(());
            }
            // In a cluster, another node may have reset the source.
            let following = plan::follow(&self.context, &plan.partitions);
            if timeout(SURVEY_INTERVAL, following).await.unwrap_or(true) {
                return Ok(());
            }
        }
        self.end_session().await;
        let (mode, is_planned) = {
            let state = self.context.state.borrow();
            (state.mode.clone(), state.group.is_some())
        };
        if mode == Mode::Paused && !is_planned {
            let plan_timeout = self.paused_plan_timeout;
            self.paused_plan_timeout = (2 * plan_timeout).min(MAX_PAUSED_PLAN_TIMEOUT);
            self.show_offsets(&topics, plan_timeout).await?;
        } else if mode == Mode::Running {
            let plan_timeout = PLAN_TIMEOUT + 2 * recovery.unwrap_or_default();
            let (group, planned) = self.plan(&topics, plan_timeout).await?;
            let postponed = self.set_aside(&topics, &planned.failed)?;
            self.update(|state| state.group = Some(group.clone()));
            let plan = Plan {
                topics: self.without_stopped(topics),
                partitions: planned.partitions.into(),
                postponed,
                node_id,
            };
            let session = Session::start(self.context.clone(), group, plan.partitions.clone());
            self.session = Some((session, plan));
        }
        Ok(())
    }

    fn without_stopped(&self, mut topics: Topics) -> Topics {
        let state = self.context.state.borrow();
        topics.retain(|(_, table)| !state.stopped_tables.contains_key(table));
        topics
    }

    /// Stops the tables that have failed for good, and returns those that may recover.
    fn set_aside(&self, topics: &Topics, failed: &BTreeMap<TableName, Error>) -> Result<Postponed> {
        let mut trouble = None;
        for (table, error) in failed {
            match error {
                Error::OutOfStep => return Err(Error::OutOfStep),
                _ if error.is_transient() => trouble = Some(error.to_string()),
                _ => stop_table(&self.context, table, error),
            }
        }
        report(&self.context, Component::Planning, trouble);
        let mut postponed = topics.clone();
        postponed.retain(|(_, table)| failed.get(table).is_some_and(Error::is_transient));
        Ok(Postponed::new(postponed))
    }

    async fn store_pause(&self, is_paused: bool) -> Result<()> {
        let stored = stored_pause(&self.context.engine, &self.context.settings.name).await?;
        stored.replace(&is_paused).await
    }

    /// A node that starts, or has had to join again, may have missed a command.
    async fn follow_stored_pause(&self) -> Result<()> {
        let stored = stored_pause(&self.context.engine, &self.context.settings.name).await?;
        let is_paused = stored.value == Some(true);
        self.update(|state| match is_paused {
            true => state.mode = Mode::Paused,
            false if state.mode == Mode::Paused => state.mode = Mode::Running,
            false => {}
        });
        Ok(())
    }

    /// Finds the topics and their ends.
    async fn survey(&self) -> Result<Topics> {
        let (brokers, settings) = (&self.context.brokers, &self.context.settings);
        let described = brokers.topics(settings).await?;
        let Described {
            topics: found,
            refused,
            leaderless,
        } = &described;
        let mut problem = None;
        if let Subscription::Topics(names) = &settings.subscription {
            let exists = |name: &String| found.iter().any(|topic| &topic.name == name);
            let missing = names.iter().find(|name| !exists(name));
            problem = missing.map(|name| format!("topic `{name}` does not exist"));
        }
        if let Some((name, reason)) = refused.first_key_value() {
            problem = Some(format!("topic `{name}`: {reason}"));
        }
        let mut topics = Topics::new();
        for topic in found {
            match settings.table_of(&topic.name) {
                Some(Ok(table)) => topics.push((topic.clone(), table)),
                Some(Err(unusable)) => problem = Some(unusable),
                None => {}
            }
        }
        let ends = brokers
            .offsets(&described.with_leaders(), OffsetSpec::Latest)
            .await?;
        let no_leader = leaderless
            .first()
            .map(|name| Error::leaderless(name).to_string());
        report(&self.context, Component::Leader, no_leader);
        report(&self.context, Component::Topics, problem);
        self.update(|state| state.set_ends(&topics, &ends));
        Ok(topics)
    }

    /// Returns the consumer group's id and the partitions to read.
    async fn plan(&self, topics: &Topics, plan_timeout: Duration) -> Result<(String, Planned)> {
        let mut planning = pin!(plan::make(&self.context, topics, plan_timeout));
        let planned = match timeout(SLOW_PLAN, &mut planning).await {
            Ok(planned) => planned?,
            Err(_) => {
                let trouble = "starting to read is waiting for storage or a broker".to_owned();
                report(&self.context, Component::Planning, Some(trouble));
                let planned = planning.await;
                report(&self.context, Component::Planning, None);
                planned?
            }
        };
        let group = group_id(&self.context).await?;
        self.update(|state| {
            for partition in &planned.partitions {
                state.set_offset(partition, partition.resume);
            }
        });
        Ok((group, planned))
    }

    /// Plans only to show the offsets in the status. A permanent error is left for when the source runs.
    async fn show_offsets(&self, topics: &Topics, plan_timeout: Duration) -> Result<()> {
        let group = group_id(&self.context).await?;
        match self.plan(topics, plan_timeout).await {
            Err(error) if error.is_transient() => return Err(error),
            Err(_) => {}
            Ok((_, planned)) => planned
                .failed
                .into_values()
                .find(Error::is_transient)
                .map_or(Ok(()), Err)?,
        }
        self.update(|state| state.group = Some(group));
        Ok(())
    }

    async fn obey(&mut self, command: Command) -> Result<()> {
        let is_pause = matches!(command, Command::Pause);
        let mode = match command {
            Command::Resume => {
                self.store_pause(false).await?;
                Mode::Running
            }
            Command::Pause => {
                self.store_pause(true).await?;
                self.end_session().await;
                Mode::Paused
            }
            Command::Reset(_) | Command::Rewind(..) | Command::Replan => {
                self.end_session().await;
                let topics = self.survey().await?;
                match &command {
                    Command::Reset(reset) => reset.store(&self.context, &topics).await?,
                    Command::Rewind(table, to) => {
                        self.context.tasks.finish_table(table).await;
                        rewind(&self.context, &topics, table, to).await?;
                    }
                    _ => {}
                }
                drop(self.show_offsets(&topics, PLAN_TIMEOUT).await);
                match self.context.state.borrow().mode {
                    Mode::Paused => Mode::Paused,
                    Mode::Running | Mode::Stopped(_) => Mode::Running,
                }
            }
        };
        self.update(|state| {
            if !is_pause {
                state.stopped_tables.clear();
            }
            state.mode = mode;
        });
        Ok(())
    }

    async fn end_session(&mut self) {
        if let Some((session, _)) = &mut self.session {
            let outcome = session.end().await;
            self.session = None;
            for part in [
                Component::Planning,
                Component::Load,
                Component::Backpressure,
                Component::Access,
            ] {
                report(&self.context, part, None);
            }
            self.note(Component::Consumer, outcome);
        }
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        self.context.state.send_modify(change);
    }

    fn note(&self, part: Component, outcome: Result<()>) {
        match outcome {
            Ok(()) | Err(Error::OutOfStep) => report(&self.context, part, None),
            Err(error) if error.is_transient() => {
                report(&self.context, part, Some(error.to_string()))
            }
            Err(error) => {
                let (source, stopped) = (
                    &self.context.settings.name,
                    Mode::Stopped(error.to_string()),
                );
                if self.context.state.borrow().mode != stopped {
                    tracing::error!(source, "source stopped: {error}");
                    self.update(|state| state.mode = stopped);
                }
            }
        }
    }
}
