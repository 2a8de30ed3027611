//! The rows that a search may return: those of a snapshot that pass its filter.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::{Float32Type, UInt64Type};
use datafusion::physical_plan::PhysicalExpr;
use datafusion::prelude::Expr;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use lance::dataset::rowids::load_row_id_sequence;
use lance::dataset::scanner::{RowAddrMask, RowAddrTreeMap, Scanner};
use lance_core::ROW_ADDR;
use lance_datafusion::planner::Planner;
use memwal_table::snapshot::{Columns, Extent, Level, Location, Snapshot};
use memwal_table::{RowAddress, deleted_rows};
use roaring::RoaringTreemap;

use super::ranking::Best;
use crate::error::invalid;
use crate::worker::Workers;
use crate::{Result, filter, row_ids, stored_form};

pub(crate) struct Scope<'a> {
    pub(super) snapshot: &'a Snapshot,
    filter: Option<Expr>,
    /// The snapshot's mask, by `_rowid`.
    masked_ids: RoaringTreemap,
}

/// Live rows of one column.
pub(super) struct Values {
    pub(super) locations: Vec<Location>,
    pub(super) values: ArrayRef,
    passes: Option<BooleanArray>,
}

impl Values {
    pub(super) fn passes(&self, row: usize) -> bool {
        use arrow::array::Array;
        self.passes
            .as_ref()
            .is_none_or(|passes| passes.is_valid(row) && passes.value(row))
    }
}

impl<'a> Scope<'a> {
    pub(crate) async fn new(
        workers: &Arc<Workers>,
        snapshot: &'a Snapshot,
        filter: Option<&str>,
    ) -> Result<Self> {
        let filter = match filter {
            Some(text) => {
                let columns = row_ids::filter_columns(&snapshot.base, text)?;
                Some(filter::plan(workers, text, &columns).await?)
            }
            None => None,
        };
        let dataset = snapshot.base.dataset();
        let mut masked_ids = snapshot.masked.clone();
        if snapshot.base.has_stable_row_ids() {
            masked_ids.clear();
            for (id, offsets) in snapshot.masked.bitmaps() {
                let Some(fragment) = dataset.get_fragment(id as usize) else {
                    continue;
                };
                // A deleted row shares its id with its successor, which has a mask of its own.
                let offsets = offsets - deleted_rows(&fragment).await?;
                let ids = load_row_id_sequence(dataset, fragment.metadata()).await?;
                masked_ids.extend(ids.select(offsets.iter().map(|offset| offset as usize)));
            }
        }
        Ok(Self {
            snapshot,
            filter,
            masked_ids,
        })
    }

    /// A scanner of the base table that gives addresses, with the mask and the filter before top-k.
    pub(crate) fn scanner(&self) -> Result<Scanner> {
        let mut scanner = self.snapshot.base.dataset().scan();
        scanner.empty_project()?.with_row_address().prefilter(true);
        if let Some(filter) = &self.filter {
            let plain = Columns::all(&self.snapshot.base)?.plain;
            scanner.filter_expr(stored_form::for_scanner(filter.clone(), &plain)?);
        }
        if !self.masked_ids.is_empty() {
            let blocked = RowAddrTreeMap::from(self.masked_ids.clone());
            scanner.with_row_id_prefilter(RowAddrMask::from_block(blocked));
        }
        Ok(scanner)
    }

    pub(super) fn layers(&self) -> impl Iterator<Item = Level> + use<> {
        (0..self.snapshot.layers.len()).map(Level::Layer)
    }

    pub(super) async fn scan(
        &self,
        level: Level,
        column: &str,
    ) -> Result<BoxStream<'static, Result<Values>>> {
        let extent = match level {
            Level::Layer(index) => self.snapshot.layers[index].extent.clone(),
            Level::Fragment(id) => {
                let mut masks = self.snapshot.masked.bitmaps();
                let masked = masks.find(|(fragment, _)| u64::from(*fragment) == id);
                let mut dead = masked.map(|(_, rows)| rows.clone()).unwrap_or_default();
                if let Some(fragment) = self.snapshot.base.dataset().get_fragment(id as usize) {
                    dead |= deleted_rows(&fragment).await?;
                }
                Extent {
                    rows: u32::MAX,
                    dead,
                }
            }
        };
        let (columns, condition) = self.prepare(&[column.into()])?;
        let source = self.snapshot.source(level)?;
        let chunks = source.scan(columns.stored, extent);
        let values = chunks.map(move |chunk| {
            let chunk = chunk?;
            let batch = &chunk.batch;
            let locations = chunk.offsets().map(|offset| Location(level, offset));
            let passes = condition.as_ref().map(|filter| evaluate(filter, batch));
            Ok(Values {
                locations: locations.collect(),
                passes: passes.transpose()?,
                values: batch.column(0).clone(),
            })
        });
        Ok(values
            .try_filter(|values| std::future::ready(!values.locations.is_empty()))
            .boxed())
    }

    /// `names` and the filter's columns, with the filter over those.
    fn prepare(&self, names: &[String]) -> Result<(Columns, Option<Arc<dyn PhysicalExpr>>)> {
        let base = &self.snapshot.base;
        let Some(condition) = &self.filter else {
            return Ok((Columns::named(base, Some(names))?, None));
        };
        let plan = || {
            let used = condition.column_refs();
            let mut names = names.to_vec();
            names.extend(used.into_iter().map(|column| column.name.clone()));
            let columns = Columns::named(base, Some(&names))?;
            let condition = Planner::new(columns.stored.clone()).create_physical_expr(condition)?;
            Ok((columns, Some(condition)))
        };
        plan().map_err(filter::blame)
    }
}

fn evaluate(condition: &Arc<dyn PhysicalExpr>, batch: &RecordBatch) -> Result<BooleanArray> {
    let outcome = condition.evaluate(batch)?.into_array(batch.num_rows())?;
    let passes = outcome.as_boolean_opt().cloned();
    passes.ok_or_else(|| invalid("`filter` must be a condition"))
}

/// Runs a search on [`Scope::scanner`], and offers what it finds with the values of the column `measure`.
pub(super) async fn offer_found(scanner: &Scanner, measure: &str, best: &mut Best) -> Result<()> {
    let found = scanner.try_into_batch().await?;
    // Lance leaves the column out if it has no index to search.
    let measures = found.column_by_name(measure).into_iter();
    let measures = measures.flat_map(|column| column.as_primitive::<Float32Type>());
    for (location, measure) in locations(&found).zip(measures) {
        best.offer(location, measure.unwrap_or(f32::NAN));
    }
    Ok(())
}

/// Where the rows are that [`Scope::scanner`] gave.
pub(crate) fn locations(found: &RecordBatch) -> impl Iterator<Item = Location> + '_ {
    let addresses = found[ROW_ADDR].as_primitive::<UInt64Type>().values();
    addresses
        .iter()
        .map(|address| RowAddress::from(*address).into())
}
