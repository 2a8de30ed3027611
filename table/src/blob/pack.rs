//! The names of packs, and writing one.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::interleave;
use lance::{BlobDescriptor, BlobDescriptorArrayBuilder};
use lance_io::object_store::ObjectStore;
use lance_io::traits::Writer;
use memwal_schema::is_blob;
use object_store::path::Path;
use tokio::io::AsyncWriteExt;

use super::nested;
use crate::shard::SHARDS_DIR;
use crate::{Base, Generation, Result, Table};

pub(super) const PACKS_DIR: &str = "_blobs";
const IN_GENERATION: &str = "blobs.pack";
/// Between the shard and the generation in the name of a generation's pack.
const SEPARATOR: char = '+';

/// Where a pack is written, and what rows call it.
pub(crate) struct Pack {
    path: Path,
    /// From the table's directory.
    uri: String,
}

impl Pack {
    /// For a data file of the base table.
    pub(crate) fn beside(table_dir: &Path, data_file: &str) -> Self {
        let name = format!("{}.blob", data_file.trim_end_matches(".lance"));
        Self {
            path: table_dir.clone().join(PACKS_DIR).join(name.as_str()),
            uri: format!("{PACKS_DIR}/{name}"),
        }
    }

    /// Lance's cleanup does not know of generations, so their packs stay out of its reach until the merge.
    pub(crate) fn of_generation(dir: &Path) -> Self {
        let parts: Vec<_> = dir.as_ref().rsplit('/').take(2).collect();
        let (generation, shard) = (parts[0], parts[parts.len() - 1]);
        Self {
            path: dir.clone().join(IN_GENERATION),
            uri: format!("{PACKS_DIR}/{shard}{SEPARATOR}{generation}.blob"),
        }
    }
}

/// Where the pack that rows call `uri` lies before its generation is merged.
pub(super) fn unmerged_path(table_dir: &Path, uri: &str) -> Option<Path> {
    let name = uri
        .strip_prefix(PACKS_DIR)?
        .strip_prefix('/')?
        .strip_suffix(".blob")?;
    let (shard, generation) = name.split_once(SEPARATOR)?;
    Some(
        [SHARDS_DIR, shard, generation, IN_GENERATION]
            .into_iter()
            .fold(table_dir.clone(), Path::join),
    )
}

/// Where a merged pack lies, by the name that rows have for it.
pub(super) fn pack_path(table_dir: &Path, uri: &str) -> Path {
    uri.split('/').fold(table_dir.clone(), Path::join)
}

/// Whether memwal wrote this pack, and its commit has either landed by `base` or can no longer land.
pub(super) fn is_settled(table: &Table, base: &Base, pack: &Path) -> bool {
    let is_settled = || {
        let name = pack.filename()?.strip_suffix(".blob")?;
        let Some((shard, generation)) = name.split_once(SEPARATOR) else {
            let planned_on: u64 = name
                .strip_suffix("-memwal")?
                .split_once('-')?
                .1
                .parse()
                .ok()?;
            return Some(planned_on < base.version());
        };
        let number = Generation(generation.rsplit_once("_gen_")?.1.parse().ok()?);
        // A shard that the table no longer has was merged whole.
        let shard = table
            .shards()
            .iter()
            .find(|known| known.id().to_string() == shard);
        Some(shard.is_none_or(|shard| number <= base.merged(shard.id())))
    };
    is_settled() == Some(true)
}

/// Gives the pack of the generation in `dir`, if it has one, the name that its rows use. Any number of
/// merges may do so, since the name always stands for the same bytes.
pub async fn link_generation_pack(table: &Table, dir: &Path) -> Result<()> {
    let (pack, storage) = (Pack::of_generation(dir), table.storage());
    let target = pack_path(table.dir(), &pack.uri);
    if !storage.exists(&pack.path).await? {
        return Ok(());
    }
    if !storage.exists(&target).await? {
        storage.link(&pack.path, &target).await?;
    }
    storage
        .sync_dir(&table.dir().clone().join(PACKS_DIR))
        .await?;
    storage.sync_dir(table.dir()).await?;
    Ok(())
}

/// Moves the bytes of blobs from rows to a pack. The file is created with the first of them.
pub(crate) struct PackWriter {
    store: Arc<ObjectStore>,
    pack: Pack,
    file: Option<Box<dyn Writer>>,
    written_bytes: u64,
}

impl PackWriter {
    pub(crate) fn new(store: Arc<ObjectStore>, pack: Pack) -> Self {
        Self {
            store,
            pack,
            file: None,
            written_bytes: 0,
        }
    }

    /// Returns the rows with places instead of bytes.
    pub(crate) async fn write(&mut self, rows: &RecordBatch) -> Result<RecordBatch> {
        let (columns, mut places) = (rows.schema_ref().fields(), Vec::new());
        for (field, cells) in nested::find(columns, rows)? {
            places.push(match is_blob(&field) {
                true => self.write_column(&cells).await?,
                false => cells,
            });
        }
        nested::replace(columns, rows, places)
    }

    async fn write_column(&mut self, cells: &ArrayRef) -> Result<ArrayRef> {
        let data = cells.as_struct()["data"].as_binary::<i64>();
        let (mut places, mut picks) = (BlobDescriptorArrayBuilder::new("places"), Vec::new());
        let mut moved = 0;
        for row in 0..cells.len() {
            if cells.is_null(row) || data.is_null(row) || data.value(row).is_empty() {
                picks.push((0, row));
                continue;
            }
            places.push(self.append(data.value(row)).await?)?;
            picks.push((1, moved));
            moved += 1;
        }
        let (_, places) = places.finish()?.into_parts();
        Ok(interleave(&[cells, &places], &picks)?)
    }

    async fn append(&mut self, bytes: &[u8]) -> Result<BlobDescriptor> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(self.store.create(&self.pack.path).await?),
        };
        file.write_all(bytes).await?;
        let (offset, size) = (self.written_bytes, bytes.len() as u64);
        self.written_bytes += size;
        let uri = self.pack.uri.clone();
        Ok(BlobDescriptor::Managed {
            base_id: None,
            uri,
            offset,
            size,
        })
    }

    /// Returns once the pack is durable.
    pub(crate) async fn finish(self) -> Result<()> {
        if let Some(mut file) = self.file {
            Writer::shutdown(file.as_mut()).await?;
        }
        Ok(())
    }
}
