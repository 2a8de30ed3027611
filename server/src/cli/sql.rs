//! `memwal sql`, through a server or from storage alone.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::ipc::reader::StreamDecoder;
use futures::{StreamExt, TryStreamExt, stream};
use memwal_decode::{Encoding, row_texts};
use memwal_memory::Accountant;
use memwal_query::{Cost, Limits, Queries, Rows, Runner, SpillDir, StorageCatalog, encode};
use memwal_table::snapshot::At;
use reqwest::{Method, header};

use super::terminal::{aligned, print};
use super::{OutputFormat, Server, SqlFlags};
use crate::Failure;
use crate::config::DEFAULT_QUERY_SPILL;

/// In effect no limit, since the user can interrupt the command.
const TIME_LIMIT: Duration = Duration::from_secs(365 * 24 * 3600);
/// A table is aligned this many rows at a time, so that it too is streamed.
const PAGE_ROWS: usize = 1000;

pub(crate) async fn run(flags: SqlFlags) -> Result<(), Failure> {
    let spill_dir = flags
        .data
        .as_ref()
        .and_then(|_| SpillDir::for_this_process());
    // Returning, unlike the signal's default, removes what the query has spilled.
    tokio::select! {
        outcome = print_answer(flags) => outcome,
        Ok(()) = tokio::signal::ctrl_c(), if spill_dir.is_some() => Err("interrupted".into()),
    }
}

async fn print_answer(flags: SqlFlags) -> Result<(), Failure> {
    let limits = Limits {
        time: TIME_LIMIT,
        memory_bytes: flags.memory.as_u64() as usize,
        spill_bytes: DEFAULT_QUERY_SPILL.as_u64(),
    };
    let runner = Runner::new(limits.time)?;
    let queries = Queries::new(&runner, limits, &Accountant::new(0))?;
    let rows = match &flags.data {
        Some(data) => from_storage(&runner, &queries, data, flags.sql).await?,
        None => from_server(&flags.server, flags.sql).await?,
    };
    let encoding = match flags.format {
        OutputFormat::Table => return print_table(rows).await,
        OutputFormat::Json => Encoding::Json,
        OutputFormat::Csv => Encoding::Csv,
        OutputFormat::RawCsv => Encoding::RawCsv,
    };
    let mut chunks = encode(rows, encoding, &[])?;
    while let Some(chunk) = chunks.try_next().await? {
        print(&chunk)?;
    }
    print(if encoding == Encoding::Json { "\n" } else { "" })
}

async fn from_storage(
    runner: &Runner,
    queries: &Queries,
    data: &Path,
    sql: String,
) -> Result<Rows, Failure> {
    let catalog = Arc::new(StorageCatalog(crate::data::existing(data).await?));
    let read = queries.sql(catalog, sql, At::Now);
    // An empty batch goes first, to carry the schema.
    let with_schema = async move {
        let Rows { schema, batches } = read.await?;
        let empty = RecordBatch::new_empty(schema);
        Ok(stream::iter([Ok(empty)]).chain(batches).boxed())
    };
    let mut batches = runner.run(Cost::Scan, with_schema).await?;
    let first = batches.try_next().await?;
    let schema = first.ok_or("the query gave no answer")?.schema();
    Ok(Rows { schema, batches })
}

async fn from_server(server: &Server, sql: String) -> Result<Rows, Failure> {
    let request = server
        .request(Method::POST, &["sql"])?
        .json(&serde_json::json!({ "sql": sql }))
        .header(header::ACCEPT, "application/vnd.apache.arrow.stream");
    let mut answer = ArrowAnswer {
        response: server.send(request).await?,
        decoder: StreamDecoder::new(),
        rest: Buffer::default(),
    };
    let first = answer.next().await?;
    let schema = answer.decoder.schema();
    let schema = schema.ok_or("the server's answer has no schema")?;
    let others = stream::try_unfold(answer, |mut answer| async {
        Ok(answer.next().await?.map(|batch| (batch, answer)))
    });
    let batches = stream::iter(first.map(Ok)).chain(others).boxed();
    Ok(Rows { schema, batches })
}

struct ArrowAnswer {
    response: reqwest::Response,
    decoder: StreamDecoder,
    rest: Buffer,
}

impl ArrowAnswer {
    async fn next(&mut self) -> memwal_query::Result<Option<RecordBatch>> {
        let message = "the query failed half-way, or the server went away; its log says which";
        let cut_off = |_| memwal_table::Error::Invalid(message.into());
        loop {
            if let Some(batch) = self.decoder.decode(&mut self.rest)? {
                return Ok(Some(batch));
            }
            match self.response.chunk().await.map_err(cut_off)? {
                Some(chunk) => self.rest = chunk.into(),
                None => return Ok(None),
            }
        }
    }
}

async fn print_table(mut rows: Rows) -> Result<(), Failure> {
    let titles = rows.schema.fields().iter().map(|field| field.name());
    let mut lines: Vec<Vec<String>> = vec![titles.cloned().collect()];
    while let Some(batch) = rows.batches.try_next().await? {
        for row in 0..batch.num_rows() {
            let cells = row_texts(&batch, row).map(|text| text.unwrap_or_else(|| "NULL".into()));
            lines.push(cells.collect());
            if lines.len() >= PAGE_ROWS {
                print(aligned(&std::mem::take(&mut lines)))?;
            }
        }
    }
    print(aligned(&lines))
}
