"""Configuration, monitoring routes and the client commands."""

import json

import pytest
import requests


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        ('memroy = "1GiB"', "line 1: unknown field `memroy`; did you mean `memory`?"),
        ("[tables.t]\nshard = 2", "did you mean `shards`?"),
        ('[tables."../t"]', "a table name"),
        ('memory = "lots"', "`memory` must be a size"),
        ('[[kafka]]\nbrokers = "127.0.0.1:1"', "`topic`"),
        ('[[kafka]]\nbrokers = "${NO_SUCH_NAME}"\ntopic = "t"', "`NO_SUCH_NAME` is not set"),
    ],
)
def test_a_bad_config_is_explained(new_server, config, advice):
    server = new_server(config=config)
    assert server.run() == 1
    assert advice in server.log


def test_flags_beat_variables_which_beat_the_file(serve):
    def budget(*flags, env=None):
        server = serve(*flags, config='memory = "32MiB"', env=env)
        return server.metrics()["memwal_memory_budget_bytes"] / 2**20

    assert budget() == 32
    assert budget(env={"MEMWAL_MEMORY": "64MiB"}) == 64
    assert budget("--memory", "128MiB", env={"MEMWAL_MEMORY": "64MiB"}) == 128


def test_a_declared_table_takes_its_columns_from_its_first_rows(serve, new_server):
    server = serve(config='[tables.t]\nkey = ["id"]\nshards = 2')
    assert server.upsert({1: "a"})["created"]["shards"] == 2
    server.upsert({1: "b"})
    assert server.rows() == {1: "b"}
    contradicting = new_server(config='[tables.t]\nkey = ["v"]')
    assert contradicting.run() == 1
    assert "[tables.t]: `key`" in contradicting.log


def test_health_readiness_and_metrics(server):
    server.create(freshness="1h")
    server.upsert({1: "a", 2: "b"})
    for route in ("healthz", "readyz"):
        assert requests.get(f"{server.url}/{route}", timeout=60).status_code == 200
    metrics = server.metrics()
    assert metrics['memwal_accepted_rows_total{table="t"}'] == 2
    assert metrics['memwal_table_rows{table="t",level="memtable"}'] == 2


def test_sync_and_status_commands(server):
    server.create()
    server.upsert({1: "a"})
    version = json.loads(server.command("sync", "t").stdout)["version"]
    assert server.dataset(version=version).count_rows() == 1
    assert server.command("status").stdout.splitlines()[1].split()[:5] == ["t", "running", *"001"]
    missing = server.command("status", "other")
    assert (missing.returncode, missing.stderr) == (1, "error: table `other`: no such table\n")
