"""Ten minutes of upserts over a fixed set of keys, with all four index types."""

import contextlib
import os
import time
from pathlib import Path
from statistics import mean
from typing import Any

import lance
import matplotlib.pyplot as plt
import numpy as np
import pyarrow as pa

import workload
from harness import Server, process_figure, serve, timed

SECONDS = int(os.environ.get("SOAK_SECONDS", 600))
KEYS, ROWS_PER_SECOND, DIMENSIONS = 200_000, 2_000, 32
CHART = Path(__file__).parents[1] / "docs" / "soak.png"
DEFINITION = {
    "key": ["id"],
    "retain": "30s",
    "indexes": [
        {"column": "amount", "type": "btree"},
        {"column": "kind", "type": "bitmap"},
        {"column": "text", "type": "fts"},
        {"column": "vector", "type": "vector"},
    ],
}


def rows(ids: np.ndarray, random: np.random.Generator) -> pa.Table:
    vectors = random.random(len(ids) * DIMENSIONS, dtype=np.float32)
    more = {
        "kind": [f"kind{n}" for n in random.integers(20, size=len(ids))],
        "text": workload.sentences(random, len(ids)),
        "vector": pa.FixedSizeListArray.from_arrays(vectors, DIMENSIONS),
    }
    events = workload.rows(ids, random)
    return pa.table({name: events[name] for name in events.column_names} | more)


def disk_usage(path: Path) -> tuple[int, int]:
    """Files, shard manifests aside, and bytes. A file with two links takes its bytes once."""
    sizes, files = {}, 0
    for directory, _, names in os.walk(path):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(f"{directory}/{name}")
                sizes[status.st_ino] = status.st_size
                files += not directory.endswith("/manifest")
    return files, sum(sizes.values())


def sample(server: Server, path: Path) -> dict[str, float]:
    status, (files, size) = server.call("GET")["status"], disk_usage(path)
    return {
        "fragments": status["fragments"],
        "files": files,
        "MB on disk": size / 1e6,
        "unindexed rows": max(index["unindexed_rows"] for index in status["indexes"]),
        "memory, MiB": process_figure(server.process.pid, "status", "VmRSS") / 1024,
    }


def plot(samples: list[dict[str, float]]) -> None:
    figure, axes = plt.subplots(len(samples[0]), sharex=True, figsize=(8, 7), layout="constrained")
    third = len(samples) // 3
    for axis, name in zip(axes, samples[0], strict=True):
        values = [each[name] for each in samples]
        axis.plot(values, linewidth=1)
        axis.set(ylabel=name, ylim=0)
        middle, last = mean(values[third : 2 * third]), mean(values[2 * third :])
        print(
            f"  {name}: mean {middle:,.0f} in the middle third, "
            f"{last:,.0f} in the last; peak {max(values):,.0f}"
        )
    axes[-1].set_xlabel("seconds")
    figure.savefig(CHART, dpi=80)


def fresh_copy(source: Any, directory: Path) -> Path:
    """The same rows, written at once by pylance, with the same indexes."""
    lance.write_dataset(source.to_table(), directory / "t.lance")
    with serve(directory) as server:
        server.call("PUT", json=DEFINITION)
        server.call("POST", "/optimize")
    return directory / "t.lance"


def compare_at_rest(when: str, path: Path, fresh: Path) -> None:
    datasets = [lance.dataset(each) for each in (path, fresh)]
    scans = np.median([[timed(each.to_table) for each in datasets] for _ in range(31)], axis=0)
    sizes = [disk_usage(each)[1] / 1e6 for each in (path, fresh)]
    print(
        f"  {when}: {sizes[0]:.1f} MB against {sizes[1]:.1f}, "
        f"{sizes[0] / sizes[1]:.2f} times (target: 1.3); "
        f"scan {scans[0] * 1000:.1f} ms against {scans[1] * 1000:.1f}, "
        f"{scans[0] / scans[1]:.2f} times (target: 1.2)"
    )


def run(directory: Path) -> None:
    random, path = np.random.default_rng(3), directory / "data" / "t.lance"
    lance.write_dataset(rows(np.arange(KEYS), random), path)
    with serve(path.parent) as server:
        server.call("PUT", json=DEFINITION)
        server.call("POST", "/optimize")
        pid, samples, posted_bytes = server.process.pid, [], 0
        written_before, started = process_figure(pid, "io", "write_bytes"), time.monotonic()
        for second in range(1, SECONDS + 1):
            batch = rows(random.choice(KEYS, ROWS_PER_SECOND, replace=False), random)
            server.post(batch)
            posted_bytes += batch.nbytes
            samples.append(sample(server, path))
            time.sleep(max(0, started + second - time.monotonic()))
        written = process_figure(pid, "io", "write_bytes") - written_before
        compacted = server.metric("memwal_compacted_bytes_total")
        plot(samples)
        print(
            f"  write amplification: {written / posted_bytes:.1f} "
            f"({compacted / posted_bytes:.1f} of it compacted rows)"
        )
        print(f"  failed jobs: {server.metric('memwal_job_failures_total'):.0f}")

        time.sleep(160)  # The compaction of a quiet table, then the grace period.
        workload.check(path, KEYS, batch)
        fresh = fresh_copy(lance.dataset(path), directory / "fresh")
        compare_at_rest("at rest", path, fresh)
    with serve(path.parent, "--gc-grace", "0s") as server:
        server.call("PUT", json={"retain": "0s"})
        server.call("POST", "/optimize")
    compare_at_rest("after optimize", path, fresh)
