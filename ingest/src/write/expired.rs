//! Has the shards remember the sequences of due rows, as they would those of deletes, so that a late write
//! cannot bring back an earlier row.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::{filter_record_batch, is_not_null};
use futures::{StreamExt, stream};
use memwal_table::snapshot::{Columns, Location, Snapshot};
use memwal_table::{Base, Error as TableError, ExpiryNumber, RowAddress, conform, to_deletes};
use roaring::RoaringTreemap;

use super::admit::admit_and_reserve;
use super::route::{split_request, write_parts};
use crate::shard_writer::Origin;
use crate::{Catalog, Entered, LiveTable, Reservation, Result};

const KEYS_AT_ONCE: usize = 8192;

/// `due` has addresses in `base`. Returns once the sequences are durable.
pub(crate) async fn remember_sequences(
    catalog: &Catalog,
    table: &Arc<LiveTable>,
    base: &Arc<Base>,
    due: &RoaringTreemap,
    step: ExpiryNumber,
) -> Result<()> {
    let key = Columns::named(base, Some(&base.settings().key)).map_err(TableError::from)?;
    let merged = Snapshot::of_base(base.clone());
    let mut chunks = stream::iter(due)
        .map(RowAddress::from)
        .map(Location::from)
        .chunks(KEYS_AT_ONCE);
    while let Some(locations) = chunks.next().await {
        let keys = merged
            .fetch(&key.stored, &locations)
            .await
            .map_err(TableError::from)?;
        let table = Entered::new(catalog, table.clone()).await?;
        let base = table.base();
        let deletes = to_deletes(&base, &conform(&without_nulls(keys)?, base.layout().key())?)?;
        let (parts, _) = split_request(&table, &base, vec![deletes], None)?;
        let mut memory = Reservation::default();
        admit_and_reserve(catalog, &table, parts.iter(), &mut memory, 0).await?;
        write_parts(catalog, &table, parts, Origin::Expiry(step), memory).await?;
    }
    Ok(())
}

/// Another program may have written rows with a null in their key.
fn without_nulls(mut keys: RecordBatch) -> Result<RecordBatch> {
    for index in 0..keys.num_columns() {
        keys = filter_record_batch(&keys, &is_not_null(keys.column(index))?)?;
    }
    Ok(keys)
}
