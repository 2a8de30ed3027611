"""With a sequence column, the highest sequence wins, whatever the order of arrival."""

import time

import pytest

from support.server import columns, error, ok
from support.waiting import eventually

SEQUENCED = {"columns": columns(id="int64", v="string", n="int64"), "sequence": "n"}


def put(server, *rows, **options):
    """Each row is a key, a sequence and a value. Returns the accepted and the stale."""
    reply = server.write(
        [dict(zip(("id", "n", "v"), row, strict=False)) for row in rows], **options
    )
    return reply["accepted"], reply["stale"]


@pytest.mark.parametrize("move", ["nothing", "sync", "optimize", "crash_and_restart"])
def test_a_lower_sequence_is_stale_wherever_the_stored_row_is(server, move):
    server.create(shards=2, **SEQUENCED)
    assert put(server, (1, 5, "a"), (2, 5, "a"), (3, 5, "a"), (3, 4, "late")) == (3, 1)
    getattr(server, move, lambda: None)()
    assert put(server, (1, 4, "late"), (2, 5, "tie"), (3, 6, "newer")) == (2, 1)
    assert server.rows() == {1: "a", 2: "tie", 3: "newer"}


def test_a_deleted_row_stays_deleted_through_compaction_and_restarts(serve):
    server = serve("--gc-grace", "0s")
    server.create(**SEQUENCED)
    put(server, (1, 2, "a"), (2, 2, "a"))
    assert ok(server.call("DELETE", "tables/t/rows/2", params={"sequence": 1}))["stale"] == 1
    assert put(server, (1, 9), (7, 9), op="delete") == (2, 0)
    server.optimize()
    # This many flushes make the shard write its whole state anew.
    for n in range(70):
        put(server, (100 + n, 0), op="delete")
        server.sync()
    server.crash_and_restart()
    assert put(server, (1, 1, "late"), (7, 8, "late")) == (0, 2)
    assert put(server, (7, 9, "tie")) == (1, 0)
    assert server.rows() == {2: "a", 7: "tie"}


def test_a_delete_without_a_sequence_always_wins(server):
    server.create(**SEQUENCED)
    put(server, (1, 5, "a"), (2, 5, "a"))
    server.delete([1])
    ok(server.call("DELETE", "tables/t/rows/2"))
    assert server.rows() == {}


@pytest.mark.parametrize("move", ["nothing", "sync", "crash_and_restart", "reshard"])
def test_a_delete_without_a_sequence_forgets_the_deletes_before_it(server, move):
    server.create(shards=2, **SEQUENCED)
    put(server, (1, 10), (2, 10), (3, 10), op="delete")
    put(server, (1, 20, "a"))
    server.sync()
    server.delete([1, 2])
    if move == "reshard":
        ok(server.define(shards=3))
    elif move == "sync":
        server.sync()
        server.crash_and_restart()
    elif move == "crash_and_restart":
        server.crash_and_restart()
    assert put(server, (1, 5, "b"), (2, 5, "b"), (3, 5, "late")) == (2, 1)
    assert server.rows() == {1: "b", 2: "b"}


def test_a_delete_is_forgotten_after_its_time(server):
    server.create(remember_deletes="2s", **SEQUENCED)
    started = time.monotonic()
    put(server, (1, 9), op="delete")
    eventually(lambda: put(server, (1, 1, "late")) == (1, 0))
    assert time.monotonic() - started >= 2


def test_a_repeat_gets_the_answer_of_the_original(server):
    server.create(shards=3, **SEQUENCED)
    put(server, *((n, 5, "a") for n in range(0, 20, 2)))
    rows, once = [(n, 3, "b") for n in range(20)], {"idempotency-key": "k"}
    assert put(server, *rows, headers=once) == (10, 10)
    server.crash_and_restart()
    assert put(server, *rows, headers=once) == (10, 10)
    ok(server.define(shards=2))
    assert put(server, *rows, headers=once) == (10, 10)


def test_a_timestamp_can_be_the_sequence_of_a_table_with_a_string_key(server):
    server.create(columns=columns(id="string", v="string", at="timestamp"))
    server.write({"id": "a", "v": "before there was a sequence"})
    ok(server.define(sequence="at"))
    assert error(server.post({"id": "a", "v": "none"}), 422)["column"] == "at"
    server.write({"id": "a", "v": "first", "at": "1960-01-01T12:00:00+02:00"})
    assert server.write({"id": "a", "v": "late", "at": "1960-01-01T09:00:00Z"})["stale"] == 1
    ok(server.call("DELETE", "tables/t/rows/b", params={"sequence": "2025-01-01"}))
    server.crash_and_restart()
    assert server.write({"id": "b", "v": "late", "at": "2024-01-01"})["stale"] == 1
    assert server.rows() == {"a": "first"}


def test_what_cannot_be_a_sequence_is_refused(server):
    for definition in ({"sequence": "v"}, {"sequence": "id"}, {"sequence": "x"}, {"key": []}):
        assert (
            "sequence column"
            in error(server.define(**{"key": ["id"]} | SEQUENCED | definition), 400)["message"]
        )
    server.create(**SEQUENCED)
    error(server.define(sequence="v"), 409)
    error(server.column("DELETE", "n"), 409)
    error(server.column("PATCH", "n", type="float64"), 409)


def test_records_that_arrive_out_of_order_end_with_the_highest(serve, broker):
    topic = broker.topic(partitions=3)
    topic.send({"id": n % 10, "n": n * 37 % 101, "v": "x"} for n in range(101))
    server = serve(config=f'[tables.t]\nkey = ["id"]\nsequence = "n"\n{topic.source()}')
    server.drained(101)
    highest = [max(n * 37 % 101 for n in range(key, 101, 10)) for key in range(10)]
    assert server.synced().sort_by("id")["n"].to_pylist() == highest
