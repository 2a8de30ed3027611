//! The native halves of the benchmarks. Each prints the seconds that its timed part took.

mod decode;

use std::error::Error;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use bytes::Bytes;
use clap::Parser;
use futures::{StreamExt, TryStreamExt, stream};
use rdkafka::ClientConfig;
use rdkafka::consumer::{BaseConsumer, Consumer};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[derive(Parser)]
enum Command {
    /// Post each batch of an Arrow stream to a table, then sync it
    Post {
        table_url: String,
        file: PathBuf,
        #[arg(long, default_value_t = 4)]
        connections: usize,
    },
    /// Get rows by their integer keys, one after another
    Get { table_url: String, keys: Vec<i64> },
    /// Decode a CSV or NDJSON file
    Decode {
        file: PathBuf,
        /// With Arrow's own reader
        #[arg(long)]
        bare: bool,
    },
    /// Poll a topic and do nothing with its records
    Count {
        brokers: String,
        topic: String,
        group: String,
        records: usize,
    },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let elapsed = match Command::parse() {
        Command::Post {
            table_url,
            file,
            connections,
        } => post(&table_url, bodies(&file)?, connections).await?,
        Command::Decode { file, bare } => decode::run(&file, bare)?,
        Command::Get { table_url, keys } => get(&table_url, &keys).await?,
        Command::Count {
            brokers,
            topic,
            group,
            records,
        } => count(&brokers, &topic, &group, records)?,
    };
    println!("{}", elapsed.as_secs_f64());
    Ok(())
}

fn bodies(file: &Path) -> Result<Vec<Bytes>> {
    let encode = |batch: RecordBatch| {
        let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
        writer.write(&batch)?;
        Ok(writer.into_inner()?.into())
    };
    StreamReader::try_new_buffered(File::open(file)?, None)?
        .map(|batch| encode(batch?))
        .collect()
}

async fn post(table_url: &str, bodies: Vec<Bytes>, connections: usize) -> Result<Duration> {
    let client = reqwest::Client::builder().build()?;
    let send = async |route: &str, body: Bytes| {
        let response = client
            .post(format!("{table_url}/{route}"))
            .body(body)
            .send()
            .await?;
        response.error_for_status()?.bytes().await.map(drop)
    };
    let started = Instant::now();
    let posts = stream::iter(bodies).map(|body| send("rows", body));
    posts
        .buffer_unordered(connections)
        .try_collect::<()>()
        .await?;
    send("sync", Bytes::new()).await?;
    Ok(started.elapsed())
}

async fn get(table_url: &str, keys: &[i64]) -> Result<Duration> {
    let client = reqwest::Client::builder().build()?;
    let started = Instant::now();
    for key in keys {
        client
            .get(format!("{table_url}/rows/{key}"))
            .send()
            .await?
            .error_for_status()?
            .bytes()
            .await?;
    }
    Ok(started.elapsed())
}

fn count(brokers: &str, topic: &str, group: &str, records: usize) -> Result<Duration> {
    let started = Instant::now();
    let consumer: BaseConsumer = ClientConfig::new()
        .set("bootstrap.servers", brokers)
        .set("group.id", group)
        .set("auto.offset.reset", "earliest")
        .set("enable.auto.commit", "false")
        .set("fetch.queue.backoff.ms", "10")
        .create()?;
    consumer.subscribe(&[topic])?;
    consumer
        .iter()
        .take(records)
        .try_for_each(|record| record.map(drop))?;
    Ok(started.elapsed())
}
