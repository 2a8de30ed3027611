"""Tags, branches and restores, with pylance as the other program."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from lancedb.index import BTree

from support.server import by_key, columns, ok
from support.tables import mem_wal_traces
from support.twins import assert_refused, connect, contents, merge, twins_fixture, with_key
from support.waiting import eventually

twins = twins_fixture()


def rows(keys, age):
    return with_key(id=keys, v=[f"age{age}" for _ in keys])


def put(server, path, **source):
    return server.call("PUT", f"tables/t/{path}", json=source or None)


def restore(server, **source):
    return server.call("POST", "tables/t/restore", json=source)


def read(server, **when):
    return {row["id"]: row["v"] for row in server.lookup(range(10), **when)}


def test_tags_and_a_restore_match_a_local_table(twins):
    def history(table):
        version = table.version
        table.tags.create("first", version)
        table.tags.create("moved", 1)
        table.tags.update("moved", version)
        table.delete("id < 30")
        table.add_columns({"twice": "id * 2"})
        table.drop_index("v_idx")
        table.tags.delete("first")
        assert table.tags.get_version("moved") == version
        table.checkout("moved")
        tagged = contents(table)
        table.restore()
        assert table.version > version
        merge(table).execute(rows([1, 99], 3))
        indexes = [each.name for each in table.list_indices()]
        return list(table.tags.list()), tagged, contents(table), indexes

    remote, local = twins.layered(rows, {"v": BTree()})
    assert history(remote) == history(local)


def test_a_branch_matches_a_local_one(twins):
    def history(table):
        table.branches.create("side")
        table.branches.checkout("side").add(rows([99], 3))
        table.delete("id < 30")
        seen = list(table.branches.list()), contents(table.branches.checkout("side"))
        table.branches.delete("side")
        return seen, list(table.branches.list()), contents(table)

    remote, local = twins.layered(rows)
    assert history(remote) == history(local)


def test_pylance_reads_our_tags_and_branches(serve):
    server = serve("--gc-grace", "0s")
    server.create(freshness="1h", retain="0s", shards=2)
    server.upsert({1: "tagged", 2: "tagged"})
    version = ok(put(server, "tags/release"))["version"]
    server.upsert({1: "branched"})
    ok(put(server, "branches/side"))
    assert ok(put(server, "branches/old", tag="release")) == {"version": version}
    connect(server).open_table("t").branches.checkout("side").add([{"id": 3, "v": "added"}])
    server.delete([1, 2])
    server.optimize()
    server.crash_and_restart()
    server.optimize()

    dataset, tagged = server.dataset(), {1: "tagged", 2: "tagged"}
    side = {1: "branched", 2: "tagged", 3: "added"}
    assert dataset.tags.get_version("release") == version
    assert by_key(server.dataset(version="release").to_table()) == tagged
    assert by_key(dataset.checkout_version(("old", None)).to_table()) == tagged
    assert by_key(dataset.checkout_version(("side", None)).to_table()) == side
    assert (read(server, tag="release"), read(server, branch="side")) == (tagged, side)
    assert server.sql('SELECT count(*) AS n FROM "t@release"') == [{"n": 2}]
    for path in ("branches/side", "branches/old", "tags/release"):
        ok(server.call("DELETE", f"tables/t/{path}"))
    assert (dataset.tags.list(), dataset.branches.list(), server.rows()) == ({}, {}, {})


def test_we_read_pylances_tags_and_branches(server):
    server.create()
    server.upsert({1: "a"})
    version = server.sync()
    server.dataset().tags.create("theirs", version)
    server.dataset().create_branch("side", version).update({"v": "'b'"})
    server.upsert({1: "c"})
    assert ok(server.call("GET", "tables/t/tags")) == {"tags": {"theirs": {"version": version}}}
    listed = ok(server.call("GET", "tables/t/branches"))
    assert listed == {"branches": {"side": {"version": version}}}
    assert (read(server, tag="theirs"), read(server, branch="side")) == ({1: "a"}, {1: "b"})
    ok(restore(server, tag="theirs"))
    assert server.rows() == {1: "a"}


@pytest.mark.parametrize(
    "options",
    [{"shards": 3}, {"mem_wal_index": True}, {"stable_row_ids": True}, {"key": []}],
    ids=str,
)
def test_a_restore_drops_later_writes_for_good_and_can_be_undone(server, options):
    server.create(freshness="1h", **options)
    server.upsert({1: "a", 2: "a"})
    old, traces = server.sync(), mem_wal_traces(server.dataset())
    server.upsert({3: "merged"})
    later = server.sync()
    server.upsert({4: "logged"})
    version = ok(restore(server, version=old))["version"]
    assert by_key(server.dataset(version=version).to_table()) == {1: "a", 2: "a"}
    server.upsert({5: "after"})
    server.crash_and_restart()
    assert server.rows() == {1: "a", 2: "a", 5: "after"}
    assert mem_wal_traces(server.dataset()) == traces
    ok(restore(server, version=later))
    server.crash_and_restart()
    server.optimize()
    assert server.rows() == {1: "a", 2: "a", 3: "merged"}
    server.check()


@pytest.mark.parametrize("is_published", [False, True])
def test_a_restore_keeps_the_mem_wal_index_setting_through_a_crash(server, is_published):
    server.create(mem_wal_index=not is_published)
    server.upsert({1: "a"})
    old = server.sync()
    ok(server.define(mem_wal_index=is_published))
    version = ok(restore(server, version=old))["version"]
    server.kill()
    while "memwal.wants_mem_wal_index" not in server.dataset(version=version).config():
        version -= 1
    # What a crash right after the restore's own commit leaves.
    versions = server.path() / "_versions"
    for manifest in versions.glob("*.manifest"):
        if 2**64 - 1 - int(manifest.stem) > version:
            manifest.unlink()
    (versions / "latest_version_hint.json").unlink()
    assert bool(mem_wal_traces(server.dataset())) != is_published
    assert server.start().definition()["mem_wal_index"] == is_published
    assert mem_wal_traces(server.dataset()) == ({"index", "marker"} if is_published else set())
    assert server.rows() == {1: "a"}


def test_a_restore_under_writes_refuses_none_and_keeps_all_that_follow_it(server):
    server.create(shards=3, freshness="50ms")
    server.upsert({-1: "old"})
    old, done, written = server.sync(), threading.Event(), [[], [], []]
    server.delete([-1])

    def write(client):
        while not done.is_set():
            key = 3 * len(written[client]) + client
            server.upsert({key: "new"})
            written[client].append(key)

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, client) for client in range(3)]
        try:
            eventually(lambda: all(len(keys) > 10 for keys in written), 20)
            before = [len(keys) for keys in written]
            ok(restore(server, version=old))
            after = [len(keys) for keys in written]
            eventually(lambda: min(map(len, written)) > max(after) + 5, 20)
        finally:
            done.set()
            for writer in writers:
                writer.result()
    server.crash_and_restart()
    found = server.rows()
    assert found[-1] == "old"
    for keys, low, high in zip(written, before, after, strict=True):
        lost = sum(key not in found for key in keys)
        assert low <= lost <= high + 1
        assert found.keys() >= set(keys[lost:])
    server.check()


def test_a_restore_goes_back_before_a_late_key_and_forward_again(server):
    table = connect(server).create_table("t", [{"id": 1, "v": "a"}, {"id": 1, "v": "b"}])
    table.delete("v = 'b'")
    keyed = merge(table).execute([{"id": 2, "v": "c"}]).version
    ok(restore(server, version=1))
    server.upsert({1: "appended"})
    server.crash_and_restart()
    assert server.definition()["key"] == []
    assert sorted(server.synced()["v"].to_pylist()) == ["a", "appended", "b"]
    ok(restore(server, version=keyed))
    server.upsert({1: "replaced"})
    assert server.rows() == {1: "replaced", 2: "c"}
    server.check()


def test_a_restore_forgets_later_sequences(server):
    server.create(columns=columns(id="int64", v="string", n="int64"), sequence="n")
    server.write([{"id": key, "n": 1, "v": "a"} for key in (1, 2)])
    old = server.sync()
    server.write({"id": 1, "n": 9, "v": "b"})
    server.write({"id": 2, "n": 9}, op="delete")
    ok(restore(server, version=old))
    assert server.write([{"id": key, "n": 2, "v": "c"} for key in (1, 2)])["stale"] == 0
    assert server.rows() == {1: "c", 2: "c"}


def test_a_bad_name_or_version_is_explained(server):
    server.create()
    server.upsert({1: "a"})
    ok(put(server, "branches/side"))
    assert_refused(
        [
            (restore(server), "`version` or the `tag`"),
            (restore(server, version=1, tag="x"), "`version` or the `tag`"),
            (restore(server, branch="side"), "branch"),
            (put(server, "tags/a b"), "(?i)character|name"),
            (put(server, "branches/a..b"), r"\.\."),
            (put(server, "branches/main"), "main"),
        ]
    )
    assert_refused(
        [
            (restore(server, version=999), "999"),
            (restore(server, tag="absent"), "absent"),
            (put(server, "tags/new", version=999), "999"),
            (server.call("DELETE", "tables/t/tags/absent"), "absent"),
            (server.call("DELETE", "tables/t/branches/absent"), "absent"),
            (server.call("GET", "tables/t/rows/1", params={"tag": "absent"}), "absent"),
            (server.call("GET", "tables/t/rows/1", params={"branch": "absent"}), "absent"),
        ],
        404,
    )
    assert_refused([(put(server, "branches/side"), "side")], 409)
    assert server.rows() == {1: "a"}


def test_the_commands_tag_branch_and_restore(server):
    def run(*arguments):
        result = server.command(*arguments, "--format", "json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    server.create()
    server.upsert({1: "a"})
    place = run("tag", "t", "good")
    server.upsert({1: "b"})
    later = run("tag", "t", "later")["version"]
    run("tag", "t", "later", "--delete")
    run("branch", "t", "side", "--tag", "good")
    assert run("tag", "t") == {"tags": {"good": place}}
    assert run("branch", "t") == {"branches": {"side": place}}
    run("restore", "t", "--tag", "good")
    assert server.rows() == {1: "a"}
    run("restore", "t", "--version", str(later))
    assert server.rows() == {1: "b"}
    result = server.command("restore", "t")
    assert result.returncode == 2 and "--version" in result.stderr
