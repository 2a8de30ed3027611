//! Namespaces, and the tables in them.

use std::collections::BTreeMap;

use axum::Json;
use lance_namespace::ErrorCode;
use memwal_storage::{Namespace, TableName};
use serde_json::{Value, json};

use super::call::{Call, Options};
use super::unsupported;
use crate::http::App;
use crate::http::error::{ApiError, Result};
use crate::http::removal::{check_unfed, drop_table};

async fn all_tables(app: &App) -> Result<Vec<TableName>> {
    let catalog = app.engine.catalog();
    catalog.recover().await?;
    Ok(catalog.tables().into_iter().map(|(name, _)| name).collect())
}

async fn exists(app: &App, namespace: &Namespace) -> Result<bool> {
    let Some(name) = namespace.name() else {
        return Ok(true);
    };
    let ((parent, last), tables) = (Namespace::split(name), all_tables(app).await?);
    Ok(app
        .engine
        .catalog()
        .storage()
        .namespaces()
        .children(&parent, &tables)
        .await?
        .contains(last))
}

pub(super) async fn check_exists(app: &App, namespace: &Namespace) -> Result<()> {
    if !exists(app, namespace).await? {
        let message = format!("there is no namespace `{}`", namespace.parts().join("$"));
        return Err(ApiError::not_found(message).with_lance_code(ErrorCode::NamespaceNotFound));
    }
    Ok(())
}

/// A page of ascending names. Its token is its last name.
fn page(
    member: &str,
    names: impl Iterator<Item = String>,
    mut options: Options,
) -> Result<Json<Value>> {
    let after: String = options.take("page_token")?.unwrap_or_default();
    let limit = options.take("limit")?.unwrap_or(usize::MAX);
    options.ignore(&["include_declared"]);
    options.finish()?;
    let mut names = names.filter(|name| *name > after);
    let page: Vec<_> = names.by_ref().take(limit).collect();
    let token = names.next().and(page.last());
    Ok(Json(json!({ "page_token": token, member: page })))
}

pub(super) async fn list(call: Call) -> Result<Json<Value>> {
    let (app, namespace) = (&call.app, call.namespace()?);
    check_exists(app, &namespace).await?;
    let mut tables = all_tables(app).await?;
    tables.retain(|name| call.grant.covers(name.as_str()));
    let children = app
        .engine
        .catalog()
        .storage()
        .namespaces()
        .children(&namespace, &tables)
        .await?;
    page("namespaces", children.into_iter(), call.options)
}

pub(super) async fn list_tables(call: Call) -> Result<Json<Value>> {
    let namespace = call.namespace()?;
    check_exists(&call.app, &namespace).await?;
    let tables = all_tables(&call.app).await?;
    let visible = tables
        .iter()
        .filter(|name| call.grant.covers(name.as_str()))
        .map(Namespace::split);
    let names = visible
        .filter(|(parent, _)| *parent == namespace)
        .map(|(_, last)| last.into());
    page("tables", names, call.options)
}

pub(super) async fn describe(call: Call) -> Result<Json<Value>> {
    let namespace = call.namespace()?;
    call.options.finish()?;
    check_exists(&call.app, &namespace).await?;
    let properties = match namespace.name() {
        Some(name) => {
            call.app
                .engine
                .catalog()
                .storage()
                .namespaces()
                .properties(name)
                .await?
        }
        None => BTreeMap::new(),
    };
    Ok(Json(json!({ "properties": properties })))
}

pub(super) async fn create(mut call: Call) -> Result<Json<Value>> {
    let (namespace, mode) = (call.namespace()?, call.options.word("mode")?);
    let properties = call.options.take("properties")?.unwrap_or_default();
    call.options.finish()?;
    let name = namespace
        .name()
        .ok_or_else(|| unsupported("creating the root namespace"))?;
    let (app, storage) = (&call.app, call.app.engine.catalog().storage());
    check_exists(app, &Namespace::split(name).0).await?;
    let may_exist = match mode.as_deref().unwrap_or("create") {
        "create" => false,
        "existok" => true,
        "overwrite" => remove(app, &namespace, false).await.map(|()| false)?,
        other => return Err(unsupported(format!("the mode `{other}`"))),
    };
    let is_created =
        !exists(app, &namespace).await? && storage.namespaces().create(name, &properties).await?;
    if !is_created && !may_exist {
        let error = ApiError::bad_request(format!("namespace `{name}` already exists"));
        return Err(error.with_lance_code(ErrorCode::NamespaceAlreadyExists));
    }
    Ok(Json(
        json!({ "properties": storage.namespaces().properties(name).await? }),
    ))
}

pub(super) async fn drop(mut call: Call) -> Result<Json<Value>> {
    let namespace = call.namespace()?;
    let (mode, behavior) = (call.options.word("mode")?, call.options.word("behavior")?);
    call.options.finish()?;
    let cascades = match behavior.as_deref().unwrap_or("restrict") {
        "restrict" => false,
        "cascade" => true,
        other => return Err(unsupported(format!("the behavior `{other}`"))),
    };
    match mode.as_deref().unwrap_or("fail") {
        "fail" => check_exists(&call.app, &namespace).await?,
        "skip" => {}
        other => return Err(unsupported(format!("the mode `{other}`"))),
    }
    remove(&call.app, &namespace, cascades).await?;
    Ok(Json(json!({})))
}

/// Unless it `cascades`, the namespace must be empty.
async fn remove(app: &App, namespace: &Namespace, cascades: bool) -> Result<()> {
    let name = namespace
        .name()
        .ok_or_else(|| unsupported("dropping the root namespace"))?;
    let namespaces = app.engine.catalog().storage().namespaces();
    let (mut tables, mut inner) = (all_tables(app).await?, namespaces.created().await?);
    for names in [&mut tables, &mut inner] {
        names.retain(|name| namespace.relative(name).is_some());
    }
    if !cascades && tables.len() + inner.len() > 0 {
        let error = ApiError::bad_request(format!("namespace `{name}` is not empty"));
        return Err(error.with_lance_code(ErrorCode::NamespaceNotEmpty));
    }
    tables
        .iter()
        .try_for_each(|table| check_unfed(app, table))?;
    for table in &tables {
        drop_table(app, table).await?;
    }
    for name in inner.iter().chain([name]) {
        namespaces.delete(name).await?;
    }
    Ok(())
}
