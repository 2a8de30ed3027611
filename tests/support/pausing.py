import contextlib
import os


@contextlib.contextmanager
def frozen(server):
    """Suspends the server, and waits until all its threads have left their system calls."""
    with server.suspended():
        os.waitid(os.P_PID, server.process.pid, os.WSTOPPED)
        yield
