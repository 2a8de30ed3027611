"""No query ends or stalls the server, however much memory or time it asks for."""

import contextlib
import http.client
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pytest

from support.server import error, ok
from support.waiting import eventually

ROWS, TEXT = 10_000, "word " * 20
ENDLESS = "SELECT count(*) FROM generate_series(1, 1000000000000000) WHERE value % 7 = 9"


def running_processes():
    """For each process that has not ended, its parent and the clock ticks that it has used."""
    found = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            state, parent, *fields = path.read_text().rpartition(")")[2].split()
            if state != "Z":
                found[int(path.parent.name)] = int(parent), int(fields[9]) + int(fields[10])
    return found


def ticks_by_process(server):
    """Covers the server and all its descendants, since queries run in those."""
    running, family = running_processes(), [server.process.pid]
    for member in family:
        family.extend(pid for pid, (parent, _) in running.items() if parent == member)
    return {pid: running[pid][1] for pid in family if pid in running}


def is_busy(server):
    before = ticks_by_process(server)
    with pytest.raises(subprocess.TimeoutExpired):
        server.process.wait(0.5)
    return sum(ticks - before.get(pid, 0) for pid, ticks in ticks_by_process(server).items()) > 10


def filled(serve, query_time="60s", memory="128MiB"):
    server = serve("--memory", memory, config=f'[limits]\nquery_time = "{query_time}"')
    server.create()
    server.write(pa.table({"id": range(ROWS), "v": [TEXT] * ROWS}))
    server.sync()
    # A query then has both the base table and a MemTable to read.
    server.upsert({0: TEXT})
    return server


def ask(server, sql, **options):
    return server.call("POST", "sql", json={"sql": sql}, **options)


@contextlib.contextmanager
def asking(server, sql):
    """A client that sends a query, and leaves without its answer."""
    with contextlib.closing(http.client.HTTPConnection(server.address)) as client:
        body, headers = json.dumps({"sql": sql}), {"content-type": "application/json"}
        client.request("POST", "/api/v1/sql", body, headers)
        yield


def assert_is_unharmed(server):
    eventually(lambda: not is_busy(server), seconds=10)
    server.upsert({-1: "later"})
    assert server.lookup([-1, 1]) == [{"id": -1, "v": "later"}, {"id": 1, "v": TEXT}]
    assert server.sql("SELECT count(*) AS n FROM t") == [{"n": ROWS + 1}]


def chain(first, step, length):
    """A query whose every CTE is `step` over the one before it."""
    steps = [f"c{n + 1} AS ({step.format(last=f'c{n}')})" for n in range(length)]
    return f"WITH c0 AS ({first}), {', '.join(steps)} SELECT * FROM c{length}"


TOO_LARGE = {
    "constant_list": "SELECT array_repeat(1, 100000000000)",
    "constant_range": "SELECT cardinality(range(0, 10000000000))",
    "constant_in_a_plan": "EXPLAIN SELECT array_repeat(1, 100000000000)",
    "unnest": "SELECT count(*) FROM (SELECT id, unnest(range(0, 1000000)) FROM t)",
    "repeat": "SELECT repeat(v, 100000) FROM t",
    "repeat_in_a_filter": "SELECT id FROM t WHERE repeat(arrow_cast(v, 'LargeUtf8'), 100000) = v",
    "array_resize": "SELECT array_resize([id], 100000000, 0) FROM t",
    "regexp_replace": "SELECT regexp_replace(v, '.', repeat('x', 1000000), 'g') FROM t",
    "doubled_plan": chain(
        "SELECT id FROM t", "SELECT * FROM {last} UNION ALL SELECT * FROM {last}", 24
    ),
    "doubled_list": chain(
        "SELECT [id] AS a FROM t", "SELECT array_concat(a, a) AS a FROM {last}", 24
    ),
    "doubled_string_agg": chain(
        "SELECT v FROM t",
        "SELECT string_agg(v, '') AS v FROM {last}, generate_series(1, 2)",
        16,
    ),
    "recursive_doubling": (
        "WITH RECURSIVE r AS (SELECT make_array(id) AS a FROM t"
        " UNION ALL SELECT array_concat(a, a) FROM r) SELECT max(cardinality(a)) FROM r"
    ),
}


@pytest.mark.parametrize("query", TOO_LARGE)
def test_a_query_that_needs_too_much_memory_is_refused(serve, query):
    server = filled(serve)
    response = ask(server, TOO_LARGE[query])
    assert response.status_code in (400, 413), response.text[:500]
    assert_is_unharmed(server)


def test_an_aggregate_that_cannot_spill_has_a_share_of_memory(serve):
    server = filled(serve, memory="32MiB")
    collect = "SELECT cardinality(array_agg(value)) FROM generate_series(1, 5000000)"
    assert "memory" in error(ask(server, collect), 413)["message"]
    assert_is_unharmed(server)


def test_a_query_that_is_refused_fails_no_other(serve):
    server = filled(serve)
    with ThreadPoolExecutor(1) as pool:
        refusals = pool.submit(lambda: [ask(server, TOO_LARGE["constant_list"]) for _ in range(20)])
        while not refusals.done():
            assert server.sql("SELECT count(v) AS n FROM t") == [{"n": ROWS}]
    assert {response.status_code for response in refusals.result()} <= {400, 413}


# The last three spend their time within one call of one function.
TOO_SLOW = {
    "series": ENDLESS,
    "recursive": (
        "WITH RECURSIVE r AS (SELECT 1 AS n UNION ALL SELECT n + 1 FROM r) SELECT max(n) FROM r"
    ),
    "join": (
        "SELECT count(*) FROM generate_series(1, 500000) a, generate_series(1, 500000) b"
        " WHERE a.value + b.value = -1"
    ),
    "constant": "SELECT levenshtein(repeat('a', 500000), repeat('b', 500000))",
    "function": "SELECT levenshtein(repeat(v, 10000), repeat('b', 500000)) FROM t WHERE id = 1",
    "regexp": "SELECT regexp_count(repeat('A', 1000000), '.*[^A-Z]|[A-Z]')",
}


@pytest.mark.parametrize("query", TOO_SLOW)
def test_the_work_of_a_query_ends_when_it_runs_out_of_time(serve, query):
    server = filled(serve, query_time="3s")
    assert "query_time" in error(ask(server, TOO_SLOW[query], timeout=30), 408)["message"]
    assert_is_unharmed(server)


def test_a_query_that_fills_memory_slowly_ends_at_whichever_limit_comes_first(serve):
    server = filled(serve, query_time="3s")
    response = ask(server, "SELECT lpad(v, 100000000) FROM t", timeout=30)
    assert response.status_code in (400, 408, 413), response.text[:500]
    assert_is_unharmed(server)


@pytest.mark.parametrize("query", ["series", "join", "constant"])
def test_queries_hold_no_write_or_read_by_key_back_and_stop_when_their_clients_leave(serve, query):
    server = filled(serve, query_time="1h", memory="1GiB")
    with contextlib.ExitStack() as clients:
        for _ in range(8):
            clients.enter_context(asking(server, TOO_SLOW[query]))
        eventually(lambda: is_busy(server))
        server.upsert({2: "a"})
        server.sync()
        assert ok(server.call("GET", "tables/t/rows/2", timeout=30)) == {"id": 2, "v": "a"}
        assert server.lookup([3]) == [{"id": 3, "v": TEXT}]
        assert is_busy(server)
    assert_is_unharmed(server)


def test_no_query_outlives_a_server_that_is_killed(serve):
    server = filled(serve, query_time="1h")
    with asking(server, TOO_SLOW["constant"]):
        eventually(lambda: is_busy(server))
        family = ticks_by_process(server).keys()
        server.kill()
        eventually(lambda: not family & running_processes().keys(), seconds=10)


FILTERED = {
    "search": lambda text: ("/api/v1/tables/t/search", {"text": "word", "filter": text}),
    "query": lambda text: ("/v1/table/t/query", {"k": 10, "vector": {}, "filter": text}),
    "count": lambda text: ("/v1/table/t/count_rows", {"predicate": text}),
    "delete": lambda text: ("/v1/table/t/delete", {"predicate": text}),
}
TOO_LARGE_FILTERS = {
    "constant_text": "repeat('x', 10000000000) = v",
    "constant_list": "cardinality(array_repeat(1, 100000000000)) = id",
    "text_of_each_row": "repeat(v, 100000) = v",
    "list_of_each_row": "cardinality(range(id, 100000000)) = 0",
}
TOO_SLOW_FILTERS = {
    "padding": "lpad(v, 100000000) = v",
    "constant": "levenshtein(repeat('a', 500000), repeat('b', 500000)) = id",
    "each_row": "levenshtein(repeat(v, 20), repeat(upper(v), 20)) = 0",
}


def ask_with_filter(server, route, text, **options):
    path, body = FILTERED[route](text)
    return server.request("POST", path, json=body, **options)


@pytest.mark.parametrize("text", TOO_LARGE_FILTERS)
@pytest.mark.parametrize("route", FILTERED)
def test_a_filter_that_needs_too_much_memory_is_refused(serve, route, text):
    server = filled(serve)
    assert ask_with_filter(server, route, "id < -5").status_code == 200
    response = ask_with_filter(server, route, TOO_LARGE_FILTERS[text])
    assert response.status_code in (400, 413), response.text[:500]
    assert_is_unharmed(server)


@pytest.mark.parametrize("text", TOO_SLOW_FILTERS)
@pytest.mark.parametrize("route", FILTERED)
def test_the_work_of_a_filter_ends_when_it_is_refused_or_runs_out_of_time(serve, route, text):
    server = filled(serve, query_time="3s")
    response = ask_with_filter(server, route, TOO_SLOW_FILTERS[text], timeout=30)
    assert response.status_code in (400, 408, 413), response.text[:500]
    assert_is_unharmed(server)
