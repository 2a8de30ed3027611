//! Describing and dropping tables, and naming the version that holds a change.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::Json;
use lance_namespace::schema::arrow_schema_to_json;
use memwal_storage::{Namespace, TableName};
use memwal_table::snapshot::At;
use memwal_table::{VersionPage, file_bytes, schema_as_json, schema_with_key_markers};
use serde_json::{Value, json};

use super::call::Call;
use super::unsupported;
use crate::http::App;
use crate::http::error::Result;
use crate::http::history;
use crate::http::removal::drop_table;

/// Opening a table is a read, and must not hang on a merger that is down.
const MAX_SYNC_TIME: Duration = Duration::from_secs(10);

/// As LanceDB counts them.
const SMALL_FRAGMENT_ROWS: usize = 100_000;

/// It gives no location, since a client that went there would miss the rows in the log.
pub(super) async fn describe(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, mut call| {
        let at = call.options.at()?;
        call.options
            .ignore(&["load_detailed_metadata", "check_declared"]);
        call.options
            .allow(&json!({ "with_table_uri": false, "vend_credentials": false }));
        call.options.finish()?;
        let is_whole = at != At::Now || try_sync(&app, &name).await.is_some();
        let base = app.base_at(&name, at).await?;
        let columns = &schema_with_key_markers(&base);
        // LanceDB's client needs a number, and no table has a version 0.
        let unknown = call.is_lancedb.then_some(0);
        let version = is_whole.then(|| base.version()).or(unknown);
        let schema = match call.is_lancedb {
            true => schema_as_json(columns).ok(),
            false => arrow_schema_to_json(columns)
                .map(|schema| json!(schema))
                .ok(),
        };
        let schema = schema.ok_or_else(|| unsupported("describing a column of its types"))?;
        let (namespace, last) = Namespace::split(&name);
        Ok(Json(json!({
            "table": last,
            "namespace": namespace.parts(),
            "version": version,
            "schema": schema,
        })))
    })
    .await
}

pub(super) async fn exists(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let at = options.at()?;
        options.finish()?;
        app.base_at(&name, at).await?;
        Ok(Json(json!({})))
    })
    .await
}

/// A version that holds every acknowledged write. A reply may name no other.
async fn try_sync(app: &App, name: &TableName) -> Option<u64> {
    tokio::time::timeout(MAX_SYNC_TIME, app.engine.sync(name))
        .await
        .ok()?
        .ok()
}

/// The reply to a change, with a version that holds it. The change is durable even if none does yet.
pub(super) async fn with_version(
    app: &App,
    name: &TableName,
    mut reply: Value,
) -> Result<Json<Value>> {
    // No table has a version 0.
    reply["version"] = try_sync(app, name).await.unwrap_or(0).into();
    Ok(Json(reply))
}

pub(super) async fn stats(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let at = options.at()?;
        options.finish()?;
        let (_, base) = history::resolve(&app, &name, at).await?;
        let due = app.engine.catalog().table(&name).await?.table().due_rows(&base).await?;
        let live = base.rows() - due.len() as usize;
        let fragments = base.dataset().fragments().iter();
        let mut lengths: Vec<_> = fragments.clone().filter_map(|fragment| fragment.physical_rows).collect();
        lengths.sort_unstable();
        let stored: usize = lengths.iter().sum();
        let at_percent = |percent: usize| lengths.get(lengths.len() * percent / 100).unwrap_or(&0);
        let index_bytes = base.indexes().segments().filter_map(|segment| segment.total_size_bytes());
        Ok(Json(json!({
            "total_bytes": fragments.map(file_bytes).chain(index_bytes).sum::<u64>(),
            "num_rows": live,
            "num_deleted_rows": stored - live,
            "num_indices": base.indexes().stored().len(),
            "fragment_stats": {
                "num_fragments": lengths.len(),
                "num_small_fragments": lengths.partition_point(|rows| *rows < SMALL_FRAGMENT_ROWS),
                "lengths": {
                    "min": at_percent(0), "p25": at_percent(25), "p50": at_percent(50), "p75": at_percent(75),
                    "p99": at_percent(99), "max": lengths.last().unwrap_or(&0), "mean": stored / lengths.len().max(1),
                },
            },
        })))
    })
    .await
}

pub(super) async fn drop(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, call| {
        call.options.finish()?;
        drop_table(&app, &name).await?;
        Ok(Json(json!({ "id": Namespace::new(name).parts() })))
    })
    .await
}

pub(super) async fn versions(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, mut call| {
        let page = VersionPage {
            newest_first: call.options.take("descending")?.unwrap_or(false),
            beyond: call.options.take("page_token")?,
            limit: call.options.take("limit")?,
        };
        let at = At::on_branch(call.options.take("branch")?, None);
        call.options.finish()?;
        if at == At::Now {
            try_sync(&app, &name).await;
        }
        let versions = page.read(&*app.base_at(&name, at).await?).await?;
        let last_of_full_page = versions
            .last()
            .filter(|_| page.limit == Some(versions.len()));
        let token = last_of_full_page.map(|(version, _)| version.to_string());
        let versions: Vec<_> = versions.into_iter().map(describe_version).collect();
        Ok(Json(json!({ "versions": versions, "page_token": token })))
    })
    .await
}

fn describe_version((version, time): (u64, SystemTime)) -> Value {
    json!({
        "version": version,
        "timestamp": humantime::format_rfc3339_nanos(time).to_string(),
        "timestamp_millis": time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64,
        "manifest_path": "",
        "metadata": {},
    })
}
