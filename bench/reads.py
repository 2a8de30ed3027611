"""Reads with a tenth of the keys overwritten and not yet merged, beside pylance's LSM readers."""

import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute
import requests
from lance.mem_wal import LsmPointLookupPlanner, LsmScanner, LsmVectorSearchPlanner, ShardSnapshot

import workload
from harness import Server, copy_table, native, serve, timed

ROWS, VECTOR_ROWS, DIMENSIONS = 1_000_000, 100_000, 64
CONDITION = "amount > 0.9"
AGGREGATE = f"SELECT count(*) AS n, sum(amount) AS total, max(at) AS last FROM t WHERE {CONDITION}"


def peer_with(path: Path, changes: pa.Table) -> tuple[Any, list[ShardSnapshot]]:
    """Lance's readers take generations, so its writer flushes the changes as one."""
    dataset, shard = lance.dataset(path), str(uuid.uuid4())
    dataset.initialize_mem_wal(unsharded=True)
    with dataset.mem_wal_writer(shard, max_memtable_rows=len(changes) * 2) as writer:
        writer.put(changes)
    [generation] = path.glob("_mem_wal/*/*_gen_*")
    snapshot = ShardSnapshot(shard).with_current_generation(2).with_sstable(1, generation.name)
    return dataset, [snapshot]


def hold_unmerged(server: Server, changes: pa.Table) -> None:
    server.call("PUT", json={"key": ["id"], "freshness": "1h"})
    server.post(changes)
    if server.call("GET")["status"]["memtable_rows"] != len(changes):
        raise SystemExit("the changes were merged")


def alternate(rounds: int, *contestants: Callable[[], float]) -> list[float]:
    samples = [[contestant() for contestant in contestants] for _ in range(rounds + 1)]
    return [median(column) for column in zip(*samples[1:], strict=True)]


def point_reads(server: Server, dataset: Any, shards: list[ShardSnapshot]) -> None:
    random, planner, count = np.random.default_rng(5), LsmPointLookupPlanner(dataset, shards), 500

    def peer() -> float:
        keys = [pa.array([key]) for key in random.integers(ROWS, size=count)]
        return timed(lambda: [planner.plan_lookup(key).to_table() for key in keys])

    def memwal() -> float:
        return native("get", server.table_url, *random.integers(ROWS, size=count))

    ours, theirs = (seconds / count * 1000 for seconds in alternate(5, memwal, peer))
    print(
        f"  point read: {ours:.2f} ms against {theirs:.2f}, {theirs / ours:.1f} times (target: 3)"
    )


def aggregates(unmerged: Server, merged: Server, dataset: Any, shards: list[ShardSnapshot]) -> None:
    session, counts = requests.Session(), set()

    def ask(server: Server) -> None:
        answer = session.post(f"{server.url}/api/v1/sql", json={"sql": AGGREGATE}, timeout=60)
        counts.add(answer.json()["rows"][0]["n"])

    def peer() -> None:
        scanner = LsmScanner.from_snapshots(dataset, shards).filter(CONDITION)
        rows = scanner.project(["amount", "at"]).to_table()
        pyarrow.compute.sum(rows["amount"])
        counts.add(len(rows))

    first = timed(partial(ask, unmerged)) * 1000
    works: list[Callable[[], None]] = [partial(ask, unmerged), partial(ask, merged), peer]
    fresh, settled, theirs = (
        each * 1000 for each in alternate(31, *(partial(timed, w) for w in works))
    )
    if len(counts) != 1:
        raise SystemExit(f"the aggregates disagree: {counts}")
    print(
        f"  aggregate: {fresh:.1f} ms against {settled:.1f} merged, {fresh / settled:.2f} times "
        f"(target: 1.3); the first takes {first:.1f} ms, and pylance {theirs:.1f}"
    )


def rows_and_aggregates(directory: Path) -> None:
    random = np.random.default_rng(4)
    workload.write_table(directory / "start", ROWS)
    changes = workload.rows(random.choice(ROWS, ROWS // 10, replace=False), random)
    paths = [copy_table(directory / "start", directory / name) for name in ("a", "b", "peer")]
    lance.dataset(paths[2]).create_scalar_index("id", "BTREE")
    dataset, shards = peer_with(paths[2], changes)
    with serve(directory / "a") as unmerged, serve(directory / "b") as merged:
        for server in (unmerged, merged):
            hold_unmerged(server, changes)
        merged.call("POST", "/optimize")
        point_reads(unmerged, dataset, shards)
        aggregates(unmerged, merged, dataset, shards)


def recall(directory: Path) -> None:
    random = np.random.default_rng(6)
    centres = random.normal(size=(200, DIMENSIONS))

    def draw(count: int) -> np.ndarray:
        near = centres[random.integers(len(centres), size=count)]
        return (near + random.normal(scale=1.5, size=near.shape)).astype(np.float32)

    def rows(ids: np.ndarray, values: np.ndarray) -> pa.Table:
        column = pa.FixedSizeListArray.from_arrays(values.ravel(), DIMENSIONS)
        return pa.table(
            [ids, column], pa.schema([workload.SCHEMA.field("id"), ("vector", column.type)])
        )

    vectors, queries = draw(VECTOR_ROWS), draw(200)
    lance.write_dataset(rows(np.arange(VECTOR_ROWS), vectors), directory / "data" / "t.lance")
    changed = random.choice(VECTOR_ROWS, VECTOR_ROWS // 10, replace=False)
    vectors[changed] = draw(len(changed))
    truths = [
        set(np.argsort(((vectors - query) ** 2).sum(axis=1))[:10].tolist()) for query in queries
    ]

    def report(name: str, search: Callable[[np.ndarray], list[int]]) -> None:
        found = sum(len(truth & set(search(q))) for q, truth in zip(queries, truths, strict=True))
        print(f"  recall@10, {name}: {found / len(queries) / 10:.3f}")

    with serve(directory / "data") as server:

        def ours(query: np.ndarray) -> list[int]:
            request = {"vector": query.tolist(), "columns": ["id"]}
            return [row["id"] for row in server.call("POST", "/search", json=request)["rows"]]

        server.call(
            "PUT", json={"key": ["id"], "indexes": [{"column": "vector", "type": "vector"}]}
        )
        server.call("POST", "/optimize")
        hold_unmerged(server, rows(changed, vectors[changed]))
        report("unmerged", ours)
        server.call("POST", "/optimize")
        report("merged", ours)
        first = lance.dataset(directory / "data" / "t.lance", version=1).to_table()

    peer = lance.write_dataset(first, directory / "peer")
    peer.create_index("vector", "IVF_SQ", num_partitions=VECTOR_ROWS // 1024)
    dataset, shards = peer_with(directory / "peer", rows(changed, vectors[changed]))
    planner = LsmVectorSearchPlanner(dataset, shards, "vector")
    report("pylance", lambda q: planner.plan_search(pa.array(q)).to_table()["id"].to_pylist())


def run(directory: Path) -> None:
    rows_and_aggregates(directory / "events")
    recall(directory / "vectors")
