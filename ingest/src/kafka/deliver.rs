//! Gives every shard of a table its rows from a batch, with the offsets that the batch covers.

use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use futures::future::join_all;
use memwal_memtable::batch_bytes;
use memwal_table::Base;
use xxhash_rust::xxh3::xxh3_64;

use crate::marks::{RowSource, Span};
use crate::router::{Part, settled};
use crate::writer::Origin;
use crate::{Engine, LiveTable, Reservation, Result, compute};

impl Engine {
    /// Returns once all shards have passed `spans`, also those that got no rows. It is safe to
    /// repeat. `sources` names the record of each row.
    pub(super) async fn deliver(
        &self,
        table: &LiveTable,
        spans: Arc<[Span]>,
        rows: &RecordBatch,
        sources: &[RowSource],
    ) -> Result<()> {
        let base = table.table().base();
        let parts = compute(batch_bytes(rows), || split(&base, &spans, rows, sources))?;
        table.admit(&(0..parts.len()).collect::<Vec<_>>()).await?;
        let mut memory = Reservation::default();
        self.reserve_rows(
            &mut memory,
            parts.iter().map(|(part, _)| part.memory_bytes()).sum(),
        )
        .await?;

        let send = |(part, sources): (Part, _)| {
            let writer = table.writer(part.shard);
            writer.write(part.into_write(Origin::Records(spans.clone(), sources), &mut memory))
        };
        let answers: Vec<_> = parts.into_iter().map(send).collect();
        join_all(answers)
            .await
            .into_iter()
            .try_for_each(|answer| settled(answer?).map(drop))
    }
}

fn split(
    base: &Base,
    spans: &[Span],
    rows: &RecordBatch,
    sources: &[RowSource],
) -> Result<Vec<(Part, Vec<RowSource>)>> {
    let rows = base.layout().to_stored(rows)?;
    let indices_by_shard = match base.settings().shards {
        1 => {
            return Ok(vec![(
                Part {
                    shard: 0,
                    batches: vec![rows],
                },
                sources.to_vec(),
            )]);
        }
        _ if base.layout().is_keyed() => base.route(&rows)?,
        shards => route_by_partition(spans, sources, shards),
    };
    let part = |(shard, indices): (usize, UInt32Array)| {
        let batches = (!indices.is_empty())
            .then(|| take_record_batch(&rows, &indices))
            .transpose()?;
        let sources = indices
            .values()
            .iter()
            .map(|row| sources[*row as usize])
            .collect();
        Ok((
            Part {
                shard,
                batches: batches.into_iter().collect(),
            },
            sources,
        ))
    };
    indices_by_shard.into_iter().enumerate().map(part).collect()
}

/// A record that is read again must reach the shard that knows whether it has it. So stored marks
/// depend on this function, and it must never change.
fn route_by_partition(spans: &[Span], sources: &[RowSource], shards: u32) -> Vec<UInt32Array> {
    let shard_of = |span: &Span| {
        let hash =
            xxh3_64(span.partition.topic.as_bytes()).wrapping_add(span.partition.partition as u64);
        (hash % u64::from(shards)) as usize
    };
    let shard_of_span: Vec<_> = spans.iter().map(shard_of).collect();
    let mut indices = vec![Vec::new(); shards as usize];
    for (source, row) in sources.iter().zip(0..) {
        indices[shard_of_span[source.span as usize]].push(row);
    }
    indices.into_iter().map(UInt32Array::from).collect()
}
