//! The calls that write rows. Each goes through the log, and then waits for a version that holds it.

use std::sync::Arc;

use arrow::datatypes::Schema;
use axum::Json;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use lance_namespace::ErrorCode;
use memwal_decode::{Body, Format};
use memwal_ingest::{Condition, IfExists, Op, WriteRequest};
use memwal_storage::{Namespace, TableName};
use memwal_table::snapshot::At;
use serde_json::{Value, json};

use super::call::{Call, Options};
use super::tables::with_version;
use super::{namespaces, unsupported, uploads};
use crate::auth::{Grant, Right};
use crate::http::App;
use crate::http::body::Incoming;
use crate::http::conditional::{self, Merge, Merged, Rule};
use crate::http::error::{ApiError, Result};
use crate::http::gate::require_on;
use crate::http::removal::check_unfed;

/// A call whose body is Arrow rows.
pub(super) struct WithRows(pub(super) Call, pub(super) WriteRequest);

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

pub(super) fn columns_of(app: &App, rows: &WriteRequest) -> memwal_ingest::Result<Schema> {
    Ok(rows.body.arrow_schema(&app.engine.options().limits)?)
}

/// The client repeats a call after a 503, but not after a 507. If the rows have landed, a repeat would
/// add or update them twice.
fn unrepeatable(error: impl Into<ApiError>) -> ApiError {
    let mut error = error.into();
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
        namespaces::check_exists(&app, &Namespace::split(&name).0).await?;
        if replace {
            require_on(&call.grant, &[Right::Admin], name.as_str())?;
            check_unfed(&app, &name)?;
        }
        let _lock = app.table_locks.alone(&name).await?;
        let given = columns_of(&app, &rows)?;
        let if_exists = if replace {
            IfExists::Replace
        } else {
            IfExists::Keep
        };
        let created = app
            .engine
            .writes()
            .creation()
            .create_exact(&name, rows, if_exists)
            .await;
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

#[derive(Clone, Copy)]
pub(super) enum AddMode {
    Append,
    Overwrite,
}

impl AddMode {
    pub(super) fn parse(word: Option<&str>) -> Result<Self> {
        match word {
            None | Some("append") => Ok(Self::Append),
            Some("overwrite") => Ok(Self::Overwrite),
            Some(other) => Err(unsupported(format!("adding rows in the mode `{other}`"))),
        }
    }

    pub(super) fn word(self) -> &'static str {
        match self {
            Self::Append => "append",
            Self::Overwrite => "overwrite",
        }
    }
}

pub(super) async fn insert(WithRows(call, rows): WithRows) -> Result<Json<Value>> {
    call.on_table(
        async |app,
               name,
               Call {
                   mut options, grant, ..
               }| {
            let (mode, branch) = (
                AddMode::parse(options.word("mode")?.as_deref())?,
                options.take("branch")?,
            );
            let (upload, part) = (
                options.take("upload_id")?,
                options.take::<String>("upload_part_id")?,
            );
            options.finish()?;
            let Some(upload) = upload else {
                return add(&app, &grant, &name, branch, mode, rows).await;
            };
            let part = part.ok_or_else(|| ApiError::bad_request("`upload_part_id` is missing"))?;
            uploads::add_part(&app, &name, upload, &part, mode, rows).await?;
            Ok(Json(json!({})))
        },
    )
    .await
}

pub(super) async fn add(
    app: &App,
    grant: &Grant,
    name: &TableName,
    branch: Option<String>,
    mode: AddMode,
    rows: WriteRequest,
) -> Result<Json<Value>> {
    match (mode, At::on_branch(branch, None)) {
        (AddMode::Append, At::Branch(branch, _)) => {
            append_to_branch(app, name, &branch, rows).await
        }
        (AddMode::Append, _) => {
            let inserted = append(app, name, rows).await?;
            with_version(app, name, json!({ "num_inserted_rows": inserted })).await
        }
        (AddMode::Overwrite, At::Now) => {
            require_on(grant, &[Right::Admin], name.as_str())?;
            check_unfed(app, name)?;
            let _lock = app.table_locks.alone(name).await?;
            app.base(name).await?;
            let replaced = app
                .engine
                .writes()
                .creation()
                .create_exact(name, rows, IfExists::ReplaceRows)
                .await;
            replaced.map_err(unrepeatable)?;
            with_version(app, name, json!({})).await
        }
        (AddMode::Overwrite, _) => Err(unsupported("overwriting a branch")),
    }
}

async fn append(app: &App, name: &TableName, mut rows: WriteRequest) -> Result<usize> {
    // Setting a key takes the table lock exclusively, so `is_keyed` cannot change while we hold it.
    let shared = app.table_locks.shared(name).await?;
    let _lock = match app.base(name).await?.layout().is_keyed() {
        true => {
            drop(shared);
            app.table_locks.alone(name).await?
        }
        false => shared,
    };
    // Lance would keep both rows of a key, and memwal only the new one.
    rows.condition = Some(Condition::MustBeAbsent);
    Ok(app
        .engine
        .writes()
        .write(name, rows)
        .await
        .map_err(unrepeatable)?
        .accepted)
}

async fn append_to_branch(
    app: &App,
    name: &TableName,
    branch: &str,
    rows: WriteRequest,
) -> Result<Json<Value>> {
    let refs = app.refs(name).await?;
    let base = refs.checkout(branch, None).await?;
    let batches = app
        .engine
        .writes()
        .creation()
        .preview(&rows, base.layout().columns(), &[])
        .await?;
    let version = refs
        .append(branch, &base, &batches)
        .await
        .map_err(unrepeatable)?;
    Ok(Json(json!({ "version": version })))
}

pub(super) async fn merge(WithRows(call, mut rows): WithRows) -> Result<Json<Value>> {
    call.on_table(
        async |app,
               name,
               Call {
                   mut options, grant, ..
               }| {
            let on: Vec<String> = options.require("on")?;
            let merge = Merge {
                update: rule(&mut options, "when_matched_update_all")?,
                inserts: options
                    .take("when_not_matched_insert_all")?
                    .unwrap_or(false),
                delete: rule(&mut options, "when_not_matched_by_source_delete")?,
            };
            options.ignore(&["use_index", "timeout"]);
            options.allow(&json!({ "use_lsm": true, "use_rte": true }));
            options.finish()?;
            if merge.update == Rule::Never && !merge.inserts && merge.delete == Rule::Never {
                return Err(unsupported(
                    "a merge that neither updates nor inserts nor deletes",
                ));
            }
            if matches!(merge.update, Rule::Where(_)) || merge.delete != Rule::Never {
                require_on(&grant, &[Right::Read], name.as_str())?;
            }
            let given = columns_of(&app, &rows)?;
            if let Some(absent) = on.iter().find(|name| given.fields().find(name).is_none()) {
                let message = format!("the rows have no column `{absent}` to merge on");
                return Err(ApiError::bad_request(message));
            }

            let is_partial = lacks_a_column(&given, app.base(&name).await?.layout().columns());
            rows.op = if is_partial { Op::Patch } else { Op::Upsert };
            rows.condition = Some(Condition::Always);
            check_key(&app, &name, &on, &rows).await?;
            let is_upsert =
                merge.update == Rule::Always && merge.inserts && merge.delete == Rule::Never;
            let lock = match is_upsert {
                true => app.table_locks.shared(&name).await?,
                false => app.table_locks.alone(&name).await?,
            };
            let Merged { written, updated } = conditional::merge(&app, &name, rows, &merge).await?;
            drop(lock);
            let reply = json!({
                "num_updated_rows": updated,
                "num_inserted_rows": written.accepted.saturating_sub(updated),
                "num_deleted_rows": written.deleted,
                "num_attempts": 1,
                "num_rows": written.accepted,
            });
            with_version(&app, &name, reply).await
        },
    )
    .await
}

/// A flag, and the filter that narrows it.
fn rule(options: &mut Options, name: &str) -> Result<Rule> {
    Ok(
        match (options.take(name)?, options.take(&format!("{name}_filt"))?) {
            (Some(true), Some(filter)) => Rule::Where(filter),
            (Some(true), None) => Rule::Always,
            _ => Rule::Never,
        },
    )
}

/// LanceDB's tables have no key, so one that its client created takes that of its first merge.
async fn check_key(app: &App, name: &TableName, on: &[String], rows: &WriteRequest) -> Result<()> {
    if app.base(name).await?.settings().awaits_key {
        let _lock = app.table_locks.alone(name).await?;
        app.engine
            .writes()
            .creation()
            .set_key(name, on, rows)
            .await?;
    }
    let base = app.base(name).await?;
    let key = &base.settings().key;
    if key.len() != on.len() || !key.iter().all(|column| on.contains(column)) {
        let what = format!("its key is {key:?}, and a merge on other columns");
        return Err(unsupported(what));
    }
    Ok(())
}

pub(super) async fn update(call: Call) -> Result<Json<Value>> {
    call.on_table(
        async |app,
               name,
               Call {
                   mut options,
                   is_lancedb,
                   ..
               }| {
            let (set, filter) = (options.require("updates")?, options.take("predicate")?);
            options.finish()?;
            let _lock = app.table_locks.alone(&name).await?;
            let updated = conditional::update(&app, &name, set, filter)
                .await
                .map_err(unrepeatable)?;
            let count = if is_lancedb {
                "rows_updated"
            } else {
                "updated_rows"
            };
            with_version(&app, &name, json!({ count: updated })).await
        },
    )
    .await
}

pub(super) async fn delete(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let filter = options.require("predicate")?;
        options.finish()?;
        let _lock = app.table_locks.alone(&name).await?;
        let deleted = conditional::delete(&app, &name, filter).await?;
        with_version(&app, &name, json!({ "num_deleted_rows": deleted })).await
    })
    .await
}
