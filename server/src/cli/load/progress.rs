//! What a load tells its user: a bar on a terminal, each rejected row, and a summary.

use std::collections::BTreeSet;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use memwal_decode::Part;
use memwal_storage::TableName;

use super::input::Input;
use super::sender::{Reply, ServerError};
use crate::Failure;
use crate::cli::terminal::print;
use crate::messages::printable;

/// Further rejected rows are only counted.
const MAX_LISTED: usize = 1000;

pub(super) struct Progress {
    bar: ProgressBar,
    name: String,
    /// Where in the bar the current input starts, and how many of its rows have been answered.
    start_bytes: u64,
    rows_before: usize,
    written: usize,
    stale: usize,
    rejected: usize,
    listed: usize,
    left_out: BTreeSet<String>,
}

impl Progress {
    pub(super) fn new(action: &'static str, inputs: &[Input]) -> Self {
        let (bar, template) = match inputs.iter().map(|input| input.bytes).sum() {
            Some(bytes) => (
                ProgressBar::new(bytes),
                "{prefix} {wide_bar} {bytes}/{total_bytes}, {eta} left",
            ),
            None => (ProgressBar::new_spinner(), "{prefix} {spinner} {bytes}"),
        };
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = bar
            .with_style(style)
            .with_prefix(action)
            .with_finish(ProgressFinish::AndClear);
        Self {
            bar,
            name: String::new(),
            start_bytes: 0,
            rows_before: 0,
            written: 0,
            stale: 0,
            rejected: 0,
            listed: 0,
            left_out: BTreeSet::new(),
        }
    }

    pub(super) fn start(&mut self, input: &Input) {
        self.name = input.name.clone();
        self.start_bytes = self.bar.position();
        self.rows_before = 0;
    }

    pub(super) fn reach(&self, bytes_read: u64) {
        self.bar.set_position(self.start_bytes + bytes_read);
    }

    pub(super) fn note(&self, message: &str) {
        self.bar.suspend(|| eprintln!("{}", printable(message)));
    }

    /// The refusal, with its place in the input.
    pub(super) fn locate(&self, refusal: &ServerError, part: &Part) -> String {
        let mut text = format!("{}: ", self.name);
        let line = refusal.line.map(|line| line + part.line_shift);
        let (row, reason) = match (refusal.row, &refusal.reason, line) {
            (Some(row), Some(reason), _) => (row, reason),
            (None, Some(reason), Some(line)) => return format!("{text}{reason} at line {line}"),
            _ => return text + refusal.message.as_str(),
        };
        if let Some(line) = line {
            text += &format!("line {line}, ");
        }
        text += &format!("row {}: ", self.rows_before + row);
        if let Some(column) = &refusal.column {
            text += &format!("column `{column}`: ");
        }
        text + reason.as_str()
    }

    pub(super) fn count(&mut self, reply: Reply, part: &Part) {
        for refusal in reply.rejected.iter().take(MAX_LISTED - self.listed) {
            self.note(&self.locate(refusal, part));
            self.listed += 1;
        }
        let rejected = reply.rejected_count.unwrap_or(reply.rejected.len());
        self.rows_before += reply.accepted + reply.stale + rejected;
        self.written += reply.accepted;
        self.stale += reply.stale;
        self.rejected += rejected;
        self.left_out.extend(reply.left_out);
    }

    pub(super) fn summarise(&self, table: &TableName) -> Result<(), Failure> {
        self.bar.finish_and_clear();
        for column in &self.left_out {
            self.note(&format!(
                "column `{column}` was left out: it holds only words for a missing value"
            ));
        }
        let (written, rejected) = (self.written, self.rejected);
        let mut summary = format!("{table}: {written} rows written, {rejected} rejected");
        if self.stale > 0 {
            summary += &format!(", {} stale", self.stale);
        }
        print(summary + "\n")
    }

    pub(super) fn check_none_rejected(&self) -> Result<(), Failure> {
        let listed = self.listed;
        match self.rejected {
            0 => Ok(()),
            count if count > listed => Err(format!(
                "{count} rows were rejected; the first {listed} are listed above"
            )
            .into()),
            _ => Err("the rows listed above were rejected; all others were written".into()),
        }
    }
}
