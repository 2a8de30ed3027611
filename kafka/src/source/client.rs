//! Creating librdkafka's clients, and answering their callbacks.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use rdkafka::client::OAuthToken;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientConfig, ClientContext};

use super::msk::MskSigner;
use crate::config::Settings;
use crate::config::secrets::Secrets;

pub(crate) struct Callbacks {
    secrets: Secrets,
    msk: Option<Arc<MskSigner>>,
    /// The latest client error, which says more than the timeout that it leads to.
    latest: Mutex<Option<(Weight, String)>>,
    was_called: AtomicBool,
}

/// Ranks client errors, so that the disconnect after an authentication or TLS failure does not hide it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Weight {
    Symptom,
    Refusal,
}

impl Callbacks {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            secrets: settings.secrets.clone(),
            msk: settings.msk.clone(),
            latest: Mutex::default(),
            was_called: AtomicBool::new(false),
        }
    }

    /// Explains the failure of a request by the latest client error. A success clears that error.
    pub(crate) fn explain<T>(&self, answer: Result<T, String>) -> Result<T, String> {
        let mut latest = self.latest.lock();
        if answer.is_ok() {
            *latest = None;
        }
        answer.map_err(|failure| {
            let Some((weight, reason)) = &mut *latest else {
                return self.secrets.redact(failure);
            };
            // The error has been reported, so any later one may replace it.
            *weight = Weight::Symptom;
            reason.clone()
        })
    }
}

impl ClientContext for Callbacks {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    /// librdkafka gets OIDC tokens by itself, and asks only for others.
    fn generate_oauth_token(
        &self,
        _: Option<&str>,
    ) -> Result<OAuthToken, Box<dyn std::error::Error>> {
        self.was_called.store(true, Relaxed);
        let advice = "OAUTHBEARER needs `sasl.oauthbearer.method = \"oidc\"`, or `msk_region`";
        self.msk.as_ref().ok_or(advice)?.token()
    }

    fn log(&self, _: RDKafkaLogLevel, facility: &str, message: &str) {
        self.was_called.store(true, Relaxed);
        tracing::debug!(facility, "{}", self.secrets.redact(message));
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let weight = match error.rdkafka_error_code() {
            Some(RDKafkaErrorCode::AllBrokersDown) => return,
            Some(RDKafkaErrorCode::Authentication | RDKafkaErrorCode::SSL) => Weight::Refusal,
            _ => Weight::Symptom,
        };
        let mut latest = self.latest.lock();
        if latest.as_ref().is_none_or(|(held, _)| *held <= weight) {
            *latest = Some((weight, self.secrets.redact(reason)));
        }
    }
}

impl ConsumerContext for Callbacks {}

/// Serves the queued logs, errors and requests for a token, of a client that has no partitions. It blocks.
pub(crate) fn serve_callbacks(client: &BaseConsumer<Callbacks>) {
    // A poll that serves a callback returns `None`, as an empty queue does, so `was_called` tells them apart.
    while client.poll(Duration::ZERO).is_some() || client.context().was_called.swap(false, Relaxed)
    {
    }
}

pub(crate) fn create_consumer<C: ConsumerContext>(
    config: &ClientConfig,
    context: C,
    secrets: &Secrets,
) -> Result<BaseConsumer<C>, String> {
    config
        .create_with_context(context)
        .map_err(|error| explain(error, secrets))
}

/// Describes an error without secrets. `rdkafka`'s own message for a bad property quotes its value.
pub(crate) fn explain(error: KafkaError, secrets: &Secrets) -> String {
    match error {
        KafkaError::ClientConfig(_, problem, key, _) => {
            secrets.redact(format!("property `{key}`: {problem}"))
        }
        other => secrets.redact(other),
    }
}
