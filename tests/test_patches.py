"""Patches and backfills set some columns, and leave the others."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest

from support.server import by_key, columns, error, ok
from support.tables import COLUMNS, INDEXES, check_indexes, indexed_rows

TWO = columns(id="int64", a="string", b="string")


def table(server):
    return {row.pop("id"): tuple(row.values()) for row in server.synced().to_pylist()}


@pytest.mark.parametrize("move", ["nothing", "sync", "crash_and_restart"])
def test_an_absent_field_keeps_its_value_and_a_null_clears_it(server, move):
    server.create(columns=TWO, shards=2)
    server.write([{"id": n, "a": "a", "b": "b"} for n in range(1, 6)])
    server.delete([5])
    getattr(server, move, lambda: None)()
    patches = [{"id": 1, "a": "A"}, {"id": 2, "b": None}, {"id": 3}, {"id": 5, "b": "B"}]
    patches += [{"id": 4, "a": "A"}, {"id": 4, "b": "B"}, {"id": 6, "a": "A"}]
    assert server.write(patches, op="patch")["accepted"] == 7
    server.crash_and_restart()
    assert table(server) == {
        1: ("A", "b"),
        2: ("a", None),
        3: ("a", "b"),
        4: ("A", "B"),
        5: (None, "B"),
        6: ("A", None),
    }


def test_csv_and_arrow_patch_the_columns_that_they_have(server):
    server.create(columns=TWO)
    server.write([{"id": n, "a": "a", "b": "b"} for n in (1, 2, 3)])
    server.write(b"ID,B\n1,B\n2,\n", op="patch")
    server.write(pa.table({"new": [7], "id": [3]}), op="patch")
    assert table(server) == {1: ("a", "B", None), 2: ("a", None, None), 3: ("a", "b", 7)}


def test_concurrent_patches_of_different_columns_all_survive(server):
    names = [f"c{n}" for n in range(6)]
    server.create(columns=columns(id="int64", **dict.fromkeys(names, "int64")), freshness="50ms")

    def count_up(name):
        for value in range(30):
            server.write([{"id": key, name: value} for key in range(5)], op="patch")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(count_up, names))
    assert table(server) == dict.fromkeys(range(5), (29,) * 6)


def test_a_patch_that_inserts_needs_the_required_columns(server):
    server.create(columns=[*TWO[:2], TWO[2] | {"nullable": False}], shards=2)
    server.write({"id": 1, "b": "b"})
    rows = [{"id": 1, "a": "A"}, {"id": "x"}, {"id": 2, "a": "A"}, {"id": 3, "b": "B"}]
    rows += [{"id": 3, "a": "A"}, {"id": 1, "b": None}]
    assert error(server.post([rows[0], rows[2]], op="patch"), 422)["row"] == 2
    assert table(server) == {1: (None, "b")}
    rejected = server.write(rows, op="patch", on_error="skip")["rejected"]
    assert [(bad["row"], bad["column"]) for bad in rejected] == [(2, "id"), (3, "b"), (6, "b")]
    assert table(server) == {1: ("A", "b"), 3: ("A", "B")}


def test_patches_whose_rows_would_not_fit_in_memory_are_refused(serve):
    server = serve("--memory", "32MiB")
    server.create(columns=TWO)
    for key in range(20):
        server.write({"id": key, "a": "x" * 1_000_000})
    patches = [{"id": key, "b": "B"} for key in range(20)]
    with ThreadPoolExecutor(1) as pool:
        upserts = pool.submit(lambda: [server.write({"id": -1}) for _ in range(40)])
        while not upserts.done():
            assert "backfill" in error(server.post(patches, op="patch"), 503)["message"]
    assert len(upserts.result()) == 40
    assert ok(server.backfill(patches))["accepted"] == 20
    server.create("keyless", key=[])
    error(server.post({"id": 1}, "keyless", op="patch"), 400)


def test_a_backfill_comes_over_earlier_writes_and_under_later_ones(server):
    server.create(columns=TWO, shards=2, freshness="1h")
    server.write([{"id": n, "a": "a", "b": "b"} for n in range(4)])
    server.sync()
    server.write({"id": 1, "a": "unmerged", "b": "b"})
    server.delete([3])
    rows = [{"id": 0, "label": 0.5}, {"id": 1, "b": None}, {"id": 3, "b": "B"}, {"id": 9}]
    rows += [{"id": 2, "b": "B"}, {"id": 0, "b": "B"}]
    once = {"idempotency-key": "k"}
    reply = ok(server.backfill(rows, headers=once))
    assert (reply["accepted"], reply["unknown_keys"]) == (4, [{"id": 3}, {"id": 9}])
    assert by_key(server.dataset().to_table(), value="b") == {0: "B", 1: None, 2: "B"}

    server.write({"id": 2, "b": "later"}, op="patch")
    server.crash_and_restart()
    assert ok(server.backfill(rows, headers=once)) == reply
    error(server.backfill(rows[:1], headers=once), 422)
    assert table(server) == {
        0: ("a", "B", 0.5),
        1: ("unmerged", None, None),
        2: ("a", "later", None),
    }


@pytest.mark.parametrize("stable_row_ids", [False, True])
def test_a_backfill_rewrites_only_its_columns_and_their_indexes_catch_up(server, stable_row_ids):
    server.create(columns=COLUMNS, indexes=INDEXES, stable_row_ids=stable_row_ids, freshness="1h")
    model = dict.fromkeys(range(3000), 0)
    server.write(indexed_rows(model))
    before = server.optimize()
    [old_file] = server.dataset().get_fragments()[0].metadata.files

    ok(server.backfill(pa.table({"id": range(10), "v": [7] * 10})))
    dataset = server.dataset()
    assert dataset.get_fragments()[0].metadata.files[0].path == old_file.path
    unindexed = {index["column"]: index["unindexed_rows"] for index in server.status()["indexes"]}
    assert unindexed == {"v": 3000, "color": 0, "text": 0, "vector": 0}
    assert dataset.count_rows("v = 7") == 10
    if stable_row_ids:
        changes = ok(server.call("GET", "tables/t/changes", params={"from": before}))["rows"]
        assert [(row["_change"], row["id"]) for row in changes] == [
            ("update", n) for n in range(10)
        ]

    changed = {key: key % 11 for key in range(0, 3000, 7)} | dict.fromkeys(range(10), 7)
    ok(server.backfill(indexed_rows(changed)))
    assert len(server.search(text="word2", k=3000)) == sum(v % 5 == 2 for v in changed.values())
    server.optimize()
    assert {index["unindexed_rows"] for index in server.status()["indexes"]} == {0}
    check_indexes(server.dataset(), model | changed)


def test_a_backfill_works_on_adopted_files_with_deletes_and_required_columns(server):
    server.create(columns=[*TWO[:2], TWO[2] | {"nullable": False}], freshness="1h")
    noise = np.random.default_rng(0)
    server.write([{"id": n, "a": noise.bytes(500).hex(), "b": "b"} for n in range(2000)])
    server.delete([0])
    server.sync()
    assert server.sql("SELECT count(b) AS n FROM t WHERE b <> ''") == [{"n": 1999}]
    error(server.backfill({"id": 1, "b": None}), 422)
    ok(server.backfill({"id": 1, "b": "B"}))
    server.optimize()
    assert by_key(server.synced(), value="b") == dict.fromkeys(range(2, 2000), "b") | {1: "B"}
    server.dataset().validate()


@pytest.mark.parametrize("history", ["kept", "cleaned up", "cleaned up but for a tag"])
def test_patches_and_lookups_see_what_another_program_has_just_committed(server, history):
    def commit_twice(value):
        version = server.sync()
        if "tag" in history:
            server.dataset().tags.create(f"v{version}", version)
        for text in ["between", value]:
            server.dataset().update({"b": f"'{text}'"})
        if "cleaned up" in history:
            server.dataset().cleanup_old_versions(
                timedelta(0), delete_unverified=True, error_if_tagged_old_versions=False
            )

    server.write({"id": 1, "a": "old", "b": "old"}, key="id")
    commit_twice("newer")
    assert server.lookup([1]) == [{"id": 1, "a": "old", "b": "newer"}]
    commit_twice("newest")
    server.write({"id": 1, "a": "patched"}, op="patch")
    assert server.synced().to_pylist() == [{"id": 1, "a": "patched", "b": "newest"}]
