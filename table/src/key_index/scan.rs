//! Finds rows by key where the index does not fit in memory.

use futures::TryStreamExt;
use memwal_memtable::{Key, Keys};

use crate::fragment::rows::scan_columns;
use crate::{Base, Result, RowAddress, conform};

/// Visits the key of every live row.
pub async fn scan_keys(base: &Base, mut visit: impl FnMut(Key<'_>, RowAddress)) -> Result<()> {
    let mut batches = scan_columns(base, &base.settings().key);
    while let Some(rows) = batches.try_next().await? {
        let keys = Keys::new(conform(&rows.batch, base.layout().key())?.columns())?;
        let fragment = rows.fragment;
        for (row, offset) in (0..).zip(rows.offsets) {
            visit(keys.get(row), RowAddress { fragment, offset });
        }
    }
    Ok(())
}
