//! `memwal status`.

use std::iter::once;

use reqwest::Method;
use serde_json::{Value, json};

use super::terminal::{self, cell, paragraphs, properties, titled_listing};
use super::{Report, ReportFormat, StatusFlags};
use crate::Failure;
use crate::process::exit;

const TABLE_FIELDS: &[&str] = &[
    "state",
    "memtable_rows",
    "generation_rows",
    "base_rows",
    "version",
    "problems",
];
pub(super) const SOURCE_FIELDS: &[&str] = &["state", "lag", "last_error"];
const POOL_FIELDS: &[&str] = &["used_bytes", "share_bytes", "limit_bytes"];
const COLUMN_FIELDS: &[&str] = &["type", "nullable"];
const INDEX_FIELDS: &[&str] = &["column", "type", "indexed_rows", "unindexed_rows"];

pub(crate) async fn run(mut flags: StatusFlags) -> Result<(), Failure> {
    if flags.memory {
        return show_memory(flags.report).await;
    }
    let shown = match &flags.table {
        Some(table) => show_table(&flags.report, table.as_str()).await?,
        None => {
            flags.report.format.get_or_insert(ReportFormat::Table);
            show_all(&flags.report).await?
        }
    };
    // A source has only an error, and a table's error is among its problems.
    let has_problem =
        |item: &&Value| !item["last_error"].is_null() || !item["status"]["problems"][0].is_null();
    let unwell = shown.iter().filter(has_problem);
    let names: Vec<_> = unwell.map(|item| cell(&item["name"])).collect();
    if flags.check && !names.is_empty() {
        let message = format!("these have problems: {}", names.join(", "));
        return Err(exit::unhealthy(message));
    }
    Ok(())
}

/// Returns the tables and sources.
async fn show_all(report: &Report) -> Result<Vec<Value>, Failure> {
    let tables = report.server.call(Method::GET, &["tables"]).await?["tables"].clone();
    let sources = match report.server.call(Method::GET, &["sources"]).await {
        Err(failure) if exit::is_refusal(&failure) => {
            eprintln!("the sources are left out: {failure}");
            json!([])
        }
        answer => answer?["sources"].clone(),
    };
    report.print(&json!({ "tables": tables, "sources": sources }), || {
        let text = paragraphs([
            listing("table", &tables, TABLE_FIELDS),
            listing("source", &sources, SOURCE_FIELDS),
        ]);
        if text.is_empty() {
            return "no tables yet\n".into();
        }
        text
    })?;
    let lists = [&tables, &sources].into_iter().filter_map(Value::as_array);
    Ok(lists.flatten().cloned().collect())
}

async fn show_table(report: &Report, name: &str) -> Result<Vec<Value>, Failure> {
    let table = report.server.call(Method::GET, &["tables", name]).await?;
    report.print(&table, || {
        let (definition, status) = (&table["definition"], &table["status"]);
        paragraphs([
            terminal::listing(&status["problems"], &["kind", "message"]),
            properties(status),
            properties(definition),
            listing("column", &definition["columns"], COLUMN_FIELDS),
            listing("index", &status["indexes"], INDEX_FIELDS),
        ])
    })?;
    Ok(vec![table])
}

async fn show_memory(mut report: Report) -> Result<(), Failure> {
    report.format.get_or_insert(ReportFormat::Table);
    let memory = report.server.call(Method::GET, &["memory"]).await?;
    report.print(&memory, || {
        let budget = properties(&json!({ "budget_bytes": memory["budget_bytes"] }));
        paragraphs([budget, listing("pool", &memory["pools"], POOL_FIELDS)])
    })
}

/// A table has its status in a member of that name.
fn field(item: &Value, name: &str) -> String {
    match &item.get("status").unwrap_or(item)[name] {
        Value::Array(problems) if name == "problems" => {
            let messages: Vec<_> = problems
                .iter()
                .map(|problem| cell(&problem["message"]))
                .collect();
            messages.join("; ")
        }
        value => cell(value),
    }
}

/// A line for each item, with its name under the title `kind`.
pub(super) fn listing(kind: &str, items: &Value, fields: &[&str]) -> String {
    let titles = once(&kind).chain(fields).map(|title| title.to_uppercase());
    titled_listing(items, titles.collect(), |item| {
        let values = fields.iter().map(|name| field(item, name));
        once(cell(&item["name"])).chain(values).collect()
    })
}
