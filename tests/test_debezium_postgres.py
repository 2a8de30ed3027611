"""Changes in a real PostgreSQL reach Lance through a real Debezium, with and without schemas."""

import base64
import datetime
import decimal
import json
import struct
import uuid

import pyarrow as pa
import pytest

from support.debezium import UNAVAILABLE, Connect, Postgres, kill_once_past
from support.waiting import started

BEFORE_THE_SNAPSHOT = r"""
    CREATE TABLE items (
        id integer PRIMARY KEY, name text, body text, active boolean,
        small smallint, stock integer, big bigint, weight real, score double precision,
        price numeric(10, 2), amount numeric,
        day date, clock time, seen timestamp, seen_ms timestamp(3), seen_zoned timestamptz,
        token uuid, details jsonb, raw bytea, counts integer[]
    );
    -- Without compression, every long body is stored outside its row.
    ALTER TABLE items ALTER COLUMN body SET STORAGE EXTERNAL;
    CREATE TABLE visits (name text, day date, hits integer, PRIMARY KEY (name, day));

    CREATE FUNCTION long_text(seed integer) RETURNS text LANGUAGE sql
        AS $$ SELECT string_agg(md5(seed || ':' || n), '') FROM generate_series(1, 400) n $$;
    CREATE PROCEDURE add_items(low integer, high integer) LANGUAGE sql AS $$
        INSERT INTO items SELECT
            n, 'item ' || n, long_text(n), n % 2 = 0,
            n, n * 10, n * 10000000000, n + 0.1, n / 7.0,
            n * 1.25, n * 1.001,
            date '2024-02-28' + n, time '12:34:56.789012' + n * interval '1 minute',
            timestamp '2024-01-02 03:04:05.678901' + n * interval '1 day',
            timestamp '2024-01-02 03:04:05.678' + n * interval '1 day',
            timestamptz '2024-01-02 03:04:05.678901+05:30' + n * interval '1 day',
            md5(n::text)::uuid, jsonb_build_object('n', n, 'tags', '["a", null]'::jsonb),
            decode(md5(n::text), 'hex'), ARRAY[n, -n]
        FROM generate_series(low, high) n
    $$;

    CALL add_items(1, 8);
    INSERT INTO items (id) VALUES (9);
    INSERT INTO visits VALUES
        ('home', '2024-02-28', 1), ('home', '2024-02-29', 2), ('shop', '2024-02-29', 3);

    CREATE TABLE limits (
        id integer PRIMARY KEY, day date, seen timestamp, seen_ms timestamp(3),
        zoned timestamptz, declared timestamptz
    );
    CREATE PROCEDURE add_limit(id integer, v timestamp) LANGUAGE sql
        AS $$ INSERT INTO limits VALUES (id, v, v, v, v, v) $$;
    CALL add_limit(1, 'infinity');
    CALL add_limit(2, '-infinity');
"""

FIRST_CHANGES = r"""
    CALL add_items(10, 15);
    INSERT INTO items VALUES (
        16, E'żółw "🐢"\n\\', '', false,
        -32768, -2147483648, -9223372036854775808, -1.5e-10, 1e300,
        -99999999.99, -123456789012345678901234567890123456789012.000000000100,
        '1969-12-31', '00:00:00', '1969-12-31 23:59:59.999999', '1900-01-01 00:00:00.001',
        '1969-12-31 23:59:59.5-08', '00000000-0000-0000-0000-000000000000', '"text"', '', '{}'
    );
    UPDATE items SET name = 'same body', price = 0.05, counts = '{1,NULL,3}' WHERE id IN (1, 10);
    UPDATE items SET body = long_text(-2), details = NULL, active = NULL WHERE id = 2;
    DELETE FROM items WHERE id IN (3, 11);
    UPDATE items SET id = 109, name = 'moved without a body' WHERE id = 9;
    UPDATE items SET id = 104 WHERE id = 4;

    INSERT INTO visits VALUES ('shop', '1969-07-20', 4), ('help', '2024-03-01', 5);
    UPDATE visits SET hits = hits + 10 WHERE name = 'home';
    DELETE FROM visits WHERE name = 'home' AND day = '2024-02-28';
"""

CHANGES_DURING_THE_CRASH = """
    BEGIN;
    CALL add_items(20, 22);
    UPDATE items SET stock = 0 WHERE id = 20;
    DELETE FROM items WHERE id = 22;
    COMMIT;
    CALL add_items(3, 3);
    UPDATE items SET id = id + 200 WHERE id IN (3, 15, 21);

    ALTER TABLE items ADD COLUMN note text;
    UPDATE items SET note = 'added' WHERE id IN (2, 5);
    INSERT INTO items (id, note) VALUES (23, 'born with a note');

    UPDATE visits SET day = '2024-03-02' WHERE name = 'help';
"""

LAST_CHANGES = """
    -- These bodies were last sent before the crash.
    UPDATE items SET small = -1 WHERE id IN (1, 6, 12, 104);
    UPDATE items SET id = 113, note = 'moved after the crash' WHERE id = 13;
    UPDATE items SET body = NULL WHERE id = 7;
    BEGIN;
    CALL add_items(25, 25);
    UPDATE items SET id = 125 WHERE id = 25;
    COMMIT;

    ALTER TABLE items ALTER COLUMN stock TYPE bigint;
    UPDATE items SET stock = 5000000000 WHERE id = 8;
    INSERT INTO items (id, stock) VALUES (24, 2147483649);
    DELETE FROM items WHERE id = 14;

    UPDATE visits SET hits = NULL WHERE name = 'shop' AND day = '2024-02-29';
"""


def float32(text):
    return struct.unpack("f", struct.pack("f", float(text)))[0]


def utc(text):
    moment = datetime.datetime.fromisoformat(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)


def since_1970(**unit):
    return lambda text: (utc(text) - utc("1970-01-01")) // datetime.timedelta(**unit)


def trimmed(number):
    """With schemas, Debezium drops the trailing zeros of a numeric without a scale."""
    return number.rstrip("0").removesuffix(".") if "." in number else number


def boolean(text):
    return text == "true"


# For each column, what turns the text from PostgreSQL into the value that Lance should hold.
SELF_DESCRIBING = {
    "items": {
        "id": int,
        "name": str,
        "body": str,
        "active": boolean,
        "small": int,
        "stock": int,
        "big": int,
        "weight": float,
        "score": float,
        "note": str,
    },
    "visits": {"name": str, "hits": int},
}
TYPED = {
    "items": SELF_DESCRIBING["items"]
    | {
        "weight": float32,
        "price": decimal.Decimal,
        "amount": trimmed,
        "day": datetime.date.fromisoformat,
        "clock": datetime.time.fromisoformat,
        "seen": datetime.datetime.fromisoformat,
        "seen_ms": datetime.datetime.fromisoformat,
        "seen_zoned": utc,
        "token": uuid.UUID,
        "details": str,
        "raw": lambda text: bytes.fromhex(text.removeprefix("\\x")),
        "counts": json.loads,
    },
    "visits": SELF_DESCRIBING["visits"] | {"day": datetime.date.fromisoformat},
}
# Without schemas, dates and times are counts since 1970 or since midnight, and bytes are base64.
BARE = {
    "items": SELF_DESCRIBING["items"]
    | {
        "price": str,
        "amount": str,
        "day": since_1970(days=1),
        "clock": lambda text: since_1970(microseconds=1)(f"1970-01-01T{text}"),
        "seen": since_1970(microseconds=1),
        "seen_ms": since_1970(milliseconds=1),
        "seen_zoned": utc,
        "token": str,
        "details": str,
        "raw": lambda text: base64.b64encode(TYPED["items"]["raw"](text)).decode(),
        "counts": json.loads,
    },
    "visits": SELF_DESCRIBING["visits"] | {"day": since_1970(days=1)},
}
SELECTED_AS = {"details": "details::text"}
ITEM_TYPES = {
    "stock": pa.int64(),
    "price": pa.decimal128(10, 2),
    "amount": pa.string(),
    "day": pa.date32(),
    "clock": pa.time64("us"),
    "seen": pa.timestamp("us"),
    "seen_ms": pa.timestamp("ms"),
    "seen_zoned": pa.timestamp("us", "UTC"),
    "token": pa.uuid(),
    "details": pa.string(),
    "raw": pa.binary(),
}


@pytest.fixture(scope="module")
def postgres():
    with started(Postgres()) as postgres:
        postgres.execute(BEFORE_THE_SNAPSHOT)
        yield postgres


@pytest.fixture(scope="module")
def connect(tmp_path_factory, broker, postgres):
    with started(Connect(tmp_path_factory.mktemp("connect"), broker, postgres)) as connect:
        yield connect


def in_order(rows):
    return sorted(rows, key=lambda row: repr([row.get(c) for c in ("id", "name", "day", "hits")]))


def expected(postgres, table, parsers):
    columns = ", ".join(f"{SELECTED_AS.get(name, name)} AS {name}" for name in parsers)
    return in_order(
        {name: None if text is None else parsers[name](text) for name, text in row.items()}
        for row in postgres.rows(f"SELECT {columns} FROM {table}")
    )


def test_lance_tables_follow_postgres_through_changes_of_rows_keys_and_columns(
    postgres, connect, mirror
):
    typed, bare = servers = mirror(*TYPED, into="$1")
    # From here on, an unchanged body is in the Lance table for some rows and in memory for others.
    for server in servers:
        server.sync("items")

    postgres.execute(FIRST_CHANGES)
    connect.catch_up(servers, *TYPED)
    postgres.execute(CHANGES_DURING_THE_CRASH)
    for server in servers:
        server.crash_and_restart()
    postgres.execute(LAST_CHANGES)
    connect.catch_up(servers, *TYPED)

    for prefix, server in zip(connect.prefixes, servers, strict=True):
        values = (message.value() or b"" for message in connect.messages(prefix, "items"))
        assert any(UNAVAILABLE.encode() in value for value in values), "no body was TOASTed"
        assert {path.stem for path in server.data.glob("*.lance")} == {"items", "visits"}

    for table, parsers in TYPED.items():
        assert in_order(typed.synced(table).to_pylist()) == expected(postgres, table, parsers)
    for table, parsers in BARE.items():
        assert in_order(bare.synced(table).to_pylist()) == expected(postgres, table, parsers)

    schema = typed.dataset("items").schema
    assert {name: schema.field(name).type for name in ITEM_TYPES} == ITEM_TYPES
    assert pa.types.is_list(schema.field("counts").type)


@pytest.mark.parametrize("crashes", [False, True])
def test_large_values_follow_their_rows_to_keys_in_other_partitions(
    postgres, connect, mirror, table, crashes
):
    postgres.execute(f"""
        CREATE TABLE {table} (id integer PRIMARY KEY, v text);
        ALTER TABLE {table} ALTER COLUMN v SET STORAGE EXTERNAL;
        INSERT INTO {table} SELECT n, long_text(n) FROM generate_series(1, 40) n;
    """)
    servers = mirror(table, settings="[tables.t]\nshards = 3\n")
    with servers[0].suspended(), servers[1].suspended():
        postgres.execute(f"UPDATE {table} SET id = id + 1000")
        connect.flush()
        if crashes:
            for server in servers:
                server.wake()
                kill_once_past(server, 40)
            for server in servers:
                server.start()
    connect.catch_up(servers, table)

    wanted = {int(row["id"]): row["v"] for row in postgres.rows(f"SELECT * FROM {table}")}
    for server in servers:
        assert server.rows() == wanted
        assert not server.path("t_dead_letters").exists()


EMBEDDING = "ARRAY(SELECT n / 8.0 FROM generate_series(1, 1536) n)"


@pytest.mark.parametrize("kind", ["real[]", "double precision[]"])
def test_an_array_that_an_update_leaves_out_is_not_erased(postgres, connect, mirror, table, kind):
    postgres.execute(f"""
        CREATE TABLE {table} (id integer PRIMARY KEY, n integer, embedding {kind});
        ALTER TABLE {table} ALTER COLUMN embedding SET STORAGE EXTERNAL;
        INSERT INTO {table} VALUES (1, 0, {EMBEDDING}), (2, 0, NULL), (3, 0, {EMBEDDING});
    """)
    servers = mirror(table)
    # Debezium sends null for all three. Only of the first is it unknown what that means.
    postgres.execute(f"""
        UPDATE {table} SET n = 1 WHERE id IN (1, 2);
        ALTER TABLE {table} REPLICA IDENTITY FULL;
        UPDATE {table} SET n = 1, embedding = NULL WHERE id = 3;
    """)
    connect.catch_up(servers, table)
    for server in servers:
        assert server.synced().sort_by("id").to_pylist() == [
            {"id": 1, "n": 0, "embedding": [n / 8 for n in range(1, 1537)]},
            {"id": 2, "n": 1, "embedding": None},
            {"id": 3, "n": 1, "embedding": None},
        ]
        [reason] = server.synced("t_dead_letters")["reason"].to_pylist()
        assert "`embedding`" in reason and "REPLICA IDENTITY FULL" in reason


@pytest.mark.parametrize("columns", ['{name = "bits", type = "binary"}', ""])
def test_a_bit_string_that_an_update_leaves_out_is_not_erased(
    postgres, connect, mirror, table, columns
):
    postgres.execute(f"""
        CREATE TABLE {table} (id integer PRIMARY KEY, n integer, bits bit varying, note text);
        ALTER TABLE {table} ALTER COLUMN bits SET STORAGE EXTERNAL;
        INSERT INTO {table} VALUES
            (1, 0, repeat('1', 40000)::varbit, NULL),
            (2, 0, repeat('1', 4000)::varbit, repeat('a long text, ', 1000));
    """)
    servers = mirror(table, settings=f'tables.t = {{key = ["id"], columns = [{columns}]}}\n')
    postgres.execute(f"""
        UPDATE {table} SET n = 1 WHERE id = 1;
        UPDATE {table} SET n = 1, bits = NULL, note = NULL WHERE id = 2;
    """)
    connect.catch_up(servers, table)
    bits = b"\xff" * 5000
    without_schema = bits if columns else base64.b64encode(bits).decode()
    for server, stored in zip(servers, [bits, without_schema], strict=True):
        assert server.synced().sort_by("id").to_pylist() == [
            {"id": 1, "n": 0, "bits": stored, "note": None},
            {"id": 2, "n": 1, "bits": None, "note": None},
        ]
        [reason] = server.synced("t_dead_letters")["reason"].to_pylist()
        assert "`bits`" in reason and "REPLICA IDENTITY FULL" in reason


def test_intervals_and_long_numbers_keep_their_meaning_as_columns_change(
    postgres, connect, mirror, table
):
    longest = 10**78 - 1
    postgres.execute(f"""
        CREATE TABLE {table} (
            id integer PRIMARY KEY, span interval, wei numeric(78, 0), price numeric(6, 2), code int
        );
        INSERT INTO {table} VALUES (1, '1 day 90 seconds', {longest}, 1234.56, 7);
    """)
    servers = mirror(table)
    postgres.execute(f"""
        ALTER TABLE {table} ALTER price TYPE numeric(12, 4), ALTER code TYPE text;
        INSERT INTO {table} VALUES (2, '-0.5 seconds', -1, 1.2345, 'anon-1');
    """)
    connect.catch_up(servers, table)
    assert servers[0].synced().sort_by("id").to_pydict() == {
        "id": [1, 2],
        "span": [datetime.timedelta(days=1, seconds=90), datetime.timedelta(seconds=-0.5)],
        "wei": [str(longest), "-1"],
        "price": [decimal.Decimal("1234.56"), decimal.Decimal("1.2345")],
        "code": ["7", "anon-1"],
    }


def test_an_unchanged_hstore_is_kept(postgres, connect, mirror, table):
    postgres.execute(f"""
        CREATE EXTENSION IF NOT EXISTS hstore;
        CREATE TABLE {table} (id integer PRIMARY KEY, n integer, v hstore);
        ALTER TABLE {table} ALTER COLUMN v SET STORAGE EXTERNAL;
        INSERT INTO {table} VALUES (1, 0, hstore('text', long_text(1)));
    """)
    servers = mirror(table)
    postgres.execute(f"UPDATE {table} SET n = 1")
    connect.catch_up(servers, table)
    text = postgres.execute("SELECT long_text(1)").strip()
    for server in servers:
        assert server.synced().to_pylist() == [{"id": 1, "n": 1, "v": f'{{"text":"{text}"}}'}]


@pytest.mark.parametrize(
    ("kind", "filler", "other"),
    [("integer", 0, 5), ("text", "", "five"), ("integer DEFAULT 7", 7, 5)],
)
def test_a_delete_that_lacks_the_tables_key_removes_no_other_row(
    postgres, connect, mirror, table, kind, filler, other
):
    postgres.execute(f"""
        CREATE TABLE {table} (id integer PRIMARY KEY, code {kind} NOT NULL, v text);
        INSERT INTO {table} VALUES (1, '{filler}', 'bystander'), (2, '{other}', 'deleted');
    """)
    servers = mirror(table, settings='[tables.t]\nkey = ["code"]\n')
    # Outside the primary key, `before` has each column's default or its type's zero.
    postgres.execute(f"DELETE FROM {table} WHERE id = 2")
    connect.catch_up(servers, table)
    for server in servers:
        assert server.rows() == {1: "bystander", 2: "deleted"}
        [reason] = server.synced("t_dead_letters")["reason"].to_pylist()
        assert "`code`" in reason and "REPLICA IDENTITY FULL" in reason

    postgres.execute(f"ALTER TABLE {table} REPLICA IDENTITY FULL; DELETE FROM {table}")
    connect.catch_up(servers, table)
    for server in servers:
        assert server.rows() == {2: "deleted"}
        assert server.synced("t_dead_letters").num_rows == 1


def test_infinite_dates_and_times_are_the_last_and_first_that_readers_can_load(
    postgres, connect, mirror
):
    declared = 'tables.t = {key = ["id"], columns = [{name = "declared", type = "timestamp"}]}\n'
    typed, bare = servers = mirror("limits", settings=declared)
    postgres.execute("CALL add_limit(3, 'infinity'); CALL add_limit(4, '-infinity')")
    connect.catch_up(servers, "limits")

    def cells(server, column):
        return list(server.synced().sort_by("id").to_pandas()[column])

    last, first = datetime.datetime.max, datetime.datetime.min
    zoned = [each.replace(tzinfo=datetime.UTC) for each in (last, first)] * 2
    assert cells(typed, "day") == [last.date(), first.date()] * 2
    assert cells(typed, "seen") == [last, first] * 2
    assert cells(typed, "seen_ms") == [last.replace(microsecond=999000), first] * 2
    assert cells(typed, "zoned") == cells(typed, "declared") == cells(bare, "declared") == zoned


def test_a_truncate_takes_its_place_among_the_rows_of_all_partitions(
    postgres, connect, mirror, table
):
    postgres.execute(f"""
        CREATE TABLE {table} (id integer PRIMARY KEY, v text);
        INSERT INTO {table} SELECT generate_series(1, 40), 'merged';
    """)
    servers = mirror(table, settings="[tables.t]\nshards = 3\n")
    for server in servers:
        server.sync()
    with servers[0].suspended(), servers[1].suspended():
        # All events of a transaction have the same time.
        postgres.execute(f"""
            BEGIN;
            INSERT INTO {table} SELECT generate_series(41, 300), 'before';
            TRUNCATE {table};
            INSERT INTO {table} SELECT generate_series(1, 400, 7), 'after';
            COMMIT;
        """)
        connect.flush()
    connect.catch_up(servers, table)
    for server in servers:
        assert server.rows() == dict.fromkeys(range(1, 401, 7), "after")
        assert not server.path("t_dead_letters").exists()
