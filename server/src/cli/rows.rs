//! Gets rows from a server, and prints them as they come.

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::ipc::reader::StreamDecoder;
use futures::{StreamExt, TryStreamExt, stream};
use memwal_decode::{Encoding, row_texts};
use memwal_query::{Rows, encode};
use reqwest::{RequestBuilder, header};

use super::terminal::{aligned, print_or_exit};
use super::{OutputFormat, Server};
use crate::Failure;

/// A table is aligned this many rows at a time, so that it too is streamed.
const PAGE_ROWS: usize = 1000;

pub(super) async fn print_rows(rows: Rows, format: OutputFormat) -> Result<(), Failure> {
    let encoding = match format {
        OutputFormat::Table => return print_table(rows).await,
        OutputFormat::Json => Encoding::Json,
        OutputFormat::Csv => Encoding::Csv,
        OutputFormat::RawCsv => Encoding::RawCsv,
    };
    let mut chunks = encode(rows, encoding, &[])?;
    while let Some(chunk) = chunks.try_next().await? {
        print_or_exit(&chunk)?;
    }
    print_or_exit(if encoding == Encoding::Json { "\n" } else { "" })
}

pub(super) async fn fetch_rows(server: &Server, request: RequestBuilder) -> Result<Rows, Failure> {
    let request = request.header(header::ACCEPT, "application/vnd.apache.arrow.stream");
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
    let is_plan = lines[0] == ["plan_type", "plan"];
    while let Some(batch) = rows.batches.try_next().await? {
        for row in 0..batch.num_rows() {
            let cells = row_texts(&batch, row).map(|text| text.unwrap_or_else(|| "NULL".into()));
            match &Vec::from_iter(cells)[..] {
                [kind, plan] if is_plan => {
                    let titles = std::iter::once(kind.as_str()).chain(std::iter::repeat(""));
                    lines.extend(
                        titles
                            .zip(plan.lines())
                            .map(|(title, step)| vec![title.into(), step.into()]),
                    );
                }
                cells => lines.push(cells.to_vec()),
            }
            if lines.len() >= PAGE_ROWS {
                print_or_exit(aligned(&std::mem::take(&mut lines)))?;
            }
        }
    }
    print_or_exit(aligned(&lines))
}
