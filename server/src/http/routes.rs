//! Every route, with the right that it needs.

use axum::http::Method;
use memwal_ingest::ColumnChange;
use memwal_kafka::{Replayed, Reset, SourceConfig, SourceStatus};
use memwal_query::{ChangesRequest, Search};
use memwal_schema::Definition;
use serde_json::{Map, Value};

use super::api::tables::{self, Description, Version};
use super::api::{blobs, changes, history, monitoring, nodes, reads, rows, sources};
use super::route::Content::{Other, Rows};
use super::route::Need::{Node, Nothing, OnAllTables, OnSomeTable, OnTheTable};
use super::route::{Route, json};
use super::{console, lancedb, metrics, openapi};
use crate::auth::Right::{Admin, Read, Write};
use crate::kubernetes::peers::{CALL_ROUTE, SOURCE_ROUTE};

const GET: Method = Method::GET;
const PUT: Method = Method::PUT;
const POST: Method = Method::POST;
const PATCH: Method = Method::PATCH;
const DELETE: Method = Method::DELETE;

pub(super) fn all() -> Vec<Route> {
    let api = [
        of_tables(),
        of_history(),
        writes(),
        reads(),
        of_the_server(),
    ];
    let api = api.into_iter().flatten().map(|route| Route {
        path: format!("/api/v1{}", route.path),
        ..route
    });
    api.chain(lancedb::routes())
        .chain(beside_the_api().into_iter().map(Route::for_mergers))
        .collect()
}

#[rustfmt::skip]
fn of_tables() -> Vec<Route> {
    let (admin, described) = (OnTheTable(&[Admin]), json::<Description>());
    vec![
        Route::new(GET, "/tables", OnSomeTable(&[]), tables::list, "List the tables")
            .gives(json::<tables::Listing>()).for_mergers(),
        Route::new(GET, "/tables/{table}", OnTheTable(&[]), tables::describe, "Get a table's definition and status")
            .gives(described).for_mergers(),
        Route::new(PUT, "/tables/{table}", admin, tables::define, "Create a table (201), or change it")
            .takes(json::<Definition>()).gives(described),
        Route::new(DELETE, "/tables/{table}", admin, tables::drop, "Drop a table")
            .gives(json::<tables::Dropped>()),
        Route::new(POST, "/tables/{table}/columns", admin, tables::add_columns, "Add columns that expressions compute")
            .takes(json::<tables::NewColumns>()).gives(described),
        Route::new(PATCH, "/tables/{table}/columns/{column}", admin, tables::change_column, "Change the name, type or metadata of a column or a nested field")
            .takes(json::<ColumnChange>()).gives(described),
        Route::new(DELETE, "/tables/{table}/columns/{column}", admin, tables::drop_column, "Drop a column or a nested field")
            .gives(described),
        Route::new(POST, "/tables/{table}/optimize", admin, tables::optimize, "Sync, then run all maintenance")
            .gives(json::<Version>()),
        Route::new(POST, "/tables/{table}/purge", admin, tables::purge, "Erase deleted and replaced rows from every file, with all old versions")
            .gives(json::<Version>()),
        Route::new(POST, "/tables/{table}/resume", admin, tables::resume, "Open a stopped table again")
            .gives(described),
    ]
}

#[rustfmt::skip]
fn of_history() -> Vec<Route> {
    let (read, admin) = (OnTheTable(&[Read]), OnTheTable(&[Admin]));
    let (when, place, removed) = (json::<reads::When>(), json::<history::Target>(), json::<history::Removed>());
    vec![
        Route::new(GET, "/tables/{table}/tags", read, history::tags, "List the tags")
            .gives(json::<history::Tags>()),
        Route::new(PUT, "/tables/{table}/tags/{name}", admin, history::put_tag, "Tag a version, by default one with every write")
            .takes(when).gives(place),
        Route::new(DELETE, "/tables/{table}/tags/{name}", admin, history::delete_tag, "Delete a tag")
            .gives(removed),
        Route::new(GET, "/tables/{table}/branches", read, history::branches, "List the branches")
            .gives(json::<history::Branches>()),
        Route::new(PUT, "/tables/{table}/branches/{name}", admin, history::put_branch, "Start a branch, by default with every write")
            .takes(when).gives(place),
        Route::new(DELETE, "/tables/{table}/branches/{name}", admin, history::delete_branch, "Delete a branch")
            .gives(removed),
        Route::new(POST, "/tables/{table}/restore", admin, history::restore, "Go on from an earlier version")
            .takes(json::<history::Restore>()).gives(json::<Version>()),
    ]
}

#[rustfmt::skip]
fn writes() -> Vec<Route> {
    // A write by filter needs the read right too, since its count of rows reveals what they hold.
    let by_filter = OnTheTable(&[Read, Write]);
    let (write, reply) = (OnTheTable(&[Write]), json::<rows::Reply>());
    vec![
        Route::new(POST, "/tables/{table}/rows", write, rows::write, "Write rows, and answer once they are durable")
            .query::<rows::Parameters>().repeatable().takes(Rows).gives(reply),
        Route::new(DELETE, "/tables/{table}/rows/{*key}", write, rows::delete, "Delete a row; one segment per key column")
            .query::<rows::DeleteParameters>().repeatable().gives(reply),
        Route::new(POST, "/tables/{table}/update", by_filter, changes::update, "Update the rows that pass a filter")
            .takes(json::<changes::Update>()).gives(json::<changes::Updated>()),
        Route::new(POST, "/tables/{table}/delete", by_filter, changes::delete, "Delete the rows that pass a filter")
            .takes(json::<changes::Delete>()).gives(json::<changes::Deleted>()),
        Route::new(POST, "/tables/{table}/backfill", write, rows::backfill, "Write some columns of existing rows")
            .query::<rows::Parameters>().repeatable().takes(Rows).gives(reply),
        Route::new(POST, "/tables/{table}/sync", write, tables::sync, "Wait until the base table has every write")
            .gives(json::<Version>()),
    ]
}

#[rustfmt::skip]
fn reads() -> Vec<Route> {
    let read = OnTheTable(&[Read]);
    vec![
        Route::new(GET, "/tables/{table}/rows/{*key}", read, reads::row, "Get a row; one segment per key column")
            .query::<reads::When>().gives(json::<Map<String, Value>>()),
        Route::new(GET, "/tables/{table}/blobs/{column}/{*key}", read, blobs::get, "Get a blob or binary value as raw bytes; takes `Range`")
            .query::<reads::When>().gives(Other("application/octet-stream")),
        Route::new(POST, "/tables/{table}/lookup", read, reads::lookup, "Get rows by their keys")
            .read().query::<reads::When>().takes(json::<reads::Lookup>()).gives(Rows),
        Route::new(POST, "/tables/{table}/search", read, reads::search, "Search by vector, text or both")
            .read().query::<reads::When>().takes(json::<Search>()).gives(Rows),
        Route::new(GET, "/tables/{table}/versions", read, reads::versions, "List the base table's versions")
            .query::<reads::WhichVersions>().gives(json::<reads::Versions>()),
        Route::new(GET, "/tables/{table}/changes", read, reads::changes, "Get the net changes between two versions")
            .query::<ChangesRequest>().gives(Rows),
        Route::new(POST, "/sql", OnSomeTable(&[Read]), reads::sql, "Run a read-only query")
            .read().query::<reads::When>().takes(json::<reads::Sql>()).gives(Rows),
    ]
}

#[rustfmt::skip]
fn of_the_server() -> Vec<Route> {
    let (read, admin, status) = (OnAllTables(&[Read]), OnAllTables(&[Admin]), json::<SourceStatus>());
    vec![
        Route::new(GET, "/sources", read, sources::list, "List the Kafka sources")
            .gives(json::<sources::Sources>()),
        Route::new(GET, "/sources/{source}", read, sources::describe, "Get a source's status")
            .gives(status),
        Route::new(PUT, "/sources/{source}", admin, sources::define, "Add a source (201), or change it")
            .takes(json::<SourceConfig>()).gives(status),
        Route::new(DELETE, "/sources/{source}", admin, sources::remove, "Remove a source; its tables and offsets stay")
            .gives(json::<sources::RemovedSource>()),
        Route::new(POST, "/sources/{source}/pause", admin, sources::pause, "Pause a source")
            .gives(status),
        Route::new(POST, "/sources/{source}/resume", admin, sources::resume, "Resume a source")
            .gives(status),
        Route::new(POST, "/sources/{source}/reset", admin, sources::reset, "Move a source's offsets")
            .takes(json::<Reset>()).gives(status),
        Route::new(POST, "/sources/{source}/replay", admin, sources::replay, "Try a source's dead letters again")
            .gives(json::<Replayed>()),
        Route::new(GET, "/cluster", read, nodes::list, "List the nodes of the cluster")
            .gives(json::<nodes::Nodes>()).for_mergers(),
        Route::new(GET, "/memory", read, monitoring::memory, "Show the pools of the memory budget")
            .gives(json::<monitoring::Memory>()).for_mergers(),
        Route::new(GET, "/errors", OnSomeTable(&[Read]), monitoring::errors, "List the last errors, newest first")
            .gives(json::<monitoring::Errors>()).for_mergers(),
    ]
}

#[rustfmt::skip]
fn beside_the_api() -> Vec<Route> {
    let text = Other("text/plain");
    vec![
        Route::new(GET, "/healthz", Nothing, monitoring::health, "Whether the process is alive").gives(text),
        Route::new(GET, "/readyz", Nothing, monitoring::readiness, "Whether the tables are served").gives(text),
        Route::new(GET, "/metrics", OnAllTables(&[Read]), metrics::render, "Metrics for Prometheus").gives(text),
        Route::new(GET, "/openapi.json", Nothing, openapi::document, "This document").gives(Other("application/json")),
        Route::new(GET, "/", Nothing, console::page, "The console").gives(Other("text/html")),
        Route::new(GET, "/console/{file}", Nothing, console::file, "A file of the console"),
        Route::new(POST, CALL_ROUTE, Node, nodes::call, "A call from another node"),
        Route::new(POST, SOURCE_ROUTE, Node, sources::obey, "An order about a source, from another node"),
    ]
}
