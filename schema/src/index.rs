//! The indexes that a definition asks for.

use arrow::datatypes::{DataType, Schema};
use serde::{Deserialize, Serialize};

use crate::{Error, Result, type_name};

/// Marks the indexes that exist only because a definition lists them.
pub const INDEX_NAME_PREFIX: &str = "memwal_";

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct IndexDefinition {
    pub column: String,
    #[serde(rename = "type")]
    pub kind: IndexKind,
    /// Only for a vector index. The default is `l2`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metric: Option<Metric>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum IndexKind {
    Btree,
    Bitmap,
    Fts,
    Vector,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Metric {
    #[default]
    L2,
    Cosine,
    Dot,
}

impl IndexKind {
    pub fn works_on(self, data_type: &DataType) -> bool {
        match self {
            Self::Btree | Self::Bitmap => !data_type.is_nested(),
            Self::Fts => matches!(data_type, DataType::Utf8 | DataType::LargeUtf8),
            Self::Vector => {
                matches!(data_type, DataType::FixedSizeList(item, _) if item.data_type().is_floating())
            }
        }
    }

    fn name_in_text(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl IndexDefinition {
    /// The name encodes the whole definition, so a changed definition names a different index.
    pub fn name(&self) -> String {
        let metric = match self.kind {
            IndexKind::Vector => format!("{:?}_", self.metric.unwrap_or_default()).to_lowercase(),
            _ => String::new(),
        };
        let (kind, column) = (self.kind.name_in_text(), &self.column);
        format!("{INDEX_NAME_PREFIX}{kind}_{metric}{column}")
    }

    fn problem(&self, schema: &Schema) -> Option<String> {
        if self.metric.is_some() && self.kind != IndexKind::Vector {
            return Some("takes no `metric`".into());
        }
        let field = schema.field_with_name(&self.column).ok()?;
        let fits = self.kind.works_on(field.data_type());
        (!fits).then(|| format!("does not work on {}", type_name(field)))
    }
}

/// An index may wait for a column that the table does not have yet.
pub fn validate_indexes(indexes: &[IndexDefinition], schema: &Schema) -> Result<()> {
    for (position, index) in indexes.iter().enumerate() {
        let is_same =
            |other: &IndexDefinition| other.column == index.column && other.kind == index.kind;
        let problem = match indexes[..position].iter().any(is_same) {
            true => Some("is listed twice".into()),
            false => index.problem(schema),
        };
        if let Some(problem) = problem {
            let (kind, column) = (index.kind.name_in_text(), &index.column);
            let message = format!("the {kind} index on `{column}` {problem}");
            return Err(Error::Invalid(message));
        }
    }
    Ok(())
}
