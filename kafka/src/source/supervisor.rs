//! Keeps one consumer running for a source, on an up-to-date plan.
//!
//! Every failure or change is handled alike: end the consumer, plan again from the stored offsets, and
//! start another. That is safe at any time, because shards skip the records before their applied offsets.

use std::sync::Arc;
use std::time::Duration;

use memwal_ingest::{Error, Result};
use memwal_storage::TableName;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::brokers::OffsetSpec;
use super::config::Subscription;
use super::consumer::Session;
use super::status::{Component, Mode};
use super::topic_ids::Topic;
use crate::offsets::plan::SourcePartition;
use crate::offsets::stored::{Stored, file_name};
use crate::{Context, Reset};

const SURVEY_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) enum Command {
    Pause,
    Resume,
    Reset(Reset),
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
    /// The id that this node had when it last read whether the source is paused.
    pause_read_as: Option<Option<String>>,
}

struct Plan {
    topics: Topics,
    source_partitions: Arc<[SourcePartition]>,
    /// A node that has had to join again may have missed a reset.
    node_id: Option<String>,
}

impl Supervisor {
    pub(crate) fn new(context: Arc<Context>, inbox: Inbox) -> Self {
        Self {
            context,
            inbox,
            session: None,
            pause_read_as: None,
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
        if self
            .session
            .as_ref()
            .is_some_and(|(session, _)| session.has_ended())
        {
            self.end_session().await;
        }
        let node_id = self
            .context
            .engine
            .membership()
            .map(|membership| membership.own_id.clone());
        if self.pause_read_as.as_ref() != Some(&node_id) {
            self.follow_stored_pause().await?;
            self.pause_read_as = Some(node_id.clone());
        }
        let topics = self.survey().await?;
        if let Some((_, plan)) = &self.session
            && plan.topics == topics
            && plan.node_id == node_id
        {
            let is_reset = node_id.is_some()
                && matches!(
                    timeout(
                        SURVEY_INTERVAL,
                        self.context.follow(&plan.source_partitions)
                    )
                    .await,
                    Ok(Err(Error::OutOfStep))
                );
            if !is_reset {
                return Ok(());
            }
        }
        self.end_session().await;
        let (mode, is_planned) = {
            let state = self.context.state.borrow();
            (state.mode.clone(), state.group.is_some())
        };
        if mode == Mode::Paused && !is_planned {
            self.show_offsets(&topics).await?;
        } else if mode == Mode::Running {
            let (group, source_partitions) = self.plan(&topics).await?;
            let plan = Plan {
                topics,
                source_partitions: source_partitions.into(),
                node_id,
            };
            self.session = Some((
                Session::start(self.context.clone(), group, plan.source_partitions.clone()),
                plan,
            ));
        }
        Ok(())
    }

    async fn stored_pause(&self) -> Result<Stored<bool>> {
        let name = file_name("paused", &self.context.settings.name);
        Stored::read(&self.context, None, &name).await
    }

    /// A node that starts, or has had to join again, may have missed a command.
    async fn follow_stored_pause(&self) -> Result<()> {
        let is_paused = self.stored_pause().await?.value == Some(true);
        self.context.state.send_modify(|state| match is_paused {
            true => state.mode = Mode::Paused,
            false if state.mode == Mode::Paused => state.mode = Mode::Running,
            false => {}
        });
        Ok(())
    }

    /// Finds the topics and their ends.
    async fn survey(&self) -> Result<Topics> {
        let Context {
            brokers,
            settings,
            state,
            ..
        } = &*self.context;
        let found = brokers.topics(settings).await?;
        let mut problem = None;
        if let Subscription::Topics(names) = &settings.subscription {
            let missing = names
                .iter()
                .find(|name| !found.iter().any(|topic| &topic.name == *name));
            problem = missing.map(|name| format!("topic `{name}` does not exist"));
        }
        let mut topics = Topics::new();
        for topic in &found {
            match settings.table_of(&topic.name).transpose() {
                Ok(table) => topics.extend(table.map(|table| (topic.clone(), table))),
                Err(unusable) => problem = Some(unusable),
            }
        }
        let ends = brokers.offsets(&found, OffsetSpec::Latest).await?;
        self.context.report(Component::Topics, problem);
        state.send_modify(|state| state.set_ends(&topics, &ends));
        Ok(topics)
    }

    /// Returns the consumer group's id and the partitions to read.
    async fn plan(&self, topics: &Topics) -> Result<(String, Vec<SourcePartition>)> {
        let (source_partitions, group) = (
            self.context.plan(topics).await?,
            self.context.group().await?,
        );
        self.context.state.send_modify(|state| {
            source_partitions.iter().for_each(|source_partition| {
                state.set_offset(source_partition, source_partition.resume)
            });
            state.group = Some(group.clone());
        });
        Ok((group, source_partitions))
    }

    /// Refreshes the status. If a partition cannot go on, that shows once the source runs.
    async fn show_offsets(&self, topics: &Topics) -> Result<()> {
        let group = self.context.group().await?;
        match self.plan(topics).await {
            Err(error) if error.is_transient() => return Err(error),
            _ => self
                .context
                .state
                .send_modify(|state| state.group = Some(group)),
        }
        Ok(())
    }

    async fn obey(&mut self, command: Command) -> Result<()> {
        let mode = match command {
            Command::Resume => {
                self.stored_pause().await?.replace(&false).await?;
                Mode::Running
            }
            Command::Pause => {
                self.stored_pause().await?.replace(&true).await?;
                self.end_session().await;
                Mode::Paused
            }
            Command::Reset(_) | Command::Replan => {
                self.end_session().await;
                let topics = self.survey().await?;
                if let Command::Reset(reset) = &command {
                    self.context.reset(&topics, reset).await?;
                }
                drop(self.show_offsets(&topics).await);
                let is_paused = self.context.state.borrow().mode == Mode::Paused;
                if is_paused {
                    Mode::Paused
                } else {
                    Mode::Running
                }
            }
        };
        self.context.state.send_modify(|state| state.mode = mode);
        Ok(())
    }

    async fn end_session(&mut self) {
        if let Some((session, _)) = &mut self.session {
            let outcome = session.end().await;
            self.session = None;
            self.context.report(Component::Load, None);
            self.context.report(Component::Backpressure, None);
            self.note(Component::Consumer, outcome);
        }
    }

    fn note(&self, part: Component, outcome: Result<()>) {
        match outcome {
            Ok(()) | Err(Error::OutOfStep) => self.context.report(part, None),
            Err(error) if error.is_transient() => {
                self.context.report(part, Some(error.to_string()))
            }
            Err(error) => {
                tracing::error!(
                    source = self.context.settings.name,
                    "source stopped: {error}"
                );
                self.context
                    .state
                    .send_modify(|state| state.mode = Mode::Stopped(error.to_string()));
            }
        }
    }
}
