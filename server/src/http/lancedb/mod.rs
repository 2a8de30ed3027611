//! The Lance Namespace protocol, and the dialect of it that LanceDB's client speaks.
//!
//! The dialect ends its paths with a slash, and spells schemas, vectors and columns otherwise.
//! Both get the same handlers. An option is refused unless a handler takes it, or names it as one to ignore.

mod blobs;
mod call;
mod columns;
mod history;
mod indexes;
mod namespaces;
mod query;
mod tables;
mod uploads;
mod writes;

use std::fmt::Display;

use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::response::Response;
use lance_namespace::ErrorCode;
use schemars::JsonSchema;
use serde::Serialize;

use super::error::ApiError;
use super::response::ARROW_STREAM;
use super::route::Content::Other;
use super::route::Need::{OnAllTables, OnSomeTable, OnTheTable};
use super::route::Route;
use crate::auth::Right::{Admin, Read, Write};

pub(super) const PREFIX: &str = "/v1/";

/// The server version that we report. From this one on, the client fetches blobs by row id. From the next
/// on, it would search the items of a list as documents of their own.
const DIALECT_VERSION: &str = "0.5.0";

pub(super) fn routes() -> impl Iterator<Item = Route> {
    let spelled = |end: &'static str| {
        table().into_iter().map(move |route| Route {
            path: format!("{PREFIX}{}{end}", route.path),
            ..route
        })
    };
    spelled("").chain(spelled("/"))
}

#[rustfmt::skip]
fn table() -> Vec<Route> {
    const GET: Method = Method::GET;
    const POST: Method = Method::POST;
    let (some, any) = (OnSomeTable(&[]), OnTheTable(&[]));
    let (read, write, admin) = (OnTheTable(&[Read]), OnTheTable(&[Write]), OnTheTable(&[Admin]));
    // A write by filter needs the read right too, since its count of rows reveals what they hold.
    let by_filter = OnTheTable(&[Read, Write]);
    let (rows, json) = (Other(ARROW_STREAM), Other("application/json"));
    vec![
        Route::new(GET, "namespace/{namespace}/list", some, namespaces::list, "List the namespaces in one"),
        Route::new(POST, "namespace/{namespace}/describe", some, namespaces::describe, "Get a namespace's properties").read(),
        Route::new(POST, "namespace/{namespace}/exists", some, namespaces::describe, "Fail unless the namespace exists").read(),
        Route::new(POST, "namespace/{namespace}/create", OnAllTables(&[Admin]), namespaces::create, "Create a namespace").takes(json),
        Route::new(POST, "namespace/{namespace}/drop", OnAllTables(&[Admin]), namespaces::drop, "Drop a namespace").takes(json),
        Route::new(GET, "namespace/{namespace}/table/list", some, namespaces::list_tables, "List the tables"),
        Route::new(GET, "table", some, namespaces::list_tables, "List the tables"),
        Route::new(POST, "table/{table}/create", write, writes::create, "Create a table from its first rows").takes(rows),
        Route::new(POST, "table/{table}/describe", any, tables::describe, "Get the schema and the version").read(),
        Route::new(POST, "table/{table}/exists", any, tables::exists, "Fail unless the table exists").read(),
        Route::new(POST, "table/{table}/drop", admin, tables::drop, "Drop a table"),
        Route::new(POST, "table/{table}/version/list", read, tables::versions, "List the base table's versions").read(),
        Route::new(POST, "table/{table}/insert", write, writes::insert, "Add rows").takes(rows),
        Route::new(POST, "table/{table}/multipart_write/create", write, uploads::create, "Begin to add rows in parts"),
        Route::new(POST, "table/{table}/multipart_write/complete", write, uploads::complete, "Add the rows of all parts"),
        Route::new(POST, "table/{table}/multipart_write/abort", write, uploads::abort, "Delete the parts"),
        Route::new(POST, "table/{table}/fetch_blobs", read, blobs::fetch, "Get blobs by row id").read().takes(json)
            .gives(Other("application/vnd.apache.arrow.file")),
        Route::new(GET, "table/{table}/blob/{column}/{row}/bytes", read, blobs::bytes, "Get a blob as raw bytes; takes `Range`")
            .gives(Other("application/octet-stream")),
        Route::new(POST, "table/{table}/merge_insert", write, writes::merge, "Update and insert rows by key").takes(rows),
        Route::new(POST, "table/{table}/update", by_filter, writes::update, "Update by a filter").takes(json),
        Route::new(POST, "table/{table}/delete", by_filter, writes::delete, "Delete by a filter").takes(json),
        Route::new(POST, "table/{table}/add_columns", admin, columns::add, "Add columns").takes(json),
        Route::new(POST, "table/{table}/alter_columns", admin, columns::alter, "Change columns").takes(json),
        Route::new(POST, "table/{table}/update_field_metadata", admin, columns::update_metadata, "Change the metadata of fields").takes(json),
        Route::new(POST, "table/{table}/drop_columns", admin, columns::drop, "Drop columns").takes(json),
        Route::new(POST, "table/{table}/tags/list", read, history::tags, "List the tags").read(),
        Route::new(POST, "table/{table}/tags/version", read, history::tag, "Get a tag's version").read().takes(json),
        Route::new(POST, "table/{table}/tags/create", admin, history::create_tag, "Tag a version").takes(json),
        Route::new(POST, "table/{table}/tags/update", admin, history::move_tag, "Move a tag").takes(json),
        Route::new(POST, "table/{table}/tags/delete", admin, history::delete_tag, "Delete a tag").takes(json),
        Route::new(POST, "table/{table}/branches/list", read, history::branches, "List the branches").read(),
        Route::new(POST, "table/{table}/branches/create", admin, history::create_branch, "Start a branch").takes(json),
        Route::new(POST, "table/{table}/branches/delete", admin, history::delete_branch, "Delete a branch").takes(json),
        Route::new(POST, "table/{table}/restore", admin, history::restore, "Go on from an earlier version").takes(json),
        Route::new(POST, "table/{table}/stats", any, tables::stats, "Count rows, bytes and fragments").read(),
        Route::new(POST, "table/{table}/explain_plan", read, query::explain, "Get a query's plan").read().takes(json),
        Route::new(POST, "table/{table}/analyze_plan", read, query::analyze, "Run a query, and get its plan with times").read().takes(json),
        Route::new(POST, "table/{table}/count_rows", read, query::count, "Count rows").read(),
        Route::new(POST, "table/{table}/query", read, query::run, "Scan or search").read().takes(json)
            .gives(Other("application/vnd.apache.arrow.file")),
        Route::new(POST, "table/{table}/create_index", admin, indexes::create, "Build an index").takes(json),
        Route::new(POST, "table/{table}/create_scalar_index", admin, indexes::create, "Build an index").takes(json),
        Route::new(POST, "table/{table}/index/list", any, indexes::list, "List the indexes").read(),
        Route::new(POST, "table/{table}/index/{index}/stats", any, indexes::stats, "Get an index's coverage").read(),
        Route::new(POST, "table/{table}/index/{index}/prewarm", read, indexes::prewarm, "Load an index into the cache").read(),
        Route::new(POST, "table/{table}/index/{index}/drop", admin, indexes::drop, "Drop an index"),
    ]
}

pub(super) fn is_its_path(uri: &Uri) -> bool {
    uri.path().starts_with(PREFIX)
}

pub(super) fn unsupported(what: impl Display) -> ApiError {
    ApiError::bad_request(format!("{what} is not supported by memwal"))
        .with_lance_code(ErrorCode::Unsupported)
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "NamespaceRefusal")]
pub(super) struct Refusal {
    error: String,
    code: u32,
}

/// Brings a response, and the error that it may stand for, into the protocol's form.
pub(super) fn translate(response: Response, error: Option<ApiError>) -> Response {
    let mut response = error.map_or(response, |error| {
        let code = error.lance_code.unwrap_or(match error.status.as_u16() {
            401 => ErrorCode::Unauthenticated,
            403 => ErrorCode::PermissionDenied,
            404 => ErrorCode::TableNotFound,
            410 => ErrorCode::TableVersionNotFound,
            429 => ErrorCode::Throttling,
            503 => ErrorCode::ServiceUnavailable,
            500.. => ErrorCode::Internal,
            _ => ErrorCode::InvalidInput,
        });
        // LanceDB's client repeats a call after a 409, and takes any 404 for a missing table.
        let is_bad_request =
            matches!(error.status.as_u16(), 409 | 422) || code == ErrorCode::TableColumnNotFound;
        let status = match is_bad_request {
            true => StatusCode::BAD_REQUEST,
            false => error.status,
        };
        let refusal = Refusal {
            error: error.message.clone(),
            code: code.as_u32(),
        };
        error.respond(status, refusal)
    });
    let version = HeaderValue::from_static(DIALECT_VERSION);
    response.headers_mut().insert("phalanx-version", version);
    response
}
