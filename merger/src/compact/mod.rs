//! Compaction: rewrites fragments without their deleted rows, and small ones into large ones.
//!
//! Lance's own commit fails if a merge has touched the fragments meanwhile, so steady upserts would
//! starve it. Here Lance rewrites the rows and remaps the indexes while merges go on. Only then is the
//! commit lock taken, to carry the deletions made since onto the new fragments and to commit.

mod plan;
mod remap;

use std::collections::HashSet;
use std::sync::Arc;

use lance::dataset::index::DatasetIndexRemapperOptions;
use lance::dataset::optimize::{CompactionOptions, CompactionTask, IndexRemapperOptions, TaskData};
use lance::dataset::transaction::{Operation, RewriteGroup, RewrittenIndex};
use lance_core::utils::row_addr_remap::RowAddrRemap;
use lance_table::format::Fragment;
use lance_table::system_index::frag_reuse::FRAG_REUSE_INDEX_NAME;
use lance_table::system_index::frag_reuse::metadata::is_tagged;
use memwal_table::{
    Base, CommitLock, Damage, Error, Job, Result, Table, batch_rows, file_bytes, live_rows,
    retry_on_conflict, segment_covers, with_deletions,
};
use object_store::path::Path;
use roaring::RoaringBitmap;
use tokio::sync::Mutex;
use uuid::Uuid;

use crate::Effort;
use crate::slots::Slots;
use plan::Candidate;
use remap::RowRemap;

/// Groups of one commit share one remap of each index, but all wait for the slowest.
const GROUPS_PER_COMMIT: usize = 4;
/// A lost commit costs only its deletion files, so it is worth many more tries than a rewrite.
const MAX_COMMIT_ATTEMPTS: usize = 100;
/// Lance's writer fills a page of 8 MiB for each column, and copies it to encode it.
const BYTES_PER_COLUMN: u64 = 16 << 20;
/// Lance holds many batches at once here. With this much memory, each is a quarter of the usual read batch.
const AMPLE_BYTES: u64 = 256 << 20;
const SCANT_BYTES: u64 = 64 << 20;

/// Compacts what is due now. Returns whether it changed the table.
pub(crate) async fn run(table: &Arc<Table>, effort: Effort, slots: &Slots) -> Result<bool> {
    if effort != Effort::Routine {
        table.damage().verify_again().await?;
    }
    let candidates = candidates(table, &*effort.base_to_plan_on(table).await?);
    let memory_bytes = slots.bytes_per_job().clamp(SCANT_BYTES, AMPLE_BYTES);
    let groups = plan::groups(&candidates, effort, memory_bytes);
    // Groups that fail do not keep the others back.
    let mut outcome = Ok(!groups.is_empty());
    for some in groups.chunks(GROUPS_PER_COMMIT) {
        let ids: HashSet<_> = some.iter().flatten().collect();
        let inputs = candidates
            .iter()
            .filter(|fragment| ids.contains(&fragment.id));
        let input_bytes = inputs.map(|fragment| fragment.file_bytes).sum();
        let columns = table.base().dataset().schema().fields_pre_order().count() as u64;
        let buffer_bytes = memory_bytes / 4 + memory_bytes.min(columns * BYTES_PER_COLUMN);
        let _slot = slots.take(input_bytes, buffer_bytes).await;
        let base = table.refresh().await?;
        check_remappable(&base)?;
        let mut job = Job::begin(table, base).await?;
        let compacted = compact(table, &mut job, some, effort, memory_bytes).await;
        outcome = job.finish(compacted).await.and(outcome);
    }
    refuse_damage(table.damage().files().first(), effort)?;
    outcome
}

/// A compaction that nobody asked for leaves a damaged fragment alone, and does not fail: the table's status
/// names the file anyway, and a failure would slow the compaction of the others.
fn refuse_damage(damaged: Option<&Path>, effort: Effort) -> Result<()> {
    match (damaged, effort) {
        (Some(path), Effort::Thorough | Effort::Purge) => Err(Damage::error(path)),
        _ => Ok(()),
    }
}

fn candidates(table: &Table, base: &Base) -> Vec<Candidate> {
    let columns: HashSet<_> = base.dataset().schema().field_ids().into_iter().collect();
    let candidate = |fragment: &Fragment| {
        let mut stored = fragment.files.iter().flat_map(|file| file.fields.iter());
        Some(Candidate {
            id: fragment.id,
            live_rows: fragment.num_rows()?,
            physical_rows: fragment.physical_rows?,
            file_bytes: file_bytes(fragment),
            has_dead_cells: !fragment.overlays.is_empty() || stored.any(|id| !columns.contains(id)),
            coverage: coverage(base, fragment),
        })
    };
    let fragments = base.dataset().fragments().iter();
    fragments
        .filter(|fragment| !table.damage().is_known_in(fragment))
        .filter_map(candidate)
        .collect()
}

fn coverage(base: &Base, fragment: &Fragment) -> Vec<bool> {
    base.indexes()
        .segments()
        .map(|segment| segment_covers(segment, fragment))
        .collect()
}

/// Refuses a fragment reuse index that is tagged or combined with stable row ids, where Lance cannot
/// remap indexes during the compaction. Only another program creates these states.
fn check_remappable(base: &Base) -> Result<()> {
    let mut indexes = base.index_metadata().iter();
    let reuse = indexes.find(|index| index.name == FRAG_REUSE_INDEX_NAME);
    if reuse.is_some_and(|reuse| is_tagged(reuse) || base.has_stable_row_ids()) {
        return Err(Error::Conflict(
            "another program deferred an index remap in a form that only it can compact over"
                .into(),
        ));
    }
    Ok(())
}

async fn compact(
    table: &Table,
    job: &mut Job,
    groups: &[Vec<u64>],
    effort: Effort,
    memory_bytes: u64,
) -> Result<()> {
    let mut all = Vec::new();
    for ids in groups {
        all.extend(rewrite(table, job, ids, effort, memory_bytes).await?);
    }
    drop_vanished(&mut all, &table.base());
    if all.is_empty() {
        return Ok(());
    }
    reserve_ids(table, &mut all).await?;

    let rewritten = Mutex::new(Rewritten {
        job,
        all,
        remapped: Remapped::default(),
    });
    retry_on_conflict(MAX_COMMIT_ATTEMPTS, || async {
        rewritten.lock().await.try_commit(table).await
    })
    .await?
}

/// A compaction whose files are written.
struct Rewritten<'a> {
    job: &'a mut Job,
    all: Vec<RowRemap>,
    remapped: Remapped,
}

impl Rewritten<'_> {
    /// `None` if the indexes had to be remapped first, which is done without the commit lock.
    async fn try_commit(&mut self, table: &Table) -> Result<Option<Result<()>>> {
        let Self { job, all, remapped } = self;
        let lock = CommitLock::acquire(table).await;
        let head = table.refresh().await?;
        if drop_vanished(all, &head) {
            *remapped = Remapped::default();
        }
        if all.is_empty() {
            return Ok(Some(Ok(())));
        }
        if !remapped.is_current(&head, all) {
            drop(lock);
            *remapped = Remapped::new(job, &head, all).await?;
            return Ok(None);
        }
        let mut groups = Vec::new();
        for row_remap in all.iter() {
            match carry_deletions(table, job, &head, row_remap).await {
                Ok(group) => groups.push(group),
                // Retrying on a later version cannot help: the rows must be rewritten again.
                Err(error) => return Ok(Some(Err(error))),
            }
        }
        let operation = Operation::Rewrite {
            groups,
            rewritten_indices: remapped.indexes.clone(),
            frag_reuse_index: None,
        };
        job.commit(&lock, &head, operation).await?;
        count(table, all);
        Ok(Some(Ok(())))
    }
}

/// Gives up the groups whose rows have all been replaced meanwhile. Returns whether there were any.
fn drop_vanished(all: &mut Vec<RowRemap>, head: &Base) -> bool {
    let is_gone = |(old, _): &(Fragment, _)| head.dataset().get_fragment(old.id as usize).is_none();
    let before = all.len();
    all.retain(|row_remap| !row_remap.old.iter().all(is_gone));
    all.len() < before
}

/// `None` if the fragments have all gone since they were chosen, or one is damaged.
async fn rewrite(
    table: &Table,
    job: &mut Job,
    ids: &[u64],
    effort: Effort,
    memory_bytes: u64,
) -> Result<Option<RowRemap>> {
    let base = job.base().clone();
    let mut old = Vec::new();
    for id in ids {
        if let Some(fragment) = base.dataset().get_fragment(*id as usize) {
            old.push((fragment.metadata().clone(), live_rows(&fragment).await?));
        }
    }
    let fragments: Vec<_> = old.iter().map(|(fragment, _)| fragment.clone()).collect();
    let Some(batch_size) = fragments.iter().map(batch_rows).min() else {
        return Ok(None);
    };
    if let Some(path) = table.damage().find_in(&base, &fragments).await? {
        return refuse_damage(Some(&path), effort).map(|()| None);
    }
    let options = CompactionOptions {
        target_rows_per_fragment: plan::MAX_ROWS,
        batch_size: Some(u64::from(batch_size).div_ceil(4 * AMPLE_BYTES / memory_bytes) as usize),
        io_buffer_size: Some(memory_bytes / 16),
        ..CompactionOptions::default()
    };
    let task = CompactionTask {
        task: TaskData { fragments },
        read_version: base.version(),
        options,
    };
    let written = Box::pin(task.execute(job.dataset())).await?;
    RowRemap::new(old, written.new_fragments).map(Some)
}

/// A remapped index holds the new fragments' ids, so they are fixed long before the commit.
async fn reserve_ids(table: &Table, all: &mut [RowRemap]) -> Result<()> {
    let num_fragments = all.iter().map(|row_remap| row_remap.new.len() as u32).sum();
    let lock = CommitLock::acquire(table).await;
    let highest = retry_on_conflict(MAX_COMMIT_ATTEMPTS, || async {
        let head = table.refresh().await?;
        let reservation = Operation::ReserveFragments { num_fragments };
        lock.commit(&head, reservation).await?;
        Ok::<_, Error>(Some(head.dataset().manifest().max_fragment_id()))
    });
    let first = highest.await?.map_or(0, |id| id + 1);
    let new_fragments = all.iter_mut().flat_map(|row_remap| &mut row_remap.new);
    for (fragment, id) in new_fragments.zip(first..) {
        fragment.id = id;
    }
    Ok(())
}

/// The indexes with their row addresses moved.
#[derive(Default)]
struct Remapped {
    /// The segments that were looked at. With stable row ids, most need no change.
    seen: HashSet<Uuid>,
    indexes: Vec<RewrittenIndex>,
}

impl Remapped {
    async fn new(job: &mut Job, head: &Base, all: &[RowRemap]) -> Result<Self> {
        check_remappable(head)?;
        let dataset = job.dataset().checkout_version(head.version()).await?;
        let mut indexes = Vec::new();
        let options = DatasetIndexRemapperOptions::default();
        if let Some(remapper) = options.create_remapper(&dataset).await? {
            let old_ids: Vec<_> = old_fragments_of(all).map(|old| old.id).collect();
            // If another program has deferred a remap, the files of some indexes still hold the addresses
            // from before it. Lance translates those for a query, but not for a remap.
            let deferred = dataset.frag_reuse_index().await?;
            let deferred = deferred.map(|reuse| reuse.row_addr_remap().clone());
            let ours = RowAddrRemap::compact(all.iter().map(RowRemap::for_indexes))?;
            let remap = RowAddrRemap::chained(deferred.into_iter().chain([ours]));
            for index in remapper.remap_indices(remap, &old_ids).await? {
                indexes.push(RewrittenIndex {
                    old_id: index.old_id,
                    new_id: index.new_id,
                    new_index_details: index.index_details,
                    new_index_version: index.index_version,
                    new_index_files: index.files,
                });
            }
        }
        Ok(Self {
            seen: head
                .indexes()
                .segments()
                .map(|segment| segment.uuid)
                .collect(),
            indexes,
        })
    }

    /// False if another program has since built an index over the old fragments.
    fn is_current(&self, head: &Base, all: &[RowRemap]) -> bool {
        !head
            .indexes()
            .segments()
            .filter(|segment| !self.seen.contains(&segment.uuid))
            .any(|segment| old_fragments_of(all).any(|old| segment_covers(segment, old)))
    }
}

fn old_fragments_of(all: &[RowRemap]) -> impl Iterator<Item = &Fragment> {
    let old = all.iter().flat_map(|row_remap| &row_remap.old);
    old.map(|(fragment, _)| fragment)
}

/// Fails with [`Error::CommitLost`] if the old fragments changed by more than deletions.
async fn carry_deletions(
    table: &Table,
    job: &mut Job,
    head: &Base,
    row_remap: &RowRemap,
) -> Result<RewriteGroup> {
    let (mut old_fragments, mut live_now) = (Vec::new(), Vec::new());
    for (old, moved) in &row_remap.old {
        // If it is gone, its rows were deleted or moved elsewhere. Either way our copies are dead.
        let Some(now) = head.dataset().get_fragment(old.id as usize) else {
            live_now.push(RoaringBitmap::new());
            continue;
        };
        let live = live_rows(&now).await?;
        if now.metadata().files != old.files
            || now.metadata().overlays != old.overlays
            || !live.is_subset(moved)
        {
            return Err(Error::CommitLost);
        }
        old_fragments.push(now.metadata().clone());
        live_now.push(live);
    }
    let coverages: HashSet<_> = old_fragments
        .iter()
        .map(|fragment| coverage(head, fragment))
        .collect();
    if coverages.len() != 1 {
        return Err(Error::CommitLost);
    }
    let mut new_fragments = Vec::new();
    for (fragment, dead) in row_remap.new.iter().zip(row_remap.carry(&live_now)) {
        new_fragments
            .push(with_deletions(job.dataset(), table.dir(), fragment.clone(), dead).await?);
    }
    Ok(RewriteGroup {
        old_fragments,
        new_fragments,
    })
}

fn count(table: &Table, all: &[RowRemap]) {
    let written = all.iter().flat_map(|row_remap| &row_remap.new);
    let bytes = written.map(file_bytes).sum();
    metrics::counter!("memwal_compacted_bytes_total", "table" => table.name().to_string())
        .increment(bytes);
}
