//! The last errors, for the console.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Serialize;
use tracing::field::Field;
use tracing::{Event, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

const MAX_ERRORS: usize = 100;
const MAX_MESSAGE_CHARS: usize = 1000;

#[derive(Clone, Serialize, JsonSchema)]
pub(crate) struct RecentError {
    time: String,
    pub(crate) table: Option<String>,
    message: String,
}

/// As a layer of the log, it keeps every event that it is given.
#[derive(Clone, Default)]
pub(crate) struct RecentErrors(Arc<Mutex<VecDeque<RecentError>>>);

impl RecentErrors {
    pub(crate) fn record(&self, table: Option<String>, message: &str) {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let message = message.chars().take(MAX_MESSAGE_CHARS).collect();
        let mut errors = self.0.lock();
        errors.truncate(MAX_ERRORS - 1);
        errors.push_front(RecentError {
            time,
            table,
            message,
        });
    }

    pub(crate) fn newest_first(&self) -> Vec<RecentError> {
        self.0.lock().iter().cloned().collect()
    }
}

impl<S: Subscriber> Layer<S> for RecentErrors {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (mut table, mut message) = (None, String::new());
        event.record(
            &mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
                "table" => table = Some(format!("{value:?}").trim_matches('"').into()),
                "message" => message.insert_str(0, &format!("{value:?}")),
                other => message += &format!(" ({other} {value:?})"),
            },
        );
        self.record(table, &message);
    }
}
