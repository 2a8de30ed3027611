//! Takes a write request from its body to its acknowledgement.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use arrow::array::RecordBatch;
use memwal_storage::TableName;
use memwal_table::to_deletes;

use super::ShardBatch;
use super::admit::admit_and_reserve;
use super::backfill::backfill;
use super::body::BodyInput;
use super::condition::check_condition;
use super::decoder::BodyDecoder;
use super::route::{log_parts, split_request, write_parts};
use crate::dedup::idempotency::{Deletions, IdempotencyRecord, Remarks};
use crate::dedup::repeats::{Earlier, deletions_of, earlier_attempt};
use crate::shard_writer::Origin;
use crate::{
    Catalog, Creation, Ddl, Entered, Evolution, KeyDigest, LiveTable, Op, Records, Reservation,
    Result, WriteRequest, Written, compute,
};

/// What the shards made of a request's rows.
#[derive(Default)]
struct Logged {
    stale: usize,
    deletions: Deletions,
    rows_in_conflict: usize,
    conflicts: HashSet<KeyDigest>,
}

#[derive(Debug)]
pub struct WritePath {
    catalog: Arc<Catalog>,
    ddl: Arc<Ddl>,
    decoder: BodyDecoder,
}

impl WritePath {
    pub(crate) fn new(catalog: Arc<Catalog>, ddl: Arc<Ddl>) -> Self {
        Self {
            decoder: BodyDecoder::new(catalog.options()),
            catalog,
            ddl,
        }
    }

    pub fn creation(&self) -> Creation<'_> {
        Creation {
            catalog: &self.catalog,
            ddl: &self.ddl,
            decoder: &self.decoder,
        }
    }

    pub fn evolution(&self) -> Evolution<'_> {
        Evolution {
            catalog: &self.catalog,
            ddl: &self.ddl,
        }
    }

    pub fn records(&self) -> Records<'_> {
        Records {
            catalog: &self.catalog,
        }
    }

    /// Returns once the rows are durable. Unless storage failed, or patches found no room, an error
    /// means that none is written, and that the table is as it was.
    // Every request moves this future several times, so its rare branches are boxed.
    pub async fn write(&self, name: &TableName, mut request: WriteRequest) -> Result<Written> {
        let started = Instant::now();
        let (catalog, row_pool) = (&*self.catalog, self.catalog.row_pool());
        row_pool.assign(&mut request.memory, Some(name));
        self.decoder.unpack(row_pool, &mut request).await?;
        let (live, has_created) = self.creation().table_for(name, &mut request).await?;
        let mut record = compute(request.body.bytes().len(), || request.record());
        let earlier = match &mut record {
            Some(offered) => earlier_attempt(catalog, &live, offered).await?,
            None => None,
        };
        if let Some(Earlier {
            record,
            stale_if_complete: Some(stale),
            deletions,
        }) = earlier
        {
            Box::pin(self.confirm_owner(live.clone(), &record)).await?;
            return Ok(Written::as_before(&live, record, stale, deletions));
        }

        let mut input = BodyInput {
            catalog,
            decoder: &self.decoder,
            request: &mut request,
        };
        let (table, mut decoded) = self.evolution().decode(&live, &mut input).await?;
        let matched = match request.condition {
            Some(condition) => {
                Box::pin(check_condition(&table, &decoded.batches, condition)).await?
            }
            None => 0,
        };
        if let Some(decision) = &mut request.decision {
            decision.narrow(&table.base(), &mut decoded.batches)?;
        }
        let rows = decoded.batches.iter().map(RecordBatch::num_rows).sum();
        let mut remarks = Remarks {
            rejected: decoded.rejected,
            rejected_count: decoded.rejected_count,
            left_out: decoded.left_out,
            has_created,
            ..Remarks::default()
        };
        let logged = match request.op {
            Op::Backfill => {
                let backfill = backfill(
                    catalog,
                    table,
                    request,
                    record,
                    decoded.batches,
                    &mut remarks,
                );
                Logged {
                    stale: Box::pin(backfill).await?,
                    ..Logged::default()
                }
            }
            _ => {
                let record = record.map(|record| record.with_reply(rows, &remarks));
                self.log_rows(&table, request, record, earlier.is_some(), decoded.batches)
                    .await?
            }
        };
        let written = match earlier {
            Some(first) => Written::as_before(&live, first.record, logged.stale, logged.deletions),
            None => Written {
                matched,
                deleted: logged.deletions.made,
                conflicts: logged.conflicts,
                ..Written::new(&live, rows - logged.rows_in_conflict, logged.stale, remarks)
            },
        };
        live.counters.count(&written);
        live.counters.acknowledged.record(started.elapsed());
        Ok(written)
    }

    /// Checks that the record's home shard has not been taken over, by sending it an empty write. A reply
    /// from a former owner's records could be stale.
    async fn confirm_owner(&self, table: Arc<LiveTable>, record: &IdempotencyRecord) -> Result<()> {
        let table = Entered::new(&self.catalog, table).await?;
        let home = ShardBatch::empty(record.home(table.routed_shards() as u32));
        let nothing = vec![(home, Origin::Anonymous)];
        let memory = Reservation::default();
        log_parts(&self.catalog, &table, nothing, memory)
            .await
            .map(drop)
    }

    async fn log_rows(
        &self,
        table: &Entered,
        mut request: WriteRequest,
        record: Option<IdempotencyRecord>,
        is_repeat: bool,
        batches: Vec<RecordBatch>,
    ) -> Result<Logged> {
        let (body_bytes, decision) = (request.body.bytes().len(), request.decision.take());
        let mut deleted_keys = Vec::new();
        let (mut parts, stale_before) = compute(body_bytes, || {
            let base = table.base();
            let for_writer = |batch| request.op.for_writer(&base, batch);
            let mut rows = batches
                .into_iter()
                .map(for_writer)
                .collect::<memwal_table::Result<Vec<_>>>()?;
            let Some(decision) = decision else {
                return split_request(table, &base, rows, record.as_ref());
            };
            for keys in &decision.deletes {
                deleted_keys.extend(KeyDigest::of_rows(&base, keys)?);
                rows.push(to_deletes(&base, keys)?);
            }
            let (mut parts, stale) = split_request(table, &base, rows, record.as_ref())?;
            for part in &mut parts {
                part.expected = decision
                    .expected
                    .of_part(&base, &part.batches)?
                    .map(Box::new);
            }
            Ok((parts, stale))
        })?;
        drop(request.body);
        if is_repeat && request.replaces.is_some() {
            // Its deletes may fall in other shards than the first attempt's. With a part in each, it is complete.
            let has_part: HashSet<_> = parts.iter().map(|part| part.shard).collect();
            let others = (0..table.routed_shards()).filter(|shard| !has_part.contains(shard));
            parts.extend(others.map(ShardBatch::empty));
        }

        if !request.is_admitted {
            let memory = &mut request.memory;
            admit_and_reserve(&self.catalog, table, parts.iter(), memory, body_bytes).await?;
        }
        let origin = record.clone().map_or(Origin::Anonymous, |record| {
            Origin::Request(IdempotencyRecord {
                parts: parts.len() as u32,
                ..record
            })
        });
        let applied = write_parts(&self.catalog, table, parts, origin, request.memory).await?;
        let conflicts: HashSet<_> = applied
            .iter()
            .flat_map(|part| &part.conflicts)
            .copied()
            .collect();
        let deletes_in_conflict = deleted_keys
            .iter()
            .filter(|key| conflicts.contains(key))
            .count();
        let recorded = applied.iter().filter_map(|part| match &part.origin {
            Origin::Request(record) => Some(record),
            _ => None,
        });
        let deletions = match &record {
            // A shard may have had its part already.
            Some(offered) => deletions_of(table, offered, recorded),
            None => Deletions {
                made: deleted_keys.len() - deletes_in_conflict,
                in_conflict: deletes_in_conflict,
            },
        };
        Ok(Logged {
            stale: stale_before + applied.iter().map(|part| part.stale).sum::<usize>(),
            deletions,
            rows_in_conflict: conflicts.len() - deletes_in_conflict,
            conflicts,
        })
    }
}
