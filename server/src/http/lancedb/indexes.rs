//! A table's indexes, under the names that LanceDB would give them.

use std::fmt::Display;
use std::sync::Arc;

use axum::Json;
use lance_namespace::ErrorCode;
use memwal_schema::{Definition, IndexDefinition, IndexKind};
use memwal_storage::TableName;
use memwal_table::{Base, IndexDetails, IndexStatus, dotted_name, field_path, text_params};
use serde::Deserialize;
use serde_json::{Value, json};

use super::call::{Call, Options};
use super::query::metric;
use super::unsupported;
use crate::http::App;
use crate::http::error::{ApiError, Result};

struct Index {
    name: String,
    status: IndexStatus,
}

impl Index {
    /// If the definition's first index on a column has no name, it takes the column's.
    fn all(base: &Base) -> Vec<Self> {
        let index = |status: IndexStatus| {
            let first = base
                .settings()
                .indexes
                .iter()
                .find(|declared| declared.column == status.column);
            let name = match first {
                Some(first) if first.name.is_none() && first.name() == status.name => {
                    name_for(base, &status.column)
                }
                _ => status.name.clone(),
            };
            Self { name, status }
        };
        base.indexes().status().into_iter().map(index).collect()
    }

    fn named(base: &Base, name: &str) -> Result<Self> {
        let found = Self::all(base).into_iter().find(|index| index.name == name);
        found.ok_or_else(|| {
            ApiError::not_found(format!("there is no index `{name}`"))
                .with_lance_code(ErrorCode::TableIndexNotFound)
        })
    }

    async fn describe(&self, base: &Base, details: &[IndexDetails]) -> Result<Value> {
        let status = &self.status;
        let details = details.iter().find(|details| details.name == status.name);
        let declared = base.indexes().definition(&status.name);
        let index_type = match (status.kind, details) {
            (Some(IndexKind::Vector), Some(details)) if declared.is_none() => {
                details.lance_type.clone()
            }
            (Some(IndexKind::Vector), _) => "IVF_SQ".into(),
            (Some(IndexKind::Bloomfilter), _) => "BLOOM_FILTER".into(),
            (kind, _) => json!(kind).as_str().unwrap_or("unknown").to_uppercase(),
        };
        let distance = match (status.kind.is_some_and(IndexKind::is_vector), declared) {
            (false, _) => Value::Null,
            (true, Some(declared)) => json!(declared.metric.unwrap_or_default()),
            (true, None) => base
                .indexes()
                .default_metric(&status.column)
                .await?
                .to_string()
                .into(),
        };
        let mut parameters = details.and_then(|details| details.parameters.clone());
        if let (Some(IndexKind::Fts), Some(_)) = (status.kind, declared) {
            // The client tokenizes by these, and Lance's summary leaves some out.
            parameters = Some(json!(text_params(declared)?).to_string());
        }
        let segments: Vec<_> = base
            .indexes()
            .segments()
            .filter(|segment| segment.name == status.name)
            .collect();
        let first = segments.first();
        Ok(json!({
            "index_name": self.name,
            "index_uuid": first.map_or(status.name.clone(), |first| first.uuid.to_string()),
            "columns": [field_path(base, &status.column)],
            "status": if status.unindexed_rows == 0 { "done" } else { "pending" },
            "index_type": index_type,
            "distance_type": distance,
            "num_indexed_rows": status.indexed_rows,
            "num_unindexed_rows": status.unindexed_rows,
            "num_indices": status.segments,
            "num_segments": status.segments,
            "size_bytes": segments.iter().map(|segment| segment.total_size_bytes()).sum::<Option<u64>>(),
            "created_at": segments.iter().filter_map(|segment| segment.created_at).min(),
            "index_version": first.map(|first| first.index_version),
            "type_url": first.and_then(|first| first.index_details.as_ref()).map(|details| &details.type_url),
            "index_details": parameters,
        }))
    }
}

fn name_for(base: &Base, column: &str) -> String {
    format!("{}_idx", field_path(base, column))
}

async fn requested_base(app: &App, name: &TableName, mut options: Options) -> Result<Arc<Base>> {
    let at = options.at()?;
    options.finish()?;
    app.base_at(name, at).await
}

pub(super) async fn list(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { options, .. }| {
        let base = requested_base(&app, &name, options).await?;
        let (details, mut indexes) = (base.indexes().details().await?, Vec::new());
        for index in Index::all(&base) {
            indexes.push(index.describe(&base, &details).await?);
        }
        Ok(Json(json!({ "indexes": indexes })))
    })
    .await
}

pub(super) async fn stats(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, mut call| {
        let base = requested_base(&app, &name, std::mem::take(&mut call.options)).await?;
        let index = Index::named(&base, call.segment("index"))?;
        Ok(Json(
            index
                .describe(&base, &base.indexes().details().await?)
                .await?,
        ))
    })
    .await
}

pub(super) async fn prewarm(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, mut call| {
        let base = requested_base(&app, &name, std::mem::take(&mut call.options)).await?;
        let Index { status, .. } = Index::named(&base, call.segment("index"))?;
        if status.segments > 0 {
            base.indexes().prewarm(&status.name).await?;
        }
        Ok(Json(json!({})))
    })
    .await
}

pub(super) async fn drop(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, call| {
        call.options.finish()?;
        let _lock = app.table_locks.alone(&name).await?;
        let base = app.latest_base(&name).await?;
        let index = Index::named(&base, call.segment("index"))?;
        app.engine
            .ddl()
            .drop_index(&name, &index.status.name)
            .await?;
        Ok(Json(json!({})))
    })
    .await
}

/// Returns once the index covers the rows that were acknowledged before. One that cannot be built is taken
/// out of the definition again.
pub(super) async fn create(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let may_replace = options.take("replace")?.unwrap_or(true);
        let lock = app.table_locks.alone(&name).await?;
        let base = app.latest_base(&name).await?;
        let wanted = wanted(&base, options)?;
        let (mut indexes, mut replaced) = (base.settings().indexes.clone(), None);
        if let Ok(old) = Index::named(&base, &wanted.name()) {
            if !may_replace || old.status.column != wanted.column {
                let error =
                    ApiError::bad_request(format!("the index `{}` already exists", old.name));
                return Err(error.with_lance_code(ErrorCode::TableIndexAlreadyExists));
            }
            replaced = base.indexes().definition(&old.status.name).cloned();
            indexes.retain(|index| index.name() != old.status.name);
        }
        indexes.push(wanted.clone());
        let refusal =
            |why: &dyn Display| format!("a {:?} index cannot be created: {why}", wanted.kind);
        if let Err(mut error) = declare(&app, &name, indexes).await {
            error.message = refusal(&error.message);
            return Err(error);
        }
        std::mem::drop(lock);

        let Err(failure) = app.engine.optimize(&name).await else {
            return Ok(Json(json!({})));
        };
        let _lock = app.table_locks.alone(&name).await?;
        let now = app.latest_base(&name).await?;
        if !now.indexes().missing().contains(&&wanted) {
            return Err(failure.into());
        }
        let mut indexes = now.settings().indexes.clone();
        indexes.retain(|index| *index != wanted);
        indexes.extend(replaced.filter(|old| *old != wanted));
        declare(&app, &name, indexes).await?;
        Err(ApiError::bad_request(refusal(&failure)))
    })
    .await
}

async fn declare(app: &App, name: &TableName, indexes: Vec<IndexDefinition>) -> Result<()> {
    let definition = Definition {
        indexes: Some(indexes),
        ..Definition::default()
    };
    app.engine.ddl().define(name, &definition).await?;
    Ok(())
}

/// All options but those that name the index go to Lance.
fn wanted(base: &Base, mut options: Options) -> Result<IndexDefinition> {
    let column = dotted_name(&options.require::<String>("column")?)?;
    let kind = match options
        .require::<String>("index_type")?
        .to_lowercase()
        .as_str()
    {
        "inverted" => IndexKind::Fts,
        "bloom_filter" => IndexKind::Bloomfilter,
        other => IndexKind::deserialize(json!(other))
            .map_err(|_| unsupported(format!("the index type `{other}`")))?,
    };
    if options.take::<String>("branch")?.is_some() {
        return Err(unsupported("building an index on a branch"));
    }
    Ok(IndexDefinition {
        metric: metric(&mut options, "metric_type")?.or(metric(&mut options, "distance_type")?),
        name: Some(
            options
                .take("name")?
                .unwrap_or_else(|| free_name(base, &column, kind)),
        ),
        // For a text index, a null lifts a limit.
        params: options.into_rest(kind == IndexKind::Fts),
        column,
        kind,
    })
}

/// As in Lance: the column's name, with a number if an index of another family or column has that.
fn free_name(base: &Base, column: &str, kind: IndexKind) -> String {
    let (first, indexes) = (name_for(base, column), Index::all(base));
    let is_other = |index: &Index| {
        index.status.column != column
            || index.status.kind.map(IndexKind::family) != Some(kind.family())
    };
    let is_free = |name: &String| {
        !indexes
            .iter()
            .any(|index| index.name == *name && is_other(index))
    };
    let numbered = (2..indexes.len() + 2).map(|number| format!("{first}_{number}"));
    std::iter::once(first.clone())
        .chain(numbered)
        .find(is_free)
        .unwrap_or(first.clone())
}
