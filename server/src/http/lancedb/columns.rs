//! Adding, changing and dropping columns.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::Field;
use axum::Json;
use axum::extract::{FromRequest, Request, State};
use axum::http::header::CONTENT_TYPE;
use memwal_ingest::ColumnChange;
use memwal_schema::{stored_field, type_name};
use memwal_storage::TableName;
use memwal_table::{dotted_name, type_from_json};
use serde::Deserialize;
use serde_json::{Value, json};

use super::call::Call;
use super::tables::with_version;
use super::writes::{WithRows, columns_of};
use crate::http::error::{ApiError, Result};
use crate::http::response::ARROW_STREAM;
use crate::http::{App, AppState, computed};

/// The prefix of the metadata entries that mark a field as part of the key.
const KEY_MARKER: &str = "lance-schema:unenforced-primary-key";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewColumn {
    name: String,
    expression: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Alteration {
    path: String,
    rename: Option<String>,
    data_type: Option<Value>,
    nullable: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MetadataUpdate {
    path: String,
    metadata: HashMap<String, Option<String>>,
    #[serde(default)]
    replace: bool,
}

/// The body is an Arrow schema for columns of nulls, and otherwise has expressions.
pub(super) async fn add(State(app): AppState, request: Request) -> Result<Json<Value>> {
    if request
        .headers()
        .get(CONTENT_TYPE)
        .is_some_and(|given| given == ARROW_STREAM)
    {
        return add_nulls(WithRows::from_request(request, &app).await?).await;
    }
    add_computed(Call::from_request(request, &app).await?).await
}

async fn add_nulls(WithRows(call, rows): WithRows) -> Result<Json<Value>> {
    call.on_table(async |app, name, call| {
        call.options.finish()?;
        app.engine
            .ddl()
            .add_null_columns(&name, &columns_of(&app, &rows)?)
            .await?;
        with_version(&app, &name, json!({})).await
    })
    .await
}

async fn add_computed(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let columns: Vec<NewColumn> = options.require("new_columns")?;
        options.finish()?;
        let columns = columns
            .into_iter()
            .map(|column| (column.name, column.expression));
        computed::add_columns(&app, &name, columns.collect(), false).await?;
        with_version(&app, &name, json!({})).await
    })
    .await
}

pub(super) async fn alter(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let alterations: Vec<Alteration> = options.require("alterations")?;
        options.finish()?;
        let mut changes = Vec::new();
        for alteration in alterations {
            let data_type = alteration.data_type.map(type_from_json).transpose()?;
            let change = ColumnChange {
                name: alteration.rename,
                type_name: data_type
                    .map(|given| type_name(&stored_field(&Field::new("", given, true)))),
                nullable: alteration.nullable,
                ..ColumnChange::default()
            };
            changes.push((dotted_name(&alteration.path)?, change));
        }
        apply(&app, &name, changes).await
    })
    .await
}

pub(super) async fn update_metadata(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let updates: Vec<MetadataUpdate> = options.require("updates")?;
        options.finish()?;
        let (mut changes, mut key) = (Vec::new(), Vec::new());
        for MetadataUpdate {
            path,
            mut metadata,
            replace,
        } in updates
        {
            let column = dotted_name(&path)?;
            // The key is kept in the definition, and not in the schema.
            if metadata
                .iter()
                .any(|(name, value)| name.starts_with(KEY_MARKER) && value.is_some())
            {
                key.push(column.clone());
            }
            metadata.retain(|name, _| !name.starts_with(KEY_MARKER));
            if replace || !metadata.is_empty() {
                changes.push((
                    column,
                    ColumnChange {
                        metadata,
                        replace_metadata: replace,
                        ..ColumnChange::default()
                    },
                ));
            }
        }
        if !key.is_empty() {
            check(&app, &name, &changes).await?;
            let _lock = app.table_locks.alone(&name).await?;
            let table = app.engine.catalog().table(&name).await?;
            app.engine.ddl().set_key(table, &key).await?;
        }
        apply(&app, &name, changes).await
    })
    .await
}

/// Each change is a commit of its own, so all are checked before the first is made.
async fn apply(
    app: &Arc<App>,
    name: &TableName,
    changes: Vec<(String, ColumnChange)>,
) -> Result<Json<Value>> {
    check(app, name, &changes).await?;
    for (column, change) in &changes {
        app.engine.ddl().change_column(name, column, change).await?;
    }
    with_version(app, name, json!({})).await
}

async fn check(app: &App, name: &TableName, changes: &[(String, ColumnChange)]) -> Result<()> {
    let mut new_names = HashSet::new();
    for (column, change) in changes {
        let parent = column.rfind('.').map_or("", |end| &column[..=end]);
        let renamed = change.name.as_ref().map(|new| format!("{parent}{new}"));
        if renamed.is_some_and(|new| !new_names.insert(new)) {
            return Err(ApiError::bad_request(format!(
                "`{column}` and another column are given the same name"
            )));
        }
        change.check(&*app.base(name).await?, column)?;
    }
    Ok(())
}

pub(super) async fn drop(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let paths: Vec<String> = options.require("columns")?;
        options.finish()?;
        let columns = paths
            .iter()
            .map(|path| dotted_name(path))
            .collect::<memwal_table::Result<Vec<_>>>()?;
        app.engine.ddl().drop_columns(&name, &columns).await?;
        with_version(&app, &name, json!({})).await
    })
    .await
}
