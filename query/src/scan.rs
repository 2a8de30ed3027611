//! The rows that pass a filter, as they come.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::UInt64Type;
use datafusion::prelude::{SessionContext, ident};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use lance_core::ROW_ADDR;
use memwal_table::snapshot::{At, Columns, TableReader};
use roaring::RoaringTreemap;

use crate::sql::SnapshotTable;
use crate::{Error, Queries, Result, Rows, filter, stored_form};

#[derive(Clone, Debug, Default)]
pub struct Scan {
    /// As in a [search](crate::Search::filter).
    pub filter: Option<String>,
    /// With none listed, the batches have only their numbers of rows.
    pub columns: Option<Vec<String>>,
    pub at: At,
}

impl Queries {
    /// Pass the future to [`crate::Runner::run`]. The order is the same from one scan to the next while
    /// the table stays as it is.
    pub fn scan(
        &self,
        reader: Arc<TableReader>,
        scan: Scan,
    ) -> impl Future<Output = Result<Rows>> + Send + use<> {
        let workers = self.workers.clone();
        async move {
            let snapshot = reader.snapshot(scan.at).await?;
            let all = Columns::all(&snapshot.base)?.plain;
            let schema = Columns::named(&snapshot.base, scan.columns.as_deref())?.plain;
            let table = Arc::new(SnapshotTable::new(snapshot)?);
            let context = SessionContext::new_with_state(workers.session.clone());
            let mut frame = context.read_table(table.clone())?;
            if let Some(text) = &scan.filter {
                frame = frame.filter(filter::plan(&workers, text, &all).await?)?;
            }
            let frame = frame.select(schema.fields().iter().map(|field| ident(field.name())))?;
            let (plan, task) = (frame.create_physical_plan().await?, context.task_ctx());
            let partitions = 0..plan.properties().partitioning.partition_count();
            let batches = stream::iter(partitions).map(move |partition| {
                // The snapshot keeps its files for as long as the stream lives.
                let _ = &table;
                plan.execute(partition, task.clone())
            });
            let batches = batches.try_flatten().map_err(Error::from);
            Ok(Rows::new(schema, batches))
        }
    }

    /// Where the base table has rows that pass `filter`. The levels above it are not read.
    pub fn base_addresses(
        &self,
        reader: Arc<TableReader>,
        filter: String,
    ) -> impl Future<Output = Result<RoaringTreemap>> + Send + use<> {
        let workers = self.workers.clone();
        async move {
            let base = reader.refresh().await?;
            let plain = Columns::all(&base)?.plain;
            let filter = filter::plan(&workers, &filter, &plain).await?;
            let filter = stored_form::for_scanner(filter, &plain)?;
            let mut scanner = base.dataset().scan();
            scanner.empty_project()?.with_row_address();
            let mut batches = scanner.filter_expr(filter).try_into_stream().await?;
            let mut addresses = RoaringTreemap::new();
            while let Some(batch) = batches.try_next().await? {
                addresses.extend(batch[ROW_ADDR].as_primitive::<UInt64Type>().values());
            }
            Ok(addresses)
        }
    }
}

impl Rows {
    /// At most `limit` rows, after the first `offset`. Nothing is read beyond them.
    pub fn page(self, offset: usize, limit: usize) -> Self {
        type Batches = BoxStream<'static, Result<RecordBatch>>;
        let next = |(mut batches, offset, limit): (Batches, usize, usize)| async move {
            if limit == 0 {
                return Ok(None);
            }
            Ok(batches.try_next().await?.map(|batch| {
                let skipped = offset.min(batch.num_rows());
                let taken = limit.min(batch.num_rows() - skipped);
                let rest = (batches, offset - skipped, limit - taken);
                (batch.slice(skipped, taken), rest)
            }))
        };
        Self {
            batches: stream::try_unfold((self.batches, offset, limit), next).boxed(),
            ..self
        }
    }
}
