//! A long piece of work on the base table that Lance carries out: a compaction or an index build.
//!
//! Lance names such a job's files and, for an index, commits them. So the job gets a dataset of its own,
//! whose store records a write intent before each file, and whose commit handler takes the commit lock.

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use lance::Dataset;
use lance::dataset::transaction::Operation;
use lance::index::DatasetIndexExt;
use lance_io::object_store as lance_store;
use lance_table::format::{IndexMetadata, Manifest, Transaction};
use lance_table::io::commit::{
    CommitError, CommitHandler, ManifestLocation, ManifestNamingScheme, ManifestWriter,
};
use memwal_schema::{IndexDefinition, SETTINGS_KEY, Settings};
use object_store::path::Path;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::handler::put_manifest;
use super::write_intent::WriteIntentStore;
use super::{Commit, CommitLock};
use crate::gc::own_files::settle_files;
use crate::gc::sweeps::{Sweeps, check_unswept, count_sweeps};
use crate::index::redefined_names;
use crate::{Base, Error, Layout, Result, Table, TableFile};

#[derive(Debug)]
pub struct Job {
    table: Arc<Table>,
    /// Keeps the files of the version that the job reads.
    base: Arc<Base>,
    dataset: Dataset,
    store: Arc<WriteIntentStore>,
    gate: Arc<Gate>,
}

impl Job {
    pub async fn begin(table: &Arc<Table>, base: Arc<Base>) -> Result<Self> {
        let store = Arc::new(WriteIntentStore {
            inner: table.storage().store(),
            table_dir: table.dir().clone(),
            began_on: base.version(),
            intended: Default::default(),
        });
        let gate = Arc::new(Gate {
            table: Arc::downgrade(table),
            began_on: base.layout().clone(),
            declared: base.settings().indexes.clone(),
            sweeps: count_sweeps(table).await?,
            lock: Mutex::default(),
            commits: Mutex::default(),
        });
        let storage = table.storage();
        let builder = storage.dataset_builder(table.dir(), store.clone())?;
        let builder = builder.with_version(base.version());
        let dataset = builder.with_commit_handler(gate.clone()).load().await?;
        Ok(Self {
            table: table.clone(),
            base,
            dataset,
            store,
            gate,
        })
    }

    pub fn base(&self) -> &Arc<Base> {
        &self.base
    }

    /// At first it is at the version of [`Self::base`].
    pub fn dataset(&mut self) -> &mut Dataset {
        &mut self.dataset
    }

    /// Like [`CommitLock::commit`], for an operation that adds this job's files.
    pub async fn commit(
        &self,
        lock: &CommitLock<'_>,
        planned_on: &Base,
        operation: Operation,
    ) -> Result<()> {
        self.gate.check(lock.table()).await?;
        let commit = Commit::from(operation).with_checksums(self.table.storage());
        let committed = commit.apply(planned_on.dataset().clone()).await;
        match &committed {
            Ok(dataset) => {
                let indexes = dataset.load_indices().await.ok();
                let files = indexes.map(|all| TableFile::of_version(dataset.manifest(), &all));
                self.gate.note(files);
            }
            Err(Error::CommitLost) => {}
            Err(_) => self.gate.note(None),
        }
        committed.map(drop)
    }

    /// Removes what the job wrote but did not commit, and passes `outcome` on.
    pub async fn finish<T>(self, outcome: Result<T>) -> Result<T> {
        self.gate.lock.lock().take();
        let commits = std::mem::take(&mut *self.gate.commits.lock());
        let intended = self.store.intended.lock().await.clone();
        // No version names the other files, and as the job is over, none ever will.
        let garbage = intended.difference(&commits.files);
        if commits.is_indeterminate || settle_files(&self.table, garbage, &intended).await.is_err()
        {
            self.table.flag_orphans();
        }
        self.table.check_running()?;
        if outcome.is_err() {
            check_unswept(&self.table, self.gate.sweeps).await?;
        }
        self.table.refresh().await.and(outcome)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.gate.lock.lock().take();
    }
}

#[derive(Debug)]
struct Gate {
    table: Weak<Table>,
    began_on: Arc<Layout>,
    /// The definition's indexes when the job began.
    declared: Vec<IndexDefinition>,
    sweeps: Sweeps,
    /// The commit lock. It is kept after a conflict, so that a stream of merges cannot starve Lance's retry.
    lock: Mutex<Option<OwnedMutexGuard<()>>>,
    commits: Mutex<JobCommits>,
}

#[derive(Debug, Default)]
struct JobCommits {
    files: HashSet<TableFile>,
    is_indeterminate: bool,
}

impl Gate {
    /// Fails if the job must not commit. Call it after choosing the version to commit on.
    async fn check(&self, table: &Table) -> Result<()> {
        table.check_owner().await?;
        match check_unswept(table, self.sweeps).await {
            // Retrying on a later version cannot help. `finish` returns `CommitLost`, so the job is redone.
            Err(Error::CommitLost) => Err(Error::Conflict("its files were swept away".into())),
            outcome => outcome,
        }?;
        table.check_running()
    }

    /// Records the files of a commit that has landed. `None` records an indeterminate commit.
    fn note(&self, files: Option<HashSet<TableFile>>) {
        let mut commits = self.commits.lock();
        commits.is_indeterminate |= files.is_none();
        commits.files.extend(files.into_iter().flatten());
    }
}

#[async_trait]
impl CommitHandler for Gate {
    fn is_version_not_found_definitive(&self) -> bool {
        true
    }

    async fn commit(
        &self,
        manifest: &mut Manifest,
        indices: Option<Vec<IndexMetadata>>,
        dir: &Path,
        store: &lance_store::ObjectStore,
        writer: ManifestWriter,
        naming: ManifestNamingScheme,
        transaction: Option<Transaction>,
    ) -> std::result::Result<ManifestLocation, CommitError> {
        let refused = |error: Error| CommitError::OtherError(lance::Error::io_source(error.into()));
        let table = self.table.upgrade().ok_or_else(|| refused(Error::Closed))?;
        let held = self.lock.lock().take();
        let lock = match held {
            Some(lock) => lock,
            None => table.commits().lock().await,
        };
        self.check(&table).await.map_err(refused)?;
        // Lance rebases on the latest version, which may be that of a new table of the same name.
        let settings = manifest.config.get(SETTINGS_KEY);
        let settings = settings.and_then(|text| Settings::decode(text).ok());
        let Some(settings) = settings.filter(|found| found.id == table.base().settings().id) else {
            return Err(refused(Error::Fenced("it was dropped".into())));
        };
        // Nothing would tell a segment that was built for the old definition from one for the new.
        let (redefined, latest) = (
            redefined_names(&self.declared, &settings.indexes),
            table.base(),
        );
        let is_outdated = |segment: &IndexMetadata| {
            redefined.contains(&segment.name)
                && !latest
                    .indexes()
                    .segments()
                    .any(|known| known.uuid == segment.uuid)
        };
        if indices.iter().flatten().any(is_outdated) {
            return Err(refused(Error::Conflict(
                "the index was redefined meanwhile".into(),
            )));
        }
        if table
            .base()
            .layout()
            .has_retyped_column_since(&self.began_on)
        {
            // An index segment of the old type could never be merged with one of the new type.
            return Err(refused(Error::Conflict(
                "a column changed its type meanwhile".into(),
            )));
        }
        let files = TableFile::of_version(manifest, indices.as_deref().unwrap_or_default());
        let outcome =
            put_manifest(manifest, indices, dir, store, writer, naming, transaction).await;
        match &outcome {
            Ok(_) => self.note(Some(files)),
            Err(CommitError::CommitConflict) => {
                *self.lock.lock() = Some(lock);
                if table.storage().is_bucket() {
                    // The S3 client retries failed requests, so the conflict may be with our own commit.
                    self.note(None);
                }
            }
            Err(CommitError::OtherError(_)) => self.note(None),
        }
        outcome
    }
}
