//! What can be wrong with a shard's files, and how each fault is mended.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::RecordBatch;
use memwal_memtable::MemTable;
use memwal_storage::Storage;
use memwal_wal::Position;
use object_store::path::Path;

use super::{LogTail, Shard, ShardId, ShardManifest, StateFile};
use crate::commit::Commit;
use crate::fsck::check::{Fault, Remedy};
use crate::fsck::repair::Aside;
use crate::generation::verify::{generation_problem, problem_in};
use crate::generation::write::write_generation_as;
use crate::{Base, CommitLock, Error, Generation, GenerationRef, Result, Table};

#[derive(Debug)]
pub(crate) enum ShardRemedy {
    Fence(RangeInclusive<u64>),
    /// Writes the generation again from these entries.
    Rewrite(GenerationRef, Option<RangeInclusive<u64>>),
    ForgetState(StateFile),
}

impl Shard {
    /// Fails if the manifest is behind the base table's merge progress. A flush would then reuse a
    /// generation number that counts as merged, and silently lose its rows.
    pub(crate) fn check_not_behind(&self, merged: Generation) -> Result<()> {
        let manifest = self.manifest();
        if manifest.next_generation() > merged {
            return Ok(());
        }
        Err(Error::Damaged(format!(
            "shard manifest /{} is missing",
            self.manifests.path(manifest.version() + 1)
        )))
    }

    pub(crate) async fn manifest_fault(
        storage: &Storage,
        table_dir: &Path,
        id: ShardId,
        base: &Arc<Base>,
    ) -> Result<Option<Fault>> {
        let merged = base.merged(id);
        let problem = match Self::load(storage, table_dir, id)
            .await
            .and_then(|shard| shard.check_not_behind(merged))
        {
            Err(Error::Damaged(problem)) => problem,
            outcome => return outcome.map(|()| None),
        };
        let shard = Self::new(storage, table_dir, id);
        let sound = shard.last_sound_manifest().await?;
        let first_unlisted = sound.next_generation().max(merged.next());
        let has_unlisted = shard
            .generation_dirs()
            .await?
            .iter()
            .any(|(number, _)| *number >= first_unlisted);
        let loss = match (sound.next_generation() > merged, shard.has_rows_after(sound.replay_after()).await?) {
            (_, false) if has_unlisted => format!("the writes of the generations from {first_unlisted} on, which are set aside, and their idempotency keys and Kafka offsets"),
            (true, true) => "nothing, since the log still has what it had flushed".into(),
            (_, false) => "no rows, but perhaps the latest idempotency keys and Kafka offsets".into(),
            (false, true) => "the record of what was merged, so rows still in the log are applied again, which doubles them in a table without a key".into(),
        };
        Ok(Some(Fault::new(
            problem,
            loss,
            Remedy::ShardManifest(id, base.clone()),
        )))
    }

    /// Goes on from the newest manifest that can be read.
    pub(crate) async fn mend_manifest(aside: &Aside<'_>, id: ShardId, base: &Base) -> Result<()> {
        let shard = Self::new(aside.storage, &aside.table_dir, id);
        let (merged, state_id) = (base.merged(id), base.settings().state_id());
        let (sound, versions) = (
            shard.last_sound_manifest().await?,
            shard.manifests.versions().await?,
        );
        let highest = versions
            .last()
            .copied()
            .unwrap_or(0)
            .max(shard.hinted_version().await?);
        let mut next = sound.without(merged).unwrap_or(sound.clone());
        // Each lost version may have raised the epoch.
        next.0.writer_epoch += highest - sound.version() + 1;
        next.0.version = highest;
        next.0.current_generation = next.0.current_generation.max(merged.next().0);
        shard
            .set_generations_aside(aside, |number| number >= next.next_generation())
            .await?;
        // Later state files would be mistaken for the state of new entries at the same positions.
        for path in shard.state_after(state_id, next.replay_after()).await? {
            aside.take(&path).await?;
        }
        shard.write_successor(next).await?;
        for version in versions
            .into_iter()
            .filter(|version| *version > sound.version())
        {
            aside.take(&shard.manifests.path(version)).await?;
        }
        Ok(())
    }

    /// The longest run of sound generations that ends with `last` and comes after `merged`, oldest
    /// first. Collection deletes the oldest first, so no run with a gap is worth looking for.
    pub(crate) async fn surviving_generations(
        &self,
        table: &Table,
        merged: Generation,
        last: Generation,
    ) -> Result<Vec<GenerationRef>> {
        let mut listed = Vec::new();
        for version in self.manifests.versions().await? {
            let manifest = self.read_manifest(version).await?;
            listed.extend(manifest.iter().flat_map(ShardManifest::generations));
        }
        let mut run = Vec::new();
        for number in (merged.next().0..=last.0).rev().map(Generation) {
            // A fenced writer may have flushed the same number; only a manifest names the right directory.
            let Some(generation) = listed.iter().find(|listed| listed.number == number) else {
                break;
            };
            if problem_in(table, &self.generation_dir(generation))
                .await?
                .is_some()
            {
                break;
            }
            run.insert(0, generation.clone());
        }
        Ok(run)
    }

    /// Puts merged generations back at the start of the list.
    pub(crate) async fn list_again(&self, generations: &[GenerationRef]) -> Result<()> {
        let listing = self.update(|current| {
            let first = current.oldest_generation();
            let unlisted = generations.iter().filter(|listed| listed.number < first);
            let mut next = current.clone();
            next.0.sstables.splice(0..0, unlisted.map(Into::into));
            Ok((next.oldest_generation() < first).then_some(next))
        });
        listing.await.map(drop)
    }

    /// Sets the chosen generations aside, or garbage collection would delete rows that an operator may want.
    pub(crate) async fn set_generations_aside(
        &self,
        aside: &Aside<'_>,
        is_chosen: impl Fn(Generation) -> bool,
    ) -> Result<()> {
        for (number, dir) in self.generation_dirs().await? {
            if is_chosen(number) {
                aside.take_dir(&dir).await?;
            }
        }
        Ok(())
    }

    /// Checks every file that a server would read at its start, or at its next merge.
    pub(crate) async fn faults(&self, table: &Table) -> Result<Vec<Fault>> {
        let (manifest, mut faults) = (self.manifest(), Vec::new());
        for listed in manifest
            .generations()
            .filter(|listed| listed.number > table.base().merged(self.id))
        {
            if let Some(problem) = generation_problem(table, self, &listed).await? {
                let entries = self.entries_of(listed.number).await?;
                let loss = match entries {
                    Some(_) => "nothing, since the log still has its rows".into(),
                    None => format!(
                        "its {} rows and deletes; the keys among them go back to what they were before",
                        listed.rows
                    ),
                };
                faults.push(self.fault(problem, loss, ShardRemedy::Rewrite(listed, entries)));
            }
        }
        let look = async || {
            Ok::<_, Error>(
                [
                    self.state_faults(table).await?,
                    self.log_faults(table).await?,
                ]
                .into_iter()
                .flatten(),
            )
        };
        let suspected: Vec<_> = look().await?.collect();
        if !suspected.is_empty() {
            // A running server may have flushed and collected those files while we looked.
            self.refresh().await?;
            faults.extend(look().await?.filter(|fault| {
                suspected
                    .iter()
                    .any(|first| first.problem() == fault.problem())
            }));
        }
        Ok(faults)
    }

    pub(crate) async fn mend(
        &self,
        table: &Table,
        remedy: &ShardRemedy,
        aside: &Aside<'_>,
    ) -> Result<()> {
        match remedy {
            ShardRemedy::Fence(positions) => {
                for position in positions.clone().map(Position) {
                    aside.take(&self.log().path(position)).await?;
                    self.log().fill(position, self.manifest().epoch()).await?;
                }
            }
            ShardRemedy::Rewrite(listed, entries) => {
                let (layout, mut rows) = (table.base().layout().clone(), MemTable::default());
                if let Some(entries) = entries {
                    let (after, last) = (Position(entries.start() - 1), Position(*entries.end()));
                    let mut tail = LogTail::between(self.log(), after, last);
                    while let Some((position, entry)) = tail.next().await? {
                        layout.insert(&mut rows, position, &entry.batches)?;
                    }
                }
                let mut rows = rows.snapshot();
                rows.batches
                    .push(RecordBatch::new_empty(layout.stored().clone()));
                aside.take_dir(&self.generation_dir(listed)).await?;
                write_generation_as(
                    table,
                    self,
                    listed.number,
                    listed.dir_name.clone(),
                    &rows,
                    None,
                )
                .await?;
                if entries.is_none() {
                    let (base, mut progress) = (table.base(), table.base().progress().clone());
                    progress.undo(self.id, listed.number..=listed.number);
                    CommitLock::acquire(table)
                        .await
                        .commit(&base, Commit::empty().with_progress(progress))
                        .await?;
                }
            }
            ShardRemedy::ForgetState(file) => {
                let id = table.base().settings().state_id();
                aside.take(&self.state_path(id, *file)).await?;
                self.write_state(id, *file, "{}".into()).await?;
            }
        }
        Ok(())
    }

    async fn log_faults(&self, table: &Table) -> Result<Vec<Fault>> {
        let (log, base) = (self.log(), table.base());
        let mut runs: Vec<(String, RangeInclusive<u64>)> = Vec::new();
        for position in self.manifest().replay_after().next().0..=log.last().await?.0 {
            let problem = match log.read(Position(position)).await.map_err(Error::from) {
                Ok(entry) => match misfit(base, &entry.batches).await? {
                    Some(error) => log
                        .damaged(
                            Position(position),
                            format!("does not fit the table ({error})"),
                        )
                        .to_string(),
                    None => continue,
                },
                Err(Error::Damaged(problem)) => problem,
                Err(error) => return Err(error),
            };
            match runs.last_mut().filter(|(_, run)| run.end() + 1 == position) {
                Some((_, run)) => *run = *run.start()..=position,
                None => runs.push((problem, position..=position)),
            }
        }
        let fault = |(problem, run): (String, RangeInclusive<u64>)| {
            let (problem, these) = match run.end() - run.start() {
                0 => (problem, "that entry"),
                more => (
                    format!("{problem}, and the {more} after it cannot be read either"),
                    "those entries",
                ),
            };
            self.fault(
                problem,
                format!(
                    "the acknowledged writes and Kafka records in {these}; later ones are kept"
                ),
                ShardRemedy::Fence(run),
            )
        };
        Ok(runs.into_iter().map(fault).collect())
    }

    async fn state_faults(&self, table: &Table) -> Result<Vec<Fault>> {
        const LOSS: &str = "no rows, but its idempotency keys, remembered deletes and Kafka offsets, so a repeat or a late event may be applied again";
        let id = table.base().settings().state_id();
        let fault = |problem: Error, file| {
            self.fault(problem.to_string(), LOSS, ShardRemedy::ForgetState(file))
        };
        let chain = match self
            .chain_or_gap(id, self.manifest().replay_after())
            .await?
        {
            Ok(chain) => chain,
            Err(gap) => return Ok(vec![fault(self.missing_state(id, gap), gap)]),
        };
        let mut faults = Vec::new();
        for file in chain {
            match self.read_state(id, file).await {
                Err(damage @ Error::Damaged(_)) => faults.push(fault(damage, file)),
                outcome => drop(outcome?),
            }
        }
        Ok(faults)
    }

    /// The entries that were flushed as this generation, if manifests still tell and all can be read.
    async fn entries_of(&self, number: Generation) -> Result<Option<RangeInclusive<u64>>> {
        let mut previous: Option<ShardManifest> = None;
        for version in self.manifests.versions().await? {
            let manifest = self.read_manifest(version).await?;
            if let (Some(before), Some(after)) = (&previous, &manifest)
                && before.version() + 1 == version
                && (before.next_generation(), after.next_generation()) == (number, number.next())
            {
                let entries = before.replay_after().next().0..=after.replay_after().0;
                for position in entries.clone().map(Position) {
                    match self.log().read(position).await {
                        Err(memwal_wal::Error::Damaged { .. }) => return Ok(None),
                        outcome => drop(outcome?),
                    }
                }
                return Ok(Some(entries));
            }
            previous = manifest;
        }
        Ok(None)
    }

    /// Whether the log goes on from `position` to some rows, with no gap.
    async fn has_rows_after(&self, mut position: Position) -> Result<bool> {
        loop {
            position = position.next();
            match self.log().read(position).await {
                Ok(entry) if entry.batches.is_empty() => {}
                Ok(_) => return Ok(true),
                Err(memwal_wal::Error::Damaged { .. }) => return Ok(false),
                Err(error) => return Err(error.into()),
            }
        }
    }

    async fn last_sound_manifest(&self) -> Result<ShardManifest> {
        for version in self.manifests.versions().await?.into_iter().rev() {
            if let Some(manifest) = self.read_manifest(version).await? {
                return Ok(manifest);
            }
        }
        Ok(ShardManifest::unwritten(self.id))
    }

    fn fault(&self, problem: String, loss: impl Into<String>, remedy: ShardRemedy) -> Fault {
        Fault::new(problem, loss, Remedy::Shard(self.id, remedy))
    }
}

/// Why an entry's rows cannot go into this version.
async fn misfit(base: &Base, batches: &[RecordBatch]) -> Result<Option<Error>> {
    for batch in batches {
        match crate::ddl::check_not_overwritten(base, batch.schema_ref()).await {
            Err(overwritten @ Error::Damaged(_)) => return Ok(Some(overwritten)),
            outcome => outcome?,
        }
    }
    Ok(batches
        .iter()
        .find_map(|batch| base.layout().to_stored_or_slim(batch).err()))
}
