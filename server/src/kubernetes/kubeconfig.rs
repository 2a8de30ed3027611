//! Where the Kubernetes API server is, and how to sign in to it: from a kubeconfig, or from the pod.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::{Certificate, Client, Identity};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::time::timeout;

use crate::Failure;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const MAX_PLUGIN_TIME: Duration = Duration::from_secs(60);

/// A kubeconfig's current context.
pub(super) struct Context {
    pub(super) server: String,
    pub(super) namespace: String,
    cluster: Cluster,
    user: User,
    /// Relative paths start here.
    directory: PathBuf,
}

// Unknown keys are refused, since a proxy or an impersonation must not be skipped silently.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct Cluster {
    server: String,
    certificate_authority: Option<PathBuf>,
    certificate_authority_data: Option<String>,
    insecure_skip_tls_verify: bool,
    #[serde(rename = "disable-compression")]
    _disable_compression: IgnoredAny,
    #[serde(rename = "extensions")]
    _extensions: IgnoredAny,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct User {
    token: Option<String>,
    #[serde(rename = "tokenFile")]
    token_file: Option<PathBuf>,
    exec: Option<Plugin>,
    client_certificate: Option<PathBuf>,
    client_certificate_data: Option<String>,
    client_key: Option<PathBuf>,
    client_key_data: Option<String>,
    #[serde(rename = "extensions")]
    _extensions: IgnoredAny,
}

/// A program that prints a token, as the managed clouds' kubeconfigs have it.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Plugin {
    api_version: String,
    command: String,
    args: Option<Vec<String>>,
    env: Option<Vec<Variable>>,
}

#[derive(Deserialize)]
struct Variable {
    name: String,
    value: String,
}

impl Context {
    pub(super) fn from_file(path: &Path) -> Result<Self, Failure> {
        let file: Value = serde_yaml_ng::from_str(&std::fs::read_to_string(path)?)?;
        let find = |kind: &str, name: &Value| {
            let mut entries = file[format!("{kind}s")].as_array().into_iter().flatten();
            match entries.find(|entry| entry["name"] == *name) {
                Some(entry) => Ok(&entry[kind]),
                None => Err(format!("there is no {kind} {name}")),
            }
        };
        let context = find("context", &file["current-context"])?;
        let mut cluster = Cluster::deserialize(find("cluster", &context["cluster"])?)?;
        Ok(Self {
            server: std::mem::take(&mut cluster.server),
            namespace: match context["namespace"].as_str() {
                None | Some("") => "default".into(),
                Some(namespace) => namespace.into(),
            },
            cluster,
            user: match context["user"].as_str() {
                None | Some("") => User::default(),
                Some(_) => User::deserialize(find("user", &context["user"])?)?,
            },
            directory: std::path::absolute(path)?.with_file_name(""),
        })
    }

    pub(super) fn of_pod() -> Result<Self, Failure> {
        let variable = |name| std::env::var(name).map_err(|error| format!("{name}: {error}"));
        // The host is a name in some managed clusters, and an IPv6 address needs brackets.
        let mut host = variable("KUBERNETES_SERVICE_HOST")?;
        if host.contains(':') {
            host = format!("[{host}]");
        }
        let port: u16 = variable("KUBERNETES_SERVICE_PORT")?.parse()?;
        let directory = PathBuf::from(SERVICE_ACCOUNT);
        Ok(Self {
            server: format!("https://{host}:{port}"),
            namespace: String::from_utf8(read(&directory.join("namespace"))?)?,
            cluster: Cluster {
                certificate_authority: Some("ca.crt".into()),
                ..Cluster::default()
            },
            user: User {
                token_file: Some("token".into()),
                ..User::default()
            },
            directory,
        })
    }

    pub(super) fn client(&self) -> Result<Client, Failure> {
        let Self { cluster, user, .. } = self;
        let mut client = Client::builder()
            .no_proxy()
            .tls_danger_accept_invalid_certs(cluster.insecure_skip_tls_verify);
        let authority = self.pem(
            &cluster.certificate_authority_data,
            &cluster.certificate_authority,
        )?;
        if let Some(authority) = authority {
            client = client.tls_certs_only(Certificate::from_pem_bundle(&authority)?);
        }
        if let Some(certificate) =
            self.pem(&user.client_certificate_data, &user.client_certificate)?
        {
            let key = self.pem(&user.client_key_data, &user.client_key)?;
            let both = [certificate, key.unwrap_or_default()].join(&b'\n');
            client = client.identity(Identity::from_pem(&both)?);
        }
        Ok(client.build()?)
    }

    /// Reads the token afresh, since a file's or a plugin's is rotated.
    pub(super) async fn token(&self) -> Result<Option<String>, Failure> {
        if let Some(file) = &self.user.token_file {
            let text = String::from_utf8(read(&self.directory.join(file))?)?;
            return Ok(Some(text.trim().into()));
        }
        let Some(plugin) = &self.user.exec else {
            return Ok(self.user.token.clone());
        };
        match plugin.run(&self.directory).await {
            Ok(token) => Ok(Some(token)),
            Err(error) => Err(format!("`{}`: {error}", plugin.command).into()),
        }
    }

    fn pem(
        &self,
        data: &Option<String>,
        file: &Option<PathBuf>,
    ) -> Result<Option<Vec<u8>>, Failure> {
        Ok(match (data, file) {
            (Some(data), _) => Some(BASE64_STANDARD.decode(data.trim())?),
            (_, Some(file)) => Some(read(&self.directory.join(file))?),
            _ => None,
        })
    }
}

impl Plugin {
    async fn run(&self, directory: &Path) -> Result<String, Failure> {
        let program = match self.command.contains('/') {
            true => directory.join(&self.command),
            false => self.command.clone().into(),
        };
        let request = json!({
            "apiVersion": self.api_version,
            "kind": "ExecCredential",
            "spec": {"interactive": false},
        });
        let output = Command::new(program)
            .args(self.args.iter().flatten())
            .envs(self.env.iter().flatten().map(|set| (&set.name, &set.value)))
            .env("KUBERNETES_EXEC_INFO", request.to_string())
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .output();
        let output = timeout(MAX_PLUGIN_TIME, output).await??;
        if !output.status.success() {
            let reason = String::from_utf8_lossy(&output.stderr);
            return Err(format!("{}: {}", output.status, reason.trim()).into());
        }
        let credential: Value = serde_json::from_slice(&output.stdout)?;
        let token = credential["status"]["token"].as_str();
        Ok(token.ok_or("it printed no token")?.into())
    }
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()))
}
