"""Any node takes any request, and every node sees what it did."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from support.cluster import Cluster
from support.retrying import Load
from support.server import by_key, columns, error, ok, servers
from support.tables import COLUMNS, INDEXES, check_indexes, indexed_rows, vector_of
from support.waiting import eventually

# These reach every shard, so each node is asked for rows that it does not own.
KEYS = range(30)
UNMERGED = {"shards": 3, "freshness": "1h"}


@pytest.fixture(scope="module")
def trio(s3, kubernetes, kubeconfig, tmp_path_factory):
    with servers(s3.location(), tmp_path_factory.mktemp("trio")) as new_server:
        yield Cluster(new_server, kubernetes, kubeconfig).join(3)


@pytest.fixture
def nodes(trio):
    yield trio
    print(*(node.log[-1500:] for node in trio), sep="\n")
    for table in ("t", "log"):
        assert trio[0].call("DELETE", f"tables/{table}").status_code in (200, 404)


def assert_all_read(nodes, rows):
    for node in nodes:
        assert node.lookup(KEYS) == rows
        assert node.sql("SELECT * FROM t ORDER BY id") == rows


def test_a_write_is_read_at_once_on_every_node(nodes):
    nodes[0].create(**UNMERGED)
    nodes[1].create("log", key=[], **UNMERGED)
    for turn, writer in enumerate(nodes * 2, 1):
        writer.upsert(dict.fromkeys(KEYS, str(turn)))
        assert_all_read(nodes, [{"id": key, "v": str(turn)} for key in KEYS])
        writer.upsert({turn: "appended"}, "log")
        for node in nodes:
            assert node.sql("SELECT count(*) AS n FROM log") == [{"n": turn}]
            assert ok(node.call("GET", f"tables/t/rows/{turn}"))["v"] == str(turn)
        if turn == 3:
            writer.sync()
            writer.sync("log")


def test_a_search_finds_unmerged_rows_on_every_node(nodes):
    nodes[0].create(columns=COLUMNS, indexes=INDEXES[2:], **UNMERGED)
    nodes[0].write(indexed_rows(dict.fromkeys(KEYS, 1)))
    nodes[0].optimize()
    nodes[1].write(indexed_rows(dict.fromkeys(KEYS[10:], 2)))
    for node in nodes:
        for word, keys in [("word1", KEYS[:10]), ("word2", KEYS[10:])]:
            assert sorted(row["id"] for row in node.search(text=word, k=99)) == list(keys)
        [nearest] = node.search(vector=vector_of(20, 2).tolist(), k=1)
        assert (nearest["id"], nearest["v"]) == (20, 2)


@pytest.mark.parametrize("key", [[], ["id"]], ids=["append", "keyed"])
def test_an_idempotency_key_holds_across_nodes(nodes, key):
    nodes[0].create(key=key, **UNMERGED)
    rows, once = [{"id": n, "v": "old"} for n in KEYS], {"idempotency-key": "k"}
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda node: node.write(rows, headers=once), nodes))
    assert [reply["accepted"] for reply in replies] == [len(KEYS)] * 3
    expected = dict.fromkeys(KEYS, "new" if key else "old")
    if key:
        nodes[1].upsert(expected)
    for node in nodes:
        assert node.write(rows, headers=once)["accepted"] == len(KEYS)
        for other in (rows[1:], [{"id": -1, "v": "another"}]):
            assert error(node.post(other, headers=once), 422)["code"] == "idempotency_key_reused"
    assert nodes[2].rows() == expected


def test_patches_sequences_and_deletes_are_resolved_by_the_owner(nodes):
    a, b, c = nodes
    a.create(columns=columns(id="int64", n="int64", v="string"), sequence="n", **UNMERGED)
    a.write([{"id": key, "n": 5, "v": "kept"} for key in KEYS])
    b.write([{"id": key, "n": 6} for key in KEYS], op="patch")
    reply = c.write([{"id": key, "n": 5, "v": "late"} for key in KEYS])
    assert (reply["accepted"], reply["stale"]) == (0, len(KEYS))
    c.write([{"id": key, "n": 9} for key in KEYS[10:]], op="delete")
    assert a.write([{"id": key, "n": 8, "v": "late"} for key in KEYS[10:]])["stale"] == 20
    for key, node in enumerate(nodes):
        ok(node.call("DELETE", f"tables/t/rows/{key}"))
    assert_all_read(nodes, [{"id": key, "n": 6, "v": "kept"} for key in range(3, 10)])
    assert b.rows() == dict.fromkeys(range(3, 10), "kept")


def test_a_column_that_one_node_adds_is_there_on_the_others(nodes):
    nodes[0].create(**UNMERGED)
    row = {"v": None}
    for name, node in zip("xyz", nodes, strict=True):
        node.write([{"id": key, name: name} for key in KEYS], op="patch")
        row[name] = name
        assert_all_read(nodes, [{"id": key} | row for key in KEYS])
        assert [list(each.types()) for each in nodes] == [["id", *row]] * 3
    assert nodes[1].synced().sort_by("id").to_pylist() == [{"id": key} | row for key in KEYS]


def test_a_table_is_changed_through_each_node_in_turn_under_writes(nodes):
    a, b, c = nodes
    a.create(columns=columns(id="int64", v="string", n="int8"), shards=3, freshness="2s")
    a.create("log", key=[], shards=2, freshness="2s")
    load, quiet = Load(nodes), range(-30, 0)
    load.upsert(quiet)
    with load.running():
        for change in (
            lambda: b.backfill([{"id": key, "n": key} for key in quiet]),
            lambda: c.column("PATCH", "n", name="m"),
            lambda: a.column("PATCH", "m", type="int64"),
            lambda: b.define(shards=5),
            lambda: c.define("log", shards=3),
            lambda: a.define(shards=2),
        ):
            ok(change())
            load.advance()
        for node in nodes:
            assert node.types() == {"id": "int64", "v": "string", "m": "int64"}
            assert [row["m"] for row in node.lookup(quiet)] == list(quiet)
        ok(b.column("DELETE", "m"))
        load.advance()
    assert [list(node.types()) for node in nodes] == [["id", "v"]] * 3
    load.check()


def test_a_table_is_dropped_and_created_again_through_other_nodes_under_writes(nodes):
    a, b, c = nodes
    a.create(**UNMERGED)
    acknowledged, done = [], threading.Event()

    def write():
        for key in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            response = nodes[key % 3].post({"id": key, "v": "a"})
            assert response.status_code in (200, 404, 503), response.text
            if response.ok:
                acknowledged.append(key)

    def after_more_writes():
        count = len(acknowledged)
        eventually(lambda: len(acknowledged) >= count + 10 or (writing.done() and writing.result()))
        return set(acknowledged)

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write)
        try:
            old = after_more_writes()
            ok(b.call("DELETE", "tables/t"))
            for node in nodes:
                error(node.post({"id": -1, "v": "a"}), 404)
            c.create(shards=4)
            # The next answer may still be to a request from before.
            first_new = len(acknowledged) + 1
            after_more_writes()
        finally:
            done.set()
    writing.result()
    found = set(a.rows())
    assert found & old == set()
    assert found >= set(acknowledged[first_new:])


def test_sync_and_optimize_work_on_every_node(nodes):
    nodes[0].create(columns=COLUMNS, indexes=INDEXES, **UNMERGED)
    model = {}
    for value, node in enumerate(nodes):
        rows = dict.fromkeys(range(value * 400, value * 400 + 600), value)
        nodes[value - 1].write(indexed_rows(rows))
        model |= rows
        assert by_key(node.dataset(version=node.sync()).to_table()) == model
        dataset = node.dataset(version=node.optimize())
        assert [fragment.physical_rows for fragment in dataset.get_fragments()] == [len(model)]
    assert [index["unindexed_rows"] for index in nodes[0].status()["indexes"]] == [0] * 4
    check_indexes(dataset, model)


@pytest.mark.parametrize("authorization", [None, "Bearer", "Bearer not-the-cluster-secret"])
def test_a_call_between_nodes_needs_the_secret(trio, authorization):
    headers = {"authorization": authorization}
    response = requests.post(f"{trio[0].url}/internal/call", json={}, headers=headers, timeout=60)
    assert response.status_code == 401


def test_a_node_refuses_reads_until_rows_that_it_cannot_hold_are_flushed(cluster):
    [owner] = cluster.join()
    cluster.config = 'memory = "32MiB"'
    [reader] = cluster.join()
    # The shard goes to either node, so try names until it goes to the one with room.
    for table in (f"t{number}" for number in range(20)):
        owner.create(table, shards=1, freshness="1h")
        cluster.settle(table)
        if owner.status(table)["owners"] == [owner.address]:
            break
    else:
        pytest.fail("every table went to the same node")
    keys, count = itertools.count(), f"SELECT count(*) AS n FROM {table}"

    def write(mebibytes):
        for _ in range(mebibytes):
            owner.upsert({next(keys): "x" * (64 << 10) for _ in range(16)}, table)

    # The reader has room for 8 MiB. In the second round, it needs back what it held in the first.
    for rows in (0, 160):
        write(6)
        assert reader.sql(count) == [{"n": rows + 96}]
        write(4)
        refused = reader.call("POST", "sql", json={"sql": count})
        assert "unflushed rows" in error(refused, 429)["message"]
        assert "retry-after" in refused.headers
        assert owner.sql(count) == [{"n": rows + 160}]
        owner.sync(table)
        assert reader.sql(count) == [{"n": rows + 160}]


def test_increments_through_every_node_all_count(nodes):
    nodes[0].create(columns=columns(id="int64", v="int64"), shards=3)
    nodes[0].upsert({1: 0})

    def count(client):
        body = {"set": {"v": "v + 1"}, "where": "id = 1"}
        for _ in range(100):
            assert ok(nodes[client % 3].call("POST", "tables/t/update", json=body))["updated"] == 1

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(count, range(16)))
    assert_all_read(nodes, [{"id": 1, "v": 1600}])


def test_a_replace_and_a_restore_through_any_node_are_seen_on_every_node(nodes):
    nodes[0].create(**UNMERGED)
    nodes[0].upsert(dict.fromkeys(KEYS, "tagged"))
    ok(nodes[1].call("PUT", "tables/t/tags/good"))
    for node, other in itertools.pairwise([*nodes, nodes[0]]):
        rows = [{"id": key, "v": "later"} for key in KEYS[:10]]
        assert other.write(rows, replace="v = 'tagged'")["deleted"] == 20
        assert_all_read(nodes, rows)
        ok(node.call("POST", "tables/t/restore", json={"tag": "good"}))
        assert_all_read(nodes, [{"id": key, "v": "tagged"} for key in KEYS])
    for turn, node in enumerate(nodes):
        node.upsert(dict.fromkeys(KEYS[turn::3], "after"))
    assert nodes[0].rows() == dict.fromkeys(KEYS, "after")
    nodes[0].check()


def test_every_shard_remembers_the_sequences_of_its_expired_rows(cluster):
    a, b = cluster.join(2)
    definition = {"sequence": "n", "expire": {"column": "at", "after": "1d"}, "freshness": "1s"}
    a.create(columns=columns(id="int64", n="int64", at="timestamp"), shards=8, **definition)
    cluster.settle("t")
    a.write([{"id": key, "n": 5, "at": "2020-01-01T00:00:00Z"} for key in range(50)])
    a.sync()
    eventually(lambda: b.dataset().count_rows() == 0)
    assert b.write([{"id": key, "n": 4} for key in range(50)])["stale"] == 50
