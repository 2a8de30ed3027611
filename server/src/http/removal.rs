//! Dropping a table, for both protocols.

use axum::http::StatusCode;
use memwal_storage::TableName;

use super::App;
use super::error::{ApiError, Result};

pub(super) async fn drop_table(app: &App, name: &TableName) -> Result<()> {
    let _lock = app.table_locks.alone(name).await?;
    check_unfed(app, name)?;
    Ok(app.engine.ddl().drop_table(name).await?)
}

/// Fails if a running source writes to the table, since it would create a dropped table again.
pub(super) fn check_unfed(app: &App, name: &TableName) -> Result<()> {
    app.sources.feeding(name).map_or(Ok(()), |source| {
        let message = format!(
            "source `{}` feeds it; pause the source first",
            source.name()
        );
        Err(ApiError::new(StatusCode::CONFLICT, message))
    })
}
