"""Reads and deletes by key, and the forms that an answer takes."""

import pyarrow as pa
import pytest

from support.server import ARROW, columns, error, ok

EVERY_TYPE = {
    "flag": ("bool", True),
    "big": ("uint64", 2**64 - 1),
    "small": ("float32", 0.1),
    "odd": ("float64", "-inf"),
    "price": ("decimal(10,2)", "-12.30"),
    "Some Text": ("string", 'a "b",\nc'),
    "blob": ("binary", "AP8="),
    "day": ("date", "1969-12-31"),
    "hour": ("time", "01:02:03.000004"),
    "at": ("timestamp", "2025-03-04T05:06:07.000008Z"),
    "doc": ("json", {"a": [1, None, 12345678901234567890123]}),
    "word": ("json", "just a string"),
    "vec": ("vector(2)", [1.5, -2.0]),
    "nested": ("list<struct<p: decimal(5,1), j: json>>", [{"p": "1.5", "j": {"k": 1}}, None]),
}


@pytest.mark.parametrize("level", ["memtable", "generation", "base"])
def test_every_type_comes_back_as_it_was_posted(serve, disk, level):
    server = serve(env=disk.env)
    types = {name: spelling for name, (spelling, _) in EVERY_TYPE.items()}
    server.create(columns=columns(id="int64", **types), freshness="1h")
    full = {"id": 1} | {name: value for name, (_, value) in EVERY_TYPE.items()}
    rows = [full, dict.fromkeys(full) | {"id": 2}]
    server.write(rows)
    if level == "generation":
        disk.set("fail", "t.lance/_transactions")
    if level != "memtable":
        server.call("POST", "tables/t/sync")
    assert server.status()[f"{level}_rows"] == 2
    assert ok(server.call("GET", "tables/t/rows/1")) == full
    assert server.lookup([2, 3, 1, 2]) == [rows[1], full, rows[1]]
    assert server.sql("SELECT * FROM t ORDER BY id") == rows
    assert server.sql("SELECT id FROM t WHERE \"Some Text\" LIKE 'a%' AND nested[1]['p'] > 1") == [
        {"id": 1}
    ]


def test_rows_from_before_a_column_have_null_in_it_at_every_level(serve, disk):
    server = serve(env=disk.env)
    server.create(columns=columns(id="int64", s="struct<a: int64>"), freshness="1h")
    server.write({"id": 1, "s": {"a": 1}})
    server.sync()
    disk.set("fail", "t.lance/data")
    server.write({"id": 2, "s": {"a": 2}})
    error(server.call("POST", "tables/t/sync"), 503)
    server.write({"id": 3, "s": {"a": 3}})
    server.write({"id": 4, "s": {"a": 4, "b": "x"}, "new": 4})
    expected = [{"id": n, "s": {"a": n, "b": None}, "new": None} for n in (1, 2, 3)]
    expected.append({"id": 4, "s": {"a": 4, "b": "x"}, "new": 4})
    assert server.lookup([1, 2, 3, 4]) == server.sql("SELECT * FROM t ORDER BY id") == expected
    assert server.sql("SELECT count(new) AS some, count(*) AS n FROM t") == [{"some": 1, "n": 4}]


def test_a_path_has_one_segment_for_each_key_column(server):
    server.create(columns=columns(v="int64", b="int32", a="string"), key=["a", "b"], shards=4)
    row = {"v": 1, "b": -7, "a": "x/y %é?"}
    server.write([row, {"a": "", "b": 0}])
    path = "tables/t/rows/x%2Fy%20%25%C3%A9%3F/-7"
    for _ in range(2):
        assert ok(server.call("GET", path)) == row
        assert server.lookup([{"a": "", "b": 0}]) == [{"v": None, "b": 0, "a": ""}]
        server.sync()
    assert ok(server.call("DELETE", path))["accepted"] == 1
    assert "no such row" in error(server.call("GET", path), 404)["message"]
    error(server.call("GET", "tables/t/rows/x"), 400)
    assert error(server.call("GET", "tables/t/rows/x/seven"), 422)["column"] == "b"
    error(server.call("GET", "tables/none/rows/1"), 404)
    assert server.lookup([]) == []


def test_answers_come_as_csv_or_arrow_by_accept(server):
    server.create()
    values = {1: 'a,"b"\n', 2: "", 3: None, -4: "=1+1"}
    server.upsert(values)

    def ask(accept):
        body = {"keys": [{"id": key} for key in values]}
        return server.call("POST", "tables/t/lookup", json=body, headers={"accept": accept})

    assert ask("text/csv").text == 'id,v\n1,"a,""b""\n"\n2,""\n3,\n-4,\'=1+1\n'
    assert ask("text/csv; formulas=raw").text.endswith("\n-4,=1+1\n")
    table = pa.ipc.open_stream(ask(ARROW["content-type"]).content).read_all()
    assert table.to_pydict() == {"id": list(values), "v": list(values.values())}
