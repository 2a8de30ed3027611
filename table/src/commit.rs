//! Commits that are never rebased.
//!
//! Lance rebases a commit over newer ones that it finds compatible. A merge rebased over another
//! merge would keep both rows of a key, so ours land only as the direct successor of the version
//! they were planned on.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use async_trait::async_trait;
use futures::future::BoxFuture;
use lance::Dataset;
use lance::dataset::CommitBuilder;
use lance::dataset::transaction::{Operation, Transaction};
use lance_io::object_store::ObjectStore;
use lance_table::format::{self, IndexMetadata, Manifest};
use lance_table::io::commit::{
    CommitError, CommitHandler, ConditionalPutCommitHandler, ManifestLocation,
    ManifestNamingScheme, ManifestWriter,
};
use object_store::path::Path;

use crate::own_files::new_transaction_id;
use crate::{Base, Error, Result, Table};

impl Table {
    /// Like [`Self::commit`], for a change that may rest on owning every shard.
    pub(crate) async fn commit_as_owner(
        &self,
        planned_on: &Base,
        operation: Operation,
    ) -> Result<Arc<Base>> {
        if self.claimed_shards().count() < self.shards().len() {
            return self.commit(planned_on, operation).await;
        }
        self.check_claims().await?;
        let outcome = self.commit(planned_on, operation).await;
        if outcome
            .as_ref()
            .is_err_and(|error| !matches!(error, Error::CommitLost))
        {
            self.is_in_doubt.store(true, Ordering::Release);
        }
        let committed = outcome?;
        // Had we been paused and replaced, the commit could lie in a slot that was emptied long ago.
        self.check_claims().await.map(|()| committed)
    }

    /// Takes the next version with a commit that changes nothing. No commit that was planned
    /// before this call, by anybody, can land after it.
    pub async fn outdate_plans(&self) -> Result<()> {
        let _turn = self.turn().await;
        self.commit_nothing().await
    }

    async fn commit_nothing(&self) -> Result<()> {
        let nothing = Operation::UpdateMemWalState {
            compacted_sstables: Vec::new(),
        };
        match self.commit(&*self.refresh().await?, nothing).await {
            // Another's commit takes the slot just as well.
            Ok(_) | Err(Error::CommitLost) => self.refresh().await?,
            Err(error) => return Err(error),
        };
        self.is_in_doubt.store(false, Ordering::Release);
        Ok(())
    }

    /// Says that shards were just claimed. A former owner may be about to commit a backfill or
    /// a resharding, so this makes sure that it has, or never will.
    pub async fn fence_former_owner(&self) -> Result<()> {
        match self.claimed_shards().any(|shard| shard.had_an_owner()) {
            true => self.outdate_plans().await,
            false => self.refresh().await.map(drop),
        }
    }

    /// Returns once no failed change of ours can still land. A write that was resolved without that
    /// change would undo it.
    pub async fn settle_doubt(&self) -> Result<()> {
        let is_in_doubt = || self.is_in_doubt.load(Ordering::Acquire);
        if is_in_doubt() {
            let _turn = self.turn().await;
            if is_in_doubt() {
                Box::pin(self.commit_nothing()).await?;
            }
        }
        Ok(())
    }
}

/// Returns once the new version is visible, or with [`crate::Error::CommitLost`].
///
/// Here and elsewhere, a boxed future keeps Lance's code from being compiled again in every crate
/// that awaits it.
pub(crate) fn commit_successor(
    dataset: Arc<Dataset>,
    operation: Operation,
) -> BoxFuture<'static, Result<Dataset>> {
    Box::pin(async move {
        let read_version = dataset.version_id();
        let commit = CommitBuilder::new(dataset.clone())
            .with_commit_handler(Arc::new(OnlyVersion(read_version + 1)))
            .with_max_retries(1)
            .with_skip_auto_cleanup(true);
        let mut transaction = Transaction::new(read_version, operation, None);
        transaction.uuid = new_transaction_id();
        match commit.execute(transaction).await.map_err(Error::from) {
            // Lance rebases before it asks us, and the operation may not fit the later version.
            Err(Error::Invalid(_)) if dataset.latest_version_id().await? > read_version => {
                Err(Error::CommitLost)
            }
            outcome => outcome,
        }
    })
}

#[derive(Debug)]
struct OnlyVersion(u64);

#[async_trait]
impl CommitHandler for OnlyVersion {
    fn is_version_not_found_definitive(&self) -> bool {
        true
    }

    async fn commit(
        &self,
        manifest: &mut Manifest,
        indices: Option<Vec<IndexMetadata>>,
        base_path: &Path,
        store: &ObjectStore,
        writer: ManifestWriter,
        naming: ManifestNamingScheme,
        transaction: Option<format::Transaction>,
    ) -> std::result::Result<ManifestLocation, CommitError> {
        if manifest.version != self.0 {
            return Err(CommitError::CommitConflict);
        }
        ConditionalPutCommitHandler
            .commit(
                manifest,
                indices,
                base_path,
                store,
                writer,
                naming,
                transaction,
            )
            .await
    }
}
