//! The clients of a run. They write and read, and hold every answer to the model.

pub(crate) mod reads;
pub(crate) mod writes;

use std::sync::Arc;
use std::time::Duration;

use memwal_ingest::Error;
use memwal_query::{Limits, Queries, Runner};
use memwal_table::Error as TableError;
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::Outcome;
use crate::deployment::{Deployment, Server};
use crate::model::Model;
use crate::process::Life;
use crate::shape::Shape;
use crate::world::World;

const QUERY_LIMITS: Limits = Limits {
    time: Duration::from_secs(3600),
    memory_bytes: 64 << 20,
    spill_bytes: 0,
};

pub(crate) struct Clients {
    pub(crate) world: Arc<World>,
    pub(crate) deployment: Arc<Deployment>,
    pub(crate) model: Mutex<Model>,
    queries: Queries,
}

impl Clients {
    /// Their deployment has no server yet.
    pub(crate) fn new(world: &Arc<World>, shape: Shape) -> Outcome<Arc<Self>> {
        let runner = Runner::new(QUERY_LIMITS.time)?;
        Ok(Arc::new(Self {
            world: world.clone(),
            queries: Queries::new(&runner, QUERY_LIMITS, &shape.memory())?,
            deployment: Deployment::new(world, shape)?,
            model: Mutex::default(),
        }))
    }

    /// Waits for an answer until the server is dead or replaced. The request itself goes on.
    pub(crate) async fn ask<T: Send + 'static>(
        self: &Arc<Self>,
        server: &Server,
        request: impl Future<Output = memwal_ingest::Result<T>> + Send + 'static,
    ) -> Option<T> {
        let (this, name) = (self.clone(), server.process.name.clone());
        let answer = tokio::spawn(async move {
            request
                .await
                .inspect_err(|error| this.judge(&name, error))
                .ok()
        });
        let replaced = async {
            loop {
                sleep(Duration::from_millis(500)).await;
                if self.deployment.is_replaced(server) {
                    break;
                }
            }
        };
        tokio::select! {
            biased;
            answer = answer => answer.ok().flatten(),
            () = server.process.until(Life::Dead) => None,
            () = replaced => None,
        }
    }

    /// No fault damages a file and no request is wrong, so a table must never say so.
    pub(crate) fn judge(&self, who: &str, error: &Error) {
        self.world.note(who, format_args!("answers: {error}"));
        if let Error::Table(TableError::Damaged(_) | TableError::Invalid(_))
        | Error::Decode(_)
        | Error::KeyReused = error
            && !error.to_string().contains("a background task crashed")
        {
            self.world
                .require(Err(format!("{who} answers: {error}").into()));
        }
    }
}
