"""What records become: rows, deletes and dead letters, from every format and connection."""

import datetime
import decimal
import json
import struct

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import type_pb2

from support.kafka import PASSWORD, USER
from support.records import avro, client, drain, letters, publish, record, registered
from support.server import by_key, columns, ok
from support.waiting import eventually

KEYED = '[tables.t]\nkey = ["id"]\nshards = 2\n'


def test_patterns_map_topics_to_tables_and_pick_up_new_ones(serve, broker):
    prefix = broker.topic().name
    broker.topic(name=f"{prefix}.eu.orders").send_ids([1])
    broker.topic(name=f"{prefix}.us.orders").send_ids([2])
    config = f"""[[kafka]]
        brokers = "{broker.address}"
        topic_pattern = '^{prefix}\\.\\w+\\.(.*)'
        table = "$1"
        metadata = ["topic", "partition", "offset", "timestamp"]
    """
    server = serve(config=config)
    server.drained(2)
    broker.topic(name=f"{prefix}.eu.users").send_ids([3], timestamp=1500)
    server.drained(3)
    topics = by_key(server.synced("orders"), value="kafka_topic")
    assert topics == {1: f"{prefix}.eu.orders", 2: f"{prefix}.us.orders"}
    [user] = server.synced("users").to_pylist()
    assert (user["kafka_partition"], user["kafka_offset"]) == (0, 0)
    assert user["kafka_timestamp"].timestamp() == 1.5


@pytest.mark.parametrize(
    ("key_format", "encode"),
    [
        ("auto", lambda n: str(n)),
        ("auto", lambda n: json.dumps(str(n))),
        ("auto", lambda n: json.dumps({"id": n})),
        ("int", lambda n: struct.pack(">q", n)),
    ],
)
def test_the_message_key_names_the_row_and_a_null_value_deletes_it(
    serve, broker, key_format, encode
):
    topic = broker.topic()
    values = [None, {"id": 1, "v": "a"}, {"v": "b"}, {"v": "c"}, None, None, {"v": "back"}]
    topic.send(values, keys=[encode(n) for n in (9, 1, 2, 3, 1, 3, 3)])
    server = serve(config=KEYED + topic.source(f'key_format = "{key_format}"'))
    server.drained(7)
    assert server.rows() == {2: "b", 3: "back"}
    assert not server.path("t_dead_letters").exists()


@pytest.mark.parametrize("rows", [0, 10], ids=["alone", "among rows"])
def test_a_tombstone_costs_about_its_key_however_wide_the_table(serve, broker, rows):
    topic, count, embedding = broker.topic(), 20_000, [0.5] * 1536
    kept = [n * 2000 for n in range(rows)]
    values = ({"v": embedding} if n in kept else None for n in range(count))
    topic.send(values, keys=[str(n) for n in range(count)])
    wide = 'columns = [{name = "id", type = "int64"}, {name = "v", type = "vector(1536)"}]\n'
    server = serve(config=f'{KEYED}{wide}freshness = "1h"\n{topic.source()}')

    def bytes_per_record():
        with server.suspended():
            return sum(path.stat().st_size for path in server.path().rglob("*")) / count

    server.drained(count)
    # A vector has 6,144 bytes.
    assert bytes_per_record() < 100
    assert server.rows() == dict.fromkeys(kept, embedding)
    assert bytes_per_record() < 100


def test_bad_records_become_dead_letters_once_and_take_no_others_with_them(serve, broker, disk):
    topic = broker.topic()
    topic.send([b"before there is a table"])
    server = serve(config=KEYED + topic.source(), env=disk.env)
    server.drained(1)
    topic.send_ids([1])
    server.drained(2)
    bad = [
        b'{"id": 2',
        b'"v": "x"}',
        b"",
        b"[]",
        b'{"id": "x"}',
        b'{"id":4,"_rowid":1}',
        b"\xff",
        None,
    ]
    # The kill falls between the dead letters and the rows.
    with disk.during("stall", "/t.lance/"):
        topic.send([*bad, {"id": 5, "v": "v5", "new": 1}])
        eventually(lambda: server.source()["state"] == "stalled")
        server.kill()
    server.start().drained(11)
    assert server.rows() == {1: "v1", 5: "v5"}
    found = letters(server)
    assert [letter["value"] for letter in found] == [b"before there is a table", *bad]
    assert [letter["offset"] for letter in found] == [0, *range(2, 10)]
    assert (found[5]["topic"], found[5]["partition"]) == (topic.name, 0)
    assert "column `id`" in found[5]["reason"]


@pytest.mark.parametrize("stalled", ["/t_dead_letters.lance/_mem_wal", "/t.lance/_mem_wal"])
def test_a_kill_around_a_dead_letter_neither_loses_nor_doubles_it(serve, broker, disk, stalled):
    topic = broker.topic()
    topic.send([{"id": 1, "v": "a"}, b"first"])
    server = serve(config=topic.source(), env=disk.env)
    server.drained(2)
    with disk.during("stall", stalled):
        topic.send([b"second", {"id": 2, "v": "b"}])
        eventually(lambda: server.source()["state"] == "stalled")
        server.kill()
    server.start().drained(4)
    assert [letter["value"] for letter in letters(server)] == [b"first", b"second"]
    assert server.rows() == {1: "a", 2: "b"}


@pytest.mark.parametrize("with_a_good_one", [False, True])
def test_a_dead_letter_adds_no_column(serve, broker, with_a_good_one):
    topic = broker.topic()
    topic.send([{"id": 1, "n": 1, "place": {"city": "A"}}])
    server = serve(config=KEYED + topic.source())
    server.drained(1)
    bad = [
        {"id": 2, "extra": 1, "n": "not a number"},
        {"keyless": 1},
        {"id": 3, "place": {"zip": "007"}, "n": []},
    ]
    good = [{"id": 1, "n": 1, "place": {"city": "A"}, "wanted": 1}] if with_a_good_one else []
    topic.send(bad + good, producer=topic.producer(**{"linger.ms": 1000}))
    server.drained(4 + len(good))
    assert server.synced().to_pylist() == (good or [{"id": 1, "n": 1, "place": {"city": "A"}}])
    assert [letter["offset"] for letter in letters(server)] == [1, 2, 3]


def test_a_dead_letter_in_the_first_batch_adds_no_column(serve, broker):
    topic = broker.topic()
    topic.send([{"id": 1, "v": "a"}, {"id": "not a number", "extra": 1}])
    declared = 'columns = [{name = "id", type = "int64"}]\n'
    server = serve(config=KEYED + declared + topic.source())
    server.drained(2)
    assert server.synced().to_pylist() == [{"id": 1, "v": "a"}]


def test_a_record_that_stops_the_source_adds_no_column(serve, broker):
    topic = broker.topic()
    topic.send([{"id": 1, "v": "a"}])
    server = serve(config=KEYED + topic.source('on_error = "stop"'))
    server.drained(1)
    topic.send([{"id": "not a number", "extra": 1}, {"id": 2, "never_read": 1}])
    eventually(lambda: server.source()["state"] == "stopped")
    assert server.synced().to_pylist() == [{"id": 1, "v": "a"}]


def test_replay_moves_the_letters_that_now_fit(serve, broker):
    topic = broker.topic()
    topic.send([{"id": 1}, {"id": 2, "v": "late"}, b"hopeless", {"id": 3, "v": "late"}])
    strict = '[tables.t]\nevolve = false\nshards = 2\ncolumns = [{name = "id", type = "int64"}]\n'
    server = serve(config=strict + topic.source())
    server.drained(4)
    ok(server.define(columns=columns(v="string")))
    for replayed in (2, 0):
        answer = json.loads(server.command("replay", topic.name).stdout)
        assert (answer["replayed"], answer["remaining"]) == (replayed, 1)
    assert server.rows() == {1: None, 2: "late", 3: "late"}
    assert [letter["value"] for letter in letters(server)] == [b"hopeless"]


def test_a_replay_that_is_cut_off_writes_nothing_twice(serve, broker, disk):
    topic = broker.topic()
    topic.send([{"id": 2, "v": "late"}, b"hopeless"])
    strict = '[tables.t]\nevolve = false\ncolumns = [{name = "id", type = "int64"}]\n'
    server = serve(config=strict + topic.source(), env=disk.env)
    server.drained(2)
    ok(server.define(columns=columns(v="string")))
    with disk.during("fail", "t_dead_letters.lance/_deletions"):
        ok(server.control("replay"), 503)
    server.crash_and_restart()
    assert ok(server.control("replay"))["replayed"] == 1
    assert server.rows() == {2: "late"}


def test_on_error_stop_halts_exactly_at_the_bad_record(serve, new_server, broker):
    topic = broker.topic()
    topic.send([{"id": 1, "v": "a"}, b"bad", {"id": 3, "v": "c"}])
    config = topic.source('on_error = "stop"')
    once = new_server("--until-caught-up", config=config)
    assert once.run() == 1
    assert "partition 0, offset 1: invalid JSON" in once.log
    server = serve(config=config)
    eventually(lambda: server.source()["state"] == "stopped")
    assert server.rows() == {1: "a"}
    ok(server.control("reset", partition=0, offset=2))
    server.drained(3)
    assert server.rows() == {1: "a", 3: "c"}


def test_a_short_avro_message_is_one_dead_letter_between_two_rows(serve, broker, registry):
    topic, schema = broker.topic(), record("Row", id="long", v="string")
    first, second = (avro(registry, topic, schema, {"id": n, "v": "abc"}) for n in (1, 2))
    topic.send([first, b"\0\0", second])
    server = serve(config=topic.source(registered(registry)))
    server.drained(3)
    assert server.rows() == {1: "abc", 2: "abc"}
    assert [letter["value"] for letter in letters(server)] == [b"\0\0"]

    topic.send([first[:-1], b"\0\0\0\0\x63rest", b"\0\xff\0\0\0"])
    server.drained(6)
    reasons = [letter["reason"] for letter in letters(server)[1:]]
    assert len(reasons) == 3
    assert reasons[:2] == ["invalid Avro: it is cut short", "the registry has no schema 99"]
    assert registry.fetches.count(1) == 1


@pytest.mark.parametrize("together", [True, False])
def test_a_nested_avro_record_may_become_nullable_and_gain_a_field(
    serve, broker, registry, together
):
    topic, grown = broker.topic(), record("Address", city="string")
    grown["fields"].append({"name": "zip", "type": "string", "default": "none"})
    old = record("Row", id="long", address=record("Address", city="string"))
    new = record("Row", id="long", address=["null", grown])
    server = serve(config=topic.source(registered(registry)))
    with server.suspended():
        topic.send([avro(registry, topic, old, {"id": 1, "address": {"city": "A"}})])
        if not together:
            server.wake()
            server.drained(1)
        topic.send(
            [
                avro(registry, topic, new, {"id": 2, "address": {"city": "B", "zip": "007"}}),
                avro(registry, topic, new, {"id": 3, "address": None}),
                avro(registry, topic, old, {"id": 4, "address": {"city": "D"}}),
            ]
        )
    server.drained(4)
    assert by_key(server.synced(), value="address") == {
        1: {"city": "A", "zip": None},
        2: {"city": "B", "zip": "007"},
        3: None,
        4: {"city": "D", "zip": None},
    }


def test_avro_logical_types_references_and_keys(serve, broker, registry):
    topic = broker.topic()
    money = record(
        "shop.Money", amount={"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
    )
    client(registry).register_schema("money", Schema(json.dumps(money), "AVRO"))
    row = record(
        "Row",
        price="shop.Money",
        at={"type": "long", "logicalType": "timestamp-millis"},
        day={"type": "int", "logicalType": "date"},
        kind={"type": "enum", "name": "Kind", "symbols": ["A", "B"]},
        tags={"type": "array", "items": "string"},
        counts={"type": "map", "values": "int"},
    )
    schema = Schema(json.dumps(row), "AVRO", [SchemaReference("shop.Money", "money", 1)])
    value = {
        "price": {"amount": decimal.Decimal("-12.34")},
        "at": datetime.datetime(2025, 3, 4, 5, 6, 7, 8000, datetime.UTC),
        "day": datetime.date(1969, 12, 31),
        "kind": "B",
        "tags": [],
        "counts": {"a": 1},
    }
    keys = [
        avro(registry, topic, record("Key", id="long"), {"id": n}, MessageField.KEY)
        for n in (1, 2, 1)
    ]
    topic.send([avro(registry, topic, schema, value)] * 2 + [None], keys=keys)
    server = serve(config=KEYED + topic.source(registered(registry)))
    server.drained(3)
    assert server.synced().to_pylist() == [value | {"id": 2, "counts": [("a", 1)]}]


def test_protobuf_from_confluents_serializer(serve, broker, registry):
    topic = broker.topic()
    # This type is not the first of its file, and has an enum, a list and imports.
    serialize = ProtobufSerializer(type_pb2.Field, client(registry), {"skip.known.types": False})
    context = SerializationContext(topic.name, MessageField.VALUE)
    full = type_pb2.Field(number=1, name="a", kind="TYPE_BOOL", options=[{"name": "o"}])
    topic.send([serialize(full, context), serialize(type_pb2.Field(), context)])
    server = serve(config=topic.source(registered(registry, "protobuf")))
    server.drained(2)
    assert server.synced().select(["number", "name", "kind", "options"]).to_pylist() == [
        {"number": 1, "name": "a", "kind": "TYPE_BOOL", "options": [{"name": "o", "value": None}]},
        {"number": 0, "name": "", "kind": "TYPE_UNKNOWN", "options": []},
    ]


def test_protobuf_schemas_as_text_with_a_reference(serve, broker, registry):
    topic = broker.topic()
    inner = 'syntax = "proto3"; package shop; message Inner { string v = 1; }'
    outer = (
        'syntax = "proto3"; import "a/inner.proto"; message Row { int64 id = 1; shop.Inner v = 2; }'
    )
    registry.register("a/inner.proto", {"schema": inner, "schemaType": "PROTOBUF"})
    references = [{"name": "a/inner.proto", "subject": "a/inner.proto", "version": 1}]
    registry.register("row", {"schema": outer, "schemaType": "PROTOBUF", "references": references})
    topic.send([b"\0\0\0\0\x02\0" + b"\x08\x07\x12\x03\x0a\x01x"])
    server = serve(config=topic.source(registered(registry, "protobuf")))
    server.drained(1)
    assert server.rows() == {7: {"v": "x"}}


@pytest.mark.parametrize("status", [500, 401, 404])
def test_a_registry_outage_holds_the_source_and_makes_no_dead_letter(
    serve, broker, registry, status
):
    topic = broker.topic()
    topic.send([avro(registry, topic, record("Row", id="long", v="string"), {"id": 1, "v": "a"})])
    registry.outage = status
    server = serve(config=topic.source(registered(registry)))
    eventually(lambda: f"answered {status}" in (server.source()["last_error"] or ""))
    assert server.source()["state"] == "stalled"
    assert "registry-secret" not in json.dumps(server.source()) + server.log
    registry.outage = None
    server.drained(1)
    assert server.rows() == {1: "a"}
    assert not server.path("t_dead_letters").exists()


def test_every_compression_is_read(serve, broker):
    topic = broker.topic()
    for index, codec in enumerate(["gzip", "snappy", "lz4", "zstd"]):
        producer = topic.producer(**{"compression.type": codec, "linger.ms": 100})
        topic.send_ids(range(index * 500, index * 500 + 500), producer=producer)
    server = serve(config=topic.source())
    server.drained(2000)
    assert server.rows() == {n: f"v{n}" for n in range(2000)}


def secure_source(broker, topic, mechanism):
    properties = f"""
        security.protocol = "sasl_ssl"
        ssl.ca.location = "{broker.certificate}"
        sasl.mechanism = "{mechanism}"
        sasl.username = "{USER}"
        sasl.password = "${{KAFKA_PASSWORD}}"
    """
    return topic.source(properties=properties).replace(broker.address, broker.secure_address)


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_tls_with_sasl(serve, broker, mechanism):
    if mechanism != "PLAIN":
        broker.add_scram_user(mechanism)
    topic = broker.topic()
    topic.send_ids([1])
    server = serve(config=secure_source(broker, topic, mechanism), env={"KAFKA_PASSWORD": PASSWORD})
    server.drained(1)
    assert server.rows() == {1: "v1"}


def test_a_wrong_password_is_reported_but_never_shown(serve, new_server, broker):
    env = {"KAFKA_PASSWORD": "wrong-secret", "MEMWAL_LOG": "debug"}
    config = secure_source(broker, broker.topic(), "PLAIN")
    server = serve(config=config + 'debug = "all"', env=env)
    eventually(lambda: "uthentication failed" in (server.source()["last_error"] or ""))
    misspelt = new_server(config=config.replace("sasl.password", "sasl.passwd"), env=env)
    assert misspelt.run() == 1
    assert "sasl.passwd" in misspelt.log
    assert "wrong-secret" not in json.dumps(server.source()) + server.log + misspelt.log


def test_odd_records_in_the_first_batch_do_not_shape_the_table(serve, broker):
    topic = broker.topic()
    wide = {"id": 7} | {f"f{n}": n for n in range(5000)}
    odd = [{"id": {"a": 1}}, wide, {"id": 8, "v": {"": 1}}, {"id": 2.5}]
    topic.send([*odd, {"id": 1, "v": {"a": 1}}, {"id": 2.0, "v": {"a": 2}}])
    server = serve(config=KEYED + topic.source())
    server.drained(6)
    assert server.rows() == {1: {"a": 1}, 2: {"a": 2}}
    assert [letter["offset"] for letter in letters(server)] == [0, 1, 2, 3]


def test_letters_from_before_the_table_existed_become_rows_only_by_replay(serve, broker, registry):
    topic, schema = broker.topic(), record("Row", id="long", v="string")
    topic.send([avro(registry, topic, schema, {"id": 1, "v": "a"})])
    misconfigured = serve(config=topic.source())
    misconfigured.drained(1)
    misconfigured.terminate()
    topic.send([avro(registry, topic, schema, {"id": 2, "v": "b"})])
    server = serve(config=topic.source(registered(registry)))
    server.drained(2)
    assert server.rows() == {2: "b"}
    assert ok(server.control("replay"))["replayed"] == 1
    assert server.rows() == {1: "a", 2: "b"}


def test_a_source_replays_only_the_letters_of_its_own_cluster(serve, broker):
    topic = broker.topic()
    topic.send([{"id": 1, "v": "late"}])
    strict = '[tables.t]\nevolve = false\ncolumns = [{name = "id", type = "int64"}]\n'
    sources = [topic.source(f'name = "{name}"\ncluster = "{name}"') for name in ("eu", "us")]
    server = serve(config=strict + "".join(sources))
    eventually(
        lambda: [each["lag"] for each in ok(server.call("GET", "sources"))["sources"]] == [0, 0]
    )
    ok(server.define(columns=columns(v="string")))
    assert ok(server.call("POST", "sources/eu/replay"))["replayed"] == 1
    assert [letter["topic"] for letter in letters(server)] == [f"us/{topic.name}"]


def test_a_text_record_is_one_field_whatever_it_looks_like(serve, broker, registry):
    topic = broker.topic()
    texts = ["plain", "007", '{"a": 1}', "", "NA", "2025-03-04", "\0\0\0\0\1x", "två\nrader"]
    publish(topic, *((str(key), text) for key, text in enumerate(texts)))
    publish(topic, ("0", None), ("9", b"caf\xe9"))
    settings = registered(registry, "text") + '\nselect = "value AS v"'
    server = serve(config=f'[tables.t]\nkey = ["id"]\n{topic.source(settings)}')
    drain(server, topic)
    assert server.rows() == {str(key): text for key, text in enumerate(texts) if key}
    [letter] = letters(server)
    assert "not UTF-8" in letter["reason"]


def test_texts_that_all_look_like_dates_make_a_string_column(serve, broker):
    topic = broker.topic()
    publish(topic, (None, "2025-03-04"), (None, "2025-03-05"))
    server = serve(config=topic.source('format = "text"'))
    drain(server, topic)
    assert server.synced().to_pydict() == {"value": ["2025-03-04", "2025-03-05"]}
