//! The server's log, on standard error.

use std::io::IsTerminal;

use clap::ValueEnum;
use serde::Deserialize;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, fmt};

use super::recent::RecentErrors;

#[derive(Clone, Copy, Debug, Default, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

/// `MEMWAL_LOG` takes `tracing`'s directives. By default Lance and librdkafka stay quiet.
pub(crate) fn start(format: LogFormat) -> RecentErrors {
    let filter = EnvFilter::try_from_env("MEMWAL_LOG").unwrap_or_else(|_| "off,memwal=info".into());
    let lines = fmt::layer().with_target(false).with_writer(std::io::stderr);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    let recent = RecentErrors::default();
    let our_warnings = Targets::new().with_target("memwal", Level::WARN);
    tracing_subscriber::registry()
        .with(lines.with_filter(filter))
        .with(recent.clone().with_filter(our_warnings))
        .init();
    recent
}
