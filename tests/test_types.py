"""Ordinary data keeps its type, whichever program wrote it."""

import datetime as dt
import io
import uuid
from decimal import Decimal

import duckdb
import lance
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest

from support.server import by_key, columns, error, ok

NAME = uuid.UUID("3f2b8c1e-0000-4000-8000-00000000beef")
AT = dt.datetime(2025, 2, 3, 4, 5, 6, 7)
VALUES = {
    "id": [1, 2],
    "text": ["größe", None],
    "number": [0.1, None],
    "flag": [True, None],
    "at": [AT, None],
    "zoned": [AT.replace(tzinfo=dt.UTC), None],
    "day": [AT.date(), None],
    "span": [dt.timedelta(seconds=90), None],
    "price": [Decimal("12.34"), None],
    "bytes": [b"\0\xff", None],
    "tags": [["a", None], None],
    "place": [{"x": 1, "names": ["b"]}, None],
}


def with_category(frame):
    return frame.assign(kind=pd.Categorical(["a", "b"]))


def polars_frame():
    return pl.DataFrame(VALUES).with_columns(kind=pl.Series(["a", "b"], dtype=pl.Categorical))


def from_duckdb(path):
    rows = duckdb.from_arrow(pa.table(VALUES).drop_columns("span"))
    rows.project(
        f"*, MAP {{'a': 1}} AS map, UUID '{NAME}' AS name, [1.5, 2]::FLOAT[2] AS pair"
    ).to_parquet(str(path))


WRITERS = {
    "pyarrow.parquet": lambda path: pq.write_table(pa.table(VALUES), path),
    "pyarrow.feather": lambda path: feather.write_feather(pa.table(VALUES), path),
    "pandas.parquet": lambda path: with_category(pd.DataFrame(VALUES)).to_parquet(path),
    "pandas.feather": lambda path: with_category(pd.DataFrame(VALUES)).to_feather(path),
    "polars.parquet": lambda path: polars_frame().write_parquet(path),
    "polars.feather": lambda path: polars_frame().write_ipc(path),
    "polars.stream": lambda path: polars_frame().write_ipc_stream(path),
    "duckdb.parquet": from_duckdb,
}
READERS = {
    ".parquet": pq.read_table,
    ".feather": feather.read_table,
    ".stream": lambda path: pa.ipc.open_stream(path).read_all(),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_with_its_programs_defaults_loads_unchanged(server, tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    expected = READERS[path.suffix](path)
    server.write(path.read_bytes(), "posted", key="id")
    loaded = server.command("load", "loaded", path, "--key", "id")
    assert loaded.returncode == 0, loaded.stderr
    for table in ["posted", "loaded"]:
        found = server.synced(table).sort_by("id")
        assert found.to_pylist() == expected.to_pylist()
        for field in expected.schema:
            if not any(word in str(field.type) for word in ["view", "dictionary"]):
                assert found[field.name].type == field.type


@pytest.mark.parametrize(
    "spelling",
    [
        *("blob", "uuid", "float16", "duration", "map<string, list<int8>>", "decimal(76,10)"),
        *("vector(3, float16)", "vector(3, uint8)", "list<vector(2)>", "large_string"),
        *("timestamp(ns)", "timestamp(us, Europe/Oslo)", "timestamp(us, local)"),
    ],
)
def test_a_definition_names_the_type(server, spelling):
    server.create(columns=columns(id="int64", v=spelling))
    server.write([{"id": 1}])
    assert (server.types()["v"], server.rows()) == (spelling, {1: None})


def test_field_metadata_is_kept(server):
    member = pa.field("x", pa.int8(), metadata={"unit": "m"})
    place = pa.field("place", pa.struct([member]), metadata={"about": "where"})
    server.write(pa.table([[1], [{"x": 1}]], pa.schema([("id", pa.int64()), place])), key="id")
    stored = server.synced().schema.field("place")
    assert (stored.metadata[b"about"], stored.type[0].metadata[b"unit"]) == (b"where", b"m")


def test_nanoseconds_are_kept_whether_they_come_first_or_later(server):
    coarse, fine = "2025-02-03T04:05:06.500Z", "2025-02-03T04:05:06.123456789Z"
    server.write([{"id": 1, "a": coarse, "b": fine}], key="id")
    server.write([{"id": 2, "a": fine, "b": coarse}])
    assert server.types() == {"id": "int64", "a": "timestamp(ns)", "b": "timestamp(ns)"}
    assert server.lookup([1, 2]) == [
        {"id": 1, "a": coarse, "b": fine},
        {"id": 2, "a": fine, "b": coarse},
    ]


@pytest.mark.parametrize(
    ("keys", "spellings", "between"),
    [
        (
            pa.array([uuid.UUID(int=9), NAME], pa.uuid()),
            [str(NAME), str(NAME).upper()],
            f"'{uuid.UUID(int=10)}'",
        ),
        (pa.array([Decimal("9.5"), Decimal("10.0")]), ["10", "10.00"], "9.7"),
        (pa.array([dt.date(1969, 1, 1), dt.date(2025, 2, 3)]), ["2025-02-03"], "DATE '1970-01-01'"),
        (pa.array([dt.time(9), dt.time(10)]), ["10:00:00", "10:00"], "'09:30:00'"),
        (
            pa.array([0, 3600], pa.timestamp("s", "Europe/Oslo")),
            ["1970-01-01T01:00:00Z", "1970-01-01T02:00:00+01:00"],
            "TIMESTAMP '1970-01-01 00:30:00'",
        ),
    ],
)
def test_a_key_keeps_its_type_and_compares_as_it(server, keys, spellings, between):
    vectors = pa.array([[1, 0], [2, 0]], pa.list_(pa.float32(), 2))
    server.write(pa.table({"id": keys, "v": [1, 2], "vector": vectors}), key="id")
    ok(server.define(shards=3))
    for _ in ["in the base table", "in a MemTable"]:
        for spelling in spellings:
            assert ok(server.call("GET", f"tables/t/rows/{spelling}"))["v"] == 2
        assert server.sql(f"SELECT v FROM t WHERE id > {between}") == [{"v": 2}]
        assert server.sql(f"SELECT v FROM t WHERE id IN ('{spellings[0]}')") == [{"v": 2}]
        found = server.search(vector=[0, 0], filter=f"id > {between}")
        assert [row["v"] for row in found] == [2]
        server.write([{"id": spellings[-1], "v": 2, "vector": [2, 0]}])
    stored = server.synced()
    assert (stored["id"].type, stored.num_rows) == (keys.type, 2)


@pytest.mark.parametrize(
    "column",
    [
        {"type": "decimal(38,2)"},
        {"type": "decimal(60,2)"},
        {"type": "string", "canonical": "decimal(38,2)"},
    ],
)
def test_a_decimal_compares_with_every_digit_of_a_number(server, column):
    whole = "12345678901234567890123456789012345"
    prices = [f"-{whole}.01", f"{whole}.00", f"{whole}.01", f"{whole}.02"]
    others = columns(n="int64", f="float64", vector="vector(1)")
    server.create(columns=[{"name": "p", **column}, *others], key=["p"], freshness="1h")
    server.write([{"p": p, "n": n, "f": n / 10, "vector": [n]} for n, p in enumerate(prices)])
    expected = {
        f"p = {whole}.01": [2],
        f"p = -{whole}.01": [0],
        f"p = {whole}": [1],
        f"{whole}.005 < p": [2, 3],
        f"p IN ({whole}.02, 1.5)": [3],
        f"p BETWEEN {whole}.001 AND {whole}.01999999": [2],
        f"p = CAST({whole}.02 AS DECIMAL(38,2))": [3],
        f"p - {whole}.01 = 0": [2],
        "p > 0.123456": [1, 2, 3],
        "f = 0.10000000000000000000001": [1],
    }
    for _ in ["in a MemTable", "in the base table"]:
        for condition, places in expected.items():
            by_sql = server.sql(f"SELECT n FROM t WHERE {condition} ORDER BY n")
            by_filter = server.search(vector=[0], filter=condition, columns=["n"])
            assert [row["n"] for row in by_sql] == places, condition
            assert [row["n"] for row in by_filter] == places, condition
        server.sync()


def test_a_name_with_a_dot_has_one_column_in_every_format_and_takes_no_others(server):
    server.write([{"id": 1, "user.name": "dotted", "user_name": "plain"}], key="id")
    server.write(b"id,user.name,user_name\n2,dotted,plain\n")
    pq.write_table(
        pa.table({"id": [3], "user_name": ["plain"], "user.name": ["dotted"]}), file := io.BytesIO()
    )
    server.write(file.getvalue())
    server.write([{"id": 4, "user.name": "dotted"}])
    stored = server.synced()
    assert set(by_key(stored, value="user_name_2").values()) == {"dotted"}
    assert by_key(stored, value="user_name") == {1: "plain", 2: "plain", 3: "plain", 4: None}


@pytest.mark.parametrize("top", ["// exported today", "```json", "# rows"])
def test_json_after_a_comment_or_a_fence_is_refused_by_its_line(server, top):
    body = f'{top}\n[{{"id": 1}}]\n'.encode()
    for headers in [None, {"content-type": "application/json"}]:
        refusal = server.post(body, headers=headers, key="id")
        assert (refusal.status_code // 100, "line 1" in refusal.text) == (4, True), refusal.text


def test_a_map_and_a_duration_are_json_that_can_be_posted_back(server):
    server.create(columns=columns(id="int64", counts="map<int32, string>", span="duration"))
    row = {"id": 1, "counts": {"7": "a", "-1": None}, "span": "PT90.5S"}
    server.write([row, row | {"id": 2, "span": "0:01:30.5"}])
    assert server.lookup([1, 2]) == [row, row | {"id": 2}]
    assert error(server.post([{"id": 3, "span": 90}]), 422)["column"] == "span"
    assert error(server.post([{"id": 3, "counts": {"x": "a"}}]), 422)["column"].startswith("counts")


def test_a_column_of_format_2_goes_on_taking_its_dotted_name(serve, location):
    price = pa.field("price_usd", pa.float64(), metadata={"memwal:inferred": "true"})
    rows = pa.table([[1], [0.5]], pa.schema([("id", pa.int64()), price]))
    lance.write_dataset(rows, location / "t.lance")
    server = serve()
    ok(server.define(key=["id"]), 201)
    server.write(b"id,price.usd\n2,1.5\n")
    assert server.synced().to_pydict() == {"id": [1, 2], "price_usd": [0.5, 1.5]}


def test_a_duration_fills_an_integer_or_protobufs_struct(server):
    server.create(
        columns=columns(id="int64", count="int64", parts="struct<seconds: int64, nanos: int32>")
    )
    spans = pa.array([-1_500_000], pa.duration("us"))
    server.write(pa.table({"id": [1], "count": spans, "parts": spans}))
    assert server.lookup([1]) == [
        {"id": 1, "count": -1_500_000, "parts": {"seconds": -1, "nanos": -500_000_000}}
    ]


@pytest.mark.parametrize(
    ("found", "replacement"),
    [
        pytest.param(b"\x26\x08\x49", b"\x26\x08\x26\x00\x29", id="a dictionary at offset 0"),
        pytest.param(b"\x19\x1c\x1c\0\0", b"\x19\x1c\x2c\0\0", id="an unknown sort order"),
        pytest.param(b"\x25\0\x4c\x1c\0\0", b"\x6c\x0c\xc6\x01\0\0", id="an unknown logical type"),
    ],
)
def test_a_parquet_footer_that_pyarrow_reads_is_read(server, tmp_path, found, replacement):
    plain = {"use_dictionary": False, "write_statistics": False, "store_schema": False}
    pq.write_table(pa.table({"v": ["a", None]}), path := tmp_path / "rows.parquet", **plain)
    whole = path.read_bytes()
    start = len(whole) - 8 - int.from_bytes(whole[-8:-4], "little")
    assert whole[start:].count(found) == 1
    footer = whole[start:-8].replace(found, replacement)
    path.write_bytes(whole[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")

    server.write(path.read_bytes(), "posted", create="true")
    loaded = server.command("load", "loaded", path)
    assert loaded.returncode == 0, loaded.stderr
    for table in ["posted", "loaded"]:
        assert server.synced(table).to_pydict() == pq.read_table(path).to_pydict()
