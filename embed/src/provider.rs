//! Calls to one provider, within its limits on concurrency and rate.

use std::fmt;
use std::time::Duration;

use memwal_storage::{Backoff, root_cause};
use parking_lot::Mutex;
use reqwest::header::RETRY_AFTER;
use reqwest::{Client, StatusCode, Url};
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until};

use crate::{Error, ProviderConfig, reply};

/// The API takes 300,000 tokens in a request, and no token is shorter than a byte.
pub const MAX_BATCH_BYTES: usize = 300_000;
const MAX_ATTEMPTS: usize = 5;
const MAX_BACKOFF: Duration = Duration::from_secs(2);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// What an answer may take for each number, with the spaces of pretty-printed JSON, and besides them.
const BYTES_PER_NUMBER: usize = 64;
const SPARE_BYTES: usize = 1 << 20;

pub struct Provider {
    config: ProviderConfig,
    endpoint: Url,
    client: Client,
    batch_size: usize,
    concurrency: usize,
    calls: Semaphore,
    /// Set by `Retry-After`, for all calls.
    not_before: Mutex<Instant>,
}

enum Failure {
    Final(Error),
    Transient(Error),
}

/// Shows only the model, since the rest may hold a key.
impl fmt::Debug for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Provider")
            .field("model", &self.config.model)
            .finish_non_exhaustive()
    }
}

impl Provider {
    pub fn new(config: ProviderConfig) -> Result<Self, String> {
        let client = Client::builder().timeout(config.timeout()?).build();
        Ok(Self {
            endpoint: config.endpoint()?,
            client: client.map_err(describe)?,
            batch_size: config.batch_size()?,
            concurrency: config.concurrency()?,
            calls: Semaphore::new(config.concurrency()?),
            not_before: Instant::now().into(),
            config,
        })
    }

    /// Vectors can be compared only if this is the same.
    pub fn model(&self) -> &str {
        &self.config.model
    }

    pub fn batch_size(&self) -> usize {
        self.batch_size
    }

    pub fn concurrency(&self) -> usize {
        self.concurrency
    }

    /// One vector of `dimensions` numbers for each text, in order. Transient failures are retried a few times.
    pub async fn embed(&self, texts: &[&str], dimensions: usize) -> Result<Vec<Vec<f32>>, Error> {
        let (mut backoff, mut attempts) = (Backoff::up_to(MAX_BACKOFF), 0);
        loop {
            attempts += 1;
            let problem = match self.call(texts, dimensions).await {
                Ok(body) => match reply::vectors(&body, texts.len(), dimensions) {
                    Ok(vectors) => return Ok(vectors),
                    Err(problem) => problem,
                },
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Transient(problem)) => problem,
            };
            if attempts == MAX_ATTEMPTS {
                return Err(problem);
            }
            sleep(backoff.failed()).await;
        }
    }

    /// The body of an error is never used: it may quote the key, or a text.
    async fn call(&self, texts: &[&str], dimensions: usize) -> Result<Vec<u8>, Failure> {
        let mut body =
            json!({ "model": self.config.model, "input": texts, "encoding_format": "float" });
        if let Some(dimensions) = self.config.dimensions {
            body["dimensions"] = dimensions.into();
        }
        let mut request = self.client.post(self.endpoint.clone()).json(&body);
        if let Some(key) = &self.config.api_key {
            request = request.bearer_auth(key);
        }
        let _call = self.calls.acquire().await;
        while let Some(until) = self.paused_until() {
            sleep_until(until).await;
        }
        let transient = |error| Failure::Transient(Error::TextSuspected(describe(error)));
        let mut response = request.send().await.map_err(transient)?;
        let status = response.status();
        if !status.is_success() {
            let asked = response
                .headers()
                .get(RETRY_AFTER)
                .and_then(|header| reply::retry_after(header.to_str().ok()?));
            let mut not_before = self.not_before.lock();
            *not_before =
                (*not_before).max(Instant::now() + asked.unwrap_or_default().min(MAX_RETRY_AFTER));
            return Err(classify(status));
        }
        let (mut answer, limit) = (
            Vec::new(),
            texts.len() * dimensions * BYTES_PER_NUMBER + SPARE_BYTES,
        );
        while let Some(chunk) = response.chunk().await.map_err(transient)? {
            answer.extend_from_slice(&chunk);
            if answer.len() > limit {
                let problem =
                    format!("its answer is too large for vectors of {dimensions} numbers");
                return Err(Failure::Final(Error::ProviderFault(problem)));
            }
        }
        Ok(answer)
    }

    fn paused_until(&self) -> Option<Instant> {
        Some(*self.not_before.lock()).filter(|until| *until > Instant::now())
    }
}

fn classify(status: StatusCode) -> Failure {
    let problem = format!("it answered {status}");
    match status.as_u16() {
        400 | 413 | 422 => Failure::Final(Error::Refused(status)),
        403 => Failure::Final(Error::TextSuspected(problem)),
        500 | 502 | 504 => Failure::Transient(Error::TextSuspected(problem)),
        408 | 409 | 429 | 500.. => Failure::Transient(Error::ProviderFault(problem)),
        _ => Failure::Final(Error::ProviderFault(problem)),
    }
}

/// Leaves out the URL, which may hold a key.
fn describe(error: reqwest::Error) -> String {
    root_cause(&error.without_url()).to_string()
}
