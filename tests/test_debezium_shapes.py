"""Events that are not PostgreSQL's plain envelope, or that hold what no column can."""

import base64
import datetime as dt
import json
import struct as binary
from decimal import Decimal

import pytest
from confluent_kafka.serialization import IntegerSerializer, MessageField, StringSerializer

from support.envelopes import DECIMAL, JSON, UNCHANGED, envelope, semantic, struct, with_schema
from support.records import (
    Family,
    avro,
    drain,
    letters,
    publish,
    record,
    registered,
    stopped_tables,
    tables,
)
from support.server import by_key

ROUTED = "__dbz__physicalTableIdentifier"
LAST, FIRST = dt.datetime.max, dt.datetime.min


def changes(key_of, column="id", keys=(1, 2, 3, 4)):
    """They leave the first key with `b` and the last with `a`."""
    first, second, third, _ = keys
    for key in keys:
        yield key_of(key), envelope("c", {column: key, "v": "a"})
    yield key_of(first), envelope("u", {column: first, "v": "b"})
    yield key_of(second), envelope("d", before={column: second, "v": None})
    yield key_of(third), None


def test_flattened_records_are_a_mirror_in_every_mode_of_deletes(serve, broker):
    types = struct(id="int32", v="string", __deleted="string")

    def typed(row):
        return with_schema(types, row)

    live, gone = {"__deleted": "false"}, {"id": 2, "v": None, "__deleted": "true"}
    # What a row adds to its columns, how it is wrapped, and the values that a delete becomes.
    modes = {
        "tombstone": ({}, dict, [None]),
        "null": ({}, dict, [b"null"]),
        "null_payload": (live, typed, [typed(None)]),
        "rewrite": (live, dict, [gone]),
        "rewrite_with_tombstone": (live, typed, [typed(gone), None]),
        "boolean": ({"__deleted": False}, dict, [{"__deleted": True}]),
    }
    family = Family(broker, *modes)
    for name, (marks, wrap, delete) in modes.items():
        rows = [{"id": key, "v": v} | marks for key, v in [(1, "a"), (2, "a"), (1, "b")]]
        publish(family[name], *(({"id": row["id"]}, wrap(row)) for row in rows))
        publish(family[name], *(({"id": 2}, value) for value in delete))
    server = serve(config=family.source(JSON))
    drain(server, *family.values())
    for name in modes:
        assert server.synced(name).to_pylist() == [{"id": 1, "v": "b"}], name
        assert server.definition(name)["key"] == ["id"], name
    assert tables(server) == sorted(modes)


def test_added_fields_are_columns_and_a_rows_own_names_do_not_confuse(serve, broker):
    topic = broker.topic()

    def flat(op, key, **more):
        row = {"id": key, "op": "d", "after": "noon", "source": "web", "payload": "x"}
        return {"id": key}, row | {"__op": op, "__lsn": 7} | more

    publish(topic, flat("c", 1), flat("r", 2), flat("d", 2), flat("u", 1, payload=UNCHANGED))
    server = serve(config=topic.source(JSON))
    drain(server, topic)
    assert (server.synced().to_pylist(), tables(server)) == ([flat("u", 1)[1]], ["t"])


def test_flattened_records_keep_their_logical_types(serve, broker, registry):
    family = Family(broker, "json", "avro")
    types = struct(id="int32", day=semantic("int32", "time.Date"), __deleted="string")
    day = {"type": "int", "connect.name": "io.debezium.time.Date"}
    schema = record("Value", id="int", day=day, __deleted=["null", "string"])
    for key, is_deleted in [(1, "false"), (2, "false"), (2, "true")]:
        row = {"id": key, "day": 1, "__deleted": is_deleted}
        json_key = with_schema(struct(id="int32"), {"id": key})
        publish(family["json"], (json_key, with_schema(types, row)))
        topic = family["avro"]
        avro_key = avro(registry, topic, record("Key", id="int"), {"id": key}, MessageField.KEY)
        publish(topic, (avro_key, avro(registry, topic, schema, row)))
    config = family["json"].source(JSON, table="json")
    config += family["avro"].source(registered(registry, "debezium-avro"), table="avro")
    server = serve(config=config)
    drain(server, *family.values())
    for name in family:
        assert server.synced(name).to_pylist() == [{"id": 1, "day": dt.date(1970, 1, 2)}]
        assert server.types(name) == {"id": "int64", "day": "date"}


def test_routed_rows_are_told_apart_by_the_field_that_only_their_key_has(serve, broker):
    family = Family(broker, "bare", "typed", "flattened")
    for name, topic in family.items():
        types = {"id": "int32", "v": "string"} if name == "typed" else None
        for op, shard, key, v in [
            *(("c", shard, key, "a") for shard in ("eu", "us") for key in (1, 2)),
            ("u", "us", 1, "b"),
            ("u", "eu", 1, UNCHANGED),
            ("d", "eu", 2, None),
            ("tombstone", "us", 2, None),
        ]:
            row, message_key = {"id": key, "v": v}, {"id": key, ROUTED: shard}
            value = envelope(op, *((None, row) if op == "d" else (row, None)), types, table=shard)
            if name == "typed":
                message_key = with_schema(struct(id="int32", **{ROUTED: "string"}), message_key)
            if name == "flattened":
                value = row | {"__deleted": str(op == "d").lower()}
            publish(topic, (message_key, None if op == "tombstone" else value))
    server = serve(config=family.source(JSON))
    drain(server, *family.values())
    for name in family:
        assert by_key(server.synced(name), ROUTED) == {"eu": "a", "us": "b"}, name
        assert server.definition(name)["key"] == ["id", ROUTED], name
    assert tables(server) == sorted(family)


def test_a_key_that_is_no_object_names_the_field_that_equals_it(serve, broker, registry):
    numbers, texts = (1, 2, 3, 100_000), ("A-1", "B 2", "007", "Ü")
    encodings = {
        "json_number": (json.dumps, numbers),
        "json_text": (json.dumps, texts),
        "json_schema": (lambda key: with_schema({"type": "int32"}, key), numbers),
        "string": (StringSerializer(), texts),
        "string_of_digits": (StringSerializer(), ("1", "2", "3", "4")),
        "integer": (IntegerSerializer(), numbers),
        "long": (lambda key: binary.pack(">q", key), numbers),
        "avro": (lambda k: avro(registry, family["avro"], '"long"', k, MessageField.KEY), numbers),
        "struct_number": (lambda key: f"Struct{{code={key}}}", numbers),
        "struct_text": (lambda key: f"Struct{{code={key}}}", texts),
    }
    family = Family(broker, *encodings)
    for name, (encode, keys) in encodings.items():
        publish(family[name], *changes(encode, "code", keys))
    server = serve(config=family.source(registered(registry, "debezium-json")))
    drain(server, *family.values())
    for name, (_, keys) in encodings.items():
        assert server.definition(name)["key"] == ["code"], name
        assert by_key(server.synced(name), "code") == {keys[0]: "b", keys[3]: "a"}, name
    assert tables(server) == sorted(family)


def test_a_bare_key_that_several_fields_equal_is_id_or_else_must_be_declared(serve, broker):
    rows = {
        "tie": [{"n": 1, "id": 1}],
        "told_later": [{"n": 1, "code": 1}, {"n": 1, "code": 2}],
        "two": [{"n": 1, "code": 1}],
        "none": [{"n": 5, "code": 6}],
    }
    family = Family(broker, *rows)
    for name, topic in family.items():
        # One request to the broker, so that they are read together.
        values, keys = [envelope("c", row) for row in rows[name]], ["1", "2"]
        topic.send(values, keys, topic.producer(**{"enable.idempotence": False, "linger.ms": 50}))
    server = serve(config=family.source(JSON))
    reasons = stopped_tables(server, 2)
    assert [name for name, reason in reasons.items() if "key" in reason] == ["none", "two"]
    drain(server, family["tie"], family["told_later"])
    assert {n: server.definition(n)["key"] for n in tables(server)} == {
        "tie": ["id"],
        "told_later": ["code"],
    }

    assert server.terminate() == 0
    server = serve(config='[tables.two]\nkey = ["code"]\n' + family.source(JSON))
    publish(family["two"], ("2", envelope("c", {"n": 2, "code": 2})), ("1", None))
    drain(server, family["two"])
    assert server.synced("two").to_pylist() == [{"n": 2, "code": 2}]


def test_a_key_of_several_fields_may_come_as_the_text_of_a_struct(serve, broker):
    topic, rows = broker.topic(), [{"id": 1, "region": region} for region in ("eu", "us")]
    publish(topic, *((f"Struct{{id=1,region={r['region']}}}", envelope("c", r)) for r in rows))
    publish(topic, ("Struct{id=1,region=eu}", None))
    server = serve(config=topic.source(JSON))
    drain(server, topic)
    assert (server.synced().to_pylist(), server.definition()["key"]) == (rows[1:], ["id", "region"])


@pytest.mark.parametrize("between", ["nothing", "a batch", "a restart"])
def test_a_primary_key_that_gains_a_column_stops_its_table(serve, broker, between):
    topic = broker.topic()
    publish(topic, ({"id": 1}, envelope("c", {"id": 1, "line": 1, "v": "first"})))
    if between != "nothing":
        server = serve(config=topic.source(JSON))
        drain(server, topic)
    if between == "a restart":
        assert server.terminate() == 0
    publish(topic, ({"id": 1, "line": 2}, envelope("c", {"id": 1, "line": 2, "v": "second"})))
    if between != "a batch":
        server = serve(config=topic.source(JSON))
    assert all(part in stopped_tables(server)["t"] for part in ("primary key", "line"))
    assert (server.rows(), tables(server)) == ({1: "first"}, ["t"])

    assert server.terminate() == 0
    server = serve(config=topic.source(f'{JSON}\non_key_change = "ignore"'))
    drain(server, topic)
    assert server.rows() == {1: "second"}


def test_a_primary_key_may_become_the_tables_but_not_another(serve, broker):
    family = Family(broker, "followed", "other")
    for topic in family.values():
        publish(topic, ({"id": 1}, envelope("c", {"id": 1, "line": 1, "v": "a"})))
    declared = '[tables.followed]\nkey = ["id", "line"]\n[tables.other]\nkey = ["v"]\n'
    server = serve(config=declared + family.source(JSON))
    drain(server, *family.values())
    assert server.terminate() == 0
    for topic in family.values():
        publish(topic, ({"id": 1, "line": 2}, envelope("c", {"id": 1, "line": 2, "v": "b"})))
    assert "primary key" in stopped_tables(server.start())["other"]
    drain(server, family["followed"])
    assert by_key(server.synced("followed"), "line") == {1: "a", 2: "b"}


def test_infinity_is_the_last_or_first_moment_that_readers_can_load(serve, broker, registry):
    def connect(kind, name):
        return {"type": kind, "name": f"org.apache.kafka.connect.data.{name}"}

    date, days = semantic("int32", "time.Date"), [LAST.date(), FIRST.date()]
    millis, last_ms = [9223372036825200, -9223372036832400], LAST.replace(microsecond=999_000)
    # A column's type, what Debezium sends for infinity and -infinity, and what they become.
    cases = {
        "streamed": (date, [-2147472692, -2147472691], days),
        "snapshot": (date, [-622191234, -625821272], days),
        "snapshot_in_the_east": (date, [-622191233, -625821271], days),
        "connect_date": (connect("int32", "Date"), [-2147472692, -2147472691], days),
        "us": (semantic("int64", "time.MicroTimestamp"), [n * 1000 for n in millis], [LAST, FIRST]),
        "ms": (semantic("int64", "time.Timestamp"), millis, [last_ms, FIRST]),
        "zoned": (
            semantic("string", "time.ZonedTimestamp"),
            ["infinity", "-infinity"],
            [moment.replace(tzinfo=dt.UTC) for moment in (LAST, FIRST)],
        ),
        "text": ({"type": "string"}, ["infinity", "-infinity"], ["infinity", "-infinity"]),
        "number": ({"type": "int64"}, millis, millis),
    }
    types = {"id": {"type": "int32"}} | {name: kind for name, (kind, _, _) in cases.items()}

    def in_avro(kind):
        base = {"int32": "int", "int64": "long"}.get(kind["type"], kind["type"])
        return {"type": base} | ({"connect.name": kind["name"]} if "name" in kind else {})

    value = record("Value", **{name: in_avro(kind) for name, kind in types.items()})
    schema = record("Envelope", before=["null", value], after=["null", "Value"], op="string")
    family = Family(broker, "json", "avro")
    for key in (0, 1):
        row = {"id": key} | {name: sent[key] for name, (_, sent, _) in cases.items()}
        publish(family["json"], ({"id": key}, envelope("c", row, types=types)))
        event = {"before": None, "after": row, "op": "c"}
        publish(family["avro"], ({"id": key}, avro(registry, family["avro"], schema, event)))
    config = family["json"].source(JSON, table="json")
    config += family["avro"].source(registered(registry, "debezium-avro"), table="avro")
    server = serve(config=config)
    drain(server, *family.values())
    assert tables(server) == sorted(family)
    for name in family:
        found = server.synced(name).sort_by("id").drop_columns("id")
        assert found.to_pydict() == {column: wanted for column, (_, _, wanted) in cases.items()}
        assert list(found.to_pandas()["us"].dt.year) == [9999, 1]


def test_without_schemas_a_declared_column_makes_infinity_finite(serve, broker):
    topic = broker.topic()
    rows = [(0, -2147472692, "infinity"), (1, -2147472691, "-infinity")]
    publish(topic, *(({"id": n}, envelope("c", {"id": n, "day": d, "at": t})) for n, d, t in rows))
    types = {"id": "int64", "day": "date", "at": "timestamp"}
    declared = ", ".join(f'{{name = "{name}", type = "{kind}"}}' for name, kind in types.items())
    server = serve(config=f'[tables.t]\nkey = ["id"]\ncolumns = [{declared}]\n{topic.source(JSON)}')
    drain(server, topic)
    assert server.synced().sort_by("id").to_pylist() == [
        {"id": key, "day": moment.date(), "at": moment.replace(tzinfo=dt.UTC)}
        for key, moment in enumerate([LAST, FIRST])
    ]


def test_sql_servers_events_are_a_mirror(serve, broker):
    def encoded(data):
        return base64.b64encode(data).decode()

    moment = dt.datetime(2024, 1, 1, 0, 0, 0, 123000)
    ms, nanos = 1_704_067_200_123, 1_704_067_200_123_456_700
    guid = "6F9619FF-8B86-D011-B42D-00C04FC964FF"
    # By SQL Server's type: Connect's, the value as it is sent, and as it is stored.
    cases = {
        "bit": ("boolean", True, True),
        "tinyint": ("int16", 255, 255),
        "real": ("float", 0.5, 0.5),
        "money": (DECIMAL | {"parameters": {"scale": "4"}}, "/w==", Decimal("-0.0001")),
        "uniqueidentifier": ("string", guid, guid),
        "xml": (semantic("string", "data.Xml"), "<a/>", "<a/>"),
        "varchar_max": ("string", "big", "big"),
        "varbinary_max": ("bytes", encoded(b"\xff\0"), b"\xff\0"),
        "date": (semantic("int32", "time.Date"), -719_162, FIRST.date()),
        "datetime": (semantic("int64", "time.Timestamp"), ms, moment),
    }
    # These have seven digits after the second, and are compared in nanoseconds.
    fine = {
        "time": (semantic("int64", "time.NanoTime"), 86_399_999_999_900, 86_399_999_999_900),
        "datetime2": (semantic("int64", "time.NanoTimestamp"), nanos, nanos),
        "datetimeoffset": (
            semantic("string", "time.ZonedTimestamp"),
            "2024-01-01T05:30:00.1234567+05:30",
            nanos,
        ),
    }
    types = {"Id": "int32"} | {name: case[0] for name, case in (cases | fine).items()}
    sent = {name: case[1] for name, case in (cases | fine).items()}

    def change(op, key, serial=1, before=None, **after):
        lsn = {"change_lsn": "00000027:00000758:0003", "commit_lsn": "00000027:00000758:0005"}
        source = {"connector": "sqlserver", "schema": "dbo", "event_serial_no": serial} | lsn
        row = {"Id": key} | sent
        before = None if before is None else row | before
        value = envelope(op, None if op == "d" else row | after, before, types, **source)
        return with_schema(struct(Id="int32"), {"Id": key}), value

    unchanged = {"varchar_max": UNCHANGED, "varbinary_max": encoded(UNCHANGED.encode())}
    topic = broker.topic()
    publish(topic, *(change("r", key) for key in (1, 2, 3, 4)))
    server = serve(config=topic.source(JSON))
    drain(server, topic)
    publish(
        topic,
        change("u", 1, 2, before=unchanged, tinyint=1),
        change("u", 2, 2, before=unchanged, tinyint=2, **unchanged),
        change("u", 3, 2, before={}, varchar_max=None, varbinary_max=None),
        # A change of key is a delete and a create of one position.
        change("d", 4, 1, before={}),
        (change("d", 4)[0], None),
        change("c", 5, 2),
    )
    drain(server, topic)
    assert tables(server) == ["t"], letters(server)
    found, stored = server.synced().sort_by("Id"), {n: case[2] for n, case in cases.items()}
    assert found.drop_columns(list(fine)).to_pylist() == [
        stored | {"Id": 1, "tinyint": 1},
        stored | {"Id": 2, "tinyint": 2},
        stored | {"Id": 3, "varchar_max": None, "varbinary_max": None},
        stored | {"Id": 5},
    ]
    for name, (_, _, wanted) in fine.items():
        assert (found[name].type.unit, found[name].cast("int64").to_pylist()) == (
            "ns",
            [wanted] * 4,
        )
