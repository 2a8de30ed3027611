"""Whatever stops or holds up one table leaves the source's other tables running."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    ResourcePatternType,
    ResourceType,
)

from support.envelopes import JSON, envelope
from support.kafka import Broker
from support.records import Family, avro, drain, publish, record, registered, stopped_tables, tables
from support.server import error, ok
from support.waiting import eventually, started

STOP = 'on_error = "stop"'


def row(key):
    return None, {"id": key, "v": "a"}


def created(key, **more_key):
    return {"id": key} | more_key, envelope("c", {"id": key, "v": "a"} | more_key)


def gauge(server):
    return server.metrics()[f'memwal_source_stopped_tables{{source="{server.source()["name"]}"}}']


def test_each_cause_stops_its_own_table_where_it_is(serve, broker):
    causes = {
        "bad": "offset 1: invalid JSON",
        "lost": "offsets 1-2",
        "recreated": "created again",
        "rekeyed": "primary key",
        "truncated": "on_truncate",
    }
    family = Family(broker, "good", *causes)
    for topic in family.values():
        publish(topic, created(1))
    server = serve(config=family.source(f"{JSON}\n{STOP}"))
    drain(server, *family.values())
    assert (server.source()["stopped_tables"], gauge(server)) == ({}, 0)
    assert server.terminate() == 0

    publish(family["bad"], ({"id": 2}, b"bad"))
    publish(family["lost"], created(2), created(3))
    [deletion] = broker.admin.delete_records([TopicPartition(family["lost"].name, 0, 3)]).values()
    deletion.result()
    publish(family["rekeyed"], created(2, region="eu"))
    publish(family["truncated"], (None, envelope("t")))
    family["recreated"].recreate()
    family["recreated"].send([created(4)[1]] * 2)
    for name in family.keys() - {"recreated"}:
        publish(family[name], created(4))

    reasons = stopped_tables(server.start(), len(causes))
    assert reasons.keys() == causes.keys()
    assert [name for name, part in causes.items() if part not in reasons[name]] == [], reasons
    publish(family["good"], created(5))
    drain(server, family["good"])
    assert sorted(server.rows("good")) == [1, 4, 5]
    assert {name: server.rows(name) for name in causes} == {name: {1: "a"} for name in causes}
    status = server.source()
    assert (status["state"], gauge(server)) == ("running", len(causes))
    assert any(reason in status["last_error"] for reason in reasons.values())
    assert server.command("status", "--check").returncode == 3


def test_the_source_stops_with_its_last_table_and_a_reset_starts_it_again(serve, broker):
    family = Family(broker, "a", "b")
    publish(family["a"], row(0), (None, b"bad"), row(2))
    publish(family["b"], row(0))
    server = serve(config=family.source(STOP))
    assert list(stopped_tables(server)) == ["a"]
    drain(server, family["b"])
    assert server.source()["state"] == "running"

    publish(family["b"], (None, b"bad"), row(2))
    eventually(lambda: server.source()["state"] == "stopped")
    assert list(server.source()["stopped_tables"]) == ["a", "b"]

    ok(server.control("reset", topic=family["a"].name, offset=2))
    drain(server, family["a"])
    eventually(lambda: list(server.source()["stopped_tables"]) == ["b"])
    assert (server.rows("a"), server.rows("b")) == ({0: "a", 2: "a"}, {0: "a"})
    assert (server.source()["state"], gauge(server)) == ("running", 1)


def test_a_table_in_conflict_goes_on_after_a_resume(serve, broker):
    family, server = Family(broker, "a", "b"), serve()
    server.create("a_dead_letters")
    assert server.terminate() == 0
    publish(family["a"], row(0), (None, b"bad"), row(2))
    server = serve(config=family.source())
    assert "a_dead_letters" in stopped_tables(server)["a"]
    publish(family["b"], row(0))
    drain(server, family["b"])

    ok(server.call("DELETE", "tables/a_dead_letters"))
    ok(server.control("resume"))
    drain(server, *family.values())
    assert (server.rows("a"), server.rows("b")) == ({0: "a", 2: "a"}, {0: "a"})
    status = server.source()
    assert (status["stopped_tables"], status["last_error"], gauge(server)) == ({}, None, 0)


def test_only_a_stopped_table_can_be_dropped(serve, broker):
    family = Family(broker, "a", "b")
    publish(family["a"], row(0), (None, b"bad"))
    publish(family["b"], row(0))
    server = serve(config=family.source(STOP))
    stopped_tables(server)
    drain(server, family["b"])
    assert "pause" in error(server.call("DELETE", "tables/b"), 409)["message"]
    ok(server.call("DELETE", "tables/a"))
    publish(family["b"], row(1))
    drain(server, family["b"])
    assert (server.call("GET", "tables/a").status_code, len(server.rows("b"))) == (404, 2)

    ok(server.control("resume"))
    eventually(lambda: server.call("GET", "tables/a").ok and server.rows("a") == {0: "a"})


def test_a_stopped_tables_backlog_holds_up_no_other(serve, broker):
    family = Family(broker, "a", "b")
    publish(family["a"], row(0), (None, b"bad"))
    server = serve("--memory", "16MiB", config=family.source(STOP))
    stopped_tables(server)
    family["a"].send({"id": n, "v": "x" * 10_000} for n in range(4000))
    publish(family["b"], row(0))
    drain(server, family["b"])
    assert (server.rows("a"), server.rows("b")) == ({0: "a"}, {0: "a"})
    eventually(lambda: server.source()["lag"] == 4001)


def test_until_caught_up_fails_only_once_the_other_tables_are_whole(new_server, broker):
    family = Family(broker, "a", "b")
    publish(family["a"], (None, b"bad"))
    family["b"].send_ids(range(50_000))
    server = new_server("--until-caught-up", "--memory", "16MiB", config=family.source(STOP))
    assert server.run() == 1
    assert "offset 0: invalid JSON" in server.log
    assert server.dataset("b").count_rows() == 50_000


def test_a_table_whose_schema_cannot_be_had_waits_alone(serve, broker, registry):
    family = Family(broker, "a", "b")

    def send(name, key):
        schema = record(name, id="long", v="string")
        publish(family[name], (None, avro(registry, family[name], schema, row(key)[1])))

    send("a", 0)
    registry.outages[1] = 500
    server = serve(config=family.source(registered(registry)))
    eventually(lambda: "answered 500" in (server.source()["last_error"] or ""))
    for key in range(3):
        send("a", key + 1)
        send("b", key)
        drain(server, family["b"])
    assert (server.source()["state"], server.source()["stopped_tables"]) == ("stalled", {})

    registry.outages.clear()
    drain(server, *family.values())
    assert (list(server.rows("a")), list(server.rows("b"))) == ([0, 1, 2, 3], [0, 1, 2])
    eventually(lambda: server.source()["state"] == "running")


@pytest.fixture
def strict_broker(tmp_path_factory):
    """It allows all, except on the topics that have rules."""
    broker = Broker(tmp_path_factory.mktemp("kafka"))
    with open(broker.directory / "extra.properties", "a") as properties:
        authorizer = "org.apache.kafka.metadata.authorizer.StandardAuthorizer"
        properties.write(f"authorizer.class.name={authorizer}\n")
        properties.write("allow.everyone.if.no.acl.found=true\n")
    with started(broker):
        yield broker


def test_a_topic_that_may_not_be_read_holds_up_only_its_table(serve, strict_broker):
    family = Family(strict_broker, "a", "b")

    def allow(operation):
        topic = ResourceType.TOPIC, family["a"].name, ResourcePatternType.LITERAL
        rule = AclBinding(*topic, "User:*", "*", operation, AclPermissionType.ALLOW)
        strict_broker.admin.create_acls([rule])[rule].result()

    allow(AclOperation.WRITE)
    publish(family["a"], row(0))
    server = serve(config=family.source())
    eventually(lambda: "authoriz" in (server.source()["last_error"] or "").lower())
    publish(family["b"], row(0))
    drain(server, family["b"])
    assert (server.source()["state"], tables(server)) == ("stalled", ["b"])

    allow(AclOperation.READ)
    drain(server, *family.values())
    assert (server.rows("a"), server.rows("b")) == ({0: "a"}, {0: "a"})


def test_a_table_whose_storage_hangs_holds_up_no_other_table_or_request(serve, broker, disk):
    family = Family(broker, "good", "hung")
    server = serve(env=disk.env)
    definition = family["good"].definition(topic_pattern=f"^{family.prefix}\\.(.*)", table="$1")
    del definition["topic"]
    assert server.call("PUT", "sources/all", json=definition).ok
    for topic in family.values():
        publish(topic, row(1))
    drain(server, *family.values())

    with disk.during("stall", "/hung.lance/"):
        publish(family["hung"], row(2))
        eventually(lambda: "`hung`" in (server.source()["last_error"] or ""))
        publish(family["good"], row(2))
        drain(server, family["good"])
        # Each of these takes a new plan and a new consumer.
        new = broker.topic(name=f"{family.prefix}.new")
        publish(new, row(1))
        drain(server, new)
        assert server.call("PUT", "sources/all", json=definition | {"start": "latest"}).ok
        reset = {"topic": family["good"].name, "to": "latest"}
        assert server.call("POST", "sources/all/reset", json=reset).ok
        publish(family["good"], row(3))
        drain(server, family["good"])
        assert server.source()["state"] == "stalled"
    publish(family["hung"], row(3))
    drain(server, family["hung"])
    assert [sorted(server.rows(name)) for name in family] == [[1, 2, 3]] * 2
    eventually(lambda: server.source()["state"] == "running")


def test_many_hung_tables_hold_up_no_other_and_their_backlog_stays_on_the_broker(
    serve, broker, disk
):
    family = Family(broker, "good", *(f"hung{n}" for n in range(10)))
    for topic in family.values():
        publish(topic, row(0))
    server = serve("--memory", "64MiB", config=family.source(), env=disk.env)
    drain(server, *family.values())
    *hung, good = sorted(family, reverse=True)
    group = {"group.id": server.source()["group"], "partition.assignment.strategy": "roundrobin"}
    rival = Consumer(broker.client_config(**group))

    def send_backlog(name):
        family[name].send([{"id": 1, "v": "x" * 10_000}] * 300)

    with disk.during("stall", "/hung"):
        for name in hung:
            send_backlog(name)
        publish(family[good], row(1))
        drain(server, family[good])
        # The partitions are taken away and given back, and must stay paused.
        rival.subscribe([topic.name for topic in family.values()])
        eventually(lambda: (rival.poll(0.1), rival.assignment())[1])
        rival.close()
        publish(family[good], row(2))
        drain(server, family[good])
        with server.growth_within(megabytes=60):
            for name in hung * 5:
                send_backlog(name)
            publish(family[good], row(3))
            drain(server, family[good])
    drain(server, *family.values())
    assert server.sql(f"SELECT count(*) AS n FROM {hung[0]}") == [{"n": 1 + 6 * 300}]


def test_a_hung_table_holds_up_no_command_and_no_rewind_of_another(serve, broker, disk):
    family = Family(broker, "good", "hung")
    for topic in family.values():
        publish(topic, row(1))
    server = serve(config=family.source(), env=disk.env)
    drain(server, *family.values())
    ok(server.call("PUT", "tables/good/tags/one"))
    with ThreadPoolExecutor() as pool, disk.during("stall", "/hung.lance/"):
        for topic in family.values():
            publish(topic, row(2))
        eventually(lambda: "`hung`" in (server.source()["last_error"] or ""))
        ok(server.call("POST", "tables/good/restore", json={"tag": "one", "rewind": True}))
        eventually(lambda: sorted(server.rows("good")) == [1, 2])
        pausing = pool.submit(server.control, "pause")
        eventually(lambda: server.source()["state"] == "paused")
        ok(server.control("resume"))
        publish(family["good"], row(3))
        drain(server, family["good"])
        assert not pausing.done()
    assert "resumed" in error(pausing.result(), 409)["message"]


def test_a_source_whose_only_table_hangs_at_its_start_serves_commands(serve, broker, disk):
    topic, server = broker.topic(), serve(env=disk.env)
    server.create()
    publish(topic, row(1))
    with disk.during("stall", "/t.lance/"):
        assert server.call("PUT", "sources/s", json=topic.definition()).ok
        eventually(lambda: "waiting for storage" in (server.source()["last_error"] or ""))
        ok(server.control("resume"))
    drain(server, topic)


def test_a_partition_without_a_leader_holds_up_only_its_own_table(serve, broker, tmp_path):
    family = Family(broker, "good")
    with broker.second_node(tmp_path) as node:
        orphan = broker.topic(name=f"{family.prefix}.orphan", node=node)
        publish(orphan, row(1))
    server = serve(config=family.source())
    publish(family["good"], row(1))
    drain(server, family["good"])
    status = server.source()
    assert status["state"] == "stalled" and "has no leader" in status["last_error"]
    with broker.second_node(tmp_path):
        drain(server, orphan)
        eventually(lambda: server.source()["state"] == "running")
        broker.admin.delete_topics([orphan.name])[orphan.name].result()
    assert server.rows("good") == server.rows("orphan") == {1: "a"}
