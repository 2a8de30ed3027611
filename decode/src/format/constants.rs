//! Values that all rows of a body share, and that stand outside it, as in the path `region=EU/1.parquet`.

use std::collections::BTreeMap;
use std::str::FromStr;

use arrow::datatypes::Fields;
use memwal_schema::{column_for, shorten};

use crate::value::rules::Context;
use crate::{Error, Rejection, Target, Value};

/// Each column's value, for the rows that do not name the column. It is read like a field of a CSV file.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Constants(Vec<(String, Option<String>)>);

impl Constants {
    /// `None` stands for a null. Of two values for one column, the later counts.
    pub fn set(&mut self, column: &str, text: Option<String>) {
        self.0.retain(|(name, _)| name != column);
        self.0.push((column.into(), text));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn texts(&self) -> impl Iterator<Item = (&String, &str)> {
        let all = self.0.iter();
        all.filter_map(|(name, text)| Some((name, text.as_deref()?)))
    }

    /// The values by the index of their column.
    pub(crate) fn by_column(&self, columns: &Fields) -> BTreeMap<usize, Value<'static>> {
        let placed = |(name, text): &(String, Option<String>)| {
            let cell = text.clone().map(|text| Value::Cell(text.into()));
            Some((column_for(columns, name)?.0, cell.unwrap_or(Value::Null)))
        };
        self.0.iter().filter_map(placed).collect()
    }

    /// Treats a column that the target lacks like such a field of the first row.
    pub(crate) fn check_known(&self, target: &Target) -> Result<(), Error> {
        let context = Context::new(target);
        for (name, _) in self.texts() {
            if column_for(target.schema.fields(), name).is_none()
                && let Err(refusal) = context.unknown_field(name)
            {
                let problem = refusal.into_problem()?;
                return Err(Error::Row(Rejection {
                    row: 1,
                    line: None,
                    problem,
                }));
            }
        }
        Ok(())
    }
}

/// As a JSON object of strings and nulls.
impl std::fmt::Display for Constants {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let member = |(name, text): &(String, Option<String>)| {
            let value = text.clone().map(|text| Value::Text(text.into()));
            (name.clone().into(), value.unwrap_or(Value::Null))
        };
        Value::Object(self.0.iter().map(member).collect()).fmt(f)
    }
}

impl FromStr for Constants {
    type Err = String;

    fn from_str(json: &str) -> Result<Self, String> {
        let wrong = || {
            let shown = shorten(json);
            format!("`constants` must be a JSON object of strings, not `{shown}`")
        };
        let Ok(Value::Object(members)) = crate::parse_json(json.as_bytes(), &Default::default())
        else {
            return Err(wrong());
        };
        let mut constants = Self::default();
        for (name, value) in members {
            match value {
                Value::Null => constants.set(&name, None),
                Value::Quoted(text) => constants.set(&name, Some(text.into())),
                _ => return Err(wrong()),
            }
        }
        Ok(constants)
    }
}
