//! Applies one batch to its tables, side by side. A table that fails or must wait holds up no other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::join_all;
use memwal_storage::TableName;
use tokio::sync::Mutex;

use super::batch::Batch;
use super::load_table::TableLoader;
use super::share::Share;
use super::stalled::Stalled;
use super::status::{Component, report, stop_table};
use super::waiting::Waiting;
use crate::format::message::KeyChange;
use crate::offsets::plan::SourcePartition;
use crate::{Context, Error, Result};

type Shares<'a> = BTreeMap<&'a TableName, Share<'a>>;

pub(crate) struct Loader {
    context: Arc<Context>,
    partitions: Arc<[SourcePartition]>,
    /// Only locked for long by the one batch that is being loaded.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    tables: BTreeMap<TableName, TableLoader>,
    waiting: Waiting,
    stalled: Stalled,
}

impl Loader {
    pub(crate) fn new(context: Arc<Context>, partitions: Arc<[SourcePartition]>) -> Self {
        let mut state = State::default();
        for SourcePartition { table, .. } in partitions.iter() {
            let loader = || TableLoader::new(context.clone(), table.clone(), partitions.clone());
            state.tables.entry(table.clone()).or_insert_with(loader);
        }
        Self {
            context,
            partitions,
            state: state.into(),
        }
    }

    /// The partitions whose records are held back, and the bytes of those records. Call it between batches.
    pub(crate) fn held_back(&self) -> (Vec<usize>, usize) {
        let State {
            waiting, stalled, ..
        } = &*self.state.blocking_lock();
        let mut indexes = waiting.partition_indexes();
        indexes.extend(stalled.partition_indexes());
        (indexes, waiting.records.size_bytes() + stalled.size_bytes())
    }

    /// Applies the records that were held back and then those of `batch`, and holds back what is left.
    #[tracing::instrument(name = "batch", level = "debug", skip_all, fields(source = self.context.settings.name))]
    pub(crate) async fn load(&self, batch: &Batch) -> Result<()> {
        let State {
            tables,
            waiting,
            stalled,
        } = &mut *self.state.lock().await;
        let mut earlier = stalled.take_due();
        earlier.push(std::mem::take(&mut waiting.records));
        let mut shares = self.divide(earlier.iter().chain([batch]), waiting);
        shares.retain(|table, share| !stalled.defers(table, share));

        let outcomes = self.load_shares(tables, &mut shares).await?;
        let (mut left, mut outcome_of_all) = (Batch::default(), Ok(()));
        for ((table, share), outcome) in shares.iter().zip(outcomes) {
            match outcome.map_err(|error| error.in_table(self.context.engine.catalog(), table)) {
                Ok(()) => {
                    stalled.recover(table);
                    share.copy_to(&mut left);
                }
                Err(error) if error.is_transient() => stalled.hold(table, share, &error),
                Err(error) => {
                    stop_table(&self.context, table, &error);
                    outcome_of_all = Err(Error::OutOfStep);
                }
            }
        }
        report(&self.context, Component::Load, stalled.reason());
        outcome_of_all?;
        waiting
            .hold(&self.context.brokers, &self.partitions, left)
            .await
    }

    fn divide<'a>(
        &'a self,
        batches: impl Iterator<Item = &'a Batch>,
        waiting: &Waiting,
    ) -> Shares<'a> {
        let mut shares = Shares::new();
        let is_debezium = self.context.settings.decoding.format.is_debezium();
        for batch in batches {
            for (index, mut message) in batch.messages(&self.partitions) {
                let partition = &self.partitions[index];
                if is_debezium && message.key_change == KeyChange::Create {
                    if message.offset < partition.passed() {
                        // Another node has applied this create, and deleted the saved row that it would wait for.
                        continue;
                    }
                    if waiting.is_overdue(index, &message) {
                        message.key_change = KeyChange::Overdue;
                    }
                }
                let share = shares.entry(&partition.table).or_default();
                share.push(index, message);
            }
            for &(index, offset) in &batch.reached {
                let share = shares.entry(&self.partitions[index].table).or_default();
                share.reached.push((index, offset));
            }
        }
        shares
    }

    /// One outcome for each share, in their order.
    async fn load_shares(
        &self,
        tables: &mut BTreeMap<TableName, TableLoader>,
        shares: &mut Shares<'_>,
    ) -> Result<Vec<Result<()>>> {
        match self.confirm_topics(shares).await {
            Err(Error::Upstream(reason)) => {
                let failed = |_| Err(Error::Upstream(reason.clone()));
                return Ok(shares.keys().map(failed).collect());
            }
            confirmed => confirmed?,
        }
        let mut loaders = Vec::new();
        for (table, loader) in tables {
            if shares.contains_key(table) {
                loaders.push(loader);
            }
        }
        let mut loading = Vec::new();
        for (loader, share) in loaders.into_iter().zip(shares.values_mut()) {
            loading.push(loader.load(share));
        }
        Ok(join_all(loading).await)
    }

    /// Checks the topic ids after the fetch, so that records of a topic that was deleted and created again
    /// are not taken for those of the old one at the same offsets.
    async fn confirm_topics(&self, shares: &Shares<'_>) -> Result<()> {
        let mut expected = BTreeSet::new();
        for share in shares.values() {
            for end in share.ends(share.messages.len()) {
                let topic = &self.partitions[end.partition_index].topic;
                expected.insert((&topic.name, topic.id));
            }
        }
        let names = expected.iter().map(|(name, _)| (*name).clone()).collect();
        let found = self.context.brokers.describe(names).await?.topics;
        let found: BTreeSet<_> = found.iter().map(|topic| (&topic.name, topic.id)).collect();
        (found == expected).then_some(()).ok_or(Error::OutOfStep)
    }
}
