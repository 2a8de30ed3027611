//! A client for servers that speak OpenAI's embeddings API. No model is a part of memwal.

mod config;
mod provider;
mod reply;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use config::ProviderConfig;
pub use provider::{MAX_BATCH_BYTES, Provider};

/// By their names in the configuration file.
pub type Providers = BTreeMap<String, Arc<Provider>>;

/// No message holds a provider's key or address.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The provider will not embed one of the texts, as when it is too long for the model.
    #[error("the provider refuses the text ({0})")]
    Refused(reqwest::StatusCode),
    /// The provider may be failing, or one text may crash it, take too long, be blocked by a filter or give
    /// numbers that are not finite.
    #[error("{0}")]
    TextSuspected(String),
    /// The provider is overloaded or misconfigured, or its answer cannot be used.
    #[error("{0}")]
    ProviderFault(String),
}
