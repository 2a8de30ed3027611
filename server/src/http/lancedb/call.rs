//! The names in a request's path, and its options, from the query string or the body.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::request::Parts;
use memwal_ingest::Reservation;
use memwal_storage::{NAMESPACE_SEPARATOR, Namespace, TableName};
use memwal_table::snapshot::At;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::unsupported;
use crate::auth::Grant;
use crate::http::App;
use crate::http::error::{ApiError, Result};
use crate::http::extract::{parameters, parse_document, read_document};
use crate::http::gate::authenticate;

/// As an extractor, it takes a JSON body's members for options too.
pub(super) struct Call {
    pub(super) app: Arc<App>,
    pub(super) grant: Arc<Grant>,
    pub(super) is_lancedb: bool,
    pub(super) options: Options,
    path: HashMap<String, String>,
    /// The separator between a namespace and a name in it.
    delimiter: String,
    /// What is charged for the body that the options came from.
    memory: Reservation,
}

impl Call {
    pub(super) async fn without_body(parts: &mut Parts, app: &Arc<App>) -> Result<Self> {
        let mut options = Options::of_query(parameters(parts)?);
        let path = Path::from_request_parts(parts, app).await;
        let Path(path) = path.map_err(ApiError::bad_request)?;
        Ok(Self {
            app: app.clone(),
            grant: authenticate(app, &parts.headers)?,
            is_lancedb: parts.uri.path().ends_with('/'),
            delimiter: options
                .take("delimiter")?
                .unwrap_or(NAMESPACE_SEPARATOR.into()),
            options,
            path,
            memory: Reservation::default(),
        })
    }

    pub(super) fn segment(&self, name: &str) -> &str {
        self.path.get(name).map_or("", String::as_str)
    }

    /// The namespace that the path names.
    pub(super) fn namespace(&self) -> Result<Namespace> {
        match self.segment("namespace") {
            root if root.is_empty() || root == self.delimiter => Ok(Namespace::default()),
            id => Ok(Namespace::new(self.parse_id(id)?)),
        }
    }

    /// Rights are checked on the path as it is, so it must spell a name as memwal does.
    fn parse_id(&self, id: &str) -> Result<TableName> {
        if self.delimiter != NAMESPACE_SEPARATOR.to_string() && id.contains(&self.delimiter) {
            return Err(unsupported(format!(
                "a namespace with a delimiter other than `{NAMESPACE_SEPARATOR}`"
            )));
        }
        Ok(id.parse()?)
    }

    /// Runs `work` on the table that the path names, and names the table in any error.
    pub(super) async fn on_table<T>(
        mut self,
        work: impl AsyncFnOnce(Arc<App>, TableName, Self) -> Result<T>,
    ) -> Result<T> {
        let name = self.parse_id(self.segment("table"))?;
        let _memory = std::mem::take(&mut self.memory);
        let outcome = work(self.app.clone(), name.clone(), self).await;
        outcome.map_err(|error| error.about("table", name.as_str()))
    }
}

impl FromRequest<Arc<App>> for Call {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self> {
        let (mut parts, body) = request.into_parts();
        let call = Self::without_body(&mut parts, app).await;
        let (body, memory) = read_document(Request::from_parts(parts, body), app).await?;
        let mut call = Self { memory, ..call? };
        if !body.is_empty() {
            call.options.0.extend(parse_document::<Map<_, _>>(&body)?);
        }
        // The first two repeat the path, and the token is in a header.
        call.options
            .ignore(&["id", "index_name", "identity", "context"]);
        Ok(call)
    }
}

/// A handler takes out the options that it honours. [`Self::finish`] then refuses any that remain.
#[derive(Default, serde::Deserialize)]
pub(super) struct Options(Map<String, Value>);

impl Options {
    fn of_query(pairs: Vec<(String, String)>) -> Self {
        let mut options = Map::new();
        for (name, value) in pairs {
            match options.get_mut(&name) {
                Some(Value::Array(values)) => values.push(value.into()),
                _ if name == "on" => drop(options.insert(name, vec![value].into())),
                _ => drop(options.insert(name, value.into())),
            }
        }
        Self(options)
    }

    /// A query string has only text, so a string is also tried as JSON.
    pub(super) fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.0.remove(name).unwrap_or_default();
        let parsed = serde::Deserialize::deserialize(&value).or_else(|error| match &value {
            Value::String(text) => serde_json::from_str(text).map_err(|_| error),
            _ => Err(error),
        });
        parsed.map_err(|error| ApiError::bad_request(format!("`{name}`: {error}")))
    }

    pub(super) fn require<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.take(name)?
            .ok_or_else(|| ApiError::bad_request(format!("`{name}` is missing")))
    }

    /// One of some words, which the two dialects spell in different cases: `exist_ok`, `ExistOk`.
    pub(super) fn word(&mut self, name: &str) -> Result<Option<String>> {
        let word: Option<String> = self.take(name)?;
        Ok(word.map(|word| word.to_lowercase().replace('_', "")))
    }

    pub(super) fn at(&mut self) -> Result<At> {
        Ok(At::on_branch(self.take("branch")?, self.take("version")?))
    }

    /// For options that make no difference to the outcome.
    pub(super) fn ignore(&mut self, names: &[&str]) {
        self.0.retain(|name, _| !names.contains(&name.as_str()));
    }

    /// Takes out the options that ask for what memwal does anyway, which `usual` lists as an object.
    pub(super) fn allow(&mut self, usual: &Value) {
        let text = |value: &Value| match value {
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        self.0.retain(|name, value| {
            usual
                .get(name)
                .is_none_or(|usual| text(usual) != text(value))
        });
    }

    /// All that remain.
    pub(super) fn into_rest(mut self, keeps_nulls: bool) -> Map<String, Value> {
        self.0.retain(|_, value| keeps_nulls || !value.is_null());
        self.0
    }

    pub(super) fn finish(&self) -> Result<()> {
        match self.0.iter().find(|(_, value)| !value.is_null()) {
            Some((name, value @ (Value::Bool(_) | Value::Number(_)))) => {
                Err(unsupported(format!("`{name}` = {value}")))
            }
            Some((name, _)) => Err(unsupported(format!("the option `{name}`, as it is given,"))),
            None => Ok(()),
        }
    }
}
