//! Writing a fragment's data and deletion files, and reading its rows and its deletion vector.

use std::num::NonZero;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use lance::Dataset;
use lance::dataset::fragment::{FileFragment, FragReadConfig};
use lance_arrow::json::is_json_field;
use lance_core::datatypes::{BlobHandling, Field as LanceField, Schema as LanceSchema};
use lance_file::version::{ConcreteFileVersion, LanceFileVersion};
use lance_file::writer::{FileWriter, FileWriterOptions};
use lance_io::object_store::ObjectStore as LanceStore;
use lance_table::format::{DataFile, DeletionFile, DeletionFileType, Fragment};
use lance_table::io::deletion::deletion_file_path;
use memwal_decode::slot_bytes;
use memwal_schema::{contains, is_blob};
use memwal_storage::Storage;
use object_store::ObjectStoreExt;
use object_store::path::Path;
use roaring::RoaringBitmap;

use crate::blob::{Pack, PackWriter, as_locations};
use crate::error::guard;
use crate::gc::own_files::new_deletion_file_id;
use crate::lance_schema::file_columns_of;
use crate::{Error, Result, conform};

/// Bounds what the encoder holds back, over all columns, before it writes pages.
pub(crate) const ENCODER_BUFFER_BYTES: u64 = 32 << 20;
const READ_BATCH_BYTES: u64 = 8 << 20;

/// Writes one data file, in the base table's file format and with the field ids it is given.
pub struct FragmentWriter {
    writer: FileWriter,
    /// Set if rows in memory differ from what the file takes.
    recoding: Option<(SchemaRef, PackWriter)>,
    name: String,
    format: ConcreteFileVersion,
}

impl FragmentWriter {
    /// The file is `data/<name>` in the dataset directory `dir`.
    pub async fn create(
        base: &Dataset,
        dir: &Path,
        name: String,
        schema: LanceSchema,
    ) -> Result<Self> {
        let pack = Pack::beside(dir, &name);
        Self::with_buffer(base, dir, name, schema, pack, ENCODER_BUFFER_BYTES).await
    }

    /// With no buffer, each batch becomes a page.
    pub(crate) async fn with_buffer(
        base: &Dataset,
        dir: &Path,
        name: String,
        schema: LanceSchema,
        pack: Pack,
        buffer_bytes: u64,
    ) -> Result<Self> {
        let (store, format) = (
            base.object_store(None).await?,
            base.manifest().data_storage_format.version,
        );
        Self::open(store, format, dir, name, schema, pack, buffer_bytes).await
    }

    /// Like [`Self::create`], for the first version of a table, which has Lance's default format.
    pub(crate) async fn for_new_table(
        storage: &Storage,
        dir: &Path,
        name: String,
        schema: LanceSchema,
    ) -> Result<Self> {
        let (registry, uri) = (storage.session().store_registry(), storage.uri(dir)?);
        let (store, _) = LanceStore::from_uri_and_params(registry, &uri, &storage.params()).await?;
        let (format, pack) = (
            LanceFileVersion::default().resolve(),
            Pack::beside(dir, &name),
        );
        Self::open(store, format, dir, name, schema, pack, ENCODER_BUFFER_BYTES).await
    }

    async fn open(
        store: Arc<LanceStore>,
        format: ConcreteFileVersion,
        dir: &Path,
        name: String,
        schema: LanceSchema,
        pack: Pack,
        buffer_bytes: u64,
    ) -> Result<Self> {
        let path = dir.clone().join("data").join(name.as_str());
        let (file, in_file) = (store.create(&path).await?, file_columns_of(&schema));
        let differs =
            |column: &FieldRef| contains(column, is_blob) || contains(column, is_json_field);
        let needs_recoding = in_file.fields().iter().any(differs);
        let recoding = needs_recoding.then(|| (in_file.into(), PackWriter::new(store, pack)));
        let options = FileWriterOptions {
            data_cache_bytes: Some(buffer_bytes),
            keep_original_array: Some(true),
            ..FileWriterOptions::default()
        };
        let writer = lance_file::versions::create_writer(format, file, schema, options)?;
        Ok(Self {
            writer,
            recoding,
            name,
            format,
        })
    }

    pub async fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let Some((in_file, blobs)) = &mut self.recoding else {
            return Ok(self.writer.write_batch(batch).await?);
        };
        let rows = blobs.write(&conform(batch, in_file)?).await?;
        Ok(self.writer.write_batch(&rows).await?)
    }

    /// Returns once the file and its blobs are durable.
    pub async fn finish(mut self, fragment_id: u64) -> Result<Fragment> {
        let columns = self.writer.field_id_to_column_indices().iter();
        let (fields, indices) = columns
            .map(|(field, index)| (*field as i32, *index as i32))
            .unzip();
        if let Some((_, blobs)) = self.recoding {
            blobs.finish().await?;
        }
        let written = self.writer.finish().await?;
        let size = NonZero::new(written.size_bytes);
        let fragment =
            Fragment::new(fragment_id).with_file(self.name, fields, indices, self.format, size);
        Ok(fragment.with_physical_rows(written.num_rows as usize))
    }
}

/// Writes a deletion file, durably, and returns the fragment with it in place of its old one.
pub async fn with_deletions(
    base: &Dataset,
    dir: &Path,
    mut fragment: Fragment,
    deleted: RoaringBitmap,
) -> Result<Fragment> {
    fragment.deletion_file = (!deleted.is_empty()).then(|| DeletionFile {
        read_version: base.version_id(),
        id: new_deletion_file_id(),
        file_type: DeletionFileType::Bitmap,
        num_deleted_rows: Some(deleted.len() as usize),
        base_id: None,
    });
    if let Some(file) = &fragment.deletion_file {
        let mut bytes = Vec::with_capacity(deleted.serialized_size());
        deleted.serialize_into(&mut bytes)?;
        let store = base.object_store(None).await?;
        let path = deletion_file_path(dir, fragment.id, file);
        store.inner.put(&path, bytes.into()).await?;
    }
    Ok(fragment)
}

pub async fn live_rows(fragment: &FileFragment) -> Result<RoaringBitmap> {
    Ok(all_rows(fragment.physical_rows().await? as u32) - deleted_rows(fragment).await?)
}

/// The offsets `0..count`, without run compression: removing scattered rows from runs takes quadratic time.
pub fn all_rows(count: u32) -> RoaringBitmap {
    let mut rows = RoaringBitmap::new();
    rows.insert_range(0..count);
    rows.remove_run_compression();
    rows
}

pub fn file_bytes(fragment: &Fragment) -> u64 {
    let files = fragment.files.iter();
    let sizes = files.filter_map(|file| file.file_size_bytes.get());
    sizes.map(NonZero::get).sum()
}

/// How many of the fragment's rows to read at a time, so that wide rows make no huge batches.
pub fn batch_rows(fragment: &Fragment) -> u32 {
    let row_bytes = file_bytes(fragment) / fragment.physical_rows.unwrap_or(1).max(1) as u64;
    (READ_BATCH_BYTES / row_bytes.max(1)).clamp(1, 65_536) as u32
}

/// Like [`batch_rows`], for columns whose nulls take less room in the file than in memory.
pub(crate) fn batch_rows_of(fragment: &Fragment, columns: &Schema) -> u32 {
    let row_bytes = slot_bytes(&DataType::Struct(columns.fields().clone())).max(1) as u64;
    u64::from(batch_rows(fragment)).min(READ_BATCH_BYTES.div_ceil(row_bytes)) as u32
}

pub fn deleted_rows(fragment: &FileFragment) -> BoxFuture<'_, Result<RoaringBitmap>> {
    Box::pin(async move {
        let deleted = fragment.get_deletion_vector().await?;
        let deleted = deleted.as_deref().map(RoaringBitmap::from);
        let mut deleted = deleted.unwrap_or_default();
        deleted.remove_run_compression();
        Ok(deleted)
    })
}

/// Every row of the fragment in order, deleted ones too, so that the nth row has offset n. A deleted row
/// may have a null in any column, so all are read as nullable.
pub(crate) fn read_physical_rows<'a>(
    fragment: &'a FileFragment,
    columns: &'a LanceSchema,
) -> BoxFuture<'a, Result<BoxStream<'static, Result<RecordBatch>>>> {
    Box::pin(async move {
        let config = FragReadConfig::default().with_ignore_deletions(true);
        let mut columns = columns.clone();
        for field in &mut columns.fields {
            field.nullable = true;
        }
        let reader = fragment.open(&with_descriptors(&columns), config).await?;
        let batch_rows = batch_rows_of(fragment.metadata(), &(&columns).into());
        let batches = reader.read_all(batch_rows).await?;
        let shared = Arc::new((fragment.clone(), columns));
        let in_memory = batches
            .buffered(2)
            .map_err(Error::from)
            .and_then(move |rows| {
                let shared = shared.clone();
                async move { as_locations(&shared.0, &shared.1, rows).await }
            });
        Ok(in_memory.boxed())
    })
}

/// The projection that reads a descriptor for each blob, and not its bytes.
pub(super) fn with_descriptors(columns: &LanceSchema) -> LanceSchema {
    fn unload(field: &mut LanceField) {
        match field.is_blob_v2() {
            true => *field = BlobHandling::BlobsDescriptions.unload_if_needed(field.clone()),
            false => field.children.iter_mut().for_each(unload),
        }
    }
    let mut projection = columns.clone();
    projection.fields.iter_mut().for_each(unload);
    projection
}

/// Reads all of a fragment of the dataset in `dir`. If that fails, returns the files that may be at fault.
pub(crate) async fn unreadable_file(fragment: &FileFragment, dir: &Path) -> Option<Vec<Path>> {
    let stored = fragment.metadata();
    if guard(deleted_rows(fragment)).await.is_err() {
        return Some(deletion_paths(stored, dir));
    }
    let read = async {
        let batches = read_physical_rows(fragment, fragment.schema()).await?;
        batches.try_for_each(async |_| Ok(())).await
    };
    guard(read).await.err().map(|_| data_paths(stored, dir))
}

pub(crate) fn data_paths(fragment: &Fragment, dir: &Path) -> Vec<Path> {
    let path = |file: &DataFile| dir.clone().join("data").join(file.path.as_str());
    fragment.files.iter().map(path).collect()
}

pub(crate) fn deletion_paths(fragment: &Fragment, dir: &Path) -> Vec<Path> {
    let path = |file: &DeletionFile| deletion_file_path(dir, fragment.id, file);
    fragment.deletion_file.iter().map(path).collect()
}

/// Whole columns, in the order asked for.
pub(crate) async fn read_columns(fragment: &FileFragment, names: &[&str]) -> Result<Vec<ArrayRef>> {
    let mut columns = fragment.schema().clone();
    columns
        .fields
        .retain(|field| names.contains(&field.name.as_str()));
    let batches = read_physical_rows(fragment, &columns).await?;
    let batches: Vec<_> = batches.try_collect().await?;
    let schema = batches
        .first()
        .map_or_else(|| Arc::new((&columns).into()), RecordBatch::schema);
    let whole = concat_batches(&schema, &batches)?;
    let pick = |name: &&str| Ok(whole.column(schema.index_of(name)?).clone());
    names.iter().map(pick).collect()
}
