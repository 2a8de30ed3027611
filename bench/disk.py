"""What the disk allows."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from harness import timed
from trial import Trial, scaled

LIMIT, CREATE = "disk, two synced copies", "disk, synced create"
PACED_CREATE = "disk, synced create at the client's pace"
FILE_BYTES = 32 << 20
SMALL_POST_BYTES = 12_000


def create(path: Path, content: bytes | memoryview) -> None:
    with path.open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    directory = os.open(path.parent, os.O_RDONLY)
    os.fsync(directory)
    os.close(directory)


def two_copies(place: Path, content: bytes) -> float:
    """Returns seconds. Each copy has a thread, so that one writes while the other syncs."""

    def copy(name: str) -> None:
        for first in range(0, len(content), FILE_BYTES):
            create(place / f"{name}{first}", memoryview(content)[first : first + FILE_BYTES])

    with ThreadPoolExecutor(2) as pool:
        return timed(lambda: list(pool.map(copy, "ab")))


def creates(trial: Trial, name: str, place: Path, pause_seconds: float = 0) -> None:
    content = os.urandom(SMALL_POST_BYTES)
    paths = [place / str(n) for n in range(scaled(500))]
    times = []
    for path in paths:
        times.append(timed(partial(create, path, content)))
        if pause_seconds:
            time.sleep(max(pause_seconds - times[-1], 0))
    trial.add(name, median(times) * 1000, "ms")


def run(trial: Trial) -> None:
    content = np.random.default_rng(0).bytes(scaled(256 << 20))

    def bandwidth(name: str, place: Path) -> None:
        trial.add(name, 2 * len(content) / 1e6 / two_copies(place, content), "MB/s")

    trial.alternate({CREATE: partial(creates, trial), "disk, synced writes": bandwidth})
