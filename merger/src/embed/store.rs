//! Commits vectors to the base table.
//!
//! A commit writes a fragment's whole vector column anew. So answers are gathered, if need be in a temporary
//! file, until they complete their fragment or are a fair part of it.

use std::collections::{BTreeMap, HashMap};
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::{ArrayRef, FixedSizeListArray, Float32Array};
use arrow::compute::{cast, interleave};
use arrow::datatypes::{DataType, Field, ToByteSlice};
use memwal_storage::Cause;
use memwal_table::{
    CellsId, EmbeddedColumn, Error, MAX_COMMIT_ATTEMPTS, Result, Table, retry_on_conflict,
};
use parking_lot::Mutex;
use tempfile::SpooledTempFile;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};

use super::ask::Answer;
use super::progress::Progress;

/// While the provider keeps answering, a fragment's column is written about this many times at most.
const COMMITS_PER_FRAGMENT: usize = 8;
/// While calls go on, commits are at least this far apart.
const COMMIT_INTERVAL: Duration = Duration::from_secs(1);
/// If answers wait for this many fragments, all are committed.
const MAX_FRAGMENTS: usize = 16;

pub(super) struct Store<'a> {
    table: &'a Table,
    column: &'a EmbeddedColumn,
    progress: &'a Progress,
    rewriting: &'a tokio::sync::Mutex<()>,
    max_bytes: usize,
    gathered: HashMap<CellsId, Gathered>,
}

/// The fragments whose vectors a commit takes.
#[derive(Clone, Copy, PartialEq)]
enum Which {
    All,
    /// Those that the answers complete, or fill a fair part of.
    Ripe,
}

/// The vectors for one fragment.
struct Gathered {
    /// Where each row's vector is in `numbers`.
    starts: BTreeMap<u32, u64>,
    numbers: Mutex<SpooledTempFile>,
}

impl<'a> Store<'a> {
    pub(super) fn new(
        table: &'a Table,
        column: &'a EmbeddedColumn,
        progress: &'a Progress,
        rewriting: &'a tokio::sync::Mutex<()>,
        max_bytes: usize,
    ) -> Self {
        Self {
            table,
            column,
            progress,
            rewriting,
            max_bytes,
            gathered: HashMap::new(),
        }
    }

    /// Returns once the answers have ended, and all are stored.
    pub(super) async fn run(mut self, mut answers: mpsc::Receiver<Answer>) -> Result<()> {
        let mut committed_at = Instant::now();
        loop {
            match timeout(COMMIT_INTERVAL, answers.recv()).await {
                Ok(Some(answer)) => self.gather(answer).map_err(of_spool)?,
                Ok(None) => return self.commit(Which::All).await,
                Err(_) => {}
            }
            if self.is_full() || committed_at.elapsed() >= COMMIT_INTERVAL {
                self.commit(Which::Ripe).await?;
                // Too few were ripe to make room.
                if self.is_full() {
                    self.commit(Which::All).await?;
                }
                committed_at = Instant::now();
            }
        }
    }

    fn is_full(&self) -> bool {
        self.gathered.len() >= MAX_FRAGMENTS
    }

    fn gather(&mut self, Answer { source, rows }: Answer) -> std::io::Result<()> {
        let mut vectors = Vec::new();
        for (offset, vector) in rows {
            match vector {
                Some(vector) => vectors.push((offset, vector)),
                None => self.progress.note_refused(&source, offset),
            }
        }
        if vectors.is_empty() {
            return Ok(());
        }
        let gathered = self.gathered.entry(source).or_insert_with(|| Gathered {
            starts: BTreeMap::new(),
            numbers: SpooledTempFile::new(self.max_bytes / MAX_FRAGMENTS).into(),
        });
        let file = gathered.numbers.get_mut();
        let (end, mut bytes) = (file.stream_position()?, Vec::new());
        for (offset, vector) in vectors {
            gathered.starts.insert(offset, end + bytes.len() as u64);
            bytes.extend_from_slice(vector.to_byte_slice());
        }
        file.write_all(&bytes)
    }

    async fn commit(&mut self, which: Which) -> Result<()> {
        let base = self.table.base();
        let is_ripe = |source: &CellsId, gathered: &mut Gathered| {
            let fragment = base.dataset().get_fragment(source.fragment() as usize);
            let rows = fragment
                .and_then(|fragment| fragment.metadata().physical_rows)
                .unwrap_or(0);
            let count = gathered.starts.len();
            which == Which::All
                || count * COMMITS_PER_FRAGMENT >= rows
                || count as u64 >= self.progress.waiting_in(source.fragment())
        };
        let ripe: Vec<_> = self.gathered.extract_if(is_ripe).collect();
        drop(base);
        if ripe.is_empty() {
            return Ok(());
        }
        let _no_rewrite = self.rewriting.lock().await;
        for (source, gathered) in &ripe {
            let attempt = || async { self.write(source, gathered).await.map(Some) };
            retry_on_conflict(MAX_COMMIT_ATTEMPTS, attempt).await?;
        }
        Ok(())
    }

    /// Writes nothing if the rows have moved, or their texts or their column have changed. They are then found again.
    async fn write(&self, source: &CellsId, gathered: &Gathered) -> Result<()> {
        let (table, column) = (self.table, self.column);
        let offsets = gathered.starts.keys().copied().collect();
        let fill = |first, old: &ArrayRef| gathered.fill(first, old, column.dimensions());
        if let Some([before, after]) = column.fill(table, source, &offsets, fill).await? {
            self.progress
                .note_filled(&before, &after, column, offsets.len());
            metrics::counter!("memwal_embedded_rows_total", "table" => table.name().to_string())
                .increment(offsets.len());
        }
        Ok(())
    }
}

impl Gathered {
    /// `old`, whose first row has the offset `first`, with these vectors in their places.
    fn fill(&self, first: u32, old: &ArrayRef, dimensions: usize) -> Result<ArrayRef> {
        let mut picks: Vec<_> = (0..old.len()).map(|row| (0, row)).collect();
        let (mut file, mut numbers) = (self.numbers.lock(), Vec::new());
        let mut bytes = vec![0; dimensions * size_of::<f32>()];
        for (index, (offset, start)) in self
            .starts
            .range(first..first + old.len() as u32)
            .enumerate()
        {
            file.seek(SeekFrom::Start(*start))
                .and_then(|_| file.read_exact(&mut bytes))
                .map_err(of_spool)?;
            numbers.extend(
                bytes
                    .as_chunks()
                    .0
                    .iter()
                    .map(|number| f32::from_ne_bytes(*number)),
            );
            // A backfill may have given the row a vector meanwhile.
            let row = (offset - first) as usize;
            if old.is_null(row) {
                picks[row] = (1, index);
            }
        }
        let item = Field::new_list_field(DataType::Float32, true);
        let new = FixedSizeListArray::try_new(
            item.into(),
            dimensions as i32,
            Arc::new(Float32Array::from(numbers)),
            None,
        )?;
        Ok(interleave(&[old, &cast(&new, old.data_type())?], &picks)?)
    }
}

fn of_spool(error: std::io::Error) -> Error {
    Error::Storage(Cause::new(error).context("a temporary file in TMPDIR"))
}
