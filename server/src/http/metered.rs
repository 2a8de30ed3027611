//! A socket whose buffers count against the memory budget.
//!
//! The HTTP server's buffer grows with the reads that fill it, and never shrinks. So a socket gives small
//! pieces, unless the pool's share has room for the buffers of large ones.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use memwal_memory::{Charge, Pool};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf, Take};
use tokio::net::TcpStream;

/// Just under the size at which the buffer would double.
const NARROW_READ_BYTES: u64 = (16 << 10) - 1;
/// The buffer, the request's state, and the start of a body that waits for memory.
pub(super) const NARROW_BYTES: usize = 64 << 10;
const WIDE_BYTES: usize = 192 << 10;

pub(super) struct Metered {
    socket: Take<TcpStream>,
    memory: Charge,
}

impl Metered {
    pub(super) fn new(socket: TcpStream, pool: &Pool) -> Self {
        Self {
            socket: socket.take(0),
            memory: pool.charge(NARROW_BYTES),
        }
    }

    fn writer(self: Pin<&mut Self>) -> Pin<&mut TcpStream> {
        Pin::new(self.get_mut().socket.get_mut())
    }
}

impl AsyncRead for Metered {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { socket, memory } = self.get_mut();
        socket.set_limit(match memory.bytes() {
            NARROW_BYTES => NARROW_READ_BYTES,
            _ => u64::MAX,
        });
        ready!(Pin::new(&mut *socket).poll_read(context, buffer))?;
        if socket.limit() == 0 && memory.pool().used_bytes() < memory.pool().share_bytes() {
            memory.set(WIDE_BYTES);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Metered {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.writer().poll_write(context, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.writer().poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer().poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.writer().poll_shutdown(context)
    }
}
