//! A source's `select`, which keeps, drops and renames fields. There is no I/O here.

use std::borrow::Cow;

use arrow::datatypes::{DataType, FieldRef, Fields as TypedFields};
use datafusion::sql::sqlparser::ast::{
    ExcludeSelectItem, Expr, RenameSelectItem, SelectItem, WildcardAdditionalOptions,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;
use memwal_decode::Value;
use serde::{Deserialize, Serialize};

use super::message::Fields;

/// A syntax tree is as deep as its text is long, and is walked by recursion.
const MAX_SQL_BYTES: usize = 8192;

#[derive(Clone, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Projection {
    sql: String,
    items: Vec<Item>,
}

#[derive(Clone, PartialEq)]
enum Item {
    /// Each exception is a field's name, with its new name unless it is dropped.
    All(Vec<(String, Option<String>)>),
    Field {
        path: Vec<String>,
        name: String,
    },
}

impl Projection {
    /// A field that the record lacks is left out.
    pub(crate) fn apply<'a>(&'a self, fields: &Fields<'a>) -> Fields<'a> {
        let mut selected = Fields::with_capacity(fields.len());
        for item in &self.items {
            match item {
                Item::All(exceptions) => {
                    selected.extend(fields.iter().filter_map(|(name, value)| {
                        Some((output_name(exceptions, name.clone())?, value.clone()))
                    }))
                }
                Item::Field { path, name } => {
                    selected
                        .extend(value_at(fields, path).map(|value| (name.into(), value.clone())));
                }
            }
        }
        selected
    }

    /// The same as [`Self::apply`], for the fields of a schema.
    pub(crate) fn apply_to_types(&self, fields: &TypedFields) -> TypedFields {
        let named = |field: &FieldRef, name: &str| field.as_ref().clone().with_name(name);
        let mut selected = Vec::new();
        for item in &self.items {
            match item {
                Item::All(exceptions) => selected.extend(fields.iter().filter_map(|field| {
                    Some(named(field, &output_name(exceptions, field.name().into())?))
                })),
                Item::Field { path, name } => {
                    selected.extend(field_at(fields, path).map(|field| named(field, name)));
                }
            }
        }
        selected.into()
    }

    /// Renames the fields of a message's key. None is dropped, since a row must keep its identity. So one
    /// whose name has gone to another field gets the prefix `source_`.
    pub(crate) fn rename_key<'a>(&'a self, key: &mut Fields<'a>) {
        for (name, _) in key {
            let selected = self.items.iter().find_map(|item| match item {
                Item::All(exceptions) => output_name(exceptions, name.clone()),
                Item::Field { path, name: new } => {
                    (path[..] == [name.as_ref()]).then(|| new.into())
                }
            });
            let is_taken = self.items.iter().any(|item| match item {
                Item::All(exceptions) => exceptions
                    .iter()
                    .any(|(_, new)| new.as_deref() == Some(name)),
                Item::Field { name: new, .. } => new == name,
            });
            match selected {
                Some(new) => *name = new,
                None if is_taken => *name = format!("source_{name}").into(),
                None => {}
            }
        }
    }
}

fn output_name<'a>(
    exceptions: &'a [(String, Option<String>)],
    name: Cow<'a, str>,
) -> Option<Cow<'a, str>> {
    match exceptions.iter().find(|(old, _)| *old == name) {
        Some((_, new)) => new.as_ref().map(Cow::from),
        None => Some(name),
    }
}

/// A member of a null or an unchanged value is null or unchanged too.
pub(super) fn value_at<'v, 'a>(fields: &'v Fields<'a>, path: &[String]) -> Option<&'v Value<'a>> {
    let (first, rest) = path.split_first()?;
    match &fields.iter().find(|(name, _)| name == first)?.1 {
        Value::Object(members) | Value::Map(members) if !rest.is_empty() => value_at(members, rest),
        value => {
            (rest.is_empty() || matches!(value, Value::Null | Value::Unchanged)).then_some(value)
        }
    }
}

fn field_at<'f>(fields: &'f TypedFields, path: &[String]) -> Option<&'f FieldRef> {
    let (first, rest) = path.split_first()?;
    let (_, field) = fields.find(first)?;
    match field.data_type() {
        _ if rest.is_empty() => Some(field),
        DataType::Struct(members) => field_at(members, rest),
        _ => None,
    }
}

/// Parses all of `sql` with `rule`.
pub(super) fn parse<T>(
    sql: &str,
    rule: impl FnOnce(&mut Parser<'_>) -> Result<T, ParserError>,
) -> Result<T, String> {
    if sql.len() > MAX_SQL_BYTES {
        return Err(format!("it is longer than {MAX_SQL_BYTES} bytes"));
    }
    let parsed = Parser::new(&GenericDialect)
        .try_with_sql(sql)
        .and_then(|mut parser| {
            let parsed = rule(&mut parser)?;
            parser.expect_token(&Token::EOF).map(|_| parsed)
        });
    parsed.map_err(|error| error.to_string())
}

/// The names in `a` or `a.b`. `None` for any other expression.
pub(super) fn path_of(expression: &Expr) -> Option<Vec<String>> {
    match expression {
        Expr::Identifier(name) => Some(vec![name.value.clone()]),
        Expr::CompoundIdentifier(names) => {
            Some(names.iter().map(|name| name.value.clone()).collect())
        }
        // The parser takes a bare `user` for a function.
        Expr::Function(call) if call.to_string() == call.name.to_string() => {
            Some(vec![call.to_string()])
        }
        _ => None,
    }
}

impl Item {
    fn new(item: &SelectItem) -> Option<Self> {
        let (expression, alias) = match item {
            SelectItem::Wildcard(options) => return exceptions(options).map(Self::All),
            SelectItem::UnnamedExpr(expression) => (expression, None),
            SelectItem::ExprWithAlias { expr, alias } => (expr, Some(&alias.value)),
            _ => return None,
        };
        let path = path_of(expression)?;
        let name = alias.or(path.last())?.clone();
        Some(Self::Field { path, name })
    }
}

fn exceptions(options: &WildcardAdditionalOptions) -> Option<Vec<(String, Option<String>)>> {
    if options.opt_ilike.is_some() || options.opt_replace.is_some() || options.opt_alias.is_some() {
        return None;
    }
    let excluded = match &options.opt_exclude {
        Some(ExcludeSelectItem::Single(name)) => std::slice::from_ref(name),
        Some(ExcludeSelectItem::Multiple(names)) => names,
        None => &[],
    };
    let renamed = match &options.opt_rename {
        Some(RenameSelectItem::Single(rename)) => std::slice::from_ref(rename),
        Some(RenameSelectItem::Multiple(renames)) => renames,
        None => &[],
    };
    let mut exceptions = Vec::new();
    for name in excluded {
        let [top_level] = &name.0[..] else {
            return None;
        };
        exceptions.push((top_level.as_ident()?.value.clone(), None));
    }
    if let Some(except) = &options.opt_except {
        let names = [&except.first_element]
            .into_iter()
            .chain(&except.additional_elements);
        exceptions.extend(names.map(|name| (name.value.clone(), None)));
    }
    for rename in renamed {
        exceptions.push((rename.ident.value.clone(), Some(rename.alias.value.clone())));
    }
    Some(exceptions)
}

impl TryFrom<String> for Projection {
    type Error = String;

    fn try_from(sql: String) -> Result<Self, String> {
        let parsed = parse(&sql, |parser| parser.parse_projection());
        let mut items = Vec::new();
        for item in parsed.map_err(|problem| format!("`select`: {problem}"))? {
            let Some(item) = Item::new(&item) else {
                let number = items.len() + 1;
                return Err(format!(
                    "`select`, item {number}: it takes only fields, such as `a` or `a.b AS c`, and `* EXCLUDE (a) RENAME (b AS c)`"
                ));
            };
            if let Item::Field { name, .. } = &item
                && items
                    .iter()
                    .any(|other| matches!(other, Item::Field { name: taken, .. } if taken == name))
            {
                return Err(format!("`select` gives the name `{name}` twice"));
            }
            items.push(item);
        }
        Ok(Self { sql, items })
    }
}

impl From<Projection> for String {
    fn from(projection: Projection) -> Self {
        projection.sql
    }
}
