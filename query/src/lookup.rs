//! Reads by key, which need no query plan.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use futures::{StreamExt, TryStreamExt, stream};
use memwal_table::snapshot::{At, Columns, FETCH_ROWS, Location, Snapshot, TableReader};

use crate::{Error, Result, Rows};

/// The rows of those `keys` that have one, in their order. The batch has the key's columns.
pub async fn lookup(
    reader: &TableReader,
    keys: &RecordBatch,
    columns: Option<&[String]>,
    at: At,
) -> Result<Rows> {
    let (snapshot, locations) = reader.locate_at(keys, at).await?;
    let columns = Columns::named(&snapshot.base, columns)?;
    let schema = columns.plain.clone();
    let batches = fetch_all(snapshot.into(), columns, locations).map_ok(|(_, batch)| batch);
    Ok(Rows::new(schema, batches))
}

/// The rows at `locations`, a batch at a time, each with the index of its first row.
pub(crate) fn fetch_all(
    snapshot: Arc<Snapshot>,
    columns: Columns,
    locations: Vec<Location>,
) -> impl futures::Stream<Item = Result<(usize, RecordBatch)>> + Send + 'static {
    let mut batches: Vec<Range<usize>> = Vec::new();
    let mut seen = HashSet::new();
    for (index, location) in locations.iter().enumerate() {
        // A large row that is asked for again and again must not be copied into one batch.
        match (batches.last_mut(), seen.insert(*location)) {
            (Some(batch), true) if batch.len() < FETCH_ROWS => batch.end += 1,
            _ => {
                batches.push(index..index + 1);
                seen = HashSet::from([*location]);
            }
        }
    }
    let shared = Arc::new((snapshot, columns, locations));
    let fetched = stream::iter(batches).then(move |batch| {
        let shared = shared.clone();
        async move {
            let (snapshot, columns, locations) = &*shared;
            let stored = snapshot.fetch(&columns.stored, &locations[batch]).await?;
            Result::Ok(
                columns
                    .to_plain(&snapshot.base, stored)
                    .map_err(Error::from),
            )
        }
    });
    let mut end = 0;
    fetched.try_flatten().map_ok(move |rows: RecordBatch| {
        let first = end;
        end += rows.num_rows();
        (first, rows)
    })
}
