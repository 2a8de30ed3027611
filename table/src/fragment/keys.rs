//! Reading the keys of a fragment's rows, deleted ones too.

use arrow::array::{Array, ArrayRef, RecordBatch, make_array};
use futures::StreamExt;
use futures::stream::BoxStream;
use lance::dataset::fragment::FileFragment;
use memwal_memtable::Keys;
use roaring::RoaringBitmap;

use super::file::{read_columns, read_physical_rows};
use crate::{Layout, Result};

/// The keys of consecutive rows.
#[derive(Clone, Debug)]
pub(crate) struct StoredKeys {
    pub(crate) keys: Keys,
    /// The rows with a null in a key column, whose place in `keys` means nothing. Another program may have
    /// written them, or deleted them before the table got its key.
    pub(crate) keyless: RoaringBitmap,
}

impl StoredKeys {
    fn new(mut columns: Vec<ArrayRef>) -> Result<Self> {
        let mut keyless = RoaringBitmap::new();
        for column in &mut columns {
            if let Some(nulls) = column.nulls().filter(|nulls| nulls.null_count() > 0) {
                keyless.extend((!nulls.inner()).set_indices_u32());
                *column = make_array(column.to_data().into_builder().nulls(None).build()?);
            }
        }
        let keys = Keys::new(&columns)?;
        Ok(Self { keys, keyless })
    }

    /// The rows that have a key.
    pub(crate) fn rows(&self) -> impl Iterator<Item = u32> {
        (0..self.keys.rows()).filter(|row| !self.keyless.contains(*row))
    }
}

impl From<Keys> for StoredKeys {
    fn from(keys: Keys) -> Self {
        let keyless = RoaringBitmap::new();
        Self { keys, keyless }
    }
}

pub(crate) async fn read_keys(fragment: &FileFragment, layout: &Layout) -> Result<StoredKeys> {
    let fields = layout.key().fields().iter();
    let names: Vec<_> = fields.map(|field| field.name().as_str()).collect();
    StoredKeys::new(read_columns(fragment, &names).await?)
}

/// Like [`read_keys`], a batch at a time.
pub(crate) async fn stream_keys(
    fragment: &FileFragment,
    layout: &Layout,
) -> Result<BoxStream<'static, Result<StoredKeys>>> {
    let (key, mut columns) = (layout.key().clone(), fragment.schema().clone());
    columns
        .fields
        .retain(|field| key.field_with_name(&field.name).is_ok());
    let to_keys = move |batch: Result<RecordBatch>| {
        let (batch, mut in_key_order) = (batch?, Vec::new());
        for field in key.fields() {
            in_key_order.push(
                batch
                    .column(batch.schema_ref().index_of(field.name())?)
                    .clone(),
            );
        }
        StoredKeys::new(in_key_order)
    };
    Ok(read_physical_rows(fragment, &columns)
        .await?
        .map(to_keys)
        .boxed())
}
