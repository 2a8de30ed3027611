//! Finds rows by key where the index does not fit in memory.

use memwal_memtable::Key;

use crate::fragment::file::read_keys;
use crate::{Base, Result, RowAddress, deleted_rows};

/// Visits the key of every live row. It holds one fragment's keys at a time.
pub async fn scan_keys(base: &Base, mut visit: impl FnMut(Key<'_>, RowAddress)) -> Result<()> {
    for fragment in base.dataset().get_fragments() {
        let (keys, deleted) =
            tokio::try_join!(read_keys(&fragment, base.layout()), deleted_rows(&fragment))?;
        let fragment = fragment.metadata().id;
        for offset in (0..keys.rows()).filter(|offset| !deleted.contains(*offset)) {
            visit(keys.get(offset), RowAddress { fragment, offset });
        }
    }
    Ok(())
}
