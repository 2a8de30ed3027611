//! The requests of a load.

use std::time::{Duration, Instant};

use arrow::datatypes::Schema;
use arrow::ipc::writer::StreamWriter;
use memwal_decode::{Constants, Format, Part};
use memwal_schema::{Definition, extended};
use memwal_storage::Backoff;
use reqwest::{Client, RequestBuilder, StatusCode, Url, header};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::progress::Progress;
use crate::Failure;
use crate::cli::LoadFlags;
use crate::messages::printable;
use crate::process::exit;

const MAX_RETRY_WAIT: Duration = Duration::from_secs(3);
const REQUEST_TIME: Duration = Duration::from_secs(600);

pub(super) struct Sender<'a> {
    flags: &'a LoadFlags,
    client: Client,
    pub(super) id: String,
    parts_sent: u64,
}

#[derive(Deserialize)]
pub(super) struct Reply {
    pub(super) accepted: usize,
    pub(super) stale: usize,
    pub(super) rejected: Vec<ServerError>,
    pub(super) rejected_count: Option<usize>,
    #[serde(default)]
    pub(super) left_out: Vec<String>,
    created: Option<Definition>,
}

#[derive(Default, Deserialize)]
pub(super) struct ServerError {
    pub(super) message: String,
    pub(super) row: Option<usize>,
    pub(super) line: Option<usize>,
    pub(super) column: Option<String>,
    pub(super) reason: Option<String>,
}

/// The status is `None` if no answer came.
type Unmet = (Option<StatusCode>, Box<ServerError>);
type Answer<T> = Result<T, Unmet>;

fn failure((status, refusal): Unmet) -> Failure {
    exit::answered(status, refusal.message)
}

impl<'a> Sender<'a> {
    pub(super) fn new(flags: &'a LoadFlags) -> Result<Self, Failure> {
        let new_id = || uuid::Uuid::new_v4().to_string();
        Ok(Self {
            flags,
            client: flags.server.client()?.timeout(REQUEST_TIME).build()?,
            id: flags.id.clone().unwrap_or_else(new_id),
            parts_sent: 0,
        })
    }

    /// `None` if the table is still to be created. A wrong address fails at once.
    pub(super) async fn definition(&self) -> Result<Option<Definition>, Failure> {
        #[derive(Deserialize)]
        struct Description {
            definition: Definition,
        }
        match self.call(self.client.get(self.route(None)?)).await {
            Ok(Description { definition }) => match &definition.key {
                Some(key) if !self.flags.key.is_empty() && *key != self.flags.key => {
                    Err(format!("the table's key is {key:?}, not {:?}", self.flags.key).into())
                }
                _ => Ok(Some(definition)),
            },
            Err((Some(StatusCode::NOT_FOUND), _)) if self.flags.op != "delete" => Ok(None),
            Err(refused) => Err(failure(refused)),
        }
    }

    /// A body without rows creates the table as rows would, with what the server declares about it.
    pub(super) async fn create(&self, columns: &Schema) -> Result<(), Failure> {
        let mut url = self.route(Some("rows"))?;
        match self.flags.key.as_slice() {
            [] => url.query_pairs_mut().append_pair("create", "true"),
            key => url.query_pairs_mut().append_pair("key", &key.join(",")),
        };
        let body = StreamWriter::try_new(Vec::new(), columns)?.into_inner()?;
        let request = || self.client.post(url.clone()).body(body.clone());
        let reply: Reply = self.repeat(request, None).await.map_err(failure)?;
        if let Some(created) = reply.created {
            self.announce("created", &created);
        }
        Ok(())
    }

    pub(super) async fn add_columns(&self, found: &Schema, known: &Schema) -> Result<(), Failure> {
        let fields = extended(known, found).fields()[known.fields().len()..].to_vec();
        let additions = Definition::default().with_columns(&Schema::new(fields));
        if additions.columns.is_empty() {
            return Ok(());
        }
        let url = self.route(None)?;
        let request = || self.client.put(url.clone()).json(&additions);
        match self.repeat::<IgnoredAny>(request, None).await {
            Ok(_) => self.announce("added to", &additions),
            // Without the right to define the table, its first rows add the columns.
            Err((Some(StatusCode::FORBIDDEN), _)) => {}
            Err(refused) => return Err(failure(refused)),
        }
        Ok(())
    }

    /// Returns once the part's good rows are durable. One that is too large goes in pieces.
    pub(super) async fn send(
        &mut self,
        part: Part,
        constants: &Constants,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        let mut waiting = vec![part];
        while let Some(part) = waiting.pop() {
            self.parts_sent += 1;
            let url = self.url_for(&part, constants)?;
            let content_type = match part.body.format() {
                Some(Format::Csv) => "text/csv",
                Some(Format::Json) => "application/json",
                _ => "application/octet-stream",
            };
            let key = format!("{}/{}", self.id, self.parts_sent);
            let request = || {
                self.client
                    .post(url.clone())
                    .header(header::CONTENT_TYPE, content_type)
                    .header("idempotency-key", &key)
                    .body(part.body.bytes().clone())
            };
            match self.repeat(request, Some(progress)).await {
                Ok(reply) => progress.count(reply, &part),
                Err((status, refusal)) => {
                    if status == Some(StatusCode::PAYLOAD_TOO_LARGE)
                        && let Ok(pieces) = part.split()
                        && pieces.len() > 1
                    {
                        waiting.extend(pieces.into_iter().rev());
                    } else {
                        return Err(exit::answered(status, progress.locate(&refusal, &part)));
                    }
                }
            }
        }
        Ok(())
    }

    fn url_for(&self, part: &Part, constants: &Constants) -> Result<Url, Failure> {
        let mut url = self.route(Some("rows"))?;
        let options = part.body.options().pairs();
        // Inferred options depend on the table too, so a repeated load may infer others. Naming them
        // lets them differ under the same idempotency key.
        let mut inferred: Vec<_> = options.iter().map(|(name, _)| *name).collect();
        for (given, value) in self.flags.read_options() {
            inferred.retain(|name| *name != given || value.is_none());
        }
        let mut query = vec![
            ("op", self.flags.op.clone()),
            ("on_error", self.flags.on_error.clone()),
        ];
        query.extend(options);
        if !inferred.is_empty() {
            query.push(("inferred", inferred.join(",")));
        }
        if !constants.is_empty() {
            query.push(("constants", constants.to_string()));
        }
        url.query_pairs_mut().extend_pairs(query);
        Ok(url)
    }

    async fn repeat<T: DeserializeOwned>(
        &self,
        request: impl Fn() -> RequestBuilder,
        progress: Option<&Progress>,
    ) -> Answer<T> {
        let (mut failing_since, mut backoff) = (None, Backoff::up_to(MAX_RETRY_WAIT));
        loop {
            let answer = self.call(request()).await;
            let Err((status, refusal)) = &answer else {
                return answer;
            };
            let is_transient = status.is_none_or(|status| {
                status.is_server_error() || [408, 429].contains(&status.as_u16())
            });
            let is_first = failing_since.is_none();
            if !is_transient
                || failing_since.get_or_insert_with(Instant::now).elapsed() >= self.flags.retry_for
            {
                return answer;
            }
            let is_news = is_first && *status != Some(StatusCode::TOO_MANY_REQUESTS);
            if is_news && let Some(progress) = progress {
                progress.note(&format!("trying again: {}", refusal.message));
            }
            tokio::time::sleep(backoff.failed()).await;
        }
    }

    async fn call<T: DeserializeOwned>(&self, request: RequestBuilder) -> Answer<T> {
        #[derive(Deserialize)]
        struct Refused {
            error: ServerError,
        }
        let failed = |status, message| {
            let error = ServerError {
                message,
                ..ServerError::default()
            };
            (status, Box::new(error))
        };
        let silence = |error| failed(None, self.flags.server.silence(&error));
        let response = request.send().await.map_err(silence)?;
        let (status, body) = (response.status(), response.bytes().await.map_err(silence)?);
        let foreign = |_| {
            // A 404 from another program must not pass for a missing table.
            let known = Some(status).filter(|status| *status != StatusCode::NOT_FOUND);
            failed(known, self.flags.server.foreign(status))
        };
        if status.is_success() {
            return serde_json::from_slice(&body).map_err(foreign);
        }
        let Refused { error } = serde_json::from_slice(&body).map_err(foreign)?;
        Err((Some(status), error.into()))
    }

    fn route(&self, action: Option<&str>) -> Result<Url, Failure> {
        let mut segments = vec!["tables", self.flags.table.as_str()];
        segments.extend(action);
        self.flags.server.route(&segments)
    }

    fn announce(&self, action: &str, definition: &Definition) {
        eprintln!("{action} table `{}`:", self.flags.table);
        for column in &definition.columns {
            let mut line = format!("  {} {}", column.name, column.type_name);
            if let Some(held) = &column.canonical {
                line += &format!(" (each {held} in one spelling)");
            }
            eprintln!("{}", printable(&line));
        }
    }
}
