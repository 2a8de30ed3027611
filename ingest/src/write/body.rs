//! Decodes the body of a request for its table, and finds the columns that its rows need.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use memwal_decode::{Decoded, Error as DecodeError, UnknownFields};
use memwal_schema::{extended, needed_for, with_type_at};
use memwal_storage::TableName;
use memwal_table::{Base, Error as TableError};

use super::decoder::BodyDecoder;
use super::patch::check_patches;
use super::{Attempt, Input, ShardBatch, target};
use crate::{Catalog, Entered, Error, LiveTable, Op, Result, WriteRequest};

pub(super) struct BodyInput<'a> {
    pub(super) catalog: &'a Catalog,
    pub(super) decoder: &'a BodyDecoder,
    pub(super) request: &'a mut WriteRequest,
}

impl Input for BodyInput<'_> {
    type Rows = Decoded;

    async fn decode(&mut self, table: &Entered) -> Result<Attempt<Decoded>> {
        let base = table.base();
        if self.request.op != Op::Upsert && !base.layout().is_keyed() {
            return Err(needs_key());
        }
        let (stored, may_evolve) = (base.layout().columns(), self.request.condition.is_none());
        let (mut wanted, trial) = self.try_columns(table, &base, may_evolve).await?;
        if Arc::ptr_eq(&wanted, stored) || wanted.fields() == stored.fields() {
            return Ok(Attempt::Decoded(trial));
        }
        if trial.rejected_count > 0 {
            wanted = needed_for(&trial.batches, stored, &wanted).into();
        }
        if wanted.fields() == stored.fields() {
            let (_, decoded) = Box::pin(self.try_columns(table, &base, false)).await?;
            return Ok(Attempt::Decoded(with_reasons_of(trial, decoded)));
        }
        let own: Vec<_> = (0..table.routed_shards())
            .filter(|shard| table.assignment.shards[*shard])
            .collect();
        Box::pin(table.admit(&own)).await?;
        Box::pin(admit_ahead(
            self.catalog,
            table.name(),
            self.request,
            &trial,
        ))
        .await?;
        Ok(Attempt::NeedsColumns(wanted))
    }

    fn has_bad_rows(rows: &Decoded) -> bool {
        rows.rejected_count > 0
    }
}

impl BodyInput<'_> {
    /// Decodes into columns that, with `may_evolve`, grow until the rows fit. Returns those too.
    async fn try_columns(
        &self,
        table: &LiveTable,
        base: &Base,
        may_evolve: bool,
    ) -> Result<(SchemaRef, Decoded)> {
        let request = &*self.request;
        let (settings, mut columns) = (base.settings(), base.layout().columns().clone());
        let mut unknown_fields = if may_evolve && settings.evolve {
            UnknownFields::Report
        } else {
            UnknownFields::Reject
        };
        let sequence = base.sequence()?.map(|column| column.name());
        let (key, limits) = (&settings.key, &self.catalog.options().limits);
        loop {
            let mut target = target(request.op, &columns, key, sequence, unknown_fields, *limits);
            if may_evolve {
                target = table.widening(base, target);
            }
            match self.decoder.decode(request, target).await {
                Err(Error::Decode(DecodeError::NewFields)) => {
                    let inferred = self.decoder.infer(request, &columns, &[]).await?;
                    columns = self.decoder.checked(extended(&columns, &inferred))?;
                    unknown_fields = UnknownFields::Reject;
                }
                Err(Error::Decode(DecodeError::TooNarrow { path, to })) => {
                    columns = with_type_at(&columns, &path, &to).into();
                }
                decoded => {
                    let mut decoded = decoded?;
                    if request.op == Op::Patch {
                        Box::pin(check_patches(table, &mut decoded, request.on_error, limits))
                            .await?;
                    }
                    return Ok((columns, decoded));
                }
            }
        }
    }
}

/// Sets the memory for these rows aside before the table is changed for them.
pub(super) async fn admit_ahead(
    catalog: &Catalog,
    name: &TableName,
    request: &mut WriteRequest,
    trial: &Decoded,
) -> Result<()> {
    let rows = ShardBatch::new(0, trial.batches.clone());
    let bytes = rows.memory_bytes().max(request.body.bytes().len());
    let (row_pool, memory) = (catalog.row_pool(), &mut request.memory);
    row_pool.reserve_rows(name, memory, bytes).await?;
    request.is_admitted = true;
    Ok(())
}

/// Reports each bad row's problem from the trial decode. The second decode would only blame the columns
/// that were not added for that row.
fn with_reasons_of(trial: Decoded, mut decoded: Decoded) -> Decoded {
    let reasons = &trial.rejected;
    for rejection in &mut decoded.rejected {
        if let Ok(index) = reasons.binary_search_by_key(&rejection.row, |first| first.row) {
            rejection.problem = reasons[index].problem.clone();
        }
    }
    decoded
}

pub(super) fn needs_key() -> Error {
    TableError::Invalid("it has no key, so rows cannot be deleted or changed".into()).into()
}
