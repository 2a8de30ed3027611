"""Nodes die, hang, join and restart under HTTP and Kafka load, with the default lease."""

import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.pausing import frozen
from support.retrying import Load, insist, settled_rows
from support.waiting import eventually

PARTITIONS = 6
RECOVERY_SECONDS = 20
# `events` has no key, so a record that is applied twice shows.
CONFIG = """
    [tables.events]
    columns = [{{name = "id", type = "int64"}}, {{name = "v", type = "string"}}]
    shards = 3

    [[kafka]]
    brokers = "{topic.broker.address}"
    topic = "{topic.name}"
    table = "events"
"""


class Stream:
    """Sends numbered records to every partition."""

    def __init__(self, topic, nodes):
        self.topic, self.nodes, self.producer = topic, nodes, topic.producer()
        self.serial, self.sent = itertools.count(), []

    def send(self):
        ids = [next(self.serial) for _ in range(PARTITIONS)]
        for partition, n in enumerate(ids):
            self.topic.send_ids([n], partition=partition, producer=self.producer)
        self.sent.extend(ids)
        return ids

    @contextlib.contextmanager
    def running(self):
        stopping = threading.Event()

        def repeat():
            while not stopping.wait(0.3):
                self.send()

        with ThreadPoolExecutor() as pool:
            sending = pool.submit(repeat)
            try:
                yield
            finally:
                stopping.set()
        sending.result()

    def advance(self):
        """Waits until a record that is sent now has been consumed from every partition."""
        ids = self.send()
        query = {"sql": f"SELECT DISTINCT id FROM events WHERE id IN {tuple(ids)}"}

        def has_arrived():
            time.sleep(0.2)  # Queries without a break would starve the nodes.
            return len(insist(self.nodes, "POST", "sql", json=query)["rows"]) == PARTITIONS

        eventually(has_arrived, 90)

    def check(self):
        self.advance()
        assert settled_rows(self.nodes, "events", ["id"]) == [(n,) for n in sorted(self.sent)]


@pytest.fixture
def loads(cluster, broker):
    """Three nodes, each with shards of every table and two partitions."""
    topic = broker.topic(partitions=PARTITIONS)
    cluster.config = CONFIG.format(topic=topic)
    first, *_ = cluster.join(3)
    first.create(shards=6)
    first.create("log", key=[], shards=3)
    tables = ("t", "log", "events")
    cluster.settle(*tables)
    for table in tables:
        assert len(set(first.status(table)["owners"])) == 3
    group = eventually(lambda: first.source()["group"])
    eventually(lambda: broker.shares(group) == [2, 2, 2])
    return Load(cluster.nodes), Stream(topic, cluster.nodes)


def write_to_every_shard(load):
    """An acknowledgement covers all shards of its rows. An append goes to any one shard."""
    writes = [lambda: load.upsert(range(-200, 0))] + [load.append] * 24
    with ThreadPoolExecutor(len(writes)) as pool:
        list(pool.map(lambda write: write(), writes))


def test_a_death_a_pause_and_a_join_lose_nothing_and_service_resumes(cluster, loads, capsys):
    load, stream = loads
    killed, paused, steady = cluster.nodes
    with load.running(), stream.running(), ThreadPoolExecutor() as pool:
        stream.advance()
        killed.kill()
        death = time.monotonic()
        cluster.nodes.remove(killed)

        def seconds_until(action):
            action()
            return time.monotonic() - death

        probes = [lambda: write_to_every_shard(load), stream.advance]
        writes, records = pool.map(seconds_until, probes)
        with capsys.disabled():
            print(f"\nAfter a death, writes resumed in {writes:.1f} s and Kafka in {records:.1f} s")
        cluster.agree()

        # Clients go on trying the paused node, and it finds their requests when it wakes.
        load.timeout = 5
        load.advance(1)
        with frozen(paused):
            cluster.agree([steady])
            joined = cluster.new_node().start()
            cluster.nodes.append(joined)
            cluster.agree([steady, joined])
            load.upsert(range(-200, 0))
        load.timeout = 90
        cluster.agree()
        write_to_every_shard(load)
        load.advance()
        stream.advance()
    load.check()
    stream.check()
    assert max(writes, records) < RECOVERY_SECONDS


def test_a_rolling_restart_fails_no_request_that_is_repeated(cluster, loads):
    load, stream = loads
    with load.running(), stream.running():
        for node in list(cluster.nodes):
            started = time.monotonic()
            assert node.terminate() == 0
            assert time.monotonic() - started < 30
            assert len(cluster.leases()) == 2
            node.start()
            cluster.agree()
            load.advance()
    load.check()
    stream.check()
