"""A second server on the same data takes every table, and the first takes nothing back."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from support.pausing import frozen
from support.server import columns, error, ok, shard_id
from support.waiting import eventually
from support.workload import Workload

PLAIN = {"columns": columns(id="int64", v="string"), "key": ["id"]}
ROW = {"id": -1, "v": "late"}


def assert_moved(response):
    assert error(response, 503)["code"] == "moved"


def shard_manifests(server):
    found = set(server.path().glob("_mem_wal/*/manifest/*.binpb"))
    assert found
    return found


def test_a_takeover_under_load_loses_nothing_and_is_final(serve):
    first = serve()
    first.create(shards=4, freshness="200ms")
    workload = Workload(seed=1)
    workload.start(first)
    eventually(lambda: workload.acknowledged() >= 20)
    second = serve()
    eventually(lambda: all(client.refusal for client in workload.clients))
    workload.stop()
    assert {json.loads(client.refusal)["error"]["code"] for client in workload.clients} == {"moved"}
    workload.check(second.rows())

    # While the second stands still, a new manifest could only be the first's.
    with frozen(second):
        before = shard_manifests(first)
        eventually(lambda: first.call("GET", "tables/t/rows/1").status_code == 503)
        assert_moved(first.call("GET", "tables/t/rows/1"))
        assert_moved(first.post(ROW))
        assert_moved(first.call("POST", "sql", json={"sql": "SELECT * FROM t"}))
        assert_moved(first.call("POST", "tables/t/sync"))
        assert first.terminate() == 0
        assert shard_manifests(first) == before

    workload.start(second)
    eventually(lambda: workload.acknowledged() >= 20)
    workload.stop()
    workload.check(second.rows())
    second.dataset().validate()


@pytest.fixture
def pair(serve):
    """The first server was idle when it was replaced, and has not been asked anything since."""
    first = serve()
    first.create()
    first.upsert({1: "first"})
    second = serve()
    second.create("later")
    second.upsert({1: "second"}, "later")
    return first, second


def assert_undisturbed(second):
    assert sorted(path.stem for path in second.data.glob("*.lance")) == ["later", "t"]
    for table, value in {"t": "first", "later": "second"}.items():
        second.upsert({2: "after"}, table)
        assert second.rows(table) == {1: value, 2: "after"}


REQUESTS = {
    "write": ("POST", "tables/t/rows", ROW),
    "sql": ("POST", "sql", {"sql": "SELECT * FROM t"}),
    "sync": ("POST", "tables/t/sync", None),
    "define_new": ("PUT", "tables/new", PLAIN),
    "define_the_seconds": ("PUT", "tables/later", PLAIN),
    "create_by_rows": ("POST", "tables/new/rows?key=id", ROW),
    "create_the_seconds_by_rows": ("POST", "tables/later/rows?key=id", ROW),
    "drop": ("DELETE", "tables/t", None),
    "resume": ("POST", "tables/t/resume", None),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_replaced_server_refuses_its_very_next_request(pair, name):
    first, second = pair
    method, path, body = REQUESTS[name]
    assert_moved(first.call(method, path, json=body))
    assert_undisturbed(second)


@pytest.mark.parametrize("action", ["sync", "optimize"])
def test_a_replaced_server_with_nothing_to_flush_names_no_version(serve, action):
    first = serve()
    first.create(freshness="1h")
    first.upsert({1: "first"})
    first.sync()
    second = serve()
    second.upsert({1: "second"})
    assert_moved(first.call("POST", f"tables/t/{action}"))
    assert second.rows() == {1: "second"}


READS = {
    "get": ("GET", "/api/v1/tables/t/rows/1", None),
    "lookup": ("POST", "/api/v1/tables/t/lookup", {"keys": [{"id": 1}]}),
    "sql": ("POST", "/api/v1/sql", {"sql": "SELECT v FROM t WHERE id = 1"}),
    "lancedb": ("POST", "/v1/table/t/count_rows", {"predicate": "id = 1 AND v = 'old'"}),
}


@pytest.mark.parametrize("name", READS)
def test_a_replaced_server_never_answers_from_before_an_acknowledged_write(serve, name):
    method, path, body = READS[name]
    first = serve()
    first.create(freshness="1h")
    # A server that looked for its successor only now and then could be lucky in one round.
    for _ in range(3):
        first.upsert({1: "old"})
        ok(first.request(method, path, json=body))
        second = serve()
        second.upsert({1: "new"})
        ok(first.request(method, path, json=body), 503)
        assert second.lookup([1]) == [{"id": 1, "v": "new"}]
        first.kill()
        first = second


def test_a_replaced_server_calls_no_row_stale(serve):
    first = serve()
    first.create(columns=columns(id="int64", v="string", n="int64"), sequence="n", freshness="1h")
    first.write({"id": 1, "n": 9, "v": "old"})
    second = serve()
    # A delete without a sequence lets any sequence in again.
    second.delete([1])
    row = {"id": 1, "n": 1, "v": "new"}
    assert_moved(first.post(row))
    assert second.write(row)["accepted"] == 1
    assert second.rows() == {1: "new"}


def test_an_entry_of_another_table_is_never_replayed(server):
    def log_of(table):
        return server.path(table) / "_mem_wal" / shard_id(0) / "wal"

    for table in ("t", "u"):
        server.create(table, freshness="1h")
        server.upsert({1: table}, table)
    before = set(log_of("u").iterdir())
    server.upsert({1: "foreign"}, "u")
    server.kill()
    [entry] = set(log_of("u").iterdir()) - before
    shutil.copy(entry, log_of("t"))
    refusal = error(server.start().call("GET", "tables/t/rows/1"), 503)
    assert "belongs to another table" in refusal["message"]
    assert server.rows("u") == {1: "foreign"}


def test_a_replaced_server_stops_being_ready(pair):
    def readiness(server):
        return requests.get(f"{server.url}/readyz", timeout=60).status_code

    first, second = pair
    eventually(lambda: readiness(first) == 503)
    assert readiness(second) == 200
    assert_undisturbed(second)


@pytest.mark.parametrize("outage", ["full", "down"])
def test_a_table_that_the_first_could_not_open_stays_with_the_second(serve, disk, outage):
    first = serve(env=disk.env)
    first.create()
    first.upsert({1: "first"})
    first.kill()
    with disk.during(outage, "/t.lance/"):
        error(first.start().post(ROW), 503)
        second = serve()
        second.upsert({2: "second"})
    eventually(lambda: error(first.post(ROW), 503)["code"] == "moved")
    second.upsert({3: "after"})
    assert second.rows() == {1: "first", 2: "second", 3: "after"}


def test_of_two_servers_that_start_together_exactly_one_serves(server, new_server):
    server.create(shards=8)
    server.kill()
    model = {}
    for attempt in range(5):
        rivals = [new_server(), new_server()]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda rival: rival.start(), rivals))
        # These keys reach every shard.
        values = dict.fromkeys(range(attempt * 100, attempt * 100 + 100), "won")
        rows = [{"id": key, "v": value} for key, value in values.items()]

        def sole_writer(rivals=rivals, rows=rows):
            writers = [rival for rival in rivals if rival.post(rows).status_code == 200]
            assert len(writers) < 2
            return writers

        [winner] = eventually(sole_writer)
        [loser] = [rival for rival in rivals if rival is not winner]
        assert_moved(loser.post(ROW))
        winner.write(rows)
        model |= values
        assert winner.rows() == model
        for rival in rivals:
            rival.kill()
