//! Gets the vectors of a batch of texts, and isolates the texts that the provider refuses.

use std::collections::HashMap;
use std::sync::Arc;

use memwal_embed::{Error as ProviderError, Provider};
use memwal_table::{EmbeddedColumn, Error, Result};
use quick_cache::sync::Cache;
use xxhash_rust::xxh3::xxh3_128;

use super::scan::{Source, Texts};

/// A provider that refuses even this is misconfigured, and no text is to blame.
const PLAIN_TEXT: &str = "test";

/// `None` for a text that the provider refuses.
pub(super) type Vector = Option<Arc<[f32]>>;

pub(super) struct Answer {
    pub(super) source: Source,
    /// Each after its offset.
    pub(super) rows: Vec<(u32, Vector)>,
}

pub(super) struct Asker {
    provider: Arc<Provider>,
    column: EmbeddedColumn,
    /// By the hash of the text. An answer whose row was compacted or rewritten meanwhile is found here again.
    recent: Cache<u128, Vector>,
}

impl Asker {
    pub(super) fn new(
        provider: Arc<Provider>,
        column: &EmbeddedColumn,
        cache_bytes: usize,
    ) -> Self {
        let entry_bytes = column.dimensions() * size_of::<f32>() + 64;
        Self {
            provider,
            column: column.clone(),
            recent: Cache::new(cache_bytes / entry_bytes),
        }
    }

    pub(super) async fn ask(self: Arc<Self>, Texts { source, rows }: Texts) -> Result<Answer> {
        let (mut vectors, mut unknown) = (HashMap::<&str, Vector>::new(), Vec::new());
        for (_, text) in &rows {
            let known = self.recent.get(&xxh3_128(text.as_bytes()));
            if vectors.insert(text, known.clone().flatten()).is_none() && known.is_none() {
                unknown.push(text.as_str());
            }
        }
        // A refusal does not say which text it is for, so the batch is halved until one is left.
        let mut parts = vec![&unknown[..]];
        while let Some(part) = parts.pop().filter(|part| !part.is_empty()) {
            let answered = match self.provider.embed(part, self.column.dimensions()).await {
                Ok(answered) => answered
                    .into_iter()
                    .map(|vector| Some(vector.into()))
                    .collect(),
                Err(ProviderError::Refused(_)) if part.len() > 1 => {
                    parts.extend(part.chunks(part.len().div_ceil(2)));
                    continue;
                }
                Err(refusal @ ProviderError::Refused(_)) => {
                    self.check_provider().await?;
                    let (column, bytes) = (self.column.name(), part[0].len());
                    tracing::warn!(column, bytes, "a row keeps a null vector: {refusal}");
                    vec![None]
                }
                Err(ProviderError::Failed(problem)) => return Err(self.failed(&problem)),
            };
            for (text, vector) in part.iter().zip(answered) {
                self.recent
                    .insert(xxh3_128(text.as_bytes()), Vector::clone(&vector));
                vectors.insert(text, vector);
            }
        }
        let vector_of = |(offset, text): &(u32, String)| {
            (*offset, vectors.get(text.as_str()).cloned().flatten())
        };
        Ok(Answer {
            rows: rows.iter().map(vector_of).collect(),
            source,
        })
    }

    async fn check_provider(&self) -> Result<()> {
        match self
            .provider
            .embed(&[PLAIN_TEXT], self.column.dimensions())
            .await
        {
            Ok(_) => Ok(()),
            Err(ProviderError::Refused(status)) => Err(self.failed(&format!(
                "it refuses every text ({status}); check its `model`"
            ))),
            Err(ProviderError::Failed(problem)) => Err(self.failed(&problem)),
        }
    }

    fn failed(&self, problem: &str) -> Error {
        let (column, provider) = (self.column.name(), &self.column.provider);
        Error::Conflict(format!(
            "column `{column}`, provider `{provider}`: {problem}"
        ))
    }
}
