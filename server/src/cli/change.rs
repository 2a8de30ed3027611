//! The commands that change rows by a filter or in one request, and those for tags, branches and restores.

use std::collections::BTreeMap;

use clap::{Args, Subcommand};
use memwal_storage::TableName;
use reqwest::Method;
use serde_json::{Value, json};

use super::upload::{Put, Upload};
use super::{Report, examples};
use crate::Failure;

#[derive(Debug, Subcommand)]
pub(crate) enum ChangeCommand {
    /// Write one row, whose blobs come from files
    #[command(after_help = examples(&["memwal put photos id=17 label=cat --file image=cat.jpg", "memwal put photos id=17 label=dog --set op=patch"]))]
    Put(Put),
    /// Set columns to SQL expressions, in the rows that pass a filter
    #[command(after_help = examples(&["memwal update orders 'total=total * 2' --where 'id = 7'"]))]
    Update {
        table: TableName,
        #[arg(required = true, value_name = "COL=EXPR", value_parser = parse_assignment)]
        set: Vec<(String, String)>,
        /// [default: every row]
        #[arg(long = "where", value_name = "FILTER")]
        filter: Option<String>,
        #[command(flatten)]
        report: Report,
    },
    /// Delete the rows that pass a filter
    #[command(after_help = examples(&["memwal delete orders --where 'total = 0'"]))]
    Delete {
        table: TableName,
        #[arg(long = "where", value_name = "FILTER")]
        filter: String,
        #[command(flatten)]
        report: Report,
    },
    /// Write a file's rows, and delete all others that pass a filter
    #[command(after_help = examples(&["memwal replace orders march.csv --where \"month = 'March'\""]))]
    Replace {
        #[command(flatten)]
        upload: Upload,
        #[arg(long = "where", value_name = "FILTER")]
        filter: String,
    },
    /// Write some columns of existing rows, from a file that has those and the key
    #[command(after_help = examples(&["memwal backfill orders scores.parquet"]))]
    Backfill(Upload),
    /// List a table's tags, or set or delete one
    #[command(after_help = examples(&["memwal tag orders", "memwal tag orders before-import", "memwal tag orders before-import --delete"]))]
    Tag(RefFlags),
    /// List a table's branches, or start or delete one
    #[command(after_help = examples(&["memwal branch orders", "memwal branch orders trial --tag before-import"]))]
    Branch(RefFlags),
    /// Go on from an earlier version of a table
    #[command(after_help = examples(&["memwal restore orders --tag before-import", "memwal restore orders --version 12"]))]
    #[command(mut_group("Source", |group| group.required(true)))]
    Restore {
        table: TableName,
        #[command(flatten)]
        source: Source,
        /// Move the table's Kafka sources back to where they were when the tag was made
        #[arg(long, conflicts_with = "version")]
        rewind: bool,
        #[command(flatten)]
        report: Report,
    },
}

#[derive(Debug, Args)]
#[command(mut_group("Source", |group| group.requires("name")))]
pub(crate) struct RefFlags {
    table: TableName,
    /// Without --version or --tag, it gets every acknowledged write
    name: Option<String>,
    /// Delete it instead
    #[arg(long, requires = "name", conflicts_with = "Source")]
    delete: bool,
    #[command(flatten)]
    source: Source,
    #[command(flatten)]
    report: Report,
}

#[derive(Debug, Args)]
#[group(multiple = false)]
pub(crate) struct Source {
    /// The number of a version
    #[arg(long)]
    version: Option<u64>,
    /// The version that this tag names
    #[arg(long)]
    tag: Option<String>,
}

pub(crate) async fn run(command: ChangeCommand) -> Result<(), Failure> {
    let (table, action, body, report) = match command {
        ChangeCommand::Replace { upload, filter } => return upload.replace(filter).await,
        ChangeCommand::Put(put) => return put.send().await,
        ChangeCommand::Backfill(upload) => return upload.backfill().await,
        ChangeCommand::Tag(flags) => return flags.run("tags").await,
        ChangeCommand::Branch(flags) => return flags.run("branches").await,
        ChangeCommand::Update {
            table,
            set,
            filter,
            report,
        } => (
            table,
            "update",
            json!({ "set": by_column(set)?, "where": filter }),
            report,
        ),
        ChangeCommand::Delete {
            table,
            filter,
            report,
        } => (table, "delete", json!({ "where": filter }), report),
        ChangeCommand::Restore {
            table,
            source,
            rewind,
            report,
        } => {
            let mut body = source.body();
            body["rewind"] = rewind.into();
            (table, "restore", body, report)
        }
    };
    report
        .send(
            Method::POST,
            &["tables", table.as_str(), action],
            Some(body),
        )
        .await
}

fn by_column(assignments: Vec<(String, String)>) -> Result<BTreeMap<String, String>, Failure> {
    let mut expressions = BTreeMap::new();
    for (column, expression) in assignments {
        if expressions.insert(column.clone(), expression).is_some() {
            return Err(format!("column `{column}` is set twice").into());
        }
    }
    Ok(expressions)
}

impl RefFlags {
    async fn run(self, kind: &str) -> Result<(), Failure> {
        let mut segments = vec!["tables", self.table.as_str(), kind];
        segments.extend(self.name.as_deref());
        let (method, body) = match (&self.name, self.delete) {
            (None, _) => (Method::GET, None),
            (_, true) => (Method::DELETE, None),
            (_, false) => (Method::PUT, Some(self.source.body())),
        };
        self.report.send(method, &segments, body).await
    }
}

impl Source {
    fn body(&self) -> Value {
        json!({ "version": self.version, "tag": self.tag })
    }
}

pub(super) fn parse_assignment(text: &str) -> Result<(String, String), String> {
    let (column, expression) = text
        .split_once('=')
        .ok_or("it needs a name, `=` and a value")?;
    Ok((column.trim().into(), expression.into()))
}
