//! The native halves of the benchmarks. Each prints the seconds that its timed part took.

mod decode;
mod load;
mod topic;

use std::error::Error;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Parser;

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
    /// Post them at a fixed rate, over and over, and print each post's latency
    Pace {
        table_url: String,
        file: PathBuf,
        /// Posts a second
        #[arg(long)]
        rate: f64,
        #[arg(long)]
        seconds: f64,
        #[arg(long, default_value_t = 256)]
        connections: usize,
    },
    /// Send tiny requests, and first print how many
    Flood {
        url: url::Url,
        #[arg(long)]
        clients: usize,
        #[arg(long)]
        seconds: f64,
        /// Post one JSON row in each
        #[arg(long)]
        rows: bool,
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
        /// Except to decode them as `events`
        #[arg(long)]
        decode: bool,
    },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let elapsed = match Command::parse() {
        Command::Post {
            table_url,
            file,
            connections,
        } => load::post(&table_url, load::bodies(&file)?, connections).await?,
        Command::Pace {
            table_url,
            file,
            rate,
            seconds,
            connections,
        } => {
            let latencies =
                load::pace(&table_url, load::bodies(&file)?, rate, seconds, connections).await?;
            latencies
                .iter()
                .for_each(|latency| println!("{}", latency.as_secs_f64()));
            return Ok(());
        }
        Command::Flood {
            url,
            clients,
            seconds,
            rows,
        } => {
            let (requests, elapsed) =
                load::flood(&url, clients, Duration::try_from_secs_f64(seconds)?, rows).await?;
            println!("{requests}");
            elapsed
        }
        Command::Decode { file, bare } => decode::run(&file, bare)?,
        Command::Get { table_url, keys } => get(&table_url, &keys).await?,
        Command::Count {
            brokers,
            topic,
            group,
            records,
            decode,
        } => topic::count(&brokers, &topic, &group, records, decode)?,
    };
    println!("{}", elapsed.as_secs_f64());
    Ok(())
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
