//! One cluster's Leases on the Kubernetes API server.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams, Preconditions};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Config, ResourceExt};

use super::Settings;
use crate::Failure;

const CLUSTER_LABEL: &str = "memwal/cluster";

/// Losing a race for a Lease is not an error: the next listing shows who has won.
#[derive(Debug)]
pub(super) struct LeaseApi {
    api: Api<Lease>,
    cluster: String,
    pub(super) duration: Duration,
}

impl LeaseApi {
    pub(super) async fn new(settings: &Settings) -> Result<Self, Failure> {
        // Whichever cluster the user's own kubeconfig happens to name is never used.
        let config = match &settings.kubeconfig {
            Some(path) => {
                let read = async {
                    Config::from_custom_kubeconfig(
                        Kubeconfig::read_from(path)?,
                        &KubeConfigOptions::default(),
                    )
                    .await
                };
                read.await
                    .map_err(|error| format!("{}: {error}", path.display()))?
            }
            None => Config::incluster().map_err(|error| {
                format!("outside a pod, a cluster needs --kubeconfig ({error})")
            })?,
        };
        Ok(Self {
            api: Api::default_namespaced(config.try_into()?),
            cluster: settings.name.clone(),
            duration: settings.lease,
        })
    }

    pub(super) async fn list(&self) -> kube::Result<Vec<Lease>> {
        let ours = ListParams::default().labels(&format!("{CLUSTER_LABEL}={}", self.cluster));
        Ok(self.api.list(&ours).await?.items)
    }

    /// False if it has changed since it was listed.
    pub(super) async fn renew(&self, lease: &Lease) -> kube::Result<bool> {
        let renewed = Lease {
            metadata: lease.metadata.clone(),
            spec: Some(self.spec(holder(lease))),
        };
        has_won(
            self.api
                .replace(&lease.name_any(), &PostParams::default(), &renewed)
                .await,
        )
    }

    /// The Lease's name has a hash of `subject`, since a table's name or an address may not be valid in it.
    pub(super) async fn create<const N: usize>(
        &self,
        holder: &str,
        kind: &str,
        subject: &str,
        annotations: [(&str, String); N],
    ) -> kube::Result<()> {
        let metadata = ObjectMeta {
            name: Some(format!(
                "{}-{kind}-{:.16}",
                self.cluster,
                blake3::hash(subject.as_bytes()).to_hex()
            )),
            labels: Some([(CLUSTER_LABEL.into(), self.cluster.clone())].into()),
            annotations: Some(annotations.map(|(key, value)| (key.into(), value)).into()),
            ..ObjectMeta::default()
        };
        let lease = Lease {
            metadata,
            spec: Some(self.spec(holder)),
        };
        has_won(self.api.create(&PostParams::default(), &lease).await).map(drop)
    }

    /// Does nothing if the Lease was renewed since it was listed.
    pub(super) async fn delete(&self, lease: &Lease) -> kube::Result<()> {
        let unchanged = Preconditions {
            resource_version: lease.resource_version(),
            uid: lease.uid(),
        };
        has_won(
            self.api
                .delete(
                    &lease.name_any(),
                    &DeleteParams::default().preconditions(unchanged),
                )
                .await,
        )
        .map(drop)
    }

    fn spec(&self, holder: &str) -> LeaseSpec {
        LeaseSpec {
            holder_identity: Some(holder.into()),
            lease_duration_seconds: Some(self.duration.as_secs() as i32),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        }
    }
}

/// False if another node has changed the Lease first.
fn has_won<T>(outcome: kube::Result<T>) -> kube::Result<bool> {
    match outcome {
        Ok(_) => Ok(true),
        Err(kube::Error::Api(status))
            if status.is_conflict() || status.is_already_exists() || is_lease_gone(&status) =>
        {
            Ok(false)
        }
        Err(error) => Err(error),
    }
}

/// Checks the kind, because a missing namespace is "not found" too.
fn is_lease_gone(status: &kube::core::Status) -> bool {
    status.is_not_found()
        && status
            .details
            .as_ref()
            .is_some_and(|details| details.kind == "leases")
}

pub(super) fn annotation<'a>(lease: &'a Lease, key: &str) -> Option<&'a str> {
    lease.annotations().get(key).map(String::as_str)
}

pub(super) fn holder(lease: &Lease) -> &str {
    lease
        .spec
        .as_ref()
        .and_then(|spec| spec.holder_identity.as_deref())
        .unwrap_or_default()
}

pub(super) fn duration(lease: &Lease) -> Duration {
    let seconds = lease
        .spec
        .as_ref()
        .and_then(|spec| spec.lease_duration_seconds);
    Duration::from_secs(seconds.unwrap_or(0).unsigned_abs().into())
}
