//! The indexes that a definition asks for.

use arrow::datatypes::{DataType, Field, Schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use uuid::Uuid;

use crate::{Error, FieldPath, Result, is_lance_json, type_name};

/// Marks the indexes that a definition lists without a name.
pub const INDEX_NAME_PREFIX: &str = "memwal_";

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct IndexDefinition {
    /// A column, or a member of a struct such as `address.city`.
    pub column: String,
    #[serde(rename = "type")]
    pub kind: IndexKind,
    /// Only for a vector index. The default is `l2`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metric: Option<Metric>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// Lance's own parameters for the type.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub params: Map<String, Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum IndexKind {
    Btree,
    Bitmap,
    LabelList,
    Ngram,
    Zonemap,
    Bloomfilter,
    Fm,
    Rtree,
    Fts,
    /// IVF_SQ, once the table has enough rows to gain from it.
    Vector,
    IvfFlat,
    IvfPq,
    IvfSq,
    IvfRq,
    IvfHnswFlat,
    IvfHnswPq,
    IvfHnswSq,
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
    /// For vectors of `uint8`, each a byte of bits.
    Hamming,
}

impl IndexKind {
    /// [`Self::Vector`] for every type of vector index, and otherwise the type itself.
    pub fn family(self) -> Self {
        use IndexKind::*;
        match self {
            IvfFlat | IvfPq | IvfSq | IvfRq | IvfHnswFlat | IvfHnswPq | IvfHnswSq => Vector,
            other => other,
        }
    }

    pub fn is_vector(self) -> bool {
        self.family() == Self::Vector
    }

    pub fn works_on(self, field: &Field) -> bool {
        use IndexKind::*;
        let (data_type, item) = (field.data_type(), list_item(field));
        match self.family() {
            Btree | Bitmap | Zonemap | Bloomfilter => !data_type.is_nested(),
            LabelList => item.is_some_and(|item| !item.data_type().is_nested()),
            Ngram => data_type.is_string(),
            Fm => data_type.is_string() || data_type.is_binary(),
            Rtree => field
                .extension_type_name()
                .is_some_and(|name| name.starts_with("geoarrow.")),
            Fts => {
                data_type.is_string()
                    || is_lance_json(field)
                    || item.is_some_and(|item| Fts.works_on(item))
            }
            _ => vector_shape(field).is_some(),
        }
    }
}

fn list_item(field: &Field) -> Option<&Field> {
    match field.data_type() {
        DataType::List(item) | DataType::LargeList(item) => Some(item),
        _ => None,
    }
}

/// The type of the numbers in a vector, or in each of a list of vectors, and how many there are.
pub fn vector_shape(field: &Field) -> Option<(&DataType, usize)> {
    let DataType::FixedSizeList(item, length) = list_item(field).unwrap_or(field).data_type()
    else {
        return None;
    };
    let number = item.data_type();
    crate::is_vector_number(number).then_some((number, *length as usize))
}

/// An enum's value as it is written in a definition.
fn word(value: impl Serialize) -> String {
    json!(value).as_str().unwrap_or_default().into()
}

impl IndexDefinition {
    /// Unless one is given, the name encodes the whole definition, so a changed definition names a
    /// different index.
    pub fn name(&self) -> String {
        if let Some(name) = &self.name {
            return name.clone();
        }
        let mut parts = vec![word(self.kind)];
        if self.kind.is_vector() {
            parts.push(word(self.metric.unwrap_or_default()));
        }
        parts.push(self.column.clone());
        if !self.params.is_empty() {
            let digest = Uuid::new_v5(&Uuid::nil(), json!(self.params).to_string().as_bytes());
            parts.push(format!("{:08x}", digest.as_fields().0));
        }
        format!("{INDEX_NAME_PREFIX}{}", parts.join("_"))
    }

    /// The error that names this index, and says what is wrong with it.
    pub fn invalid(&self, problem: impl std::fmt::Display) -> Error {
        let (kind, column) = (word(self.kind), &self.column);
        Error::Invalid(format!("the {kind} index on `{column}` {problem}"))
    }

    /// Whether it is on this column or member, or on a member within that.
    pub fn is_within(&self, dotted: &str) -> bool {
        let rest = self.column.strip_prefix(dotted);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    }

    fn repeats(&self, other: &Self) -> bool {
        let is_unnamed = self.name.is_none() && other.name.is_none();
        self.name() == other.name()
            || (is_unnamed && self.column == other.column && self.kind == other.kind)
    }

    fn problem(&self, schema: &Schema) -> Option<String> {
        if self.metric.is_some() && !self.kind.is_vector() {
            return Some("takes no `metric`".into());
        }
        let is_reserved = |name: &String| {
            name.is_empty() || name.starts_with(INDEX_NAME_PREFIX) || name.starts_with("__")
        };
        if self.name.as_ref().is_some_and(is_reserved) {
            return Some(format!(
                "cannot have a name that is empty, or starts with `{INDEX_NAME_PREFIX}` or `__`"
            ));
        }
        let (_, field) = FieldPath::find(schema, &self.column)?;
        if !self.kind.works_on(field) {
            return Some(format!("does not work on {}", type_name(field)));
        }
        let (number, _) = vector_shape(field).filter(|_| self.kind.is_vector())?;
        let is_flat = matches!(self.kind, IndexKind::IvfFlat | IndexKind::IvfHnswFlat);
        match (
            *number == DataType::UInt8,
            self.metric == Some(Metric::Hamming),
        ) {
            (true, true) if is_flat => None,
            (true, _) => {
                Some("must be `ivf_flat` or `ivf_hnsw_flat` with `hamming`, for uint8".into())
            }
            (false, true) => Some("needs vectors of uint8 for `hamming`".into()),
            (false, false) => None,
        }
    }
}

/// An index may wait for a column that the table does not have yet.
pub fn validate_indexes(indexes: &[IndexDefinition], schema: &Schema) -> Result<()> {
    for (position, index) in indexes.iter().enumerate() {
        if indexes[..position].iter().any(|other| index.repeats(other)) {
            return Err(index.invalid("is listed twice"));
        }
        if let Some(problem) = index.problem(schema) {
            return Err(index.invalid(problem));
        }
    }
    Ok(())
}
