"""Shards, maintenance and partitions follow the nodes that hold Leases."""

import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.cluster import addresses
from support.proxy import refusal
from support.retrying import Load, insist
from support.server import by_key, error, ok
from support.waiting import eventually

ROWS = [{"id": key, "v": "a"} for key in range(60)]


def test_shards_spread_evenly_and_move_when_a_node_joins_or_leaves(cluster):
    [first] = cluster.join()
    first.create(shards=6, freshness="1h")
    cluster.settle("t")
    model = {}

    def assert_spread():
        shares = dict.fromkeys(addresses(cluster.nodes), 6 // len(cluster.nodes))
        for node in cluster.nodes:
            assert Counter(node.status()["owners"]) == shares
        assert len(cluster.leases()) == len(shares)
        insist(cluster.nodes, "POST", "tables/t/sync")
        new = dict.fromkeys(range(len(model), len(model) + 60), "a")
        insist(cluster.nodes, "POST", "tables/t/rows", json=[{"id": n, "v": "a"} for n in new])
        model.update(new)
        held = [node.status()["memtable_rows"] for node in cluster.nodes]
        assert sum(held) == len(new) and all(held)

    assert_spread()
    cluster.join(2)
    assert_spread()
    cluster.leave(first)
    assert_spread()
    assert cluster.nodes[0].rows() == model


def test_maintenance_spreads_and_moves_when_a_node_leaves(cluster):
    first, *_ = cluster.join(3)
    tables = [f"t{n}" for n in range(10)]
    for table in tables:
        first.create(table, freshness="2s")
    cluster.settle(*tables)

    def maintainers():
        views = [[node.status(table)["maintainer"] for table in tables] for node in cluster.nodes]
        assert views == [views[0]] * len(views)
        assert set(views[0]) <= set(addresses(cluster.nodes))
        return views[0]

    before = maintainers()
    assert len(set(before)) > 1
    cluster.leave(next(node for node in cluster.nodes if node.address == before[0]))
    maintainers()
    for table in tables:
        insist(cluster.nodes, "POST", f"tables/{table}/rows", json=ROWS)
    eventually(lambda: all(first.dataset(table).count_rows() == len(ROWS) for table in tables))


def test_another_node_ends_a_drop_whose_node_died(cluster, proxy):
    has_begun, has_died = threading.Event(), threading.Event()

    def stall_after_the_marker(request):
        if has_begun.is_set():
            has_died.wait(60)
            return refusal(503, "ServiceUnavailable")
        answer = request.forward()
        if request.is_conditional_put("_memwal_dropping"):
            has_begun.set()
        return answer

    proxy.answer = stall_after_the_marker
    [first] = cluster.join(env=proxy.env)
    first.create()
    first.upsert({1: "a"})
    first.sync()
    with ThreadPoolExecutor() as pool:
        dropping = pool.submit(first.call, "DELETE", "tables/t")
        eventually(has_begun.is_set)
        first.kill()
        has_died.set()
        assert dropping.exception() is not None
    assert any(first.path().rglob("_memwal_dropping"))
    assert any(first.path().rglob("*.manifest"))
    cluster.nodes.remove(first)
    [second] = cluster.join()
    eventually(lambda: not any(first.path().rglob("_memwal_dropping")))
    assert not any(first.path().rglob("*.manifest"))
    assert second.call("GET", "tables/t").status_code == 404


def test_writers_own_the_shards_and_mergers_maintain(cluster):
    writers, mergers = cluster.join(2, role="writer"), cluster.join(2, role="merger")
    view = ok(mergers[0].call("GET", "cluster"))
    assert view["node"] == mergers[0].address
    roles = dict.fromkeys(addresses(writers), "writer") | dict.fromkeys(
        addresses(mergers), "merger"
    )
    assert {node["address"]: node["role"] for node in view["nodes"]} == roles
    writers[0].create(shards=4, indexes=[{"column": "v", "type": "btree"}], freshness="1h")
    cluster.settle("t")
    assert sorted(set(writers[1].status()["owners"])) == addresses(writers)

    for turn, writer in enumerate(writers):
        model = dict.fromkeys(range(60), str(turn))
        writers[turn - 1].upsert(model)
        assert by_key(writer.dataset(version=writer.sync()).to_table()) == model
        assert len(writer.dataset(version=writer.optimize()).get_fragments()) == 1
        assert writer.status()["indexes"][0]["unindexed_rows"] == 0
        maintainer = writer.status()["maintainer"]
        cluster.leave(next(merger for merger in mergers if merger.address == maintainer))


def test_a_node_with_another_secret_cannot_write_to_the_others_shards(cluster):
    [honest] = cluster.join()
    honest.create(shards=2, freshness="1h")
    [stranger] = cluster.join(secret="another secret altogether")
    assert not stranger.post(ROWS).ok
    assert honest.status()["memtable_rows"] == 0
    assert cluster.secret not in honest.log + stranger.log + json.dumps(cluster.leases())
    cluster.leave(stranger)
    insist([honest], "POST", "tables/t/sync")
    assert honest.dataset().count_rows() < len(ROWS)


def test_writes_go_on_while_the_api_server_is_down(cluster, kubernetes):
    lease = 4
    cluster.config = f'[cluster]\nlease = "{lease}s"'
    first, _ = cluster.join(2)
    first.create(shards=4)
    first.create("log", key=[], shards=2)
    with Load(cluster.nodes).running() as load:
        kubernetes.stop()
        try:
            expired = time.monotonic() + 2 * lease
            while time.monotonic() < expired:
                load.advance()
            load.advance()
        finally:
            kubernetes.start()
        cluster.join()
        load.advance()
    load.check()


def test_partitions_spread_and_the_controls_of_a_source_reach_every_node(cluster, broker):
    topic = broker.topic(partitions=6)
    cluster.config = "[tables.t]\nshards = 3\n" + topic.source()
    a, b, c = cluster.join(3)

    def send(start):
        for partition in range(6):
            topic.send_ids(range(start + partition, start + 60, 6), partition=partition)

    def await_all(**wanted):
        eventually(lambda: all(wanted.items() <= node.source().items() for node in cluster.nodes))

    group = eventually(lambda: a.source()["group"])
    eventually(lambda: broker.shares(group) == [2, 2, 2])
    send(0)
    for node in cluster.nodes:
        node.drained(60)
    ok(a.control("pause"))
    await_all(state="paused")
    send(60)
    await_all(state="paused", lag=60)
    ok(b.control("reset", to="earliest"))
    await_all(lag=120)
    ok(c.control("resume"))
    await_all(state="running", lag=0)
    assert sorted(a.synced()["id"].to_pylist()) == sorted([*range(60), *range(120)])


def test_a_pause_that_a_resume_overtakes_is_a_conflict(cluster, broker, proxy):
    may_log = threading.Event()

    def hold_the_log(request):
        if request.is_conditional_put("/wal/"):
            may_log.wait(25)
        return request.forward()

    topic = broker.topic(partitions=2)
    topic.send_ids(range(10))
    cluster.config = topic.source()
    a, b = cluster.join(2, env=proxy.env)
    group = eventually(lambda: a.source()["group"])
    eventually(lambda: broker.shares(group) == [1, 1])
    a.drained(10)
    proxy.answer = hold_the_log
    for partition in range(2):
        topic.send_ids([10 + partition], partition=partition)
    eventually(lambda: all(node.source()["last_error"] for node in cluster.nodes))
    with ThreadPoolExecutor() as pool:
        pausing = pool.submit(a.control, "pause")
        eventually(lambda: b.source()["state"] == "paused")
        ok(b.control("resume"))
        may_log.set()
    assert "resumed" in error(pausing.result(), 409)["message"]
    a.drained(12)


def test_a_node_that_joins_leaves_a_paused_source_paused(cluster, broker):
    topic = broker.topic(partitions=2)
    topic.send_ids(range(10))
    cluster.config = topic.source()
    [first] = cluster.join()
    first.drained(10)
    ok(first.control("pause"))
    topic.send_ids(range(10, 20))

    [second] = cluster.join()
    eventually(lambda: second.source()["state"] != "starting")
    assert [node.source()["state"] for node in cluster.nodes] == ["paused", "paused"]
    eventually(lambda: second.source()["lag"] == 10)

    ok(second.control("resume"))
    group = eventually(lambda: first.source()["group"])
    eventually(lambda: broker.shares(group) == [1, 1])
    first.drained(20)
    assert sorted(first.synced()["id"].to_pylist()) == list(range(20))


def test_every_node_follows_a_source_that_is_added_changed_and_removed(cluster, broker):
    topic = broker.topic(partitions=6)
    a, b = cluster.join(2)

    def read(start):
        for partition in range(6):
            topic.send_ids(range(start + partition, start + 60, 6), partition=partition)
        for node in cluster.nodes:
            node.drained(start + 60)

    def assert_all_have(*definitions):
        for node in cluster.nodes:
            assert tuple(source["definition"] for source in node.sources()) == definitions

    ok(a.call("PUT", "sources/s", json=topic.definition()), 201)
    assert_all_have(topic.definition())
    group = eventually(lambda: a.source()["group"])
    eventually(lambda: broker.shares(group) == [3, 3])
    read(0)

    changed = topic.definition(metadata=["partition"])
    ok(b.call("PUT", "sources/s", json=changed))
    assert_all_have(changed)
    [late] = cluster.join()
    assert_all_have(changed)
    eventually(lambda: broker.shares(group) == [2, 2, 2])
    read(60)

    ok(late.call("DELETE", "sources/s"))
    assert_all_have()
    topic.send_ids([120])
    eventually(lambda: broker.shares(group) == [])
    rows = a.synced().sort_by("id")
    assert rows["id"].to_pylist() == list(range(120))
    assert rows["kafka_partition"].to_pylist() == [None] * 60 + [n % 6 for n in range(60)]


BAD_SETTINGS = {
    "no_secret": ({"MEMWAL_CLUSTER_SECRET": None}, None, "MEMWAL_CLUSTER_SECRET"),
    "short_secret": ({"MEMWAL_CLUSTER_SECRET": "short"}, None, "16"),
    "short_lease": ({}, '[cluster]\nlease = "1s"', "lease"),
    "misspelt_key": ({}, '[cluster]\nleese = "5s"', "did you mean `lease`?"),
    "missing_kubeconfig": ({"MEMWAL_KUBECONFIG": "no-such-file"}, None, "no-such-file"),
    "no_kubeconfig": ({"MEMWAL_KUBECONFIG": None}, None, "--kubeconfig"),
}


@pytest.fixture
def settings(cluster):
    return {
        "MEMWAL_CLUSTER": cluster.name,
        "MEMWAL_CLUSTER_SECRET": cluster.secret,
        "MEMWAL_KUBECONFIG": cluster.kubeconfig,
        # Wherever the tests run, the node is in no pod and has no default cluster but this one.
        "KUBERNETES_SERVICE_HOST": None,
        "KUBECONFIG": cluster.kubeconfig,
    }


@pytest.mark.parametrize("name", BAD_SETTINGS)
def test_a_bad_setting_is_explained(new_server, settings, name):
    env, config, advice = BAD_SETTINGS[name]
    node = new_server(env=settings | env, config=config)
    assert node.run(30) == 1
    assert advice in node.log.partition("error: ")[2], node.log


def test_a_node_that_may_not_hold_a_lease_says_so(new_server, settings, kubernetes):
    kubernetes.kubectl("create", "serviceaccount", "powerless")
    kubeconfig = kubernetes.kubeconfig("powerless", "default")
    node = new_server("--kubeconfig", kubeconfig, env=settings)
    assert node.run(30) == 1
    assert "leases" in node.log.partition("error: ")[2].lower(), node.log
