"""The ways out when a column's values stop fitting its type."""

from decimal import Decimal

import pyarrow as pa
import pytest

from support.records import avro, letters, record, registered
from support.server import columns, error, ok


def test_a_decimal_gains_digits_and_scale(server):
    def send(key, text, kind):
        server.write(pa.table({"id": [key], "v": pa.array([Decimal(text)], kind)}), key="id")

    send(1, "1234.56", pa.decimal128(6, 2))
    server.sync()
    send(2, "1.2345", pa.decimal128(12, 4))
    send(3, "1" + "0" * 50, pa.decimal256(60, 0))
    assert server.rows() == {1: Decimal("1234.56"), 2: Decimal("1.2345"), 3: Decimal(10**50)}
    assert "`v`" in error(server.post([{"id": 4, "v": "1" * 76}]), 422)["message"]


def test_a_typed_sources_integer_is_followed_to_text(serve, broker, registry):
    topic = broker.topic()
    topic.send([avro(registry, topic, record("Row", id="long", v="int"), {"id": 1, "v": -7})])
    server = serve(config='[tables.t]\nkey = ["id"]\n' + topic.source(registered(registry)))
    server.drained(1)
    topic.send(
        [
            avro(registry, topic, record("Row", id="long", v="string"), {"id": 2, "v": "007"}),
            avro(registry, topic, record("Row", id="long", v="int"), {"id": 3, "v": 8}),
        ]
    )
    server.drained(3)
    assert server.rows() == {1: "-7", 2: "007", 3: "8"}


@pytest.mark.parametrize(
    ("kind", "expected"), [("string", ["7", "anon-1", "8"]), ("json", [7, "anon-1", 8])]
)
def test_one_call_lets_both_kinds_of_value_load(serve, broker, kind, expected):
    topic = broker.topic()
    topic.send([{"id": 1, "uid": 7}, {"id": 2, "uid": "anon-1"}])
    server = serve(config='[tables.t]\nkey = ["id"]\n' + topic.source())
    server.drained(2)
    assert len(letters(server)) == 1
    ok(server.column("PATCH", "uid", type=kind))
    ok(server.control("replay"))
    topic.send([{"id": 3, "uid": 8}])
    server.drained(3)
    assert [row["uid"] for row in server.lookup([1, 2, 3])] == expected


@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        ("bool", True, "true"),
        ("float32", 0.1, "0.1"),
        ("decimal(5,2)", "1.50", "1.50"),
        ("timestamp(ns)", "2025-02-03T04:05:06.123456789Z", "2025-02-03T04:05:06.123456789Z"),
        ("uuid", "3f2b8c1e-0000-4000-8000-00000000beef", "3f2b8c1e-0000-4000-8000-00000000beef"),
        ("binary", "AP8=", "AP8="),
        ("vector(2)", [1.5, 2.5], "[1.5,2.5]"),
        ("struct<a: list<int8>>", {"a": [1]}, '{"a":[1]}'),
        ("map<string, int8>", {"k": 1}, '{"k":1}'),
    ],
)
def test_any_column_becomes_text_and_comes_back(server, kind, value, text):
    server.create(columns=columns(id="int64", v=kind))
    server.write([{"id": 1, "v": value}, {"id": 2}])
    in_json = float(value) if kind.startswith("decimal") else value
    for wanted, expected in [("string", text), (kind, value), ("json", in_json), (kind, value)]:
        ok(server.column("PATCH", "v", type=wanted))
        assert (server.types()["v"], [row["v"] for row in server.lookup([1, 2])]) == (
            wanted,
            [expected, None],
        )
    server.check()


def test_text_becomes_another_type_only_if_every_live_value_converts(server):
    server.create(indexes=[{"column": "v", "type": "btree"}])
    server.upsert({1: "10", 2: "9", 3: "many"})
    server.optimize()
    assert "many" in error(server.column("PATCH", "v", type="int32"), 409)["message"]
    assert "key" in error(server.column("PATCH", "id", type="string"), 409)["message"]
    assert server.rows() == {1: "10", 2: "9", 3: "many"}
    server.delete([3])
    ok(server.column("PATCH", "v", type="int32"))
    server.optimize()
    assert server.dataset().to_table(filter="v > 9").to_pylist() == [{"id": 1, "v": 10}]
    assert server.status()["indexes"][0]["unindexed_rows"] == 0


def test_nested_fields_are_renamed_retyped_and_dropped(server):
    def row(key, **stop):
        return {"id": key, "trip": {"stops": [stop], "note": "n"}}

    server.write([row(1, city="A", zip=1, old=True)], key="id")
    server.sync()
    server.write([row(2, city="B", zip=2, old=False)])
    ok(server.column("PATCH", "trip.stops.city", name="town"))
    ok(server.column("PATCH", "trip.stops.zip", type="string"))
    ok(server.column("DELETE", "trip.stops.old"))
    assert "already" in error(server.column("PATCH", "trip.stops.zip", name="town"), 409)["message"]
    error(server.column("DELETE", "trip.stops.old"), 404)
    server.write([row(3, town="C", zip="N1", old="again")])
    server.crash_and_restart()
    expected = [
        row(1, town="A", zip="1", old=None),
        row(2, town="B", zip="2", old=None),
        row(3, town="C", zip="N1", old="again"),
    ]
    assert server.lookup([1, 2, 3]) == expected
    server.optimize()
    assert server.dataset().to_table().sort_by("id").to_pylist() == expected


@pytest.mark.parametrize("batch", [5000, 100])
def test_an_object_whose_names_keep_changing_becomes_json(server, batch):
    events = [{"id": n, "exp": {f"test_{n}": "A"}} for n in range(5000)]
    for first in range(0, len(events), batch):
        server.write(events[first : first + batch], key="id")
    assert server.types()["exp"] == "json"
    assert server.sql("SELECT * FROM t ORDER BY id") == events
    server.optimize()
    assert sum(file.stat().st_size for file in server.path().rglob("*")) < 3 << 20
