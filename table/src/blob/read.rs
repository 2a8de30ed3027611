//! Reading the places of blobs from a data file, and their bytes from those places.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, LargeBinaryArray, RecordBatch, StructArray};
use arrow::datatypes::{UInt8Type, UInt32Type, UInt64Type};
use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use lance::dataset::fragment::FileFragment;
use lance::dataset::preserve_managed_descriptors;
use lance_core::datatypes::{BlobKind, Schema as LanceSchema};
use memwal_schema::{FIELD_ID_KEY, blob_field, contains, is_blob};
use object_store::ObjectStoreExt;

use super::nested;
use super::pack::{pack_path, unmerged_path};
use crate::lance_schema::columns_of;
use crate::{Base, Error, Result, RowAddress};

/// A batch with loaded blobs has at most this size, or one row.
const BATCH_BYTES: u64 = 8 << 20;
const READS_AT_ONCE: usize = 8;

/// Turns the descriptors that Lance has read for `columns` into the cells of a [`blob_field`]. Only the small
/// blobs that another program has put in the data file itself are read for that.
pub(crate) async fn as_locations(
    fragment: &FileFragment,
    columns: &LanceSchema,
    rows: RecordBatch,
) -> Result<RecordBatch> {
    if !columns.fields_pre_order().any(|field| field.is_blob_v2()) {
        return Ok(rows);
    }
    let dataset = Arc::new(fragment.dataset().clone());
    // Lance needs an address only to find the row's data file.
    let first = RowAddress {
        fragment: fragment.metadata().id,
        offset: 0,
    };
    let (columns, mut places) = (columns_of(columns), Vec::new());
    for (field, cells) in nested::find(columns.fields(), &rows)? {
        let id = field.metadata().get(FIELD_ID_KEY);
        let Some(id) = id
            .and_then(|id| id.parse().ok())
            .filter(|_| is_blob(&field))
        else {
            places.push(cells);
            continue;
        };
        let (addresses, blob) = (
            vec![u64::from(first); cells.len()],
            blob_field(field.name()),
        );
        let descriptors = cells.as_struct();
        places.push(
            preserve_managed_descriptors(&dataset, id, descriptors, &addresses, &blob, None)
                .await?,
        );
    }
    nested::replace(columns.fields(), &rows, places)
}

/// The rows, with the bytes of each blob in its place, in batches of bounded size.
pub(crate) fn load(base: Arc<Base>, rows: RecordBatch) -> BoxStream<'static, Result<RecordBatch>> {
    let columns = rows.schema_ref().fields();
    if !columns.iter().any(|column| contains(column, is_blob)) {
        return stream::iter([Ok(rows)]).boxed();
    }
    let mut parts = Vec::new();
    if let Err(error) = split(rows, &mut parts) {
        return stream::iter([Err(error)]).boxed();
    }
    stream::iter(parts)
        .then(move |part| load_whole(base.clone(), part, Blob::new))
        .boxed()
}

/// Halves the rows until each part's blobs fit in a batch.
pub(super) fn split(rows: RecordBatch, parts: &mut Vec<RecordBatch>) -> Result<()> {
    let mut bytes = 0;
    for (_, cells) in nested::find(rows.schema_ref().fields(), &rows)? {
        if let Some(places) = cells.as_struct_opt() {
            let sizes = (0..places.len()).map(|row| size_of_cell(places, row));
            bytes = sizes.fold(bytes, u64::saturating_add);
        }
    }
    let half = rows.num_rows() / 2;
    if bytes <= BATCH_BYTES || half == 0 {
        parts.push(rows);
        return Ok(());
    }
    split(rows.slice(0, half), parts)?;
    split(rows.slice(half, rows.num_rows() - half), parts)
}

pub(super) async fn load_whole(
    base: Arc<Base>,
    rows: RecordBatch,
    blob_of: fn(&Arc<Base>, &ArrayRef, usize) -> Result<Option<Blob>>,
) -> Result<RecordBatch> {
    let (columns, mut loaded) = (rows.schema_ref().fields(), Vec::new());
    for (_, cells) in nested::find(columns, &rows)? {
        let blobs: Result<Vec<_>> = (0..cells.len())
            .map(|row| blob_of(&base, &cells, row))
            .collect();
        let reading = stream::iter(blobs?).map(|blob| async move {
            match blob {
                Some(blob) => blob.read(0..blob.size()).await.map(Some),
                None => Ok(None),
            }
        });
        let values: Vec<_> = reading.buffered(READS_AT_ONCE).try_collect().await?;
        loaded.push(Arc::new(LargeBinaryArray::from_iter(values)) as ArrayRef);
    }
    nested::replace(columns, &rows, loaded)
}

/// Whether the cell is another program's reference to a file outside the table.
pub(super) fn is_external(cells: &ArrayRef, row: usize) -> bool {
    let places = cells
        .as_struct_opt()
        .filter(|places| places.is_valid(row) && places["data"].is_null(row));
    places.is_some_and(|places| {
        places["kind"].as_primitive::<UInt8Type>().value(row) == BlobKind::External as u8
    })
}

fn size_of_cell(cells: &StructArray, row: usize) -> u64 {
    let in_cell = cells["data"].as_binary::<i64>().value_length(row) as u64;
    let sizes = cells["blob_size"].as_primitive::<UInt64Type>();
    if sizes.is_valid(row) {
        sizes.value(row)
    } else {
        in_cell
    }
}

/// One value of a blob or binary column, of which any part can be read.
#[derive(Debug)]
pub struct Blob(Source);

#[derive(Debug)]
enum Source {
    Memory(Bytes),
    Pack {
        /// Holding a version keeps its files.
        base: Arc<Base>,
        /// For a pack of the table that this one is a shallow clone of.
        base_id: Option<u32>,
        uri: String,
        bytes: Range<u64>,
    },
}

impl Blob {
    /// `None` for a null.
    pub fn new(base: &Arc<Base>, cells: &ArrayRef, row: usize) -> Result<Option<Self>> {
        let Some(places) = cells.as_struct_opt().filter(|_| cells.is_valid(row)) else {
            return Ok(bytes_of(cells, row).map(|bytes| Self(Source::Memory(bytes))));
        };
        if let Some(bytes) = bytes_of(&places["data"], row) {
            return Ok(Some(Self(Source::Memory(bytes))));
        }
        let uri = places["uri"].as_string::<i32>().value(row).to_owned();
        if is_external(cells, row) {
            return Err(Error::Conflict(format!(
                "a blob is only a reference to {uri}, which memwal does not follow"
            )));
        }
        let ids = places["blob_id"].as_primitive::<UInt32Type>();
        let start = places["position"].as_primitive::<UInt64Type>().value(row);
        Ok(Some(Self(Source::Pack {
            base: base.clone(),
            base_id: ids.is_valid(row).then(|| ids.value(row)),
            uri,
            bytes: start..start.saturating_add(size_of_cell(places, row)),
        })))
    }

    /// Like [`Self::new`], but a reference to a file outside the table is empty.
    pub(super) fn unless_external(
        base: &Arc<Base>,
        cells: &ArrayRef,
        row: usize,
    ) -> Result<Option<Self>> {
        match is_external(cells, row) {
            true => Ok(Some(Self(Source::Memory(Bytes::new())))),
            false => Self::new(base, cells, row),
        }
    }

    /// The pack that it lies in, and where, if that pack is the table's own.
    pub(super) fn into_own_location(self) -> Option<(String, Range<u64>)> {
        match self.0 {
            Source::Pack {
                base_id: None,
                uri,
                bytes,
                ..
            } if !bytes.is_empty() => Some((uri, bytes)),
            _ => None,
        }
    }

    pub fn size(&self) -> u64 {
        match &self.0 {
            Source::Memory(bytes) => bytes.len() as u64,
            Source::Pack { bytes, .. } => bytes.end - bytes.start,
        }
    }

    /// `range` lies within the value.
    pub async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let (dataset, base_id, uri, start) = match &self.0 {
            _ if range.is_empty() => return Ok(Bytes::new()),
            Source::Memory(bytes) => {
                return Ok(bytes.slice(range.start as usize..range.end as usize));
            }
            Source::Pack {
                base,
                base_id,
                uri,
                bytes,
            } => (base.dataset(), *base_id, uri, bytes.start),
        };
        let root = match base_id.and_then(|id| dataset.manifest().base_paths.get(&id)) {
            Some(source) => source.extract_path(dataset.session().store_registry())?,
            None => dataset.data_dir().parent().unwrap_or_default(),
        };
        let (store, range) = (
            dataset.object_store(base_id).await?,
            start + range.start..start + range.end,
        );
        let merged = pack_path(&root, uri);
        // A merge and a collection can come between the first two attempts.
        for path in [
            Some(merged.clone()),
            unmerged_path(&root, uri),
            Some(merged.clone()),
        ]
        .iter()
        .flatten()
        {
            match store.inner.get_range(path, range.clone()).await {
                Err(object_store::Error::NotFound { .. }) => {}
                Ok(bytes) if bytes.len() as u64 != range.end - range.start => break,
                found => return Ok(found?),
            }
        }
        Err(Error::Storage(
            format!("blob file /{merged} is missing or cut short").into(),
        ))
    }
}

fn bytes_of(cells: &ArrayRef, row: usize) -> Option<Bytes> {
    let large = || cells.as_binary_opt::<i64>().map(|values| values.value(row));
    let small = || cells.as_binary_opt::<i32>().map(|values| values.value(row));
    let fixed = || {
        cells
            .as_fixed_size_binary_opt()
            .map(|values| values.value(row))
    };
    large()
        .or_else(small)
        .or_else(fixed)
        .filter(|_| cells.is_valid(row))
        .map(Bytes::copy_from_slice)
}
