//! Giving a key to a table that [awaits one](memwal_schema::Settings::awaits_key).
//!
//! The shards then log rows differently, so this begins a new sharding epoch, as a resharding does.

use futures::TryStreamExt;
use memwal_memtable::Keys;
use memwal_schema::validate;
use uuid::Uuid;
use xxhash_rust::xxh3::xxh3_128;

use super::alter::settings_update;
use super::reshard::begin_sharding_epoch;
use crate::fragment::rows::scan_rows_of;
use crate::{AddressedRows, Base, Error, Result, Table};

/// The search for a repeated key holds about this many hashes, and reads a larger table in passes.
const KEYS_PER_PASS: usize = 4 << 20;

/// Fails unless these columns can become the key, as far as that can be told without reading rows.
pub fn check_key_columns(base: &Base, key: &[String]) -> Result<()> {
    if !base.settings().awaits_key {
        return Err(Error::Conflict("its key cannot change".into()));
    }
    // With several shards, the retry of a request from before the switch would be routed to other shards.
    if base.settings().shards > 1 {
        return Err(Error::Conflict(
            "it can be given a key only while it has one shard".into(),
        ));
    }
    let settings = base.settings().keyed(key, Uuid::nil())?;
    Ok(validate(base.layout().columns(), &settings)?)
}

/// Like [`check_key_columns`], and also fails if any row has a null or a duplicate key.
pub async fn check_key(base: &Base, key: &[String]) -> Result<()> {
    check_key_columns(base, key)?;
    let passes = base.rows().div_ceil(KEYS_PER_PASS) as u128;
    for pass in 0..passes {
        let mut hashes = key_hashes(base, key, |hash| hash % passes == pass).await?;
        hashes.sort_unstable();
        if hashes.windows(2).any(|pair| pair[0] == pair[1]) {
            return Err(unfit(key, "several rows have the same value"));
        }
    }
    Ok(())
}

async fn key_hashes(
    base: &Base,
    key: &[String],
    is_wanted: impl Fn(u128) -> bool,
) -> Result<Vec<u128>> {
    let (mut batches, mut hashes) = (scan_rows_of(base, key), Vec::new());
    while let Some(AddressedRows { batch, .. }) = batches.try_next().await? {
        if batch.columns().iter().any(|column| column.null_count() > 0) {
            return Err(unfit(key, "a row has no value"));
        }
        let tuples = Keys::tuples(batch.columns())?;
        let all = tuples.iter().flatten().map(xxh3_128);
        hashes.extend(all.filter(|hash| is_wanted(*hash)));
    }
    Ok(hashes)
}

/// Like [`super::reshard()`], for a key that has passed [`check_key`]. The schema stays as it is.
pub async fn set_key(table: &Table, key: &[String], carried_over: Vec<u8>) -> Result<()> {
    let shards = table.refresh().await?.settings().shards;
    let switch =
        |base: &Base, sharding_epoch| settings_update(&base.settings().keyed(key, sharding_epoch)?);
    begin_sharding_epoch(table, shards, carried_over, None, switch).await
}

fn unfit(key: &[String], problem: &str) -> Error {
    Error::Conflict(format!("{key:?} cannot become its key: {problem}"))
}
