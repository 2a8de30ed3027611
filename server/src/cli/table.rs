//! The commands that create, describe, change and drop a table.

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::{Args, Subcommand};
use memwal_storage::TableName;
use reqwest::Method;
use serde_json::{Map, Value, json};

use super::change::parse_assignment;
use super::terminal::{ask, listing, paragraphs, properties, read_text};
use super::{Report, examples};
use crate::Failure;
use crate::config::parse_toml;

#[derive(Debug, Subcommand)]
pub(crate) enum TableCommand {
    /// Create a table, or take on a Lance table of that name
    #[command(after_help = examples(&["memwal create notes --column id=int64 --column body=string --key id --index body=fts", "memwal create notes --file notes.toml"]))]
    Create(DefineFlags),
    /// Show a table's definition
    #[command(after_help = examples(&["memwal describe notes", "memwal describe notes --format json > notes.json"]))]
    Describe {
        table: TableName,
        #[command(flatten)]
        report: Report,
    },
    /// Add columns or indexes to a table, or change its settings
    #[command(after_help = examples(&["memwal alter notes --column stars=int32 --set freshness=5s", "memwal alter notes --drop-index body"]))]
    Alter {
        #[command(flatten)]
        flags: DefineFlags,
        /// Remove the index of this name, or the indexes of this column
        #[arg(long, value_name = "NAME", conflicts_with = "file")]
        drop_index: Vec<String>,
    },
    /// Rename, retype, compute or drop one column
    #[command(after_help = examples(&["memwal column notes body --name text", "memwal column notes size --compute 'length(body)'", "memwal column notes size --drop"]))]
    Column(ColumnFlags),
    /// Delete a table with all its rows and versions
    #[command(after_help = examples(&["memwal drop notes --yes"]))]
    Drop {
        table: TableName,
        /// Do not ask
        #[arg(long)]
        yes: bool,
        #[command(flatten)]
        report: Report,
    },
    /// Open a stopped table again
    #[command(after_help = examples(&["memwal resume notes"]))]
    Resume {
        table: TableName,
        #[command(flatten)]
        report: Report,
    },
}

#[derive(Debug, Args)]
pub(crate) struct DefineFlags {
    table: TableName,
    /// A definition in TOML, or in a file named *.json; - is standard input. The other flags add to it
    #[arg(long)]
    file: Option<PathBuf>,
    #[arg(long, value_name = "NAME=TYPE", value_parser = parse_assignment)]
    column: Vec<(String, String)>,
    #[arg(long, value_name = "COL,...", value_delimiter = ',')]
    key: Vec<String>,
    #[arg(long, value_name = "COL=TYPE", value_parser = parse_assignment)]
    index: Vec<(String, String)>,
    /// Any other field of the definition, with a text or a JSON value
    #[arg(long, value_name = "FIELD=VALUE", value_parser = parse_setting)]
    set: Vec<(String, Value)>,
    #[command(flatten)]
    report: Report,
}

#[derive(Debug, Args)]
pub(crate) struct ColumnFlags {
    table: TableName,
    /// A column, or a member of a struct such as address.city
    column: String,
    /// Its new name
    #[arg(long)]
    name: Option<String>,
    /// Its new type
    #[arg(long = "type", value_name = "TYPE")]
    type_name: Option<String>,
    #[arg(long, value_name = "BOOL")]
    nullable: Option<bool>,
    /// An entry of its Arrow metadata
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_assignment)]
    metadata: Vec<(String, String)>,
    /// Add it as a new column, with the values of this SQL expression
    #[arg(long, value_name = "EXPR", conflicts_with_all = ["name", "type_name", "nullable", "metadata"])]
    compute: Option<String>,
    /// Drop it
    #[arg(long, conflicts_with_all = ["name", "type_name", "nullable", "metadata", "compute"])]
    drop: bool,
    #[command(flatten)]
    report: Report,
}

pub(crate) async fn run(command: TableCommand) -> Result<(), Failure> {
    match command {
        TableCommand::Create(flags) => {
            let (table, server) = (&flags.table, &flags.report.server);
            if server.find(&["tables", table.as_str()]).await?.is_some() {
                return Err(format!("table `{table}` exists; `memwal alter` changes it").into());
            }
            flags.define(flags.definition(&Value::Null)?).await
        }
        TableCommand::Alter { flags, drop_index } => {
            let route = ["tables", flags.table.as_str()];
            let table = flags.report.server.call(Method::GET, &route).await?;
            let mut indexes = table["definition"]["indexes"]
                .as_array()
                .cloned()
                .unwrap_or_default();
            for name in &drop_index {
                let is_meant = |index: &Value| index["name"] == *name || index["column"] == *name;
                if !indexes.iter().any(is_meant) {
                    return Err(format!("no index has the name or the column `{name}`").into());
                }
                indexes.retain(|index| !is_meant(index));
            }
            let is_changed = !drop_index.is_empty() || !flags.index.is_empty();
            let kept = if is_changed {
                indexes.into()
            } else {
                Value::Null
            };
            flags.define(flags.definition(&kept)?).await
        }
        TableCommand::Describe { table, report } => {
            describe(&report, Method::GET, &["tables", table.as_str()], None).await
        }
        TableCommand::Column(flags) => flags.run().await,
        TableCommand::Drop { table, yes, report } => {
            if !yes
                && !ask(&format!(
                    "Delete `{table}` with all its rows and versions? [y/N] "
                ))?
            {
                return Err(format!("table `{table}` is not dropped").into());
            }
            report
                .send(Method::DELETE, &["tables", table.as_str()], None)
                .await
        }
        TableCommand::Resume { table, report } => {
            describe(
                &report,
                Method::POST,
                &["tables", table.as_str(), "resume"],
                None,
            )
            .await
        }
    }
}

impl DefineFlags {
    /// The indexes are those of the file if it lists any, or else `kept_indexes`, and those of the flags.
    fn definition(&self, kept_indexes: &Value) -> Result<Value, Failure> {
        let mut fields: Map<String, Value> = match &self.file {
            Some(file)
                if file
                    .extension()
                    .is_some_and(|extension| extension == "json") =>
            {
                let in_file =
                    |error: &dyn std::error::Error| format!("{}: {error}", file.display());
                let text = read_text(file).map_err(|error| in_file(&error))?;
                serde_json::from_str(&text).map_err(|error| in_file(&error))?
            }
            Some(file) => parse_toml(file, read_text(file))?,
            None => Map::new(),
        };
        fields.extend(self.set.iter().cloned());
        if !self.key.is_empty() {
            fields.insert("key".into(), json!(self.key));
        }
        if kept_indexes.is_array() {
            fields.entry("indexes").or_insert(kept_indexes.clone());
        }
        for (list, title, added) in [
            ("columns", "name", &self.column),
            ("indexes", "column", &self.index),
        ] {
            for (name, kind) in added {
                let items = fields.entry(list).or_insert(json!([])).as_array_mut();
                let items = items.ok_or_else(|| format!("`{list}` must be a list"))?;
                items.push(json!({ title: name, "type": kind }));
            }
        }
        Ok(fields.into())
    }

    async fn define(&self, definition: Value) -> Result<(), Failure> {
        describe(
            &self.report,
            Method::PUT,
            &["tables", self.table.as_str()],
            Some(definition),
        )
        .await
    }
}

impl ColumnFlags {
    async fn run(self) -> Result<(), Failure> {
        let mut route = vec!["tables", self.table.as_str(), "columns"];
        if let Some(expression) = &self.compute {
            let body = json!({ "select": { &self.column: expression } });
            return describe(&self.report, Method::POST, &route, Some(body)).await;
        }
        route.push(&self.column);
        if self.drop {
            return describe(&self.report, Method::DELETE, &route, None).await;
        }
        let change = json!({
            "name": self.name,
            "type": self.type_name,
            "nullable": self.nullable,
            "metadata": BTreeMap::from_iter(self.metadata.iter().cloned()),
        });
        describe(&self.report, Method::PATCH, &route, Some(change)).await
    }
}

/// Makes a call that answers with a table, and prints its definition.
async fn describe(
    report: &Report,
    method: Method,
    route: &[&str],
    body: Option<Value>,
) -> Result<(), Failure> {
    let definition = report.server.exchange(method, route, body).await?["definition"].clone();
    report.print(&definition, || {
        paragraphs([
            listing(
                &definition["columns"],
                &["name", "type", "nullable", "embed"],
            ),
            listing(
                &definition["indexes"],
                &["column", "type", "name", "params"],
            ),
            properties(&definition),
        ])
    })
}

/// A value that is not JSON is a text.
pub(super) fn parse_setting(text: &str) -> Result<(String, Value), String> {
    let (field, text) = parse_assignment(text)?;
    let value = serde_json::from_str(&text).unwrap_or(Value::String(text));
    Ok((field, value))
}
