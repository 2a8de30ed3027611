//! Moves generations into the base table, and keeps that table compact, indexed and free of garbage.
//!
//! [`Merger`] merges. [`Maintainer`] runs the long jobs one after another, and beside them collects the
//! shards' garbage, keeps the key files and fills embedded columns. Only a commit takes the commit lock, so no job holds a merge
//! back for longer than that.

// The futures of Lance's commits nest deeper than the default allows.
#![recursion_limit = "256"]

mod attempts;
mod compact;
mod embed;
mod expire;
mod gc;
mod index;
mod maintain;
mod merge;
mod purge;
mod remote;
mod schedule;
mod slots;
mod stand_in;

use std::sync::Arc;

use memwal_table::{Base, Error, Result, Table};

pub use attempts::{AttemptCount, Attempts};
pub use embed::EmbeddingStatus;
pub use expire::delete_expired;
pub use maintain::{Maintainer, MaintenanceOptions, Request, rest_length};
pub use remote::request_elsewhere;
pub use schedule::Merger;
pub use stand_in::stand_in_for_key_files;

/// How far a round of maintenance goes.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Effort {
    /// Only work that pays for itself while writes go on.
    Routine,
    /// The writes have stopped, so rows that are rewritten now stay as they are.
    Quiet,
    /// Somebody asked for the table to be in its best shape.
    Thorough,
    /// No file may keep a row or a cell that was deleted or replaced.
    Purge,
}

impl Effort {
    /// Routine work follows a commit that this process has seen, so it can save a bucket the listing.
    async fn base_to_plan_on(self, table: &Table) -> Result<Arc<Base>> {
        match self {
            Self::Routine => Ok(table.base()),
            _ => table.refresh().await,
        }
    }
}

/// Logs and counts one failed attempt of a background job.
pub fn count_failure(table: &Table, job: &'static str, error: &Error) {
    tracing::warn!(table = %table.name(), "{job} failed: {error}");
    metrics::counter!("memwal_job_failures_total", "table" => table.name().to_string(), "job" => job).increment(1);
}
