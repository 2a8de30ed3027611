//! The calls that write rows. No reply names a version, since none holds the write yet.

use std::sync::Arc;

use arrow::datatypes::Schema;
use axum::Json;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures::TryStreamExt;
use lance_namespace::ErrorCode;
use memwal_decode::{Body, Encoding, Format};
use memwal_ingest::{Condition, Op, Reservation, WriteRequest, delete_by_address};
use memwal_query::{Cost, Scan, encode};
use memwal_storage::TableName;
use serde_json::{Value, json};

use super::call::Call;
use super::unsupported;
use crate::auth::Right;
use crate::http::App;
use crate::http::api::tables::check_unfed;
use crate::http::body::Incoming;
use crate::http::error::{ApiError, Result};
use crate::http::gate::require_on;

/// A call whose body is Arrow rows.
pub(super) struct WithRows(Call, WriteRequest);

impl FromRequest<Arc<App>> for WithRows {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self> {
        let (mut parts, body) = request.into_parts();
        let mut incoming = Incoming::new(&parts, body);
        let read = async {
            let call = Call::without_body(&mut parts, app).await?;
            let table = call.segment("table").parse().ok();
            let (engine, limit) = (&app.engine, app.engine.options().request_bytes);
            let (bytes, memory) = incoming.read(limit, engine, table.as_ref()).await?;
            let body = Body::new(bytes, Format::Arrow);
            if body.is_compressed() {
                let what = "compressing the whole body, rather than Arrow's buffers,";
                return Err(unsupported(what));
            }
            Ok(Self(call, WriteRequest::new(body, memory)))
        };
        let outcome = read.await;
        incoming.discard().await;
        outcome
    }
}

/// Whether `given` lacks any of the `stored` columns.
fn lacks_a_column(given: &Schema, stored: &Schema) -> bool {
    let mut names = stored.fields().iter().map(|column| column.name());
    names.any(|name| given.fields().find(name).is_none())
}

fn columns_of(app: &App, rows: &WriteRequest) -> memwal_ingest::Result<Schema> {
    Ok(rows.body.arrow_schema(&app.engine.options().limits)?)
}

/// The client repeats a call after a 503, but not after a 507. If the rows have landed, a repeat would
/// add them twice.
fn unrepeatable(error: memwal_ingest::Error) -> ApiError {
    let mut error = ApiError::from(error);
    if error.status == StatusCode::SERVICE_UNAVAILABLE {
        error.status = StatusCode::INSUFFICIENT_STORAGE;
        error.message += "; the rows may have been written, so look before you repeat the call";
    }
    error
}

pub(super) async fn create(WithRows(call, rows): WithRows) -> Result<Json<Value>> {
    call.on_table(async |app, name, mut call| {
        let (may_exist, replace) = match call.options.word("mode")?.as_deref() {
            None | Some("create") => (false, false),
            Some("existok") => (true, false),
            Some("overwrite") => (false, true),
            Some(other) => return Err(unsupported(format!("the mode `{other}`"))),
        };
        call.options.finish()?;
        if replace {
            require_on(&call.grant, &[Right::Admin], name.as_str())?;
            check_unfed(&app, &name)?;
        }
        let _lock = app.table_locks.alone(&name).await?;
        let given = columns_of(&app, &rows)?;
        let created = app.engine.writes().create_exact(&name, rows, replace).await;
        let is_created = created.map_err(unrepeatable)?;
        let base = app.base(&name).await?;
        let stored = base.layout().columns();
        let is_alike =
            stored.fields().len() == given.fields().len() && !lacks_a_column(&given, stored);
        if is_created || (may_exist && is_alike) {
            return Ok(Json(json!({})));
        }
        let problem = match may_exist {
            true => "it already exists, with other columns",
            false => "it already exists",
        };
        Err(ApiError::bad_request(problem).with_lance_code(ErrorCode::TableAlreadyExists))
    })
    .await
}

pub(super) async fn insert(WithRows(call, mut rows): WithRows) -> Result<Json<Value>> {
    call.on_table(async |app, name, mut call| {
        if let Some(mode) = call.options.word("mode")?.filter(|mode| mode != "append") {
            return Err(unsupported(format!("adding rows in the mode `{mode}`")));
        }
        call.options.finish()?;
        // Setting a key takes the table lock exclusively, so `is_keyed` cannot change while we hold it.
        let shared = app.table_locks.shared(&name).await?;
        let base = app.base(&name).await?;
        let _lock = match base.layout().is_keyed() {
            true => {
                drop(shared);
                app.table_locks.alone(&name).await?
            }
            false => shared,
        };
        // Lance would keep both rows of a key, and memwal only the new one.
        rows.condition = Some(Condition::MustBeAbsent);
        let written = app.engine.writes().write(&name, rows).await;
        let written = written.map_err(unrepeatable)?;
        Ok(Json(json!({ "num_inserted_rows": written.accepted })))
    })
    .await
}

pub(super) async fn merge(WithRows(call, mut rows): WithRows) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let on: Vec<String> = options.require("on")?;
        let updates = options.take("when_matched_update_all")?.unwrap_or(false);
        let inserts = options.take("when_not_matched_insert_all")?;
        let condition = match (updates, inserts.unwrap_or(false)) {
            (true, true) => Condition::Always,
            (true, false) => Condition::IfPresent,
            (false, true) => Condition::IfAbsent,
            (false, false) => return Err(unsupported("a merge that neither updates nor inserts")),
        };
        options.ignore(&["use_index", "timeout"]);
        options.allow(&json!({ "when_not_matched_by_source_delete": false, "use_lsm": true }));
        options.finish()?;
        let given = columns_of(&app, &rows)?;
        if let Some(absent) = on.iter().find(|name| given.fields().find(name).is_none()) {
            let message = format!("the rows have no column `{absent}` to merge on");
            return Err(ApiError::bad_request(message));
        }

        let base = app.base(&name).await?;
        let is_patch = updates && lacks_a_column(&given, base.layout().columns());
        rows.op = if is_patch { Op::Patch } else { Op::Upsert };
        rows.condition = Some(condition);
        check_key(&app, &name, &on, &rows).await?;
        let _lock = match condition {
            Condition::Always => app.table_locks.shared(&name).await?,
            _ => app.table_locks.alone(&name).await?,
        };
        let written = app.engine.writes().write(&name, rows).await?;
        // A row with a stale sequence is one that would have been an update.
        let matched = if updates { written.matched } else { 0 };
        let updated = matched.saturating_sub(written.stale);
        Ok(Json(json!({
            "num_updated_rows": updated,
            "num_inserted_rows": written.accepted.saturating_sub(updated),
            "num_deleted_rows": 0,
            "num_attempts": 1,
            "num_rows": written.accepted,
        })))
    })
    .await
}

/// LanceDB's tables have no key, so one that its client created takes that of its first merge.
async fn check_key(app: &App, name: &TableName, on: &[String], rows: &WriteRequest) -> Result<()> {
    if app.base(name).await?.settings().awaits_key {
        let _lock = app.table_locks.alone(name).await?;
        app.engine.writes().set_key(name, on, rows).await?;
    }
    let base = app.base(name).await?;
    let key = &base.settings().key;
    if key.len() != on.len() || !key.iter().all(|column| on.contains(column)) {
        let what = format!("its key is {key:?}, and a merge on other columns");
        return Err(unsupported(what));
    }
    Ok(())
}

pub(super) async fn delete(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, mut call| {
        let filter: String = call.options.require("predicate")?;
        call.options.finish()?;
        let _lock = app.table_locks.alone(&name).await?;
        let base = app.base(&name).await?;
        let key = base.settings().key.clone();
        let deleted = match key.is_empty() {
            true => {
                let find = |reader| {
                    app.runner
                        .compute(app.queries.base_addresses(reader, filter.clone()))
                };
                delete_by_address::<_, _, ApiError>(&app.engine, &name, find).await?
            }
            false => delete_by_key(&app, &name, filter, key).await?,
        };
        Ok(Json(json!({ "num_deleted_rows": deleted })))
    })
    .await
}

/// All keys are found first, so that a filter which fails half-way deletes nothing.
async fn delete_by_key(
    app: &App,
    name: &TableName,
    filter: String,
    key: Vec<String>,
) -> Result<u64> {
    let scan = Scan {
        filter: Some(filter),
        columns: Some(key),
        ..Scan::default()
    };
    let keys = app.queries.scan(app.engine.reader(name, None).await?, scan);
    let encoded = async { encode(keys.await?, Encoding::Arrow, &[]) };
    let mut chunks = app.runner.run(Cost::Scan, encoded).await?;
    let (mut body, mut memory) = (Vec::new(), Reservation::default());
    while let Some(chunk) = chunks.try_next().await? {
        let bytes = body.len() + chunk.len();
        if bytes > app.engine.options().request_bytes {
            let message = "the keys to delete are more than a request may hold; narrow the filter";
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        app.engine.row_pool().reserve(&mut memory, bytes).await?;
        body.extend_from_slice(&chunk);
    }
    let mut request = WriteRequest::new(Body::new(body.into(), Format::Arrow), memory);
    request.op = Op::Delete;
    Ok(app.engine.writes().write(name, request).await?.accepted as u64)
}
