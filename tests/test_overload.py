"""Too many, too fast or too slow clients are refused or waited for, and others are still served."""

import contextlib
import http.client
import json
import resource
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlparse

import pyarrow as pa
import pytest

from support.server import columns
from support.waiting import eventually

MIB = 1 << 20
MEMORY = 64 * MIB
MAX_BODY = MEMORY // 4
ROWS = "/api/v1/tables/t/rows"


@pytest.fixture
def server(serve, disk):
    server = serve("--memory", f"{MEMORY // MIB}MiB", env=disk.env)
    server.create("other")
    return server


@pytest.fixture
def connect(server):
    """Opens connections to the server, and closes them after the test."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    with contextlib.ExitStack() as stack:

        def connect():
            connection = http.client.HTTPConnection(urlparse(server.url).netloc, timeout=120)
            stack.callback(connection.close)
            connection.connect()
            return connection

        yield connect
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def is_accepted(status, headers):
    assert status == 200 or (status == 429 and int(headers["retry-after"]) > 0), status
    return status == 200


def write_patiently(server, values, table="t"):
    def attempt():
        response = server.post(pa.table({"id": list(values), "v": list(values.values())}), table)
        return is_accepted(response.status_code, response.headers)

    eventually(attempt, 120)


def assert_rows_fit_the_budget(server):
    assert server.metrics()["memwal_row_memory_bytes"] <= MEMORY / 2


def test_a_thousand_connections_get_exactly_their_acknowledged_rows_stored(server, connect):
    server.create(shards=2)
    connections, model = [connect() for _ in range(1000)], {}
    for turn in range(3):
        rows = [{"id": turn * 1000 + n, "v": f"{turn} {n} " * 100} for n in range(1000)]
        for connection, row in zip(connections, rows, strict=True):
            connection.request("POST", ROWS, json.dumps(row))
        for connection, row in zip(connections, rows, strict=True):
            response = connection.getresponse()
            response.read()
            if is_accepted(response.status, response.headers):
                model[row["id"]] = row["v"]
    assert model
    assert server.rows() == model


class SlowClient:
    """Sends `opening` as fast as the server takes it, and then `drip` at every step."""

    def __init__(self, connection, opening, drip=b""):
        self.socket, self.unsent, self.drip = connection.sock, opening, drip
        self.socket.setblocking(False)
        self.step()

    def step(self):
        # The server is free to hang up, or to stop reading.
        with contextlib.suppress(BlockingIOError, ConnectionError):
            sent = self.socket.send(self.unsent or self.drip)
            self.unsent = self.unsent[sent:]

    def is_closed(self):
        try:
            return self.socket.recv(4096) == b""
        except BlockingIOError:
            return False
        except ConnectionError:
            return True

    def peek(self, size):
        with contextlib.suppress(BlockingIOError):
            return self.socket.recv(size, socket.MSG_PEEK)


def head(path, length):
    return f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n".encode()


def test_slow_clients_keep_nobody_waiting_and_unfinished_headers_are_cut_off(server, connect):
    server.create()
    server.upsert(dict.fromkeys(range(1000), "x" * 100), "other")
    query = json.dumps({"sql": "SELECT a.v, b.id FROM other a, other b"}).encode()
    deaf = [SlowClient(connect(), head("/api/v1/sql", len(query)) + query) for _ in range(4)]
    eventually(lambda: all(client.peek(12) == b"HTTP/1.1 200" for client in deaf))

    largest, unfinished = head(ROWS, MAX_BODY), f"POST {ROWS} HTTP/1.1\r\nx-slow: ".encode()
    trickling = [SlowClient(connect(), largest, drip=b" ") for _ in range(200)]
    # Together these have sent more than there is memory for rows.
    stalled = [SlowClient(connect(), largest + b" " * MIB) for _ in range(40)]
    headless = [SlowClient(connect(), unfinished, drip) for drip in (b"", b"x") * 10]
    model = {}

    def write_until_cut_off():
        for client in trickling + stalled + headless:
            client.step()
        values = {len(model): "ordinary"}
        server.upsert(values)
        model.update(values)
        waiting = [client.socket for client in headless if not client.is_closed()]
        if waiting:
            select.select(waiting, [], [], 0.5)
        return not waiting

    eventually(write_until_cut_off)
    assert server.rows() == model


def test_a_hundred_tables_are_written_at_once(server):
    def fill(table):
        server.create(table)
        model = {}
        for turn in range(4):
            values = {key: f"{table} {turn} " * 200 for key in range(turn * 50, turn * 50 + 60)}
            write_patiently(server, values, table)
            model |= values
        return model

    tables = [f"t{n}" for n in range(100)]
    with ThreadPoolExecutor(len(tables)) as pool:
        models = list(pool.map(fill, tables))
    assert [t for t, model in zip(tables, models, strict=True) if server.rows(t) != model] == []


@pytest.mark.parametrize("rule", ["stall", "fail"])
def test_writers_that_outrun_the_merger_are_refused_until_it_catches_up(server, disk, rule):
    server.create(freshness="200ms")
    model = {}

    def refusal():
        row = {"id": len(model), "v": f"{len(model)} " * 5000}
        response = server.post(row)
        assert_rows_fit_the_budget(server)
        if response.status_code == 200:
            model[row["id"]] = row["v"]
            return None
        return response.status_code

    with disk.during(rule, "/t.lance/_versions"):
        assert eventually(refusal, 120) in (429, 503)
        server.upsert({1: "served"}, "other")
        assert server.rows("other") == {1: "served"}
    # This repeats the row that was refused.
    eventually(lambda: refusal() is None)
    assert server.rows() == model


def test_a_flood_of_a_table_whose_log_hangs_leaves_room_for_another(server, disk):
    server.create()
    # The first wave is more than there is memory for, and each later one fills the gap it leaves.
    waves = [(96, MIB // 2), (64, MIB // 32), (64, MIB // 512)]
    flood, writers, over = {}, [], threading.Event()

    def insist(key, refused):
        rows = pa.table({"id": [key], "v": [flood[key]]})
        while (response := server.post(rows)).status_code != 200:
            assert response.status_code in (429, 503), response.text
            refused.set()
            if over.wait(1):
                return write_patiently(server, {key: flood[key]})

    small = dict.fromkeys(range(20), "small" * 1000)
    with ThreadPoolExecutor(sum(count for count, _ in waves)) as pool:
        try:
            with disk.during("stall", "/t.lance/_mem_wal"):
                for count, size in waves:
                    refused = threading.Event()
                    for key in range(len(flood), len(flood) + count):
                        flood[key] = f"{key:08}" * (size // 8)
                        writers.append(pool.submit(insist, key, refused))
                    eventually(refused.is_set)
                for key, value in small.items():
                    server.upsert({key: value}, "other")
                    assert_rows_fit_the_budget(server)
                assert server.rows("other") == small
        finally:
            over.set()
    for writer in writers:
        writer.result()
    found = server.rows()
    assert [key for key in found | flood if found.get(key) != flood.get(key)] == []


WIDE = {
    "vector": ({"type": "vector(1536)"}, [0.5] * 1536),
    "required": ({"type": "vector(1536)", "nullable": False}, [0.5] * 1536),
    "nested": ({"type": "struct<e: vector(1536)>"}, {"e": [0.5] * 1536}),
}


@pytest.mark.parametrize("kind", WIDE)
def test_a_delete_costs_about_its_key_however_wide_the_rows(server, kind):
    (column, value), deletes = WIDE[kind], 50_000
    server.create(columns=[*columns(id="int64"), {"name": "v"} | column], freshness="1h")
    server.write([{"id": key, "v": value} for key in (-1, 0)])
    assert server.delete(range(deletes))["accepted"] == deletes
    server.write({"id": 1, "v": value})
    expected = [{"id": key, "v": value} for key in (-1, 1)]
    # The log and the generation stay for the grace period, so the last sum has all three levels.
    for step in (server.status, server.crash_and_restart, server.sync):
        step()
        assert server.sql("SELECT * FROM t ORDER BY id") == expected
        assert sum(path.stat().st_size for path in server.path().rglob("*")) < 100 * deletes
