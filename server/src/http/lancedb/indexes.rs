//! A table's indexes, under the names that LanceDB would give them.

use std::sync::Arc;

use axum::Json;
use lance_namespace::ErrorCode;
use memwal_schema::{Definition, IndexDefinition, IndexKind};
use memwal_storage::TableName;
use memwal_table::{Base, IndexStatus, column_path};
use serde_json::{Value, json};

use super::call::{Call, Options};
use super::query::metric;
use super::unsupported;
use crate::http::App;
use crate::http::error::{ApiError, Result};

struct Index {
    name: String,
    status: IndexStatus,
    /// `None` for another program's.
    declared: Option<IndexDefinition>,
}

impl Index {
    /// The first index that the definition has on a column takes the column's name.
    fn all(base: &Base) -> Vec<Self> {
        let definitions = &base.settings().indexes;
        let index = |status: IndexStatus| {
            let declared = definitions
                .iter()
                .find(|declared| declared.name() == status.name);
            let first = definitions
                .iter()
                .find(|declared| declared.column == status.column);
            let name = match declared {
                Some(_) if declared == first => name_for(&status.column),
                _ => status.name.clone(),
            };
            Self {
                name,
                declared: declared.cloned(),
                status,
            }
        };
        base.index_status().into_iter().map(index).collect()
    }

    fn named(base: &Base, name: &str) -> Result<Self> {
        let found = Self::all(base).into_iter().find(|index| index.name == name);
        found.ok_or_else(|| {
            ApiError::not_found(format!("there is no index `{name}`"))
                .with_lance_code(ErrorCode::TableIndexNotFound)
        })
    }

    fn describe(&self) -> Value {
        let status = &self.status;
        let index_type = match status.kind {
            Some(IndexKind::Btree) => "BTREE",
            Some(IndexKind::Bitmap) => "BITMAP",
            Some(IndexKind::Fts) => "FTS",
            Some(IndexKind::Vector) if self.declared.is_some() => "IVF_SQ",
            _ => "UNKNOWN",
        };
        let declared = self.declared.as_ref();
        let vector = declared.filter(|declared| declared.kind == IndexKind::Vector);
        json!({
            "index_name": self.name,
            "index_uuid": status.name,
            "columns": [column_path(&status.column)],
            "status": if status.unindexed_rows == 0 { "done" } else { "pending" },
            "index_type": index_type,
            "distance_type": vector.map(|declared| declared.metric.unwrap_or_default()),
            "num_indexed_rows": status.indexed_rows,
            "num_unindexed_rows": status.unindexed_rows,
            "num_indices": status.segments,
        })
    }
}

fn name_for(column: &str) -> String {
    format!("{column}_idx")
}

async fn version_asked(app: &App, name: &TableName, mut options: Options) -> Result<Arc<Base>> {
    let at = options.at()?;
    options.finish()?;
    app.base_at(name, at).await
}

pub(super) async fn list(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { options, .. }| {
        let base = version_asked(&app, &name, options).await?;
        let indexes: Vec<_> = Index::all(&base).iter().map(Index::describe).collect();
        Ok(Json(json!({ "indexes": indexes })))
    })
    .await
}

pub(super) async fn stats(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, mut call| {
        let base = version_asked(&app, &name, std::mem::take(&mut call.options)).await?;
        Ok(Json(Index::named(&base, call.segment("index"))?.describe()))
    })
    .await
}

/// Returns once the index covers the rows that were acknowledged before.
pub(super) async fn create(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, Call { mut options, .. }| {
        let may_replace = options.take("replace")?.unwrap_or(true);
        let wanted = wanted(options)?;
        redefine(&app, &name, |base, indexes| {
            // A column can have a text index beside another kind.
            let is_rival = |column: &String, kind: Option<IndexKind>| {
                *column == wanted.column
                    && (kind == Some(IndexKind::Fts)) == (wanted.kind == IndexKind::Fts)
            };
            for old in Index::all(base) {
                if !may_replace && is_rival(&old.status.column, old.status.kind) {
                    let message = format!("the index `{}` already exists", old.name);
                    let error = ApiError::bad_request(message);
                    return Err(error.with_lance_code(ErrorCode::TableIndexAlreadyExists));
                }
            }
            // Its name depends on its place in the list.
            let is_replaced = |index: &IndexDefinition| is_rival(&index.column, Some(index.kind));
            let place = indexes.iter().position(is_replaced);
            let place = place.unwrap_or(indexes.len());
            indexes.retain(|index| !is_replaced(index));
            indexes.insert(place, wanted);
            Ok(())
        })
        .await
    })
    .await
}

pub(super) async fn drop(call: Call) -> Result<Json<Value>> {
    call.on_table(async |app, name, call| {
        call.options.finish()?;
        redefine(&app, &name, |base, indexes| {
            let declared = Index::named(base, call.segment("index"))?.declared;
            let declared =
                declared.ok_or_else(|| unsupported("dropping another program's index"))?;
            indexes.retain(|index| *index != declared);
            Ok(())
        })
        .await
    })
    .await
}

async fn redefine(
    app: &App,
    name: &TableName,
    change: impl FnOnce(&Base, &mut Vec<IndexDefinition>) -> Result<()>,
) -> Result<Json<Value>> {
    {
        let _lock = app.table_locks.alone(name).await?;
        let catalog = app.engine.catalog();
        let base = catalog.latest_table(name).await?.table().base();
        let mut definition = Definition::default();
        let indexes = definition.indexes.insert(base.settings().indexes.clone());
        change(&base, indexes)?;
        app.engine.ddl().define(name, &definition).await?;
    }
    app.engine.optimize(name).await?;
    Ok(Json(json!({})))
}

/// The client sends every option, so those at its defaults count as not asked for.
fn wanted(mut options: Options) -> Result<IndexDefinition> {
    let column: String = options.require("column")?;
    let column = column.trim_matches('`');
    let spelling = options.require::<String>("index_type")?.to_uppercase();
    let (kind, defaults) = match spelling.as_str() {
        "BTREE" => (IndexKind::Btree, json!({})),
        "BITMAP" => (IndexKind::Bitmap, json!({})),
        "FTS" | "INVERTED" => (IndexKind::Fts, text_defaults()),
        // The first is what the client asks for when its caller names no type.
        "IVF_PQ" | "IVF_SQ" => (
            IndexKind::Vector,
            json!({ "sample_rate": 256, "max_iterations": 50, "num_bits": 8 }),
        ),
        other => return Err(unsupported(format!("the index type `{other}`"))),
    };
    let metric = metric(&mut options, "metric_type")?.or(metric(&mut options, "distance_type")?);
    options.allow(&defaults);
    options.allow(&json!({ "name": name_for(column) }));
    options.finish()?;
    let definition = json!({ "column": column, "type": kind, "metric": metric });
    serde_json::from_value(definition).map_err(ApiError::bad_request)
}

/// Every text index of memwal is built with Lance's defaults.
fn text_defaults() -> Value {
    json!({
        "base_tokenizer": "simple", "language": "English", "max_token_length": 40, "block_size": 128,
        "lower_case": true, "stem": true, "remove_stop_words": true, "ascii_folding": true,
        "with_position": false, "min_ngram_length": 3, "max_ngram_length": 3, "prefix_only": false,
        "split_identifiers": false, "split_on_numerics": false, "preserve_original": false,
        "index_operators": false,
    })
}
