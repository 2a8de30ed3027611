//! A client for Confluent's schema registry.
//!
//! A record is bad only if the registry answers that its schema id is unknown. Any other failure stalls the
//! source until the registry recovers.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use memwal_decode::WriterSchema;
use parking_lot::Mutex;
use reqwest::{Client, StatusCode, Url};
use serde::Deserialize;

use crate::Error;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CACHED_SCHEMAS: usize = 1024;
const MAX_REFERENCES: usize = 256;
const MAX_ANSWER_BYTES: usize = 8 << 20;
const SCHEMA_NOT_FOUND: u32 = 40403;

pub(crate) type Schemas = HashMap<u32, Arc<WriterSchema>>;

#[derive(Clone)]
pub(crate) struct Endpoint {
    url: Url,
    /// `user:password`
    auth: Option<String>,
}

impl Endpoint {
    /// The URL may hold a user and a password too.
    pub(crate) fn new(url: &str, auth: Option<String>) -> Result<Self, String> {
        let url = Url::parse(url)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"));
        Ok(Self {
            url: url.ok_or("`schema_registry` must be an http or https address")?,
            auth,
        })
    }
}

pub(crate) struct Registry {
    endpoint: Endpoint,
    client: Client,
    /// An id's schema never changes.
    cache: Mutex<Schemas>,
}

#[derive(Deserialize)]
struct Registered {
    schema: String,
    #[serde(rename = "schemaType")]
    schema_type: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Deserialize)]
struct Reference {
    name: String,
    subject: String,
    version: i64,
}

#[derive(Deserialize)]
struct ErrorBody {
    error_code: u32,
}

impl Registry {
    pub(crate) fn new(endpoint: Endpoint) -> Result<Self, String> {
        let client = Client::builder().timeout(TIMEOUT).build();
        Ok(Self {
            endpoint,
            client: client.map_err(describe)?,
            cache: Mutex::default(),
        })
    }

    /// Ids that are not registered are left out.
    pub(crate) async fn schemas(&self, ids: BTreeSet<u32>) -> Result<Schemas, Error> {
        let mut schemas = Schemas::new();
        // The registry's ids are i32. It answers a larger one like a wrong URL, which would stall the source.
        for id in ids.into_iter().filter(|id| i32::try_from(*id).is_ok()) {
            let cached = self.cache.lock().get(&id).cloned();
            let schema = match cached {
                Some(schema) => Some(schema),
                None => self.fetch(id).await.map_err(|why| {
                    Error::Upstream(format!("schema registry, schema {id}: {why}"))
                })?,
            };
            if let Some(schema) = schema {
                schemas.insert(id, schema);
            }
        }
        Ok(schemas)
    }

    async fn fetch(&self, id: u32) -> Result<Option<Arc<WriterSchema>>, String> {
        let Some(root) = self.get(&["schemas", "ids", &id.to_string()]).await? else {
            return Ok(None);
        };
        let mut wanted = root.references.unwrap_or_default();
        let mut references: Vec<(String, String)> = Vec::new();
        while let Some(reference) = wanted.pop() {
            let (name, version) = (reference.name, reference.version.to_string());
            if references.iter().any(|(known, _)| *known == name) {
                continue;
            }
            let path: [&str; 4] = ["subjects", &reference.subject, "versions", &version];
            let found = self.get(&path).await?;
            let found = found
                .filter(|_| references.len() < MAX_REFERENCES)
                .ok_or_else(|| format!("cannot get its reference `{name}`"))?;
            wanted.extend(found.references.unwrap_or_default());
            references.push((name, found.schema));
        }
        let schema_type = root.schema_type.as_deref().unwrap_or("AVRO");
        let schema = WriterSchema::new(schema_type, &root.schema, &references);
        let schema = Arc::new(schema.map_err(|why| format!("it cannot be used: {why}"))?);
        let mut cache = self.cache.lock();
        if cache.len() >= MAX_CACHED_SCHEMAS {
            cache.clear();
        }
        cache.insert(id, schema.clone());
        Ok(Some(schema))
    }

    async fn get(&self, segments: &[&str]) -> Result<Option<Registered>, String> {
        let mut url = self.endpoint.url.clone();
        url.path_segments_mut()
            .map_err(|()| "its address has no path")?
            .pop_if_empty()
            .extend(segments);
        let mut request = self.client.get(url);
        if let Some(auth) = &self.endpoint.auth {
            let (user, password) = auth.split_once(':').unwrap_or((auth, ""));
            request = request.basic_auth(user, Some(password));
        }
        let mut response = request.send().await.map_err(describe)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(describe)? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_ANSWER_BYTES {
                return Err("the answer is too large".into());
            }
        }
        let is_unknown = || {
            serde_json::from_slice(&body)
                .is_ok_and(|refusal: ErrorBody| refusal.error_code == SCHEMA_NOT_FOUND)
        };
        match response.status() {
            StatusCode::OK => serde_json::from_slice(&body)
                .map(Some)
                .map_err(|_| "the answer is not a schema".into()),
            StatusCode::NOT_FOUND if is_unknown() => Ok(None),
            status => Err(format!("the registry answered {status}")),
        }
    }
}

/// Leaves out the URL, which may hold a password.
fn describe(error: reqwest::Error) -> String {
    memwal_storage::root_cause(&error.without_url()).to_string()
}
