//! A `[[kafka]]` section, and the checked settings that it stands for.

use std::collections::BTreeMap;
use std::fmt;

use memwal_decode::ReadOptions;
use memwal_ingest::offsets::TopicPartition;
use memwal_storage::TableName;
use rdkafka::ClientConfig;
use regex::Regex;
use serde::Deserialize;

use super::brokers::OffsetSpec;
use super::secrets::{Secrets, expand_variables};
use crate::dead_letters;
use crate::format::decoding::{Decoding, Format, KeyFormat, Metadata, TextFormats};
use crate::registry::Endpoint;

/// Exactly-once delivery rests on these.
const FIXED_PROPERTIES: [(&str, &str); 5] = [
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("enable.partition.eof", "false"),
    ("auto.offset.reset", "error"),
    ("isolation.level", "read_committed"),
];

/// A source as the configuration file describes it.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SourceConfig {
    name: Option<String>,
    brokers: String,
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
    unavailable_value: Option<String>,
    schema_registry: Option<String>,
    schema_registry_auth: Option<String>,
    #[serde(default)]
    properties: BTreeMap<String, serde_json::Value>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum OnTruncate {
    #[default]
    Stop,
    Ignore,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum OnBadRecord {
    #[default]
    DeadLetter,
    Stop,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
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
    pub(crate) registry: Option<Endpoint>,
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
    pub(crate) fn settle(self, memory_bytes: usize) -> Result<Settings, String> {
        let (client, secrets) = self.client(memory_bytes)?;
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
        if !self.format.is_json() && self.schema_registry.is_none() {
            return Err("this `format` needs `schema_registry`".into());
        }
        let auth = self.schema_registry_auth.as_deref();
        let auth = auth.map(expand_variables).transpose()?;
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
        };
        let settings = Settings {
            name: self.name.unwrap_or(default_name),
            subscription,
            decoding,
            start: start.parse().map_err(|why| format!("`start` {why}"))?,
            on_error: self.on_error,
            on_lost_offsets: self.on_lost_offsets,
            on_truncate: self.on_truncate,
            registry: self
                .schema_registry
                .map(|url| Endpoint::new(&expand_variables(&url)?, auth))
                .transpose()?,
            client,
            secrets,
            batch_bytes: (memory_bytes / 128).min(4 << 20),
            table: self.table,
            cluster: self.cluster,
        };
        if let Subscription::Topics(topics) = &settings.subscription {
            for topic in topics {
                settings.check_topic(topic)?;
            }
        }
        Ok(settings)
    }

    fn client(&self, memory_bytes: usize) -> Result<(ClientConfig, Secrets), String> {
        let queue_kilobytes = (memory_bytes / 32).min(32 << 20) >> 10;
        let mut client = ClientConfig::new();
        client
            .set("bootstrap.servers", expand_variables(&self.brokers)?)
            .set("client.id", "memwal")
            .set("queued.max.messages.kbytes", queue_kilobytes.to_string())
            // The default of a second leaves the queue empty for most of that second.
            .set("fetch.queue.backoff.ms", "10")
            .set("reconnect.backoff.max.ms", "2000");
        if !self.properties.contains_key("group.protocol") {
            // After a crash, the dead member holds its partitions for this long.
            client
                .set("session.timeout.ms", "6000")
                .set("heartbeat.interval.ms", "1000");
        }
        let (mut secrets, mut given) = (Secrets::default(), Vec::new());
        flatten("", &self.properties, &mut given)?;
        for (key, value) in given {
            let contradicts = |fixed: &(&str, &str)| fixed.0 == key && fixed.1 != value;
            if FIXED_PROPERTIES.iter().any(contradicts) {
                return Err(format!(
                    "the property `{key}` cannot be changed; see `start` and `on_lost_offsets`"
                ));
            }
            secrets.note_property(&key, &value);
            client.set(key, value);
        }
        // The bundled OpenSSL does not know where this system keeps its CA certificates.
        let has_ca = std::env::var_os("SSL_CERT_FILE").is_some()
            || std::env::var_os("SSL_CERT_DIR").is_some()
            || client.get("ssl.ca.location").is_some()
            || client.get("ssl.ca.pem").is_some();
        if !has_ca {
            client.set("ssl.ca.location", "probe");
        }
        client.extend(FIXED_PROPERTIES.map(|(key, value)| (key.to_owned(), value.to_owned())));
        Ok((client, secrets))
    }
}

/// TOML reads an unquoted `sasl.username` as a table within a table.
fn flatten<'a>(
    prefix: &str,
    properties: impl IntoIterator<Item = (&'a String, &'a serde_json::Value)>,
    flat: &mut Vec<(String, String)>,
) -> Result<(), String> {
    for (key, value) in properties {
        let key = format!("{prefix}{key}");
        match value {
            serde_json::Value::Object(inner) => flatten(&format!("{key}."), inner, flat)?,
            serde_json::Value::String(text) => flat.push((key, expand_variables(text)?)),
            other => flat.push((key, other.to_string())),
        }
    }
    Ok(())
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
