//! What a user asks a table to be, and the form in which the table stores that.

use std::time::Duration;

use arrow::datatypes::{Field, Schema};
use lance_core::datatypes::Schema as LanceSchema;
use memwal_decode::{canonical_field, canonical_type, parse_type, type_name};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::widen::{is_inferred, marked_inferred};
use crate::{Error, IndexDefinition, Result};

/// The key of [`Settings`] in the Lance table's configuration.
pub(crate) const SETTINGS_KEY: &str = "memwal.table";

/// The version of everything that memwal stores besides what Lance specifies. A table is in the first
/// until it has a sequence column or is resharded, which a release that knows only that would misread.
const FIRST_FORMAT: u32 = 1;
const FORMAT: u32 = 2;
const DEFAULT_REMEMBER_DELETES: Duration = Duration::from_secs(7 * 24 * 3600);
const MAX_SHARDS: u32 = 1024;
const MAX_DURATION: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

/// A table definition. What it leaves out takes its default, or on an existing table is kept.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Definition {
    #[serde(default)]
    pub columns: Vec<ColumnDefinition>,
    pub key: Option<Vec<String>>,
    pub shards: Option<u32>,
    pub sequence: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remember_deletes: Option<String>,
    pub indexes: Option<Vec<IndexDefinition>>,
    pub evolve: Option<bool>,
    pub stable_row_ids: Option<bool>,
    pub freshness: Option<String>,
    pub retain: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ColumnDefinition {
    pub name: String,
    #[serde(rename = "type")]
    pub type_name: String,
    /// True by default, except for a key column.
    pub nullable: Option<bool>,
    /// For a string column: the type whose values it stores, each in one spelling.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub canonical: Option<String>,
    #[serde(skip)]
    pub(crate) is_inferred: bool,
}

impl ColumnDefinition {
    pub(crate) fn field(&self) -> Result<Field> {
        let invalid = |problem| Error::Invalid(format!("column `{}`: {problem}", self.name));
        let field = match &self.canonical {
            None => parse_type(&self.name, &self.type_name),
            Some(held) if self.type_name == "string" => canonical_field(&self.name, held),
            Some(_) => Err("only a string column can have `canonical`".into()),
        };
        let field = field.map_err(invalid)?;
        let field = if self.is_inferred {
            marked_inferred(field)
        } else {
            field
        };
        Ok(field.with_nullable(self.nullable.unwrap_or(true)))
    }
}

impl Definition {
    /// A definition that names one column's type, and nothing else.
    pub fn of_column(name: &str, type_name: &str) -> Self {
        let column = ColumnDefinition {
            name: name.into(),
            type_name: type_name.into(),
            nullable: None,
            canonical: None,
            is_inferred: false,
        };
        Self {
            columns: vec![column],
            ..Self::default()
        }
    }

    /// This definition with the columns of `schema`.
    pub fn with_columns(mut self, schema: &Schema) -> Self {
        let column = |field: &Field| ColumnDefinition {
            name: field.name().clone(),
            type_name: type_name(field),
            nullable: Some(field.is_nullable()),
            canonical: canonical_type(field).as_ref().map(type_name),
            is_inferred: is_inferred(field),
        };
        self.columns = schema.fields().iter().map(|field| column(field)).collect();
        self
    }

    /// Checks what can be checked without the table, and returns the declared columns.
    pub fn schema(&self) -> Result<Schema> {
        Settings::new(self)?;
        let fields: Result<Vec<_>> = self.columns.iter().map(ColumnDefinition::field).collect();
        Ok(Schema::new(fields?))
    }
}

/// The part of a definition that the Lance schema does not hold.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Settings {
    format: u32,
    /// Tells this table from an earlier one of the same name.
    pub id: Uuid,
    pub key: Vec<String>,
    pub shards: u32,
    #[serde(default)]
    pub indexes: Vec<IndexDefinition>,
    pub evolve: bool,
    freshness_ms: u64,
    retain_ms: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sequence: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    remember_deletes_ms: Option<u64>,
    /// Names the present number of shards, once that has changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub era: Option<Uuid>,
    /// The id and the old name of a column that is being renamed. Lance cannot change the schema and
    /// these settings in one commit, so they follow the schema's name for that id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) renaming: Option<(i32, String)>,
}

impl Settings {
    pub(crate) fn new(definition: &Definition) -> Result<Self> {
        let defaults = Self {
            format: FIRST_FORMAT,
            id: Uuid::new_v4(),
            key: definition.key.clone().unwrap_or_default(),
            shards: definition.shards.unwrap_or(1),
            indexes: Vec::new(),
            evolve: true,
            freshness_ms: 10_000,
            retain_ms: 3_600_000,
            sequence: None,
            remember_deletes_ms: None,
            era: None,
            renaming: None,
        };
        defaults.updated(definition)
    }

    /// These settings with the changes that `definition` asks for.
    pub(crate) fn updated(&self, definition: &Definition) -> Result<Self> {
        if let (Some(stored), Some(wanted)) = (&self.sequence, &definition.sequence)
            && stored != wanted
        {
            return Err(Error::Conflict(format!(
                "`sequence` is `{stored}` and cannot change"
            )));
        }
        let shards = checked_shards(definition.shards.unwrap_or(self.shards))?;
        if shards != self.shards {
            let stored = self.shards;
            return Err(Error::Conflict(format!(
                "`shards` is {stored} and cannot change"
            )));
        }
        if definition.key.as_ref().is_some_and(|key| key != &self.key) {
            return Err(Error::Conflict(format!(
                "`key` is {:?} and cannot change",
                self.key
            )));
        }
        Ok(Self {
            format: if definition.sequence.is_some() {
                FORMAT
            } else {
                self.format
            },
            sequence: definition.sequence.clone().or(self.sequence.clone()),
            remember_deletes_ms: millis("remember_deletes", &definition.remember_deletes)?
                .or(self.remember_deletes_ms),
            indexes: definition.indexes.as_ref().unwrap_or(&self.indexes).clone(),
            evolve: definition.evolve.unwrap_or(self.evolve),
            freshness_ms: millis("freshness", &definition.freshness)?.unwrap_or(self.freshness_ms),
            retain_ms: millis("retain", &definition.retain)?.unwrap_or(self.retain_ms),
            ..self.clone()
        })
    }

    pub(crate) fn resharded(&self, shards: u32, era: Uuid) -> Result<Self> {
        Ok(Self {
            format: FORMAT,
            shards: checked_shards(shards)?,
            era: Some(era),
            ..self.clone()
        })
    }

    /// Takes in a rename that the schema has been through.
    pub(crate) fn follow_rename(&mut self, schema: &LanceSchema) {
        let new_name = |(id, old): &(i32, String)| {
            Some(schema.field_by_id(*id)?.name.clone()).filter(|new| new != old)
        };
        if let Some(new) = self.renaming.as_ref().and_then(new_name)
            && let Some((_, old)) = self.renaming.take()
        {
            self.rename(&old, &new);
        }
    }

    pub(crate) fn rename(&mut self, old: &str, new: &str) {
        let names = self
            .indexes
            .iter_mut()
            .map(|index| &mut index.column)
            .chain(&mut self.sequence);
        names
            .filter(|name| *name == old)
            .for_each(|name| *name = new.into());
    }

    /// Labels what the shards log and remember. What has another label is not theirs to go by.
    pub fn state_id(&self) -> Uuid {
        self.era.unwrap_or(self.id)
    }

    /// How long a delete keeps out writes with a lower sequence.
    pub fn remember_deletes(&self) -> Duration {
        self.remember_deletes_ms
            .map_or(DEFAULT_REMEMBER_DELETES, Duration::from_millis)
    }

    /// The longest time from a write's acknowledgement to the base table.
    pub fn freshness(&self) -> Duration {
        Duration::from_millis(self.freshness_ms)
    }

    /// How long a version of the base table stays after the next one was committed.
    pub fn retain(&self) -> Duration {
        Duration::from_millis(self.retain_ms)
    }

    pub(crate) fn definition(&self) -> Definition {
        let spell = |duration| Some(humantime::format_duration(duration).to_string());
        Definition {
            key: Some(self.key.clone()),
            shards: Some(self.shards),
            sequence: self.sequence.clone(),
            remember_deletes: self.sequence.as_ref().and(spell(self.remember_deletes())),
            indexes: Some(self.indexes.clone()),
            evolve: Some(self.evolve),
            freshness: spell(self.freshness()),
            retain: spell(self.retain()),
            ..Definition::default()
        }
    }

    pub(crate) fn encode(&self) -> Result<String> {
        serde_json::to_string(self).map_err(|error| Error::Invalid(error.to_string()))
    }

    pub(crate) fn decode(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let damaged =
            |error| Error::Damaged(format!("config `{SETTINGS_KEY}` is damaged: {error}"));
        let Versioned { format } = serde_json::from_str(text).map_err(damaged)?;
        if format > FORMAT {
            return Err(Error::Damaged(format!(
                "it is stored in format {format}, and this memwal reads up to {FORMAT}; upgrade"
            )));
        }
        serde_json::from_str(text).map_err(damaged)
    }
}

fn checked_shards(shards: u32) -> Result<u32> {
    let allowed = (1..=MAX_SHARDS).contains(&shards).then_some(shards);
    allowed.ok_or_else(|| Error::Invalid(format!("`shards` must be from 1 to {MAX_SHARDS}")))
}

fn millis(setting: &str, text: &Option<String>) -> Result<Option<u64>> {
    let Some(text) = text else { return Ok(None) };
    match humantime::parse_duration(text) {
        Ok(duration) if duration <= MAX_DURATION => Ok(Some(duration.as_millis() as u64)),
        _ => Err(Error::Invalid(format!(
            "`{setting}` must be a duration of at most 100 years, such as \"10s\" or \"1h\""
        ))),
    }
}
