//! The deletes that a table with a sequence column remembers, so that a late write cannot bring a row back.

mod map;
mod store;

use std::sync::Arc;
use std::time::Duration;

use memwal_memtable::Keys;
use memwal_merger::count_failure;
use memwal_table::{Base, DeleteFiles, DeleteFilter, Error, Generation, Result, Shard, Table};
use memwal_wal::Position;
use tokio::sync::{Mutex, Notify};
use tokio::time::timeout;
use uuid::Uuid;

use crate::{Sequence, now_ms};
use map::DeleteMap;

pub(crate) use map::{Delete, DeletesMemory};
pub(crate) use store::{DeleteStore, Spill};

const MIN_REST: Duration = Duration::from_secs(1);
const MAX_REST: Duration = Duration::from_secs(60);
/// A thorough round takes listings, so it is done seldom.
const ROUNDS_BETWEEN_SEARCHES: u32 = 60;

/// The remembered deletes of one table.
#[derive(Debug)]
pub(crate) struct Deletes {
    table: Arc<Table>,
    memory: Arc<DeletesMemory>,
    /// One for each shard. Those of other processes stay empty.
    shards: Vec<Arc<DeleteStore>>,
    /// Those from before the table was resharded, and the id under which they are stored if they are in a file.
    carried: (DeleteStore, Option<Uuid>),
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
        memory: Arc<DeletesMemory>,
        (listed, file_id): CarriedDeletes,
    ) -> Result<Self> {
        let base = table.base();
        let store = |shard: &Shard, id| {
            DeleteStore::new(
                DeleteFiles::new(shard.state(id), base.layout().key()),
                memory.clone(),
            )
        };
        let shards = table.shards().iter();
        let shards = shards.map(|shard| store(shard, base.settings().state_id()).into());
        let carried = store(table.first_shard()?, file_id.unwrap_or_default());
        carried.record(&listed);
        if file_id.is_some() {
            carried.load_files(DeleteFiles::CARRIED).await?;
        }
        Ok(Self {
            shards: shards.collect(),
            carried: (carried, file_id),
            has_spilled: Notify::new(),
            merging: Mutex::default(),
            table,
            memory,
        })
    }

    pub(crate) fn of_shard(&self, shard: usize) -> &Arc<DeleteStore> {
        &self.shards[shard]
    }

    /// The sequence of each key's last delete. The keys are all of `shard`.
    pub(crate) async fn find(
        &self,
        base: &Base,
        shard: usize,
        keys: &Keys,
    ) -> Result<Vec<Sequence>> {
        let (mut sequences, is_undone) = (
            vec![None; keys.rows() as usize],
            self.is_undone(base, shard),
        );
        self.shards[shard]
            .find(keys, filter(base, &is_undone), &mut sequences)
            .await?;
        self.carried
            .0
            .find(keys, filter(base, &never), &mut sequences)
            .await?;
        Ok(sequences)
    }

    fn is_undone<'a>(&self, base: &'a Base, shard: usize) -> impl Fn(u64) -> bool + Sync + use<'a> {
        let id = self.table.shards()[shard].id();
        move |generation| base.is_undone(id, Generation(generation))
    }

    pub(crate) fn note_spill(&self) {
        self.has_spilled.notify_one();
    }

    /// What the next sharding epoch starts with. All shards must be ours, and flushed.
    pub(crate) async fn carry_over(&self) -> Result<CarriedDeletes> {
        let _merging = self.merging.lock().await;
        let (base, older) = (self.table.base(), &self.carried.0);
        let newer: Vec<_> = self
            .shards
            .iter()
            .flat_map(|store| store.to_state().1)
            .collect();
        let mut stores = self.shards.iter().map(Arc::as_ref).chain([older]);
        if stores.all(|store| store.files.is_empty() && !store.is_too_large()) {
            return Ok(([older.to_state().1, newer].concat(), None));
        }

        let id = Uuid::new_v4();
        let files_in = |id| {
            Ok::<_, Error>(DeleteFiles::new(
                self.table.first_shard()?.state(id),
                base.layout().key(),
            ))
        };
        let (from_older, from_newer, merged) = (
            files_in(Uuid::new_v4())?,
            files_in(Uuid::new_v4())?,
            files_in(id)?,
        );
        for (files, list) in [(&from_older, older.to_state().1), (&from_newer, newer)] {
            let mut map = DeleteMap::new(self.memory.clone());
            list.iter().for_each(|delete| map.record(delete));
            files
                .write((Position::default(), DeleteFiles::CARRIED), |visit| {
                    map.for_each(visit)
                })
                .await?;
        }
        let undone: Vec<_> = (0..self.shards.len())
            .map(|shard| self.is_undone(&base, shard))
            .collect();
        let mut sources = vec![(&from_newer, filter(&base, &never))];
        for (store, is_undone) in self.shards.iter().zip(&undone) {
            sources.push((&store.files, filter(&base, is_undone)));
        }
        sources.extend([&from_older, &older.files].map(|files| (files, filter(&base, &never))));
        merged.write_merged(DeleteFiles::CARRIED, &sources).await?;
        for scratch in [from_older, from_newer] {
            scratch.delete_all().await?;
        }
        Ok((Vec::new(), Some(id)))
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
        let (base, (carried, carried_id)) = (self.table.base(), &self.carried);
        let since_ms = filter(&base, &never).since_ms;
        carried.forget_before(since_ms);
        if own_shards.contains(&0) {
            carried
                .files
                .tidy(self.table.first_shard()?, filter(&base, &never))
                .await?;
        }
        for &index in own_shards {
            let (store, is_undone) = (&self.shards[index], self.is_undone(&base, index));
            let shard = &self.table.shards()[index];
            store.forget_before(since_ms);
            store.files.tidy(shard, filter(&base, &is_undone)).await?;
            if is_thorough && base.settings().sequence.is_some() {
                let in_use = [base.settings().state_id(), carried_id.unwrap_or_default()];
                DeleteFiles::expire_others(shard, &in_use, since_ms).await?;
                store.files.collect().await?;
            }
        }
        Ok(())
    }
}

fn filter<'a>(base: &Base, is_undone: &'a (dyn Fn(u64) -> bool + Sync)) -> DeleteFilter<'a> {
    let lifetime_ms = base.settings().remember_deletes().as_millis() as u64;
    let since_ms = now_ms().saturating_sub(lifetime_ms);
    DeleteFilter {
        since_ms,
        is_undone,
    }
}

/// No restore undoes a delete from before a resharding, without also undoing the resharding.
fn never(_generation: u64) -> bool {
    false
}
