"""Nothing unneeded stays, and nothing needed is deleted."""

import contextlib
import os
import random
import threading
import time

import lance
import pyarrow as pa
import pytest
import requests

from support.pausing import frozen
from support.server import by_key, error, ok
from support.tables import stray_files
from support.waiting import eventually

NO_GRACE = ("--gc-grace", "0s")


def churn(server, rounds=6):
    for value in range(rounds):
        server.upsert({0: "kept"} if value == 0 else {1: str(value), 2: str(value)})
        server.sync()
    return {0: "kept", 1: str(rounds - 1), 2: str(rounds - 1)}


def shard_garbage(server):
    entries = server.path().glob("_mem_wal/*/wal/*")
    rows = [entry for entry in entries if b"fence_sentinel" not in entry.read_bytes()]
    return rows + list(server.path().glob("_mem_wal/*/*_gen_*"))


def optimize_in_background(server):
    def call():
        try:
            server.call("POST", "tables/t/optimize")
        except requests.ConnectionError:
            return

    thread = threading.Thread(target=call)
    thread.start()
    return thread


def test_optimize_leaves_only_fences_and_the_latest_version(serve):
    server = serve(*NO_GRACE)
    server.create(retain="0s")
    server.crash_and_restart()
    expected = churn(server)
    server.optimize()
    assert shard_garbage(server) == []
    assert len(list(server.path().glob("_mem_wal/*/wal/*"))) == 2
    assert len(list(server.path().glob("_mem_wal/*/manifest/*.binpb"))) == 5
    assert stray_files(server.dataset(), server.path()) == []
    server.crash_and_restart()
    assert server.rows() == expected


def test_garbage_goes_unasked_but_not_within_the_grace_period(serve):
    server = serve("--gc-grace", "1h")
    server.create(retain="0s", freshness="1s")
    expected = churn(server)
    server.optimize()
    assert len(shard_garbage(server)) == 12
    assert server.dataset().versions()[0]["version"] == 1
    server.kill()
    server = serve("--gc-grace", "2s")
    eventually(lambda: not shard_garbage(server) and len(server.dataset().version_refs()) == 1)
    assert server.rows() == expected


def test_retain_tags_and_branches_keep_their_versions(serve):
    server = serve(*NO_GRACE)
    server.create()
    server.upsert({7: "tagged"})
    server.dataset().tags.create("release", server.sync())
    server.upsert({7: "branched"})
    server.dataset().create_branch("side", server.sync())
    server.delete([7])
    churn(server)
    server.optimize()
    assert server.dataset().versions()[0]["version"] == 1
    ok(server.define(retain="0s"))
    for _ in range(2):
        server.crash_and_restart()
        server.optimize()
    assert len(server.dataset().versions()) <= 3
    assert by_key(server.dataset(version="release").to_table()) == {7: "tagged"}
    assert by_key(server.dataset().checkout_version(("side", None)).to_table()) == {7: "branched"}


def test_another_programs_unfinished_commit_is_safe(serve):
    server = serve(*NO_GRACE)
    server.create(retain="0s")
    rows = pa.table({"id": [9], "v": ["theirs"]}, schema=server.dataset().schema)
    fragments = lance.fragment.write_fragments(rows, server.path())
    server.crash_and_restart()
    expected = churn(server)
    version = server.optimize()
    lance.LanceDataset.commit(server.path(), lance.LanceOperation.Append(fragments), version)
    assert server.rows() == expected | {9: "theirs"}


@pytest.mark.parametrize("work", ["flush", "sidecar", "merge", "compaction", "index"])
def test_what_a_crash_leaves_is_collected(serve, disk, work):
    server = serve(*NO_GRACE, env=disk.env)
    server.create(retain="0s", mem_wal_index=work == "sidecar")
    expected = churn(server, 2) | {1: "last"}
    if work == "index":
        server.optimize()
        ok(server.define(indexes=[{"column": "v", "type": "btree"}]))
    server.upsert({1: "last"})
    if work in ("compaction", "index"):
        server.sync()
    places = {"flush": ".lance#", "sidecar": "page_data", "index": "page_data"}
    place = places.get(work, "t.lance/_transactions/")
    with disk.during("stall", place):
        thread = optimize_in_background(server)
        eventually(lambda: [path for path in server.path().rglob("*#*") if place in str(path)])
        server.kill()
        thread.join()
    server.start().optimize()
    assert stray_files(server.dataset(), server.path()) == []
    assert shard_garbage(server) + list(server.path().rglob("*#*")) == []
    assert server.rows() == expected


@pytest.mark.parametrize("work", ["merge", "compaction"])
def test_paused_work_whose_files_were_collected_never_lands(serve, disk, work):
    old = serve(env=disk.env)
    old.create(retain="0s")
    expected = churn(old, 3) | {1: "last"}
    old.upsert({1: "last"})
    if work == "compaction":
        old.sync()
    with disk.during("stall", "t.lance/_transactions/"):
        thread = optimize_in_background(old)
        eventually(lambda: list(old.path().glob("_transactions/*#*")))
        old.suspend()
    new = serve(*NO_GRACE)
    new.optimize()
    old.wake()
    thread.join()
    assert new.rows() == expected
    new.dataset().validate()


def create_again(writer):
    ok(writer.call("DELETE", "tables/t"))
    writer.create()
    writer.upsert({1: "new"})


def add_versions(server, count):
    dataset = server.dataset()
    for number in range(count):
        dataset.update_config({"number": str(number)})


def versions_of(server):
    return {each["version"] for each in server.dataset().versions()}


def assert_new_table_is_whole(writer, versions):
    """The merger answers `optimize` only after the work that it was paused in."""
    writer.optimize()
    writer.crash_and_restart()
    writer.upsert({2: "new"})
    assert writer.rows() == {1: "new", 2: "new"}
    assert versions <= versions_of(writer)
    writer.dataset().validate()
    writer.check()


def test_a_merge_that_was_paused_over_a_drop_leaves_the_new_table_alone(serve, disk):
    writer, merger = serve("--role", "writer"), serve("--role", "merger", env=disk.env)
    writer.create(freshness="200ms")
    churn(writer, 3)
    writer.optimize()
    files = set(writer.path().glob("data/*.lance"))
    with contextlib.ExitStack() as pause:
        with disk.during("stall", "t.lance/data"):
            # A file this large is linked into place, so the merge stalls with only its commit left.
            writer.upsert({9: random.Random(0).randbytes(400_000).hex()})
            eventually(lambda: set(writer.path().glob("data/*.lance")) - files)
            pause.enter_context(frozen(merger))
        create_again(writer)
        versions = versions_of(writer)
    assert_new_table_is_whole(writer, versions)


def test_a_collection_that_was_paused_over_a_drop_leaves_the_new_table_alone(serve, new_server):
    writer = serve("--role", "writer")
    writer.create(retain="0s")
    add_versions(writer, 200)
    manifests = writer.path() / "_versions"
    count = len(os.listdir(manifests))
    merger = new_server("--role", "merger", *NO_GRACE).launch()
    # Deleting them all takes only milliseconds, so this does not sleep between its looks.
    deadline = time.monotonic() + 60
    while len(os.listdir(manifests)) >= count:
        assert time.monotonic() < deadline
    with frozen(merger):
        create_again(writer)
        # Whichever manifests the merger deletes next, the new table may have them.
        add_versions(writer, 200)
        versions = versions_of(writer)
    assert_new_table_is_whole(writer, versions)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("undone", [False, True])
def test_a_restore_stops_the_table_until_it_is_resumed(server, restart, undone):
    server.create()
    server.upsert({1: "early"})
    early = server.sync()
    server.upsert({1: "late", 2: "late"})
    late = server.sync()
    server.dataset(version=early).restore()
    if restart:
        server.crash_and_restart()
    error(server.call("POST", "tables/t/sync"), 503)
    assert "POST /api/v1/tables/t/resume" in error(server.post([{"id": 3}]), 503)["message"]
    if undone:
        server.dataset(version=late).restore()
    ok(server.call("POST", "tables/t/resume"))
    server.upsert({3: "new"})
    server.crash_and_restart()
    assert server.rows() == ({1: "late", 2: "late"} if undone else {1: "early"}) | {3: "new"}


def test_a_sweep_after_a_start_reads_only_recent_versions(server):
    server.create(retain="forever", freshness="1h")
    server.upsert({1: "first"})
    first = server.sync()
    server.upsert({1: "second"})
    server.sync()
    dataset = server.dataset()
    for number in range(1100):
        dataset.update_config({"number": str(number)})
    server.crash_and_restart()
    server.optimize()
    server.kill()

    # These names count down. A sweep that read this version would fail.
    (server.path() / "_versions" / f"{2**64 - 1 - 50}.manifest").write_bytes(b"unreadable")
    orphan = server.path() / "data" / f"{'0' * 32}-{dataset.version}-memwal.lance"
    orphan.write_bytes(b"left by a crash")
    server.start()
    server.optimize()
    assert not orphan.exists()

    # A backup can bring an old write intent back, for a file that only old versions have.
    server.kill()
    (server.path() / "_versions" / f"{2**64 - 1 - 50}.manifest").unlink()
    [fragment] = server.dataset(version=first).get_fragments()
    (server.path() / "_memwal_claims").mkdir(exist_ok=True)
    (server.path() / "_memwal_claims" / f"data+{fragment.metadata.files[0].path}").touch()
    server.start()
    server.optimize()
    assert server.lookup([1], version=first) == [{"id": 1, "v": "first"}]


def test_the_state_of_a_past_sharding_epoch_goes_with_its_last_version(serve):
    server = serve(*NO_GRACE)
    server.create(retain="0s")

    def write_and_reshard(shards):
        server.write({"id": shards, "v": "a"}, headers={"idempotency-key": str(shards)})
        ok(server.define(shards=shards))

    def epochs():
        server.optimize()
        return {file.parent.name for file in server.path().glob("_mem_wal/*/state/*/*.state")}

    assert server.call("PUT", "tables/t/tags/first", json={}).ok
    for shards in (2, 3, 1, 2):
        write_and_reshard(shards)
    # That of the tag, and what was carried over into the present one.
    assert len(epochs()) == 2
    assert server.call("DELETE", "tables/t/tags/first").ok
    assert len(epochs()) == 1
    server.crash_and_restart()
    repeat = server.post({"id": 3, "v": "other"}, headers={"idempotency-key": "3"})
    assert repeat.status_code == 422
