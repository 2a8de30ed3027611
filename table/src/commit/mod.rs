//! Commits that are never rebased.
//!
//! Lance rebases a commit over newer ones that it finds compatible. A merge rebased over another
//! merge would keep both rows of a key, so ours land only as the direct successor of the version
//! they were planned on.

pub(crate) mod job;
pub(crate) mod progress;
mod write_intents;

use std::sync::Arc;
use std::sync::atomic::Ordering;

use async_trait::async_trait;
use futures::future::BoxFuture;
use lance::Dataset;
use lance::dataset::CommitBuilder;
use lance::dataset::transaction::{Operation, Transaction, UpdateMap};
use lance_io::object_store::ObjectStore;
use lance_table::format::{self, IndexMetadata, Manifest};
use lance_table::io::commit::{
    CommitError, CommitHandler, ManifestLocation, ManifestNamingScheme, ManifestWriter,
    uses_version_hint, write_version_hint,
};
use memwal_schema::{SETTINGS_KEY, Settings};
use object_store::path::Path;
use object_store::{ObjectStoreExt, PutMode};

use crate::gc::own_files::new_transaction_id;
use crate::{Base, Error, Generation, Result, ShardId, Table};
use progress::Progress;

type Amendment = Box<dyn Fn(&mut Manifest) + Send + Sync>;

/// One of Lance's operations, and what must change with it that no operation can express.
pub struct Commit {
    operation: Operation,
    amendments: Vec<Amendment>,
}

impl From<Operation> for Commit {
    fn from(operation: Operation) -> Self {
        Self {
            operation,
            amendments: Vec::new(),
        }
    }
}

impl Commit {
    /// Changes nothing, and so conflicts with no other program's commit.
    pub(crate) fn empty() -> Self {
        Self::from(Operation::UpdateConfig {
            config_updates: Some(UpdateMap {
                update_entries: Vec::new(),
                replace: false,
            }),
            table_metadata_updates: None,
            schema_metadata_updates: None,
            field_metadata_updates: Default::default(),
        })
    }

    /// An update of `base` that brings in each of these shards up to that generation.
    pub fn of_merge(base: &Base, update: Operation, merged: &[(ShardId, Generation)]) -> Self {
        let mut progress = base.progress().clone();
        for (shard, through) in merged {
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
        let text = settings.encode()?;
        Ok(self.amend(move |manifest| {
            manifest.config.insert(SETTINGS_KEY.into(), text.clone());
        }))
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
        let handler = OnlyVersion(read_version + 1, self.amendments);
        let mut transaction = Transaction::new(read_version, self.operation, None);
        transaction.uuid = new_transaction_id();
        let builder = builder
            .with_commit_handler(Arc::new(handler))
            .with_skip_auto_cleanup(true);
        Ok(builder.execute(transaction).await?)
    }
}

impl Table {
    /// Like [`Self::commit`], for a change that may rest on owning every shard.
    pub(crate) async fn commit_as_owner(
        &self,
        planned_on: &Base,
        operation: impl Into<Commit>,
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
        match self.commit(&*self.refresh().await?, Commit::empty()).await {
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
    commit: impl Into<Commit>,
) -> BoxFuture<'static, Result<Dataset>> {
    let commit = commit.into();
    Box::pin(async move {
        let read_version = dataset.version_id();
        let builder = CommitBuilder::new(dataset.clone()).with_max_retries(1);
        match commit.execute(builder, read_version).await {
            // Lance rebases before it asks us, and the operation may not fit the later version.
            Err(Error::Invalid(_)) if dataset.latest_version_id().await? > read_version => {
                Err(Error::CommitLost)
            }
            outcome => outcome,
        }
    })
}

struct OnlyVersion(u64, Vec<Amendment>);

impl std::fmt::Debug for OnlyVersion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("OnlyVersion").field(&self.0).finish()
    }
}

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
        self.1.iter().for_each(|amend| amend(manifest));
        put_manifest(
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

/// Creates the manifest's file unless that version exists.
///
/// Readers on a local disk start at a version hint, and stop at the first gap after it. A process that
/// was paused can land in a slot that has been emptied since, and a hint at that would hide every later
/// version. So unlike Lance's own handler, this moves the hint only while the predecessor exists.
pub(crate) async fn put_manifest(
    manifest: &mut Manifest,
    indices: Option<Vec<IndexMetadata>>,
    dir: &Path,
    store: &ObjectStore,
    writer: ManifestWriter,
    naming: ManifestNamingScheme,
    transaction: Option<format::Transaction>,
) -> std::result::Result<ManifestLocation, CommitError> {
    let (version, memory) = (manifest.version, ObjectStore::memory());
    let path = naming.manifest_path(dir, version);
    writer(&memory, manifest, indices, &path, transaction).await?;
    let bytes = memory.read_one_all(&path).await?;
    let size = Some(bytes.len() as u64);
    let create = store
        .inner
        .put_opts(&path, bytes.into(), PutMode::Create.into());
    let e_tag = match create.await {
        Ok(created) => created.e_tag,
        Err(
            object_store::Error::AlreadyExists { .. } | object_store::Error::Precondition { .. },
        ) => return Err(CommitError::CommitConflict),
        Err(error) => return Err(CommitError::OtherError(error.into())),
    };
    let predecessor = naming.manifest_path(dir, version - 1);
    if uses_version_hint(store) && store.inner.head(&predecessor).await.is_ok() {
        write_version_hint(store, dir, version).await;
    }
    Ok(ManifestLocation {
        version,
        path,
        size,
        naming_scheme: naming,
        e_tag,
        identity: None,
    })
}
