//! Accepts connections, and counts their buffers in the memory budget.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::response::Response;
use axum::serve::Listener;
use hyper::Request;
use hyper::body::{Body, Incoming};
use hyper::server::conn::http1;
use hyper::service::Service;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::{TowerToHyperService, TowerToHyperServiceFuture};
use memwal_ingest::Reservation;
use memwal_memory::{Charge, Pool};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// The pool's ceiling decides how many are accepted, within these bounds. Further clients wait until one leaves.
const MIN_CONNECTIONS: usize = 1024;
const MAX_CONNECTIONS: usize = 4096;
/// What a connection takes while its requests are small.
const LIGHT_BYTES: usize = 32 << 10;
/// A larger body makes its buffer grow for good, and a second one is in use while the first is copied.
const HEAVY_BYTES: usize = 2 * BUFFER_BYTES;
/// It also limits a request's line and headers.
const BUFFER_BYTES: usize = 64 << 10;
/// How long a connection may be idle, or take over a handshake or a request's headers.
const MAX_HEADER_TIME: Duration = Duration::from_secs(30);

/// The router, with the memory of one connection.
struct Counted {
    router: TowerToHyperService<Router>,
    memory: Mutex<Charge>,
}

impl Service<Request<Incoming>> for Counted {
    type Response = Response;
    type Error = Infallible;
    type Future = TowerToHyperServiceFuture<Router, Request<Incoming>>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let length = request.body().size_hint().upper();
        if length.is_none_or(|length| length > Reservation::FREE_BYTES as u64) {
            self.memory.lock().set(HEAVY_BYTES);
        }
        self.router.call(request)
    }
}

/// Returns once `closing` is cancelled and the requests under way are answered.
pub(crate) async fn serve(
    mut listener: TcpListener,
    tls: Option<TlsAcceptor>,
    router: Router,
    memory: Pool,
    closing: CancellationToken,
) {
    let affordable = memory.ceiling_bytes() / HEAVY_BYTES;
    let slots = Arc::new(Semaphore::new(
        affordable.clamp(MIN_CONNECTIONS, MAX_CONNECTIONS),
    ));
    let connections = TaskTracker::new();
    let accept = async {
        while let Ok(slot) = slots.clone().acquire_owned().await {
            let (socket, _) = Listener::accept(&mut listener).await;
            let service = Counted {
                router: TowerToHyperService::new(router.clone()),
                memory: memory.charge(LIGHT_BYTES).into(),
            };
            let conversation = greet(socket, tls.clone(), service, closing.clone());
            connections.spawn(async move {
                conversation.await;
                drop(slot);
            });
        }
    };
    closing.run_until_cancelled(accept).await;
    drop(listener);
    connections.close();
    connections.wait().await;
}

async fn greet(
    socket: TcpStream,
    tls: Option<TlsAcceptor>,
    service: Counted,
    closing: CancellationToken,
) {
    socket.set_nodelay(true).ok();
    let Some(tls) = tls else {
        return converse(socket, service, closing).await;
    };
    let handshake = timeout(MAX_HEADER_TIME, tls.accept(socket));
    match Box::pin(closing.run_until_cancelled(handshake)).await {
        Some(Ok(Ok(stream))) => Box::pin(converse(stream, service, closing)).await,
        Some(Ok(Err(error))) => tracing::debug!(%error, "a TLS handshake failed"),
        _ => {}
    }
}

async fn converse(
    socket: impl AsyncRead + AsyncWrite + Unpin + 'static,
    service: Counted,
    closing: CancellationToken,
) {
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(MAX_HEADER_TIME)
        .max_buf_size(BUFFER_BYTES);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(socket), service));
    let outcome = match closing.run_until_cancelled(connection.as_mut()).await {
        Some(outcome) => outcome,
        None => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if let Err(error) = outcome {
        tracing::debug!(%error, "a connection failed");
    }
}
