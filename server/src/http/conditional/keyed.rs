//! Updates and deletes by a filter, as patches and deletes in the log.

use std::collections::VecDeque;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use axum::http::StatusCode;
use memwal_ingest::{Condition, Decision, Expected, KeyDigest, Op, WriteRequest};
use memwal_memtable::batch_bytes;
use memwal_query::{Expressions, Projection};
use memwal_storage::TableName;
use memwal_table::snapshot::{Columns, FETCH_ROWS};
use memwal_table::{Base, Error as TableError};

use super::{Contention, Found, as_request, quoted};
use crate::http::App;
use crate::http::error::{ApiError, Result};

/// A larger change is written in steps of about this size.
const STEP_BYTES: usize = 4 << 20;
/// What the expectation of one key takes.
pub(super) const KEY_BYTES: usize = 64;

/// The keys that are still to be read, in batches of at most [`FETCH_ROWS`].
#[derive(Clone, Default)]
pub(super) struct Pending(pub(super) VecDeque<RecordBatch>);

impl Pending {
    pub(super) fn new(batches: &[RecordBatch]) -> Self {
        let mut pending = Self::default();
        for batch in batches {
            pending.add(batch);
        }
        pending
    }

    fn add(&mut self, keys: &RecordBatch) {
        let slice = |first| keys.slice(first, FETCH_ROWS.min(keys.num_rows() - first));
        self.0
            .extend((0..keys.num_rows()).step_by(FETCH_ROWS).map(slice));
    }
}

/// The key's columns and the columns in `set`, for the rows that pass `filter`.
pub(super) async fn plan(
    app: &App,
    base: &Base,
    set: &[(String, String)],
    filter: Option<String>,
) -> Result<Projection> {
    let copied = base.settings().key.iter();
    let expressions = Expressions {
        condition: filter,
        columns: copied
            .map(|name| (name.clone(), quoted(name)))
            .chain(set.iter().cloned())
            .collect(),
    };
    Ok(app
        .queries
        .project(expressions, &Columns::all(base)?.plain)
        .await?)
}

/// Without `set`, it deletes the rows. Returns how many it changed.
pub(super) async fn change(
    app: &App,
    name: &TableName,
    set: Option<Vec<(String, String)>>,
    filter: Option<String>,
) -> Result<u64> {
    let (found, base) = (
        Found::keys(app, name, filter.clone()).await?,
        app.base(name).await?,
    );
    let mut change = Change {
        app,
        name,
        op: if set.is_some() { Op::Patch } else { Op::Delete },
        projection: plan(app, &base, &set.unwrap_or_default(), filter).await?,
    };
    let keys = concat_batches(&found.schema, &found.batches).map_err(TableError::from)?;
    let (pending, writes) = (Pending::new(&[keys]), app.engine.writes());
    if change.op == Op::Patch && found.rows() > FETCH_ROWS {
        // A value that does not fit must fail the call before its first step is written.
        let mut untried = pending.clone();
        while let Some((request, _)) = change.next_step(&mut untried).await? {
            writes
                .creation()
                .preview(&request, base.layout().columns(), &base.settings().key)
                .await?;
        }
    }
    let mut changed = 0;
    match change.write(&base, pending, &mut changed).await {
        // A client repeats a call after a 429, which would apply the earlier steps twice.
        Err(error) if error.status == StatusCode::TOO_MANY_REQUESTS && changed > 0 => {
            let message = format!(
                "{}; {changed} rows were changed, and the rest were not",
                error.message
            );
            Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message))
        }
        outcome => outcome.map(|()| changed),
    }
}

struct Change<'a> {
    app: &'a App,
    name: &'a TableName,
    op: Op,
    projection: Projection,
}

impl Change<'_> {
    /// Counts the rows in `changed`, which is also right after a failure.
    async fn write(&mut self, base: &Base, mut pending: Pending, changed: &mut u64) -> Result<()> {
        let mut contention = Contention::default();
        while let Some((request, keys)) = self.next_step(&mut pending).await? {
            let written = self.app.engine.writes().write(self.name, request).await?;
            *changed += written.accepted as u64;
            if written.accepted > 0 {
                contention = Contention::default();
            }
            if !written.conflicts.is_empty() {
                contention.check(*changed)?;
                for keys in &keys {
                    pending.add(&KeyDigest::filter(base, keys, |key| {
                        written.conflicts.contains(key)
                    })?);
                }
            }
        }
        Ok(())
    }

    /// The next write, and the keys that were read for it. `None` if no pending key has a row to change.
    async fn next_step(
        &mut self,
        pending: &mut Pending,
    ) -> Result<Option<(WriteRequest, Vec<RecordBatch>)>> {
        let mut expected = Expected::new(self.projection.inputs().to_vec());
        let (mut read, mut computed, mut bytes) = (Vec::new(), Vec::new(), 0);
        while bytes < STEP_BYTES
            && let Some(keys) = pending.0.pop_front()
        {
            let reader = self.app.engine.reader(self.name, Some(&keys)).await?;
            let current = expected.read(&reader, &keys).await?;
            let rows = self.projection.evaluate(&current.rows).await?.rows;
            if rows.num_rows() > 0 {
                bytes += batch_bytes(&rows) + keys.num_rows() * KEY_BYTES;
                read.push(keys);
                computed.push(rows);
            }
        }
        if computed.is_empty() {
            return Ok(None);
        }
        let mut request = as_request(self.projection.schema().clone(), computed).await?;
        request.op = self.op;
        request.condition = Some(Condition::Always);
        request.decision = Some(
            Decision {
                expected,
                ..Decision::default()
            }
            .into(),
        );
        Ok(Some((request, read)))
    }
}
