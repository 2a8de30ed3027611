//! Detecting and repairing tables in which a newer Lance has used features that Lance 14 cannot write.

use lance::Dataset;
use lance::index::DatasetIndexExt;
use lance_io::object_store::ObjectStore;
use lance_table::feature_flags::can_write_dataset;
use lance_table::format::pb;
use lance_table::io::commit::write_manifest_file_to_path;
use lance_table::system_index::mem_wal::MEM_WAL_INDEX_NAME;
use memwal_storage::Storage;
use object_store::path::Path;
use prost::Message;

use crate::dataset::{manifests, open_dataset};
use crate::fsck::check::{Fault, Remedy};
use crate::fsck::repair::Aside;
use crate::{Error, Result};

/// The writer flag that Lance 15 sets on a table with stable row ids, while an index holds row addresses.
const INDEX_ADDRESSES_FLAG: u64 = 1 << 18;

/// Lance 15 keeps shards in `_<id>_mem_wal/`, with the id in the MemWAL index. Lance 14 would
/// erase that id with the first merge, and so hide the rows in those shards.
pub(crate) async fn refuse_newer_layout(
    storage: &Storage,
    dir: &Path,
    dataset: &Dataset,
) -> Result<()> {
    let is_newer_dir = |name: &String| name.ends_with("_mem_wal") && name != "_mem_wal";
    let index = dataset.load_index_by_name(MEM_WAL_INDEX_NAME).await?;
    let details = index.and_then(|index| index.index_details);
    let has_unknown_details = details.is_some_and(|details| {
        let known = pb::MemWalIndexDetails::decode(details.value.as_slice());
        known.is_ok_and(|known| known.encoded_len() < details.value.len())
    });
    if has_unknown_details || storage.list_dirs(dir).await?.iter().any(is_newer_dir) {
        return Err(Error::Conflict(
            "its MemWAL was initialised by Lance 15 or later, whose layout memwal cannot write"
                .into(),
        ));
    }
    Ok(())
}

/// Fails on writer flags that Lance 14 does not know. No merge could commit, so the table must take no writes.
pub(crate) fn check_writable(dataset: &Dataset) -> Result<()> {
    let flags = dataset.manifest().writer_feature_flags;
    if can_write_dataset(flags) {
        return Ok(());
    }
    Err(Error::Damaged(format!(
        "a newer Lance has committed version {} with writer flags ({flags}) that Lance 14 does not know; \
         the acknowledged writes are kept, and `memwal repair` says how to go on",
        dataset.version_id()
    )))
}

pub(crate) fn fault(dataset: &Dataset) -> Option<Fault> {
    let problem = check_writable(dataset).err()?.to_string();
    let other_flags = dataset.manifest().writer_feature_flags & !INDEX_ADDRESSES_FLAG;
    let loss = "no rows; the indexes that Lance 14 cannot read are dropped, and those of the definition are built again";
    Some(match can_write_dataset(other_flags) {
        true => Fault::new(problem, loss, Remedy::ClearNewerFlag),
        false => Fault::beyond_repair(problem),
    })
}

/// Rewrites each flagged manifest without the flag, and without the indexes that Lance 14 ignores: its
/// compaction would not remap those. Old versions are rewritten too, or Lance could not delete them.
/// The newest comes last, so that a repair which is cut off is found again.
pub(crate) async fn clear_flag(aside: &Aside<'_>) -> Result<()> {
    let (storage, dir) = (aside.storage, &aside.table_dir);
    let latest = open_dataset(storage, dir).await?.ok_or(Error::NotFound)?;
    for (version, file) in manifests(storage, dir).await? {
        let dataset = latest.checkout_version(version).await?;
        let mut manifest = dataset.manifest().clone();
        if manifest.writer_feature_flags & INDEX_ADDRESSES_FLAG == 0 {
            continue;
        }
        manifest.writer_feature_flags &= !INDEX_ADDRESSES_FLAG;
        (manifest.index_section, manifest.transaction_section) = (None, None);
        let readable = dataset.load_indices().await?.to_vec();
        let transaction = dataset.read_transaction().await?;
        let transaction = transaction.as_ref().map(pb::Transaction::try_from);
        let transaction = transaction.transpose()?.map(Into::into);
        let readable = Some(readable).filter(|indexes| !indexes.is_empty());
        let (memory, path) = (ObjectStore::memory(), &file.location);
        write_manifest_file_to_path(&memory, &mut manifest, readable, path, transaction).await?;
        aside.copy(path).await?;
        let rewritten = memory.read_one_all(path).await?;
        storage.write(path, rewritten.into()).await?;
    }
    Ok(())
}
