//! The settings that decide which row a record becomes.
//!
//! They also decide its key, and so its shard. A batch that has reached only some shards must therefore be
//! finished with the settings that it began with. Applied offsets name them by id, and a file holds them.

use std::collections::BTreeMap;

use memwal_decode::ReadOptions;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::filter::Filter;
use super::projection::Projection;
use crate::offsets::stored::{Stored, get_or_store};
use crate::{Context, Result};

#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub(crate) struct Decoding {
    pub(crate) format: Format,
    pub(crate) key_format: KeyFormat,
    pub(crate) metadata: Vec<Metadata>,
    pub(crate) text_formats: TextFormats,
    /// What Debezium sends for a large value that has not changed.
    pub(crate) unavailable_value: String,
    pub(crate) has_registry: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) projection: Option<Projection>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) filter: Option<Filter>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Format {
    #[default]
    Json,
    Text,
    Avro,
    Protobuf,
    DebeziumJson,
    DebeziumAvro,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum KeyFormat {
    #[default]
    Auto,
    String,
    Int,
    Bytes,
}

#[derive(Clone, Copy, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Metadata {
    Topic,
    Partition,
    Offset,
    Timestamp,
    Headers,
}

/// How ambiguous numbers and dates are read.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(
    try_from = "BTreeMap<String, String>",
    into = "BTreeMap<String, String>"
)]
pub(crate) struct TextFormats(pub(crate) ReadOptions);

impl Decoding {
    pub(crate) fn id(&self) -> u64 {
        xxh3_64(serde_json::json!(self).to_string().as_bytes())
    }

    /// Must precede the first batch that is decoded with these settings.
    pub(crate) async fn store(&self, context: &Context) -> Result<()> {
        let stored = get_or_store(context, &file_name(self.id()), self.clone()).await;
        stored.map(drop)
    }

    pub(crate) async fn load(context: &Context, id: u64) -> Result<Option<Self>> {
        Ok(Stored::read(&context.engine, None, &file_name(id))
            .await?
            .value)
    }
}

fn file_name(id: u64) -> String {
    format!("decoding-{id:016x}")
}

impl Format {
    pub(crate) fn needs_registry(self) -> bool {
        matches!(self, Self::Avro | Self::Protobuf | Self::DebeziumAvro)
    }

    pub(crate) fn is_debezium(self) -> bool {
        matches!(self, Self::DebeziumJson | Self::DebeziumAvro)
    }
}

impl TryFrom<BTreeMap<String, String>> for TextFormats {
    type Error = String;

    fn try_from(pairs: BTreeMap<String, String>) -> std::result::Result<Self, String> {
        let mut options = ReadOptions::default();
        for (name, value) in pairs {
            options.set(&name, &value)?;
        }
        Ok(Self(options))
    }
}

impl From<TextFormats> for BTreeMap<String, String> {
    fn from(TextFormats(options): TextFormats) -> Self {
        let pairs = options.pairs().into_iter();
        pairs.map(|(name, value)| (name.into(), value)).collect()
    }
}
