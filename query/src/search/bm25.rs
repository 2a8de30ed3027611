//! The rows that best match some words, by BM25.
//!
//! Scores of different levels compare only if they rest on the same statistics. So those of the index
//! are added to those of all rows outside it, and the index is searched with the sum.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Float32Type, UInt64Type};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::collect;
use lance::index::DatasetIndexInternalExt;
use lance::io::exec::PreFilterSource;
use lance::io::exec::fts::MatchQueryExec;
use lance_core::ROW_ID;
use lance_index::metrics::NoOpMetricsCollector;
use lance_index::scalar::inverted::document_tokenizer::LanceTokenizer;
use lance_index::scalar::inverted::query::{FtsSearchParams, MatchQuery, collect_query_tokens};
use lance_index::scalar::inverted::{DocumentGranularity, InvertedIndex, MemBM25Scorer, Scorer};
use lance_table::format::IndexMetadata;
use memwal_schema::IndexKind;
use memwal_table::snapshot::{Columns, Location};
use memwal_table::{Base, field_path, text_params};
use roaring::RoaringBitmap;
use tokio_util::task::AbortOnDropHandle;

use super::SCORE;
use super::fresh_text::FreshText;
use super::postings::{Postings, Term, Totals};
use super::ranking::{Best, Hit};
use super::scope::Scope;
use crate::{Error, Result, row_ids};

/// What BM25 needs to know of all rows, for one query.
struct Statistics {
    /// The query's distinct tokens. The other vectors are in their order.
    tokens: Vec<String>,
    terms: Vec<Term>,
    /// As in Lance, a word counts as often as the query has it.
    repeats: Vec<usize>,
    rows_with_term: Vec<usize>,
    totals: Totals,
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
        opened.push(
            dataset
                .open_scalar_index(&path, &segment.uuid, &NoOpMetricsCollector)
                .await?,
        );
    }
    let indexes: Vec<&InvertedIndex> = opened
        .iter()
        .filter_map(|index| index.as_any().downcast_ref())
        .collect();
    let (params, mut tokenizer) = match indexes.first() {
        Some(index) => (index.params().clone(), index.tokenizer()),
        None => {
            let params = text_params(base.indexes().declared_on(column, IndexKind::Fts))?;
            (params.clone(), params.build()?)
        }
    };
    let mut statistics = Statistics::new(&mut tokenizer, query);
    if statistics.terms.is_empty() {
        return Ok(Vec::new());
    }
    for index in &indexes {
        statistics.add_index(index.bm25_stats_for_terms(&statistics.tokens, None).await?);
    }

    let only_text = Columns::named(base, Some(&[column.into()]))?.stored;
    let mut fresh = FreshText::new(scope.cache.clone(), only_text, tokenizer, &params);
    let (terms, mut matching) = (statistics.terms.clone(), Vec::new());
    for level in scope.fragments_outside(&segments).chain(scope.layers()) {
        let (source, extent) = (scope.snapshot.source(level)?, scope.extent(level).await?);
        let mut has_match = false;
        let count = |postings: &Postings| has_match |= statistics.add_rows(postings, &extent.dead);
        fresh.visit(&source, extent.rows, &terms, count).await?;
        if has_match {
            matching.push((level, source, extent));
        }
    }

    let (scorer, mut best) = (Arc::new(statistics.scorer()), Best::highest(k));
    // Lance's search runs on other threads, beside that of the levels.
    let query = MatchQuery::new(query.into()).with_column(Some(path));
    let steps = index_steps(scope, &segments, query, &scorer, k).await?;
    let indexed = AbortOnDropHandle::new(tokio::spawn(run(steps, scope.task.clone())));
    tokio::task::yield_now().await;

    let weights = statistics.weights(&scorer);
    for (level, source, extent) in matching {
        let passing = scope.passing(level, column, &extent).await?;
        let is_wanted = |offset| {
            passing.as_ref().map_or_else(
                || !extent.dead.contains(offset),
                |passing| passing.contains(offset),
            )
        };
        let score = |postings: &Postings| {
            for (offset, score) in scores(postings, &terms, &weights, &scorer) {
                if best.may_take(score) && is_wanted(offset) {
                    best.offer(Location(level, offset), score);
                }
            }
        };
        fresh.visit(&source, extent.rows, &terms, score).await?;
    }
    for found in indexed.await.map_err(|_| Error::Crashed)?? {
        offer_indexed(base, &found, &mut best).await?;
    }
    Ok(best.finish())
}

/// The offset and the score of each row that has a term.
fn scores(
    postings: &Postings,
    terms: &[Term],
    weights: &[f32],
    scorer: &MemBM25Scorer,
) -> impl Iterator<Item = (u32, f32)> + use<> {
    let offsets = postings.offsets();
    let mut sums = vec![0.0; offsets.len()];
    for (term, weight) in terms.iter().zip(weights) {
        for posting in postings.of(*term) {
            let of_row = scorer.doc_weight(posting.frequency, postings.length(posting.offset));
            sums[(posting.offset - offsets.start) as usize] += weight * of_row;
        }
    }
    offsets.zip(sums).filter(|(_, sum)| *sum > 0.0)
}

/// Lance's own steps for a match, since its scanner takes no statistics.
async fn index_steps(
    scope: &Scope<'_>,
    segments: &[&IndexMetadata],
    query: MatchQuery,
    scorer: &Arc<MemBM25Scorer>,
    k: usize,
) -> Result<Vec<MatchQueryExec>> {
    let (base, mask) = (
        &scope.snapshot.base,
        scope.index_mask().await?.map(Arc::new),
    );
    // A stable row id can be in several segments, of which only one has its present text. Lance tells
    // them apart only if each is searched alone.
    let per_step = match base.has_stable_row_ids() {
        true => 1,
        false => segments.len().max(1),
    };
    let mut steps = Vec::new();
    for together in segments.chunks(per_step) {
        let prefilter = match scope.has_filter() {
            true => {
                PreFilterSource::FilteredRowIds(scope.scanner()?.with_row_id().create_plan().await?)
            }
            false => PreFilterSource::None,
        };
        let step = MatchQueryExec::new_with_segments(
            base.dataset().clone(),
            query
                .clone()
                .with_document_granularity(DocumentGranularity::Row),
            FtsSearchParams::new().with_limit(Some(k)),
            prefilter,
            together.iter().copied().cloned().collect(),
        )?;
        steps.push(
            step.with_base_scorer(scorer.clone())
                .with_external_mask(mask.clone()),
        );
    }
    Ok(steps)
}

async fn run(steps: Vec<MatchQueryExec>, task: Arc<TaskContext>) -> Result<Vec<RecordBatch>> {
    let mut found = Vec::new();
    for step in steps {
        found.extend(collect(Arc::new(step), task.clone()).await?);
    }
    Ok(found)
}

async fn offer_indexed(base: &Base, found: &RecordBatch, best: &mut Best) -> Result<()> {
    let ids = found[ROW_ID].as_primitive::<UInt64Type>().values();
    let scores = found[SCORE].as_primitive::<Float32Type>().values();
    for (location, score) in row_ids::locate(base, ids).await?.into_iter().zip(scores) {
        if let Some(location) = location {
            best.offer(location, *score);
        }
    }
    Ok(())
}

impl Statistics {
    fn new(tokenizer: &mut Box<dyn LanceTokenizer>, query: &str) -> Self {
        let (found, mut positions) = (
            collect_query_tokens(query, tokenizer),
            BTreeMap::<_, BTreeSet<_>>::new(),
        );
        for index in 0..found.len() {
            positions
                .entry(found.get_token(index).to_owned())
                .or_default()
                .insert(found.position(index));
        }
        Self {
            terms: positions.keys().map(|token| Term::of(token)).collect(),
            repeats: positions.values().map(BTreeSet::len).collect(),
            rows_with_term: vec![0; positions.len()],
            tokens: positions.into_keys().collect(),
            totals: Totals::default(),
        }
    }

    fn add_index(&mut self, (tokens, rows, rows_with_term): (u64, usize, Vec<usize>)) {
        self.totals.tokens += tokens;
        self.totals.rows += rows;
        for (total, more) in self.rows_with_term.iter_mut().zip(rows_with_term) {
            *total += more;
        }
    }

    /// Counts the live rows, and returns whether any has a term.
    fn add_rows(&mut self, postings: &Postings, dead: &RoaringBitmap) -> bool {
        let count = |term: &Term| {
            postings
                .of(*term)
                .iter()
                .filter(|posting| !dead.contains(posting.offset))
                .count()
        };
        let rows_with_term: Vec<_> = self.terms.iter().map(count).collect();
        let has_match = rows_with_term.iter().any(|rows| *rows > 0);
        let Totals { rows, tokens } = postings.totals_without(dead);
        self.add_index((tokens, rows, rows_with_term));
        has_match
    }

    fn scorer(&self) -> MemBM25Scorer {
        let rows_by_token = self
            .tokens
            .iter()
            .cloned()
            .zip(self.rows_with_term.iter().copied());
        MemBM25Scorer::new(
            self.totals.tokens,
            self.totals.rows,
            rows_by_token.collect(),
        )
    }

    fn weights(&self, scorer: &MemBM25Scorer) -> Vec<f32> {
        let weight =
            |(token, repeats): (&String, &usize)| scorer.query_weight(token) * *repeats as f32;
        self.tokens.iter().zip(&self.repeats).map(weight).collect()
    }
}
