//! Reads the texts of the rows that lack a vector, a batch at a time.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use arrow::array::{Array, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Schema};
use futures::{Stream, TryStreamExt, stream};
use lance::dataset::fragment::FileFragment;
use memwal_embed::MAX_BATCH_BYTES;
use memwal_table::snapshot::{FETCH_ROWS, RowStore};
use memwal_table::{CellsId, EmbeddedColumn, Result, Table, deleted_rows, live_rows, scan_columns};
use roaring::RoaringBitmap;

use super::progress::Progress;

/// The texts of one call, all from one fragment.
pub(super) struct Texts {
    pub(super) source: Source,
    /// Each after its offset.
    pub(super) rows: Vec<(u32, String)>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Source {
    pub(super) fragment: u64,
    /// An answer is good only while the fragment has these texts.
    pub(super) texts: CellsId,
}

struct Scan<'a> {
    table: &'a Table,
    column: &'a EmbeddedColumn,
    progress: &'a Progress,
    batch_size: usize,
    taken: HashSet<u64>,
    /// The fragment that is being read, and its rows that are still to be.
    current: Option<(Source, RoaringBitmap)>,
    ready: VecDeque<Texts>,
}

/// Ends once every fragment has been read, or the table's embedded columns are no longer `all`.
pub(super) fn batches<'a>(
    table: &'a Table,
    column: &'a EmbeddedColumn,
    all: &'a [EmbeddedColumn],
    progress: &'a Progress,
    batch_size: usize,
) -> impl Stream<Item = Result<Texts>> + Send + 'a {
    let scan = Scan {
        table,
        column,
        progress,
        batch_size,
        taken: HashSet::new(),
        current: None,
        ready: VecDeque::new(),
    };
    stream::try_unfold(scan, move |mut scan| async move {
        while scan.ready.is_empty() && table.base().embedded_columns() == all && scan.step().await?
        {
        }
        Ok(scan.ready.pop_front().map(|texts| (texts, scan)))
    })
}

impl Scan<'_> {
    /// False if nothing is left. No version is held between steps, so a slow provider keeps no old files.
    async fn step(&mut self) -> Result<bool> {
        let base = self.table.base();
        let fragment_of = |id: u64| base.dataset().get_fragment(id as usize);
        let Some((source, mut lacking)) = self.current.take() else {
            let next = self.progress.next(&base, self.column, &self.taken);
            let Some(fragment) = next.and_then(fragment_of) else {
                return Ok(false);
            };
            self.begin(&fragment).await?;
            return Ok(true);
        };
        let has_texts = |fragment: &FileFragment| {
            CellsId::of(fragment.metadata(), &self.column.text) == source.texts
        };
        if let Some(fragment) = fragment_of(source.fragment).filter(has_texts) {
            let count = FETCH_ROWS.next_multiple_of(self.batch_size);
            let offsets: RoaringBitmap = lacking.iter().take(count).collect();
            lacking -= &offsets;
            self.read_texts(fragment, &source, offsets).await?;
            self.current = Some((source, lacking)).filter(|(_, lacking)| !lacking.is_empty());
        }
        Ok(true)
    }

    async fn begin(&mut self, fragment: &FileFragment) -> Result<()> {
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
        let metadata = fragment.metadata();
        self.progress
            .note_scan(metadata, self.column, lacking.len());
        self.taken.insert(metadata.id);
        let source = Source {
            fragment: metadata.id,
            texts: CellsId::of(metadata, &self.column.text),
        };
        self.current = Some((source, lacking)).filter(|(_, lacking)| !lacking.is_empty());
        Ok(())
    }

    /// The API refuses an empty text, so that keeps a null vector, as a null text does.
    async fn read_texts(
        &mut self,
        fragment: FileFragment,
        source: &Source,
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
        self.progress.note_skipped(source.fragment, 0, skipped);
        Ok(())
    }
}
