//! Keeps a table in step with what other processes do to it in storage.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use memwal_merger::{Maintainer, count_failure};
use memwal_table::Result;
use memwal_table::snapshot::Follower;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use crate::placement::Assignment;
use crate::shard_writer::WriterContext;

const MIN_INTERVAL: Duration = Duration::from_millis(100);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_REFRESH_INTERVAL: Duration = Duration::from_secs(10);
/// Requests to optimize are listed at least this often, in case a change notification is lost.
const MAX_REQUEST_WAIT: Duration = Duration::from_secs(50);

pub(crate) struct Watcher {
    pub(crate) shared: Arc<WriterContext>,
    pub(crate) assignment: Assignment,
    pub(crate) maintainer: Option<Arc<Maintainer>>,
    /// Says that another process may have asked to optimize.
    pub(crate) notified: Arc<Notify>,
    pub(crate) gc_grace: Duration,
}

impl Watcher {
    pub(crate) async fn run(self) {
        tokio::select! {
            () = self.follow() => {}
            () = self.answer_requests() => {}
            _ = self.shared.table.stopped() => {}
        }
    }

    /// Polling reads the version hints of the shards that we merge for other writers. A full refresh
    /// lists manifests, which costs more in a bucket. It runs several times per `gc_grace`, so that no
    /// file we still refer to is collected in between.
    async fn follow(&self) {
        let refresh_interval = (self.gc_grace / 4).clamp(MIN_INTERVAL, MAX_REFRESH_INTERVAL);
        let mut refreshed_at = Instant::now();
        loop {
            let freshness = self.shared.table.base().settings().freshness();
            let poll_interval = (freshness / 10).clamp(MIN_INTERVAL, MAX_POLL_INTERVAL);
            sleep(poll_interval.min(refresh_interval)).await;
            let is_full_refresh = refreshed_at.elapsed() >= refresh_interval;
            if is_full_refresh {
                refreshed_at = Instant::now();
            }
            if let Err(error) = self.step(is_full_refresh).await {
                tracing::debug!(%error, "could not follow the table");
            }
        }
    }

    async fn step(&self, is_full_refresh: bool) -> Result<()> {
        let (table, reader) = (&self.shared.table, &self.shared.reader);
        let followed = reader.follower().map(Follower::release_flushed);
        let (shards, followed) = (table.shards(), followed.unwrap_or_default());
        let (maintains, is_ours) = (self.assignment.maintains, &self.assignment.shards);
        let has_generations = |index: usize| shards[index].manifest().has_generations();
        let is_due = async |index: usize| match (is_full_refresh, maintains, is_ours[index]) {
            (true, false, false) => has_generations(index) || followed.contains(&index),
            (true, ..) => true,
            (false, true, false) => shards[index].has_news().await.unwrap_or(false),
            (false, ..) => followed.contains(&index),
        };
        let due = join_all((0..shards.len()).map(is_due).collect::<Vec<_>>()).await;
        table
            .refresh_shards((0..shards.len()).filter(|index| due[*index]))
            .await?;
        if (0..shards.len()).any(|index| due[index] && has_generations(index)) {
            self.shared.merger.wake();
        }
        if is_full_refresh {
            table.refresh().await?;
        }
        Ok(())
    }

    async fn answer_requests(&self) {
        let Some(maintainer) = &self.maintainer else {
            return std::future::pending().await;
        };
        loop {
            if let Err(error) = maintainer.answer_requests().await
                && self.shared.table.check_running().is_ok()
            {
                count_failure(&self.shared.table, "request", &error);
            }
            let _ = timeout(MAX_REQUEST_WAIT, self.notified.notified()).await;
        }
    }
}
