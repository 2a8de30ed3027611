//! The rows that best match some words, by BM25.
//!
//! Scores of different levels compare only if they rest on the same statistics. So those of the index
//! are added to those of all rows outside it, and every candidate is scored here, the index's too.

use std::collections::HashMap;

use arrow::array::{ArrayRef, AsArray, LargeStringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use futures::TryStreamExt;
use lance::index::DatasetIndexInternalExt;
use lance_index::metrics::NoOpMetricsCollector;
use lance_index::scalar::FullTextSearchQuery;
use lance_index::scalar::inverted::document_tokenizer::LanceTokenizer;
use lance_index::scalar::inverted::query::collect_query_tokens;
use lance_index::scalar::inverted::{InvertedIndex, MemBM25Scorer, Scorer};
use memwal_schema::IndexKind;
use memwal_table::snapshot::{Columns, FETCH_ROWS, Level};
use memwal_table::{field_path, segment_covers, text_params};
use roaring::RoaringBitmap;

use super::ranking::{Best, Hit};
use super::scope::{Scope, locations};
use crate::Result;

/// The index ranks by its own statistics, which order close scores a little differently.
const CANDIDATE_FACTOR: usize = 2;
const MIN_CANDIDATES: usize = 100;

struct Corpus {
    tokenizer: Box<dyn LanceTokenizer>,
    /// The query's distinct terms, each with its index.
    terms: HashMap<String, usize>,
    rows: usize,
    tokens: u64,
    rows_with_term: Vec<usize>,
    /// How often each term is in the text that was last counted.
    frequencies: Vec<u32>,
}

pub(super) async fn search(
    scope: &Scope<'_>,
    column: &str,
    query: &str,
    k: usize,
) -> Result<Vec<Hit>> {
    let base = &scope.snapshot.base;
    let (dataset, path) = (base.dataset(), field_path(base, column));
    let segments = base.indexes().live_segments(column, IndexKind::Fts);
    let mut opened = Vec::new();
    for segment in &segments {
        let index = dataset.open_scalar_index(&path, &segment.uuid, &NoOpMetricsCollector);
        opened.push(index.await?);
    }
    let indexes: Vec<&InvertedIndex> = opened
        .iter()
        .filter_map(|index| index.as_any().downcast_ref())
        .collect();
    let tokenizer = match indexes.first() {
        Some(index) => index.tokenizer(),
        None => text_params(base.indexes().declared_on(column, IndexKind::Fts))?.build()?,
    };
    let mut corpus = Corpus::new(tokenizer, query);
    if corpus.terms.is_empty() {
        return Ok(Vec::new());
    }
    for index in &indexes {
        let terms = corpus.ordered_terms();
        corpus.add_statistics(index.bm25_stats_for_terms(&terms, None).await?);
    }

    let mut levels = Vec::new();
    for fragment in dataset.fragments().iter() {
        let mut indexed = segments.iter();
        if !indexed.any(|segment| segment_covers(segment, fragment)) {
            levels.push(Level::Fragment(fragment.id));
        }
    }
    levels.extend(scope.layers());
    let mut matches = Vec::new();
    for level in levels {
        matches.push((level, count_level(scope, level, column, &mut corpus).await?));
    }

    let (scorer, mut best) = (corpus.scorer(), Best::highest(k));
    for (level, offsets) in matches.iter().filter(|(_, offsets)| !offsets.is_empty()) {
        let mut chunks = scope.scan(*level, column).await?;
        while let Some(chunk) = chunks.try_next().await? {
            let texts = strings(&chunk.values)?;
            for (location, text) in chunk.locations.iter().zip(&texts) {
                if offsets.contains(location.1) {
                    best.offer(*location, corpus.score(&scorer, text.unwrap_or_default()));
                }
            }
        }
    }
    if !indexes.is_empty() {
        let limit = (k * CANDIDATE_FACTOR).max(MIN_CANDIDATES) as i64;
        let mut scanner = scope.scanner()?;
        let query = FullTextSearchQuery::new(query.into()).with_column(path)?;
        scanner.full_text_search(query.limit(Some(limit)))?;
        // Told to skip unindexed rows, Lance would also skip those that the filter's index lacks.
        scanner.fast_search().use_scalar_index(false);
        let mut candidates: Vec<_> = locations(&scanner.try_into_batch().await?).collect();
        candidates.sort_unstable();
        candidates.dedup();
        let only_text = Columns::named(base, Some(&[column.into()]))?;
        for some in candidates.chunks(FETCH_ROWS) {
            let texts = strings(
                scope
                    .snapshot
                    .fetch(&only_text.stored, some)
                    .await?
                    .column(0),
            )?;
            for (location, text) in some.iter().zip(&texts) {
                best.offer(*location, corpus.score(&scorer, text.unwrap_or_default()));
            }
        }
    }
    Ok(best.finish())
}

/// Adds the rows of one level to the statistics. Returns those that have a term and pass the filter.
async fn count_level(
    scope: &Scope<'_>,
    level: Level,
    column: &str,
    corpus: &mut Corpus,
) -> Result<RoaringBitmap> {
    let mut matches = RoaringBitmap::new();
    let mut chunks = scope.scan(level, column).await?;
    while let Some(chunk) = chunks.try_next().await? {
        for (row, text) in strings(&chunk.values)?.iter().enumerate() {
            if corpus.add_row(text.unwrap_or_default()) && chunk.passes(row) {
                matches.insert(chunk.locations[row].1);
            }
        }
        tokio::task::yield_now().await;
    }
    Ok(matches)
}

fn strings(column: &ArrayRef) -> Result<LargeStringArray> {
    Ok(cast(column, &DataType::LargeUtf8)?.as_string().clone())
}

impl Corpus {
    fn new(mut tokenizer: Box<dyn LanceTokenizer>, query: &str) -> Self {
        let mut terms = HashMap::new();
        for term in collect_query_tokens(query, &mut tokenizer) {
            let next = terms.len();
            terms.entry(term).or_insert(next);
        }
        Self {
            tokenizer,
            rows: 0,
            tokens: 0,
            rows_with_term: vec![0; terms.len()],
            frequencies: vec![0; terms.len()],
            terms,
        }
    }

    fn ordered_terms(&self) -> Vec<String> {
        let mut terms: Vec<_> = self.terms.keys().cloned().collect();
        terms.sort_by_key(|term| self.terms[term]);
        terms
    }

    fn add_statistics(&mut self, (tokens, rows, rows_with_term): (u64, usize, Vec<usize>)) {
        self.tokens += tokens;
        self.rows += rows;
        for (total, more) in self.rows_with_term.iter_mut().zip(rows_with_term) {
            *total += more;
        }
    }

    /// Returns whether the text has any of the terms. As in Lance, an empty text does not count.
    fn add_row(&mut self, text: &str) -> bool {
        let length = self.count(text);
        self.tokens += u64::from(length);
        self.rows += usize::from(length > 0);
        for (total, frequency) in self.rows_with_term.iter_mut().zip(&self.frequencies) {
            *total += usize::from(*frequency > 0);
        }
        self.frequencies.iter().any(|frequency| *frequency > 0)
    }

    /// Each term's weight, in order, and Lance's formula for the rest.
    fn scorer(&self) -> (Vec<f32>, MemBM25Scorer) {
        let terms = self.ordered_terms();
        let counts = self.rows_with_term.iter().copied();
        let rows_by_term = terms.iter().cloned().zip(counts).collect();
        let formula = MemBM25Scorer::new(self.tokens, self.rows, rows_by_term);
        let weights = terms.iter().map(|term| formula.query_weight(term));
        (weights.collect(), formula)
    }

    fn score(&mut self, (weights, formula): &(Vec<f32>, MemBM25Scorer), text: &str) -> f32 {
        let length = self.count(text);
        weights
            .iter()
            .zip(&self.frequencies)
            .map(|(weight, frequency)| weight * formula.doc_weight(*frequency, length))
            .sum()
    }

    /// Fills `frequencies`, and returns the number of tokens.
    fn count(&mut self, text: &str) -> u32 {
        self.frequencies.fill(0);
        let (mut tokens, mut length) = (self.tokenizer.token_stream_for_doc(text), 0);
        while let Some(token) = tokens.next() {
            length += 1;
            if let Some(index) = self.terms.get(&token.text) {
                self.frequencies[*index] += 1;
            }
        }
        length
    }
}
