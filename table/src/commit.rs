//! Commits that are never rebased.
//!
//! Lance rebases a commit over newer ones that it finds compatible. A merge rebased over another
//! merge would keep both rows of a key, so ours land only as the direct successor of the version
//! they were planned on.

use std::sync::Arc;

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

use crate::Result;
use crate::own_files::new_transaction_id;

/// Returns once the new version is durable, or with [`crate::Error::CommitLost`].
///
/// Here and elsewhere, a boxed future keeps Lance's code from being compiled again in every crate
/// that awaits it.
pub(crate) fn commit_successor(
    dataset: Arc<Dataset>,
    operation: Operation,
) -> BoxFuture<'static, Result<Dataset>> {
    Box::pin(async move {
        let read_version = dataset.version_id();
        let commit = CommitBuilder::new(dataset)
            .with_commit_handler(Arc::new(OnlyVersion(read_version + 1)))
            .with_max_retries(1)
            .with_skip_auto_cleanup(true);
        let mut transaction = Transaction::new(read_version, operation, None);
        transaction.uuid = new_transaction_id();
        Ok(commit.execute(transaction).await?)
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
