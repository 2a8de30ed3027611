//! Keeps the token for the Kubernetes API server fresh.
//!
//! A task of its own reads it, so that a slow plugin never holds up the renewal of a Lease.

use std::sync::Arc;
use std::time::Duration;

use reqwest::RequestBuilder;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::kubeconfig::Context;
use crate::Failure;

/// A pod's token is replaced minutes before it expires.
const MAX_AGE: Duration = Duration::from_secs(60);
const MIN_AGE: Duration = Duration::from_secs(1);

pub(super) struct Token {
    /// `None` if the user signs in with a certificate alone.
    current: watch::Receiver<Option<String>>,
    refused: Arc<Notify>,
}

impl Token {
    pub(super) async fn new(context: Context) -> Result<Self, Failure> {
        let (sender, current) = watch::channel(context.token().await?);
        let refused = Arc::new(Notify::new());
        tokio::spawn(keep_fresh(context, sender, refused.clone()));
        Ok(Self { current, refused })
    }

    pub(super) fn sign(&self, request: RequestBuilder) -> RequestBuilder {
        match &*self.current.borrow() {
            Some(token) => request.bearer_auth(token),
            None => request,
        }
    }

    /// Has the token read again at once.
    pub(super) fn mark_refused(&self) {
        self.refused.notify_one();
    }
}

async fn keep_fresh(context: Context, sender: watch::Sender<Option<String>>, refused: Arc<Notify>) {
    while !sender.is_closed() {
        sleep(MIN_AGE).await;
        timeout(MAX_AGE, refused.notified()).await.ok();
        match context.token().await {
            Ok(token) => drop(sender.send_replace(token)),
            Err(error) => tracing::warn!("cannot renew the token for Kubernetes: {error}"),
        }
    }
}
