//! Deletes from a table without a key. The log cannot name such a row, so it is deleted in the base table.

use std::sync::Arc;

use memwal_storage::TableName;
use memwal_table::snapshot::{Error as ReadError, TableReader};
use memwal_table::{Error as TableError, delete_addresses};
use roaring::RoaringTreemap;

use crate::{Engine, Error};

/// Each further attempt means that a compaction has moved the rows.
const MAX_ATTEMPTS: usize = 8;

/// Syncs the table, and deletes the rows at the addresses that `find` returns. Returns how many were live.
pub async fn delete_by_address<Found, E, Failure>(
    engine: &Engine,
    name: &TableName,
    find: impl Fn(Arc<TableReader>) -> Found,
) -> Result<u64, Failure>
where
    Found: Future<Output = Result<RoaringTreemap, E>>,
    Failure: From<E> + From<Error> + From<ReadError>,
{
    for _ in 0..MAX_ATTEMPTS {
        engine.sync(name).await?;
        let reader = engine.reader(name, None).await?;
        let addresses = find(reader.clone()).await?;
        match delete_addresses(reader.table(), &addresses).await {
            Err(TableError::CommitLost | TableError::Resharded) => {}
            outcome => return Ok(outcome.map_err(Error::from)?),
        }
    }
    Err(Error::from(TableError::CommitLost).into())
}
