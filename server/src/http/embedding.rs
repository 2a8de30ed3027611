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

pub(super) async fn embed_query(
    app: &App,
    base: &Base,
    search: &mut Search,
    query: &str,
) -> Result<()> {
    let column = search.embedded_column(base)?;
    let provider_name = &column.provider;
    let unavailable = |problem: &str| {
        ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            format!("provider `{provider_name}`: {problem}"),
        )
    };
    let provider = app.engine.options().providers.get(provider_name);
    let provider = provider.ok_or_else(|| unavailable("this server's config file lacks it"))?;
    if query.is_empty() {
        return Err(ApiError::bad_request("`query` is empty"));
    }
    let vectors = match timeout(MAX_WAIT, provider.embed(&[query], column.dimensions())).await {
        Ok(Ok(vectors)) => vectors,
        Ok(Err(refusal @ ProviderError::Refused(_))) => return Err(ApiError::bad_request(refusal)),
        Ok(Err(failure)) => return Err(unavailable(&failure.to_string())),
        Err(_) => return Err(unavailable("it has not answered in time")),
    };
    search.set_embedded_query(&column, provider.model(), &vectors.concat());
    Ok(())
}
