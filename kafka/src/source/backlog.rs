//! One table's attempt at its new records, and at those that earlier attempts have left.

use std::sync::Arc;

use futures::future::{BoxFuture, Shared};
use memwal_storage::TableName;

use super::batch::Batch;
use super::load_table::TableLoader;
use super::native::Topic;
use super::share::Share;
use super::waiting::Waiting;
use crate::format::message::KeyChange;
use crate::offsets::partition::SourcePartition;
use crate::{Context, Error, Result};

/// The topics as the brokers describe them after a fetch. One request serves all tables.
pub(crate) type TopicsRequest =
    Shared<BoxFuture<'static, std::result::Result<Arc<[Topic]>, String>>>;

pub(crate) struct Backlog {
    context: Arc<Context>,
    partitions: Arc<[SourcePartition]>,
    topics: Vec<Topic>,
    loader: TableLoader,
    /// The records that the last attempt has left: after a failure, or in partitions that must wait.
    pub(crate) left: Batch,
    /// The last batch, emptied.
    pub(crate) spare: Batch,
    pub(crate) waiting: Waiting,
}

impl Backlog {
    pub(crate) fn new(
        context: Arc<Context>,
        table: &TableName,
        partitions: Arc<[SourcePartition]>,
    ) -> Self {
        let own = partitions
            .iter()
            .filter(|partition| partition.table == *table && partition.number() == 0);
        Self {
            topics: own.map(|partition| partition.topic.clone()).collect(),
            loader: TableLoader::new(context.clone(), table.clone(), partitions.clone()),
            left: Batch::default(),
            spare: Batch::default(),
            waiting: Waiting::default(),
            context,
            partitions,
        }
    }

    pub(crate) fn topics(&self) -> &[Topic] {
        &self.topics
    }

    #[tracing::instrument(name = "batch", level = "debug", skip_all, fields(source = self.context.settings.name))]
    pub(crate) async fn attempt(&mut self, mut new: Batch, described: TopicsRequest) -> Result<()> {
        let (earlier, partitions) = (std::mem::take(&mut self.left), self.partitions.clone());
        let mut share = self.share_of([&earlier, &new], &partitions);
        let mut outcome = self.confirm_topics(described).await;
        if outcome.is_ok() {
            outcome = self.loader.load(&mut share).await;
        }
        share.copy_to(&mut self.left);
        drop(share);
        new.clear();
        self.spare = new;
        outcome?;
        self.waiting
            .hold(&self.context.brokers, &partitions, &self.left)
            .await
    }

    fn share_of<'a>(
        &self,
        batches: [&'a Batch; 2],
        partitions: &'a [SourcePartition],
    ) -> Share<'a> {
        let mut share = Share::with_capacity(batches.iter().map(|batch| batch.len()).sum());
        let is_debezium = self.context.settings.decoding.format.is_debezium();
        for batch in batches {
            for (index, mut message) in batch.messages(partitions) {
                if is_debezium && message.key_change == KeyChange::Create {
                    if message.offset < partitions[index].passed() {
                        // Another node has applied this create, and deleted the saved row that it would wait for.
                        continue;
                    }
                    if self.waiting.is_overdue(index, &message) {
                        message.key_change = KeyChange::Overdue;
                    }
                }
                share.push(index, message);
            }
            share.reached.extend(&batch.reached);
        }
        share
    }

    /// Records of a topic that was deleted and created again must not be taken for those of the old one at
    /// the same offsets.
    async fn confirm_topics(&self, described: TopicsRequest) -> Result<()> {
        let found = described.await.map_err(Error::Upstream)?;
        let is_same = |topic: &Topic| {
            found
                .iter()
                .any(|now| now.id == topic.id && now.name == topic.name)
        };
        self.topics
            .iter()
            .all(is_same)
            .then_some(())
            .ok_or(Error::OutOfStep)
    }
}
