"""Lance's own MemWAL readers and writer agree with memwal about what is on disk."""

import subprocess
import sys
import textwrap

import lance
import pyarrow as pa
import pytest
from lance.mem_wal import LsmPointLookupPlanner, LsmScanner, ShardSnapshot

from support.server import by_key, ok, shard_id
from support.tables import mem_wal_traces
from support.waiting import eventually


def snapshot(server, bucket):
    directories = (server.path() / "_mem_wal" / shard_id(bucket)).glob("*_gen_*")
    numbered = sorted((int(path.name.rsplit("_", 1)[1]), path.name) for path in directories)
    shard = ShardSnapshot(shard_id(bucket)).with_spec_id(1)
    for number, name in numbered:
        shard = shard.with_sstable(number, name)
    return shard.with_current_generation(numbered[-1][0] + 1)


def test_the_index_and_the_key_are_published_on_request(server):
    server.create(mem_wal_index=True)
    server.upsert({1: "a"})
    server.crash_and_restart()
    server.optimize()
    assert server.definition()["mem_wal_index"] is True
    assert mem_wal_traces(server.dataset()) == {"index", "marker"}


def test_a_table_that_is_taken_on_keeps_its_index(server):
    key = pa.field("id", pa.int64(), False, {"lance-schema:unenforced-primary-key": "true"})
    rows = pa.table({"id": [1], "v": ["theirs"]}, pa.schema([key, ("v", pa.string())]))
    lance.write_dataset(rows, server.path()).initialize_mem_wal(unsharded=True)
    assert ok(server.define(key=["id"]), 201)["definition"]["mem_wal_index"] is True
    server.upsert({2: "ours"})
    server.crash_and_restart()
    assert server.rows() == {1: "theirs", 2: "ours"}
    assert mem_wal_traces(server.dataset()) == {"index", "marker"}


def test_lances_scanner_reads_our_generations(server):
    empty = server.create(shards=2, mem_wal_index=True)["status"]["version"]
    server.upsert(dict.fromkeys(range(10), "first"))
    server.upsert({0: "superseded in its generation"})
    server.upsert({0: "first"})
    server.sync()
    server.upsert({1: "second", 2: "second"})
    server.delete([3, 4])
    expected = server.rows()
    assert expected == {
        n: "second" if n in (1, 2) else "first" for n in range(10) if n not in (3, 4)
    }

    base, shards = server.dataset(version=empty), [snapshot(server, 0), snapshot(server, 1)]
    assert base.count_rows() == 0
    assert by_key(LsmScanner.from_snapshots(base, shards).to_table()) == expected
    found = LsmPointLookupPlanner(base, shards).plan_lookup(pa.array([2])).to_table()
    assert found["v"].to_pylist() == ["second"]


def test_a_merged_generation_is_unlisted_long_before_it_is_deleted(serve):
    """Lance's LSM readers would let a listed generation hide newer rows of the base table."""
    server = serve("--gc-grace", "1h")
    server.create(mem_wal_index=True, freshness="1h")
    server.upsert({1: "a"})
    server.sync()
    shard = server.path() / "_mem_wal" / shard_id(0)
    [generation] = shard.glob("*_gen_*")

    def listed_in_each_manifest():
        # A manifest's name is its version in binary, lowest bit first.
        manifests = sorted(shard.glob("manifest/*.binpb"), key=lambda path: path.stem[::-1])
        return [generation.name.encode() in path.read_bytes() for path in manifests]

    eventually(lambda: listed_in_each_manifest()[-2:] == [True, False])
    assert generation.exists()


def test_lances_writer_replays_our_log(server):
    server.create(freshness="1h", mem_wal_index=True)
    server.upsert({1: "a", 2: "b", 3: "c"})
    server.upsert({2: "newer"})
    server.delete([3])
    server.kill()
    assert server.dataset().count_rows() == 0
    with server.dataset().mem_wal_writer(shard_id(0)) as writer:
        assert by_key(writer.lsm_scanner().to_table()) == {1: "a", 2: "newer"}
    assert server.start().rows() == {1: "a", 2: "newer"}


@pytest.mark.parametrize("shard", [shard_id(0), "0f0e0d0c-0b0a-4908-8706-050403020100"])
def test_we_merge_and_replay_what_lances_writer_left(server, shard):
    server.create(mem_wal_index=True)
    server.upsert({1: "ours", 2: "ours", 3: "ours"})
    assert server.terminate() == 0
    # The first writer flushes a generation. The second dies with its rows only in the log.
    script = f"""
        import os, lance, pyarrow as pa
        dataset = lance.dataset({str(server.path())!r})
        rows = lambda ids, v: pa.table({{"id": ids, "v": [v] * len(ids)}}, schema=dataset.schema)
        with dataset.mem_wal_writer({shard!r}, durable_write=True) as writer:
            writer.put(rows([2, 4, 5], "flushed"))
        writer = dataset.mem_wal_writer({shard!r}, durable_write=True)
        writer.put(rows([5, 6], "logged"))
        writer.delete(rows([3], "").select(["id"]))
        os._exit(0)
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)
    expected = {1: "ours", 2: "flushed", 4: "flushed", 5: "logged", 6: "logged"}
    assert server.start().rows() == expected
