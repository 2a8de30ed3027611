"""Arrow posts until merged, beside Lance's own ShardWriter followed by merge_insert."""

import uuid
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

import workload
from harness import compare, copy_table, native, serve, timed, upsert, write_posts

EXISTING = CHANGES = 2_000_000
POST_ROWS = 10_000


def run(directory: Path) -> None:
    workload.write_table(directory / "start", EXISTING)
    changes = workload.changes(EXISTING, CHANGES, np.random.default_rng(1))
    batches = write_posts(directory / "posts", changes, POST_ROWS)

    def memwal(place: Path) -> float:
        path = copy_table(directory / "start", place)
        with serve(place) as server:
            server.call("PUT", json={"key": ["id"]})
            seconds = native("post", server.table_url, directory / "posts")
        workload.check(path, EXISTING, changes)
        return seconds

    def peer(place: Path) -> float:
        path = copy_table(directory / "start", place)
        lance.dataset(path).initialize_mem_wal(unsharded=True)
        seconds = timed(lambda: shard_writer_then_merge_insert(path, batches))
        workload.check(path, EXISTING, changes)
        return seconds

    seconds = compare(directory, {"memwal": memwal, "peer": peer}, CHANGES, rounds=5)
    print(f"  memwal is {seconds['peer'] / seconds['memwal']:.2f} times the peer (target: 1.5)")


def shard_writer_then_merge_insert(path: Path, batches: list[pa.RecordBatch]) -> None:
    dataset = lance.dataset(path)
    options = {"durable_write": True, "max_wal_flush_interval_ms": 1, "max_memtable_rows": 500_000}
    with dataset.mem_wal_writer(str(uuid.uuid4()), **options) as writer:
        for batch in batches:
            writer.put(batch)
    generations = path.glob("_mem_wal/*/*_gen_*")
    for generation in sorted(generations, key=lambda each: int(each.name.rsplit("_", 1)[1])):
        rows = lance.dataset(generation).to_table(columns=workload.SCHEMA.names)
        upsert(dataset, rows.cast(workload.SCHEMA))
