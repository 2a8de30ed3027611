"""What a write accepts, what it refuses, and what it answers."""

import datetime
import http.client
import itertools
import socket
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from support.server import ARROW, arrow_bytes, columns, error, ok
from support.waiting import eventually

NDJSON = {"content-type": "application/x-ndjson"}


def test_every_format_writes_the_same_rows(server):
    server.create()
    assert server.write({"id": 1, "v": "a"}) == {"accepted": 1, "stale": 0, "rejected": []}
    server.write(b'{"id":2,"v":"b"}\r\n\n{"id":3,"v":"c"}', headers=NDJSON)
    server.write(pa.table({"v": ["d"], "id": [4]}))
    server.write(arrow_bytes(pa.table({"id": [5], "v": ["e"]})))
    assert server.write([])["accepted"] == 0
    assert server.rows() == {1: "a", 2: "b", 3: "c", 4: "d", 5: "e"}


def test_the_last_write_of_a_key_wins_at_every_level(server):
    server.create(shards=2)
    server.upsert({1: "base", 2: "base", 3: "base"})
    server.sync()
    server.write([{"id": 1, "v": "first"}, {"id": 1, "v": "second"}, {"id": 4, "v": "brief"}])
    server.delete([2, 3, 4, 99])
    server.upsert({3: "back"})
    assert server.rows() == {1: "second", 3: "back"}


def test_the_first_rows_create_a_table_and_later_ones_extend_it(server):
    first = {"id": 1, "at": "2025-03-04T05:06:07Z", "items": [{"sku": 1}]}
    created = server.write(first, key="id")["created"]
    types = [column["type"] for column in created["columns"]]
    assert types == ["int64", "timestamp", "list<struct<sku: int64>>"]
    server.write({"id": 2, "items": [{"sku": 2, "qty": 3}], "new": True})
    server.crash_and_restart()
    at = datetime.datetime(2025, 3, 4, 5, 6, 7, tzinfo=datetime.UTC)
    assert server.synced().to_pylist() == [
        {"id": 1, "at": at, "items": [{"sku": 1, "qty": None}], "new": None},
        {"id": 2, "at": None, "items": [{"sku": 2, "qty": 3}], "new": True},
    ]


def test_bad_input_gets_its_error_and_writes_nothing(serve):
    server = serve(config='[limits]\nrequest_size = "1MiB"')
    server.create(shards=4, evolve=False)
    good = {"id": 1, "v": "a"}
    stream = arrow_bytes(pa.table({"id": [1, 2], "v": ["a", "b"]}))
    cases = [
        (server.post(b'[{"id": 1, "v": "a"}, {'), 400, None),
        (server.post(b"\xff\xfe\x00"), 400, None),
        (server.post(stream[:-30], headers=ARROW), 400, None),
        (server.post([good, {"id": "one"}]), 422, (2, "id")),
        (server.post([good, {"id": None}]), 422, (2, "id")),
        (server.post([good, good, {"v": "b"}]), 422, (3, "id")),
        (server.post([good, {"id": 2, "w": 1}]), 422, (2, "w")),
        (server.post(pa.table({"id": [1, None], "v": ["a", "b"]})), 422, (2, "id")),
        (server.post([good | {"v": "x" * 3_000_000}]), 413, None),
        (server.call("POST", "tables/t/rows", data=iter([b" " * 600_000] * 3)), 413, None),
        (server.post(b"[" * 100_000), 413, None),
        (server.post(b"<a/>", headers={"content-type": "text/xml"}), 415, None),
        (server.post([good], op="merge"), 400, None),
        (server.post([good], onerror="skip"), 400, None),
        (server.post([good], key="v"), 409, None),
        (server.post([good], "missing"), 404, None),
        (server.post([good, {"v": "b"}], "new", key="id"), 422, (2, "id")),
        (server.post([good], "..%2Fx", key="id"), 400, None),
        (server.define("a%00b", columns=columns(id="int64")), 400, None),
        (server.call("GET", "nothing"), 404, None),
        (server.call("PATCH", "tables/t"), 405, None),
    ]
    for response, status, place in cases:
        found = error(response, status)
        assert found["code"] and found["message"]
        assert place is None or (found["row"], found["column"]) == place
    assert server.rows() == {}
    assert [path.name for path in server.data.parent.rglob("*.lance")] == ["t.lance"]


def test_skip_keeps_the_good_rows_and_lists_the_bad(server):
    server.create()
    reply = server.write([{"id": 1, "v": "a"}, {"id": 1.5}, {"id": 3, "v": "c"}], on_error="skip")
    assert reply["accepted"] == 2
    assert [(bad["row"], bad["column"]) for bad in reply["rejected"]] == [(2, "id")]
    assert server.rows() == {1: "a", 3: "c"}


NARROW = columns(id="int64", v="string", n="int32", s="struct<a: int64>")
GROWTH = {"column": {"new": 1}, "member": {"s": {"new": 1}}, "wider": {"n": 2**40}}


@pytest.mark.parametrize("growth", GROWTH)
@pytest.mark.parametrize("cause", ["bad_row", "reused_key", "incomplete_patch", "skipped_row"])
def test_rows_that_are_refused_change_no_column(server, cause, growth):
    server.create(columns=[*NARROW, {"name": "needed", "type": "int64", "nullable": False}])
    good, once = {"id": 1, "v": "a", "needed": 1}, {"idempotency-key": "k"}
    server.write(good, headers=once)
    types, row = server.types(), {"id": 2, "needed": 1} | GROWTH[growth]
    if cause == "bad_row":
        error(server.post([row, {"id": "x"}]), 422)
    elif cause == "reused_key":
        error(server.post(row, headers=once), 422)
    elif cause == "incomplete_patch":
        error(server.post({"id": 2} | GROWTH[growth], op="patch"), 422)
    else:
        assert server.write([good, row | {"id": "x"}], on_error="skip")["accepted"] == 1
    assert server.types() == types
    assert server.rows() == {1: "a"}


def test_rows_that_get_429_change_no_column(serve, disk):
    server = serve("--memory", "16MiB", env=disk.env)
    server.create(columns=NARROW, freshness="1h")
    types, keys = server.types(), itertools.count()

    def post(count, **fields):
        # The body is small, so it is the decoded rows that find no room.
        rows = [{"id": next(keys), "v": "x" * 5000} | fields for _ in range(count)]
        table = pa.Table.from_pylist(rows)
        return server.post(table.set_column(1, "v", table["v"].dictionary_encode()))

    with disk.during("stall", "_gen_"):
        eventually(lambda: post(100).status_code == 429)
        for growth in ("column", "member"):
            error(post(300, **GROWTH[growth]), 429)
            assert server.types() == types


def test_a_client_that_leaves_half_way_writes_nothing(server):
    server.create()
    with socket.create_connection(("127.0.0.1", int(server.url.rsplit(":", 1)[1]))) as client:
        client.sendall(b"POST /api/v1/tables/t/rows HTTP/1.1\r\ncontent-length: 99999\r\n\r\n")
        client.sendall(b'{"id":1}\n' * 5000)
        eventually(lambda: server.metrics()["memwal_row_memory_bytes"] > 0)
    eventually(lambda: server.metrics()["memwal_row_memory_bytes"] == 0)
    assert server.rows() == {}


@pytest.mark.parametrize("key", [[], ["id"]])
def test_a_repeat_writes_nothing_across_crashes_and_flushes(server, key):
    server.create(key=key, shards=3)
    rows, once = [{"id": n, "v": "old"} for n in range(20)], {"idempotency-key": "k"}
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: server.write(rows, headers=once), range(4)))
    assert [reply["accepted"] for reply in replies] == [20] * 4
    expected = dict.fromkeys(range(20), "new" if key else "old")
    if key:
        server.upsert(expected)
    for step in (server.crash_and_restart, server.sync, server.crash_and_restart):
        step()
        assert server.write(rows, headers=once)["accepted"] == 20
        assert error(server.post(rows[1:], headers=once), 422)["code"] == "idempotency_key_reused"
    assert server.rows() == expected


def test_idempotency_keys_outlive_a_long_chain_of_state_files(serve, disk):
    server = serve("--gc-grace", "0s", env=disk.env)
    server.create(key=[])
    for _ in range(2):
        for n in range(70):
            server.write({"id": n, "v": "a"}, headers={"idempotency-key": str(n)})
            server.sync()
        server.optimize()
        server.crash_and_restart()
    assert server.rows() == dict.fromkeys(range(70), "a")
    assert len(list(server.path().rglob("*.state"))) < 10


def test_a_full_budget_gives_429_and_recovers(serve, disk):
    server = serve("--memory", "16MiB", env=disk.env)
    server.create(freshness="1h")
    accepted = {}
    with disk.during("stall", "_gen_"):
        for key in range(20):
            response = server.post([{"id": key, "v": "x" * 1_000_000}])
            if response.status_code != 200:
                break
            accepted[key] = "x" * 1_000_000
        assert error(response, 429)["code"] == "overloaded"
        assert response.headers["retry-after"] == "1"
        assert server.metrics()["memwal_row_memory_bytes"] <= 8 << 20
    assert server.rows() == accepted
    ok(server.post([{"id": 99, "v": "x" * 1_000_000}]))


def test_sigterm_finishes_the_request_in_flight_and_merges(server):
    server.create(freshness="1h")
    body, address = b'{"id": 1, "v": "late"}'.rjust(50_000), server.url.removeprefix("http://")
    client = http.client.HTTPConnection(address)
    client.request("POST", "/api/v1/tables/t/rows", body[:-5], {"content-length": str(len(body))})
    eventually(lambda: server.metrics()["memwal_row_memory_bytes"] > 0)
    server.process.terminate()

    def refuses_connections():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", client.port)) != 0

    eventually(refuses_connections)
    client.send(body[-5:])
    assert client.getresponse().status == 200
    assert server.process.wait(60) == 0
    assert server.dataset().to_table().to_pylist() == [{"id": 1, "v": "late"}]
