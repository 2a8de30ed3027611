//! The one notion of health. The status, `status --check`, the metrics, the alerts and the console all show it.

use std::sync::Arc;
use std::time::Duration;

use memwal_ingest::{Engine, LiveTable, Status, TableState};
use memwal_kafka::{Source, SourceState, SourceStatus, Sources, waiting_dead_letters};
use memwal_storage::TableName;
use schemars::JsonSchema;
use serde::Serialize;

pub(crate) type Opened = memwal_ingest::Result<Arc<LiveTable>>;

/// The most severe first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ProblemKind {
    Stopped,
    DamagedFile,
    Failing,
    Source,
    Behind,
    DeadLetters,
}

#[derive(Debug, Serialize, JsonSchema)]
pub(crate) struct Problem {
    pub(crate) kind: ProblemKind,
    message: String,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct TableHealth {
    #[serde(flatten)]
    pub(crate) status: Status,
    /// Empty if the table is healthy. The most severe comes first.
    pub(crate) problems: Vec<Problem>,
    /// The sources that feed it. Only a token that may read all tables is told.
    sources: Vec<String>,
    /// How many of its records wait for a replay.
    pub(crate) dead_letters: u64,
}

/// Judges tables by the state of the sources at one moment.
pub(crate) struct HealthCheck<'a> {
    engine: &'a Engine,
    sources: Vec<(Arc<Source>, SourceStatus)>,
    may_show_sources: bool,
}

impl ProblemKind {
    /// Each with its name in the metrics, which is the one in the status.
    pub(crate) const ALL: [(Self, &str); 6] = [
        (Self::Stopped, "stopped"),
        (Self::DamagedFile, "damaged_file"),
        (Self::Failing, "failing"),
        (Self::Source, "source"),
        (Self::Behind, "behind"),
        (Self::DeadLetters, "dead_letters"),
    ];
}

impl<'a> HealthCheck<'a> {
    pub(crate) fn new(engine: &'a Engine, sources: &Sources, may_show_sources: bool) -> Self {
        let with_status = |source: Arc<Source>| (source.clone(), source.status());
        Self {
            engine,
            sources: sources.all().into_iter().map(with_status).collect(),
            may_show_sources,
        }
    }

    pub(crate) fn of(&self, name: &TableName, table: &Opened) -> TableHealth {
        let status = table
            .as_ref()
            .map_or_else(Status::unopened, |table| table.status());
        let freshness = table
            .as_ref()
            .map(|table| table.table().base().settings().freshness());
        let dead_letters = waiting_dead_letters(self.engine, name);
        let (mut sources, mut source_failures) = (Vec::new(), Vec::new());
        for (_, source) in self.sources.iter().filter(|(source, _)| source.feeds(name)) {
            if self.may_show_sources {
                sources.push(source.name.clone());
            }
            match source_failure(source, name) {
                Some(failure) if self.may_show_sources => source_failures.push(failure),
                Some(_) => source_failures.push("a source of it is not reading".into()),
                None => {}
            }
        }
        TableHealth {
            problems: problems(&status, freshness.ok(), source_failures, dead_letters),
            status,
            sources,
            dead_letters,
        }
    }
}

/// The most severe first. A table that could not be opened has no `freshness`.
fn problems(
    status: &Status,
    freshness: Option<Duration>,
    source_failures: Vec<String>,
    dead_letters: u64,
) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut add = |kind, message| problems.push(Problem { kind, message });
    if let Some(error) = &status.last_error {
        match status.state {
            TableState::Stopped => add(ProblemKind::Stopped, error.clone()),
            TableState::Running => add(ProblemKind::Failing, error.clone()),
        }
    }
    for file in &status.damaged_files {
        add(ProblemKind::DamagedFile, format!("file {file} is damaged"));
    }
    for failure in source_failures {
        add(ProblemKind::Source, failure);
    }
    if let Some(freshness) = freshness
        && status.lag_seconds > freshness.as_secs_f64()
    {
        let (lag, freshness) = (status.lag_seconds, humantime::format_duration(freshness));
        let message = format!(
            "a write has waited {lag:.1}s for the base table; its freshness is {freshness}"
        );
        add(ProblemKind::Behind, message);
    }
    if dead_letters > 0 {
        let message = format!("dead letters waiting for a replay: {dead_letters}");
        add(ProblemKind::DeadLetters, message);
    }
    problems.sort_by_key(|problem| problem.kind);
    problems
}

/// Why the source is not feeding this table. A stop that affects only another table is ignored.
fn source_failure(source: &SourceStatus, table: &TableName) -> Option<String> {
    let (state, reason) = match (source.stopped_tables.get(table.as_str()), source.state) {
        (Some(reason), _) => ("stopped", reason),
        (None, SourceState::Stopped) => ("stopped", source.last_error.as_ref()?),
        (None, SourceState::Stalled) => ("stalled", source.last_error.as_ref()?),
        _ => return None,
    };
    let partitions = source
        .partitions
        .iter()
        .filter(|partition| partition.table == table.as_str());
    let waiting = match partitions.filter_map(|partition| partition.lag).sum() {
        0i64 => String::new(),
        records => format!(" (records waiting: {records})"),
    };
    Some(format!(
        "source `{}` has {state}{waiting}: {reason}",
        source.name
    ))
}
