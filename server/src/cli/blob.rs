//! `memwal blob`, which writes one value's bytes to standard output.

use std::io::IsTerminal;

use reqwest::{Method, header};

use super::BlobFlags;
use super::terminal::print_or_exit;
use crate::Failure;

pub(crate) async fn run(flags: BlobFlags) -> Result<(), Failure> {
    if std::io::stdout().is_terminal() {
        return Err("a blob is raw bytes; redirect them to a file or a pipe".into());
    }
    let mut segments = vec!["tables", flags.table.as_str(), "blobs", &flags.column];
    segments.extend(flags.key.iter().map(String::as_str));
    let mut request = flags.server.request(Method::GET, &segments)?;
    if let Some(range) = &flags.range {
        request = request.header(header::RANGE, format!("bytes={range}"));
    }
    let mut response = flags.server.send(request).await?;
    while let Some(chunk) = response.chunk().await? {
        print_or_exit(&chunk)?;
    }
    Ok(())
}

pub(super) fn parse_range(text: &str) -> Result<String, &'static str> {
    match http_range_header::parse_range_header(&format!("bytes={text}")) {
        Ok(asked) if asked.ranges.len() == 1 => Ok(text.into()),
        _ => Err("give one range, such as 0-1023, 1024- or -512"),
    }
}
