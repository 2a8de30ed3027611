//! Namespaces, which group tables. A table's name begins with those that it is in.
//!
//! A namespace exists while it has a file under `_namespaces/`, or anything in it.

use std::collections::{BTreeMap, BTreeSet};

use object_store::path::Path;

use crate::name::NAMESPACE_SEPARATOR;
use crate::{Error, Result, Storage, TableName};

const DIR: &str = "_namespaces";

/// A namespace, whose name follows the rules of a table's. The default is the root.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Namespace(Option<TableName>);

impl Namespace {
    pub fn new(name: TableName) -> Self {
        Self(Some(name))
    }

    /// The namespace that a table, or another namespace, is in, and its name there.
    pub fn split(name: &TableName) -> (Self, &str) {
        match name.as_str().rsplit_once(NAMESPACE_SEPARATOR) {
            Some((parent, last)) => (Self(parent.parse().ok()), last),
            None => (Self::default(), name.as_str()),
        }
    }

    /// `None` for the root.
    pub fn name(&self) -> Option<&TableName> {
        self.0.as_ref()
    }

    pub fn parts(&self) -> Vec<&str> {
        self.0
            .iter()
            .flat_map(|name| name.as_str().split(NAMESPACE_SEPARATOR))
            .collect()
    }

    /// What is left of `name` within this namespace, at any depth. `None` if it is elsewhere.
    pub fn relative<'a>(&self, name: &'a TableName) -> Option<&'a str> {
        match &self.0 {
            Some(own) => name
                .as_str()
                .strip_prefix(own.as_str())?
                .strip_prefix(NAMESPACE_SEPARATOR),
            None => Some(name.as_str()),
        }
    }
}

#[derive(Debug)]
pub struct Namespaces<'a>(&'a Storage);

impl Storage {
    pub fn namespaces(&self) -> Namespaces<'_> {
        Namespaces(self)
    }
}

impl Namespaces<'_> {
    /// The namespaces that have a file.
    pub async fn created(&self) -> Result<Vec<TableName>> {
        let files = self.0.list(&self.0.root().clone().join(DIR)).await?;
        Ok(files
            .iter()
            .filter_map(|file| file.location.filename()?.parse().ok())
            .collect())
    }

    /// The names of the namespaces directly in `parent`. `tables` are all that there are.
    pub async fn children(
        &self,
        parent: &Namespace,
        tables: &[TableName],
    ) -> Result<BTreeSet<String>> {
        let mut all = self.created().await?;
        all.extend(
            tables
                .iter()
                .filter_map(|table| Namespace::split(table).0.0),
        );
        let first_part = |name| parent.relative(name)?.split(NAMESPACE_SEPARATOR).next();
        Ok(all
            .iter()
            .filter_map(first_part)
            .map(String::from)
            .collect())
    }

    /// False if it has a file already.
    pub async fn create(
        &self,
        name: &TableName,
        properties: &BTreeMap<String, String>,
    ) -> Result<bool> {
        let json =
            serde_json::to_vec(properties).map_err(|error| Error::Invalid(error.to_string()))?;
        self.0.create(&self.file(name), json).await
    }

    pub async fn properties(&self, name: &TableName) -> Result<BTreeMap<String, String>> {
        let Some(json) = self.0.read(&self.file(name)).await? else {
            return Ok(BTreeMap::new());
        };
        serde_json::from_slice(&json).map_err(|error| {
            Error::Failed(format!("/{} is damaged: {error}", self.file(name)).into())
        })
    }

    /// Deletes its file, and nothing in it.
    pub async fn delete(&self, name: &TableName) -> Result<()> {
        self.0.delete([self.file(name)]).await
    }

    fn file(&self, name: &TableName) -> Path {
        self.0.root().clone().join(DIR).join(name.as_str())
    }
}
