//! What both protocols do with a table's history: naming a version, tagging one, and restoring one.

use std::sync::Arc;

use memwal_ingest::Checkpoint;
use memwal_storage::TableName;
use memwal_table::snapshot::At;
use memwal_table::{Base, Error as TableError, VersionRef};
use serde_json::json;

use super::App;
use super::error::{ApiError, Result};

/// The entry of a tag's metadata that has the Kafka offsets of its version.
pub(super) const CHECKPOINT_KEY: &str = "memwal.checkpoint";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tagging {
    Create,
    Move,
    CreateOrMove,
}

/// The version that `at` stands for, and its [`Base`], which keeps it from expiring. For [`At::Now`] it has
/// every acknowledged write.
pub(super) async fn resolve(
    app: &App,
    name: &TableName,
    at: At,
) -> Result<(VersionRef, Arc<Base>)> {
    let base = app.base_at(name, app.as_version(name, at).await?).await?;
    let at = VersionRef {
        branch: base.dataset().manifest().branch.clone(),
        version: base.version(),
    };
    Ok((at, base))
}

/// A tag of the present state also gets the offsets of the table's Kafka sources.
pub(super) async fn put_tag(
    app: &App,
    name: &TableName,
    tag: &str,
    mut at: At,
    tagging: Tagging,
) -> Result<VersionRef> {
    let mut checkpoint = None;
    if at == At::Now && app.sources.all().iter().any(|source| source.feeds(name)) {
        let (made, held) = Checkpoint::take(app.engine.catalog(), name).await?;
        (at, checkpoint) = (At::Version(made.version), Some((made, held)));
    }
    let (at, _held) = resolve(app, name, at).await?;
    let refs = app.refs(name).await?;
    match tagging {
        Tagging::Move => refs.move_tag(tag, at.clone()).await?,
        _ => match refs.create_tag(tag, at.clone()).await {
            Err(TableError::Conflict(_)) if tagging == Tagging::CreateOrMove => {
                refs.move_tag(tag, at.clone()).await?
            }
            outcome => outcome?,
        },
    }
    if let Some((checkpoint, _)) = checkpoint {
        let entry = (CHECKPOINT_KEY.into(), json!(checkpoint).to_string());
        refs.annotate_tag(tag, [entry].into()).await?;
    }
    Ok(at)
}

/// Returns the new version.
pub(super) async fn restore(app: &App, name: &TableName, at: At) -> Result<u64> {
    let _lock = app.table_locks.alone(name).await?;
    let (at, earlier) = resolve(app, name, at).await?;
    if at.branch.is_some() {
        return Err(ApiError::bad_request(
            "a version of a branch cannot be restored",
        ));
    }
    Ok(app.engine.ddl().restore(name, &earlier).await?)
}
