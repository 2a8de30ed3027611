"""Reaching into `json` columns, whether they hold text or Lance's binary encoding."""

import json

import lance
import lancedb
import pyarrow as pa
import pytest

from support.server import columns, error, ok

DOCUMENTS = {
    1: {"user": {"name": "it's", "age": -3}, "tags": ["a", "b"]},
    2: {"user": {"name": "b", "age": 40.5}, "tags": []},
    3: "text",
    4: None,
}


def rows(documents, kind):
    texts = [document and json.dumps(document) for document in documents.values()]
    vectors = pa.array([[key, 0] for key in documents], pa.list_(pa.float32(), 2))
    return pa.table({"id": list(documents), "doc": pa.array(texts, kind), "vector": vectors})


@pytest.fixture(params=["text", "binary", "taken on"])
def table(request, serve, location):
    """Rows 1 and 3 are in the base table, and the others in a MemTable."""
    merged, fresh = ({key: DOCUMENTS[key] for key in keys} for keys in [(1, 3), (2, 4)])
    server, kind = serve(), pa.string() if request.param == "text" else pa.json_()
    if request.param == "text":
        server.create(columns=columns(id="int64", doc="json", vector="vector(2)"))
    if request.param == "taken on":
        lance.write_dataset(rows(merged, kind), location / "t.lance")
        ok(server.define(key=["id"]), 201)
    else:
        server.write(rows(merged, kind), key="id")
        server.sync()
    ok(server.define(freshness="1h"))
    server.write(rows(fresh, kind))
    return server


def test_sql_reaches_into_json(table):
    def column(expression):
        return [row["v"] for row in table.sql(f"SELECT {expression} AS v FROM t ORDER BY id")]

    assert column("doc") == list(DOCUMENTS.values())
    assert column("doc->'user'->>'name'") == ["it's", "b", None, None]
    assert column("doc->'tags'") == [["a", "b"], [], None, None]
    assert column("doc->'tags'->>1") == ["b", None, None, None]
    assert column("(doc->'user'->>'age')::double") == [-3, 40.5, None, None]
    assert column("json_get_int(doc, 'user', 'age')") == [-3, None, None, None]
    assert column("json_get_float(doc, 'user', 'age')") == [-3, 40.5, None, None]
    assert column("json_get(doc, 'user', 'age')") == [-3, 40.5, None, None]
    assert column("json_length(doc, 'tags')") == [2, 0, None, None]
    assert column("json_contains(doc, 'user')")[:3] == [True, True, False]
    assert table.sql("SELECT id FROM t WHERE doc->'user'->>'name' = 'b'") == [{"id": 2}]
    assert table.sql("SELECT id FROM t WHERE doc = '\"text\"'") == [{"id": 3}]


@pytest.mark.parametrize(
    ("condition", "keys"),
    [
        ("doc->'user'->>'name' = 'it''s'", [1]),
        ("id > 1 AND 'b' = `doc`->'user'->>'name'", [2]),
        ("CAST(doc->'user'->>'age' AS DOUBLE) < 50", [1, 2]),
        ("json_get_string(json_get(doc, 'user'), 'name') = 'b'", [2]),
        ("json_exists(doc, '$.tags[0]')", [1]),
        ("json_length(doc, 'tags') = 0", [2]),
        ("doc = '\"text\"'", [3]),
        ("doc IS NULL", [4]),
    ],
)
def test_filters_reach_into_json(table, condition, keys):
    remote = lancedb.connect("db://memwal", api_key="-", host_override=table.url)
    assert [row["id"] for row in table.search(vector=[0, 0], filter=condition)] == keys
    found = remote.open_table("t").search().where(condition).to_arrow()
    assert sorted(found["id"].to_pylist()) == keys
    assert [row["id"] for row in table.search(vector=[0, 0], filter=condition)] == keys


def test_lances_json_type_stays_one_that_pylance_can_query(server):
    server.write(rows(DOCUMENTS, pa.json_()), key="id")
    server.write([{"id": 5, "doc": {"user": {"name": "b"}}}])
    server.optimize()
    named = "json_get_string(json_get(doc, 'user'), 'name') = 'b'"
    assert sorted(server.dataset().to_table(filter=named)["id"].to_pylist()) == [2, 5]
    broken = pa.table({"id": [6], "doc": pa.array(["{"], pa.json_())})
    assert error(server.post(broken), 422)["column"] == "doc"
    server.sync()
