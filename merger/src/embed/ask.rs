//! Gets the vectors of a batch of texts, and isolates the texts that the provider refuses.

use std::collections::HashMap;
use std::sync::Arc;

use memwal_embed::{Error as ProviderError, Provider};
use memwal_memory::Charge;
use memwal_table::{CellsId, EmbeddedColumn, Error, Result};
use quick_cache::sync::Cache;
use xxhash_rust::xxh3::xxh3_128;

use super::scan::Texts;

/// A provider that refuses even this is misconfigured, and no text is to blame.
const PLAIN_TEXT: &str = "test";

/// `None` for a text that the provider refuses.
pub(super) type Vector = Option<Arc<[f32]>>;

pub(super) struct Answer {
    pub(super) source: CellsId,
    /// Each row's offset in the fragment, and its vector.
    pub(super) rows: Vec<(u32, Vector)>,
}

pub(super) struct Asker {
    provider: Arc<Provider>,
    column: EmbeddedColumn,
    /// Recent vectors by the hash of their text, so that a row that was moved or rewritten needs no second call.
    recent: Cache<u128, Vector>,
    _memory: Charge,
}

impl Asker {
    pub(super) fn new(provider: Arc<Provider>, column: &EmbeddedColumn, memory: Charge) -> Self {
        let entry_bytes = column.dimensions() * size_of::<f32>() + 64;
        Self {
            provider,
            column: column.clone(),
            recent: Cache::new(memory.bytes() / entry_bytes),
            _memory: memory,
        }
    }

    pub(super) async fn ask(self: Arc<Self>, Texts { source, rows }: Texts) -> Result<Answer> {
        let (mut vectors, mut unknown) = (HashMap::<&str, Vector>::new(), Vec::new());
        for (_, text) in &rows {
            if vectors.contains_key(text.as_str()) {
                continue;
            }
            let recent = self.recent.get(&xxh3_128(text.as_bytes()));
            if recent.is_none() {
                unknown.push(text.as_str());
            }
            vectors.insert(text, recent.flatten());
        }
        // A refusal does not say which text it is for, so the batch is halved until one is left.
        let mut parts = vec![&unknown[..]];
        while let Some(part) = parts.pop().filter(|part| !part.is_empty()) {
            let answered = match self.embed(part).await? {
                Some(answered) => answered
                    .into_iter()
                    .map(|vector| Some(vector.into()))
                    .collect(),
                None if part.len() > 1 => {
                    parts.extend(part.chunks(part.len().div_ceil(2)));
                    continue;
                }
                None => vec![None],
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

    /// `None` if one of the texts is to blame. That holds for a suspected text too, if it fails again although
    /// the provider embeds a plain text before and after.
    async fn embed(&self, texts: &[&str]) -> Result<Option<Vec<Vec<f32>>>> {
        let dimensions = self.column.dimensions();
        let mut outcome = self.provider.embed(texts, dimensions).await;
        if matches!(outcome, Err(ProviderError::TextSuspected(_))) {
            self.check_provider().await?;
            if texts.len() == 1 {
                outcome = self.provider.embed(texts, dimensions).await;
            }
        }
        match (outcome, texts) {
            (Ok(vectors), _) => Ok(Some(vectors)),
            (Err(ProviderError::ProviderFault(problem)), _) => Err(self.failed(&problem)),
            (Err(refusal), [text]) => {
                self.check_provider().await?;
                let (column, bytes) = (self.column.name(), text.len());
                tracing::warn!(column, bytes, "a row keeps a null vector: {refusal}");
                Ok(None)
            }
            (Err(_), _) => Ok(None),
        }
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
            Err(failure) => Err(self.failed(&failure.to_string())),
        }
    }

    fn failed(&self, problem: &str) -> Error {
        let (column, provider) = (self.column.name(), &self.column.provider);
        Error::Conflict(format!(
            "column `{column}`, provider `{provider}`: {problem}"
        ))
    }
}
