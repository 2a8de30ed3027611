import uuid

import pytest

pytest.register_assert_rewrite("support")

from support.disk import Disk, compile_shim  # noqa: E402
from support.kafka import Broker  # noqa: E402
from support.provider import Provider  # noqa: E402
from support.registry import Registry  # noqa: E402
from support.server import servers  # noqa: E402
from support.waiting import started  # noqa: E402


@pytest.fixture
def location(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def new_server(location, tmp_path):
    """Makes servers that are not started yet. By default they share one data directory."""
    with servers(location, tmp_path) as make:
        yield make


@pytest.fixture
def serve(new_server):
    return lambda *flags, **options: new_server(*flags, **options).start()


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture(scope="session")
def shim(tmp_path_factory):
    return compile_shim(tmp_path_factory.mktemp("shim"))


@pytest.fixture
def disk(shim, tmp_path):
    return Disk(shim, tmp_path / "disk")


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    with started(Broker(tmp_path_factory.mktemp("kafka"))) as broker:
        yield broker


@pytest.fixture
def registry():
    with Registry() as registry:
        yield registry
        registry.shutdown()


@pytest.fixture
def provider():
    with Provider() as provider:
        yield provider
        provider.shutdown()


@pytest.fixture
def table():
    """A name that no other test has used, in a shared database or server."""
    return f"table_{uuid.uuid4().hex[:8]}"


@pytest.fixture
def mirror(serve, connect, tmp_path):
    """Starts a server for each connector of the module's `connect`, and lets them catch up."""

    def start(*tables, into="t", settings=""):
        connect.flush()
        servers = [
            serve(
                config=settings + connect.source(p, tables, into, 'on_truncate = "apply"'),
                data=tmp_path / p,
            )
            for p in connect.prefixes
        ]
        connect.catch_up(servers, *tables)
        return servers

    return start
