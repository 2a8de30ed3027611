"""A truncate empties its table at its place among the records of all partitions."""

import time
from random import Random

import pytest
from confluent_kafka import TopicPartition

from support.envelopes import envelope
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
from support.server import columns, ok
from support.source_table import APPLY, POSITIONS, START_MS, Database
from support.waiting import eventually

STRICT = """
    [tables.t]
    key = ["id"]
    evolve = false
    columns = [{name = "id", type = "int64"}, {name = "v", type = "string"}]
"""


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0), (1, 0, 2), ()], ids=str)
def test_only_later_rows_are_left_whichever_partition_is_read_first(serve, broker, order):
    db = Database(broker.topic(partitions=3))
    db.write(dict.fromkeys(range(9), "before"))
    db.truncate()
    db.write(dict.fromkeys(range(6, 15), "after"))
    db.delete(13)
    server = serve(config=f"[tables.t]\nshards = 2\n{db.topic.source(APPLY)}")
    db.mirror(server, *order)
    assert (server.rows(), tables(server)) == (db.rows, ["t"])
    assert server.lookup(range(6)) == []
    assert (server.source()["state"], server.source()["stopped_tables"]) == ("running", {})
    server.check()


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["truncate first", "truncate last"])
def test_within_one_millisecond_the_place_in_the_log_decides(serve, broker, order):
    topics = [broker.topic(partitions=2) for _ in POSITIONS]
    databases = [Database(*pair, step_ms=0) for pair in zip(topics, POSITIONS, strict=True)]
    for db in databases:
        db.write(dict.fromkeys(range(4), "before"))
        db.truncate()
        db.write(dict.fromkeys(range(3, 8), "after"))
    server = serve(config="".join(db.topic.source(APPLY, table=db.connector) for db in databases))
    for partition in order:
        for db in databases:
            db.send(partition)
        drain(server, *topics)
    assert [server.rows(db.connector) for db in databases] == [db.rows for db in databases]


def test_a_table_without_a_key_has_each_later_row_once(serve, broker):
    db = Database(broker.topic(partitions=3), has_key=False)
    db.write(dict.fromkeys(range(6), "before"))
    db.truncate()
    db.write(dict.fromkeys(range(6, 12), "after"))
    server = serve(config=db.topic.source(APPLY))
    db.mirror(server, 1, 0, 2)
    assert (server.rows(), server.definition()["key"]) == (db.rows, [])


def test_what_a_restarted_connector_sends_again_neither_revives_nor_truncates(serve, broker):
    db = Database(broker.topic(partitions=2))
    db.write(dict.fromkeys(range(4), "before"))
    db.delete(3)
    db.truncate()
    until_the_truncate = list(db.log)
    db.write({2: "after", 3: "after"})
    server = serve(config=db.topic.source(APPLY))
    db.mirror(server)
    assert server.rows() == db.rows

    assert server.terminate() == 0
    server.start()
    db.emit(until_the_truncate)
    db.mirror(server)
    assert server.rows() == db.rows
    # A tombstone can come in another batch than its delete event, and to another process.
    db.emit(until_the_truncate)
    db.send(1, len(db.unsent[1]) - 1)
    drain(server, db.topic)
    server.crash_and_restart()
    db.mirror(server)
    assert server.rows() == db.rows
    db.emit(db.log[len(until_the_truncate) :])
    db.mirror(server)
    assert server.rows() == db.rows


@pytest.mark.parametrize("order", [(2, 0, 1), (2, 1, 0)], ids=["in order", "the later first"])
def test_of_two_truncates_the_later_counts(serve, broker, order):
    db = Database(broker.topic(partitions=3))
    db.write(dict.fromkeys(range(3), "before both"))
    db.truncate(partition=0)
    db.write(dict.fromkeys(range(3, 9), "between"))
    db.truncate(partition=1)
    db.write(dict.fromkeys(range(6, 12), "after both"))
    server = serve(config=db.topic.source(APPLY))
    db.mirror(server, *order)
    assert server.rows() == db.rows


def test_a_truncate_from_before_the_table_exists_still_keeps_out_earlier_rows(serve, broker):
    db = Database(broker.topic(partitions=2))
    db.write({1: "before"})
    db.truncate()
    db.write({3: "after"})
    server = serve(config=db.topic.source(APPLY))
    db.mirror(server, 0)
    assert server.terminate() == 0
    db.mirror(server.start(), 1)
    assert (server.rows(), server.definition()["key"]) == ({3: "after"}, ["id"])


def test_times_decide_where_the_log_cannot(serve, broker):
    db = Database(broker.topic(partitions=2))

    def odd_row(key, op, **source):
        db.change(1, key, op, {"id": key, "v": op}, **source)

    odd_row(1, "r", lsn=None, snapshot="incremental")
    db.write({0: "before"})
    db.truncate(ts_ms=START_MS + 60_000)
    # The database was restored on a new server, whose log starts again.
    for key, op, lsn in [(3, "r", None), (5, "c", 1)]:
        later = START_MS + 3_600_000
        value = envelope(op, {"id": key, "v": op}, lsn=lsn, ts_ms=later) | {"ts_ms": later}
        db.unsent[1].append(({"id": key}, value))
    server = serve(config=db.topic.source(APPLY))
    db.mirror(server, 0, 1)
    assert server.rows() == {3: "r", 5: "c"}


def test_columns_and_indexes_stay_and_other_tables_are_untouched(serve, broker):
    family = Family(broker, "t", "other")
    db, other = Database(family["t"]), Database(family["other"])
    indexes = '[{column = "v", type = "btree"}]'
    declared = f'[tables.t]\nkey = ["id"]\nindexes = {indexes}\n'
    db.write(dict.fromkeys(range(50), "before"), extra=1)
    other.write({1: "kept"})
    server = serve(config=declared + family.source(APPLY))
    db.mirror(server)
    server.optimize()
    definition = server.definition()
    server.upsert({100: "by HTTP"})

    db.truncate()
    db.mirror(server)
    other.mirror(server)
    assert (server.rows(), server.rows("other")) == ({}, {1: "kept"})
    assert server.definition() == definition

    db.write({1: "after", 2: "later"})
    db.mirror(server)
    server.optimize()
    for text, wanted in [("before", []), ("after", [{"id": 1, "v": "after", "extra": None}])]:
        scanner = server.dataset().scanner(filter=f"v = '{text}'")
        assert "ScalarIndex" in scanner.explain_plan()
        assert scanner.to_table().to_pylist() == wanted


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["truncate first", "truncate last"])
def test_letters_are_not_doubled_and_only_later_ones_become_rows(serve, broker, order):
    db = Database(broker.topic(partitions=2))
    db.write({0: "before", 1: "before"}, extra=1)
    db.truncate()
    db.write({3: "after"}, extra=1)
    db.unsent[1].append((None, b"hopeless"))
    db.write({5: "fits"})
    server = serve(config=STRICT + db.topic.source(APPLY))
    db.mirror(server, *order)
    places = [(letter["partition"], letter["offset"]) for letter in letters(server)]
    assert len(set(places)) == len(places)
    assert {(0, 0), (1, 1), (1, 2)} <= set(places)

    ok(server.define(columns=columns(extra="int64")))
    counts = ok(server.control("replay"))
    assert (counts["replayed"], counts["remaining"]) == (1, 1)
    assert server.rows() == {3: "after", 5: "fits"}


@pytest.mark.parametrize("stalled", ["/t.lance/", "/t.lance/_versions", "/t.lance/_mem_wal/"])
def test_a_kill_in_the_middle_of_a_truncate_loses_no_later_row(serve, broker, disk, stalled):
    db = Database(broker.topic(partitions=3))
    db.write(dict.fromkeys(range(6), "before"))
    db.truncate()
    db.write(dict.fromkeys(range(3, 9), "after"))
    server = serve(config=f"[tables.t]\nshards = 2\n{db.topic.source(APPLY)}", env=disk.env)
    db.mirror(server, 1)
    server.sync()
    with disk.during("stall", stalled):
        db.send(0)
        eventually(lambda: server.source()["state"] == "stalled")
        server.kill()
    db.mirror(server.start(), 2)
    assert (server.rows(), tables(server)) == (db.rows, ["t"])


def test_a_reset_applies_it_again_only_from_its_offset_or_an_earlier_one(serve, broker):
    db = Database(broker.topic())
    db.write({1: "before"})
    db.truncate()
    db.write({2: "after"})
    server = serve(config=db.topic.source(APPLY))
    db.mirror(server)
    for offset, stays in [(2, {9: "by HTTP"}), (1, {}), (0, {})]:
        server.upsert({9: "by HTTP"})
        ok(server.control("reset", offset=offset))
        drain(server, db.topic)
        assert server.rows() == db.rows | stays, offset


@pytest.mark.parametrize("removed", ["before", "after"])
def test_it_stops_if_retention_has_removed_later_rows(serve, broker, removed):
    db = Database(broker.topic(partitions=2))
    server, start_ms = serve(config=db.topic.source(APPLY)), int(time.time() * 1000) - 60_000

    def send(partition, second):
        pairs, db.unsent[partition] = db.unsent[partition], []
        publish(db.topic, *pairs, partition=partition, timestamp=start_ms + 1000 * second)

    db.write({1: "before"})
    send(1, 0)
    drain(server, db.topic)
    db.truncate()
    db.write({3: "after"})
    send(1, 20)
    drain(server, db.topic)
    first_kept = TopicPartition(db.topic.name, 1, {"before": 1, "after": 2}[removed])
    [deletion] = broker.admin.delete_records([first_kept]).values()
    deletion.result()
    send(0, 10)
    if removed == "before":
        drain(server, db.topic)
        assert server.rows() == db.rows
    else:
        assert "may hold later rows" in stopped_tables(server)["t"]
        assert server.rows() == {1: "before", 3: "after"}


def test_it_goes_on_if_only_the_first_records_that_are_left_precede_it(serve, broker):
    db = Database(broker.topic(partitions=2))
    server = serve(config=db.topic.source(APPLY))
    db.write(dict.fromkeys(range(1, 80, 2), "before"))
    db.truncate()
    db.write(dict.fromkeys(range(1, 140, 2), "after"))
    db.mirror(server, 1)
    [deletion] = broker.admin.delete_records([TopicPartition(db.topic.name, 1, 10)]).values()
    deletion.result()
    server.kill()
    db.mirror(server.start(), 0)
    assert server.rows() == db.rows


def test_reading_the_event_again_doubles_no_letter_of_another_partition(serve, broker):
    db = Database(broker.topic(partitions=2))
    db.write({1: "before"})
    db.truncate()
    db.write({3: "after"})
    db.unsent[1].append((None, b"hopeless"))
    db.write({5: "after"})
    server = serve(config=db.topic.source(APPLY))
    db.mirror(server, 1, 0)
    ok(server.control("reset", partition=0, offset=0))
    drain(server, db.topic)
    assert server.rows() == db.rows
    assert [(letter["partition"], letter["offset"]) for letter in letters(server)] == [(1, 2)]


def test_it_stops_a_table_that_several_topics_feed(serve, broker):
    family = Family(broker, "eu", "us")
    eu, us = map(Database, family.values())
    eu.write({1: "eu"})
    us.write({2: "us"})
    server = serve(config=family.source(APPLY).replace('"$1"', '"t"'))
    eu.mirror(server)
    us.mirror(server)
    eu.truncate()
    eu.send_all()
    assert "truncate" in stopped_tables(server)["t"].lower()
    assert server.rows() == {1: "eu", 2: "us"}


def test_it_stops_a_table_that_several_source_tables_feed(serve, broker):
    db = Database(broker.topic())
    for key, table in enumerate(["t_1", "t_2"]):
        db.change(0, key, "c", {"id": key, "v": table}, table=table)
    server = serve(config=db.topic.source(APPLY))
    db.mirror(server)
    db.truncate(table="t_2")
    db.send_all()
    assert "truncate" in stopped_tables(server)["t"].lower()
    assert server.rows() == {0: "t_1", 1: "t_2"}


def test_it_stops_a_table_that_a_source_of_another_format_feeds(serve, broker):
    db, other = Database(broker.topic()), broker.topic()
    db.write({1: "mirrored"})
    server = serve(config=db.topic.source(APPLY) + other.source())
    db.mirror(server)
    publish(other, (None, {"id": 2, "v": "other"}))
    drain(server, other)
    db.truncate()
    db.send_all()
    eventually(lambda: any("truncated" in str(each["stopped_tables"]) for each in server.sources()))
    assert server.rows() == {1: "mirrored", 2: "other"}


def test_it_leaves_the_earlier_rows_of_a_source_table_that_is_read_later(serve, broker):
    db = Database(broker.topic(partitions=2))
    for key, table in enumerate(["t_1", "t_2"]):
        db.change(key, key, "c", {"id": key, "v": table}, table=table)
    db.truncate(table="t_1")
    server = serve(config=db.topic.source(APPLY))
    db.mirror(server, 0, 1)
    assert server.rows() == {1: "t_2"}


def test_later_rows_from_before_a_reset_are_read_again(serve, broker):
    db = Database(broker.topic(partitions=2))
    db.write({0: "before", 1: "before"})
    db.truncate()
    db.write({3: "after", 5: "after"})
    server = serve(config=db.topic.source(APPLY))
    db.mirror(server, 1)
    ok(server.control("reset", offset=3, partition=1))
    db.mirror(server, 0)
    assert server.rows() == db.rows


def test_avro_events_are_ordered_alike(serve, broker, registry):
    db = Database(broker.topic(partitions=2))
    texts = dict.fromkeys(["connector", "db", "schema", "table"], "string")
    schema = record(
        "Envelope",
        before=["null", record("Value", id="long", v="string")],
        after=["null", "Value"],
        source=record("Source", **texts, lsn=["null", "long"], ts_ms="long"),
        op="string",
        ts_ms=["null", "long"],
    )
    db.write({0: "before", 1: "before"})
    db.truncate()
    db.write({2: "after", 3: "after"})
    for records in db.unsent:
        records[:] = [(key, avro(registry, db.topic, schema, value)) for key, value in records]
    settings = f'{registered(registry, "debezium-avro")}\non_truncate = "apply"'
    server = serve(config=db.topic.source(settings))
    db.mirror(server, 1, 0)
    assert server.rows() == db.rows


@pytest.mark.parametrize("seed", range(3))
def test_any_history_in_any_order_ends_as_its_source(serve, broker, seed):
    random = Random(seed)
    connector = list(POSITIONS)[seed % len(POSITIONS)]
    db = Database(broker.topic(partitions=3), connector, step_ms=random.choice([0, 10]))
    declared = f'[tables.t]\nshards = 2\nfreshness = "1s"\n{db.topic.source(APPLY)}'
    server = serve(config=declared)
    db.write({0: "first"})
    db.mirror(server)
    for turn in range(3):
        for step in range(60):
            key = random.randrange(30)
            match random.choices(["write", "delete", "truncate", "again"], [40, 10, 2, 1])[0]:
                case "delete" if key in db.rows:
                    db.delete(key)
                case "truncate":
                    db.truncate(random.randrange(3))
                case "again":
                    db.emit(db.log[-random.randint(1, 30) :])
                case _:
                    db.write({key: f"{turn}.{step}"})
        kills = turn == 1
        while waiting := [n for n, records in enumerate(db.unsent) if records]:
            db.send(random.choice(waiting), random.randint(1, 25))
            if kills and len(waiting) < 3:
                server.crash_and_restart()
                kills = False
            elif random.random() < 0.6:
                drain(server, db.topic)
        drain(server, db.topic)
        assert server.rows() == db.rows, turn
    assert tables(server) == ["t"]
