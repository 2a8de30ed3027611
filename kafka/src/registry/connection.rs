//! HTTP calls to a schema registry, with its TLS and its credentials.

use std::time::Duration;

use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use reqwest::{Certificate, Client, Identity, RequestBuilder, StatusCode, Url};
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::Instant;
use url::form_urlencoded::byte_serialize;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 8 << 20;
/// Assumed of a token whose issuer does not say.
const DEFAULT_TOKEN_SECONDS: u32 = 300;

pub(crate) struct Connection {
    /// It may hold a user and a password too.
    url: Url,
    authentication: Authentication,
    headers: HeaderMap,
    client: Client,
}

pub(crate) enum Authentication {
    None,
    /// `user:password`
    Basic(String),
    Bearer(String),
    OAuth(Box<OAuthClient>),
}

/// The contents of PEM files.
pub(crate) struct Tls {
    pub(crate) authorities: Option<Vec<u8>>,
    pub(crate) certificate: Option<Vec<u8>>,
    pub(crate) key: Option<Vec<u8>>,
}

/// Gets tokens by OAuth's client credentials grant.
pub(crate) struct OAuthClient {
    token_url: Url,
    id: String,
    secret: String,
    scope: Option<String>,
    /// The current token, and when to replace it.
    token: Mutex<Option<(String, Instant)>>,
}

#[derive(Deserialize)]
struct Issued {
    access_token: String,
    /// Some issuers send the number as a string.
    #[serde(default)]
    expires_in: serde_json::Value,
}

impl Connection {
    pub(crate) fn new(
        url: &str,
        authentication: Authentication,
        headers: &[(&str, String)],
        tls: Tls,
    ) -> Result<Self, String> {
        let header = |(name, value): &(&str, String)| {
            let parsed = name
                .parse::<HeaderName>()
                .ok()
                .zip(value.parse::<HeaderValue>().ok());
            parsed
                .ok_or_else(|| format!("`schema_registry_headers`: `{name}` is not a valid header"))
        };
        if matches!(&authentication, Authentication::Bearer(token) if token.parse::<HeaderValue>().is_err())
        {
            return Err("`schema_registry_token` has a line break, or another character that no header can have".into());
        }
        Ok(Self {
            url: http_url("schema_registry", url)?,
            headers: headers.iter().map(header).collect::<Result<_, _>>()?,
            client: tls.client()?,
            authentication,
        })
    }

    pub(super) async fn get(
        &self,
        segments: &[&str],
        query: &[(&str, &str)],
    ) -> Result<(StatusCode, Vec<u8>), String> {
        let mut url = self.url.clone();
        url.path_segments_mut()
            .map_err(|()| "its address has no path")?
            .pop_if_empty()
            .extend(segments);
        let request = self
            .client
            .get(url)
            .query(query)
            .headers(self.headers.clone());
        let request = match &self.authentication {
            Authentication::None => request,
            Authentication::Basic(pair) => {
                let (user, password) = pair.split_once(':').unwrap_or((pair, ""));
                request.basic_auth(user, Some(password))
            }
            Authentication::Bearer(token) => request.bearer_auth(token),
            Authentication::OAuth(oauth) => {
                let token = oauth.token(&self.client).await;
                request.bearer_auth(token.map_err(|why| format!("cannot get a token: {why}"))?)
            }
        };
        let (status, body) = send(request).await?;
        if let (StatusCode::UNAUTHORIZED, Authentication::OAuth(oauth)) =
            (status, &self.authentication)
        {
            *oauth.token.lock().await = None;
        }
        Ok((status, body))
    }
}

impl Tls {
    fn client(self) -> Result<Client, String> {
        let mut builder = Client::builder().timeout(TIMEOUT);
        if let Some(pem) = self.authorities {
            let authorities = Certificate::from_pem_bundle(&pem)
                .ok()
                .filter(|all| !all.is_empty());
            builder = builder.tls_certs_merge(
                authorities.ok_or("`schema_registry_ca` holds no PEM certificate")?,
            );
        }
        match (self.certificate, self.key) {
            (None, None) => {}
            (Some(certificate), Some(key)) => {
                let identity = Identity::from_pem(&[certificate, key].join(&b'\n'));
                builder = builder.identity(identity.map_err(|_| {
                    "`schema_registry_certificate` and `schema_registry_key` must be PEM files, and the key not encrypted"
                })?);
            }
            _ => {
                return Err(
                    "`schema_registry_certificate` and `schema_registry_key` go together".into(),
                );
            }
        }
        builder.build().map_err(describe)
    }
}

impl OAuthClient {
    pub(crate) fn new(
        token_url: &str,
        id: String,
        secret: String,
        scope: Option<String>,
    ) -> Result<Self, String> {
        Ok(Self {
            token_url: http_url("token_url", token_url)?,
            token: Mutex::default(),
            id,
            secret,
            scope,
        })
    }

    /// A token is replaced after four fifths of its lifetime.
    async fn token(&self, client: &Client) -> Result<String, String> {
        let mut current = self.token.lock().await;
        if let Some((token, _)) = current
            .as_ref()
            .filter(|(_, until)| Instant::now() < *until)
        {
            return Ok(token.clone());
        }
        let mut form = vec![("grant_type", "client_credentials")];
        form.extend(self.scope.as_deref().map(|scope| ("scope", scope)));
        // RFC 6749, section 2.3.1, has both form-encoded first.
        let [id, secret] =
            [&self.id, &self.secret].map(|text| String::from_iter(byte_serialize(text.as_bytes())));
        let request = client
            .post(self.token_url.clone())
            .basic_auth(id, Some(secret));
        let asked_at = Instant::now();
        let issued: Issued = match send(request.form(&form)).await? {
            (StatusCode::OK, body) => {
                serde_json::from_slice(&body).map_err(|_| "the answer has no `access_token`")?
            }
            (status, _) => return Err(format!("`token_url` answered {status}")),
        };
        let seconds = issued.expires_in.to_string().trim_matches('"').parse();
        let lifetime = Duration::from_secs(seconds.unwrap_or(DEFAULT_TOKEN_SECONDS).into());
        *current = Some((issued.access_token.clone(), asked_at + lifetime * 4 / 5));
        Ok(issued.access_token)
    }
}

fn http_url(setting: &str, text: &str) -> Result<Url, String> {
    let url = Url::parse(text).ok();
    url.filter(|url| matches!(url.scheme(), "http" | "https"))
        .ok_or_else(|| format!("`{setting}` must be an http or https address"))
}

async fn send(request: RequestBuilder) -> Result<(StatusCode, Vec<u8>), String> {
    let mut response = request.send().await.map_err(describe)?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(describe)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_ANSWER_BYTES {
            return Err("the answer is too large".into());
        }
    }
    Ok((response.status(), body))
}

/// Leaves out the URL, which may hold a password.
fn describe(error: reqwest::Error) -> String {
    memwal_storage::root_cause(&error.without_url()).to_string()
}
