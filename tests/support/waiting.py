import contextlib
import socket
import time


def eventually(condition, seconds=60):
    """Waits until `condition` returns something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return result


def free_ports(count):
    """Each is left in TIME_WAIT. A server can bind it, but for a minute nobody is given it."""
    ports = []
    for _ in range(count):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            ports.append(listener.getsockname()[1])
            with socket.create_connection(listener.getsockname()):
                listener.accept()[0].close()
    return ports


@contextlib.contextmanager
def started(service):
    """Stops the service also if it never became ready."""
    try:
        service.start()
        yield service
    finally:
        service.stop()
