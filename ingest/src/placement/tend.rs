//! What an engine does with no request: it heals after an outage, notices a takeover, and
//! follows the processes that it works with.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use memwal_storage::Backoff;
use memwal_table::Error as TableError;
use tokio::time::sleep;

use crate::{Engine, Result};

const INTERVAL: Duration = Duration::from_secs(1);
const GLANCES_PER_CHECK: u32 = 30;
const MAX_RETRY_WAIT: Duration = Duration::from_secs(10);

impl Engine {
    /// Runs for as long as the engine serves. It fails as [`Self::start`] does, if a declared
    /// definition that had to wait contradicts its table.
    pub async fn tend(&self) -> Result<()> {
        let watch = async {
            match self.is_one_of_many() {
                true => self.follow_the_others().await,
                false => self.watch_tenure().await,
            }
            std::future::pending().await
        };
        tokio::select! { never = watch => never, failure = self.heal() => failure, }
    }

    async fn watch_tenure(&self) {
        for glances in (0..=GLANCES_PER_CHECK)
            .rev()
            .cycle()
            .take_while(|_| !self.is_replaced())
        {
            sleep(INTERVAL).await;
            if glances == 0
                || matches!(
                    self.directory_owner.poll().await,
                    Err(TableError::Fenced(_))
                )
            {
                drop(self.check_directory().await);
            }
        }
    }

    /// Whether a later server has taken the data directory over.
    pub fn is_replaced(&self) -> bool {
        self.is_replaced.load(Relaxed)
    }

    /// Succeeds while the data directory is ours. Once it is not, all tables stop.
    pub(crate) async fn check_directory(&self) -> memwal_table::Result<()> {
        if self.is_one_of_many() {
            return Ok(());
        }
        let outcome = self.directory_owner.check().await;
        if let Err(reason @ TableError::Fenced(_)) = &outcome {
            self.is_replaced.store(true, Relaxed);
            let tables = self
                .tables()
                .into_iter()
                .filter_map(|(_, table)| table.ok());
            tables.for_each(|table| table.table().stop(reason.clone()));
        }
        outcome
    }

    async fn heal(&self) -> Result<()> {
        let mut backoff = Backoff::up_to(MAX_RETRY_WAIT);
        loop {
            sleep(INTERVAL).await;
            let mut is_well = true;
            for (name, table) in self.tables() {
                if table.is_err_and(|error| error.is_transient()) {
                    is_well &= self.table(&name).await.is_ok();
                }
            }
            let undeclared = std::mem::take(&mut *self.undeclared.lock());
            self.declare(undeclared).await?;
            is_well &= self.undeclared.lock().is_empty();
            match is_well {
                true => backoff.reset(),
                false => sleep(backoff.failed()).await,
            }
        }
    }
}
