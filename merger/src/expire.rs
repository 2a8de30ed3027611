//! Deletes the rows that are due to expire from the base table.

use memwal_table::{Base, ExpiryStep, Result, Table, delete_as_step};
use roaring::RoaringTreemap;

/// `due` has addresses in `base`. Only a table with a sequence column needs a `step`.
pub async fn delete_expired(
    table: &Table,
    base: &Base,
    due: &RoaringTreemap,
    step: Option<ExpiryStep>,
) -> Result<()> {
    if !due.is_empty() {
        let rows = delete_as_step(table, base, due, step).await?;
        metrics::counter!("memwal_expired_rows_total", "table" => table.name().to_string())
            .increment(rows);
    }
    Ok(())
}
