//! A `[providers.x]` section.

use std::time::Duration;

use reqwest::Url;
use serde::Deserialize;

/// The API's limit on the texts of one request.
const MAX_BATCH_SIZE: usize = 2048;
const MAX_CONCURRENCY: usize = 256;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProviderConfig {
    /// Without the final `/embeddings`.
    pub url: String,
    pub api_key: Option<String>,
    pub(crate) model: String,
    /// Asks a model that can shorten its vectors for this length.
    pub(crate) dimensions: Option<u32>,
    batch_size: Option<usize>,
    concurrency: Option<usize>,
    timeout: Option<String>,
}

impl ProviderConfig {
    pub(crate) fn endpoint(&self) -> Result<Url, String> {
        let invalid = "`url` must be an http or https address";
        let mut url = Url::parse(&self.url)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or(invalid)?;
        url.path_segments_mut()
            .map_err(|()| invalid)?
            .pop_if_empty()
            .push("embeddings");
        Ok(url)
    }

    pub(crate) fn batch_size(&self) -> Result<usize, String> {
        within("batch_size", self.batch_size.unwrap_or(32), MAX_BATCH_SIZE)
    }

    pub(crate) fn concurrency(&self) -> Result<usize, String> {
        within(
            "concurrency",
            self.concurrency.unwrap_or(4),
            MAX_CONCURRENCY,
        )
    }

    pub(crate) fn timeout(&self) -> Result<Duration, String> {
        let parsed = humantime::parse_duration(self.timeout.as_deref().unwrap_or("60s")).ok();
        let allowed = Duration::from_millis(1)..=Duration::from_secs(3600);
        parsed
            .filter(|timeout| allowed.contains(timeout))
            .ok_or("`timeout` must be a duration of at most an hour, such as \"60s\"".into())
    }
}

fn within(setting: &str, value: usize, most: usize) -> Result<usize, String> {
    let allowed = (1..=most).contains(&value).then_some(value);
    allowed.ok_or_else(|| format!("`{setting}` must be from 1 to {most}"))
}
