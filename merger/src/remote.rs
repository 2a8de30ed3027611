//! Working with a merger in another process, through storage alone.
//!
//! A merge needs no request: the merger watches the shards' manifests. A request to optimize is a
//! file `<id>.ask`, and one to purge `<id>.purge`. The merger rewrites `<id>.busy` while it works, and answers in `<id>.done`.

use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use futures::future::try_join_all;
use memwal_storage::ChangeNotifications;
use memwal_table::{Error, Result, Table};
use object_store::ObjectMeta;
use object_store::path::Path;
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use crate::{Maintainer, Request};

const DIR: &str = "_memwal_requests";
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const HEARTBEAT: Duration = Duration::from_secs(10);
/// A merger that shows no sign of life for this long is taken to be absent.
const MAX_SILENCE: Duration = Duration::from_secs(60);
/// Request files this old are abandoned, and are deleted.
const MAX_AGE: Duration = Duration::from_secs(24 * 3600);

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
                    return Err(Error::Storage((&*String::from_utf8_lossy(&failure)).into()));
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
        let (table, storage) = (&self.table, self.table.storage());
        let files = storage.list(&table.dir().clone().join(DIR)).await?;
        let is_old = |file: &&ObjectMeta| {
            let age = SystemTime::from(file.last_modified).elapsed();
            age.is_ok_and(|age| age > MAX_AGE)
        };
        let old_files = files.iter().filter(is_old);
        let old_paths: Vec<_> = old_files.map(|file| file.location.clone()).collect();
        storage.delete(old_paths).await?;

        let ids = |extension: &str| -> HashSet<_> {
            let recent = files.iter().filter(|file| !is_old(file));
            recent
                .filter_map(|file| {
                    file.location
                        .filename()?
                        .strip_suffix(extension)?
                        .strip_suffix('.')
                })
                .collect()
        };
        for request in [Request::Optimize, Request::Purge { is_shared: true }] {
            let open = &ids(request.extension()) - &ids("done");
            if !open.is_empty() {
                self.answer(request, &open).await?;
            }
        }
        Ok(())
    }

    async fn answer(&self, request: Request, open: &HashSet<&str>) -> Result<()> {
        let (table, storage) = (&self.table, self.table.storage());
        let tell = async |kind, text: String| {
            let paths: Vec<_> = open.iter().map(|id| file(table, id, kind)).collect();
            let writes: Vec<_> = paths
                .iter()
                .map(|path| storage.write(path, text.clone().into()))
                .collect();
            try_join_all(writes).await.map(drop)
        };
        let beat = async {
            loop {
                sleep(HEARTBEAT).await;
                drop(tell("busy", Uuid::new_v4().to_string()).await);
            }
        };
        let outcome = tokio::select! {
            outcome = self.request(request) => outcome,
            never = beat => never,
        };
        // If the table has moved, its next merger answers.
        table.check_running()?;
        let answer = match outcome {
            Ok(()) => String::new(),
            Err(error) => format!("the merger says: {error}"),
        };
        Ok(tell("done", answer).await?)
    }
}

fn file(table: &Table, id: &str, kind: &str) -> Path {
    table.dir().clone().join(DIR).join(format!("{id}.{kind}"))
}
