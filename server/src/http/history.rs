//! What both protocols do with a table's history: naming a version, and restoring one.

use std::sync::Arc;

use memwal_storage::TableName;
use memwal_table::snapshot::At;
use memwal_table::{Base, VersionRef};

use super::App;
use super::error::{ApiError, Result};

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
