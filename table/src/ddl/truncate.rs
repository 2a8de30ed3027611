//! Deleting all of a table's rows in one commit. Its columns, indexes and earlier versions stay.

use lance::dataset::transaction::Operation;

use super::reshard::begin_sharding_epoch;
use crate::commit::Commit;
use crate::{Base, Result, Table};

/// Like [`super::reshard()`], with as many shards as before.
pub async fn truncate(table: &Table, carried_over: Vec<u8>) -> Result<()> {
    let shards = table.base().settings().shards;
    let switch = |base: &Base, sharding_epoch| {
        let fragments = base.dataset().fragments().iter();
        let delete = Operation::Delete {
            updated_fragments: Vec::new(),
            deleted_fragment_ids: fragments.map(|fragment| fragment.id).collect(),
            predicate: "true".into(),
        };
        Commit::from(delete).with_settings(&base.settings().resharded(shards, sharding_epoch)?)
    };
    begin_sharding_epoch(table, shards, carried_over, None, switch).await
}
