//! The commands that send rows in one request: `put`, `replace` and `backfill`.

use std::path::{Path, PathBuf};

use clap::Args;
use memwal_decode::{Constants, row_of_blobs};
use memwal_storage::TableName;
use reqwest::Method;

use super::Report;
use super::change::parse_assignment;
use super::terminal::{listing, paragraphs, properties, read_bytes};
use crate::Failure;

#[derive(Debug, Args)]
struct Request {
    table: TableName,
    /// A parameter of the request, such as dates=dmy
    #[arg(long = "set", value_name = "NAME=VALUE", value_parser = parse_assignment)]
    parameters: Vec<(String, String)>,
    #[command(flatten)]
    report: Report,
}

#[derive(Debug, Args)]
pub(crate) struct Upload {
    #[command(flatten)]
    request: Request,
    /// CSV, JSON, Arrow or Parquet; `-` is standard input
    file: PathBuf,
}

#[derive(Debug, Args)]
pub(crate) struct Put {
    #[command(flatten)]
    request: Request,
    /// Each is read like a field of a CSV file, so an empty one is null
    #[arg(value_name = "COL=VALUE", value_parser = parse_assignment, required_unless_present = "files")]
    values: Vec<(String, String)>,
    /// A column whose value is the bytes of a file; `-` is standard input
    #[arg(long = "file", value_name = "COL=PATH", value_parser = parse_assignment)]
    files: Vec<(String, String)>,
}

impl Upload {
    pub(super) async fn replace(mut self, filter: String) -> Result<(), Failure> {
        self.request.parameters.push(("replace".into(), filter));
        self.request.send("rows", read(&self.file)?).await
    }

    pub(super) async fn backfill(self) -> Result<(), Failure> {
        self.request.send("backfill", read(&self.file)?).await
    }
}

impl Put {
    pub(super) async fn send(mut self) -> Result<(), Failure> {
        let (mut constants, mut blobs) = (Constants::default(), Vec::new());
        for (column, text) in self.values {
            constants.set(&column, Some(text).filter(|text| !text.is_empty()));
        }
        for (column, path) in self.files {
            blobs.push((column, Some(read(path.as_ref())?.into())));
        }
        let parameter = ("constants".into(), constants.to_string());
        self.request.parameters.push(parameter);
        let body = match blobs.is_empty() {
            true => b"{}".into(),
            false => row_of_blobs(blobs)?,
        };
        self.request.send("rows", body).await
    }
}

impl Request {
    async fn send(self, action: &str, body: Vec<u8>) -> Result<(), Failure> {
        let server = &self.report.server;
        let request = server.request(Method::POST, &["tables", self.table.as_str(), action])?;
        let request = request.query(&self.parameters).body(body);
        let answer = server.send(request).await?.json().await?;
        self.report.print(&answer, || {
            paragraphs([
                properties(&answer),
                listing(&answer["rejected"], &["row", "column", "message"]),
            ])
        })
    }
}

fn read(path: &Path) -> Result<Vec<u8>, Failure> {
    Ok(read_bytes(path).map_err(|error| format!("{}: {error}", path.display()))?)
}
