"""Events of a real MongoDB connector, which `capture_mongodb.py` stored, make a mirror."""

import datetime as dt
import functools
import json
import lzma
import math
from pathlib import Path

import pytest
from bson import Code, Decimal128, MaxKey, MinKey, ObjectId, Regex, Timestamp, json_util
from bson.binary import UuidRepresentation

from support.records import letters

JSON = 'format = "debezium-json"'
READING = json_util.JSONOptions(
    tz_aware=True, tzinfo=dt.UTC, uuid_representation=UuidRepresentation.STANDARD
)
# Columns that hold JSON text.
SPELLED = ("pattern", "tick", "code", "lowest", "highest")


@functools.cache
def captured():
    path = Path(__file__).with_name("captured") / "mongodb.json.xz"
    return json.loads(lzma.decompress(path.read_bytes()))


def plain(value):
    """A BSON value or a cell, in a form that both share. A missing field equals a null."""
    match value:
        case dict():
            return {name: plain(each) for name, each in value.items() if each is not None}
        case list():
            return [plain(each) for each in value]
        case ObjectId() | Decimal128():
            return str(value)
        case Regex() | Timestamp() | Code() | MinKey() | MaxKey():
            return json_util.dumps(value)
        case float() if math.isnan(value):
            return "NaN"
    return value


def in_order(rows):
    return sorted(map(plain, rows), key=lambda row: str(row["_id"]))


def documents(collection):
    """What MongoDB held in the end."""
    return json_util.loads(captured()["documents"][collection], json_options=READING)


def rows(server, table="t", spelled=SPELLED):
    def read(name, cell):
        return json_util.loads(cell) if cell and name in spelled else cell

    stored = server.synced(table).to_pylist()
    return in_order({name: read(name, cell) for name, cell in row.items()} for row in stored)


def send(topic, messages):
    producer = topic.producer()
    for message in messages:
        producer.produce(topic.name, **message)
    assert producer.flush(120) == 0


@pytest.fixture
def mirror(serve, broker):
    """The first five messages reach the base table before the rest."""

    def replay(name):
        messages, topic = captured()["topics"][name], broker.topic(3)
        send(topic, messages[:5])
        server = serve(config=topic.source(JSON))
        server.drained(5)
        server.sync()
        send(topic, messages[5:])
        server.drained(len(messages))
        return server

    return replay


def assert_no_letters(server, table="t"):
    name = f"{table}_dead_letters"
    assert not server.path(name).exists(), server.synced(name)["reason"].to_pylist()


@pytest.mark.parametrize("connector", ["typed", "bare"])
def test_each_bson_type_has_its_column(mirror, connector):
    server = mirror(f"{connector}.types")
    assert_no_letters(server)
    assert rows(server) == in_order(documents("types"))
    assert server.definition()["key"] == ["_id"]
    types = server.types()
    assert [types[name] for name in ("_id", "big", "price", "raw", "token")] == [
        *("string", "int64", "string", "binary", "uuid")
    ]
    assert types["seen"].startswith("timestamp")


@pytest.mark.parametrize("connector", ["typed", "bare"])
def test_any_kind_of_id_finds_its_row_and_any_double_is_kept(serve, broker, connector):
    """An event spells an `_id` in one way in its key, and in another in its document."""
    names = [name for name in captured()["documents"] if name.startswith("by_")] + ["floats"]
    config, count = "", 0
    for name in names:
        messages, topic = captured()["topics"][f"{connector}.{name}"], broker.topic()
        send(topic, messages)
        config += topic.source(f'{JSON}\nname = "{name}"', table=name)
        count += len(messages)
    server = serve(config=config)
    server.drained(count)

    for name in names:
        assert_no_letters(server, name)
        spelled = ["_id"] if name == "by_document" else []
        assert rows(server, name, spelled) == in_order(documents(name)), name


@pytest.mark.parametrize("connector", ["bare", "changes", "flat_typed"])
def test_whole_documents_changed_fields_and_flat_records_give_the_same_rows(mirror, connector):
    server = mirror(f"{connector}.people")
    assert_no_letters(server)
    assert rows(server) == in_order(documents("people"))
    assert server.definition()["key"] == ["_id"]


def test_a_flat_record_without_a_schema_has_its_dates_in_milliseconds(mirror):
    wanted = documents("people")
    for document in wanted:
        if "joined" in document:
            document["joined"] = int(document["joined"].timestamp()) * 1000
    server = mirror("flat_bare.people")
    assert_no_letters(server)
    assert rows(server) == in_order(wanted)


def test_a_flat_record_that_is_marked_as_deleted_removes_its_row(mirror):
    server = mirror("flat_rewritten.people")
    assert_no_letters(server)
    stored = rows(server)
    assert [row.pop("__op") for row in stored] == ["u", "u", "u", "c", "r", "u"]
    assert stored == in_order(documents("people"))


def test_a_change_inside_a_field_needs_the_whole_document(mirror):
    server = mirror("changes.nested")
    moved, tagged, aged = documents("nested")
    moved["address"]["city"] = "Oslo"
    tagged["tags"].remove("c")
    assert rows(server) == in_order([moved, tagged, aged])
    assert len(letters(server)) == 2


def test_with_the_whole_document_a_change_inside_a_field_applies(mirror):
    server = mirror("bare.nested")
    assert_no_letters(server)
    assert rows(server) == in_order(documents("nested"))
