//! Calls to other nodes, and authentication of the calls from them.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use axum::http::{HeaderMap, header};
use bytes::Bytes;
use memwal_ingest::{CallFailure, Membership, Node};
use serde_json::Value;
use tokio::sync::watch;

pub(crate) const CALL_ROUTE: &str = "/internal/call";
pub(crate) const SOURCE_ROUTE: &str = "/internal/source";

const MAX_CONNECT_TIME: Duration = Duration::from_secs(2);
/// Longer than a node waits for its storage.
const MAX_CALL_TIME: Duration = Duration::from_secs(45);
/// Shorter than a node keeps an idle connection, so that no call is sent into one that is closing.
const MAX_IDLE_TIME: Duration = Duration::from_secs(20);
/// How long a node that has left the membership has to finish a call.
const DEPARTURE_GRACE: Duration = Duration::from_secs(2);

/// The key that all nodes share. It is never sent: a call carries a token derived from the receiver's node
/// id, valid until that node leaves. So whoever inherits a dead node's address learns nothing of use.
#[derive(Clone)]
pub(super) struct Secret([u8; 32]);

impl Secret {
    pub(super) fn new(text: &str) -> Self {
        let context = "memwal calls between nodes";
        Self(blake3::derive_key(context, text.as_bytes()))
    }

    fn token(&self, node_id: &str) -> blake3::Hash {
        blake3::keyed_hash(&self.0, node_id.as_bytes())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

#[derive(Debug)]
pub(crate) struct Peers {
    client: reqwest::Client,
    scheme: &'static str,
    secret: Secret,
    membership: watch::Receiver<Arc<Membership>>,
}

impl Peers {
    /// With an `authority`, calls use TLS.
    pub(super) fn new(
        secret: &Secret,
        membership: watch::Receiver<Arc<Membership>>,
        authority: Option<Vec<reqwest::Certificate>>,
    ) -> reqwest::Result<Self> {
        let scheme = if authority.is_some() { "https" } else { "http" };
        let mut builder = reqwest::Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(MAX_CONNECT_TIME)
            .timeout(MAX_CALL_TIME)
            .pool_idle_timeout(MAX_IDLE_TIME);
        if let Some(authority) = authority {
            // Nodes come and go at addresses that no certificate can list. The authority vouches for them.
            builder = builder
                .tls_certs_only(authority)
                .tls_danger_accept_invalid_hostnames(true);
        }
        Ok(Self {
            client: builder.build()?,
            scheme,
            secret: secret.clone(),
            membership,
        })
    }

    pub(crate) fn is_from_a_node(&self, headers: &HeaderMap) -> bool {
        let token = headers
            .get(header::AUTHORIZATION)
            .and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
        // Hashes compare in constant time.
        token.and_then(|token| blake3::Hash::from_hex(token).ok())
            == Some(self.secret.token(&self.membership.borrow().own_id))
    }

    /// Gives up soon after the node has left the membership, since a paused one would never answer.
    pub(crate) async fn post(
        &self,
        node: &Node,
        route: &str,
        body: Bytes,
    ) -> Result<Bytes, CallFailure> {
        let request = self
            .client
            .post(format!("{}://{}{route}", self.scheme, node.address))
            .bearer_auth(self.secret.token(&node.id))
            .body(body);
        let mut membership = self.membership.clone();
        let departure = async move {
            drop(membership.wait_for(|live| !live.has(&node.id)).await);
            tokio::time::sleep(DEPARTURE_GRACE).await;
        };
        tokio::select! {
            outcome = send(request) => outcome,
            () = departure => Err(CallFailure::Unanswered("it has left the cluster".into())),
        }
    }
}

async fn send(request: reqwest::RequestBuilder) -> Result<Bytes, CallFailure> {
    let failure = |error: reqwest::Error| match error.is_connect() {
        true => CallFailure::Undelivered("it accepts no connection".into()),
        false => CallFailure::Unanswered(error.without_url().to_string()),
    };
    let response = request.send().await.map_err(failure)?;
    let (status, body) = (response.status(), response.bytes().await.map_err(failure)?);
    if status.is_success() {
        return Ok(body);
    }
    let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
    let reason = answer["error"]["message"]
        .as_str()
        .map_or_else(|| status.to_string(), String::from);
    Err(match status.is_client_error() {
        true => CallFailure::Undelivered(reason),
        false => CallFailure::Unanswered(reason),
    })
}
