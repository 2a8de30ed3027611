//! The commands that talk to a running server.

use reqwest::{Method, RequestBuilder, Response};
use serde_json::Value;

use crate::Failure;
use crate::cli::{ClientCommand, OneTable, Server};
use crate::terminal::{aligned, print};

pub(crate) async fn run(command: ClientCommand) -> Result<(), Failure> {
    let on_table = async |target: OneTable, action| {
        target
            .server
            .call(Method::POST, &["tables", target.table.as_str(), action])
            .await
    };
    let answer = match command {
        ClientCommand::Status {
            table: None,
            server,
        } => return print(overview(&server).await?),
        ClientCommand::Status {
            table: Some(table),
            server,
        } => {
            server
                .call(Method::GET, &["tables", table.as_str()])
                .await?
        }
        ClientCommand::Sync(target) => on_table(target, "sync").await?,
        ClientCommand::Optimize(target) => on_table(target, "optimize").await?,
        ClientCommand::Replay { source, server } => {
            server
                .call(Method::POST, &["sources", &source, "replay"])
                .await?
        }
    };
    print(format!("{answer:#}\n"))
}

impl Server {
    pub(crate) fn request(
        &self,
        method: Method,
        segments: &[&str],
    ) -> Result<RequestBuilder, Failure> {
        Ok(reqwest::Client::builder()
            .build()?
            .request(method, self.route(segments)?))
    }

    pub(crate) fn route(&self, segments: &[&str]) -> Result<reqwest::Url, Failure> {
        let mut url = self.url.clone();
        let unusable = |()| format!("{} is not an HTTP address", self.url);
        url.path_segments_mut()
            .map_err(unusable)?
            .pop_if_empty()
            .extend(["api", "v1"])
            .extend(segments);
        Ok(url)
    }

    pub(crate) fn silence(&self) -> String {
        format!(
            "no server answers at {}; start `memwal serve`, or give --url",
            self.url
        )
    }

    /// Turns an error's answer into its message.
    pub(crate) async fn send(&self, request: RequestBuilder) -> Result<Response, Failure> {
        let response = request.send().await;
        let response = response.map_err(|_| self.silence())?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body: Value = response
            .json()
            .await
            .map_err(|_| format!("{} answered {status}, and is not memwal", self.url))?;
        Err(cell(&body["error"]["message"]).into())
    }

    async fn call(&self, method: Method, segments: &[&str]) -> Result<Value, Failure> {
        Ok(self
            .send(self.request(method, segments)?)
            .await?
            .json()
            .await?)
    }
}

async fn overview(server: &Server) -> Result<String, Failure> {
    let tables = server.call(Method::GET, &["tables"]).await?;
    let sources = server.call(Method::GET, &["sources"]).await?;
    let table_fields = [
        "state",
        "memtable_rows",
        "generation_rows",
        "base_rows",
        "version",
        "last_error",
    ];
    let tables = listing(
        "table",
        &tables["tables"],
        &table_fields,
        |table| &table["status"],
    );
    let sources = listing(
        "source",
        &sources["sources"],
        &["state", "lag", "last_error"],
        |source| source,
    );
    Ok(match (tables, sources) {
        (None, None) => "no tables yet\n".into(),
        (tables, sources) => [tables, sources]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join("\n"),
    })
}

/// Aligned columns with a line for each item, or `None` if there are no items.
fn listing(
    kind: &str,
    items: &Value,
    fields: &[&str],
    status_of: fn(&Value) -> &Value,
) -> Option<String> {
    let items = items.as_array().filter(|items| !items.is_empty())?;
    let mut lines: Vec<Vec<String>> = vec![
        [kind]
            .iter()
            .chain(fields)
            .map(|title| title.to_uppercase())
            .collect(),
    ];
    for item in items {
        let values = fields.iter().map(|field| &status_of(item)[field]);
        lines.push(
            [&item["name"]]
                .into_iter()
                .chain(values)
                .map(cell)
                .collect(),
        );
    }
    Some(aligned(&lines))
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
