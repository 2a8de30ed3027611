//! Commits that are never rebased.
//!
//! Lance rebases a commit over newer ones that it finds compatible. A merge rebased over another
//! merge would keep both rows of a key, so ours land only as the direct successor of the version
//! they were planned on.

pub(crate) mod expiries;
pub(crate) mod handler;
pub(crate) mod job;
pub(crate) mod lock;
pub(crate) mod progress;
mod retry;
mod write_intent;

use std::sync::Arc;

use futures::future::BoxFuture;
use lance::Dataset;
use lance::dataset::CommitBuilder;
use lance::dataset::transaction::{Operation, Transaction, UpdateMap, UpdateMapEntry};
use lance_table::format::Manifest;
use memwal_schema::{SETTINGS_KEY, Settings};
use memwal_storage::Storage;

use crate::embedded::release_unembedded;
use crate::gc::own_files::new_transaction_id;
use crate::gc::sweeps::Sweeps;
use crate::{Base, Checksums, Error, Generation, Result, ShardId};
use handler::OnlyVersion;
use progress::Progress;

pub use lock::CommitLock;
pub use retry::{MAX_COMMIT_ATTEMPTS, MayConflict, retry_on_conflict};

pub(crate) type Amendment = Box<dyn Fn(&mut Manifest) + Send + Sync>;

/// One of Lance's operations, and what must change with it that no operation can express.
pub struct Commit {
    operation: Operation,
    amendments: Vec<Amendment>,
    preconditions: Vec<Precondition>,
}

/// What must still hold when a commit is made, besides that it follows the version it was planned on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Precondition {
    /// If this process has claimed every shard, it still owns them all. For a change that assumes that no
    /// other process accepts writes.
    OwnsShards,
    /// No sweep for orphan files has begun since this count was read, so the commit's files still exist.
    NoSweepSince(Sweeps),
}

impl From<Operation> for Commit {
    fn from(operation: Operation) -> Self {
        Self {
            operation,
            amendments: Vec::new(),
            preconditions: Vec::new(),
        }
    }
}

/// Sets these entries of the table's config, and leaves the others.
pub(crate) fn config_update(update_entries: Vec<UpdateMapEntry>) -> Operation {
    Operation::UpdateConfig {
        config_updates: Some(UpdateMap {
            update_entries,
            replace: false,
        }),
        table_metadata_updates: None,
        schema_metadata_updates: None,
        field_metadata_updates: Default::default(),
    }
}

impl Commit {
    /// Changes nothing, and so conflicts with no other program's commit.
    pub(crate) fn empty() -> Self {
        config_update(Vec::new()).into()
    }

    /// The commit of a merge: `update`, with each shard's merge progress advanced to the given generation.
    pub fn of_merge(base: &Base, update: Operation, merged: &[(ShardId, Generation)]) -> Self {
        let mut progress = base.progress().clone();
        for (shard, through) in merged {
            debug_assert!(*through > base.merged(*shard), "invariant 6");
            progress.advance(*shard, *through);
        }
        let mut commit = Self::from(update);
        if let Operation::Update {
            compacted_sstables, ..
        } = &mut commit.operation
            && base.mem_wal_index().is_some()
        {
            *compacted_sstables = progress.since(base.progress());
        }
        commit.with_progress(progress)
    }

    pub(crate) fn with_progress(self, progress: Progress) -> Self {
        self.amend(move |manifest| progress.write(manifest))
    }

    pub(crate) fn with_settings(self, settings: &Settings) -> Result<Self> {
        let (text, settings) = (settings.encode()?, settings.clone());
        Ok(self.amend(move |manifest| {
            manifest.config.insert(SETTINGS_KEY.into(), text.clone());
            release_unembedded(manifest, &settings);
        }))
    }

    /// For a commit that may add or remove data files.
    pub(crate) fn with_checksums(self, storage: &Storage) -> Self {
        let written = storage.data_files();
        self.amend(move |manifest| Checksums::update(manifest, &written))
    }

    pub(crate) fn requiring(mut self, precondition: Precondition) -> Self {
        self.preconditions.push(precondition);
        self
    }

    /// Commits as the direct successor of `dataset`. Returns once the new version is visible, or with
    /// [`Error::CommitLost`]. A table that is being served commits through its [`CommitLock`] instead.
    ///
    /// Here and elsewhere, a boxed future keeps Lance's code from being compiled again in every crate
    /// that awaits it.
    pub(crate) fn apply(self, dataset: Arc<Dataset>) -> BoxFuture<'static, Result<Dataset>> {
        Box::pin(async move {
            let read_version = dataset.version_id();
            let builder = CommitBuilder::new(dataset.clone()).with_max_retries(1);
            match self.execute(builder, read_version).await {
                // Lance rebases before it calls our handler, and the operation may be invalid on the
                // later version.
                Err(Error::Invalid(_)) if dataset.latest_version_id().await? > read_version => {
                    Err(Error::CommitLost)
                }
                outcome => outcome,
            }
        })
    }

    /// `change` gets the new manifest just before it is written.
    pub(crate) fn amend(mut self, change: impl Fn(&mut Manifest) + Send + Sync + 'static) -> Self {
        self.amendments.push(Box::new(change));
        self
    }

    /// Commits through `builder` as the successor of `read_version`, which is 0 for a new table.
    pub(crate) async fn execute(
        self,
        builder: CommitBuilder<'_>,
        read_version: u64,
    ) -> Result<Dataset> {
        let handler = OnlyVersion {
            version: read_version + 1,
            amendments: self.amendments,
        };
        let mut transaction = Transaction::new(read_version, self.operation, None);
        transaction.uuid = new_transaction_id();
        let builder = builder
            .with_commit_handler(Arc::new(handler))
            .with_skip_auto_cleanup(true);
        let committed = builder.execute(transaction).await?;
        debug_assert!(
            read_version == 0 || committed.version_id() == read_version + 1,
            "invariant 5"
        );
        Ok(committed)
    }
}
