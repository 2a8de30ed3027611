//! Reading the base table's rows by address, which needs no key.

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use lance::dataset::fragment::FileFragment;
use lance_core::datatypes::Schema as LanceSchema;

use super::file::read_physical_rows;
use crate::{Base, Error, Result, deleted_rows};

/// A row of the base table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowAddress {
    pub fragment: u64,
    pub offset: u32,
}

impl From<u64> for RowAddress {
    fn from(packed: u64) -> Self {
        Self {
            fragment: packed >> 32,
            offset: packed as u32,
        }
    }
}

impl From<RowAddress> for u64 {
    fn from(address: RowAddress) -> Self {
        address.fragment << 32 | Self::from(address.offset)
    }
}

/// Live rows of one fragment.
#[derive(Debug)]
pub struct AddressedRows {
    pub fragment: u64,
    pub offsets: Vec<u32>,
    pub batch: RecordBatch,
}

/// All rows in storage order. The files stay for as long as `base` does.
pub fn scan_rows(base: &Base) -> BoxStream<'_, Result<AddressedRows>> {
    scan(base, base.dataset().schema().clone())
}

/// Like [`scan_rows`], for these columns only. They come in the table's order.
pub fn scan_rows_of<'a>(base: &'a Base, names: &[String]) -> BoxStream<'a, Result<AddressedRows>> {
    let mut columns = base.dataset().schema().clone();
    columns.fields.retain(|field| names.contains(&field.name));
    scan(base, columns)
}

fn scan(base: &Base, columns: LanceSchema) -> BoxStream<'_, Result<AddressedRows>> {
    stream::iter(base.dataset().get_fragments())
        .then(move |fragment| scan_fragment(fragment, columns.clone()))
        .try_flatten()
        .boxed()
}

async fn scan_fragment(
    fragment: FileFragment,
    columns: LanceSchema,
) -> Result<BoxStream<'static, Result<AddressedRows>>> {
    let (id, deleted) = (fragment.metadata().id, deleted_rows(&fragment).await?);
    let mut end = 0;
    let live_rows = move |batch: Result<RecordBatch>| {
        let batch = batch?;
        let range = end..end + batch.num_rows() as u32;
        end = range.end;
        let is_live: BooleanArray = range
            .clone()
            .map(|offset| !deleted.contains(offset))
            .collect();
        let offsets = range.filter(|offset| !deleted.contains(*offset)).collect();
        Ok(AddressedRows {
            fragment: id,
            offsets,
            batch: filter_record_batch(&batch, &is_live)?,
        })
    };
    let batches = read_physical_rows(&fragment, &columns).await?;
    Ok(batches.map(live_rows).boxed())
}

/// The fragment that a row address names. If it is gone, the rows have moved and must be found again.
pub(crate) fn planned_fragment(base: &Base, id: u64) -> Result<FileFragment> {
    let fragment = base.dataset().get_fragment(id as usize);
    fragment.ok_or(Error::CommitLost)
}
