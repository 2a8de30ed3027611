//! Working with a merger in another process, through storage alone.
//!
//! A merge needs no request: the merger watches the shards' manifests. A request to optimize is a
//! file `<id>.ask`, and one to purge `<id>.purge`. The merger rewrites `<id>.busy` while it works, and answers in `<id>.done`.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use futures::future::try_join_all;
use memwal_storage::ChangeNotifications;
use memwal_table::{Error, Result, Table};
use object_store::path::Path;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use crate::{Maintainer, Request};

const DIR: &str = "_memwal_requests";
const REQUESTS: [Request; 2] = [Request::Optimize, Request::Purge { is_shared: true }];
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const FIRST_HEARTBEAT: Duration = Duration::from_secs(2);
const HEARTBEAT: Duration = Duration::from_secs(10);
/// A merger that shows no sign of life for this long is taken to be absent.
const MAX_SILENCE: Duration = Duration::from_secs(60);
/// Request files this old are abandoned, and are deleted.
const MAX_AGE: Duration = Duration::from_secs(24 * 3600);

/// What `<id>.done` holds after a failure. After a success it is empty.
#[derive(Deserialize, Serialize)]
enum Failure {
    Conflict(String),
    Other(String),
}

/// Sleeps between polls of storage, and fails once the sign of progress is unchanged for [`MAX_SILENCE`].
pub(crate) struct ProgressTimeout<Sign> {
    last: Option<(Sign, Instant)>,
}

impl<Sign: PartialEq> ProgressTimeout<Sign> {
    pub(crate) fn new() -> Self {
        Self { last: None }
    }

    pub(crate) async fn wait(&mut self, table: &Table, sign: Sign) -> Result<()> {
        match &self.last {
            Some((last, since)) if *last == sign => {
                if since.elapsed() > MAX_SILENCE {
                    return Err(Error::Storage(format!(
                        "no merger has worked on it for {} seconds; see that one is running, and read its log",
                        MAX_SILENCE.as_secs()
                    ).into()));
                }
            }
            _ => self.last = Some((sign, Instant::now())),
        }
        sleep(POLL_INTERVAL).await;
        table.check_running()
    }
}

impl Request {
    fn extension(self) -> &'static str {
        match self {
            Self::Optimize => "ask",
            Self::Purge { .. } => "purge",
        }
    }
}

/// Like [`Maintainer::request`], for a table that another process maintains.
pub async fn request_elsewhere(table: &Table, request: Request) -> Result<()> {
    let (storage, id) = (table.storage(), Uuid::new_v4().to_string());
    let [ask, busy, done] =
        [request.extension(), "busy", "done"].map(|kind| file(table, &id, kind));
    let answer = async {
        storage.write(&ask, Vec::new()).await?;
        ChangeNotifications::new(storage).post().await?;
        let mut timeout = ProgressTimeout::new();
        loop {
            match storage.read(&done).await? {
                Some(failure) if failure.is_empty() => return table.refresh().await.map(drop),
                Some(failure) => {
                    return Err(
                        match serde_json::from_slice(&failure).map_err(std::io::Error::from)? {
                            Failure::Conflict(problem) => Error::Conflict(problem),
                            Failure::Other(problem) => {
                                Error::Storage(format!("the merger says: {problem}").into())
                            }
                        },
                    );
                }
                None => timeout.wait(table, storage.read(&busy).await?).await?,
            }
        }
    };
    let outcome = answer.await;
    // If this fails, the merger deletes the files once they are old.
    drop(storage.delete([ask, busy, done]).await);
    outcome
}

impl Maintainer {
    /// Carries out what [`request_elsewhere`] has asked for so far.
    pub async fn answer_requests(&self) -> Result<()> {
        let files = recent_files(&self.table).await?;
        for request in REQUESTS {
            let open = unanswered(&files, request);
            if !open.is_empty() {
                self.answer(request, &open).await?;
            }
        }
        Ok(())
    }

    async fn answer(&self, request: Request, ids: &HashSet<String>) -> Result<()> {
        let table = &self.table;
        // Requests that come meanwhile get the heartbeat too, since they wait for this one.
        let beat = async || {
            let files = recent_files(table).await?;
            let waiting = REQUESTS
                .into_iter()
                .flat_map(|request| unanswered(&files, request))
                .collect();
            tell(table, &waiting, "busy", &Uuid::new_v4().to_string()).await
        };
        let beats = async {
            // The request may already have waited for most of `MAX_SILENCE`.
            let mut pause = FIRST_HEARTBEAT;
            loop {
                sleep(pause).await;
                drop(beat().await);
                pause = HEARTBEAT;
            }
        };
        let outcome = tokio::select! {
            outcome = self.request(request) => outcome,
            never = beats => never,
        };
        // If the table has moved, its next merger answers.
        table.check_running()?;
        let answer = match outcome {
            Ok(()) => String::new(),
            Err(Error::Conflict(problem)) => json!(Failure::Conflict(problem)).to_string(),
            Err(error) => json!(Failure::Other(error.to_string())).to_string(),
        };
        tell(table, ids, "done", &answer).await
    }
}

/// Also deletes those that are abandoned.
async fn recent_files(table: &Table) -> Result<Vec<Path>> {
    let (mut old, mut recent) = (Vec::new(), Vec::new());
    for file in table.storage().list(&table.dir().clone().join(DIR)).await? {
        match SystemTime::from(file.last_modified).elapsed() {
            Ok(age) if age > MAX_AGE => old.push(file.location),
            _ => recent.push(file.location),
        }
    }
    table.storage().delete(old).await?;
    Ok(recent)
}

/// The ids of the requests of this kind that have no answer.
fn unanswered(files: &[Path], request: Request) -> HashSet<String> {
    let ids = |extension: &str| -> HashSet<_> {
        let id = |file: &Path| {
            Some(
                file.filename()?
                    .strip_suffix(extension)?
                    .strip_suffix('.')?
                    .to_owned(),
            )
        };
        files.iter().filter_map(id).collect()
    };
    &ids(request.extension()) - &ids("done")
}

async fn tell(table: &Table, ids: &HashSet<String>, kind: &str, text: &str) -> Result<()> {
    let paths: Vec<_> = ids.iter().map(|id| file(table, id, kind)).collect();
    let writes: Vec<_> = paths
        .iter()
        .map(|path| table.storage().write(path, text.into()))
        .collect();
    Ok(try_join_all(writes).await.map(drop)?)
}

fn file(table: &Table, id: &str, kind: &str) -> Path {
    table.dir().clone().join(DIR).join(format!("{id}.{kind}"))
}
