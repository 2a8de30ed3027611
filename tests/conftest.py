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
