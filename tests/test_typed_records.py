"""Random schemas of Avro, Protobuf, Connect and JSON Schema give columns of their own types."""

import base64
import datetime as dt
import json
import struct
import uuid
from random import Random
from typing import ClassVar

import lance
import pyarrow as pa
import pytest
from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    duration_pb2,
    json_format,
    message_factory,
    timestamp_pb2,
)

from support.arbitrary import some_array
from support.records import avro, registered

UTC = pa.timestamp("us", "UTC")
Type = descriptor_pb2.FieldDescriptorProto


class Format:
    """`scalars` maps Arrow types to the format's."""

    def __init__(self, registry, topic):
        self.registry, self.topic, self.names = registry, topic, iter(range(10**6))

    def some_type(self, random, depth=2):
        match random.choice(["scalar"] * 3 + ["list", "map", "struct"] * (depth > 0)):
            case "list":
                return pa.list_(self.some_type(random, depth - 1))
            case "map":
                return pa.map_(pa.string(), self.some_type(random, depth - 1))
            case "struct":
                return pa.struct([(name, self.some_type(random, depth - 1)) for name in "ab"])
        return random.choice(list(self.scalars))

    def some_array(self, random, kind, count):
        return some_array(random, kind, count)

    def value(self, cell):
        if not cell.is_valid:
            return None
        if pa.types.is_struct(cell.type):
            return {name: self.value(member) for name, member in cell.items()}
        if pa.types.is_map(cell.type):
            return {pair[0].as_py(): self.value(pair[1]) for pair in cell.values}
        if pa.types.is_list(cell.type):
            return [self.value(item) for item in cell.values]
        return self.scalar(cell)

    def scalar(self, cell):
        return cell.value if pa.types.is_temporal(cell.type) else cell.as_py()

    def framed(self, kind, schema, payload):
        stored = self.registry.register("row", {"schema": schema, "schemaType": kind})
        return struct.pack(">bi", 0, stored["id"]) + payload


def logical(base, name, **more):
    return {"type": base, "logicalType": name} | more


class Avro(Format):
    settings = "avro"
    scalars: ClassVar = {
        pa.bool_(): "boolean",
        pa.int32(): "int",
        pa.int64(): "long",
        pa.float32(): "float",
        pa.float64(): "double",
        pa.string(): "string",
        pa.binary(): "bytes",
        pa.uuid(): logical("string", "uuid"),
        pa.decimal128(5, 2): logical("bytes", "decimal", precision=5, scale=2),
        pa.decimal256(76, 20): logical("bytes", "decimal", precision=76, scale=20),
        pa.date32(): logical("int", "date"),
        pa.time32("ms"): logical("int", "time-millis"),
        pa.time64("us"): logical("long", "time-micros"),
        pa.timestamp("ms", "UTC"): logical("long", "timestamp-millis"),
        pa.timestamp("ns", "UTC"): logical("long", "timestamp-nanos"),
        pa.timestamp("us"): logical("long", "local-timestamp-micros"),
    }

    def schema(self, kind):
        if pa.types.is_struct(kind):
            fields = [{"name": f.name, "type": ["null", self.schema(f.type)]} for f in kind]
            return {"type": "record", "name": f"R{next(self.names)}", "fields": fields}
        if pa.types.is_map(kind):
            return {"type": "map", "values": ["null", self.schema(kind.item_type)]}
        if pa.types.is_list(kind):
            return {"type": "array", "items": ["null", self.schema(kind.value_type)]}
        return self.scalars[kind]

    def scalar(self, cell):
        return float(cell.as_py()) if pa.types.is_floating(cell.type) else super().scalar(cell)

    def messages(self, rows):
        schema = self.schema(rows.type)
        return [avro(self.registry, self.topic, schema, self.value(row)) for row in rows]


def named(base, name, **more):
    return {"type": base, "name": f"io.debezium.{name}"} | more


class Connect(Format):
    settings = "debezium-json"
    scalars: ClassVar = {
        pa.bool_(): {"type": "boolean"},
        **{pa.type_for_alias(f"int{bits}"): {"type": f"int{bits}"} for bits in (8, 16, 32, 64)},
        pa.float64(): {"type": "double"},
        pa.string(): {"type": "string"},
        pa.binary(): {"type": "bytes"},
        pa.uuid(): named("string", "data.Uuid"),
        pa.date32(): named("int32", "time.Date"),
        pa.time64("ns"): named("int64", "time.NanoTime"),
        pa.timestamp("ns"): named("int64", "time.NanoTimestamp"),
        pa.duration("us"): named("int64", "time.MicroDuration"),
    }

    def schema(self, kind):
        if pa.types.is_struct(kind):
            return {
                "type": "struct",
                "fields": [self.schema(f.type) | {"field": f.name} for f in kind],
            }
        if pa.types.is_map(kind):
            return {
                "type": "map",
                "keys": {"type": "string"},
                "values": self.schema(kind.item_type),
            }
        if pa.types.is_list(kind):
            return {"type": "array", "items": self.schema(kind.value_type)}
        return self.scalars[kind]

    def scalar(self, cell):
        return as_json(super().scalar(cell))

    def messages(self, rows):
        schema = self.schema(pa.struct({"after": rows.type, "op": pa.string()}))
        return [
            {"schema": schema, "payload": {"after": self.value(row), "op": "c"}} for row in rows
        ]


def as_json(value):
    match value:
        case bytes():
            return base64.b64encode(value).decode()
        case dt.date():
            return value.isoformat()
        case uuid.UUID():
            return str(value)
        case float() if value == -float("inf"):
            return "-Infinity"
    return value


class JsonSchema(Format):
    settings = "json"
    scalars: ClassVar = {
        pa.bool_(): {"type": "boolean"},
        pa.int64(): {"type": "integer"},
        pa.float64(): {"type": "number"},
        pa.string(): {"type": "string"},
        pa.uuid(): {"type": "string", "format": "uuid"},
        pa.date32(): {"type": "string", "format": "date"},
        UTC: {"type": "string", "format": "date-time"},
    }

    def schema(self, kind):
        if pa.types.is_struct(kind):
            return {"type": "object", "properties": {f.name: self.schema(f.type) for f in kind}}
        if pa.types.is_map(kind):
            return {"type": "object", "additionalProperties": self.schema(kind.item_type)}
        if pa.types.is_list(kind):
            return {"type": "array", "items": self.schema(kind.value_type)}
        return {"oneOf": [{"type": "null"}, self.scalars[kind]]}

    def scalar(self, cell):
        return as_json(cell.as_py())

    def messages(self, rows):
        schema = json.dumps(self.schema(rows.type))
        return [self.framed("JSON", schema, json.dumps(self.value(row)).encode()) for row in rows]


class Protobuf(Format):
    """Only a message can be null here, and a list or a map holds neither directly."""

    settings = "protobuf"
    scalars: ClassVar = {
        pa.bool_(): {"type": Type.TYPE_BOOL},
        pa.int32(): {"type": Type.TYPE_SINT32},
        pa.int64(): {"type": Type.TYPE_INT64},
        pa.uint32(): {"type": Type.TYPE_FIXED32},
        pa.uint64(): {"type": Type.TYPE_UINT64},
        pa.float32(): {"type": Type.TYPE_FLOAT},
        pa.float64(): {"type": Type.TYPE_DOUBLE},
        pa.string(): {"type": Type.TYPE_STRING},
        pa.binary(): {"type": Type.TYPE_BYTES},
        UTC: {"type": Type.TYPE_MESSAGE, "type_name": ".google.protobuf.Timestamp"},
        pa.duration("us"): {"type": Type.TYPE_MESSAGE, "type_name": ".google.protobuf.Duration"},
    }

    def some_type(self, random, depth=2):
        kind = super().some_type(random, depth)
        item = kind.item_type if pa.types.is_map(kind) else getattr(kind, "value_type", None)
        return item if isinstance(item, pa.ListType | pa.MapType) else kind

    def some_array(self, random, kind, count):
        """The order of a map's entries is not defined, so each has at most one."""
        if pa.types.is_struct(kind):
            members = [self.some_array(random, member.type, count) for member in kind]
            return pa.StructArray.from_arrays(members, fields=list(kind))
        if pa.types.is_map(kind):
            values = self.some_array(random, kind.item_type, count)
            return pa.MapArray.from_arrays(range(count + 1), pa.array(["k"] * count), values)
        if pa.types.is_list(kind):
            items = self.some_array(random, kind.value_type, 2 * count)
            return pa.ListArray.from_arrays(range(0, 2 * count + 1, 2), items)
        return some_array(random, kind, count, nulls=0)

    def describe(self, kind, message):
        for number, field in enumerate(kind, 1):
            own, label = field.type, Type.LABEL_OPTIONAL
            if pa.types.is_map(own):
                own, label = pa.struct([own.key_field, own.item_field]), Type.LABEL_REPEATED
            elif pa.types.is_list(own):
                own, label = own.value_type, Type.LABEL_REPEATED
            spelled = self.scalars.get(own)
            if spelled is None:
                inner = message.nested_type.add(name=f"{field.name.capitalize()}Entry")
                inner.options.map_entry = pa.types.is_map(field.type)
                self.describe(own, inner)
                spelled = {"type": Type.TYPE_MESSAGE, "type_name": inner.name}
            message.field.add(name=field.name, number=number, label=label, **spelled)

    def scalar(self, cell):
        if pa.types.is_duration(cell.type):
            return (
                f"{'-' * (cell.value < 0)}{abs(cell.value) // 10**6}.{abs(cell.value) % 10**6:06}s"
            )
        return as_json(cell.as_py())

    def messages(self, rows):
        file = descriptor_pb2.FileDescriptorProto(name="row.proto", syntax="proto3")
        pool = descriptor_pool.DescriptorPool()
        for known in (timestamp_pb2, duration_pb2):
            pool.AddSerializedFile(known.DESCRIPTOR.serialized_pb)
            file.dependency.append(known.DESCRIPTOR.name)
        self.describe(rows.type, file.message_type.add(name="Row"))
        pool.Add(file)
        row_type = message_factory.GetMessageClass(pool.FindMessageTypeByName("Row"))
        schema = base64.b64encode(file.SerializeToString()).decode()
        filled = (json_format.ParseDict(self.value(row), row_type()) for row in rows)
        return [self.framed("PROTOBUF", schema, b"\0" + row.SerializeToString()) for row in filled]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", [Avro, Protobuf, Connect, JsonSchema])
def test_any_schema_reads_back_as_if_pylance_had_written_it(
    serve, broker, registry, tmp_path, kind, seed
):
    random, topic = Random(seed), broker.topic()
    format = kind(registry, topic)
    types = [*format.scalars, *(format.some_type(random) for _ in range(10))]

    def send(keys):
        cells = {f"c{n}": format.some_array(random, own, len(keys)) for n, own in enumerate(types)}
        rows = pa.table({"id": keys} | cells)
        topic.send(format.messages(rows.to_struct_array().combine_chunks()))
        return rows

    first = send(range(12))
    server = serve(
        config='[tables.t]\nkey = ["id"]\n' + topic.source(registered(registry, format.settings))
    )
    server.drained(12)
    server.sync()
    second = send(range(6, 18))
    server.drained(24)
    server.crash_and_restart()
    server.optimize()

    assert not server.path("t_dead_letters").exists(), server.sql(
        "SELECT reason FROM t_dead_letters"
    )
    rows = pa.concat_tables([first.slice(0, 6), second])
    expected = lance.write_dataset(rows, tmp_path / "own", data_storage_version="2.2").to_table()
    found = server.dataset().to_table().sort_by("id")
    for name in expected.column_names:
        assert found[name].type == expected[name].type, name
        assert found[name].equals(expected[name]), (name, found[name].type)
