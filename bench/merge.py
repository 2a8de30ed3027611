"""The cost of merging 100,000 changed rows, by the size of the table, beside merge_insert."""

from functools import partial
from pathlib import Path
from statistics import median

import lance
import numpy as np

import workload
from harness import copy_table, serve, timed, upsert

CHANGED = 100_000
ROUNDS = 5


def measure(directory: Path, size: int) -> tuple[float, float, float]:
    """Median seconds of our merge, of our whole `sync` (flush and merge), and of merge_insert."""
    workload.write_table(directory / "start", size)
    ours, theirs = (copy_table(directory / "start", directory / name) for name in ("ours", "peer"))
    random, peer = np.random.default_rng(2), lance.dataset(theirs)
    samples = []
    with serve(ours.parent) as server:
        server.call("PUT", json={"key": ["id"], "freshness": "1h"})
        for _ in range(ROUNDS + 1):
            rows = workload.rows(random.choice(size, CHANGED, replace=False), random)
            before = server.metric("memwal_merge_duration_seconds_sum")
            server.post(rows)
            sync = timed(lambda: server.call("POST", "/sync"))
            merge = server.metric("memwal_merge_duration_seconds_sum") - before
            # This waits for the key index to follow, so that the peer has the machine to itself.
            server.post(rows.slice(0, 1))
            server.call("POST", "/sync")
            samples.append((merge, sync, timed(partial(upsert, peer, rows))))
    for path in (ours, theirs):
        workload.check(path, size, rows)
    # The first round loads the key index.
    print(f"  {size:,} rows, first sync after a start: {samples[0][1] * 1000:.0f} ms")
    merge, sync, merge_insert = (median(column) for column in zip(*samples[1:], strict=True))
    print(
        f"  {size:,} rows: merge {merge * 1000:.0f} ms, with its flush {sync * 1000:.0f} ms, "
        f"merge_insert {merge_insert * 1000:.0f} ms (medians of {ROUNDS})"
    )
    return merge, sync, merge_insert


def run(directory: Path) -> None:
    small, _, _ = measure(directory / "small", 1_000_000)
    merge, sync, peer = measure(directory / "large", 10_000_000)
    print(
        f"  into 10M: {peer / merge:.1f} times merge_insert (target: 8); "
        f"{peer / sync:.1f} with the flush"
    )
    print(f"  10M takes {merge / small:.2f} times as long as 1M (target: at most 2)")
