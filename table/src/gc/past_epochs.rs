//! The state files of past sharding epochs. Another program can restore any stored version, and the table
//! then goes on from that version's state. So an epoch's files go with its last version.

use std::collections::HashSet;

use uuid::Uuid;

use crate::base::stored_settings;
use crate::ddl::reshard::carried_over_id;
use crate::{Base, Result, StateDir, Table};

/// The state that only some expired versions need.
#[derive(Debug, Default)]
pub struct PastStates(Vec<StateDir>);

impl PastStates {
    /// Call it before the `expired` versions are deleted. It reads versions only if an earlier epoch has left files.
    pub async fn find(
        table: &Table,
        expired: &HashSet<u64>,
        stored: impl Iterator<Item = u64>,
    ) -> Result<Self> {
        let (latest, mut candidates) = (table.base(), Vec::new());
        if latest.settings().sharding_epoch.is_none() {
            return Ok(Self::default());
        }
        let current = with_carried_over(latest.settings().state_id());
        for shard in table.shards() {
            for state in shard.all_states().await? {
                if !state.is_among(&current) && !state.list().await?.is_empty() {
                    candidates.push(state);
                }
            }
        }
        // The state of an epoch that is about to begin is in no version yet, and must stay.
        let mut past = Vec::new();
        for &version in expired {
            if candidates.is_empty() {
                break;
            }
            let gone = ids_of(&latest, version).await?;
            past.extend(candidates.extract_if(.., |state| state.is_among(&gone)));
        }
        for version in stored.filter(|version| !expired.contains(version)) {
            if past.is_empty() {
                break;
            }
            let kept = ids_of(&latest, version).await?;
            past.retain(|state| !state.is_among(&kept));
        }
        Ok(Self(past))
    }

    /// Call it once those versions are gone. Remembered deletes expire by their own rule.
    pub async fn delete(self, table: &Table) -> Result<()> {
        for state in self.0 {
            // This fails if one of them was restored meanwhile.
            table.refresh().await?;
            state.delete_states().await?;
        }
        Ok(())
    }
}

async fn ids_of(latest: &Base, version: u64) -> Result<Vec<Uuid>> {
    let settings = stored_settings(&latest.dataset().checkout_version(version).await?)?;
    Ok(settings
        .map(|settings| with_carried_over(settings.state_id()))
        .unwrap_or_default())
}

fn with_carried_over(state_id: Uuid) -> Vec<Uuid> {
    vec![state_id, carried_over_id(state_id)]
}
