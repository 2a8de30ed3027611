"""Changes in a real MySQL reach Lance through a real Debezium, with and without schemas."""

import base64
import datetime as dt
import json
import struct
from collections.abc import Callable
from decimal import Decimal
from operator import itemgetter
from typing import NamedTuple

import pyarrow as pa
import pytest

from support.debezium import kill_once_past
from support.mysql import MySql, MySqlConnect
from support.waiting import started


class Kind(NamedTuple):
    """How to make of what MySQL prints for `selected` the value that Lance should hold."""

    typed: Callable
    bare: Callable
    selected: str = "{}"


def encoded(raw):
    return base64.b64encode(raw).decode()


def moment(raw):
    return dt.datetime.fromisoformat(raw.decode())


def since_1970(**unit):
    return lambda raw: (moment(raw) - dt.datetime(1970, 1, 1)) // dt.timedelta(**unit)


def span(raw):
    hours, minutes, seconds = map(float, raw.lstrip(b"-").split(b":"))
    length = dt.timedelta(hours=hours, minutes=minutes, seconds=seconds)
    return -length if raw.startswith(b"-") else length


def micros(raw):
    return span(raw) // dt.timedelta(microseconds=1)


def shape(raw, spell=bytes):
    """MySQL keeps the SRID in four bytes before the WKB. Debezium leaves out one that is zero."""
    srid = int.from_bytes(raw[:4], "little")
    return {"wkb": spell(raw[4:])} | ({"srid": srid} if srid else {})


def point(raw, spell=bytes):
    x, y = struct.unpack("<dd", raw[9:])
    return {"x": x, "y": y} | shape(raw, spell)


def floats(raw):
    return list(struct.unpack(f"<{len(raw) // 4}f", raw))


def same(parse, selected="{}"):
    return Kind(parse, parse, selected)


# Without schemas, dates and times are counts since 1970 or since midnight, and bytes are base64.
INTEGER, DOUBLE = same(int), same(float)
FLOAT = Kind(lambda raw: floats(struct.pack("<f", float(raw)))[0], float)
TEXT = same(bytes.decode, "CONVERT({} USING utf8mb4)")
BYTES = Kind(bytes, encoded)
DECIMAL = Kind(lambda raw: Decimal(raw.decode()), bytes.decode)
UNSIGNED = Kind(int, lambda raw: encoded(int(raw).to_bytes(int(raw).bit_length() // 8 + 1, "big")))
BIT = same(lambda raw: raw == b"\1")
BITS = Kind(lambda raw: raw[::-1], lambda raw: encoded(raw[::-1]))
DATE = Kind(lambda raw: moment(raw).date(), since_1970(days=1))
TIME = Kind(span, micros)
MILLIS = Kind(moment, since_1970(milliseconds=1))
MICROS = Kind(moment, since_1970(microseconds=1))
ZONED = same(lambda raw: moment(raw).replace(tzinfo=dt.UTC))
JSON = same(json.loads)
SHAPE = Kind(shape, lambda raw: shape(raw, encoded))
POINT = Kind(point, lambda raw: point(raw, encoded))
VECTOR = same(floats)


def signed(bits):
    return INTEGER, 7, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def unsigned(bits):
    return INTEGER, 7, 0, 2**bits - 1


def text(longest):
    return TEXT, "'plain'", "''", f"REPEAT('x', {longest})"


def blob(longest):
    return BYTES, "x'00ff80'", "''", f"REPEAT(x'fe', {longest})"


def shapes(*spellings, kind=SHAPE):
    return kind, *(f"ST_GeomFromText('{each}')" for each in spellings)


WIDEST = "9" * 35 + "." + "9" * 30
ODD = r"""'żółw "🐢"\n\\\0'"""
SQUARE, HOLE = "(0 0, 9 0, 9 9, 0 9, 0 0)", "(1 1, 2 1, 2 2, 1 1)"
# Each column has a type, a kind, a usual value and two at the edges.
COLUMNS = {
    "tiny": ("TINYINT", *signed(8)),
    "tiny_u": ("TINYINT UNSIGNED", *unsigned(8)),
    "small": ("SMALLINT", *signed(16)),
    "small_u": ("SMALLINT UNSIGNED", *unsigned(16)),
    "medium": ("MEDIUMINT", *signed(24)),
    "medium_u": ("MEDIUMINT UNSIGNED", *unsigned(24)),
    "stock": ("INT DEFAULT 5", *signed(32)),
    "stock_u": ("INT UNSIGNED", *unsigned(32)),
    "big": ("BIGINT", *signed(64)),
    "big_u": ("BIGINT UNSIGNED", UNSIGNED, 7, 0, 2**64 - 1),
    "active": ("BOOLEAN", INTEGER, "TRUE", "FALSE", "TRUE"),
    "one_bit": ("BIT(1)", BIT, 1, 0, 1),
    "some_bits": ("BIT(12)", BITS, 0x102, 0x800, 0xFFF),
    "all_bits": ("BIT(64)", BITS, 0x0102030405060708, 2**63, 2**64 - 1),
    "weight": ("FLOAT", FLOAT, 0.1, -1.5e-38, 3.4e38),
    "score": ("DOUBLE", DOUBLE, 1 / 7, -5e-324, 1.7976931348623157e308),
    "price": ("DECIMAL(10, 2)", DECIMAL, "1.50", "-99999999.99", 0),
    "widest": ("DECIMAL(65, 30)", DECIMAL, "1.5", f"-{WIDEST}", WIDEST),
    "whole": ("NUMERIC(65)", DECIMAL, 7, 1 - 10**65, 10**65 - 1),
    "day": ("DATE", DATE, "'2024-02-29'", "'0001-01-01'", "'9999-12-31'"),
    "clock": ("TIME", TIME, "'12:34:56'", "'00:00:00'", "'23:59:59'"),
    "clock_us": ("TIME(6)", TIME, "'12:34:56.789'", "'00:00:00.000001'", "'23:59:59.999999'"),
    "seen": ("DATETIME", MILLIS, "'1969-12-31 23:59:59'", "'1000-01-01'", "'9999-12-31 23:59:59'"),
    "seen_ms": ("DATETIME(3)", MILLIS, "NOW(3)", "'1900-01-01'", "'9999-12-31 23:59:59.999'"),
    "seen_us": ("DATETIME(6)", MICROS, "NOW(6)", "'1000-01-01'", "'9999-12-31 23:59:59.999999'"),
    "stamp": ("TIMESTAMP", ZONED, "NOW()", "'1970-01-01 00:00:01'", "'2038-01-19 03:14:07'"),
    "stamp_us": ("TIMESTAMP(6)", ZONED, "NOW(6)", "FROM_UNIXTIME(1.000001)", "'2038-01-19'"),
    "built": ("YEAR", INTEGER, 2024, 1901, 2155),
    "code": ("CHAR(255)", *text(255)),
    "name": ("VARCHAR(300)", TEXT, "'2024-01-01'", "' '", ODD),
    "latin": ("VARCHAR(9) CHARACTER SET latin1", TEXT, "'größe'", "''", "'ÿ'"),
    "tiny_text": ("TINYTEXT", *text(255)),
    "body": ("TEXT", *text(65_535)),
    "medium_text": ("MEDIUMTEXT", *text(70_000)),
    "long_text": ("LONGTEXT", *text(70_000)),
    "digest": ("BINARY(4)", BYTES, "x'01020304'", "''", "x'ff00'"),
    "raw": ("VARBINARY(300)", *blob(300)),
    "tiny_blob": ("TINYBLOB", *blob(255)),
    "plain_blob": ("BLOB", *blob(65_535)),
    "medium_blob": ("MEDIUMBLOB", *blob(70_000)),
    "long_blob": ("LONGBLOB", *blob(70_000)),
    "size": ("ENUM('s', 'm', 'größer')", TEXT, "'m'", "'s'", "'größer'"),
    "colors": ("SET('red', 'green', 'blue')", TEXT, "'green'", "''", "'blue,red,green'"),
    "details": ("JSON", JSON, """'{"a": [1, null]}'""", "'[]'", f"JSON_ARRAY({ODD}, {2**64 - 1})"),
    "embedding": ("VECTOR(3)", VECTOR, *(f"TO_VECTOR('[{n}, 0.5, -2]')" for n in (1, 0, 65536))),
    "spot": ("POINT", *shapes("POINT(1 2)", "POINT(0 0)", "POINT(-1e300 0.1)", kind=POINT)),
    "place": (
        "GEOMETRY",
        *shapes("POINT(1 2)", f"POLYGON({SQUARE})"),
        "ST_SRID(POINT(1, 2), 4326)",
    ),
    "path": ("LINESTRING", *shapes(*(f"LINESTRING(0 0, 1 {n})" for n in range(3)))),
    "area": ("POLYGON", *shapes(*(f"POLYGON({x})" for x in (SQUARE, HOLE, f"{SQUARE}, {HOLE}")))),
    "spots": ("MULTIPOINT", *shapes(*(f"MULTIPOINT(0 0, 1 {n})" for n in range(3)))),
    "paths": ("MULTILINESTRING", *shapes(*(f"MULTILINESTRING((0 0, 1 {n}))" for n in range(3)))),
    "areas": ("MULTIPOLYGON", *shapes(*(f"MULTIPOLYGON(({x}))" for x in (SQUARE, HOLE, SQUARE)))),
    "things": (
        "GEOMETRYCOLLECTION",
        *shapes(*(f"GEOMETRYCOLLECTION({x})" for x in ("POINT(1 2)", "", f"POLYGON({HOLE})"))),
    ),
}
USUAL, LOW, HIGH = ({name: spec[n] for name, spec in COLUMNS.items()} for n in (2, 3, 4))
NULLS = dict.fromkeys(COLUMNS, "NULL")
ITEMS = {"id": INTEGER} | {name: spec[1] for name, spec in COLUMNS.items()} | {"note": TEXT}
VISITS = {"id": TEXT, "day": DATE, "hits": INTEGER}
ITEM_TYPES = {
    "stock": pa.int64(),
    "big_u": pa.decimal128(20, 0),
    "one_bit": pa.bool_(),
    "price": pa.decimal128(14, 2),
    "widest": pa.decimal256(65, 30),
    "day": pa.date32(),
    "clock": pa.duration("us"),
    "seen": pa.timestamp("ms"),
    "seen_us": pa.timestamp("us"),
    "stamp": pa.timestamp("us", "UTC"),
    "name": pa.string(),
    "raw": pa.binary(),
}


def assigned(values):
    return ", ".join(f"{name} = {value}" for name, value in values.items())


def add_items(first):
    rows = enumerate([USUAL, LOW, HIGH, NULLS], first)
    return "".join(f"INSERT INTO items SET id = {n}, {assigned(row)};" for n, row in rows)


BEFORE_THE_SNAPSHOT = f"""
    CREATE TABLE items (
        id INT PRIMARY KEY, {", ".join(f"{name} {spec[0]}" for name, spec in COLUMNS.items())}
    );
    CREATE TABLE visits (id VARCHAR(9), day DATE, hits INT, PRIMARY KEY (id, day));
    {add_items(1)} {add_items(5)}
    INSERT INTO visits VALUES
        ('home', '2024-02-28', 1), ('home', '2024-02-29', 2), ('shop', '2024-02-29', 3);
"""

FIRST_CHANGES = f"""
    {add_items(11)} {add_items(15)}
    UPDATE items SET {assigned(HIGH)} WHERE id = 5;
    UPDATE items SET {assigned(NULLS)} WHERE id = 6;
    UPDATE items SET {assigned(LOW)} WHERE id = 8;
    DELETE FROM items WHERE id IN (7, 15);
    UPDATE items SET id = 116 WHERE id = 16;

    INSERT INTO visits VALUES ('shop', '1969-07-20', 4), ('help', '2024-03-01', 5);
    UPDATE visits SET hits = hits + 10 WHERE id = 'home';
    DELETE FROM visits WHERE id = 'home' AND day = '2024-02-28';
"""

CHANGES_DURING_THE_CRASH = f"""
    BEGIN;
    {add_items(21)}
    UPDATE items SET stock = 0 WHERE id = 21;
    DELETE FROM items WHERE id = 22;
    COMMIT;
    BEGIN;
    DELETE FROM items;
    ROLLBACK;

    ALTER TABLE items ADD COLUMN note TEXT AFTER id;
    UPDATE items SET note = 'added' WHERE id IN (5, 17);
    REPLACE INTO items (id, note) VALUES (18, 'replaced'), (25, 'born with a note');

    UPDATE visits SET day = '2024-03-02' WHERE id = 'help';
"""

LAST_CHANGES = """
    ALTER TABLE items MODIFY stock BIGINT, MODIFY price DECIMAL(14, 2);
    UPDATE items SET stock = 5000000000, price = 123456789012.34 WHERE id = 21;
    UPDATE items SET id = 123 WHERE id = 23;
    DELETE FROM items WHERE id = 24;

    INSERT INTO visits VALUES ('shop', '2024-02-29', 0) ON DUPLICATE KEY UPDATE hits = NULL;
"""


@pytest.fixture(scope="module")
def mysql(tmp_path_factory):
    with started(MySql(tmp_path_factory.mktemp("mysql"))) as mysql:
        mysql.execute(BEFORE_THE_SNAPSHOT)
        yield mysql


@pytest.fixture(scope="module")
def connect(tmp_path_factory, broker, mysql):
    with started(MySqlConnect(tmp_path_factory.mktemp("connect"), broker, mysql)) as connect:
        yield connect


def comparable(cell, kind):
    if isinstance(cell, dict):
        return {name: value for name, value in cell.items() if value is not None}
    # A snapshot and the binary log put different spaces in JSON.
    return json.loads(cell) if cell and kind is JSON else cell


def assert_equal(servers, mysql, table, kinds, into="t", key=("id",)):
    """Each server has the cells that MySQL has, and no dead letter."""
    printed = mysql.cells(table, (kind.selected.format(name) for name, kind in kinds.items()))
    for server, mode in zip(servers, ("typed", "bare"), strict=True):
        letters = f"{into}_dead_letters"
        assert not server.path(letters).exists(), server.synced(letters)["reason"].to_pylist()
        wanted = [
            {
                name: None if cell is None else getattr(kind, mode)(cell)
                for (name, kind), cell in zip(kinds.items(), cells, strict=True)
            }
            for cells in printed
        ]
        stored = [
            {name: comparable(cell, kinds[name]) for name, cell in row.items()}
            for row in server.synced(into).to_pylist()
        ]
        stored, wanted = (sorted(rows, key=itemgetter(*key)) for rows in (stored, wanted))
        assert len(stored) == len(wanted), mode
        for row, original in zip(stored, wanted, strict=True):
            assert row == original, mode


def test_lance_tables_follow_mysql_through_changes_of_rows_keys_and_columns(mysql, connect, mirror):
    servers = mirror("items", "visits", into="$1")
    for server in servers:
        server.sync("items")

    mysql.execute(FIRST_CHANGES)
    connect.catch_up(servers, "items", "visits")
    mysql.execute(CHANGES_DURING_THE_CRASH)
    for server in servers:
        server.crash_and_restart()
    mysql.execute(LAST_CHANGES)
    connect.catch_up(servers, "items", "visits")

    assert_equal(servers, mysql, "items", ITEMS, into="items")
    assert_equal(servers, mysql, "visits", VISITS, into="visits", key=("id", "day"))
    schema = servers[0].dataset("items").schema
    assert {name: schema.field(name).type for name in ITEM_TYPES} == ITEM_TYPES


def test_a_time_may_be_negative_or_longer_than_a_day(mysql, mirror, table):
    mysql.execute(f"""
        CREATE TABLE {table} (id INT PRIMARY KEY, v TIME(6));
        INSERT INTO {table} VALUES
            (1, '12:00:00'), (2, '24:00:00'), (3, '838:59:59'), (4, '-838:59:59'), (5, '-01:00:00');
    """)
    assert_equal(mirror(table), mysql, table, {"id": INTEGER, "v": TIME})


def test_zero_dates_are_null(mysql, mirror, table):
    mysql.execute(f"""
        SET sql_mode = '';
        CREATE TABLE {table} (id INT PRIMARY KEY, day DATE, seen DATETIME);
        INSERT INTO {table} VALUES (1, '2024-02-29', NOW()), (2, '0000-00-00', '0000-00-00');
    """)
    unless_zero = "IF(YEAR({0}) = 0, NULL, {0})"
    day, seen = (kind._replace(selected=unless_zero) for kind in (DATE, MILLIS))
    assert_equal(mirror(table), mysql, table, {"id": INTEGER, "day": day, "seen": seen})


def fill(table, ids, value):
    return f"REPLACE INTO {table} VALUES " + ", ".join(f"({n}, '{value}')" for n in ids) + ";"


@pytest.mark.parametrize("crashes", [False, True])
def test_a_truncate_takes_its_place_among_the_rows_of_all_partitions(
    mysql, connect, mirror, table, crashes
):
    mysql.execute(f"CREATE TABLE {table} (id INT PRIMARY KEY, v TEXT);")
    mysql.execute(fill(table, range(100), "merged"))
    servers = mirror(table, settings="[tables.t]\nshards = 3\n")
    for server in servers:
        server.sync()
    with servers[0].suspended(), servers[1].suspended():
        mysql.execute(f"""
            {fill(table, range(50, 600), "before")}
            TRUNCATE {table};
            {fill(table, range(0, 900, 3), "between")}
            -- Positions start anew in the next file.
            FLUSH BINARY LOGS;
            TRUNCATE {table};
            {fill(table, range(0, 900, 7), "after")}
            DELETE FROM {table} WHERE id = 7;
        """)
        connect.flush()
        if crashes:
            for server in servers:
                server.wake()
                kill_once_past(server, 100)
            for server in servers:
                server.start()
    connect.catch_up(servers, table)

    for prefix in connect.prefixes:
        assert len({each.partition() for each in connect.messages(prefix, table)}) == 6
    kinds = {"id": INTEGER, "v": TEXT}
    assert_equal(servers, mysql, table, kinds)

    mysql.execute(f"TRUNCATE {table}")
    connect.catch_up(servers, table)
    for server in servers:
        server.crash_and_restart()
        assert server.rows() == {}
    mysql.execute(fill(table, range(20), "last"))
    connect.catch_up(servers, table)
    assert_equal(servers, mysql, table, kinds)
