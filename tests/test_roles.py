"""A writer and its mergers are separate processes that share nothing but the storage."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from support.retrying import Load
from support.server import by_key, columns, error, ok
from support.tables import COLUMNS, INDEXES, check_indexes, indexed_rows
from support.waiting import eventually

WRITER = ("--role", "writer", "--gc-grace", "2s")
MERGER = ("--role", "merger", "--gc-grace", "2s")


def merged(server, table="t"):
    return by_key(server.dataset(table).to_table())


def test_a_writer_alone_merges_nothing_and_a_merger_alone_merges_what_it_left(serve):
    writer = serve(*WRITER)
    writer.create(freshness="200ms")
    for count, values in enumerate([{1: "a", 2: "a"}, {2: "b"}, {3: "c"}], 1):
        writer.upsert(values)
        eventually(lambda count=count: writer.status()["generations"] == count)
    assert merged(writer) == {}
    expected = [{"id": 1, "v": "a"}, {"id": 2, "v": "b"}, {"id": 3, "v": "c"}]
    assert writer.sql("SELECT * FROM t ORDER BY id") == writer.lookup([1, 2, 3]) == expected

    writer.kill()
    merger = serve(*MERGER)
    eventually(lambda: merged(merger) == {1: "a", 2: "b", 3: "c"})
    assert merger.terminate() == 0


def test_a_merger_keeps_tables_fresh_also_those_created_after_it_started(serve):
    writer = serve(*WRITER)
    writer.create(freshness="2s")
    serve(*MERGER)
    writer.create("later", freshness="2s")
    for value, seconds in [("first", 60), ("second", 8)]:
        for table in ("t", "later"):
            writer.upsert({1: value}, table)
        eventually(lambda v=value: merged(writer) == merged(writer, "later") == {1: v}, seconds)
    eventually(lambda: writer.status()["generations"] == 0)


def test_sync_and_optimize_through_a_writer_wait_for_the_merger(serve):
    writer = serve(*WRITER)
    writer.create(columns=COLUMNS, indexes=INDEXES, shards=2, freshness="1h")
    serve(*MERGER)
    model = {}
    for value in range(3):
        rows = dict.fromkeys(range(value * 400, value * 400 + 600), value)
        writer.write(indexed_rows(rows))
        model |= rows
        assert by_key(writer.dataset(version=writer.sync()).to_table()) == model
    dataset = writer.dataset(version=writer.optimize())
    assert [fragment.physical_rows for fragment in dataset.get_fragments()] == [len(model)]
    assert [index["unindexed_rows"] for index in writer.status()["indexes"]] == [0] * 4
    check_indexes(dataset, model)


def test_a_table_is_backfilled_resharded_and_created_again_under_a_merger(serve):
    writer = serve(*WRITER)
    serve(*MERGER)
    writer.create(columns=columns(id="int64", v="string", n="int32"), freshness="1h")
    writer.upsert(dict.fromkeys(range(20), "a"))
    ok(writer.backfill([{"id": key, "n": key} for key in range(20)]))
    writer.upsert({20: "b"})
    ok(writer.define(shards=3))
    writer.write([{"id": key, "v": "c"} for key in range(10)], op="patch")
    assert writer.synced().sort_by("id").to_pydict() == {
        "id": list(range(21)),
        "v": ["c"] * 10 + ["a"] * 10 + ["b"],
        "n": [*range(20), None],
    }

    writer.upsert({21: "dropped"})
    ok(writer.call("DELETE", "tables/t"))
    writer.create(shards=2)
    writer.upsert({1: "new"})
    assert writer.rows() == {1: "new"}
    writer.check()


@pytest.mark.parametrize("retain", ["1h", "0s"])
def test_two_mergers_are_safe_and_one_carries_on_alone(serve, retain):
    writer = serve(*WRITER)
    indexes = [{"column": "id", "type": "btree"}]
    writer.create(shards=2, indexes=indexes, freshness="1s", retain=retain)
    writer.create("log", key=[], freshness="1s", retain=retain)
    doomed, survivor = serve(*MERGER), serve(*MERGER)
    with Load([writer]).running() as load:
        for turn in range(3):
            load.advance(10)
            if turn == 2:
                doomed.kill()
            writer.optimize()
            writer.optimize("log")
    load.check()
    assert survivor.terminate() == 0

    for table in ("t", "log"):
        for version in writer.dataset(table).versions():
            by_key(writer.dataset(table, version=version["version"]).to_table())
        writer.dataset(table).validate()


def test_a_merger_shows_tables_and_refuses_all_else(serve):
    writer = serve(*WRITER)
    writer.create()
    merger = serve(*MERGER, config='[tables.ignored]\ncolumns = [{name = "id", type = "int64"}]')
    for response in (
        merger.post({"id": 1, "v": "refused"}),
        merger.define("new", columns=columns(id="int64")),
        merger.call("DELETE", "tables/t"),
        merger.call("POST", "tables/t/sync"),
        merger.call("POST", "sql", json={"sql": "SELECT * FROM t"}),
    ):
        assert "merger" in error(response, 409)["message"]
    assert [table["name"] for table in ok(merger.call("GET", "tables"))["tables"]] == ["t"]
    assert merger.definition() == writer.definition()
    assert ok(merger.call("GET", "cluster"))["node"] is None
    for route in ("healthz", "readyz", "metrics"):
        assert requests.get(f"{merger.url}/{route}", timeout=60).status_code == 200
    writer.upsert({2: "the writer was not fenced"})
    assert writer.rows() == {2: "the writer was not fenced"}


def test_a_request_that_waits_behind_another_is_told_that_the_merger_lives(serve):
    def ids(kind):
        return {path.stem for path in writer.path().glob(f"_memwal_requests/*.{kind}")}

    writer = serve(*WRITER)
    serve("--role", "merger", "--gc-grace", "1h")
    writer.create()
    with ThreadPoolExecutor() as pool:
        # The purge waits for the merger's grace.
        pool.submit(writer.call, "POST", "tables/t/purge")
        eventually(lambda: ids("purge") & ids("busy"))
        pool.submit(writer.call, "POST", "tables/t/optimize")
        try:
            eventually(lambda: ids("ask") & ids("busy"))
        finally:
            writer.kill()


def test_an_update_that_is_overloaded_half_way_does_not_invite_a_second_run(serve):
    writer = serve(*WRITER, "--memory", "64MiB", config='memtable_size = "64KiB"')
    writer.create(freshness="1h")
    while writer.status()["generations"] < 55:
        writer.upsert({-1: "a" * 100_000})
    writer.delete([-1])
    writer.upsert(dict.fromkeys(range(100_000), "a"))
    answer = writer.call("POST", "tables/t/update", json={"set": {"v": "repeat(v, 3000)"}})
    assert "rows were changed, and the rest were not" in error(answer, 503)["message"]
