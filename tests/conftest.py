import pytest

pytest.register_assert_rewrite("support")

from support.disk import Disk, compile_shim  # noqa: E402
from support.kafka import Broker  # noqa: E402
from support.registry import Registry  # noqa: E402
from support.server import Server  # noqa: E402


@pytest.fixture
def new_server(tmp_path):
    """Makes servers that are not started yet. By default they share one data directory."""
    servers = []

    def make(*flags, data=tmp_path / "data", **options):
        servers.append(Server(data, *flags, **options))
        return servers[-1]

    yield make
    for server in servers:
        server.kill()
    logs = "".join(server.log for server in servers if server.process)
    print(logs[-1500:])
    assert "panicked" not in logs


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
    broker = Broker(tmp_path_factory.mktemp("kafka"))
    try:
        broker.start()
        yield broker
    finally:
        broker.stop()


@pytest.fixture
def registry():
    with Registry() as registry:
        yield registry
        registry.shutdown()
