//! Deletes the rows that are due to expire from the base table.

use memwal_table::{Base, Result, Table, delete_addresses};
use roaring::RoaringTreemap;

/// `due` has addresses in `base`.
pub async fn delete_expired(table: &Table, base: &Base, due: &RoaringTreemap) -> Result<()> {
    if !due.is_empty() {
        let rows = delete_addresses(table, base, due).await?;
        metrics::counter!("memwal_expired_rows_total", "table" => table.name().to_string())
            .increment(rows);
    }
    Ok(())
}
