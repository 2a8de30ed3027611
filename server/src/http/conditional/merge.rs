//! Writes a request's rows where the table's rows allow it, and deletes rows that the request leaves out.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StructArray};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{DataType, Field, Schema};
use memwal_ingest::{Chosen, Decision, Expected, KeyDigest, WriteRequest, Written};
use memwal_query::{Expressions, Projection};
use memwal_storage::TableName;
use memwal_table::snapshot::Columns;
use memwal_table::{Base, Error as TableError, conform};

use super::keyed::{self, KEY_BYTES, Pending};
use super::{Contention, Found, too_many_rows};
use crate::http::App;
use crate::http::error::{ApiError, Result};

/// To which rows something is done.
#[derive(Clone, Debug, PartialEq)]
pub(in crate::http) enum Rule {
    Never,
    Always,
    Where(String),
}

#[derive(Debug)]
pub(in crate::http) struct Merge {
    /// For the request's rows whose keys have a row. A condition names columns as `source.a` and `target.a`.
    pub(in crate::http) update: Rule,
    pub(in crate::http) inserts: bool,
    /// For the table's rows whose keys are not in the request.
    pub(in crate::http) delete: Rule,
}

#[derive(Debug)]
pub(in crate::http) struct Merged {
    /// The answer to the first attempt, with the counts of all.
    pub(in crate::http) written: Written,
    pub(in crate::http) updated: usize,
}

/// Decides about each key from the row that it has.
struct MergeConditions<'a> {
    app: &'a App,
    name: &'a TableName,
    base: Arc<Base>,
    merge: &'a Merge,
    /// The columns that the conditions may read, and the conditions.
    columns: Columns,
    to_update: Option<Projection>,
    to_delete: Option<Projection>,
}

/// Each attempt is one request, so what it changes in a shard appears at once.
pub(in crate::http) async fn merge(
    app: &App,
    name: &TableName,
    mut request: WriteRequest,
    merge: &Merge,
) -> Result<Merged> {
    let (base, writes) = (app.base(name).await?, app.engine.writes());
    if !base.layout().is_keyed() {
        return Err(ApiError::bad_request("it has no key to match rows by"));
    }
    let mut conditions = MergeConditions::new(app, name, base.clone(), merge).await?;
    let mut sources = match merge.update == Rule::Always && merge.inserts {
        true => None,
        false => Some(
            writes
                .creation()
                .preview(&request, base.layout().columns(), &base.settings().key)
                .await?,
        ),
    };
    let found = match &merge.delete {
        Rule::Never => None,
        rule => Some(Found::keys(app, name, rule.filter()).await?),
    };
    if found.as_ref().map_or(0, Found::rows) * KEY_BYTES > app.engine.options().request_bytes {
        return Err(too_many_rows());
    }
    let mut doomed = found
        .as_ref()
        .map_or(Vec::new(), |found| found.batches.clone());
    let (mut total, mut contention) = (None::<Merged>, Contention::default());
    loop {
        let retry = request.next_round();
        let (decision, updates) = conditions.decide(sources.as_deref(), &doomed).await?;
        request.decision = (sources.is_some() || !doomed.is_empty()).then(|| decision.into());
        let mut written = writes.write(name, request).await?;
        let conflicts = std::mem::take(&mut written.conflicts);
        let had_conflicts = written.had_conflicts;
        let updated = match sources {
            Some(_) => updates.difference(&conflicts).count(),
            None => written.matched,
        };
        let merged = Merged::add(total.take(), written, updated);
        if conflicts.is_empty() && !had_conflicts {
            return Ok(merged);
        }
        contention.check((merged.written.accepted + merged.written.deleted) as u64)?;
        for batch in sources
            .get_or_insert_default()
            .iter_mut()
            .chain(&mut doomed)
        {
            *batch =
                KeyDigest::filter(&base, batch, |key| had_conflicts || conflicts.contains(key))?;
        }
        (request, total) = (retry, Some(merged));
    }
}

impl Rule {
    fn filter(&self) -> Option<String> {
        match self {
            Self::Where(filter) => Some(filter.clone()),
            _ => None,
        }
    }
}

impl Merged {
    /// A row with a stale sequence is one that would have been an update.
    fn add(earlier: Option<Self>, written: Written, updated: usize) -> Self {
        let updated = updated.saturating_sub(written.stale);
        let Some(mut total) = earlier else {
            return Self { written, updated };
        };
        total.updated += updated;
        total.written.accepted += written.accepted;
        total.written.stale += written.stale;
        total.written.deleted += written.deleted;
        total
    }
}

impl<'a> MergeConditions<'a> {
    async fn new(
        app: &'a App,
        name: &'a TableName,
        base: Arc<Base>,
        merge: &'a Merge,
    ) -> Result<Self> {
        let to_delete = match &merge.delete {
            Rule::Never => None,
            rule => Some(keyed::plan(app, &base, &[], rule.filter()).await?),
        };
        // The condition sees two structs, so its plan cannot say which of their members it reads.
        let condition = merge.update.filter().unwrap_or_default().to_lowercase();
        let is_read = |name: &&String| {
            condition.contains(&name.to_lowercase())
                || to_delete.iter().any(|plan| plan.inputs().contains(name))
        };
        let names = base.layout().column_names();
        let names: Vec<_> = names.filter(is_read).cloned().collect();
        let columns = Columns::named(&base, Some(&names))?;
        let mut to_update = None;
        if let Some(condition) = merge.update.filter() {
            let expressions = Expressions {
                condition: Some(condition),
                columns: Vec::new(),
            };
            to_update = Some(
                app.queries
                    .project(expressions, &pair_schema(&columns))
                    .await?,
            );
        }
        Ok(Self {
            app,
            name,
            base,
            merge,
            columns,
            to_update,
            to_delete,
        })
    }

    /// With no `sources`, all of the request's rows are written. Also returns the keys that are to be updated.
    async fn decide(
        &mut self,
        sources: Option<&[RecordBatch]>,
        doomed: &[RecordBatch],
    ) -> Result<(Decision, HashSet<KeyDigest>)> {
        let names = self
            .columns
            .plain
            .fields()
            .iter()
            .map(|field| field.name().clone());
        let mut expected = Expected::new(names.collect());
        let mut deletes = Vec::new();
        if let Some(to_delete) = &mut self.to_delete {
            for keys in Pending::new(doomed).0 {
                let reader = self.app.engine.reader(self.name, Some(&keys)).await?;
                let current = expected.read(&reader, &keys).await?;
                deletes.push(to_delete.evaluate(&current.rows).await?.rows);
            }
        }
        let (mut updates, mut inserts) = (HashSet::new(), HashSet::new());
        for rows in Pending::new(sources.unwrap_or_default()).0 {
            let keys = conform(&rows, self.base.layout().key())?;
            let reader = self.app.engine.reader(self.name, Some(&keys)).await?;
            let current = expected.read(&reader, &keys).await?;
            for (key, has_row) in KeyDigest::of_rows(&self.base, &rows)?
                .into_iter()
                .zip(current.has_row.values())
            {
                if self.merge.inserts && !has_row {
                    inserts.insert(key);
                }
            }
            let matched = filter_record_batch(&rows, &current.has_row).map_err(TableError::from)?;
            updates.extend(self.updates(&matched, current.rows).await?);
        }
        let rows = sources.map_or(Chosen::All, |_| Chosen::Among(&updates | &inserts));
        Ok((
            Decision {
                expected,
                rows,
                deletes,
            },
            updates,
        ))
    }

    /// The keys that pass the update's condition. `target` has the stored row for each row of `source`.
    async fn updates(
        &mut self,
        source: &RecordBatch,
        target: RecordBatch,
    ) -> Result<Vec<KeyDigest>> {
        let keys = KeyDigest::of_rows(&self.base, source)?;
        let Some(condition) = &mut self.to_update else {
            return Ok(if self.merge.update == Rule::Always {
                keys
            } else {
                Vec::new()
            });
        };
        let pair = [
            conform(source, &nullable(&self.columns))?,
            conform(&target, &nullable(&self.columns))?,
        ];
        let pair = pair.map(|rows| Arc::new(StructArray::from(rows)) as ArrayRef);
        let pair = RecordBatch::try_new(pair_schema(&self.columns).into(), pair.into())
            .map_err(TableError::from)?;
        let passed = condition.evaluate(&pair).await?.passed;
        Ok(passed
            .values()
            .iter()
            .map(|row| keys[*row as usize])
            .collect())
    }
}

/// A request may leave out any column.
fn nullable(columns: &Columns) -> Arc<Schema> {
    let fields = columns
        .plain
        .fields()
        .iter()
        .map(|field| Field::clone(field).with_nullable(true));
    Schema::new(fields.collect::<Vec<_>>()).into()
}

fn pair_schema(columns: &Columns) -> Schema {
    let side = |name| {
        Field::new(
            name,
            DataType::Struct(nullable(columns).fields().clone()),
            true,
        )
    };
    Schema::new(vec![side("source"), side("target")])
}
