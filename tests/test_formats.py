"""Bodies as other programs write them, over HTTP."""

import datetime as dt
import gzip
import io
import json
from decimal import Decimal

import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet
import pytest

from support.server import arrow_bytes, columns, error, ok


def written_by(write, table, **options):
    sink = io.BytesIO()
    write(table, sink, **options)
    return sink.getvalue()


def as_csv(table, **options):
    return written_by(pa.csv.write_csv, table, write_options=pa.csv.WriteOptions(**options))


def as_ndjson(table):
    return "\n".join(json.dumps(row, default=str) for row in table.to_pylist()).encode()


FORMATS = {
    "ndjson": as_ndjson,
    "csv": as_csv,
    "tsv": lambda table: as_csv(table, delimiter="\t"),
    "gzip": lambda table: gzip.compress(as_csv(table)),
    "zstd": lambda table: pa.compress(as_ndjson(table), "zstd", asbytes=True),
    "arrow": arrow_bytes,
    "feather": lambda table: written_by(pa.feather.write_feather, table, compression="zstd"),
    "parquet": lambda table: written_by(pa.parquet.write_table, table),
    "parquet_lz4": lambda table: written_by(
        pa.parquet.write_table, table, compression="lz4", data_page_version="2.0"
    ),
}


def types_of(reply):
    return {column["name"]: column["type"] for column in reply["created"]["columns"]}


def test_every_format_is_detected_and_creates_the_same_table(server):
    rows = pa.table(
        {
            "id": [1, 2],
            "zip": ["01234", None],
            "price": [1.0, 2.5],
            "day": [dt.date(1969, 12, 31), None],
            "at": pa.array([1_704_067_200_123_456, None], pa.timestamp("us", "UTC")),
            "ok": [True, False],
            "nothing": [None, None],
        }
    )
    for name, encode in FORMATS.items():
        reply = server.write(encode(rows), name, key="id")
        assert list(types_of(reply).values()) == [
            "int64",
            "string",
            "float64",
            "date",
            "timestamp",
            "bool",
        ]
        assert server.synced(name).to_pylist() == rows.drop_columns("nothing").to_pylist(), name


@pytest.mark.parametrize(
    ("spelling", "values", "stored"),
    [
        ("int64", [5.7, 5.0], 5),
        ("int64", ["5.7", "42"], 42),
        ("decimal(10,2)", [1.005, 1.5e2], Decimal("150.00")),
        ("decimal(10,2)", ["1.005", "1.5e2"], Decimal("150.00")),
        ("vector(3)", ["[]", "[4,5,6]"], [4, 5, 6]),
    ],
)
def test_a_value_is_stored_as_meant_or_rejected_in_every_format(server, spelling, values, stored):
    server.create(columns=columns(id="int64", v=spelling), evolve=False)
    for name, encode in FORMATS.items():
        reply = server.write(encode(pa.table({"v": values, "id": [1, 2]})), on_error="skip")
        assert [(bad["row"], bad["column"]) for bad in reply["rejected"]] == [(1, "v")], name
        assert server.rows() == {2: stored}, name
        server.delete([2])


FIRST = {"id": 7, "n": 1, "x": 0.5, "ok": True, "day": "2025-03-14", "list": [1]}
LENIENT = [
    ("id", "007", 7),
    ("n", "01234", 1234),
    ("n", "42", 42),
    ("n", "NA", None),
    ("n", "", None),
    ("x", "1.10", 1.1),
    ("x", "N/A", None),
    ("ok", "NO", False),
    ("day", "None", None),
    ("list", "[2]", [2]),
]


@pytest.mark.parametrize("name", ["ndjson", "arrow", "parquet"])
def test_an_inferred_column_takes_no_string_for_another_type(server, name):
    server.write(FIRST, key="id")
    types, taken = server.types(), []
    for step in (server.status, server.crash_and_restart):
        step()
        for column, text, _ in LENIENT:
            body = FORMATS[name](pa.table({"id": [8]} | {column: [text]}))
            rejected = server.write(body, on_error="skip")["rejected"]
            if [bad["column"] for bad in rejected] != [column]:
                taken.append((column, text))
    assert taken == []
    assert (server.types(), server.sql("SELECT * FROM t")) == (types, [FIRST])


@pytest.mark.parametrize("option", [{"epoch": "ms"}, {"dates": "dmy"}, {"decimal": "comma"}])
def test_an_option_for_other_types_makes_no_string_an_integer(server, option):
    server.write({"id": 7, "v": "number"}, key="id")
    assert error(server.post({"id": "007", "v": "string"}, **option), 422)["column"] == "id"


def test_a_string_names_no_row_of_an_inferred_integer_key(server):
    rows = [{"id": 7, "v": "number"}, {"id": "007", "v": "string"}]
    assert server.write(rows, key="id", on_error="skip")["accepted"] == 1
    for options in ({}, {"op": "patch"}, {"op": "delete"}, {"route": "backfill"}):
        assert error(server.post(rows[1], **options), 422)["column"] == "id"
    assert server.rows() == {7: "number"}
    # A path has only text.
    assert ok(server.call("GET", "tables/t/rows/7")) == rows[0]
    ok(server.call("DELETE", "tables/t/rows/7"))
    assert server.rows() == {}


@pytest.mark.parametrize("name", ["csv", "ndjson", "arrow"])
def test_csv_and_declared_columns_read_text_leniently(server, name):
    server.write(FIRST, key="id")
    if name != "csv":
        ok(server.define(columns=columns(**server.types())))
    for column, text, stored in LENIENT:
        server.write(FORMATS[name](pa.table({"id": [7]} | {column: [text]})))
        assert server.lookup([7]) == [dict.fromkeys(FIRST) | {"id": 7, column: stored}]


def test_an_answer_can_be_posted_back_to_inferred_columns(server):
    rows = pa.table(
        {
            "id": [1, 2],
            "x": [float("nan"), float("-inf")],
            "price": [Decimal("-12.30"), None],
            "blob": [b"\0\xff", None],
            "hour": [dt.time(1, 2, 3), None],
            "at": [dt.datetime(2025, 3, 4, tzinfo=dt.UTC), None],
        }
    )
    server.write(rows, key="id")
    answer = server.lookup([1, 2])
    server.delete([1, 2])
    server.write(answer)
    assert server.lookup([1, 2]) == answer


def test_arrow_and_parquet_columns_may_have_any_compatible_type(server):
    kinds = {"id": "int8", "a": "string", "b": "string", "at": "timestamp", "e": "vector(2)"}
    server.create(columns=columns(**kinds))
    rows = pa.table(
        {
            "e": pa.array([[0.5, 2]], pa.large_list(pa.float64())),
            "at": pa.array([3_000], pa.timestamp("ns", "Asia/Tokyo")),
            "b": pa.array(["y"]).dictionary_encode(),
            "a": pa.array(["x"], pa.string_view()),
            "id": pa.array([7], pa.uint64()),
        }
    )
    at = dt.datetime(1970, 1, 1, microsecond=3, tzinfo=dt.UTC)
    for name in ("arrow", "feather", "parquet"):
        server.write(FORMATS[name](rows))
        assert server.synced().to_pylist() == [dict(id=7, a="x", b="y", at=at, e=[0.5, 2])]
        server.delete([7])


def test_long_lists_of_one_length_become_vectors(server):
    lists = {"same": [0.5] * 32, "other": [0.5] * 33, "large": [1e9 + 1] * 32, "gaps": [None] * 32}
    rows = pa.table({name: [[0.5] * 32, second] for name, second in lists.items()})
    for name in ("ndjson", "arrow", "parquet"):
        reply = server.write(FORMATS[name](rows), name, create="true")
        vectors = {"same": "vector(32)", "large": "vector(32, float64)"}
        assert types_of(reply) == dict.fromkeys(lists, "list<float64>") | vectors


@pytest.mark.parametrize("name", ["ndjson", "arrow", "parquet"])
def test_a_new_vector_that_float32_would_round_is_kept_exactly_and_searched(server, name):
    values = {1: [51.507351] * 48, 2: [51.507352] * 48, 3: [0.5] * 47 + [1 / 3]}
    rows = pa.table({"id": list(values), "v": list(values.values())})
    assert types_of(server.write(FORMATS[name](rows), key="id"))["v"] == "vector(48, float64)"
    for step in (server.status, server.crash_and_restart, server.sync):
        step()
        assert server.lookup(values) == rows.to_pylist()
        assert server.sql("SELECT * FROM t ORDER BY id") == rows.to_pylist()
        [nearest] = server.search(vector=[0.5] * 48, k=1)
        assert (nearest["v"], nearest["_distance"]) == (values[3], pytest.approx(1 / 36, rel=1e-4))
    assert server.rows() == values


def test_a_new_vector_whose_numbers_float32_keeps_is_float32(server):
    single = pa.array([0.1, 0.123456789] * 16, pa.float32())
    bodies = {
        "short": as_ndjson(pa.table({"v": [[0.1, -0.0123] * 16]})),
        # As `tolist()` spells the float32 numbers of an embedding.
        "long": as_ndjson(pa.table({"v": [single.to_pylist()]})),
        "doubles": pa.table({"v": [single.to_pylist()]}),
        "singles": pa.table({"v": pa.array([single.to_pylist()], pa.list_(pa.float32()))}),
    }
    for name, body in bodies.items():
        assert types_of(server.write(body, name, create="true")) == {"v": "vector(32)"}, name
    assert server.sql("SELECT v FROM short") == [{"v": [0.1, -0.0123] * 16}]


def test_headers_and_parameters_say_how_to_read_the_body(server):
    server.create(columns=columns(id="int64", v="string", day="date", at="timestamp"))
    body = "ID,V,Day,at\n1,Да,03/04/2025,86400\n".encode("cp1251")
    headers = {"content-type": "text/csv; charset=windows-1251", "content-encoding": "gzip"}

    def post(**parameters):
        return server.post(gzip.compress(body), headers=headers, **parameters)

    refusal = error(post(), 422)
    assert (refusal["row"], refusal["line"], refusal["column"]) == (1, 2, "day")
    assert "set `dates`" in refusal["message"]
    assert "set `epoch`" in error(post(dates="dmy"), 422)["message"]
    assert "dmy, mdy or ymd" in error(post(dates="us"), 400)["message"]
    ok(post(dates="dmy", epoch="s"))
    assert server.lookup([1]) == [dict(id=1, v="Да", day="2025-04-03", at="1970-01-02T00:00:00Z")]

    error(server.post(body, headers=headers), 400)
    error(server.post(body, headers={"content-encoding": "br"}), 415)
    assert "--data-binary" in error(server.post(b"id,v1,a2,b"), 400)["message"]


FOREIGN = [
    ("windows-1251", "Привет"),
    ("shift_jis", "東京"),
    ("windows-1252", "Zoë"),
    ("utf-16le", "Zoë"),
    ("utf-16be", "Zoë"),
]


@pytest.mark.parametrize(("encoding", "word"), FOREIGN)
def test_text_that_is_not_utf8_is_read_only_if_its_encoding_is_named(server, encoding, word):
    server.create()
    body = f"id,v\n1,plain\n2,{word}\n".encode(encoding)
    for options in ({}, {"on_error": "skip"}, {"headers": {"content-type": "text/csv"}}):
        assert "`encoding`" in error(server.post(body, **options), 400)["message"]
    assert server.rows() == {}
    charset = {"content-type": f"text/csv; charset={encoding}"}
    for options in ({"encoding": encoding}, {"headers": charset}):
        server.write(body, **options)
        assert server.rows() == {1: "plain", 2: word}
        server.delete([1, 2])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16le", "utf-16be"])
def test_a_byte_order_mark_names_the_encoding(server, encoding):
    server.create()
    for text in ("id,v\n1,Да東\n", '{"id": 2, "v": "Да東"}'):
        server.write(f"\ufeff{text}".encode(encoding))
    assert server.rows() == {1: "Да東", 2: "Да東"}


def test_a_column_waits_for_its_first_value(server):
    assert server.write(b"ID,speed\n1,NA\n", key="id")["left_out"] == ["speed"]
    server.write(b"Id,speed\n2,90\n")
    assert server.synced().to_pydict() == {"id": [1, 2], "speed": [None, 90]}


@pytest.mark.parametrize("is_text", [False, True])
def test_all_spellings_of_a_time_in_a_key_name_one_row(server, is_text):
    stored = dt.datetime(2025, 3, 14, 17, tzinfo=dt.UTC)
    if is_text:
        stored, key = (
            "2025-03-14T17:00:00Z",
            {"name": "at", "type": "string", "canonical": "timestamp"},
        )
        server.create(columns=[key], key=["at"])
    server.write(b"at,v\n2025-03-14 17:00:00,a\n", key="at")
    server.crash_and_restart()
    server.write({"at": "2025-03-14T18:00:00+01:00", "v": "b"})
    assert server.lookup([{"at": "3/14/2025 5:00 PM"}])[0]["v"] == "b"
    assert server.synced().to_pylist() == [{"at": stored, "v": "b"}]


def test_a_compressed_body_is_limited_by_its_full_size(serve):
    server = serve(config='[limits]\nrequest_size = "1MiB"')
    server.create()
    assert "once unpacked" in error(server.post(gzip.compress(b" " * (50 << 20))), 413)["message"]
    zeros = pa.table({"id": pa.repeat(0, 5_000_000)})
    error(server.post(FORMATS["parquet"](zeros)), 413)
    error(server.post(FORMATS["gzip"](zeros[:1000])[:-10]), 400)
    assert server.rows() == {}


def test_damaged_bodies_leave_no_panic_in_the_log(server):
    server.create()
    rows = pa.table({"id": [1, 2, 3], "v": ["a", None, "c"]})
    for name in ("arrow", "parquet"):
        body = FORMATS[name](rows)
        for at in range(0, min(len(body), 600), 3):
            damaged = body[:at] + b"\x7f" + body[at + 1 :]
            assert server.post(damaged).status_code in (200, 400, 409, 413, 422)
    assert "panicked" not in server.log


def test_csv_that_the_server_writes_reads_back_whole(server):
    values = {1: "=1+1", 2: " padded ", 3: "", 4: None, 5: 'a,"b"\nc'}
    for table in ("t", "copy"):
        server.create(table)
    server.upsert(values)
    raw = server.command("sql", "SELECT * FROM t", "--format", "raw-csv").stdout
    server.write(raw.encode(), "copy")
    assert server.rows("copy") == values
    assert "1,'=1+1\n" in server.command("sql", "SELECT * FROM t", "--format", "csv").stdout


def test_sparks_timestamps_reach_the_year_9999(server):
    end = dt.datetime(9999, 12, 31, tzinfo=dt.UTC)
    rows = pa.table({"at": [end]}, metadata={"org.apache.spark.version": "4.0.0"})
    sink = io.BytesIO()
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    with pa.parquet.ParquetWriter(sink, rows.schema, **options) as writer:
        writer.write(rows)
        writer.add_key_value_metadata(rows.schema.metadata)
    server.write(sink.getvalue(), create="true")
    assert server.synced()["at"].to_pylist() == [end]
