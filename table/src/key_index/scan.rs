//! Finds rows by key in the fragments that are not indexed yet.

use std::collections::HashMap;
use std::iter::successors;

use futures::TryStreamExt;
use memwal_memtable::{KeyMap, RowRef};

use super::source::KeySource;
use super::{Hit, Probe};
use crate::fragment::keys::stream_keys;
use crate::{Base, Result, RowAddress, deleted_rows};

pub(super) async fn find(
    base: &Base,
    sources: &[KeySource],
    probes: &[Probe<'_>],
) -> Result<Vec<Hit>> {
    let (mut wanted, mut hits) = (KeyMap::default(), Vec::new());
    if sources.is_empty() {
        return Ok(hits);
    }
    // The map has each key once, since many rows of one key would make inserts quadratic.
    let mut earlier_of_same_key = HashMap::new();
    for Probe { keys, rows } in probes {
        let run = wanted.add_run((*keys).clone());
        for row in rows {
            if let Some(earlier) = wanted.replace(RowRef { run, row }) {
                earlier_of_same_key.insert((run, row), earlier);
            }
        }
    }
    let earlier = |at: &RowRef| earlier_of_same_key.get(&(at.run, at.row)).copied();
    for source in sources {
        let fragment = source.open(base)?;
        let (mut batches, deleted) = tokio::try_join!(
            stream_keys(&fragment, base.layout()),
            deleted_rows(&fragment)
        )?;
        let mut first = 0;
        while let Some(stored) = batches.try_next().await? {
            wanted.find_all(&stored.keys, stored.rows(), |row, at| {
                let (fragment, offset) = (source.fragment, first + row);
                if !deleted.contains(offset) {
                    hits.extend(successors(Some(at), earlier).map(|at| Hit {
                        probe: at.run.index(),
                        row: at.row,
                        address: RowAddress { fragment, offset },
                    }));
                }
            });
            first += stored.keys.rows();
        }
    }
    Ok(hits)
}
