"""SQL reads everything, and changes nothing."""

import json
import subprocess

import pyarrow as pa
import pytest
import requests

from support.server import BINARY, columns, error, ok


def refusal(server, sql, status=400):
    return error(server.call("POST", "sql", json={"sql": sql}), status)["message"]


def test_tables_are_joined_across_their_levels(server):
    server.create("users")
    server.upsert({1: "old", 2: "gone"}, "users")
    server.write([{"user": 1, "n": 5}, {"user": 2, "n": 6}], "Order.Lines", create="true")
    for table in ("users", "Order.Lines"):
        server.sync(table)
    server.upsert({1: "new"}, "users")
    server.delete([2], "users")
    server.write({"user": 1, "n": 7}, "Order.Lines")
    join = 'SELECT v, sum(n) AS n FROM users JOIN "Order.Lines" o ON o.user = id GROUP BY v'
    assert server.sql(join) == [{"v": "new", "n": 12}]
    twice = server.sql("SELECT * FROM users a, users b")
    assert twice == [{"id": 1, "v": "new", "id:1": 1, "v:1": "new"}]
    assert {"users", "Order.Lines"} <= {row["table_name"] for row in server.sql("SHOW TABLES")}
    assert [row["column_name"] for row in server.sql("DESCRIBE users")] == ["id", "v"]
    assert server.sql("SELECT interval '1 day' AS i, 1 / 2 AS n") == [{"i": "P1D", "n": 0}]
    assert "nope" in refusal(server, "SELECT * FROM nope")
    assert "zero" in refusal(server, 'SELECT 1 / (n - 5) FROM "Order.Lines" ORDER BY 1')


def test_filters_reach_lances_indexes_and_prune_shards(server):
    server.create(shards=8, indexes=[{"column": "v", "type": "btree"}], freshness="1h")
    server.upsert({key: str(key) for key in range(100)})
    server.optimize()
    server.upsert({1: "new"})

    def plan(sql):
        return server.sql(f"EXPLAIN {sql}")[-1]["plan"]

    assert "memwal_btree_v" in plan("SELECT id FROM t WHERE v = '1'")
    assert server.sql("SELECT id FROM t WHERE v IN ('1', '2', 'new') ORDER BY id") == [
        {"id": 1},
        {"id": 2},
    ]
    reads_memtable = [
        "StreamingTable" in plan(f"SELECT v FROM t WHERE id = {key}") for key in range(16)
    ]
    assert reads_memtable[1] and sum(reads_memtable) <= 6


# For each type: keys in ascending order, and conditions with the places of the keys that match.
TYPED_KEYS = {
    "timestamp": (
        ["2025-03-01T00:00:00Z", "2025-03-01T00:00:00.5Z", "2025-03-01T01:00:00Z"],
        {
            "k >= '2025-03-01 00:30:00'": [2],
            "'2025-03-01 00:30:00' > k": [0, 1],
            "k > '2025-03-01T00:00:00Z'": [1, 2],
            "k = '2025-03-01T02:00:00+01:00'": [2],
            "k = '2025-03-01T01:00:00Z'": [2],
            "k <> '2025-03-01 01:00:00'": [0, 1],
            "k IN ('2025-03-01', '2025-03-01 01:00:00')": [0, 2],
            "k BETWEEN '2025-03-01 00:00:00' AND '2025-03-01 00:59:00'": [0, 1],
            "k < TIMESTAMP '2025-03-01 00:30:00'": [0, 1],
        },
    ),
    "date": (
        ["2025-03-01", "2025-03-09", "2025-10-01"],
        {"k > '2025-3-5'": [1, 2], "k = '2025-3-9'": [1], "k <= DATE '2025-03-09'": [0, 1]},
    ),
    "time": (
        ["09:00:00", "09:00:00.5", "17:06:00"],
        {"k > '9:30:00'": [2], "k = '17:06'": [2], "k < TIME '10:00:00'": [0, 1]},
    ),
    "decimal(10,2)": (
        ["-2.00", "-1.00", "9.50", "10.00"],
        {
            "k > 9.6": [3],
            "k < '9.6'": [0, 1, 2],
            "k = 9.5": [2],
            "k = '10'": [3],
            "k IN (-1, 10)": [1, 3],
            "k BETWEEN -1.5 AND 9.75": [1, 2],
        },
    ),
}


def create_with_typed_key(server, spelling):
    key = {"name": "k", "type": "string", "canonical": spelling}
    server.create(columns=[key, *columns(n="int64")], key=["k"], shards=4, freshness="1h")
    server.write([{"k": k, "n": n} for n, k in enumerate(TYPED_KEYS[spelling][0])])


def places(server, clauses):
    return [row["n"] for row in server.sql(f"SELECT n FROM t {clauses}")]


@pytest.mark.parametrize("spelling", TYPED_KEYS)
def test_a_key_with_a_canonical_spelling_compares_as_its_type(server, spelling):
    create_with_typed_key(server, spelling)
    expected = TYPED_KEYS[spelling][1]

    def matches():
        return {each: places(server, f"WHERE {each} ORDER BY n") for each in expected}

    assert matches() == expected
    ok(server.define(indexes=[{"column": "k", "type": "btree"}]))
    server.optimize()
    assert matches() == expected


@pytest.mark.parametrize("spelling", ["timestamp", "decimal(10,2)"])
def test_a_key_with_a_canonical_spelling_sorts_as_its_type(server, spelling):
    create_with_typed_key(server, spelling)
    ascending = list(range(len(TYPED_KEYS[spelling][0])))
    assert places(server, "ORDER BY k") == ascending
    scan = {
        "order_by": [{"column_name": "k", "ascending": True, "nulls_first": False}],
        "k": 99,
        "columns": ["n"],
    }
    answer = server.request("POST", "/v1/table/t/query/", json=scan)
    assert answer.ok, answer.text
    assert pa.ipc.open_file(answer.content).read_all()["n"].to_pylist() == ascending
    assert places(server, "WHERE k = (SELECT min(k) FROM t)") == [0]
    assert places(server, "WHERE k = (SELECT max(k) FROM t)") == ascending[-1:]
    is_last = server.sql("SELECT n, k = max(k) OVER () AS is_last FROM t")
    assert [row["n"] for row in is_last if row["is_last"]] == ascending[-1:]


def test_a_key_that_is_cast_keeps_the_type_that_it_was_given(server):
    create_with_typed_key(server, "date")
    moments = "SELECT k::timestamp AS moment FROM t WHERE n = 0"
    later = f"SELECT date_part('hour', moment + INTERVAL '1 hour') AS hour FROM ({moments})"
    assert server.sql(later) == [{"hour": 1}]


def test_a_filter_compares_an_inferred_timestamp_key_as_a_timestamp(server):
    rows = [{"ts": f"2025-03-01T0{hour}:00:00Z", "v": "word"} for hour in (0, 1)]
    server.write(rows, key="ts")
    late = "ts >= '2025-03-01 00:30:00'"
    assert server.sql(f"SELECT * FROM t WHERE {late}") == rows[1:]
    found = server.search(text="word", text_column="v", filter=late)
    assert [row["ts"] for row in found] == [rows[1]["ts"]]
    ok(server.request("POST", "/v1/table/t/delete", json={"predicate": late}))
    assert server.sql("SELECT * FROM t") == rows[:1]


def test_nothing_but_queries_runs_and_no_file_is_touched(server, tmp_path):
    server.create()
    server.upsert({1: "a"})
    secret, copy = tmp_path / "secret.csv", tmp_path / "copy.csv"
    secret.write_text("word\nhidden\n")
    for sql in [
        "DROP TABLE t",
        "DELETE FROM t",
        "INSERT INTO t VALUES (2, 'b')",
        "CREATE VIEW w AS SELECT 1",
        "SELECT * INTO other FROM t",
        "SET datafusion.execution.batch_size = 1",
        "PREPARE p AS SELECT 1",
        "SELECT 1; DROP TABLE t",
        f"COPY t TO '{copy}'",
        f"EXPLAIN ANALYZE COPY t TO '{copy}'",
        f"CREATE EXTERNAL TABLE s STORED AS CSV LOCATION '{secret}'",
        f"SELECT * FROM '{secret}'",
        f"SELECT * FROM read_csv('{secret}')",
        'SELECT * FROM "../data/t"',
        "",
    ]:
        assert "hidden" not in refusal(server, sql)
    assert not copy.exists()
    assert server.rows() == {1: "a"}


def test_deep_queries_are_answered_or_refused_but_never_crash(server):
    server.create()
    server.upsert({1: "a"})
    server.sync()
    assert server.sql("SELECT count(*) AS n FROM t WHERE id" + " + id" * 200 + " > 0") == [{"n": 1}]
    assert server.sql("SELECT 0" + " + 1" * 200 + " AS n") == [{"n": 200}]
    assert (
        len(server.sql(f"SELECT id FROM t WHERE id IN ({str(list(range(-1000, 1000)))[1:-1]})"))
        == 1
    )
    assert len(server.search(text="a b", filter="id" + " + 1" * 200 + " > 0")) == 0
    refusal(server, "SELECT 0" + " + 1" * 4000)
    for sql in ("SELECT 0" + " + 1" * 100_000, "SELECT " + "(" * 1000 + "1" + ")" * 1000):
        refusal(server, sql)


@pytest.mark.parametrize("accept", ["application/json", "text/csv"])
def test_a_failure_half_way_aborts_the_answer(server, accept):
    sql = "SELECT 1 / (value - 200000) FROM generate_series(1, 300000)"
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        server.call("POST", "sql", json={"sql": sql}, headers={"accept": accept})
    assert server.command("sql", sql).returncode == 1


def test_the_command_gives_the_same_answer_with_and_without_a_server(server):
    server.create(shards=2, freshness="1h")
    server.upsert({1: "merged", 2: "replaced", 3: "deleted"})
    server.sync()
    server.upsert({2: "\x1b[2J", 4: None})
    server.delete([3])
    files = set(server.data.rglob("*"))
    expected = {
        "table": "id  v\n1   merged\n2   \\u{1b}[2J\n4   NULL\n",
        "csv": "id,v\n1,merged\n2,\x1b[2J\n4,\n",
    }
    for format, text in expected.items():
        arguments = ["sql", "SELECT * FROM t ORDER BY id", "--format", format]
        assert server.command(*arguments).stdout == text
        assert (
            subprocess.check_output([BINARY, *arguments, "--data", server.data], text=True) == text
        )
    assert set(server.data.rglob("*")) == files
    server.upsert({5: "the writer was not fenced"})
    assert json.loads(
        server.command("sql", "SELECT v FROM t LIMIT 0", "--format", "json").stdout
    ) == {"rows": []}
    missing = server.data / "missing"
    assert subprocess.run([BINARY, "sql", "--data", missing, "SELECT 1"]).returncode == 1
    assert not missing.exists()
