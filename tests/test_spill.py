"""Sorts, joins and aggregates that do not fit in memory go to disk, and leave nothing there."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from support.server import BINARY, columns, error
from support.waiting import eventually

ROWS = 400_000
# The rows take ten times the 4 MiB that a query gets.
SMALL = ("--memory", "32MiB")
NUMBERS = np.random.default_rng(1).permutation(ROWS)


def text(number):
    return f"{number:07}" * 14


@pytest.fixture
def temp(tmp_path):
    (tmp_path / "temp").mkdir()
    return tmp_path / "temp"


@pytest.fixture
def filled(serve, temp):
    def start(config="", temp=temp):
        server = serve(*SMALL, config=config, env={"TMPDIR": str(temp)})
        server.create(columns=columns(id="int64", v="string"))
        for first in range(0, ROWS, 20_000):
            ids = range(first, first + 20_000)
            server.write(pa.table({"id": ids, "v": [text(n) for n in NUMBERS[ids]]}))
        server.sync()
        return server

    return start


def spilled(temp):
    return list(temp.glob("*/*/*"))


RANKED = "SELECT id, (row_number() OVER (ORDER BY v))::BIGINT - 1 AS n FROM t"
SORT = f"SELECT sum(id % 1000 * n) AS x FROM ({RANKED})"
SORTED = int((np.arange(ROWS) % 1000 * NUMBERS).sum())
QUERIES = {
    "sort": (SORT, SORTED),
    "aggregate": (
        "SELECT sum(n) AS x FROM (SELECT v, max(id) AS n FROM t GROUP BY v)",
        NUMBERS.sum(),
    ),
    "distinct": ("SELECT count(DISTINCT v) AS x FROM t", ROWS),
    "distinct in groups": (
        "SELECT sum(n) AS x FROM (SELECT id % 1000, count(DISTINCT v) AS n FROM t GROUP BY 1)",
        ROWS,
    ),
    "join": ("SELECT sum(a.id + b.id) AS x FROM t a JOIN t b ON a.v = b.v", 2 * NUMBERS.sum()),
    "anti join": (
        "SELECT count(*) AS x FROM t a WHERE NOT EXISTS"
        " (SELECT 1 FROM t b WHERE a.v = b.v AND b.id % 4 > 0)",
        ROWS // 4,
    ),
}


@pytest.mark.parametrize("query", QUERIES)
def test_a_query_larger_than_its_memory_is_answered(filled, temp, query):
    sql, expected = QUERIES[query]
    server = filled()
    assert server.sql(sql) == [{"x": expected}]
    eventually(lambda: not spilled(temp))
    assert server.terminate() == 0
    assert not list(temp.iterdir())


def test_sorted_rows_come_in_order_also_to_several_clients_at_once(filled):
    server = filled()
    with ThreadPoolExecutor() as pool:
        answers = pool.map(server.sql, ["SELECT id FROM t ORDER BY v DESC"] * 3)
    for rows in answers:
        assert [row["id"] for row in rows] == np.argsort(-NUMBERS).tolist()


def test_a_query_may_spill_only_so_much(filled, temp):
    server = filled('[limits]\nquery_spill = "1MiB"')
    assert "query_spill" in error(server.call("POST", "sql", json={"sql": SORT}), 413)["message"]
    eventually(lambda: not spilled(temp))


def test_without_a_temporary_directory_only_a_query_that_spills_fails(filled, tmp_path):
    server = filled(temp=tmp_path / "missing")
    assert server.sql("SELECT max(id) AS x FROM t") == [{"x": ROWS - 1}]
    assert "TMPDIR" in error(server.call("POST", "sql", json={"sql": SORT}), 503)["message"]


ENDLESS = "SELECT value FROM generate_series(1, 1000000000000) ORDER BY value % 1000"


def test_the_files_of_a_query_go_when_it_times_out_or_its_server_is_killed(serve, temp):
    server = serve(*SMALL, config='[limits]\nquery_time = "4s"', env={"TMPDIR": str(temp)})
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.call, "POST", "sql", json={"sql": ENDLESS})
        eventually(lambda: spilled(temp))
        error(answer.result(), 408)
        eventually(lambda: not spilled(temp))

        pool.submit(server.call, "POST", "sql", json={"sql": ENDLESS})
        eventually(lambda: spilled(temp))
        server.crash_and_restart()
    assert server.sql("SELECT 1 AS x") == [{"x": 1}]
    eventually(lambda: not spilled(temp))


def test_the_command_spills_too_and_cleans_up_when_it_is_interrupted(filled, temp):
    server = filled()
    assert server.terminate() == 0
    command = [BINARY, "sql", "--data", server.data, "--memory", "4MiB", "--format", "json"]
    answer = subprocess.check_output([*command, SORT], env=server.environment())
    assert json.loads(answer)["rows"] == [{"x": SORTED}]
    with subprocess.Popen([*command, ENDLESS], env=server.environment()) as endless:
        eventually(lambda: spilled(temp))
        endless.send_signal(signal.SIGINT)
    assert not list(temp.iterdir())
