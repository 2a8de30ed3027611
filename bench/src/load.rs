//! HTTP load: as fast as the server takes it, or at a fixed rate.

use std::cell::Cell;
use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use bytes::Bytes;
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::Client;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use url::{Position, Url};

use crate::Result;

/// Each batch of an Arrow stream, as a stream of its own.
pub(crate) fn bodies(file: &Path) -> Result<Vec<Bytes>> {
    let encode = |batch: RecordBatch| {
        let mut writer = StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
        writer.write(&batch)?;
        Ok(writer.into_inner()?.into())
    };
    StreamReader::try_new_buffered(File::open(file)?, None)?
        .map(|batch| encode(batch?))
        .collect()
}

async fn send(client: &Client, url: &str, body: Bytes) -> reqwest::Result<()> {
    client
        .post(url)
        .body(body)
        .send()
        .await?
        .error_for_status()?
        .bytes()
        .await
        .map(drop)
}

pub(crate) async fn post(
    table_url: &str,
    bodies: Vec<Bytes>,
    connections: usize,
) -> Result<Duration> {
    let (client, url, started) = (
        Client::builder().build()?,
        format!("{table_url}/rows"),
        Instant::now(),
    );
    let posts = stream::iter(bodies).map(|body| send(&client, &url, body));
    posts
        .buffer_unordered(connections)
        .try_collect::<()>()
        .await?;
    send(&client, &format!("{table_url}/sync"), Bytes::new()).await?;
    Ok(started.elapsed())
}

/// Each post's latency, counted from when it was due. So a stall counts for every post that it delays.
pub(crate) async fn pace(
    table_url: &str,
    bodies: Vec<Bytes>,
    rate: f64,
    seconds: f64,
    connections: usize,
) -> Result<Vec<Duration>> {
    let (client, url, started) = (
        Client::builder().build()?,
        format!("{table_url}/rows"),
        Instant::now(),
    );
    let (clock, mut ticks) = mpsc::channel(connections);
    // The runtime's timer fires up to two milliseconds late, which is more than a post takes.
    std::thread::spawn(move || {
        for (index, body) in bodies
            .iter()
            .cycle()
            .take((rate * seconds) as usize)
            .enumerate()
        {
            let due = started + Duration::from_secs_f64((index + 1) as f64 / rate);
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            clock.blocking_send((due, body.clone())).ok()?;
        }
        Some(())
    });
    let timed = async |(due, body): (Instant, Bytes)| {
        send(&client, &url, body)
            .await
            .map(|()| (due, due.elapsed()))
    };
    let posts = stream::poll_fn(|context| ticks.poll_recv(context)).map(timed);
    let mut latencies: Vec<_> = posts.buffer_unordered(connections).try_collect().await?;
    latencies.sort_unstable();
    Ok(latencies.into_iter().map(|(_, latency)| latency).collect())
}

/// Tiny requests from clients that each wait for their answer. They are written by hand, since a
/// full HTTP client costs as much as the server that it shares the cores with.
pub(crate) async fn flood(
    url: &Url,
    clients: usize,
    length: Duration,
    with_rows: bool,
) -> Result<(u64, Duration)> {
    let (host, target) = (
        &url[Position::BeforeHost..Position::AfterPort],
        &url[Position::BeforePath..],
    );
    let (sent, started) = (Cell::new(0), Instant::now());
    let request = |id: u64| match with_rows.then(|| format!(r#"{{"id":{id},"v":"x"}}"#)) {
        Some(row) => format!(
            "POST {target} HTTP/1.1\r\nhost: {host}\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{row}",
            row.len()
        ),
        None => format!("GET {target} HTTP/1.1\r\nhost: {host}\r\n\r\n"),
    };
    let client = async |_| -> Result<()> {
        let (mut socket, mut answer) = (TcpStream::connect(host).await?, Vec::with_capacity(1024));
        socket.set_nodelay(true)?;
        while started.elapsed() < length {
            socket
                .write_all(request(sent.replace(sent.get() + 1)).as_bytes())
                .await?;
            answer.clear();
            while !is_whole(&answer) {
                if socket.read_buf(&mut answer).await? == 0 {
                    return Err("the server hung up".into());
                }
            }
            if !answer.starts_with(b"HTTP/1.1 200") {
                return Err(String::from_utf8_lossy(&answer).into());
            }
        }
        Ok(())
    };
    try_join_all((0..clients).map(client)).await?;
    Ok((sent.get(), started.elapsed()))
}

fn is_whole(answer: &[u8]) -> bool {
    let missing = || {
        let (head, body) = std::str::from_utf8(answer).ok()?.split_once("\r\n\r\n")?;
        let length: usize = head
            .lines()
            .find_map(|line| line.strip_prefix("content-length: "))?
            .parse()
            .ok()?;
        length.checked_sub(body.len())
    };
    missing() == Some(0)
}
