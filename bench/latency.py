"""The time to an acknowledgement, at a fixed rate: on a quiet server, and on a busy one."""

from functools import partial
from pathlib import Path

import numpy as np

import data
import disk
import peers
import workload
from events import post_all, serving
from harness import GENERATOR, Server, numbers_from, timed
from trial import Trial, duration, require, scaled

QUIET_POSTS_PER_SECOND, QUIET_SECONDS, BUSY_SECONDS = 200, duration(3), duration(25)
BACKGROUND = {
    "flushes": ("memwal_flush_duration_seconds_count", 1, "in all"),
    "merges": ("memwal_merge_duration_seconds_count", 1, "in all"),
    "compacted": ("memwal_compacted_bytes_total", 1e6, "MB"),
}


def pace(server: Server, posts: Path, rate: float, seconds: int, connections: int) -> np.ndarray:
    """Returns each post's milliseconds."""
    flags = ["--rate", rate, "--seconds", seconds, "--connections", connections]
    return np.array(numbers_from(GENERATOR, "pace", server.table_url, posts, *flags)) * 1000


def run(trial: Trial) -> None:
    events = data.events(trial.directory)
    start = data.Start(trial.directory, workload.rows, scaled(100_000))
    rows = QUIET_POSTS_PER_SECOND * QUIET_SECONDS * 100
    small = data.Case(start, data.half_new(start, rows), post_rows=100, commit_rows=rows)

    def quiet(name: str, place: Path) -> None:
        with serving(small, place) as server:
            times = pace(server, small.posts, QUIET_POSTS_PER_SECOND, QUIET_SECONDS, 1)
            server.call("POST", "/sync")
        trial.add(name, float(np.median(times)), "ms")
        small.check_lance(place / "t.lance", in_order=False, posts=len(times))

    def put(tuned: bool, count: int, name: str, place: Path) -> None:
        peer = peers.ShardWriter(start.copy(place))
        with peer.writer(tuned) as writer:
            times = [
                timed(partial(writer.put, each)) for each in small.changes.to_batches()[:count]
            ]
        trial.add(name, float(np.median(times)) * 1000, "ms")
        peer.merge(small.changes.schema)
        small.check_lance(peer.path, in_order=True, posts=count)

    def busy(name: str, place: Path) -> None:
        peak = post_all(events, place / "peak")
        with serving(events, place / "paced") as server:
            times = pace(server, events.posts, peak / 2 / events.post_rows, BUSY_SECONDS, 4)
            trial.add(f"{name}, load", peak / 2, "rows/s")
            for percentile in (50, 99):
                trial.add(f"{name}, p{percentile}", float(np.percentile(times, percentile)), "ms")
            for work, (metric, scale, unit) in BACKGROUND.items():
                done = server.metric(metric)
                require(done > 0, f"{metric} stayed at 0 under load")
                trial.add(f"{name}, {work}", done / scale, unit)
            server.call("POST", "/sync")
        events.check_lance(place / "paced" / "t.lance", in_order=False, posts=len(times))

    trial.alternate(
        {
            "memwal, one client": quiet,
            disk.CREATE: partial(disk.creates, trial),
            disk.PACED_CREATE: partial(
                disk.creates, trial, pause_seconds=1 / QUIET_POSTS_PER_SECOND
            ),
            "Lance ShardWriter, default": partial(put, False, 15),
            "Lance ShardWriter, tuned": partial(put, True, 200),
            "memwal at half of peak": busy,
        }
    )
