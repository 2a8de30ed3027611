//! Commits vectors to the base table.
//!
//! A commit writes a fragment's whole vector column anew. So answers are gathered until they complete their
//! fragment, or are a fair part of it, or fill their memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, FixedSizeListArray, Float32Array, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema};
use memwal_table::ddl::overwrite_cells;
use memwal_table::{
    CellsId, CommitLock, EmbeddedColumn, MAX_COMMIT_ATTEMPTS, Result, RowAddress, Table,
    retry_on_conflict,
};
use tokio::sync::{Mutex, mpsc};
use tokio::time::{Instant, timeout};

use super::ask::Answer;
use super::progress::Progress;
use super::scan::Source;

/// A fragment's column is written about this many times at most, while memory allows.
const COMMITS_PER_FRAGMENT: usize = 8;
/// While calls go on, commits are at least this far apart.
const COMMIT_INTERVAL: Duration = Duration::from_secs(1);

type Vectors = Vec<(u32, Arc<[f32]>)>;

pub(super) struct Store<'a> {
    table: &'a Table,
    column: &'a EmbeddedColumn,
    progress: &'a Progress,
    rewriting: &'a Mutex<()>,
    max_rows: usize,
    gathered: HashMap<Source, Vectors>,
}

impl<'a> Store<'a> {
    pub(super) fn new(
        table: &'a Table,
        column: &'a EmbeddedColumn,
        progress: &'a Progress,
        rewriting: &'a Mutex<()>,
        max_bytes: usize,
    ) -> Self {
        let max_rows = max_bytes / (column.dimensions() * size_of::<f32>() + 64);
        Self {
            table,
            column,
            progress,
            rewriting,
            max_rows,
            gathered: HashMap::new(),
        }
    }

    /// Returns once the answers have ended, and all are stored.
    pub(super) async fn run(mut self, mut answers: mpsc::Receiver<Answer>) -> Result<()> {
        let mut committed_at = Instant::now();
        loop {
            match timeout(COMMIT_INTERVAL, answers.recv()).await {
                Ok(Some(answer)) => self.gather(answer),
                Ok(None) => return self.commit(true).await,
                Err(_) => {}
            }
            let is_full = self.gathered.values().map(Vec::len).sum::<usize>() >= self.max_rows;
            if is_full || committed_at.elapsed() >= COMMIT_INTERVAL {
                self.commit(is_full).await?;
                committed_at = Instant::now();
            }
        }
    }

    fn gather(&mut self, Answer { source, rows }: Answer) {
        let refused = rows.iter().filter(|(_, vector)| vector.is_none()).count();
        self.progress
            .note_skipped(source.fragment, refused as u64, 0);
        for (offset, vector) in rows {
            if let Some(vector) = vector {
                self.gathered
                    .entry(source.clone())
                    .or_default()
                    .push((offset, vector));
            }
        }
    }

    async fn commit(&mut self, takes_all: bool) -> Result<()> {
        let base = self.table.base();
        let is_ripe = |source: &Source, vectors: &mut Vectors| {
            let fragment = base.dataset().get_fragment(source.fragment as usize);
            let rows = fragment
                .and_then(|fragment| fragment.metadata().physical_rows)
                .unwrap_or(0);
            takes_all
                || vectors.len() * COMMITS_PER_FRAGMENT >= rows
                || vectors.len() as u64 >= self.progress.waiting_in(source.fragment)
        };
        let ripe: Vec<_> = self.gathered.extract_if(is_ripe).collect();
        drop(base);
        if ripe.is_empty() {
            return Ok(());
        }
        let _no_rewrite = self.rewriting.lock().await;
        // One fragment at a time, so that a merge waits for one at most.
        for (source, vectors) in &ripe {
            retry_on_conflict(MAX_COMMIT_ATTEMPTS, || async {
                self.write(source, vectors).await.map(Some)
            })
            .await?;
        }
        Ok(())
    }

    /// Writes nothing if the rows have moved, or their texts or their column have changed. They are then found again.
    async fn write(&self, source: &Source, vectors: &Vectors) -> Result<()> {
        let (table, column) = (self.table, self.column);
        let lock = CommitLock::acquire(table).await;
        let base = table.refresh().await?;
        let fragment = base.dataset().get_fragment(source.fragment as usize);
        let Some(before) = fragment.filter(|fragment| {
            CellsId::of(fragment.metadata(), &column.text) == source.texts
                && base.embedded_columns().contains(column)
        }) else {
            return Ok(());
        };
        let address = |(offset, _): &(u32, _)| RowAddress {
            fragment: source.fragment,
            offset: *offset,
        };
        let addresses: Vec<_> = vectors.iter().map(address).collect();
        let schema = Schema::new([column.vector.clone()]);
        let values = RecordBatch::try_new(schema.into(), vec![to_cells(column, vectors)?])?;
        overwrite_cells(&lock, &base, &addresses, &values, None).await?;
        if let Some(after) = table
            .base()
            .dataset()
            .get_fragment(source.fragment as usize)
        {
            self.progress.note_filled(
                before.metadata(),
                after.metadata(),
                column,
                vectors.len() as u64,
            );
        }
        metrics::counter!("memwal_embedded_rows_total", "table" => table.name().to_string())
            .increment(vectors.len() as u64);
        Ok(())
    }
}

fn to_cells(column: &EmbeddedColumn, vectors: &Vectors) -> Result<ArrayRef> {
    let numbers = Float32Array::from_iter_values(
        vectors
            .iter()
            .flat_map(|(_, vector)| vector.iter().copied())
            .collect::<Vec<_>>(),
    );
    let (item, length) = (
        Field::new_list_field(DataType::Float32, true),
        column.dimensions() as i32,
    );
    let cells = FixedSizeListArray::try_new(item.into(), length, Arc::new(numbers), None)?;
    Ok(cast(&cells, column.vector.data_type())?)
}
