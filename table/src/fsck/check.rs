//! Verifying a table from storage alone. Nothing is written.
//!
//! The base table's manifest leads to the shards, and their manifests lead to the other files. So a
//! damaged manifest hides any fault in the files behind it until it is repaired.

use std::sync::Arc;

use futures::TryStreamExt;
use futures::future::BoxFuture;
use lance::dataset::fragment::FileFragment;
use lance_table::format::Fragment;
use memwal_storage::{Storage, TableName};
use object_store::ObjectStoreExt;
use object_store::path::Path;

use crate::base::stored_settings;
use crate::blob::incomplete_packs;
use crate::dataset::{damaged_manifest, manifests, newest_version, open_dataset};
use crate::ddl::restore::Unlisted;
use crate::ddl::{self, carried_over};
use crate::fragment::file::unreadable_file;
use crate::shard::faults::{
    ShardRemedy, shard_faults, shard_manifest_fault, surviving_generations,
};
use crate::shard::shards_on_disk;
use crate::{Base, Checksums, Error, GenerationRef, Result, ShardId, Table, newer_lance};

/// How many times a check is attempted, if the table changes under it.
const MAX_PASSES: usize = 4;

/// Something wrong with a table's files.
#[derive(Debug)]
pub struct Fault {
    problem: String,
    pub(crate) remedy: Option<(String, Remedy)>,
}

#[derive(Debug)]
pub(crate) enum Remedy {
    /// Sets this manifest of the base table aside.
    GoBack(Path),
    ClearNewerFlag,
    /// Puts these generations back in their shards' manifests, and accepts the loss of the other missing ones.
    MergeAgain(Vec<(ShardId, Vec<GenerationRef>)>),
    DropFragment(Box<Fragment>),
    ShardManifest(ShardId, Arc<Base>),
    Shard(ShardId, ShardRemedy),
}

impl Fault {
    pub(crate) fn new(problem: String, loss: impl Into<String>, remedy: Remedy) -> Self {
        Self {
            problem,
            remedy: Some((loss.into(), remedy)),
        }
    }

    pub(crate) fn beyond_repair(problem: String) -> Self {
        Self {
            problem,
            remedy: None,
        }
    }

    /// What is wrong, with the file's name.
    pub fn problem(&self) -> &str {
        &self.problem
    }

    /// What mending it would lose. `None` if it cannot be mended.
    pub fn loss(&self) -> Option<&str> {
        self.remedy.as_ref().map(|(loss, _)| loss.as_str())
    }
}

/// Reads every row that the table has now. Fails if storage does, or if memwal has no such table.
pub fn check<'a>(storage: &'a Storage, name: &'a TableName) -> BoxFuture<'a, Result<Vec<Fault>>> {
    Box::pin(async move {
        let dir = storage.table_dir(name);
        for _ in 1..MAX_PASSES {
            let version = newest_version(storage, &dir).await?;
            match check_once(storage, name).await {
                // A running server may have collected the version that this pass was reading.
                Err(_) if newest_version(storage, &dir).await? != version => {}
                outcome => return outcome,
            }
        }
        check_once(storage, name).await
    })
}

async fn check_once(storage: &Storage, name: &TableName) -> Result<Vec<Fault>> {
    storage.forget_cached();
    let faults = match manifest_faults(storage, name).await {
        Err(Error::Damaged(problem)) => vec![Fault::beyond_repair(problem)],
        faults => faults?,
    };
    if !faults.is_empty() {
        return Ok(faults);
    }
    let table = Table::peek(storage, name).await?.ok_or(Error::NotFound)?;
    if let Some(fault) = missing_merges(&table).await? {
        return Ok(vec![fault]);
    }
    let mut faults = match carried_over(&table).await {
        Err(Error::Damaged(problem)) => vec![Fault::beyond_repair(problem)],
        outcome => outcome.map(|_| Vec::new())?,
    };
    for shard in table.shards() {
        faults.extend(shard_faults(&table, shard).await?);
    }
    let base = table.base();
    let checksums = Checksums::of(base.dataset().manifest());
    for fragment in base.dataset().get_fragments() {
        faults.extend(fragment_fault(&table, &checksums, &fragment).await?);
    }
    if faults.is_empty() {
        faults = pack_faults(&table).await?;
    }
    Ok(faults)
}

async fn pack_faults(table: &Table) -> Result<Vec<Fault>> {
    let mut packs = incomplete_packs(table, &table.base()).await?;
    if !packs.is_empty() {
        // A running server may have replaced and collected them while we looked.
        let still = incomplete_packs(table, &table.refresh().await?).await?;
        packs.retain(|pack| still.contains(pack));
    }
    let advice = "put it back from a backup, or write its blobs again";
    let fault = |pack| {
        Fault::beyond_repair(format!(
            "blob pack /{pack} is missing or cut short; {advice}"
        ))
    };
    Ok(packs.iter().map(fault).collect())
}

async fn missing_merges(table: &Table) -> Result<Option<Fault>> {
    let unlisted = Unlisted::of(table);
    let base = match table.refresh().await {
        Err(Error::Damaged(_)) => table.base(),
        outcome => outcome?,
    };
    let missing = unlisted.missing_from(&base);
    if missing.is_empty() {
        return Ok(None);
    }
    let (mut survivors, mut lost) = (Vec::new(), 0);
    for shard in table.shards() {
        if let Some((id, last)) = missing.iter().find(|(id, _)| *id == shard.id()) {
            let found = surviving_generations(table, shard, base.merged(*id), *last).await?;
            lost += last.0 - base.merged(*id).0 - found.len() as u64;
            survivors.push((*id, found));
        }
    }
    let problem = format!(
        "/{} lacks versions after {}, or was restored to an old one",
        base.dataset().versions_dir(),
        base.version()
    );
    let loss = match lost {
        0 => "nothing that was merged, since its generations are still there, but any backfill or new column of those versions".into(),
        _ => format!("the writes of {lost} merged generations; later ones are kept"),
    };
    let remedy = Remedy::MergeAgain(survivors);
    Ok(Some(Fault::new(problem, loss, remedy)))
}

async fn fragment_fault(
    table: &Table,
    checksums: &Checksums,
    fragment: &FileFragment,
) -> Result<Option<Fault>> {
    let stored = fragment.metadata();
    if let Some(path) = checksums
        .altered_file(table.storage(), table.dir(), stored)
        .await?
    {
        return Ok(Some(lost_fragment(stored, &[path], "damaged")));
    }
    let Some(paths) = unreadable_file(fragment, table.dir()).await else {
        return Ok(None);
    };
    // The source of a shallow clone may only be out of reach, and its files are not ours to judge.
    let mut files = fragment.metadata().files.iter();
    if let Some(id) = files.find_map(|file| file.base_id) {
        let source = fragment.dataset().manifest().base_paths.get(&id);
        let source = source.map_or("", |source| source.path.as_str());
        return Err(Error::Storage(
            format!("it is a shallow clone, and a file of {source} cannot be read").into(),
        ));
    }
    let mut state = "damaged";
    for path in &paths {
        // A storage failure is not damage: fail the check rather than offer to drop the fragment.
        match table.storage().store().get(path).await {
            Err(object_store::Error::NotFound { .. }) => state = "missing",
            found => found?.into_stream().try_for_each(async |_| Ok(())).await?,
        }
    }
    // A running server may have replaced and collected it while we looked.
    if !table
        .refresh()
        .await?
        .dataset()
        .fragments()
        .contains(stored)
        || unreadable_file(fragment, table.dir()).await.is_none()
    {
        return Ok(None);
    }
    Ok(Some(lost_fragment(stored, &paths, state)))
}

fn lost_fragment(stored: &Fragment, paths: &[Path], state: &str) -> Fault {
    Fault::new(
        format!("base table file {} is {state}", either(paths)),
        format!(
            "the {} rows of its fragment, which must be sent again under new idempotency keys",
            stored.num_rows().unwrap_or(0)
        ),
        Remedy::DropFragment(stored.clone().into()),
    )
}

async fn manifest_faults(storage: &Storage, name: &TableName) -> Result<Vec<Fault>> {
    let dir = storage.table_dir(name);
    if ddl::is_being_dropped(storage, name).await? {
        return Err(Error::NotFound);
    }
    if let Some(path) = damaged_manifest(storage, &dir).await? {
        let problem = format!("manifest /{path} is damaged");
        let Some(version) = manifests(storage, &dir).await?.into_keys().nth_back(1) else {
            return Ok(vec![Fault::beyond_repair(problem)]);
        };
        let loss = format!(
            "whatever was committed after version {version}: a merge, which the next check would show, or a backfill, a change of columns or settings, or another program's write, which it would not"
        );
        return Ok(vec![Fault::new(problem, loss, Remedy::GoBack(path))]);
    }
    let dataset = open_dataset(storage, &dir).await?.ok_or(Error::NotFound)?;
    stored_settings(&dataset)?.ok_or(Error::NotFound)?;
    if let Some(fault) = newer_lance::fault(&dataset) {
        return Ok(vec![fault]);
    }
    let (base, mut faults) = (Arc::new(Base::new(dataset, None).await?), Vec::new());
    let mut ids = shards_on_disk(storage, &dir).await?;
    ids.extend(ShardId::buckets(base.settings().shards));
    ids.sort();
    ids.dedup();
    for id in ids {
        faults.extend(shard_manifest_fault(storage, &dir, id, &base).await?);
    }
    Ok(faults)
}

pub(crate) fn either(paths: &[Path]) -> String {
    let paths: Vec<_> = paths.iter().map(|path| format!("/{path}")).collect();
    paths.join(" or ")
}
