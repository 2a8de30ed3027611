//! Writes that depend on what the table holds: updates and deletes by a filter, and conditional merges.
//!
//! Each is optimistic. It reads rows, decides, and writes on condition that they are as they were read.
//! What has changed meanwhile is read again. With a key, the shards' writers check that row by row
//! (`keyed`, `merge`); without one, the commit to the base table does (`keyless`).
//!
//! The caller holds the table's lock alone, so that the calls to one server do not undo each other's work.

mod keyed;
mod keyless;
mod merge;

use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use axum::http::StatusCode;
use futures::{StreamExt, TryStreamExt, stream};
use memwal_decode::{Body, Encoding, Format};
use memwal_ingest::{Reservation, WriteRequest};
use memwal_query::{Cost, Rows, Scan, encode};
use memwal_storage::TableName;
use memwal_table::snapshot::At;

use super::App;
use super::error::{ApiError, Result};

pub(super) use merge::{Merge, Merged, Rule, merge};

/// How long a call goes on while other writes keep changing its rows.
const MAX_CONTENTION: Duration = Duration::from_secs(25);

/// Sets each named column to its expression, in the rows that pass `filter`. Returns how many those were.
pub(super) async fn update(
    app: &App,
    name: &TableName,
    set: Vec<(String, String)>,
    filter: Option<String>,
) -> Result<u64> {
    let base = app.base(name).await?;
    if set.is_empty() {
        return Err(ApiError::bad_request("name at least one column to set"));
    }
    for (position, (column, _)) in set.iter().enumerate() {
        base.column(column).map_err(ApiError::bad_request)?;
        if base.settings().key.contains(column) {
            let message =
                format!("column `{column}` is a part of the key, which cannot be updated");
            return Err(ApiError::bad_request(message));
        }
        if set[..position].iter().any(|(earlier, _)| earlier == column) {
            return Err(ApiError::bad_request(format!(
                "column `{column}` is set twice"
            )));
        }
    }
    match base.layout().is_keyed() {
        true => keyed::change(app, name, Some(set), filter).await,
        false => keyless::update(app, name, set, filter).await,
    }
}

/// Deletes the rows that pass `filter`. Returns how many those were.
pub(super) async fn delete(app: &App, name: &TableName, filter: String) -> Result<u64> {
    match app.base(name).await?.layout().is_keyed() {
        true => keyed::change(app, name, None, Some(filter)).await,
        false => keyless::delete(app, name, filter).await,
    }
}

/// The whole answer of a scan, which may be as large as a request.
struct Found {
    schema: SchemaRef,
    batches: Vec<RecordBatch>,
    _memory: Reservation,
}

impl Found {
    /// Nothing is written before this returns, so a filter that fails half-way changes nothing.
    async fn new(app: &App, name: &TableName, scan: Scan, at: At) -> Result<Self> {
        let rows = app
            .queries
            .scan(app.engine.reader(name, None).await?, scan, at);
        let with_schema = async {
            let Rows { schema, batches } = rows.await?;
            Ok(stream::iter([Ok(RecordBatch::new_empty(schema))])
                .chain(batches)
                .boxed())
        };
        let mut found = app.runner.run(Cost::Scan, with_schema).await?;
        let schema = found
            .try_next()
            .await?
            .ok_or(memwal_query::Error::Crashed)?
            .schema();
        let (mut batches, mut memory, mut bytes) = (Vec::new(), Reservation::default(), 0);
        while let Some(batch) = found.try_next().await? {
            bytes += memwal_memtable::batch_bytes(&batch);
            if bytes > app.engine.options().request_bytes {
                return Err(too_many_rows());
            }
            app.engine.row_pool().reserve(&mut memory, bytes).await?;
            batches.push(batch);
        }
        Ok(Self {
            schema,
            batches,
            _memory: memory,
        })
    }

    /// The keys of the rows that pass `filter`.
    async fn keys(app: &App, name: &TableName, filter: Option<String>) -> Result<Self> {
        let base = app.base(name).await?;
        let (scan, mut at) = (Scan::of(base.settings().key.clone(), filter), At::Now);
        if scan.needs_version(&base) {
            at = app.as_version(name, at).await?;
        }
        Self::new(app, name, scan, at).await
    }

    fn rows(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }
}

fn too_many_rows() -> ApiError {
    let message = "the rows to change are more than a request may hold; narrow the filter";
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

/// Computed rows are written as a user's are, so the same rules convert and check their values.
async fn as_request(schema: SchemaRef, batches: Vec<RecordBatch>) -> Result<WriteRequest> {
    let batches = stream::iter(batches).map(Ok).boxed();
    let chunks: Vec<_> = encode(Rows { schema, batches }, Encoding::Arrow, &[])?
        .try_collect()
        .await?;
    Ok(WriteRequest::new(
        Body::new(chunks.concat().into(), Format::Arrow),
        Reservation::default(),
    ))
}

/// Bounds the time that a call spends on rows that other writes keep changing.
#[derive(Default)]
struct Contention {
    since: Option<Instant>,
}

impl Contention {
    /// Call it before reading rows again. `done` rows have been changed so far.
    fn check(&mut self, done: u64) -> Result<()> {
        if self.since.get_or_insert_with(Instant::now).elapsed() > MAX_CONTENTION {
            let message = format!(
                "other writes keep changing its rows; {done} were changed, and the rest were not"
            );
            return Err(ApiError::new(StatusCode::CONFLICT, message));
        }
        Ok(())
    }
}

/// A column's name as an expression.
fn quoted(name: &str) -> String {
    format!("`{name}`")
}
