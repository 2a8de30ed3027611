import pytest

from support.kubernetes import ApiServer


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory):
    server = ApiServer(tmp_path_factory.mktemp("kubernetes"))
    try:
        server.start()
        yield server
    finally:
        server.stop()
