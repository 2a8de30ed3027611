//! What can be wrong with a shard's files, and how each fault is mended.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::RecordBatch;
use memwal_memtable::MemTable;
use memwal_storage::Storage;
use memwal_wal::Position;
use object_store::path::Path;
use serde_json::json;
use uuid::Uuid;

use super::deletes::LostDeletes;
use super::{DeleteFiles, LogTail, Shard, ShardId, ShardManifest, StateFile};
use crate::commit::Commit;
use crate::ddl::{carried_over, check_not_overwritten};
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
    ForgetDeletes(Uuid, LostDeletes),
}

pub(crate) async fn shard_manifest_fault(
    storage: &Storage,
    table_dir: &Path,
    id: ShardId,
    base: &Arc<Base>,
) -> Result<Option<Fault>> {
    let merged = base.merged(id);
    let loaded = Shard::load(storage, table_dir, id).await;
    let problem = match loaded.and_then(|shard| shard.check_not_behind(merged)) {
        Err(Error::Damaged(problem)) => problem,
        outcome => return outcome.map(|()| None),
    };
    let shard = Shard::new(storage, table_dir, id);
    let sound = last_sound_manifest(&shard).await?;
    let first_unlisted = sound.next_generation().max(merged.next());
    let dirs = shard.generation_dirs().await?;
    let has_unlisted = dirs.iter().any(|(number, _)| *number >= first_unlisted);
    let has_logged_rows = has_rows_after(&shard, sound.replay_after()).await?;
    let loss = match (sound.next_generation() > merged, has_logged_rows) {
        (_, false) if has_unlisted => format!("the writes of the generations from {first_unlisted} on, which are set aside, and their idempotency keys and Kafka offsets"),
        (true, true) => "nothing, since the log still has what it had flushed".into(),
        (_, false) => "no rows, but perhaps the latest idempotency keys and Kafka offsets".into(),
        (false, true) => "the record of what was merged, so rows still in the log are applied again, which doubles them in a table without a key".into(),
    };
    let remedy = Remedy::ShardManifest(id, base.clone());
    Ok(Some(Fault::new(problem, loss, remedy)))
}

/// Goes on from the newest manifest that can be read.
pub(crate) async fn mend_shard_manifest(aside: &Aside<'_>, id: ShardId, base: &Base) -> Result<()> {
    let shard = Shard::new(aside.storage, &aside.table_dir, id);
    let (merged, state_id) = (base.merged(id), base.settings().state_id());
    let sound = last_sound_manifest(&shard).await?;
    let versions = shard.manifests.file.versions().await?;
    let last_listed = versions.last().copied().unwrap_or(0);
    let highest = last_listed.max(shard.manifests.hinted_version().await?);
    let mut next = sound.without(merged).unwrap_or(sound.clone());
    // Each lost version may have raised the epoch.
    next.0.writer_epoch += highest - sound.version() + 1;
    next.0.version = highest;
    next.0.current_generation = next.0.current_generation.max(merged.next().0);
    set_generations_aside(&shard, aside, |number| number >= next.next_generation()).await?;
    // Later state files would be mistaken for the state of new entries at the same positions.
    delete_files(&shard, state_id, base)
        .cut_at(next.replay_after(), aside)
        .await?;
    for path in shard
        .state(state_id)
        .files_after(next.replay_after())
        .await?
    {
        aside.take(&path).await?;
    }
    shard.manifests.write_successor(next).await?;
    for version in versions {
        if version > sound.version() {
            aside.take(&shard.manifests.file.path(version)).await?;
        }
    }
    Ok(())
}

/// The longest run of sound generations that ends with `last` and comes after `merged`, oldest
/// first. Collection deletes the oldest first, so no run with a gap is worth looking for.
pub(crate) async fn surviving_generations(
    table: &Table,
    shard: &Shard,
    merged: Generation,
    last: Generation,
) -> Result<Vec<GenerationRef>> {
    let mut listed = Vec::new();
    for version in shard.manifests.file.versions().await? {
        let manifest = shard.manifests.read(version).await?;
        listed.extend(manifest.iter().flat_map(ShardManifest::generations));
    }
    let mut run = Vec::new();
    for number in (merged.next().0..=last.0).rev().map(Generation) {
        // A fenced writer may have flushed the same number; only a manifest names the right directory.
        let Some(generation) = listed.iter().find(|listed| listed.number == number) else {
            break;
        };
        let dir = shard.generation_dir(generation);
        if problem_in(table, &dir).await?.is_some() {
            break;
        }
        run.insert(0, generation.clone());
    }
    Ok(run)
}

/// Puts merged generations back at the start of the list.
pub(crate) async fn list_again(shard: &Shard, generations: &[GenerationRef]) -> Result<()> {
    let listing = shard.manifests.update(|current| {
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
    shard: &Shard,
    aside: &Aside<'_>,
    is_chosen: impl Fn(Generation) -> bool,
) -> Result<()> {
    for (number, dir) in shard.generation_dirs().await? {
        if is_chosen(number) {
            aside.take_dir(&dir).await?;
        }
    }
    Ok(())
}

/// Checks every file that a server would read at its start, or at its next merge.
pub(crate) async fn shard_faults(table: &Table, shard: &Shard) -> Result<Vec<Fault>> {
    let (manifest, mut faults) = (shard.manifest(), Vec::new());
    for listed in manifest.generations() {
        if listed.number > table.base().merged(shard.id)
            && let Some(problem) = generation_problem(table, shard, &listed).await?
        {
            let entries = entries_of(shard, listed.number).await?;
            let loss = match entries {
                Some(_) => "nothing, since the log still has its rows".into(),
                None => format!(
                    "its {} rows and deletes; the keys among them go back to what they were before",
                    listed.rows
                ),
            };
            let remedy = Remedy::Shard(shard.id, ShardRemedy::Rewrite(listed, entries));
            faults.push(Fault::new(problem, loss, remedy));
        }
    }
    let suspected = state_and_log_faults(table, shard).await?;
    if !suspected.is_empty() {
        // A running server may have flushed and collected those files while we looked.
        shard.refresh().await?;
        for fault in state_and_log_faults(table, shard).await? {
            let problem = fault.problem();
            if suspected.iter().any(|first| first.problem() == problem) {
                faults.push(fault);
            }
        }
    }
    Ok(faults)
}

pub(crate) async fn mend_shard(
    table: &Table,
    shard: &Shard,
    remedy: &ShardRemedy,
    aside: &Aside<'_>,
) -> Result<()> {
    match remedy {
        ShardRemedy::Fence(positions) => {
            for position in positions.clone().map(Position) {
                aside.take(&shard.log().path(position)).await?;
                shard.log().fill(position, shard.manifest().epoch()).await?;
            }
        }
        ShardRemedy::Rewrite(listed, entries) => {
            let (layout, mut rows) = (table.base().layout().clone(), MemTable::default());
            if let Some(entries) = entries {
                let (after, last) = (Position(entries.start() - 1), Position(*entries.end()));
                let mut tail = LogTail::between(shard.log(), after, last);
                while let Some((position, entry)) = tail.next().await? {
                    layout.insert(&mut rows, position, &entry.batches)?;
                }
            }
            let mut rows = rows.snapshot();
            rows.batches
                .push(RecordBatch::new_empty(layout.stored().clone()));
            aside.take_dir(&shard.generation_dir(listed)).await?;
            let name = listed.dir_name.clone();
            write_generation_as(table, shard, listed.number, name, &rows, None).await?;
            if entries.is_none() {
                let (base, mut progress) = (table.base(), table.base().progress().clone());
                progress.undo(shard.id, listed.number..=listed.number);
                let lock = CommitLock::acquire(table).await;
                let commit = Commit::empty().with_progress(progress);
                lock.commit(&base, commit).await?;
            }
        }
        ShardRemedy::ForgetState(file) => {
            let id = table.base().settings().state_id();
            aside.take(&shard.state(id).path_of(*file)).await?;
            // The delete files are intact, and only a whole state says that there are any.
            let end = delete_files(shard, id, &table.base()).end().await?;
            let state = match file.after {
                None => json!({"deletes_through": end.min(file.through).0}),
                Some(_) => json!({}),
            };
            shard
                .state(id)
                .write(*file, state.to_string().into())
                .await?;
        }
        ShardRemedy::ForgetDeletes(id, lost) => {
            delete_files(shard, *id, &table.base())
                .give_up(lost, aside)
                .await?
        }
    }
    Ok(())
}

async fn state_and_log_faults(table: &Table, shard: &Shard) -> Result<Vec<Fault>> {
    let mut faults = state_faults(table, shard).await?;
    faults.extend(log_faults(table, shard).await?);
    Ok(faults)
}

async fn log_faults(table: &Table, shard: &Shard) -> Result<Vec<Fault>> {
    let (log, base) = (shard.log(), table.base());
    let mut runs: Vec<(String, RangeInclusive<u64>)> = Vec::new();
    for position in shard.manifest().replay_after().next().0..=log.last().await?.0 {
        let problem = match log.read(Position(position)).await.map_err(Error::from) {
            Ok(entry) => match misfit(&base, &entry.batches).await? {
                Some(error) => {
                    let problem = format!("does not fit the table ({error})");
                    log.damaged(Position(position), problem).to_string()
                }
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
        let loss =
            format!("the acknowledged writes and Kafka records in {these}; later ones are kept");
        let remedy = Remedy::Shard(shard.id, ShardRemedy::Fence(run));
        Fault::new(problem, loss, remedy)
    };
    Ok(runs.into_iter().map(fault).collect())
}

async fn state_faults(table: &Table, shard: &Shard) -> Result<Vec<Fault>> {
    const LOSS: &str = "no rows, but its idempotency keys, remembered deletes and Kafka offsets, so a repeat or a late event may be applied again";
    let id = table.base().settings().state_id();
    let fault = |problem: Error, file| {
        let remedy = Remedy::Shard(shard.id, ShardRemedy::ForgetState(file));
        Fault::new(problem.to_string(), LOSS, remedy)
    };
    let flushed = shard.manifest().replay_after();
    let chain = match shard.state(id).chain_or_gap(flushed).await? {
        Ok(chain) => chain,
        Err(gap) => return Ok(vec![fault(shard.state(id).missing(gap), gap)]),
    };
    let (mut faults, mut deletes_through) = (Vec::new(), 0);
    for file in chain {
        match shard.state(id).read(file).await {
            Err(damage @ Error::Damaged(_)) => faults.push(fault(damage, file)),
            state => {
                let state: Spilled = serde_json::from_slice(&state?).unwrap_or_default();
                deletes_through = state.deletes_through.max(deletes_through);
            }
        }
    }
    faults.extend(delete_faults(table, shard, id, Position(deletes_through)).await?);
    faults.extend(carried_delete_faults(table, shard).await?);
    Ok(faults)
}

/// The faults of the deletes that are carried over from before a resharding, if `shard` has them.
async fn carried_delete_faults(table: &Table, shard: &Shard) -> Result<Vec<Fault>> {
    if table.first_shard()?.id != shard.id {
        return Ok(Vec::new());
    }
    let carried = match carried_over(table).await {
        Err(Error::Damaged(_)) => None,
        bytes => bytes?.and_then(|bytes| serde_json::from_slice::<Spilled>(&bytes).ok()),
    };
    match carried.and_then(|carried| carried.delete_file) {
        Some(id) => delete_faults(table, shard, id, DeleteFiles::CARRIED).await,
        None => Ok(Vec::new()),
    }
}

async fn delete_faults(
    table: &Table,
    shard: &Shard,
    id: Uuid,
    through: Position,
) -> Result<Vec<Fault>> {
    const LOSS: &str = "no rows, but its remembered deletes, so a late event may bring a row back";
    let fault = |(problem, lost)| {
        let remedy = Remedy::Shard(shard.id, ShardRemedy::ForgetDeletes(id, lost));
        Fault::new(problem, LOSS, remedy)
    };
    let found = delete_files(shard, id, &table.base())
        .verify(through)
        .await?;
    Ok(found.into_iter().map(fault).collect())
}

/// What a state file, or the carried-over state, says about delete files.
#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct Spilled {
    deletes_through: u64,
    delete_file: Option<Uuid>,
}

fn delete_files(shard: &Shard, state_id: Uuid, base: &Base) -> DeleteFiles {
    DeleteFiles::new(shard.state(state_id), base.layout().key())
}

/// The entries that were flushed as this generation, if manifests still tell and all can be read.
async fn entries_of(shard: &Shard, number: Generation) -> Result<Option<RangeInclusive<u64>>> {
    let mut previous: Option<ShardManifest> = None;
    for version in shard.manifests.file.versions().await? {
        let manifest = shard.manifests.read(version).await?;
        if let (Some(before), Some(after)) = (&previous, &manifest)
            && before.version() + 1 == version
            && (before.next_generation(), after.next_generation()) == (number, number.next())
        {
            let entries = before.replay_after().next().0..=after.replay_after().0;
            for position in entries.clone().map(Position) {
                match shard.log().read(position).await {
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
async fn has_rows_after(shard: &Shard, mut position: Position) -> Result<bool> {
    loop {
        position = position.next();
        match shard.log().read(position).await {
            Ok(entry) if entry.batches.is_empty() => {}
            Ok(_) => return Ok(true),
            Err(memwal_wal::Error::Damaged { .. }) => return Ok(false),
            Err(error) => return Err(error.into()),
        }
    }
}

async fn last_sound_manifest(shard: &Shard) -> Result<ShardManifest> {
    for version in shard.manifests.file.versions().await?.into_iter().rev() {
        if let Some(manifest) = shard.manifests.read(version).await? {
            return Ok(manifest);
        }
    }
    Ok(ShardManifest::unwritten(shard.id))
}

/// Why an entry's rows cannot go into `base`.
async fn misfit(base: &Base, batches: &[RecordBatch]) -> Result<Option<Error>> {
    for batch in batches {
        match check_not_overwritten(base, batch.schema_ref()).await {
            Err(overwritten @ Error::Damaged(_)) => return Ok(Some(overwritten)),
            outcome => outcome?,
        }
    }
    let error_of = |batch| base.layout().to_stored_or_slim(batch).err();
    Ok(batches.iter().find_map(error_of))
}
