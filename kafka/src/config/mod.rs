//! A `[[kafka]]` section, and the checked settings that it stands for.

mod properties;
pub(crate) mod secrets;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use memwal_decode::ReadOptions;
use memwal_ingest::offsets::TopicPartition;
use memwal_storage::TableName;
use rdkafka::ClientConfig;
use regex::Regex;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::dead_letters;
use crate::format::decoding::{Decoding, Format, KeyFormat, Metadata, TextFormats};
use crate::registry::connection::{Authentication, Connection, OAuthClient, Tls};
use crate::source::brokers::OffsetSpec;
use crate::source::client::explain;
use crate::source::msk::MskSigner;
use secrets::{Allowed, Resolver, Secrets};

/// A Kafka source, as the configuration file or a request describes it.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SourceConfig {
    pub(crate) name: Option<String>,
    brokers: String,
    msk_region: Option<String>,
    cluster: Option<String>,
    topic: Option<String>,
    #[serde(default)]
    topics: Vec<String>,
    topic_pattern: Option<String>,
    table: Option<String>,
    #[serde(default)]
    format: Format,
    #[serde(default)]
    key_format: KeyFormat,
    #[serde(default)]
    metadata: Vec<Metadata>,
    select: Option<String>,
    #[serde(rename = "where")]
    filter: Option<String>,
    decimal: Option<String>,
    dates: Option<String>,
    epoch: Option<String>,
    start: Option<String>,
    #[serde(default)]
    on_error: OnBadRecord,
    #[serde(default)]
    on_lost_offsets: OnLostOffsets,
    #[serde(default)]
    on_truncate: OnTruncate,
    #[serde(default)]
    on_key_change: OnKeyChange,
    unavailable_value: Option<String>,
    schema_registry: Option<String>,
    schema_registry_auth: Option<String>,
    schema_registry_token: Option<String>,
    schema_registry_oauth: Option<OAuthConfig>,
    #[serde(default)]
    schema_registry_headers: BTreeMap<String, String>,
    schema_registry_ca: Option<String>,
    schema_registry_certificate: Option<String>,
    schema_registry_key: Option<String>,
    #[serde(default)]
    properties: BTreeMap<String, serde_json::Value>,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct OAuthConfig {
    token_url: String,
    client_id: String,
    client_secret: String,
    scope: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum OnKeyChange {
    #[default]
    Stop,
    Ignore,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum OnTruncate {
    #[default]
    Stop,
    Apply,
    Ignore,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum OnBadRecord {
    #[default]
    DeadLetter,
    Stop,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum OnLostOffsets {
    #[default]
    Stop,
    Earliest,
}

#[derive(Debug)]
pub(crate) enum Subscription {
    Topics(Vec<String>),
    Pattern(Regex),
}

pub(crate) struct Settings {
    pub(crate) name: String,
    pub(crate) subscription: Subscription,
    pub(crate) decoding: Decoding,
    pub(crate) start: OffsetSpec,
    pub(crate) on_error: OnBadRecord,
    pub(crate) on_lost_offsets: OnLostOffsets,
    pub(crate) on_truncate: OnTruncate,
    pub(crate) on_key_change: OnKeyChange,
    pub(crate) registry: Option<Arc<Connection>>,
    pub(crate) msk: Option<Arc<MskSigner>>,
    pub(crate) client: ClientConfig,
    pub(crate) secrets: Secrets,
    pub(crate) batch_bytes: usize,
    table: Option<String>,
    cluster: Option<String>,
}

/// Shows only the name, since the other fields may hold passwords.
impl fmt::Debug for SourceConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SourceConfig")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}

impl SourceConfig {
    /// `allowed` limits a source that a request has defined. One from the configuration file has no limits.
    pub(crate) fn settle(
        self,
        memory_bytes: usize,
        allowed: Option<&Allowed>,
    ) -> Result<Settings, String> {
        let mut resolver = Resolver::new(allowed);
        let client = self.client(memory_bytes, &mut resolver)?;
        let registry = self.registry(&mut resolver)?.map(Arc::new);
        let msk = self.msk(&mut resolver)?.map(Arc::new);
        let topics: Vec<_> = self.topic.into_iter().chain(self.topics).collect();
        let (default_name, subscription) = match (topics.first(), self.topic_pattern) {
            (Some(first), None) => (first.clone(), Subscription::Topics(topics)),
            (None, Some(pattern)) => {
                let regex =
                    Regex::new(&pattern).map_err(|error| format!("`topic_pattern`: {error}"))?;
                (pattern, Subscription::Pattern(regex))
            }
            _ => return Err("give either `topic`, `topics` or `topic_pattern`".into()),
        };
        if self.format.needs_registry() && self.schema_registry.is_none() {
            return Err("this `format` needs `schema_registry`".into());
        }
        let start = self.start.as_deref().unwrap_or("earliest");
        let decoding = Decoding {
            format: self.format,
            key_format: self.key_format,
            metadata: self.metadata,
            text_formats: TextFormats(ReadOptions::from_pairs([
                ("decimal", &self.decimal),
                ("dates", &self.dates),
                ("epoch", &self.epoch),
            ])?),
            unavailable_value: self
                .unavailable_value
                .filter(|text| !text.is_empty())
                .unwrap_or_else(|| "__debezium_unavailable_value".into()),
            has_registry: self.schema_registry.is_some(),
            projection: self.select.map(TryInto::try_into).transpose()?,
            filter: self.filter.map(TryInto::try_into).transpose()?,
        };
        let settings = Settings {
            name: self.name.unwrap_or(default_name),
            subscription,
            decoding,
            start: start.parse().map_err(|why| format!("`start` {why}"))?,
            on_error: self.on_error,
            on_lost_offsets: self.on_lost_offsets,
            on_truncate: self.on_truncate,
            on_key_change: self.on_key_change,
            registry,
            msk,
            client,
            secrets: resolver.into_secrets(),
            batch_bytes: (memory_bytes / 128).min(16 << 20),
            table: self.table,
            cluster: self.cluster,
        };
        if let Subscription::Topics(topics) = &settings.subscription {
            for topic in topics {
                settings.check_topic(topic)?;
            }
        }
        let properties = settings.client.create_native_config();
        properties.map_err(|error| explain(error, &settings.secrets))?;
        Ok(settings)
    }

    fn client(
        &self,
        memory_bytes: usize,
        resolver: &mut Resolver<'_>,
    ) -> Result<ClientConfig, String> {
        let mut given = BTreeMap::from([("bootstrap.servers".into(), self.brokers.clone())]);
        if self.msk_region.is_some() {
            given.insert("security.protocol".into(), "sasl_ssl".into());
            given.insert("sasl.mechanism".into(), "OAUTHBEARER".into());
        }
        properties::flatten("", &self.properties, &mut given);
        properties::client_config(given, memory_bytes, resolver)
    }

    fn msk(&self, resolver: &mut Resolver<'_>) -> Result<Option<MskSigner>, String> {
        let Some(region) = &self.msk_region else {
            return Ok(None);
        };
        resolver.check_machine_identity("msk_region")?;
        MskSigner::new(resolver.text(region)?).map(Some)
    }

    fn registry(&self, resolver: &mut Resolver<'_>) -> Result<Option<Connection>, String> {
        // These are resolved even if there is no registry, so that no secret in them is ever stored.
        let mut headers = Vec::new();
        for (name, value) in &self.schema_registry_headers {
            headers.push((name.as_str(), resolver.header(name, value)?));
        }
        let mut read = |setting: &str, path: &Option<String>| {
            let Some(path) = path else { return Ok(None) };
            let bytes = std::fs::read(resolver.file(setting, path)?);
            bytes
                .map(Some)
                .map_err(|error| format!("`{setting}`: {path}: {error}"))
        };
        let tls = Tls {
            authorities: read("schema_registry_ca", &self.schema_registry_ca)?,
            certificate: read(
                "schema_registry_certificate",
                &self.schema_registry_certificate,
            )?,
            key: read("schema_registry_key", &self.schema_registry_key)?,
        };
        let authentication = self.registry_authentication(resolver)?;
        let Some(url) = &self.schema_registry else {
            return Ok(None);
        };
        Connection::new(&resolver.text(url)?, authentication, &headers, tls).map(Some)
    }

    fn registry_authentication(
        &self,
        resolver: &mut Resolver<'_>,
    ) -> Result<Authentication, String> {
        let given = (
            &self.schema_registry_auth,
            &self.schema_registry_token,
            &self.schema_registry_oauth,
        );
        Ok(match given {
            (None, None, None) => Authentication::None,
            (Some(pair), None, None) => {
                let password = pair.split_once(':').map_or(&pair[..], |(_, password)| password);
                resolver.secret("schema_registry_auth", password)?;
                Authentication::Basic(resolver.text(pair)?)
            }
            (None, Some(token), None) => {
                Authentication::Bearer(resolver.secret("schema_registry_token", token)?)
            }
            (None, None, Some(oauth)) => Authentication::OAuth(Box::new(OAuthClient::new(
                &resolver.text(&oauth.token_url)?,
                resolver.text(&oauth.client_id)?,
                resolver.secret("client_secret", &oauth.client_secret)?,
                oauth.scope.as_ref().map(|scope| resolver.text(scope)).transpose()?,
            )?)),
            _ => return Err("give only one of `schema_registry_auth`, `schema_registry_token` and `schema_registry_oauth`".into()),
        })
    }
}

impl Settings {
    /// The table of a topic. `None` if this source does not read the topic.
    pub(crate) fn table_of(&self, topic: &str) -> Option<Result<TableName, String>> {
        let mut name = String::new();
        match (&self.subscription, &self.table) {
            (Subscription::Topics(_), table) if self.lists(topic) => {
                name.push_str(table.as_deref().unwrap_or(topic));
            }
            // Kafka's own topics start with two underscores.
            (Subscription::Pattern(pattern), table) if !topic.starts_with("__") => {
                match (pattern.captures(topic)?, table) {
                    (groups, Some(template)) => groups.expand(template, &mut name),
                    (_, None) => name.push_str(topic),
                }
            }
            _ => return None,
        }
        let table = name
            .parse()
            .and_then(|table| dead_letters::table_name(&table).map(|_| table));
        Some(table.map_err(|error| {
            format!("topic `{topic}` maps to `{name}`, but with `_dead_letters` added, {error}")
        }))
    }

    /// Whether the configuration leads to this table whichever topics exist.
    pub(crate) fn names_table(&self, table: &TableName) -> bool {
        match &self.table {
            Some(name) => name == table.as_str(),
            None => self.lists(table.as_str()),
        }
    }

    /// Whether this source reads `topic` into `table`.
    pub(crate) fn maps(&self, topic: &str, table: &TableName) -> bool {
        matches!(self.table_of(topic), Some(Ok(name)) if &name == table)
    }

    fn lists(&self, topic: &str) -> bool {
        matches!(&self.subscription, Subscription::Topics(topics) if topics.iter().any(|listed| listed == topic))
    }

    /// The name under which a table stores its offsets of a topic. It leaves out the source's
    /// name, so that renaming or splitting a source never reads a record twice.
    pub(crate) fn stored_name(&self, topic: &str) -> String {
        self.cluster
            .as_ref()
            .map_or_else(|| topic.into(), |cluster| format!("{cluster}/{topic}"))
    }

    /// A partition's name in a table's applied offsets.
    pub(crate) fn stored_partition(&self, topic: &str, partition: i32) -> TopicPartition {
        let topic = self.stored_name(topic);
        TopicPartition { topic, partition }
    }

    fn check_topic(&self, topic: &str) -> Result<(), String> {
        if topic.is_empty() || !topic.chars().all(is_legal_in_name) {
            return Err(format!(
                "`{topic}` is not a topic's name; for a regular expression use `topic_pattern`"
            ));
        }
        self.table_of(topic).transpose().map(drop)
    }
}

/// Whether Kafka allows this character in the name of a topic.
pub(crate) fn is_legal_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || "._-".contains(character)
}
