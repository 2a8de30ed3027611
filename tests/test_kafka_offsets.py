"""Every record is applied exactly once, whatever happens to the server, the topic or the broker."""

import datetime
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import Consumer, ConsumerGroupTopicPartitions, TopicPartition
from confluent_kafka.admin import NewPartitions

from support.server import error, ok
from support.waiting import eventually

KEYED = '[tables.t]\nkey = ["id"]\n'
MILLION = 1_000_000


def ids(server, table="t"):
    return sorted(server.synced(table)["id"].to_pylist())


def in_state(server, state):
    return eventually(lambda: (source := server.source())["state"] == state and source)


def position(server):
    return sum(partition["offset"] or 0 for partition in server.source()["partitions"])


@pytest.fixture(scope="module")
def million(broker):
    topic = broker.topic(partitions=8)
    # Every id comes once, and its value names it, so a lost or doubled record shows.
    topic.send_ids(range(MILLION), keys=[b"%d" % n for n in range(MILLION)])
    return topic


@pytest.mark.parametrize("definition", ["", 'key = ["id"]\nshards = 4'], ids=["append", "keyed"])
def test_a_million_records_survive_ten_kills_and_a_broker_restart(
    serve, broker, million, definition
):
    config = f'[tables.t]\nfreshness = "1s"\n{definition}\n{million.source()}'
    # The small budget makes small batches, so that all kills fall inside the stream.
    server = serve("--memory", "32MiB", config=config)
    chance = random.Random(7)
    for kill in range(10):
        eventually(lambda at=kill * 60_000: position(server) > at, 120)
        if kill == 4:
            with server.suspended():
                broker.stop()
            in_state(server, "stalled")
            broker.start()
        time.sleep(chance.uniform(0, 0.1))
        assert position(server) < MILLION
        server.crash_and_restart()
    server.drained(MILLION, 300)
    assert server.rows() == {n: f"v{n}" for n in range(MILLION)}


def test_a_consumer_that_wakes_after_a_takeover_adds_nothing(serve, broker, disk):
    topic = broker.topic(partitions=2)
    topic.send_ids(range(300))
    first = serve(config=topic.source(), env=disk.env)
    first.drained(300)
    with disk.during("stall", "/wal"):
        topic.send_ids(range(300, 1000))
        in_state(first, "stalled")
        first.suspend()
    second = serve(config=topic.source())
    second.drained(1000)
    first.process.send_signal(signal.SIGCONT)
    assert "no longer writes" in in_state(first, "stopped")["last_error"]
    assert ids(second) == list(range(1000))


def test_an_idle_source_stops_when_its_server_is_replaced(serve, broker):
    topic = broker.topic(partitions=2)
    topic.send_ids(range(300))
    first = serve(config=topic.source())
    first.drained(300)
    second = serve(config=topic.source())
    assert "no longer writes" in in_state(first, "stopped")["last_error"]
    topic.send_ids(range(300, 400))
    second.drained(400)
    assert ids(second) == list(range(400))


@pytest.mark.parametrize("second_life", [5, 150])
def test_a_recreated_topic_stops_the_source_and_names_the_setting(serve, broker, second_life):
    topic = broker.topic()
    topic.send_ids(range(100))
    server = serve(config=topic.source())
    server.drained(100)
    assert server.terminate() == 0
    topic.recreate()
    topic.send_ids(range(100, 100 + second_life))
    reason = in_state(server.start(), "stopped")["last_error"]
    assert "created again" in reason and 'on_lost_offsets = "earliest"' in reason
    assert ids(server) == list(range(100))

    server.terminate()
    server = serve(config=topic.source('on_lost_offsets = "earliest"'))
    server.drained(second_life)
    assert ids(server) == list(range(100 + second_life))


def test_a_topic_recreated_under_a_running_source_is_noticed_too(serve, broker):
    topic = broker.topic()
    topic.send_ids(range(100))
    server = serve(config=topic.source())
    server.drained(100)
    with server.suspended():
        topic.recreate()
        topic.send_ids(range(100, 250))
    assert "created again" in in_state(server, "stopped")["last_error"]
    assert ids(server) == list(range(100))
    ok(server.control("reset", to="earliest"))
    server.drained(150)
    assert ids(server) == list(range(250))


def test_records_lost_to_retention_stop_the_source_and_are_named(serve, broker):
    topic = broker.topic()
    topic.send_ids(range(10))
    server = serve(config=topic.source())
    server.drained(10)
    server.terminate()
    topic.send_ids(range(10, 30))
    [deletion] = broker.admin.delete_records([TopicPartition(topic.name, 0, 20)]).values()
    deletion.result()
    assert "offsets 10-19" in in_state(server.start(), "stopped")["last_error"]

    server.terminate()
    server = serve(config=topic.source('on_lost_offsets = "earliest"'))
    server.drained(30)
    assert ids(server) == [*range(10), *range(20, 30)]


@pytest.mark.parametrize("meanwhile", ["running", "crashed", "shut down"])
def test_a_log_that_was_cut_and_has_grown_again_stops_the_source(serve, broker, meanwhile):
    topic = broker.topic()
    topic.send_ids(range(900))
    replicated = topic.segment().stat().st_size
    topic.send_ids(range(900, 1000))
    server = serve(config=KEYED + topic.source())
    server.drained(1000)

    # The server must not see the log while it is shorter, which is easy to notice.
    if meanwhile == "running":
        server.suspend()
    elif meanwhile == "crashed":
        server.kill()
    else:
        assert server.terminate() == 0
    broker.cut({topic: replicated})
    topic.send_ids(range(2000, 2150))
    if meanwhile == "running":
        server.wake()
    else:
        server.start()

    for _ in range(2):
        eventually(lambda: server.source()["state"] == "stopped" or position(server) > 1000)
        assert ids(server) == list(range(1000))
        assert 'on_lost_offsets = "earliest"' in server.source()["last_error"]
        server.crash_and_restart()

    server.config = KEYED + topic.source('on_lost_offsets = "earliest"')
    server.crash_and_restart()
    server.drained(1050)
    assert ids(server) == [*range(1000), *range(2000, 2150)]


def test_a_cut_is_noticed_also_if_the_last_applied_offset_now_holds_no_record(serve, broker):
    topics = marker, gap, lost_marker, intact = [broker.topic() for _ in range(4)]
    sizes = {}
    for topic in topics:
        topic.send_ids(range(100))
        sizes[topic] = topic.segment().stat().st_size
    del sizes[intact]
    marker.send_ids(range(100, 300))
    gap.send_ids(range(100, 300))
    lost_marker.send_transaction(range(199), commits=False)
    intact.send_transaction(range(199), commits=False)
    config = "".join(topic.source(table=topic.name) for topic in topics)
    server = serve(config=config)
    server.drained(4 * 300)
    server.kill()

    broker.cut(sizes)
    marker.send_transaction(range(1000, 1199))
    gap.send_ids([1000])
    gap.send_transaction(range(1001, 1250), commits=False)
    for topic in (gap, lost_marker, intact):
        topic.send_ids(range(2000, 2250))
    server.start()

    def stopped():
        return {s["name"]: s["last_error"] for s in server.sources() if s["state"] == "stopped"}

    eventually(lambda: len(stopped()) == 3 and len(ids(server, intact.name)) == 350)
    assert stopped().keys() == {topic.name for topic in sizes}
    assert all("has since replaced records" in reason for reason in stopped().values())


def test_a_paused_drop_cannot_delete_the_start_offsets_of_the_next_table(serve, broker):
    topic = broker.topic()
    topic.send_ids(range(3))
    server = serve(config=topic.source())
    server.drained(3)
    listed = [path for path in server.data.glob("t.lance/_memwal_sources/**/*") if path.is_file()]
    assert listed
    ok(server.control("pause"))
    ok(server.call("DELETE", "tables/t"))
    ok(server.control("resume"))
    eventually(lambda: server.call("GET", "tables/t").status_code == 200 and ids(server))

    # What another node does that had listed the files, and wakes now.
    for path in listed:
        path.unlink(missing_ok=True)
    server.crash_and_restart()
    topic.send_ids([3])
    server.drained(4)
    assert ids(server) == [0, 1, 2, 3]


def test_aborted_transactions_leave_no_rows_and_no_lag(serve, broker):
    topic = broker.topic()
    for record in range(4):
        topic.send_transaction([record], commits=record % 2 == 0)
    server = serve(config=topic.source())
    server.drained(8)
    assert ids(server) == [0, 2]
    assert server.source()["last_error"] is None


def test_gaps_in_a_compacted_topic_are_no_alarm(serve, broker):
    eager = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0"}
    topic = broker.topic(config=eager)
    keys = "abbbbbcccc"
    topic.send_ids(range(9), keys=keys, timestamp=1000)
    topic.send_ids([9], keys="c", timestamp=2000)
    topic.send_ids([10], keys="d")

    eventually(lambda: topic.offsets() == [0, 5, 9, 10])
    server = serve(config=topic.source())
    server.drained(11)
    assert ids(server) == [0, 5, 9, 10]
    assert server.source()["last_error"] is None

    # Now the last applied record goes too.
    server.kill()
    topic.send_ids([11], keys="d", timestamp=int(time.time() * 1000) + 1000)
    topic.send_ids([12], keys="e", timestamp=int(time.time() * 1000) + 2000)
    eventually(lambda: topic.offsets() == [0, 5, 9, 11, 12])
    server.start().drained(13)
    assert ids(server) == [0, 5, 9, 10, 11, 12]


def test_latest_is_fixed_once_and_new_partitions_start_at_their_first_record(serve, broker):
    topic = broker.topic()
    topic.send_ids([-1])
    server = serve(config=KEYED + "shards = 2\n" + topic.source('start = "latest"'))
    in_state(server, "running")
    server.kill()
    topic.send_ids([0])
    server.start().drained(2)
    with server.suspended():
        broker.admin.create_partitions([NewPartitions(topic.name, 3)])[topic.name].result()
        topic.await_partitions(3)
        for partition in (1, 2):
            topic.send_ids([partition], partition=partition)
    server.drained(4)
    assert ids(server) == [0, 1, 2]


@pytest.mark.parametrize("trouble", ["stall", "fail"])
def test_storage_trouble_shows_and_then_passes(serve, broker, disk, trouble):
    topic = broker.topic(partitions=2)
    topic.send_ids(range(100))
    config = topic.source(properties='"max.poll.interval.ms" = 3000')
    server = serve("--memory", "16MiB", config=config, env=disk.env)
    server.drained(100)
    group = server.source()["group"]

    def members():
        described = broker.admin.describe_consumer_groups([group])[group].result()
        return [member.member_id for member in described.members]

    before = members()
    with disk.during(trouble, "/wal"):
        topic.send_ids(range(100, 20_000))
        assert "storage" in in_state(server, "stalled")["last_error"]
        time.sleep(6)  # Twice the longest time between polls.
        assert (server.source()["lag"], members()) == (19_900, before)
    server.drained(20_000)
    assert ids(server) == list(range(20_000))
    in_state(server, "running")


@pytest.mark.parametrize("strategy", ["range", "cooperative-sticky"])
def test_partitions_that_leave_in_a_rebalance_come_back_where_they_were(serve, broker, strategy):
    topic = broker.topic(partitions=2)
    group = {"group.id": topic.name, "partition.assignment.strategy": strategy}
    properties = "\n".join(f'{key} = "{value}"' for key, value in group.items())
    topic.send_ids(range(100))
    server = serve(config=topic.source(properties=properties))
    server.drained(100)

    other = Consumer(broker.client_config(**group))
    other.subscribe([topic.name])
    eventually(lambda: other.poll(0.1) is None and other.assignment())
    for partition in (0, 1):
        topic.send_ids(range(100 + 50 * partition, 150 + 50 * partition), partition=partition)
    eventually(lambda: position(server) == 150 and server.source()["lag"] == 50)
    other.close()
    server.drained(200)
    assert ids(server) == list(range(200))


def test_an_update_by_filter_never_undoes_a_record(serve, broker):
    topic = broker.topic()
    topic.send([{"id": 1, "n": 0}])
    server = serve(config=KEYED + topic.source())
    server.drained(1)

    def produce():
        producer = topic.producer()
        for turn in range(1, 41):
            topic.send([{"id": 1, "n": turn * MILLION}], producer=producer)
            eventually(lambda turn=turn: server.lookup([1])[0]["n"] // MILLION == turn)
            time.sleep(0.02)
            assert server.lookup([1])[0]["n"] // MILLION == turn

    with ThreadPoolExecutor() as pool:
        producing = pool.submit(produce)
        while not producing.done():
            ok(server.call("POST", "tables/t/update", json={"set": {"n": "n + 1"}}))
        producing.result()


def test_a_tag_that_is_made_through_the_namespace_protocol_can_be_rewound_too(serve, broker):
    topic = broker.topic()
    topic.send_ids(range(10))
    server = serve(config=topic.source())
    server.drained(10)
    ok(server.request("POST", "/v1/table/t/tags/create", json={"tag": "ten"}))
    topic.send_ids([10])
    server.drained(11)
    ok(server.call("POST", "tables/t/restore", json={"tag": "ten", "rewind": True}))
    eventually(lambda: ids(server) == list(range(11)))


@pytest.mark.parametrize("rewind", [False, True])
def test_a_restore_rewinds_the_source_only_when_asked(serve, broker, rewind):
    topic = broker.topic(partitions=2)
    topic.send_ids(range(10))
    server = serve(config=topic.source())
    server.drained(10)
    tagged = ok(server.call("PUT", "tables/t/tags/ten"))["version"]
    topic.send_ids(range(10, 20))
    server.drained(20)
    ok(server.call("POST", "tables/t/delete", json={"where": "true"}))

    ok(server.call("PUT", "tables/t/tags/bare", json={"version": tagged}))
    bare = server.call("POST", "tables/t/restore", json={"tag": "bare", "rewind": True})
    assert "no Kafka offsets" in error(bare, 409)["message"]
    ok(server.call("POST", "tables/t/restore", json={"tag": "ten", "rewind": rewind}))
    topic.send_ids([20])
    expected = list(range(21)) if rewind else [*range(10), 20]
    eventually(lambda: ids(server) == expected)
    server.crash_and_restart()
    server.drained(21)
    assert ids(server) == expected


def test_pause_reset_and_resume(serve, broker):
    topic = broker.topic()
    start = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
    for n in range(4):
        topic.send_ids([n], timestamp=int(start.timestamp() + n) * 1000)
    third = (start + datetime.timedelta(seconds=2)).isoformat()
    server = serve(config=topic.source(f'start = "{third}"'))
    server.drained(4)
    assert ids(server) == [2, 3]
    assert "pause" in error(server.call("DELETE", "tables/t"), 409)["message"]

    assert ok(server.control("pause"))["state"] == "paused"
    topic.send_ids([4], timestamp=int(start.timestamp() + 4) * 1000)
    lag = f'memwal_source_lag_records{{source="{topic.name}",topic="{topic.name}",partition="0"}}'
    eventually(lambda: server.metrics()[lag] == 1)
    assert "0 to 5" in error(server.control("reset", offset=6), 400)["message"]
    assert ok(server.control("reset", offset=1))["lag"] == 4
    ok(server.control("resume"))
    server.drained(5)
    assert ids(server) == [1, 2, 2, 3, 3, 4]

    ok(server.control("reset", to=third))
    server.crash_and_restart()
    server.drained(5)
    assert ids(server) == [1, 2, 2, 2, 3, 3, 3, 4, 4]


@pytest.mark.parametrize("records", [0, 2], ids=["before its table exists", "with a table"])
def test_a_pause_and_a_resume_both_outlast_a_restart(serve, broker, records):
    topic = broker.topic()
    topic.send_ids(range(records))
    server = serve(config=topic.source())
    in_state(server, "running")
    server.drained(records)
    ok(server.control("pause"))
    topic.send_ids([records])
    for stop in (server.kill, server.terminate):
        stop()
        server.start()
        eventually(lambda: server.source()["state"] != "starting")
        assert server.source()["state"] == "paused"
        eventually(lambda: server.source()["lag"] == 1)

    ok(server.control("resume"))
    server.crash_and_restart()
    server.drained(records + 1)
    assert ids(server) == list(range(records + 1))


def test_offsets_are_mirrored_to_the_group(serve, broker):
    topic = broker.topic()
    topic.send_ids(range(7))
    group = in_state(serve(config=topic.source()), "running")["group"]

    def committed():
        asking = broker.admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])
        return [partition.offset for partition in asking[group].result().topic_partitions]

    eventually(lambda: committed() == [7])


def test_until_caught_up_drains_syncs_and_exits_whatever_the_source_is_called(new_server, broker):
    topic = broker.topic(partitions=3)
    for run, name in enumerate(["one", "renamed"]):
        topic.send_ids(range(run * 500, run * 500 + 500))
        server = new_server("--until-caught-up", config=topic.source(f'name = "{name}"'))
        assert server.run() == 0
    assert sorted(server.dataset().to_table()["id"].to_pylist()) == list(range(1000))


def test_a_missing_topic_is_reported_and_awaited(serve, broker):
    topic = broker.topic()
    server = serve(config=topic.source('start = "latest"').replace(topic.name, f"{topic.name}-x"))
    eventually(lambda: "does not exist" in (server.source()["last_error"] or ""))
    with server.suspended():
        broker.topic(name=f"{topic.name}-x").send_ids([1])
    server.drained(1)
    assert ids(server) == [1]
