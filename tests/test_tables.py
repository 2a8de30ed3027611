"""Creating, changing, taking on and dropping tables."""

import os
import time

import lance
import pyarrow as pa
import pytest

from support.server import by_key, columns, error, ok
from support.waiting import eventually


def test_a_definition_is_stored_with_its_defaults(server):
    server.create()
    server.crash_and_restart()
    [table] = ok(server.call("GET", "tables"))["tables"]
    assert table["name"] == "t"
    assert table["definition"] == {
        "columns": [
            {"name": "id", "type": "int64", "nullable": False},
            {"name": "v", "type": "string", "nullable": True},
        ],
        "key": ["id"],
        "shards": 1,
        "sequence": None,
        "indexes": [],
        "evolve": True,
        "stable_row_ids": False,
        "mem_wal_index": False,
        "freshness": "10s",
        "retain": "1h",
    }
    assert (
        ok(server.define(**table["definition"]))["status"]["version"] == table["status"]["version"]
    )


def test_a_put_may_add_columns_but_not_contradict(server):
    server.create()
    server.upsert({1: "a"})
    ok(server.define(columns=columns(n="int32"), freshness="1s"))
    for change in ({"key": ["v"]}, {"stable_row_ids": True}, {"columns": columns(v="int64")}):
        assert error(server.define(**change), 409)["code"] == "conflict"
    assert server.synced().to_pylist() == [{"id": 1, "v": "a", "n": None}]


@pytest.mark.parametrize(
    ("definition", "advice"),
    [
        ({"columns": []}, "at least one column"),
        ({"columns": columns(id="int64"), "key": ["other"]}, "`other`"),
        ({"columns": columns(id="float64"), "key": ["id"]}, "use `string`"),
        ({"columns": columns(id="integer")}, "integer"),
        ({"columns": columns(id="int64"), "shards": 1025}, "1024"),
        ({"columns": columns(id="int64"), "shard": 2}, "did you mean `shards`"),
        ({"columns": columns(_tombstone="bool")}, "reserves"),
        ({"columns": columns(id="int64"), "freshness": "soon"}, "duration"),
    ],
)
def test_a_bad_definition_creates_nothing(server, definition, advice):
    assert advice in error(server.define(**definition), 400)["message"]
    assert list(server.data.glob("*.lance")) == []


def test_rows_reach_the_base_table_within_freshness_unasked(server):
    server.create(freshness="2s")
    server.upsert({1: "a"})
    eventually(lambda: server.dataset().count_rows() == 1, seconds=8)


def test_a_full_memtable_is_flushed_early(serve):
    server = serve(config='memtable_size = "64KiB"')
    server.create(freshness="1h")
    server.upsert({n: "x" * 100 for n in range(1000)})
    eventually(lambda: server.dataset().count_rows() == 1000)


def test_composite_keys_are_compared_whole(server):
    server.create(columns=columns(a="string", b="string", v="int64"), key=["a", "b"], shards=3)
    keys = [("x", "yz"), ("xy", "z"), ("x\0", "z"), ("x", "\0z"), ("", "")]
    server.write([{"a": a, "b": b, "v": 0} for a, b in keys])
    server.sync()
    server.write([{"a": "x", "b": "yz", "v": 1}])
    server.write([{"a": "x\0", "b": "z"}], op="delete")
    found = sorted(tuple(row.values()) for row in server.synced().to_pylist())
    assert found == [("", "", 0), ("x", "\0z", 0), ("x", "yz", 1), ("xy", "z", 0)]


def test_a_table_without_a_key_keeps_every_row(server):
    server.create(key=[], shards=2)
    for _ in range(3):
        server.upsert({1: "a"})
    assert server.synced()["id"].to_pylist() == [1, 1, 1]
    assert "no key" in error(server.post([{"id": 1}], op="delete"), 400)["message"]


def test_a_table_can_have_1024_shards(serve, disk):
    server = serve(env=disk.env)
    server.create(shards=1024, freshness="1h")
    rows = {n: str(n) for n in range(3000)}
    server.upsert(rows)
    server.crash_and_restart()
    assert server.rows() == rows


def test_deletes_work_with_nested_and_required_columns(server):
    nested = columns(id="int64", s="struct<a: int32, b: list<string>>", e="vector(64)")
    server.create(columns=[*nested, {"name": "v", "type": "string", "nullable": False}])

    def row(n):
        vector = [float(n * 64 + i) for i in range(64)]
        return {"id": n, "s": {"a": n, "b": ["x"] * (n % 3)}, "e": vector, "v": str(n)}

    server.write([row(n) for n in range(3000)])
    server.delete(range(0, 3000, 10))
    assert server.synced().to_pylist() == [row(n) for n in range(3000) if n % 10]
    [fragment] = server.dataset().get_fragments()
    assert fragment.physical_rows == 3300, "the generation's file was not adopted"
    server.dataset().validate()


def test_a_large_generations_strings_are_compressed_by_compaction_instead(server):
    server.create(freshness="1h")
    rows = {n: f"row number {n} " + "of a text that repeats itself " * 60 for n in range(10_000)}
    server.write(pa.table({"id": list(rows), "v": list(rows.values())}))

    def size():
        [fragment] = server.dataset().get_fragments()
        return fragment.metadata.files[0].file_size_bytes

    assert server.rows() == rows
    adopted = size()
    server.delete(range(200))
    server.optimize()
    assert size() < adopted / 2
    assert server.rows() == {n: rows[n] for n in range(200, 10_000)}


def test_an_existing_table_is_taken_on_and_its_duplicates_are_replaced(server):
    rows = pa.table({"id": [1, 1, 2, 2], "v": ["a", "b", "c", "d"]})
    lance.write_dataset(rows, server.path(), max_rows_per_file=3)
    files = set((server.path() / "data").iterdir())
    assert "PUT" in error(server.post([{"id": 1}], key="id"), 409)["message"]
    ok(server.define(key=["id"]), 201)
    assert set((server.path() / "data").iterdir()) == files
    server.upsert({1: "new"})
    server.delete([2])
    assert server.rows() == {1: "new"}


@pytest.mark.parametrize("way", ["put", "declaration"])
def test_a_table_that_is_taken_on_keeps_its_history_until_retain_is_set(new_server, way):
    config = '[tables.t]\nkey = ["id"]' if way == "declaration" else None
    server = new_server("--gc-grace", "0s", config=config)
    for key in range(5):
        lance.write_dataset(pa.table({"id": [key], "v": ["old"]}), server.path(), mode="append")
    two_days_ago = time.time() - 2 * 24 * 3600
    for path in server.path().rglob("*"):
        os.utime(path, (two_days_ago, two_days_ago))
    server.start()
    if way == "put":
        ok(server.define(key=["id"]), 201)
    for _ in range(2):
        server.upsert({0: "new"})
        server.optimize()
        server.crash_and_restart()
    for version in range(1, 6):
        old = server.dataset(version=version).to_table()
        assert by_key(old) == dict.fromkeys(range(version), "old")
    assert server.definition()["retain"] == "forever"

    ok(server.define(retain="1h"))
    server.optimize()
    assert server.dataset().versions()[0]["version"] == 5


def test_retain_can_be_forever_on_any_table(serve):
    server = serve("--gc-grace", "0s")
    definition = server.create(retain="forever")["definition"]
    assert ok(server.define(**definition))["definition"]["retain"] == "forever"
    server.upsert({1: "a"})
    server.crash_and_restart()
    latest = server.optimize()
    assert [each["version"] for each in server.dataset().versions()] == list(range(1, latest + 1))


def test_a_table_with_null_keys_is_not_taken_on(server):
    lance.write_dataset(pa.table({"id": [1, None]}), server.path())
    assert "null" in error(server.define(key=["id"]), 409)["message"]
    assert server.dataset().version == 1


def test_a_dropped_table_leaves_no_rows_to_its_successor(server):
    server.create(shards=2)
    server.upsert({1: "merged"})
    server.sync()
    server.upsert({2: "logged"})
    ok(server.call("DELETE", "tables/t"))
    error(server.call("GET", "tables/t"), 404)
    server.create(shards=3)
    server.upsert({3: "new"})
    server.crash_and_restart()
    assert server.rows() == {3: "new"}
