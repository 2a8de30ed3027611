"""Each example, copied out of the checkout, prints what its README shows."""

import os
import select
import shutil
import subprocess
import sys

import pytest
import requests

from support.debezium import Connect, Postgres
from support.markdown import ROOT, blocks
from support.waiting import eventually, started

TOKEN = "a-token-for-the-examples"
MODEL_SERVER = "model.py"


class EmptyConnect(Connect):
    """A worker with no connector, since the example registers its own."""

    def start(self):
        self.prefixes, self.url = (), f"http://127.0.0.1:{self.port}"
        super().start()
        eventually(self.answers, 240)

    def answers(self):
        self.check()
        try:
            return requests.get(f"{self.url}/health", timeout=30).ok
        except requests.ConnectionError:
            return False


@pytest.fixture
def run_example(serve, tmp_path):
    """Runs an example against a server of its own, which asks for a token."""

    def run(name, *arguments, **variables):
        folder = shutil.copytree(ROOT / "examples" / name, tmp_path / name)
        variables["MEMWAL_TOKEN"] = TOKEN
        server = serve(config=(folder / "memwal.toml").read_text(), env=variables)
        [script] = set(folder.glob("*.py")) - {folder / MODEL_SERVER}
        command = [sys.executable, script.name, "--url", server.url, *arguments]
        options = {"capture_output": True, "text": True, "timeout": 600}
        result = subprocess.run(command, cwd=folder, env=os.environ | variables, **options)
        assert result.returncode == 0, result.stderr
        [shown] = [text for language, text in blocks(folder / "README.md") if language == "text"]
        assert result.stdout.strip() == shown.strip()
        return server

    return run


@pytest.fixture
def embeddings_url(tmp_path):
    """The example's model server, which prints its address once it has the model."""
    script = shutil.copy(ROOT / "examples" / "embedding-search" / MODEL_SERVER, tmp_path)
    command = [sys.executable, script, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert select.select([process.stdout], [], [], 600)[0], "the model has not loaded"
            url = process.stdout.readline().strip()
            assert url, "the model's server has exited"
            yield url
        finally:
            process.kill()


def test_a_json_topic(run_example, broker):
    run_example("kafka", "--brokers", broker.address, KAFKA_BROKERS=broker.address)


def test_postgres_cdc(run_example, broker, tmp_path):
    with (
        started(Postgres()) as postgres,
        started(EmptyConnect(tmp_path, broker, postgres)) as connect,
    ):
        database = f"postgresql://{postgres.user}@127.0.0.1:{postgres.port}/{postgres.database}"
        server = run_example(
            "postgres-cdc",
            f"--postgres={database}",
            f"--connect={connect.url}",
            KAFKA_BROKERS=broker.address,
            PGPASSWORD=postgres.password,
        ).holding(TOKEN)
        assert server.synced("customers").num_rows > 0
        postgres.execute("TRUNCATE memwal_example.customers")
        eventually(lambda: server.synced("customers").num_rows == 0)
        assert server.source()["stopped_tables"] == {}


def test_embedding_search(run_example, broker, embeddings_url):
    variables = {"KAFKA_BROKERS": broker.address, "EMBEDDINGS_URL": embeddings_url}
    run_example("embedding-search", "--brokers", broker.address, **variables)
