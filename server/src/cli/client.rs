//! How the commands talk to a running server.

use std::error::Error;
use std::io::IsTerminal;

use memwal_storage::root_cause;
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Client, ClientBuilder, Method, RequestBuilder, Response, StatusCode};
use serde_json::Value;
use tokio_rustls::rustls::Error as TlsError;

use super::terminal::{cell, listing, print, properties};
use super::{Report, ReportFormat, Server};
use crate::process::exit;
use crate::{Failure, tls};

impl Report {
    pub(crate) async fn post(&self, segments: &[&str]) -> Result<(), Failure> {
        self.send(Method::POST, segments, None).await
    }

    /// Makes one call, and prints its answer.
    pub(crate) async fn send(
        &self,
        method: Method,
        segments: &[&str],
        body: Option<Value>,
    ) -> Result<(), Failure> {
        let answer = self.server.exchange(method, segments, body).await?;
        self.print(&answer, || properties(&answer))
    }

    /// Gets an answer, and prints these fields of each item in its list `member`.
    pub(crate) async fn list(
        &self,
        segments: &[&str],
        member: &str,
        fields: &[&str],
    ) -> Result<(), Failure> {
        let answer = self.server.call(Method::GET, segments).await?;
        self.print(&answer, || listing(&answer[member], fields))
    }

    pub(crate) fn print(
        &self,
        answer: &Value,
        as_table: impl FnOnce() -> String,
    ) -> Result<(), Failure> {
        match self.format {
            Some(ReportFormat::Table) => print(as_table()),
            None if std::io::stdout().is_terminal() => print(as_table()),
            _ => print(format!("{answer:#}\n")),
        }
    }
}

impl Server {
    /// A builder of clients that send the token and trust the given CA certificate.
    pub(crate) fn client(&self) -> Result<ClientBuilder, Failure> {
        let mut builder = Client::builder();
        if let Some(token) = self.token.as_ref().filter(|token| !token.is_empty()) {
            let mut bearer = HeaderValue::try_from(format!("Bearer {token}"))
                .map_err(|_| "the token has a character that no token can have")?;
            bearer.set_sensitive(true);
            builder = builder.default_headers([(AUTHORIZATION, bearer)].into_iter().collect());
        }
        if let Some(path) = &self.ca_cert {
            builder = builder.tls_certs_only(tls::read_authority(path)?);
        }
        Ok(builder)
    }

    pub(crate) fn request(
        &self,
        method: Method,
        segments: &[&str],
    ) -> Result<RequestBuilder, Failure> {
        let client = self.client()?.build()?;
        Ok(client.request(method, self.route(segments)?))
    }

    pub(crate) fn route(&self, segments: &[&str]) -> Result<reqwest::Url, Failure> {
        let mut url = self.url.clone();
        let unusable = |()| format!("{} is not an HTTP address", self.url);
        url.path_segments_mut()
            .map_err(unusable)?
            .pop_if_empty()
            .extend(["api", "v1"])
            .extend(segments);
        Ok(url)
    }

    /// Like [`Self::call`], with `None` if there is no such thing.
    pub(crate) async fn find(&self, segments: &[&str]) -> Result<Option<Value>, Failure> {
        let response = self
            .request(Method::GET, segments)?
            .send()
            .await
            .map_err(|error| self.silence(&error))?;
        match response.status() {
            StatusCode::NOT_FOUND => Ok(None),
            _ => Ok(Some(self.accept(response).await?.json().await?)),
        }
    }

    /// Explains why a request got no answer.
    pub(crate) fn silence(&self, error: &reqwest::Error) -> String {
        let url = &self.url;
        match certificate_error(error) {
            Some(cause) => format!("{url} is not trusted ({cause}); check --url and --ca-cert"),
            None if error.is_connect() => {
                format!("no server answers at {url}; start `memwal serve`, or give --url")
            }
            None => format!(
                "{url} did not answer ({}); the request may have taken effect",
                root_cause(error)
            ),
        }
    }

    /// Explains an answer that memwal cannot have given.
    pub(crate) fn foreign(&self, status: StatusCode) -> String {
        format!("{} answered {status}, and is not memwal", self.url)
    }

    /// Fails with the server's message, unless the status is a success.
    pub(crate) async fn send(&self, request: RequestBuilder) -> Result<Response, Failure> {
        let response = request.send().await.map_err(|error| self.silence(&error))?;
        self.accept(response).await
    }

    async fn accept(&self, response: Response) -> Result<Response, Failure> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body: Value = response.json().await.map_err(|_| self.foreign(status))?;
        let message = cell(&body["error"]["message"]);
        Err(exit::answered(Some(status), message))
    }

    pub(crate) async fn call(&self, method: Method, segments: &[&str]) -> Result<Value, Failure> {
        self.exchange(method, segments, None).await
    }

    pub(crate) async fn exchange(
        &self,
        method: Method,
        segments: &[&str],
        body: Option<Value>,
    ) -> Result<Value, Failure> {
        let mut request = self.request(method, segments)?;
        if let Some(body) = body {
            request = request.json(&body);
        }
        Ok(self.send(request).await?.json().await?)
    }
}

fn certificate_error<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a TlsError> {
    if let Some(found @ TlsError::InvalidCertificate(_)) = error.downcast_ref() {
        return Some(found);
    }
    // The `source` of an I/O error skips the error that it wraps.
    match error.downcast_ref::<std::io::Error>() {
        Some(wrapper) => certificate_error(wrapper.get_ref()?),
        None => certificate_error(error.source()?),
    }
}
