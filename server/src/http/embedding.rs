//! Turns the `query` of a search into a vector.

use std::time::Duration;

use axum::http::StatusCode;
use memwal_embed::Error as ProviderError;
use memwal_query::Search;
use memwal_table::Base;
use tokio::time::timeout;

use super::App;
use super::error::{ApiError, Result};

const MAX_WAIT: Duration = Duration::from_secs(30);

/// `base` is the version that will be searched. Its vectors must be of the provider's model.
pub(super) async fn embed_query(
    app: &App,
    base: &Base,
    search: &mut Search,
    query: &str,
) -> Result<()> {
    let column = search.embedded_column(base)?;
    let (name, provider_name) = (column.name(), &column.provider);
    let unavailable = |problem: &str| {
        ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            format!("provider `{provider_name}`: {problem}"),
        )
    };
    let provider = app.engine.options().providers.get(provider_name);
    let provider = provider.ok_or_else(|| unavailable("this server's config file lacks it"))?;
    if let Some(stored) = column.model().filter(|stored| *stored != provider.model()) {
        let message = format!(
            "column `{name}` has vectors of the model `{stored}`, but its provider has `{}`",
            provider.model()
        );
        return Err(ApiError::new(StatusCode::CONFLICT, message));
    }
    if query.is_empty() {
        return Err(ApiError::bad_request("`query` is empty"));
    }
    let vectors = match timeout(MAX_WAIT, provider.embed(&[query], column.dimensions())).await {
        Ok(Ok(vectors)) => vectors,
        Ok(Err(refusal @ ProviderError::Refused(_))) => return Err(ApiError::bad_request(refusal)),
        Ok(Err(ProviderError::Failed(problem))) => return Err(unavailable(&problem)),
        Err(_) => return Err(unavailable("it has not answered in time")),
    };
    search.set_embedded_query(&column, &vectors.concat());
    Ok(())
}
