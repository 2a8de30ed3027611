"""Debezium's events, written out here so that each case is exact."""

import datetime as dt
import json
import time
from decimal import Decimal

import pytest
from confluent_kafka.serialization import MessageField

from support.envelopes import DECIMAL, JSON, UNCHANGED, struct
from support.records import avro, letters, record, registered, tables
from support.server import by_key, columns, ok
from support.waiting import eventually


def event(op, after=None, before=None, types=None, lsn=0):
    source = {"connector": "postgresql", "lsn": lsn}
    payload = {"before": before, "after": after, "source": source, "op": op}
    if types is None:
        return payload
    row = struct(**types)
    return {"schema": struct(before=row, after=row, op="string"), "payload": payload}


def send(topic, *events, **options):
    """Each event is an id, or None, and a value."""
    keys = [None if key is None else json.dumps({"id": key}) for key, _ in events]
    topic.send([value for _, value in events], keys=keys, **options)


@pytest.mark.parametrize("types", [None, {"id": "int32", "v": "string"}])
def test_a_delete_and_its_tombstone_leave_no_row_and_no_dead_letter(serve, broker, types):
    topic = broker.topic()
    send(
        topic,
        (1, event("r", {"id": 1, "v": "a"}, types=types)),
        (1, event("d", before={"id": 1, "v": None}, types=types)),
        (1, None),
        (2, event("c", {"id": 2, "v": "a"}, types=types)),
        (2, event("u", {"id": 2, "v": "b"}, types=types)),
    )
    server = serve(config=topic.source(JSON))
    server.drained(5)
    assert (server.rows(), server.definition()["key"], tables(server)) == ({2: "b"}, ["id"], ["t"])


def test_logical_types_are_read_by_their_schema(serve, broker):
    def time(name):
        return {"type": "int64", "name": f"io.debezium.time.{name}"}

    types = {
        "id": "int32",
        "price": DECIMAL | {"parameters": {"scale": "2"}},
        "day": time("Date"),
        "at": time("MicroTimestamp"),
        "ms": time("Timestamp"),
        "text": "string",
        "empty": "double",
    }
    first = {"id": 1, "price": "BNI=", "day": 19723, "at": 1704067200123456, "ms": 1}
    second = {"id": 2, "price": "/w==", "day": -1, "at": 1, "text": "2024-01-01"}
    topic = broker.topic()
    send(
        topic,
        (1, event("c", first, types=types)),
        (2, event("c", second, types=types)),
        (3, event("c", {"id": 3, "price": "BNI="}, types=types | {"price": DECIMAL})),
    )
    server = serve(config=topic.source(JSON))
    server.drained(3)
    assert list(server.types().values())[1:] == [
        *(
            "decimal(38,2)",
            "date",
            "timestamp(us, local)",
            "timestamp(ms, local)",
            "string",
            "float64",
        )
    ]
    assert [list(row.values())[1:5] for row in server.lookup([1, 2])] == [
        ["12.34", "2024-01-01", "2024-01-01T00:00:00.123456", "1970-01-01T00:00:00.001"],
        ["-0.01", "1969-12-31", "1970-01-01T00:00:00.000001", None],
    ]
    assert "no scale" in letters(server)[0]["reason"]


def test_without_schemas_no_scale_and_no_unit_is_guessed(serve, broker):
    server = serve()
    server.create(columns=columns(id="int64", price="decimal(10,2)", day="date", at="timestamp"))
    topic = broker.topic()
    rows = [{"price": "BNI="}, {"price": "1234"}, {"at": 1704067200123456}]
    rows += [{"price": "12.34", "day": -1}]
    send(topic, *((n, event("c", {"id": n} | row)) for n, row in enumerate(rows)))
    server.config = topic.source(JSON)
    server.crash_and_restart()
    server.drained(4)
    reasons = [letter["reason"] for letter in letters(server)]
    assert ["no scale" in reason for reason in reasons] == [True, True, False]
    assert "`epoch`" in reasons[2]
    assert server.lookup(range(4)) == [{"id": 3, "price": "12.34", "day": "1969-12-31", "at": None}]


@pytest.mark.parametrize("between", ["nothing", "a batch", "a merge"])
def test_an_unchanged_value_is_kept(serve, broker, between):
    topic = broker.topic()
    send(topic, (1, event("c", {"id": 1, "body": "big", "n": 1})))
    if between != "nothing":
        server = serve(config=topic.source(JSON))
        server.drained(1)
        server.sync() if between == "a merge" else None
    send(topic, (1, event("u", {"id": 1, "body": UNCHANGED, "n": 2})))
    if between == "nothing":
        server = serve(config=topic.source(JSON))
    server.drained(2)
    assert server.synced().to_pylist() == [{"id": 1, "body": "big", "n": 2}]


def test_an_update_that_needs_a_row_which_the_table_lacks_waits_for_it_as_a_letter(serve, broker):
    topic, first = broker.topic(), {"id": 2, "v": "big", "extra": 1}
    send(topic, (2, event("c", first)), (2, event("u", {"id": 2, "v": UNCHANGED})))
    strict = 'columns = [{name = "id", type = "int64"}, {name = "v", type = "string"}]'
    server = serve(
        config=f'[tables.t]\nkey = ["id"]\nevolve = false\n{strict}\n{topic.source(JSON)}'
    )
    server.drained(2)
    assert "the table lacks the row" in letters(server)[1]["reason"]
    ok(server.define(columns=columns(extra="int64")))
    assert ok(server.control("replay"))["replayed"] == 2
    assert server.synced().to_pylist() == [first | {"extra": None}]


def test_a_create_whose_delete_is_overdue_is_a_letter_until_that_comes(serve, broker):
    topic, history = broker.topic(partitions=2), History()
    history.write(0, "big")
    history.publish(topic, 0)
    history.move(0, 1)
    [(key, create, headers)] = history.partitions[1]
    send(topic, (key, create), partition=1, headers=headers, timestamp=int(time.time() - 60) * 1000)
    server = serve(config=topic.source(JSON))
    server.drained(2)
    assert "has not come" in ok(server.control("replay"))["reason"]
    history.publish(topic, 0)
    server.drained(4)
    assert ok(server.control("replay"))["replayed"] == 1
    assert server.rows() == {1: "big"}
    assert not list(server.path().glob("_memwal_sources/departures/*"))


class History:
    """Changes to a source table, as the records of two partitions: even keys and odd keys."""

    def __init__(self):
        self.rows, self.partitions, self.lsn = {}, ([], []), 0

    def add(self, key, value, **headers):
        headers = {f"__debezium.{name}": json.dumps({"id": n}) for name, n in headers.items()}
        self.partitions[key % 2].append((key, value, headers))

    def write(self, key, text):
        self.lsn += 1
        op = "u" if key in self.rows else "c"
        self.add(key, event(op, {"id": key, "v": text}, lsn=self.lsn))
        self.rows[key] = text

    def move(self, old, new):
        self.lsn += 1
        self.add(old, event("d", before={"id": old, "v": None}, lsn=self.lsn), newkey=new)
        self.add(old, None, newkey=new)
        self.add(new, event("c", {"id": new, "v": UNCHANGED}, lsn=self.lsn), oldkey=old)
        self.rows[new] = self.rows.pop(old)

    def publish(self, topic, partition):
        """Returns how many records that was."""
        producer, records = topic.producer(**{"linger.ms": 0}), self.partitions[partition]
        for key, value, headers in records:
            send(topic, (key, value), producer=producer, partition=partition, headers=headers)
        count = len(records)
        records.clear()
        return count


def move_many(history):
    for key in range(0, 140, 2):
        history.write(key, f"text {key}")
    for key in range(0, 140, 2):
        history.move(key, key + 1001)


def move_after_an_update_and_reuse_the_key(history):
    history.write(0, "replaced before the move")
    history.write(0, "moved")
    history.move(0, 1)
    history.write(0, "written after the move")


def swap_keys(history):
    history.write(0, "first")
    history.write(1, "second")
    for old, new in [(0, 3), (1, 0), (3, 1)]:
        history.move(old, new)


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize("first", [0, 1], ids=["delete first", "create first"])
@pytest.mark.parametrize("change", [move_many, move_after_an_update_and_reuse_the_key, swap_keys])
def test_an_unchanged_value_follows_its_row_to_a_new_key(serve, broker, change, first, crashes):
    topic, history = broker.topic(partitions=3), History()
    change(history)
    send(topic, (-1, event("c", {"id": -1, "v": "start"})), partition=2)
    server = serve(config=f"[tables.t]\nshards = 3\n{topic.source(JSON)}")
    server.drained(1)

    records = history.publish(topic, first)
    # Half a change may have to wait for the other. A later record shows that it has been fetched.
    send(topic, (-1, event("u", {"id": -1, "v": "fetched"})), partition=2)
    eventually(lambda: server.lookup([-1]) == [{"id": -1, "v": "fetched"}])
    if crashes:
        server.crash_and_restart()
    records += history.publish(topic, 1 - first)
    server.drained(records + 2)
    assert server.rows() == history.rows | {-1: "fetched"}
    assert tables(server) == ["t"]


def test_the_records_behind_a_waiting_change_of_key_stay_on_the_broker(serve, broker):
    topic, history = broker.topic(partitions=3), History()
    history.write(0, "moved")
    history.move(0, 1)
    send(topic, (-1, event("c", {"id": -1, "v": "start"})), partition=2)
    server = serve("--memory", "64MiB", config=topic.source(JSON))
    server.drained(1)
    records = history.publish(topic, 1) + 15_000
    with server.growth_within(megabytes=60):
        large = event("u", {"id": 3, "v": "x" * 10_000}, lsn=9)
        topic.send([large] * 15_000, [json.dumps({"id": 3})] * 15_000, partition=1)
        send(topic, (-1, event("u", {"id": -1, "v": "fetched"})), partition=2)
        eventually(lambda: server.lookup([-1]) == [{"id": -1, "v": "fetched"}])
    server.drained(records + history.publish(topic, 0) + 2)
    assert server.lookup([0, 1]) == [{"id": 1, "v": "moved"}]


def test_a_blob_follows_its_row_to_a_new_key_through_a_purge(serve, broker):
    topic, history = broker.topic(partitions=2), History()
    declared = '[{name = "id", type = "int64"}, {name = "v", type = "blob"}]'
    server = serve(config=f'[tables.t]\nkey = ["id"]\ncolumns = {declared}\n{topic.source(JSON)}')
    history.write(0, "YmxvYg==")
    server.drained(history.publish(topic, 0))
    server.sync()
    history.move(0, 1)
    server.drained(1 + history.publish(topic, 0))
    ok(server.call("POST", "tables/t/purge"))
    server.drained(3 + history.publish(topic, 1))
    assert server.call("GET", "tables/t/blobs/v/1").content == b"blob"


def test_an_update_of_a_key_that_is_not_the_sources_moves_the_row(serve, broker):
    topic, old, new = broker.topic(), {"id": 1, "v": "a"}, {"id": 1, "v": "b"}
    send(topic, (1, event("c", old)), (1, event("u", new, old)), (2, None))
    server = serve(config=f'[tables.t]\nkey = ["v"]\n{topic.source(JSON)}')
    server.drained(3)
    assert (server.rows(), tables(server)) == ({1: "b"}, ["t"])


def test_a_delete_takes_its_sequence_from_a_whole_old_row(serve, broker):
    topic = broker.topic()
    creates = [(key, event("c", {"id": key, "v": "a", "n": 5})) for key in (1, 2)]
    deletes = [(key, event("d", before={"id": key, "n": n})) for key, n in [(1, 5), (2, 0)]]
    send(topic, *creates, *deletes, (1, event("u", {"id": 1, "v": "late", "n": 4})))
    server = serve(config=f'[tables.t]\nsequence = "n"\n{topic.source(JSON)}')
    server.drained(5)
    assert server.rows() == {}


@pytest.mark.parametrize(
    ("kind", "stored", "filler", "left"),
    [("timestamp", "2025-01-01T00:00:00Z", "1970-01-01T00:00:00Z", 0), ("int64", 5, 1, 1)],
    ids=["a zero is no sequence", "a default is a letter"],
)
def test_a_filler_never_makes_a_delete_stale(serve, broker, kind, stored, filler, left):
    topic = broker.topic()
    create, delete = {"id": 1, "v": "a", "n": stored}, {"id": 1, "v": None, "n": filler}
    send(topic, (1, event("c", create)), (1, event("d", before=delete)))
    declared = f'[{{name = "id", type = "int64"}}, {{name = "n", type = "{kind}"}}]'
    table = f'[tables.t]\nkey = ["id"]\nsequence = "n"\ncolumns = {declared}\n'
    server = serve(config=table + topic.source(JSON))
    server.drained(2)
    assert len(server.rows()) == left
    assert tables(server) == ["t", "t_dead_letters"][: 1 + left]


@pytest.mark.parametrize("change", ["update", "update in the same batch", "change of key"])
def test_a_pgvector_that_a_change_leaves_out_is_not_erased(serve, broker, change):
    vector = {"type": "array", "items": {"type": "double"}, "optional": True}
    types = {"id": "int32", "v": vector | {"name": "io.debezium.data.DoubleVector"}}
    topic, embedding = broker.topic(), [n / 8 for n in range(1536)]
    send(topic, (1, event("c", {"id": 1, "v": embedding}, types=types)))
    if change != "update in the same batch":
        server = serve(config=topic.source(JSON))
        server.drained(1)
    if change == "change of key":
        delete = event("d", before={"id": 1, "v": None}, types=types, lsn=1)
        create = event("c", {"id": 2, "v": None}, types=types, lsn=1)
        send(topic, (1, delete), (1, None), headers={"__debezium.newkey": '{"id":2}'})
        send(topic, (2, create), headers={"__debezium.oldkey": '{"id":1}'})
    else:
        send(topic, (1, event("u", {"id": 1, "v": None}, types=types, lsn=1)))
    if change == "update in the same batch":
        server = serve(config=topic.source(JSON))
    server.drained(4 if change == "change of key" else 2)
    # The old key is certainly gone, so its row may be too.
    allowed = (
        [{}, {1: embedding}, {2: embedding}] if change == "change of key" else [{1: embedding}]
    )
    assert server.rows() in allowed
    [letter] = letters(server)
    assert "REPLICA IDENTITY FULL" in letter["reason"]


def test_a_truncate_stops_the_source_unless_it_is_to_be_ignored(serve, broker):
    topic = broker.topic()
    creates = [(key, event("c", {"id": key, "v": "a"})) for key in (1, 2)]
    send(topic, creates[0], (None, event("t")), creates[1], (None, {"not": "an event"}))
    server = serve(config=topic.source(JSON))
    eventually(lambda: server.source()["state"] == "stopped")
    assert all(part in server.source()["last_error"] for part in ("offset 1", "on_truncate"))
    assert server.rows() == {1: "a"}
    server.config = topic.source(f'{JSON}\non_truncate = "ignore"')
    server.crash_and_restart()
    server.drained(4)
    assert server.rows() == {1: "a", 2: "a"}
    assert [letter["offset"] for letter in letters(server)] == [3]


def test_avro_events_create_their_table_with_its_key(serve, broker, registry):
    def named(kind, name, **more):
        return {"type": kind, "connect.name": name} | more

    day = named("int", "io.debezium.time.Date")
    price = named("bytes", DECIMAL["name"], logicalType="decimal", precision=9, scale=2)
    at = named("long", "io.debezium.time.MicroTimestamp")
    row = record("Value", day=day, price=["null", price], at=["null", at], body=["null", "string"])
    envelope = record("shop.Envelope", before=["null", row], after=["null", "Value"], op="string")
    topic = broker.topic()

    def send_avro(op, day, before=None, **after):
        key = avro(
            registry,
            topic,
            record("Key", day=row["fields"][0]["type"]),
            {"day": day},
            MessageField.KEY,
        )
        after = dict.fromkeys(("price", "at", "body")) | {"day": day} | after if after else None
        value = avro(registry, topic, envelope, {"before": before, "after": after, "op": op})
        topic.send([value, *[None] * (op == "d")], keys=[key, key])

    send_avro("r", 19723, body="big")
    send_avro("c", -1, body="gone")
    send_avro("u", 19723, price=Decimal("-0.01"), at=1704067200123456, body=UNCHANGED)
    send_avro("d", -1)
    server = serve(config=topic.source(registered(registry, "debezium-avro")))
    server.drained(5)
    moment = dt.datetime(2024, 1, 1, microsecond=123456)
    assert server.synced().to_pylist() == [
        {"day": moment.date(), "price": Decimal("-0.01"), "at": moment, "body": "big"}
    ]
    assert (server.definition()["key"], tables(server)) == (["day"], ["t"])


def test_a_source_table_without_a_key_can_only_be_appended_to(serve, broker):
    topic, row = broker.topic(), {"id": 1, "v": "a"}
    send(topic, (None, event("c", row)), (None, event("u", row, row)))
    server = serve(config=topic.source(JSON))
    server.drained(2)
    assert by_key(server.synced()) == {1: "a"}
    assert "no key" in letters(server)[0]["reason"]


def test_without_schemas_a_later_null_supersedes_a_letters_text_but_not_its_bits(serve, broker):
    topic, bits = broker.topic(), "/" * 2000
    send(topic, *((key, event("c", {"id": key, "v": "first"})) for key in (1, 2)))
    send(topic, (1, event("u", {"id": 1, "v": "x", "extra": 1})))
    send(topic, (2, event("u", {"id": 2, "v": bits, "extra": 1})))
    send(topic, *((key, event("u", {"id": key, "v": None})) for key in (1, 2)))
    types = '[{name = "id", type = "int64"}, {name = "v", type = "string"}]'
    strict = f'tables.t = {{key = ["id"], evolve = false, columns = {types}}}\n'
    server = serve(config=strict + topic.source(JSON))
    server.drained(6)
    counts = ok(server.control("replay"))
    assert (counts["superseded"], counts["remaining"]) == (1, 1)
    assert "only the letter has `v`" in counts["reason"]
