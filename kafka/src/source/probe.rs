//! Reads single records by their offsets, without blocking.

use std::sync::Arc;

use tokio::task::spawn_blocking;

use super::batch::Batch;
use super::fetcher::Fetcher;
use crate::offsets::partition::SourcePartition;
use crate::offsets::starts::group_id;
use crate::{Context, Error, Result};

pub(crate) struct Probe {
    context: Arc<Context>,
    /// Made for the first read, and lent to a blocking thread for each.
    fetcher: Option<Fetcher>,
}

impl Probe {
    pub(crate) fn new(context: Arc<Context>) -> Self {
        let fetcher = None;
        Self { context, fetcher }
    }

    /// The record at `offset`, if there is one.
    pub(crate) async fn fetch(
        &mut self,
        partition: &SourcePartition,
        offset: i64,
    ) -> Result<Batch> {
        let fetcher = match self.fetcher.take() {
            Some(fetcher) => fetcher,
            None => {
                // Signing in blocks.
                let (context, group) = (self.context.clone(), group_id(&self.context).await?);
                let creating = spawn_blocking(move || Fetcher::new(&context.settings, &group));
                creating.await.unwrap_or_else(|_| Err(Error::crashed()))?
            }
        };
        let (topic, number) = partition.key();
        let reading = spawn_blocking(move || {
            let mut found = Batch::default();
            fetcher.read_batches(&topic, number, offset..offset + 1, usize::MAX, |batch| {
                found = batch;
                Ok(())
            })?;
            Ok((fetcher, found))
        });
        let (fetcher, found) = reading.await.unwrap_or_else(|_| Err(Error::crashed()))?;
        self.fetcher = Some(fetcher);
        Ok(found)
    }
}

/// Closing a consumer blocks.
impl Drop for Probe {
    fn drop(&mut self) {
        if let Some(fetcher) = self.fetcher.take() {
            spawn_blocking(move || drop(fetcher));
        }
    }
}
