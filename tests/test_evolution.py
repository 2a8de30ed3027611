"""Columns and shards change while a table takes writes."""

import threading

import lance
import numpy as np
import pyarrow as pa
import pytest
import requests

from support.server import by_key, columns, error, ok, shard_id
from support.waiting import eventually
from support.workload import Workload


def test_a_field_that_appears_inside_a_list_is_added(server):
    server.write({"id": 1, "items": [{"sku": 1}]}, key="id")
    server.write({"id": 2, "items": [{"sku": 2, "qty": 3}]})
    server.crash_and_restart()
    assert by_key(server.synced(), value="items") == {
        1: [{"sku": 1, "qty": None}],
        2: [{"sku": 2, "qty": 3}],
    }


@pytest.mark.parametrize("stable_row_ids", [False, True])
def test_values_widen_their_columns(server, stable_row_ids):
    kinds = columns(id="int64", count="int32", ratio="float32")
    indexes = [{"column": "count", "type": "btree"}]
    server.create(columns=kinds, indexes=indexes, stable_row_ids=stable_row_ids, freshness="1h")
    server.write({"id": 1, "count": 1, "ratio": 0.5, "n": 1, "s": {"list": [1], "other": "x"}})
    server.optimize()
    server.write({"id": 2, "count": 2, "ratio": 0.25, "n": 2})
    server.write(pa.table({"id": [3], "count": [2**40], "ratio": [0.1]}))
    server.write({"id": 4, "n": 2.5, "s": {"list": [0.5]}})
    server.crash_and_restart()
    assert list(server.types().values())[1:] == [
        "int64",
        "float64",
        "float64",
        "struct<list: list<float64>, other: string>",
    ]
    server.optimize()
    assert server.dataset().to_table().sort_by("id").to_pydict() == {
        "id": [1, 2, 3, 4],
        "count": [1, 2, 2**40, None],
        "ratio": [0.5, 0.25, 0.1, None],
        "n": [1, 2, None, 2.5],
        "s": [{"list": [1], "other": "x"}, None, None, {"list": [0.5], "other": None}],
    }
    assert server.status()["indexes"][0]["unindexed_rows"] == 0
    assert server.dataset().count_rows(f"count > {2**39}") == 1
    ok(server.define(columns=kinds))


def test_other_changes_of_type_are_rejected_by_name(server):
    server.create(columns=columns(id="int32", declared="int64", small="int8"))
    server.write({"id": 1, "large": 2**53 + 1, "n": 1})
    types = server.types()
    for name, value in [
        ("declared", 5.7),
        ("small", 128),
        ("large", 0.5),
        ("n", "x"),
        ("id", 2**31),
    ]:
        assert error(server.post({"id": 2, name: value}), 422)["column"] == name
    # A request that is refused for another reason widens nothing.
    error(server.post([{"id": 2, "n": 0.5}, {"id": None}]), 422)
    assert (
        "9007199254740993" in error(server.column("PATCH", "large", type="float64"), 409)["message"]
    )
    for name, wanted in [("large", "int32"), ("declared", "date"), ("id", "int64")]:
        assert name in error(server.column("PATCH", name, type=wanted), 409)["message"]
    ok(server.define(evolve=False))
    error(server.post({"id": 2, "n": 0.5}), 422)
    assert server.types() == types

    ok(server.column("PATCH", "small", type="int16"))
    ok(server.define(columns=columns(declared="float64")))
    server.write({"id": 2, "small": 128, "declared": 5.7})


def test_a_number_is_narrowed_only_if_every_value_fits(server):
    row = {"id": 1, "count": 300, "whole": 2.0, "half": 0.5, "fine": 51.507351234567, "huge": 1e300}
    server.write(row, key="id")
    for name, wanted in [("count", "int8"), ("half", "int64"), ("huge", "float32")]:
        assert name in error(server.column("PATCH", name, type=wanted), 409)["message"]
    narrower = {"count": "int16", "whole": "int8", "half": "float32"}
    for name, wanted in narrower.items():
        ok(server.column("PATCH", name, type=wanted))
    assert server.types().items() >= narrower.items()
    assert server.lookup([1]) == [row]
    ok(server.column("PATCH", "fine", type="float32"))
    assert server.lookup([1])[0]["fine"] == 51.50735


def test_a_new_member_may_widen_and_a_declared_column_stops_widening(server):
    server.write({"id": 1, "n": 1, "s": {"a": 1}}, key="id")
    server.write([{"id": 2, "s": {"x": 1}}, {"id": 3, "s": {"x": 1.5}}])
    assert server.types()["s"] == "struct<a: int64, x: float64>"
    ok(server.define(columns=columns(n="int64")))
    error(server.post({"id": 2, "n": 5.7}), 422)


SINGLES, DOUBLES = [0.5] * 48, [51.507351, 51.507352] * 24


@pytest.mark.parametrize("is_arrow", [False, True])
@pytest.mark.parametrize(
    ("first", "later", "spelling"),
    [
        (SINGLES, DOUBLES, "vector(48, float64)"),
        (DOUBLES, SINGLES, "vector(48, float64)"),
        (SINGLES, SINGLES[:40], "list<float32>"),
        (SINGLES, DOUBLES[:40], "list<float64>"),
        (DOUBLES, SINGLES[:40], "list<float64>"),
        (DOUBLES, [], "list<float64>"),
    ],
)
def test_an_inferred_vector_widens(server, first, later, spelling, is_arrow):
    server.write([{"id": 1, "v": first}, {"id": 2}], key="id")
    server.sync()
    server.write({"id": 3, "v": first})
    rows = pa.table({"id": [4], "v": pa.array([later], pa.list_(pa.float64()))})
    server.write(rows if is_arrow else rows.to_pylist())
    server.crash_and_restart()
    assert server.types()["v"] == spelling
    assert server.rows() == {1: first, 2: None, 3: first, 4: later}


def test_a_vector_that_has_widened_gets_its_index_again(server):
    vectors = np.random.default_rng(0).random((1100, 48), dtype=np.float32).tolist()
    server.write(pa.table({"id": range(1100), "v": vectors}), key="id")
    ok(server.define(indexes=[{"column": "v", "type": "vector"}]))
    server.optimize()
    server.write({"id": -1, "v": DOUBLES})
    server.optimize()
    assert server.status()["indexes"][0]["unindexed_rows"] == 0
    for key, vector in ((7, vectors[7]), (-1, DOUBLES)):
        [found] = server.search(vector=vector, k=1)
        assert (found["id"], found["v"]) == (key, vector)


def test_a_declared_vector_rounds_and_keeps_its_length(server):
    server.create(columns=columns(id="int64", v="vector(48)"))
    server.write({"id": 1, "v": DOUBLES})
    server.write(pa.table({"id": [2], "v": [DOUBLES]}))
    assert error(server.post({"id": 3, "v": SINGLES[:40]}), 422)["column"] == "v"
    assert server.types()["v"] == "vector(48)"
    assert server.rows() == dict.fromkeys((1, 2), np.float32(DOUBLES).tolist())


def test_a_large_list_of_another_program_widens_and_stays_large(server):
    kind = pa.large_list(pa.int32())
    lance.write_dataset(pa.table({"id": [1], "v": pa.array([[1]], kind)}), server.path())
    ok(server.define(key=["id"]), 201)
    server.write({"id": 2, "v": [2**40]})
    assert (server.types()["v"], server.rows()) == ("large_list<int64>", {1: [1], 2: [2**40]})


def test_only_a_record_that_is_stored_widens_a_column(serve, broker):
    topic = broker.topic()
    topic.send([{"id": 1, "a": 1, "b": 1}])
    server = serve(config=topic.source())
    server.drained(1)
    with server.suspended():
        topic.send([{"a": 1.5, "id": "bad"}, {"id": 2, "b": 2**53 + 1}, {"id": 3, "b": 1.5}])
    server.drained(4)
    assert set(server.types().values()) == {"int64"}
    assert by_key(server.synced(), value="b") == {1: 1, 2: 2**53 + 1}


def test_a_renamed_column_keeps_its_values_its_index_and_its_role(server):
    indexes = [{"column": "n", "type": "btree"}]
    kinds = columns(id="int64", n="int64")
    server.create(columns=kinds, indexes=indexes, sequence="n", freshness="1h")
    server.write({"id": 1, "n": 5})
    server.optimize()

    def segments():
        return {
            part.uuid
            for index in server.dataset().describe_indices()
            if index.fields
            for part in index.segments
        }

    before = segments()
    definition = ok(server.column("PATCH", "n", name="step"))["definition"]
    assert (definition["sequence"], definition["indexes"][0]["column"]) == ("step", "step")
    server.optimize()
    assert segments() == before != set()

    server.crash_and_restart()
    assert server.write([{"id": 1, "step": 4}, {"id": 2, "step": 1, "n": "new"}])["stale"] == 1
    assert server.sql("SELECT * FROM t ORDER BY id") == [
        {"id": 1, "step": 5, "n": None},
        {"id": 2, "step": 1, "n": "new"},
    ]
    error(server.column("PATCH", "step", name="n"), 409)
    error(server.column("PATCH", "id", name="key"), 409)
    error(server.column("PATCH", "step", name="a.b"), 400)
    error(server.column("PATCH", "absent", name="x"), 404)


def test_a_dropped_column_does_not_come_back_with_its_name(server):
    server.create(indexes=[{"column": "v", "type": "btree"}], freshness="1h")
    server.upsert({1: "merged"})
    server.optimize()
    server.upsert({2: "unmerged"})
    assert ok(server.column("DELETE", "v"))["definition"]["indexes"] == []
    server.write({"id": 3, "v": 7})
    server.crash_and_restart()
    assert server.rows() == {1: None, 2: None, 3: 7}
    error(server.column("DELETE", "id"), 409)
    error(server.column("DELETE", "absent"), 404)


CHANGES = {
    "widen": lambda server: server.column("PATCH", "n", type="int64"),
    "rename": lambda server: server.column("PATCH", "n", name="step"),
    "drop": lambda server: server.column("DELETE", "v"),
    "reshard": lambda server: server.define(shards=3),
    "backfill": lambda server: server.backfill({"id": 1, "v": "filled"}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_crash_between_any_two_commits_of_a_change_loses_nothing(serve, disk, change):
    """Each commit in turn is held at its sync until the server is killed."""
    server, commits = serve(env=disk.env), 0
    kinds, indexes = columns(id="int64", n="int32", v="string"), [{"column": "n", "type": "btree"}]
    while True:
        commits += 1
        server.create(columns=kinds, sequence="n", indexes=indexes, freshness="1h")
        server.write([{"id": key, "n": 5, "v": "a"} for key in range(9)])
        last = server.optimize() + commits
        server.write({"id": 9, "n": 5, "v": "a"})

        def attempt():
            try:
                CHANGES[change](server)
            except requests.RequestException:
                return

        # A manifest's name counts down from the largest number.
        with disk.during("stall", f"_versions/{2**64 - 1 - (last + 1)}"):
            changing = threading.Thread(target=attempt)
            changing.start()
            versions = server.path() / "_versions"
            held = f"{2**64 - 1 - (last + 1)}*"
            eventually(lambda: not changing.is_alive() or list(versions.glob(held)))  # noqa: B023
            was_cut = changing.is_alive()
            server.kill()
            changing.join()
        server.start()
        sequence = server.definition()["sequence"]
        assert server.write([{"id": key, sequence: 4} for key in range(11)])["stale"] == 10
        assert CHANGES[change](server).status_code in (200, 404)
        server.optimize()
        found = by_key(server.synced(), value=server.definition()["sequence"])
        assert found == dict.fromkeys(range(10), 5) | {10: 4}
        ok(server.call("DELETE", "tables/t"))
        if not was_cut:
            break
    assert commits > 1 or change != "rename"


def test_changes_fail_no_write_and_no_read(server):
    server.create(columns=columns(id="int64", v="string", n="int8"), freshness="200ms")
    workload = Workload(3)
    workload.start(server)
    steps = [lambda count=count: server.define(shards=count) for count in (4, 2, 5, 1)]
    steps += [
        lambda kind=kind: server.column("PATCH", "n", type=kind) for kind in ("int32", "int64")
    ]
    steps += [lambda: server.column("PATCH", "n", name="m"), lambda: server.column("DELETE", "m")]
    done, failures = threading.Event(), []

    def read():
        while not done.is_set():
            response = server.call("POST", "sql", json={"sql": "SELECT count(v) FROM t"})
            failures.extend([] if response.ok else [response.text])

    reader = threading.Thread(target=read)
    reader.start()
    try:
        for step in steps:
            before = workload.acknowledged()
            eventually(lambda at=before: workload.acknowledged() > at + 5)
            ok(step())
    finally:
        done.set()
        reader.join()
        workload.stop()
    assert workload.acknowledged() and failures == []
    server.crash_and_restart()
    workload.check(server.rows())


def test_lances_sharding_follows_a_resharding(server):
    server.create(shards=2, mem_wal_index=True)
    ok(server.define(shards=5))
    details = server.dataset().mem_wal_index_details()
    assert details["num_shards"] == 5
    assert details["sharding_specs"][0]["fields"][0]["parameters"]["num_buckets"] == "5"
    error(server.define(shards=0), 400)
    server.create("binary", columns=columns(id="binary"))
    error(server.define("binary", shards=2), 400)


def cut_off_shard(server, disk, bucket, send):
    """Kills the server once the other shards have their part of what `send` sends."""
    with disk.during("stall", f"{shard_id(bucket)}/wal"):
        send()
        eventually(lambda: server.status()["memtable_rows"] > 0)
        server.kill()


def test_a_request_that_reached_some_shards_is_completed_after_a_resharding(serve, disk):
    server = serve(env=disk.env)
    server.create(shards=4, freshness="1h")
    rows, once = [{"id": n, "v": "first"} for n in range(100)], {"idempotency-key": "k"}

    def send():
        with pytest.raises(requests.Timeout):
            requests.post(f"{server.url}/api/v1/tables/t/rows", json=rows, headers=once, timeout=1)

    cut_off_shard(server, disk, 3, send)
    arrived = set(server.start().rows())
    assert 0 < len(arrived) < 100
    ok(server.define(shards=3))
    server.upsert(dict.fromkeys(arrived, "later"))
    ok(server.define(shards=5))
    server.crash_and_restart()
    error(server.post(rows[:1], headers=once), 422)
    server.write(rows, headers=once)
    assert server.rows() == {n: "later" if n in arrived else "first" for n in range(100)}


@pytest.mark.parametrize("key", [[], ["id"]])
def test_records_that_reached_some_shards_are_applied_once_after_a_resharding(
    serve, broker, disk, key
):
    topic = broker.topic(partitions=4)
    server = serve(env=disk.env)
    server.create(key=key, shards=4, freshness="1h")
    server.kill()
    server.config = topic.source()
    server.start()

    def send():
        with server.suspended():
            for partition in range(4):
                topic.send_ids(range(partition, 400, 4), partition=partition)

    cut_off_shard(server, disk, 3, send)
    server.config = None
    arrived = set(server.start().rows())
    assert 0 < len(arrived) < 400
    ok(server.define(shards=3))
    if key:
        server.upsert(dict.fromkeys(arrived, "later"))
    server.config = topic.source()
    server.crash_and_restart()
    server.drained(400)
    ok(server.define(shards=2))
    topic.send_ids([400])
    server.crash_and_restart()
    server.drained(401)
    assert server.rows() == {n: "later" if key and n in arrived else f"v{n}" for n in range(401)}


def test_records_widen_a_column_that_the_config_declares_narrower(serve, broker):
    topic = broker.topic()
    declared = '[tables.t]\nkey = ["id"]\ncolumns = [{name = "v", type = "int32"}]\n'
    topic.send([{"id": 1, "v": 1}, {"id": 2, "v": 2**40}])
    server = serve(config=declared + topic.source())
    server.drained(2)
    server.crash_and_restart()
    assert server.rows() == {1: 1, 2: 2**40}
