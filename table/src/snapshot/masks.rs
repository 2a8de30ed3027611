//! Masks: the rows of each level that a newer level replaces or deletes.
//!
//! Finding them takes a lookup for each row above the base table, so a shard's masks are kept from one
//! read to the next. While its layers and the base table stay the same, only new rows are looked up.

use std::any::Any;
use std::iter::zip;
use std::sync::Weak;

use memwal_memtable::Keys;
use roaring::{RoaringBitmap, RoaringTreemap};

use super::Extent;
use super::error::Result;
use super::layer::Layer;
use super::reader::Levels;
use crate::{Base, KeyIndex, Probe};

#[derive(Clone, Debug, Default)]
pub(crate) struct ShardMasks {
    base_version: u64,
    identities: Vec<Weak<dyn Any + Send + Sync>>,
    /// For each layer, oldest first: its extent, and its rows that a newer layer replaces.
    layers: Vec<(Extent, RoaringBitmap)>,
    /// The addresses of the base table's rows that this shard's layers replace or delete.
    pub(crate) base: RoaringTreemap,
}

impl ShardMasks {
    /// Each layer's extent, with all its masked rows among the dead.
    pub(crate) fn extents(&self) -> impl Iterator<Item = Extent> + '_ {
        self.layers.iter().map(|(extent, replaced)| Extent {
            rows: extent.rows,
            dead: &extent.dead | replaced,
        })
    }

    /// Brings the layers' masks up to date. Returns the keys that the base table's mask still lacks.
    fn follow(&mut self, base: &Base, layers: &[Layer]) -> Vec<Keys> {
        let identities: Vec<_> = layers.iter().map(Layer::identity).collect();
        let is_prefix = self.identities.len() <= identities.len()
            && zip(&self.identities, &identities).all(|(old, new)| old.ptr_eq(new));
        if self.base_version != base.version() || !is_prefix {
            *self = Self {
                base_version: base.version(),
                ..Self::default()
            };
        }
        self.identities = identities;
        self.layers.resize_with(layers.len(), Default::default);

        let mut new_keys = Vec::new();
        for (position, layer) in layers.iter().enumerate() {
            let keys;
            (self.layers[position].0, keys) = layer.extent(self.layers[position].0.rows);
            for (older, (_, replaced)) in layers[..position].iter().zip(&mut self.layers) {
                for run in &keys {
                    older.find_all(run, 0..run.rows(), |_, offset, _| {
                        replaced.insert(offset);
                    });
                }
            }
            new_keys.extend(keys);
        }
        new_keys
    }
}

/// The masks for `levels`, from those of an earlier read. `None` if a merge has come in between.
pub(crate) async fn update(
    mut masks: Vec<ShardMasks>,
    levels: &Levels,
    index: &KeyIndex,
) -> Result<Option<Vec<ShardMasks>>> {
    masks.resize_with(levels.layers.len(), Default::default);
    let shards = masks.iter_mut().zip(&levels.layers);
    let new_keys: Vec<_> = shards
        .map(|(masks, layers)| masks.follow(&levels.base, layers))
        .collect();
    let (mut probes, mut shard_of_probe) = (Vec::new(), Vec::new());
    for (shard, runs) in new_keys.iter().enumerate() {
        probes.extend(runs.iter().map(Probe::all));
        shard_of_probe.resize(probes.len(), shard);
    }
    if probes.is_empty() {
        return Ok(Some(masks));
    }
    let Some(hits) = index.find(&levels.base, &probes).await? else {
        return Ok(None);
    };
    let mut replaced = vec![Vec::<u64>::new(); masks.len()];
    for hit in hits {
        replaced[shard_of_probe[hit.probe]].push(hit.address.into());
    }
    for (masks, mut addresses) in masks.iter_mut().zip(replaced) {
        addresses.sort_unstable();
        masks.base.extend(addresses);
    }
    Ok(Some(masks))
}
