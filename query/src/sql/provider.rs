//! A snapshot as DataFusion's table: Lance's own plan for the base table, united with the layers.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray, BooleanBufferBuilder, RecordBatch};
use arrow::datatypes::{DataType, Fields, SchemaRef, UInt64Type};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::error::Result as SqlResult;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{
    ColumnarValue, Expr, Operator, TableProviderFilterPushDown, TableType, Volatility, create_udf,
};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use datafusion::physical_plan::union::UnionExec;
use datafusion::prelude::ident;
use lance_core::ROW_ADDR;
use memwal_schema::{contains, is_blob_bytes};
use memwal_table::snapshot::{Columns, Snapshot, scanner_of};
use memwal_table::{Base, Router, RowAddress};
use roaring::RoaringTreemap;

use super::partitions::{Fetched, Layers};
use crate::{Error, Result, stored_form};

const READ_AHEAD_BYTES: u64 = 32 << 20;
const BATCH_BYTES: u64 = 4 << 20;

#[derive(Debug)]
pub(crate) struct SnapshotTable {
    snapshot: Arc<Snapshot>,
    schema: SchemaRef,
}

impl SnapshotTable {
    pub(crate) fn new(snapshot: Snapshot) -> Result<Self> {
        Ok(Self {
            schema: Columns::all(&snapshot.base)?.plain,
            snapshot: snapshot.into(),
        })
    }

    /// Counts replaced rows and deletes too.
    pub(crate) fn rows(&self) -> usize {
        let layers = self.snapshot.layers.iter();
        let layer_rows: usize = layers.map(|layer| layer.extent.rows as usize).sum();
        self.snapshot.base.rows() + layer_rows
    }

    fn suits_stored_form(&self, filter: &Expr) -> bool {
        let mut used = filter.column_refs().into_iter();
        !used.any(|column| {
            self.schema
                .field_with_name(&column.name)
                .is_ok_and(stored_form::differs)
        })
    }

    /// Lance finds the rows, and their blobs are loaded only as the plan is read.
    async fn fetching_plan(
        &self,
        session: &dyn Session,
        columns: &Columns,
        filter: Option<Expr>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let addresses = self.lance_plan(session, &[], filter).await?;
        let partitions = 0..addresses.properties().partitioning.partition_count();
        streaming(
            columns,
            partitions.map(|partition| Fetched {
                snapshot: self.snapshot.clone(),
                addresses: addresses.clone(),
                partition,
                columns: columns.clone(),
            }),
        )
    }

    async fn base_plan(
        &self,
        session: &dyn Session,
        plain: &Fields,
        filter: Option<Expr>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let names: Vec<_> = plain.iter().map(|field| field.name().clone()).collect();
        let plan = self.lance_plan(session, &names, filter).await?;
        let (scanned, mut columns) = (DFSchema::try_from(plan.schema())?, Vec::new());
        for field in plain {
            let column =
                session.create_physical_expr(stored_form::plain_column(field), &scanned)?;
            columns.push((column, field.name().clone()));
        }
        Ok(Arc::new(ProjectionExec::try_new(columns, plan)?))
    }

    /// The live rows of the base table. With no `names`, it gives their addresses.
    async fn lance_plan(
        &self,
        session: &dyn Session,
        names: &[String],
        filter: Option<Expr>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let mut scanner = scanner_of(&self.snapshot.base, names)?;
        scanner
            .io_buffer_size(READ_AHEAD_BYTES)
            .batch_size_bytes(BATCH_BYTES);
        let has_mask = !self.snapshot.masked.is_empty();
        if has_mask || names.is_empty() {
            scanner.with_row_address();
        }
        // DataFusion applies the filter again, so one that Lance cannot plan only loses the pushdown.
        let filtered = match filter {
            Some(filter) => scanner.clone().filter_expr(filter).create_plan().await.ok(),
            None => None,
        };
        let mut plan = match filtered {
            Some(plan) => plan,
            None => scanner.create_plan().await?,
        };
        // Lance's own mask would keep it from using a scalar index for the filter.
        if has_mask {
            let schema = DFSchema::try_from(plan.schema())?;
            let is_live = session.create_physical_expr(self.is_unmasked(), &schema)?;
            plan = Arc::new(FilterExec::try_new(is_live, plan)?);
        }
        Ok(plan)
    }

    fn is_unmasked(&self) -> Expr {
        let snapshot = self.snapshot.clone();
        let check = move |arguments: &[ColumnarValue]| {
            let addresses = arguments[0].to_array(1)?;
            let addresses = addresses.as_primitive::<UInt64Type>().values();
            let is_live = unmasked(&snapshot.masked, addresses);
            Ok(ColumnarValue::Array(Arc::new(is_live)))
        };
        let function = create_udf(
            "is_not_replaced",
            vec![DataType::UInt64],
            DataType::Boolean,
            Volatility::Volatile,
            Arc::new(check),
        );
        function.call(vec![ident(ROW_ADDR)])
    }
}

fn streaming(
    columns: &Columns,
    partitions: impl Iterator<Item = impl PartitionStream + 'static>,
) -> Result<Arc<dyn ExecutionPlan>> {
    let partitions = partitions
        .map(|partition| Arc::new(partition) as _)
        .collect();
    Ok(Arc::new(StreamingTableExec::try_new(
        columns.plain.clone(),
        partitions,
        None,
        [],
        false,
        None,
    )?))
}

/// A scan gives ascending runs of addresses, which are walked in step with the mask.
fn unmasked(masked: &RoaringTreemap, addresses: &[u64]) -> BooleanArray {
    let mut is_live = BooleanBufferBuilder::new(addresses.len());
    is_live.append_n(addresses.len(), true);
    let mut start = 0;
    for run in addresses.chunk_by(|one, next| one < next && one >> 32 == next >> 32) {
        let first = RowAddress::from(run[0]);
        let last = RowAddress::from(run[run.len() - 1]);
        let dead = masked
            .bitmaps()
            .find(|(fragment, _)| u64::from(*fragment) == first.fragment);
        match dead {
            // A selective filter leaves fewer rows than there are masked ones between them.
            Some((_, dead))
                if dead.range_cardinality(first.offset..=last.offset) > 4 * run.len() as u64 =>
            {
                for (row, address) in run.iter().enumerate() {
                    if dead.contains(*address as u32) {
                        is_live.set_bit(start + row, false);
                    }
                }
            }
            Some((_, dead)) => {
                let mut row = 0;
                for offset in dead.range(first.offset..=last.offset) {
                    while (run[row] as u32) < offset {
                        row += 1;
                    }
                    if run[row] as u32 == offset {
                        is_live.set_bit(start + row, false);
                    }
                }
            }
            None => {}
        }
        start += run.len();
    }
    is_live.finish().into()
}

#[async_trait]
impl TableProvider for SnapshotTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> SqlResult<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _limit: Option<usize>,
    ) -> SqlResult<Arc<dyn ExecutionPlan>> {
        let fields = self.schema.fields();
        let names: Vec<_> = match projection {
            Some(chosen) => chosen.iter().map(|at| fields[*at].name().clone()).collect(),
            None => fields.iter().map(|field| field.name().clone()).collect(),
        };
        let base = &self.snapshot.base;
        let columns = Columns::named(base, Some(&names)).map_err(Error::from)?;
        let has_blobs = columns
            .plain
            .fields()
            .iter()
            .any(|field| contains(field, is_blob_bytes));
        let filter = conjunction(
            filters
                .iter()
                .filter(|filter| self.suits_stored_form(filter))
                .cloned(),
        );
        let mut plans = vec![match has_blobs {
            true => {
                self.fetching_plan(session, &columns, filter.clone())
                    .await?
            }
            false => {
                self.base_plan(session, columns.plain.fields(), filter.clone())
                    .await?
            }
        }];

        let mut layers = self.snapshot.layers.clone();
        if let Some(shards) = filters.iter().find_map(|part| shards_matching(base, part)) {
            layers.retain(|layer| shards.contains(&layer.shard));
        }
        if !layers.is_empty() {
            let stored = DFSchema::try_from(columns.stored.clone())?;
            let filter = filter
                .filter(|_| has_blobs)
                .and_then(|filter| session.create_physical_expr(filter, &stored).ok());
            let per_partition = layers.len().div_ceil(session.config().target_partitions());
            let partitions = layers.chunks(per_partition).map(|layers| Layers {
                snapshot: self.snapshot.clone(),
                layers: layers.to_vec(),
                columns: columns.clone(),
                filter: filter.clone(),
            });
            plans.push(streaming(&columns, partitions)?);
        }
        UnionExec::try_new(plans)
    }
}

/// The only shards whose rows can pass `filter`, if it fixes the first key column.
fn shards_matching(base: &Base, filter: &Expr) -> Option<Vec<usize>> {
    let key = base.layout().key().project(&[0]).ok()?;
    let mut values = Vec::new();
    fixed_values(filter, key.field(0).name(), &mut values)?;
    let values = ScalarValue::iter_to_array(values).ok()?;
    let keys = RecordBatch::try_new(key.into(), vec![values]).ok()?;
    let shards = Router::shards_of(base, &keys).ok()?;
    Some(shards.into_iter().map(|(shard, _)| shard).collect())
}

/// Succeeds if `filter` is true only where `column` has one of the values that this collects.
fn fixed_values(filter: &Expr, column: &str, values: &mut Vec<ScalarValue>) -> Option<()> {
    let (subject, choices) = match filter {
        Expr::BinaryExpr(both) if both.op == Operator::Or => {
            fixed_values(&both.left, column, values)?;
            return fixed_values(&both.right, column, values);
        }
        Expr::BinaryExpr(test) if test.op == Operator::Eq => {
            (&test.left, std::slice::from_ref(&*test.right))
        }
        Expr::InList(test) if !test.negated => (&test.expr, test.list.as_slice()),
        _ => return None,
    };
    for choice in choices {
        values.push(choice.as_literal()?.clone());
    }
    (subject.try_as_col()?.name == column).then_some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masking_agrees_with_the_bitmap_for_dense_sparse_and_unordered_addresses() {
        let masked: RoaringTreemap = (0..3000).step_by(3).chain([1 << 32 | 5]).collect();
        let addresses: Vec<u64> = (0..100)
            .chain((0..3000).step_by(101))
            .chain([9, 9, 4, 1 << 32 | 5, 1 << 32 | 6, 2 << 32])
            .collect();
        let expected: BooleanArray = addresses
            .iter()
            .map(|address| !masked.contains(*address))
            .collect();
        assert_eq!(unmasked(&masked, &addresses), expected);
    }
}
