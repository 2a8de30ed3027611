//! The least that a consumer of a topic must do.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use arrow::json::ReaderBuilder;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::{ClientConfig, Message};

use crate::Result;

const BATCH_ROWS: usize = 1024;

pub(crate) fn count(
    brokers: &str,
    topic: &str,
    group: &str,
    records: usize,
    decodes: bool,
) -> Result<Duration> {
    let started = Instant::now();
    let consumer: BaseConsumer = ClientConfig::new()
        .set("bootstrap.servers", brokers)
        .set("group.id", group)
        .set("auto.offset.reset", "earliest")
        .set("enable.auto.commit", "false")
        .set("fetch.queue.backoff.ms", "10")
        .create()?;
    consumer.subscribe(&[topic])?;
    let mut decoder = ReaderBuilder::new(Arc::new(events()))
        .with_batch_size(BATCH_ROWS)
        .build_decoder()?;
    let mut rows = 0;
    for (record, count) in consumer.iter().take(records).zip(1..) {
        let record = record?;
        if decodes {
            decoder.decode(record.payload().unwrap_or_default())?;
            if count % BATCH_ROWS == 0 || count == records {
                rows += decoder.flush()?.map_or(0, |batch| batch.num_rows());
            }
        }
    }
    if decodes && rows != records {
        return Err(format!("{records} records gave {rows} rows").into());
    }
    Ok(started.elapsed())
}

fn events() -> Schema {
    Schema::new(vec![
        Field::new("id", DataType::Int64, false),
        Field::new(
            "at",
            DataType::Timestamp(TimeUnit::Microsecond, Some("+00:00".into())),
            true,
        ),
        Field::new("user", DataType::Utf8, true),
        Field::new("amount", DataType::Float64, true),
        Field::new("payload", DataType::Utf8, true),
    ])
}
