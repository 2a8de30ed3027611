//! `memwal status`.

use std::iter::once;

use reqwest::Method;
use serde_json::{Value, json};

use super::terminal::{aligned, cell, properties};
use super::{Report, ReportFormat, StatusFlags};
use crate::Failure;
use crate::process::exit;

const TABLE_FIELDS: &[&str] = &[
    "state",
    "memtable_rows",
    "generation_rows",
    "base_rows",
    "version",
    "last_error",
];
const SOURCE_FIELDS: &[&str] = &["state", "lag", "last_error"];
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
    let is_unwell =
        |item: &&Value| field(item, "state") == "stopped" || !field(item, "last_error").is_null();
    let unwell = shown.iter().filter(is_unwell);
    let names: Vec<_> = unwell.map(|item| cell(&item["name"])).collect();
    if flags.check && !names.is_empty() {
        let message = format!("stopped or failing: {}", names.join(", "));
        return Err(exit::unhealthy(message));
    }
    Ok(())
}

/// Returns the tables and sources.
async fn show_all(report: &Report) -> Result<Vec<Value>, Failure> {
    let tables = report.server.call(Method::GET, &["tables"]).await?["tables"].take();
    let sources = match report.server.call(Method::GET, &["sources"]).await {
        Err(failure) if exit::is_refusal(&failure) => {
            eprintln!("the sources are left out: {failure}");
            json!([])
        }
        answer => answer?["sources"].take(),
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
fn field<'a>(item: &'a Value, name: &str) -> &'a Value {
    &item.get("status").unwrap_or(item)[name]
}

/// Aligned columns with a line for each item, and nothing if there are no items.
fn listing(kind: &str, items: &Value, fields: &[&str]) -> String {
    let Some(items) = items.as_array().filter(|items| !items.is_empty()) else {
        return String::new();
    };
    let titles = once(&kind).chain(fields).map(|title| title.to_uppercase());
    let mut lines = vec![titles.collect()];
    for item in items {
        let values = fields.iter().map(|name| field(item, name));
        lines.push(once(&item["name"]).chain(values).map(cell).collect());
    }
    aligned(&lines)
}

fn paragraphs(texts: impl IntoIterator<Item = String>) -> String {
    let texts: Vec<_> = texts.into_iter().filter(|text| !text.is_empty()).collect();
    texts.join("\n")
}
