//! One cluster's Leases on the Kubernetes API server.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use reqwest::{Client, RequestBuilder, Response, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::Settings;
use super::kubeconfig::Context;
use super::token::Token;
use crate::Failure;

const CLUSTER_LABEL: &str = "memwal/cluster";

#[derive(Debug, Deserialize)]
pub(super) struct Lease {
    metadata: Metadata,
    #[serde(default)]
    spec: Spec,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: String,
    uid: String,
    resource_version: String,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
    /// A renewal replaces the whole Lease, so it sends these back.
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    holder_identity: String,
    lease_duration_seconds: u64,
}

impl Lease {
    /// Every change to a Lease gives it a new version.
    pub(super) fn version(&self) -> &str {
        &self.metadata.resource_version
    }

    pub(super) fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.get(key).map(String::as_str)
    }

    pub(super) fn holder(&self) -> &str {
        &self.spec.holder_identity
    }

    pub(super) fn duration(&self) -> Duration {
        Duration::from_secs(self.spec.lease_duration_seconds)
    }
}

/// Losing a race for a Lease is not an error: the next listing shows who has won.
pub(super) struct LeaseApi {
    client: Client,
    token: Token,
    url: String,
    cluster: String,
    pub(super) duration: Duration,
}

impl LeaseApi {
    pub(super) async fn new(settings: &Settings) -> Result<Self, Failure> {
        let connect = |context: Context| Ok((context.client()?, context));
        // Whichever cluster the user's own kubeconfig happens to name is never used.
        let (client, context) = match &settings.kubeconfig {
            Some(path) => Context::from_file(path)
                .and_then(connect)
                .map_err(|error| format!("{}: {error}", path.display()))?,
            None => Context::of_pod().and_then(connect).map_err(|error| {
                format!("outside a pod, a cluster needs --kubeconfig ({error})")
            })?,
        };
        let url = format!(
            "{}/apis/coordination.k8s.io/v1/namespaces/{}/leases",
            context.server.trim_end_matches('/'),
            context.namespace.trim()
        );
        Ok(Self {
            client,
            token: Token::new(context).await?,
            url,
            cluster: settings.name.clone(),
            duration: settings.lease,
        })
    }

    pub(super) async fn list(&self) -> Result<Vec<Lease>, Failure> {
        #[derive(Deserialize)]
        struct List {
            items: Vec<Lease>,
        }
        let ours = [("labelSelector", format!("{CLUSTER_LABEL}={}", self.cluster))];
        let response = self.send(self.client.get(&self.url).query(&ours)).await?;
        let response = response.ok_or("it refused to list them")?;
        Ok(response.json::<List>().await?.items)
    }

    /// False if it has changed since it was listed.
    pub(super) async fn renew(&self, lease: &Lease) -> Result<bool, Failure> {
        let renewed = self.body(json!(lease.metadata), lease.holder());
        let request = self.client.put(self.url_of(lease)).json(&renewed);
        Ok(self.send(request).await?.is_some())
    }

    /// The Lease's name has a hash of `subject`, since a table's name or an address may not be valid in it.
    pub(super) async fn create(
        &self,
        holder: &str,
        kind: &str,
        subject: &str,
        annotations: Value,
    ) -> Result<(), Failure> {
        let hash = blake3::hash(subject.as_bytes()).to_hex();
        let metadata = json!({
            "name": format!("{}-{kind}-{hash:.16}", self.cluster),
            "labels": {CLUSTER_LABEL: self.cluster},
            "annotations": annotations,
        });
        let lease = self.body(metadata, holder);
        self.send(self.client.post(&self.url).json(&lease)).await?;
        Ok(())
    }

    /// Does nothing if the Lease was renewed since it was listed.
    pub(super) async fn delete(&self, lease: &Lease) -> Result<(), Failure> {
        let unchanged = json!({"resourceVersion": lease.version(), "uid": lease.metadata.uid});
        let options = json!({"preconditions": unchanged});
        let request = self.client.delete(self.url_of(lease)).json(&options);
        self.send(request).await?;
        Ok(())
    }

    fn url_of(&self, lease: &Lease) -> String {
        format!("{}/{}", self.url, lease.metadata.name)
    }

    fn body(&self, metadata: Value, holder: &str) -> Value {
        json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": metadata,
            "spec": {
                "holderIdentity": holder,
                "leaseDurationSeconds": self.duration.as_secs(),
                "renewTime": humantime::format_rfc3339_micros(SystemTime::now()).to_string(),
            },
        })
    }

    /// `None` if another node has created, changed or deleted the Lease first.
    async fn send(&self, request: RequestBuilder) -> Result<Option<Response>, Failure> {
        let response = self.token.sign(request).send().await?;
        let code = response.status();
        if code.is_success() {
            return Ok(Some(response));
        }
        let status: Value = response.json().await.unwrap_or_default();
        match code {
            StatusCode::CONFLICT => return Ok(None),
            // A missing namespace is "not found" too.
            StatusCode::NOT_FOUND if status["details"]["kind"] == "leases" => return Ok(None),
            StatusCode::UNAUTHORIZED => self.token.mark_refused(),
            _ => {}
        }
        match status["message"].as_str() {
            Some(message) => Err(message.into()),
            None => Err(code.to_string().into()),
        }
    }
}

impl std::fmt::Debug for LeaseApi {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.url)
    }
}
