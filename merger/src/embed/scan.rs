//! Reads the texts of the rows that lack a vector, a batch at a time.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use arrow::array::{Array, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Schema};
use futures::TryStreamExt;
use lance::dataset::fragment::FileFragment;
use memwal_embed::MAX_BATCH_BYTES;
use memwal_table::snapshot::RowStore;
use memwal_table::{
    CellsId, EmbeddedColumn, Result, Table, batch_rows, deleted_rows, live_rows, scan_columns,
};
use roaring::RoaringBitmap;

use super::progress::Progress;

/// Kept small, so that new rows do not wait long behind a backlog.
const ROWS_AT_ONCE: usize = 256;

/// The texts of one call, all from one fragment.
pub(super) struct Texts {
    /// An answer is good only while the fragment has these texts.
    pub(super) source: CellsId,
    /// Each row's offset in the fragment, and its text.
    pub(super) rows: Vec<(u32, String)>,
}

pub(super) struct Scan<'a> {
    table: &'a Table,
    column: &'a EmbeddedColumn,
    progress: &'a Progress,
    batch_size: usize,
    /// The unread rows of each fragment that was begun, keyed by the id of its text cells.
    begun: HashMap<CellsId, RoaringBitmap>,
    ready: VecDeque<Texts>,
}

impl<'a> Scan<'a> {
    pub(super) fn new(
        table: &'a Table,
        column: &'a EmbeddedColumn,
        progress: &'a Progress,
        batch_size: usize,
    ) -> Self {
        Self {
            table,
            column,
            progress,
            batch_size,
            begun: HashMap::new(),
            ready: VecDeque::new(),
        }
    }

    /// `None` if every fragment of the latest version has been read.
    pub(super) async fn next(&mut self) -> Result<Option<Texts>> {
        while self.ready.is_empty() && self.step().await? {}
        Ok(self.ready.pop_front())
    }

    /// Works on the newest fragment that needs it, and returns false if none does. No version is held between
    /// steps, so a slow provider keeps no old files.
    async fn step(&mut self) -> Result<bool> {
        let base = self.table.base();
        if !EmbeddedColumn::all(&base).contains(self.column) {
            return Ok(false);
        }
        let (mut earlier, mut next) = (std::mem::take(&mut self.begun), None);
        for fragment in base.dataset().fragments().iter() {
            let source = CellsId::of(fragment, &self.column.text);
            let lacking = earlier.remove(&source);
            let has_work = match &lacking {
                Some(lacking) => !lacking.is_empty(),
                None => self.progress.has_waiting(fragment, self.column),
            };
            if has_work {
                next = Some(source.clone());
            }
            if let Some(lacking) = lacking {
                self.begun.insert(source, lacking);
            }
        }
        let find = |source: CellsId| {
            Some((
                base.dataset().get_fragment(source.fragment() as usize)?,
                source,
            ))
        };
        let Some((fragment, source)) = next.and_then(find) else {
            return Ok(false);
        };
        if let Some(lacking) = self.begun.get_mut(&source) {
            let whole_batches = ROWS_AT_ONCE.next_multiple_of(self.batch_size);
            let count = whole_batches.min(batch_rows(fragment.metadata()) as usize);
            let offsets: RoaringBitmap = lacking.iter().take(count).collect();
            *lacking -= &offsets;
            self.read_texts(fragment, &source, offsets).await?;
        } else {
            let lacking = self.find_lacking(&fragment).await?;
            self.begun.insert(source, lacking);
        }
        Ok(true)
    }

    async fn find_lacking(&self, fragment: &FileFragment) -> Result<RoaringBitmap> {
        let (mut lacking, mut first) = (RoaringBitmap::new(), 0);
        let mut batches = scan_columns(
            fragment,
            &Arc::new(Schema::new([self.column.vector.clone()])),
        )
        .await?;
        while let Some(batch) = batches.try_next().await? {
            let nulls = (0..batch.num_rows()).filter(|row| batch.column(0).is_null(*row));
            lacking.extend(nulls.map(|row| first + row as u32));
            first += batch.num_rows() as u32;
        }
        lacking &= live_rows(fragment).await?;
        self.progress
            .note_scan(fragment.metadata(), self.column, lacking.len());
        Ok(lacking)
    }

    /// The API refuses an empty text, so that keeps a null vector, as a null text does.
    async fn read_texts(
        &mut self,
        fragment: FileFragment,
        source: &CellsId,
        offsets: RoaringBitmap,
    ) -> Result<()> {
        let live: Vec<_> = (&offsets - deleted_rows(&fragment).await?)
            .into_iter()
            .collect();
        let (mut skipped, mut bytes) = (offsets.len(), 0);
        if !live.is_empty() {
            let column = Arc::new(Schema::new([self.column.text.clone()]));
            let rows = RowStore::File(fragment.into()).take(&column, &live).await?;
            let texts = cast(rows.column(0), &DataType::LargeUtf8)?;
            for (offset, text) in live.into_iter().zip(texts.as_string::<i64>()) {
                let Some(text) = text.filter(|text| !text.is_empty()) else {
                    continue;
                };
                (skipped, bytes) = (skipped - 1, bytes + text.len());
                match self.ready.back_mut() {
                    Some(batch)
                        if batch.rows.len() < self.batch_size && bytes <= MAX_BATCH_BYTES =>
                    {
                        batch.rows.push((offset, text.into()));
                    }
                    _ => {
                        bytes = text.len();
                        self.ready.push_back(Texts {
                            source: source.clone(),
                            rows: vec![(offset, text.into())],
                        });
                    }
                }
            }
        }
        self.progress.note_skipped(source.fragment(), skipped);
        Ok(())
    }
}
