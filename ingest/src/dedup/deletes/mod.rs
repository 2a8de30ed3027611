//! The deletes that a table with a sequence column remembers, so that a late write cannot bring a row back.

mod map;
mod store;

use std::sync::Arc;
use std::time::Duration;

use memwal_memory::Pool;
use memwal_memtable::Keys;
use memwal_merger::count_failure;
use memwal_table::{Base, DeleteFiles, DeleteFilter, DeletedBy, Result, Shard, ShardId, Table};
use memwal_wal::Position;
use tokio::sync::{Mutex, Notify};
use tokio::time::timeout;
use uuid::Uuid;

use crate::{Sequence, now_ms};
use map::DeleteMap;

pub(crate) use map::Delete;
pub(crate) use store::{DeleteStore, Spill};

const MIN_REST: Duration = Duration::from_secs(1);
const MAX_REST: Duration = Duration::from_secs(60);
/// Searching for orphan delete files needs storage listings, so only one round in this many does it.
const ROUNDS_BETWEEN_SEARCHES: u32 = 60;

/// The remembered deletes of one table.
#[derive(Debug)]
pub(crate) struct Deletes {
    table: Arc<Table>,
    memory: Pool,
    /// One for each shard. Those of other processes stay empty.
    shards: Vec<Arc<DeleteStore>>,
    /// Those from before the table was resharded.
    carried: DeleteStore,
    /// The state directory of their file, if they have one.
    carried_id: Option<Uuid>,
    has_spilled: Notify,
    /// Keeps a merge from deleting the files that are being carried over.
    merging: Mutex<()>,
}

/// The remembered deletes that a sharding epoch passes on: a list, or the id of a state directory with a
/// delete file in the first shard.
pub(crate) type CarriedDeletes = (Vec<Delete>, Option<Uuid>);

impl Deletes {
    pub(crate) async fn open(
        table: Arc<Table>,
        memory: Pool,
        (listed, file_id): CarriedDeletes,
    ) -> Result<Self> {
        let base = table.base();
        let store = |shard, id| DeleteStore::new(files_of(shard, id, &base), &memory);
        let shards = table.shards().iter();
        let shards = shards.map(|shard| store(shard, base.settings().state_id()).into());
        let carried = store(table.first_shard()?, file_id.unwrap_or_default());
        carried.record(&listed);
        if file_id.is_some() {
            carried.load_files(DeleteFiles::CARRIED).await?;
        }
        Ok(Self {
            shards: shards.collect(),
            carried,
            carried_id: file_id,
            has_spilled: Notify::new(),
            merging: Mutex::default(),
            table,
            memory,
        })
    }

    pub(crate) fn of_shard(&self, shard: usize) -> &Arc<DeleteStore> {
        &self.shards[shard]
    }

    /// The sequence of each key's last delete. The keys are all of `shard`. `base` must be the version in which
    /// their rows were looked up, so that an expired row is found either there or here.
    pub(crate) async fn find(
        &self,
        base: &Base,
        shard: usize,
        keys: &Keys,
    ) -> Result<Vec<Sequence>> {
        let mut found = vec![None; keys.rows() as usize];
        let is_void = |by, shard| match by {
            DeletedBy::Expiry(step) => !base.expiries().holds(step),
            DeletedBy::Write(_) => is_undone(base, shard)(by),
        };
        let id = self.table.shards()[shard].id();
        let (own, carried) = (|by| is_void(by, Some(id)), |by| is_void(by, None));
        let (own, carried) = (filter(base, &own), filter(base, &carried));
        self.shards[shard].find(keys, own, &mut found).await?;
        self.carried.find(keys, carried, &mut found).await?;
        Ok(found)
    }

    pub(crate) fn note_spill(&self) {
        self.has_spilled.notify_one();
    }

    /// What the next sharding epoch starts with. All shards must be ours, and flushed.
    pub(crate) async fn carry_over(&self) -> Result<CarriedDeletes> {
        let _merging = self.merging.lock().await;
        let mut stores = self.shards.iter().map(Arc::as_ref).chain([&self.carried]);
        let fit_in_a_list = stores.all(|store| store.files.is_empty() && !store.is_too_large());
        let older = self.carried.listed();
        let newer: Vec<_> = self
            .shards
            .iter()
            .flat_map(|store| store.listed())
            .collect();
        match fit_in_a_list {
            true => Ok(([older, newer].concat(), None)),
            false => Ok((Vec::new(), Some(self.write_carried(&older, &newer).await?))),
        }
    }

    /// Merges all files into one, with the deletes in memory: those carried over before, and the shards'.
    async fn write_carried(&self, older: &[Delete], newer: &[Delete]) -> Result<Uuid> {
        let base = self.table.base();
        let older = self.write_scratch(&base, older).await?;
        let newer = self.write_scratch(&base, newer).await?;
        let shards = self.table.shards().iter();
        let undone: Vec<_> = shards
            .map(|shard| is_undone(&base, Some(shard.id())))
            .collect();
        let of_carried = is_undone(&base, None);
        let unexpired = filter(&base, &of_carried);
        let mut newest_first = vec![(&newer, unexpired)];
        for (store, is_undone) in self.shards.iter().zip(&undone) {
            newest_first.push((&store.files, filter(&base, is_undone)));
        }
        newest_first.extend([(&older, unexpired), (&self.carried.files, unexpired)]);

        let id = Uuid::new_v4();
        let merged = files_of(self.table.first_shard()?, id, &base);
        merged
            .write_merged(DeleteFiles::CARRIED, &newest_first)
            .await?;
        older.delete_all().await?;
        newer.delete_all().await?;
        Ok(id)
    }

    async fn write_scratch(&self, base: &Base, deletes: &[Delete]) -> Result<DeleteFiles> {
        let mut map = DeleteMap::new(&self.memory);
        deletes.iter().for_each(|delete| map.record(delete));
        let files = files_of(self.table.first_shard()?, Uuid::new_v4(), base);
        let entries = (Position::default(), DeleteFiles::CARRIED);
        files.write(entries, |visit| map.for_each(visit)).await?;
        Ok(files)
    }

    /// Merges delete files and drops expired deletes, for the shards that are ours, until the table stops.
    pub(crate) async fn keep_up(self: Arc<Self>, own_shards: Vec<usize>) {
        let work = async {
            for round in (0..ROUNDS_BETWEEN_SEARCHES).cycle() {
                let lifetime = self.table.base().settings().remember_deletes();
                let rest = (lifetime / 4).clamp(MIN_REST, MAX_REST);
                drop(timeout(rest, self.has_spilled.notified()).await);
                match Box::pin(self.tidy(&own_shards, round == 0)).await {
                    Ok(()) => {}
                    Err(error) if error.is_fatal() => return self.table.stop(error),
                    Err(error) => count_failure(&self.table, "delete file merging", &error),
                }
            }
        };
        tokio::select! {
            () = work => {}
            _ = self.table.stopped() => {}
        }
    }

    /// With `is_thorough`, it also looks for the files of earlier sharding epochs and of crashes.
    async fn tidy(&self, own_shards: &[usize], is_thorough: bool) -> Result<()> {
        let _merging = self.merging.lock().await;
        let base = self.table.base();
        let of_carried = is_undone(&base, None);
        let unexpired @ DeleteFilter { since_ms, .. } = filter(&base, &of_carried);
        self.carried.forget_before(since_ms);
        if own_shards.contains(&0) {
            let first = self.table.first_shard()?;
            self.carried.files.tidy(first, unexpired).await?;
        }
        for &index in own_shards {
            let (store, shard) = (&self.shards[index], &self.table.shards()[index]);
            let is_undone = is_undone(&base, Some(shard.id()));
            store.forget_before(since_ms);
            store.files.tidy(shard, filter(&base, &is_undone)).await?;
            if is_thorough && base.settings().sequence.is_some() {
                let carried_id = self.carried_id.unwrap_or_default();
                let in_use = [base.settings().state_id(), carried_id];
                DeleteFiles::expire_others(shard, &in_use, since_ms).await?;
                store.files.collect().await?;
            }
        }
        Ok(())
    }
}

fn files_of(shard: &Shard, state_id: Uuid, base: &Base) -> DeleteFiles {
    DeleteFiles::new(shard.state(state_id), base.layout().key())
}

fn filter<'a>(base: &Base, is_void: &'a (dyn Fn(DeletedBy) -> bool + Sync)) -> DeleteFilter<'a> {
    let lifetime_ms = base.settings().remember_deletes().as_millis() as u64;
    let since_ms = now_ms().saturating_sub(lifetime_ms);
    DeleteFilter { since_ms, is_void }
}

/// Whether a remembered delete is void for good. A step of expiry that may still be committed is not.
///
/// `shard` is `None` for carried-over deletes: a restore cannot undo their writes without undoing the
/// resharding too.
fn is_undone(base: &Base, shard: Option<ShardId>) -> impl Fn(DeletedBy) -> bool + Sync {
    move |by| match by {
        DeletedBy::Write(generation) => shard.is_some_and(|id| base.is_undone(id, generation)),
        DeletedBy::Expiry(step) => !base.expiries().holds(step) && !base.expiries().may_add(step),
    }
}
