"""How a record names its schema, where that is found, and what it may import."""

import json
import struct
from decimal import Decimal
from types import SimpleNamespace

import pyarrow as pa
import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.confluent.type import decimal_pb2
from confluent_kafka.schema_registry.confluent.type.decimal_utils import to_proto_decimal
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import (
    IntegerSerializer,
    MessageField,
    SerializationContext,
)
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, type_pb2
from google.type import date_pb2, latlng_pb2, money_pb2, timeofday_pb2

from support.records import (
    Family,
    avro,
    client,
    drain,
    letters,
    publish,
    record,
    registered,
    tables,
)
from support.server import by_key, columns, ok

KEY, VALUE = MessageField.KEY, MessageField.VALUE
ROW = record("Row", id="long", v="string")
IN_HEADER = {"schema.id.serializer": header_schema_id_serializer}
Field = descriptor_pb2.FieldDescriptorProto


def keyed(*names):
    return "".join(f'[tables.{name}]\nkey = ["id"]\n' for name in names)


def in_context(context, topic):
    """Stands for the topic where a serializer makes a subject of its name."""
    return SimpleNamespace(name=f":.{context}:{topic.name}")


def prefix(schema_id):
    return struct.pack(">bi", 0, schema_id)


def long(number):
    """As Java's `LongSerializer` writes it."""
    return struct.pack(">q", number)


def register_proto(registry, topic, text):
    schema = Schema(f'syntax = "proto3"; {text}', "PROTOBUF")
    return client(registry).register_schema(f"{topic.name}-value", schema)


def message_class(file, name):
    pool = descriptor_pool.Default()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{file.package}.{name}"))


def protobuf(registry, topic, message, headers=None):
    settings = {} if headers is None else IN_HEADER
    serialize = ProtobufSerializer(type(message), client(registry), settings)
    return serialize(message, SerializationContext(topic.name, VALUE, headers))


def test_one_id_means_another_schema_in_each_context(serve, broker, registry):
    family = Family(broker, "plain", "eu", "us")
    for name, topic in family.items():
        subject = topic if name == "plain" else in_context(name, topic)
        value = avro(registry, subject, record("Row", **{name: "string"}), {name: "a"})
        key_schema = record(f"{name}.Key", id="string" if name == "us" else "long")
        key = avro(registry, subject, key_schema, {"id": "one" if name == "us" else 1}, KEY)
        assert (value[:5], key[:5]) == (prefix(1), prefix(2))
        publish(topic, (key, value))
    server = serve(config=keyed(*family) + family.source(registered(registry)))
    drain(server, *family.values())
    assert [server.synced(name).to_pylist() for name in family] == [
        [{"id": 1, "plain": "a"}],
        [{"id": 1, "eu": "a"}],
        [{"id": "one", "us": "a"}],
    ]


@pytest.mark.parametrize("is_old", [False, True], ids=["registry 8", "registry 7"])
def test_references_are_found_in_their_parents_context_and_after_a_soft_delete(
    serve, broker, registry, is_old
):
    family, registry.is_old = Family(broker, "plain", "eu"), is_old
    for name, context in [("plain", ""), ("eu", ":.eu:")]:
        inner = record("Inner", **{name: "long"})
        registry.register(f"{context}inner", {"schema": json.dumps(inner)})
        references = [{"name": "Inner", "subject": "inner", "version": 1}]
        middle = {"schema": json.dumps(record("Middle", inner="Inner")), "references": references}
        registry.register(f"{context}middle", middle)
        references = [{"name": "Middle", "subject": "middle", "version": 1}]
        row = {"schema": json.dumps(record("Row", id="long", v="Middle")), "references": references}
        found = registry.register(f"{context}{family[name].name}-value", row)
        publish(family[name], (None, prefix(found["id"]) + b"\x02\x0e"))
    registry.deleted.update(registry.subjects)
    server = serve(config=family.source(registered(registry)))
    drain(server, *family.values())
    assert [server.rows(name) for name in family] == [{1: {"inner": {n: 7}}} for n in family]


def test_a_serializers_soft_deleted_reference_is_read(serve, broker, registry):
    topic, money = broker.topic(), json.dumps(record("shop.Money", cents="long"))
    client(registry).register_schema("money", Schema(money, "AVRO"))
    row = json.dumps(record("Row", id="long", v="shop.Money"))
    schema = Schema(row, "AVRO", [SchemaReference("shop.Money", "money", 1)])
    publish(topic, (None, avro(registry, topic, schema, {"id": 1, "v": {"cents": 5}})))
    registry.deleted.add("money")
    server = serve(config=topic.source(registered(registry)))
    drain(server, topic)
    assert server.rows() == {1: {"cents": 5}}


def publish_with_ids_in_headers(registry, topic, key, value, schema):
    headers = []

    def serialize(schema, value, part):
        serializer = AvroSerializer(client(registry), json.dumps(schema), conf=IN_HEADER)
        return serializer(value, SerializationContext(topic.name, part, headers))

    pair = serialize(record("Key", id="long"), {"id": key}, KEY), serialize(schema, value, VALUE)
    publish(topic, pair, headers=headers)


def test_avro_ids_in_headers_are_read_beside_those_in_payloads(serve, broker, registry):
    topic, schema = broker.topic(), record("Row", n="long", v="string")
    # The zeros make these payloads start as if they had an id of their own.
    for key, text in [(0, "by GUID"), (1, "deleted")]:
        publish_with_ids_in_headers(registry, topic, key, {"n": 0, "v": text}, schema)
    publish_with_ids_in_headers(registry, topic, 1, None, schema)
    framed = avro(registry, topic, schema, {"n": 0, "v": "by id"})
    publish(topic, ("2", framed[5:]), headers={"__value_schema_id": framed[:5]})
    publish(topic, ("3", framed), headers=[("__value_schema_id", None)])
    twice = [("__value_schema_id", prefix(99)), ("__value_schema_id", framed[:5])]
    publish(topic, ("5", framed[5:]), headers=twice)
    for bad in (b"\1" + bytes(16), b"\1short", b"\7", b""):
        publish(topic, ("4", framed[5:]), headers={"__value_schema_id": bad})
    server = serve(config=keyed("t") + topic.source(registered(registry)))
    drain(server, topic)
    assert server.rows() == {0: "by GUID", 2: "by id", 3: "by id", 5: "by id"}
    assert [letter["offset"] for letter in letters(server)] == [6, 7, 8, 9]
    assert "no schema 00000000-0000" in letters(server)[0]["reason"]


def test_debezium_events_with_ids_in_headers_are_mirrored_and_replayed(serve, broker, registry):
    topic = broker.topic()
    schema = record("Envelope", before=["null", ROW], after=["null", "Row"], op="string")
    for key in (1, 2):
        created = {"before": None, "after": {"id": key, "v": "a"}, "op": "c"}
        publish_with_ids_in_headers(registry, topic, key, created, schema)
    publish_with_ids_in_headers(registry, topic, 1, None, schema)
    strict = keyed("t") + 'evolve = false\ncolumns = [{name = "id", type = "int64"}]\n'
    server = serve(config=strict + topic.source(registered(registry, "debezium-avro")))
    drain(server, topic)
    ok(server.define(columns=columns(v="string")))
    counts = ok(server.control("replay"))
    assert (counts["replayed"], counts["superseded"], server.rows()) == (1, 1, {2: "a"})


def test_protobufs_indexes_follow_its_id_into_the_header(serve, broker, registry):
    topic = broker.topic()
    # The first type of a file has a shorter index than the others.
    for message in (type_pb2.Type(name="first"), type_pb2.EnumValue(name="later", number=7)):
        headers = []
        publish(topic, (None, protobuf(registry, topic, message, headers)), headers=headers)
    server = serve(config=topic.source(registered(registry, "protobuf")))
    drain(server, topic)
    assert by_key(server.synced(), "name", "number") == {"first": None, "later": 7}


def test_an_unknown_id_is_asked_for_once_until_a_replay(serve, broker, registry):
    topic = broker.topic()
    publish(topic, (None, avro(registry, topic, ROW, {"id": 0, "v": "a"})))
    server = serve(config=topic.source(registered(registry)))
    for key in range(1, 4):
        publish(topic, (None, prefix(2) + bytes([2 * key]) + b"\x02b"))
        drain(server, topic)
    assert (len(letters(server)), registry.fetches.count(2)) == (3, 1)
    registry.register(f"{topic.name}-value", {"schema": json.dumps(ROW | {"name": "Late"})})
    assert ok(server.control("replay"))["replayed"] == 3
    assert server.rows() == {0: "a", 1: "b", 2: "b", 3: "b"}


def test_binary_integers_are_keys_with_no_setting(serve, broker):
    family = Family(broker, "longs", "ints", "digits")
    encodings = {
        "longs": (long, [0, 1, 48, -1, 2**40, -(2**63)]),
        "ints": (IntegerSerializer(), [0, 1, 48, -1, 2**31 - 1]),
        "digits": (str, ["1234", "12345678", "-123"]),
    }
    for name, (encode, keys) in encodings.items():
        publish(family[name], *((encode(key), {"v": name}) for key in [*keys, 7]))
        publish(family[name], (encode(7), None))
    server = serve(config=keyed(*family) + family.source())
    drain(server, *family.values())
    for name, (_, keys) in encodings.items():
        assert server.rows(name) == dict.fromkeys(keys, name)
    assert tables(server) == sorted(family)


def test_a_key_whose_schema_is_unknown_is_a_letter_and_not_a_text(serve, broker, registry):
    topic, schema = broker.topic(), record("Row", v="string")
    value = avro(registry, topic, schema, {"v": "a"})
    publish(topic, ("plain", value), (prefix(99) + b"\x08abcd", value))
    server = serve(config=keyed("t") + topic.source(registered(registry)))
    drain(server, topic)
    assert server.rows() == {"plain": "a"}
    assert "key: the registry has no schema 99" in letters(server)[0]["reason"]


def test_a_long_key_is_not_taken_for_the_wire_format(serve, broker, registry):
    topic = broker.topic()
    assert registry.register("another-key", {"schema": '"long"'})["id"] == 1
    value = avro(registry, topic, record("Row", v="string"), {"v": "a"})
    tails = [(0, b"\0\0\1"), (1, b"\x80\x80\1"), (2, b"\x04ab"), (2, b"\0\0\0"), (99, b"\0\0\0")]
    # Each has a zero byte and an id first, and the schemas 1 and 2 can decode what follows.
    keys = [int.from_bytes(prefix(schema_id) + tail) for schema_id, tail in tails]
    server = serve(config=keyed("t") + topic.source(registered(registry)))
    for _ in range(3):
        publish(topic, *((long(key), value) for key in keys))
        drain(server, topic)
    assert (server.rows(), tables(server)) == (dict.fromkeys(keys, "a"), ["t"])
    assert len(registry.fetches) <= 2 * len(set(registry.fetches))


def test_a_registered_key_of_eight_bytes_is_not_taken_for_a_long(serve, broker, registry):
    family = Family(broker, "scalar", "deleted", "fields")
    shared = SimpleNamespace(name="a subject that is not the topic's")
    keys = {
        "scalar": avro(registry, family["scalar"], '"long"', 100_000, KEY),
        "deleted": avro(registry, family["deleted"], '"long"', 100_000, KEY),
        "fields": avro(registry, shared, record("Key", id="long"), {"id": 100_000}, KEY),
    }
    registry.deleted.add(f"{family['deleted'].name}-key")
    for name, key in keys.items():
        assert len(key) == 8
        value = avro(registry, family[name], record("Row", v="string"), {"v": "a"})
        publish(family[name], (key, value))
    server = serve(config=keyed(*family) + family.source(registered(registry)))
    drain(server, *family.values())
    assert [server.rows(name) for name in family] == [{100_000: "a"}] * 3


def test_the_types_that_the_registry_has_built_in_need_no_reference(serve, broker, registry):
    types = {
        "price": decimal_pb2.Decimal,
        "day": date_pb2.Date,
        "time": timeofday_pb2.TimeOfDay,
        "money": money_pb2.Money,
        "place": latlng_pb2.LatLng,
    }
    file = descriptor_pb2.FileDescriptorProto(name="built_in.proto", package="a", syntax="proto3")
    described = file.message_type.add(name="Row")
    for number, (name, kind) in enumerate(types.items(), 1):
        file.dependency.append(kind.DESCRIPTOR.file.name)
        spelled = {"type": Field.TYPE_MESSAGE, "type_name": f".{kind.DESCRIPTOR.full_name}"}
        described.field.add(name=name, number=number, label=Field.LABEL_OPTIONAL, **spelled)
    row, topic = message_class(file, "Row"), broker.topic()
    prices = ["-12.340", "0.00", "128", "0.000000000001", "123456789" * 5 + ".5"]
    money = {"currency_code": "NOK", "units": -3, "nanos": -500_000_000}
    place = {"latitude": 59.9, "longitude": 10.7}
    day, time = {"year": 1969, "month": 12, "day": 31}, {"hours": 23, "seconds": 1, "nanos": 5000}
    messages = [row(day=day, time=time, money=money, place=place)]
    messages += [row(price=to_proto_decimal(Decimal(price))) for price in prices]
    publish(topic, *((None, protobuf(registry, topic, message)) for message in messages))
    assert list(registry.subjects) == [f"{topic.name}-value"]

    server = serve(config=topic.source(registered(registry, "protobuf")))
    drain(server, topic)
    found = server.synced()
    assert found["price"].to_pylist() == [None, *prices]
    assert found.drop_columns("price").to_pylist()[:2] == [
        {
            "day": day,
            "time": time | {"minutes": 0},
            "money": money,
            "place": place,
        },
        dict.fromkeys(["day", "time", "money", "place"]),
    ]


def test_a_schemas_text_may_import_every_built_in_file(serve, broker, registry):
    topic = broker.topic()
    names = "calendar_period color date datetime dayofweek decimal expr fraction interval latlng"
    names += " money month phone_number postal_address quaternion timeofday"
    files = [f"google/type/{name}.proto" for name in names.split()]
    files += ["confluent/meta.proto", "confluent/type/decimal.proto"]
    # Connect's converter writes such options.
    schema_id = register_proto(
        registry,
        topic,
        "".join(f'import "{file}";' for file in files)
        + """
        option (confluent.file_meta) = {doc: "a file"};
        message Row {
            option (confluent.message_meta).doc = "a row";
            int32 id = 1 [(confluent.field_meta) = {
                params: [{key: "connect.type", value: "int16"}], tags: ["PII"]
            }];
            confluent.type.Decimal v = 2;
        }""",
    )
    price = to_proto_decimal(Decimal("1.50")).SerializeToString()
    publish(topic, (None, prefix(schema_id) + b"\0\x08\x07\x12" + bytes([len(price)]) + price))
    # Some releases of the Python client have the file under another name.
    plural = 'import "confluent/types/decimal.proto";'
    row = "message Row { int32 id = 1; confluent.type.Decimal v = 2; }"
    schema_id = register_proto(registry, topic, plural + row)
    publish(topic, (None, prefix(schema_id) + b"\0\x08\x08\x12" + bytes([len(price)]) + price))
    server = serve(config=topic.source(registered(registry, "protobuf")))
    drain(server, topic)
    assert server.rows() == {7: "1.50", 8: "1.50"}


def test_a_nested_message_after_a_map_field_is_the_one_that_was_written(serve, broker, registry):
    family = Family(broker, "normalized", "java", "python")
    # The type of a map's entries has an index only if the registered text declares it.
    maps = {
        "normalized": (0, "map<string, string> labels = 1;"),
        "java": (
            1,
            """repeated LabelsEntry labels = 1;
            message LabelsEntry { option map_entry = true; string key = 1; string value = 2; }""",
        ),
    }
    nested = "message First { string first = 1; } message Second { string second = 1; }"
    for name, (first, text) in maps.items():
        schema_id = register_proto(registry, family[name], f"message Outer {{ {text} {nested} }}")
        for index in (first, first + 1):
            indexes = bytes([4, 0, 2 * index])
            publish(family[name], (None, prefix(schema_id) + indexes + b"\x0a\1x"))

    file = descriptor_pb2.FileDescriptorProto(name="nested.proto", package="b", syntax="proto3")
    outer, text = file.message_type.add(name="Outer"), {"type": Field.TYPE_STRING}
    entry = outer.nested_type.add(name="LabelsEntry", options={"map_entry": True})
    entry.field.extend([Field(name="key", number=1, **text), Field(name="value", number=2, **text)])
    labels = {"label": Field.LABEL_REPEATED, "type": Field.TYPE_MESSAGE}
    outer.field.add(name="labels", number=1, type_name=".b.Outer.LabelsEntry", **labels)
    for name in ("first", "second"):
        outer.nested_type.add(name=name.title()).field.add(name=name, number=1, **text)
    kinds = message_class(file, "Outer")
    for message in (kinds.First(first="x"), kinds.Second(second="x")):
        publish(family["python"], (None, protobuf(registry, family["python"], message)))

    server = serve(config=family.source(registered(registry, "protobuf")))
    drain(server, *family.values())
    wanted = {"first": ["x", None], "second": [None, "x"]}
    assert {n: server.synced(n).to_pydict() for n in family} == dict.fromkeys(family, wanted)


def test_avro_names_may_have_any_characters(serve, broker, registry):
    topic = broker.topic()
    kind = {"type": "enum", "name": "Art", "symbols": ["A", "B"]}
    size = record("Maß", höhe="int")
    fields = {"größe": size, "名前": "string", "1st-choice": kind, "again": "my-shop.db-1.Maß"}
    schema = record("Bestellung-Ü", **fields) | {"namespace": "my-shop.db-1"}
    row = {"größe": {"höhe": 1}, "名前": "a", "1st-choice": "B", "again": {"höhe": 2}}
    publish(topic, (None, avro(registry, topic, schema, row)))
    server = serve(config=topic.source(registered(registry)))
    drain(server, topic)
    assert server.synced().to_pylist() == [row]
    assert server.synced()["größe"].type == pa.struct({"höhe": pa.int32()})
