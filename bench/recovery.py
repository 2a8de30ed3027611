"""A start after a crash that left a long log, beside reading that log once."""

import os
import shutil
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

import workload
from harness import BINARIES, arrow_bytes, serve, timed

LOG_BYTES = 500_000_000
ROUNDS = 3
NEVER_FLUSH = 'memory = "16GiB"\nmemtable_size = "2GiB"\n'


def entries(data: Path) -> list[Path]:
    """Shard by shard, in the order of the log. A name is a position with its bits reversed."""
    found = data.glob("t.lance/_mem_wal/*/wal/*.arrow")
    return sorted(found, key=lambda entry: (entry.parent, entry.stem[::-1]))


def leave_log(data: Path, rows: workload.Rows, post_rows: int, shards: int) -> int:
    """Returns the number of rows, whose keys count from 0."""
    random, config = np.random.default_rng(8), data.with_suffix(".toml")
    config.write_text(f'{NEVER_FLUSH}[tables.t]\nkey = ["id"]\nshards = {shards}\nfreshness = "1h"')
    count = posted_bytes = 0
    with serve(data, "--config", str(config)) as server:
        while posted_bytes < LOG_BYTES:
            body = arrow_bytes(rows(np.arange(count, count + post_rows), random))
            server.call("POST", "/rows", data=body)
            count, posted_bytes = count + post_rows, posted_bytes + len(body)
        server.process.kill()
    if any(data.glob("t.lance/_mem_wal/*/*_gen_*")):
        raise SystemExit("some of the log was flushed")
    return count


def evict(data: Path) -> None:
    os.sync()
    for path in filter(Path.is_file, data.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_once(paths: list[Path]) -> None:
    buffer = bytearray(4 << 20)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def recover(crashed: Path, data: Path, count: int) -> float:
    shutil.copytree(crashed, data, copy_function=os.link)
    read_once([BINARIES / "memwal"])
    evict(data)
    started = time.perf_counter()
    with serve(data) as server:
        server.call("GET", f"/rows/{count - 1}")
        seconds = time.perf_counter() - started
        server.call("POST", "/sync")
    workload.check_keys(data / "t.lance", np.arange(count))
    shutil.rmtree(data)
    return seconds


def measure(directory: Path, name: str, rows: workload.Rows, post_rows: int, shards: int) -> None:
    crashed = directory / "crashed"
    count = leave_log(crashed, rows, post_rows, shards)
    log, reads, starts = entries(crashed), [], []
    for _ in range(ROUNDS):
        evict(crashed)
        reads.append(timed(partial(read_once, log)))
        starts.append(recover(crashed, directory / "copy", count))
    size = sum(entry.stat().st_size for entry in log)
    shutil.rmtree(crashed)
    print(f"  {name}: {size / 1e6:.0f} MB in {len(log):,} entries, {count:,} rows")
    for what, times in {"reading the log": reads, "recovery": starts}.items():
        spread = f"{min(times):.2f} to {max(times):.2f}"
        print(f"    {what}: {median(times):.2f} s (median of {ROUNDS}; {spread})")
    print(f"    that is {median(starts) / median(reads):.2f} times (target: at most 3)", flush=True)


def run(directory: Path) -> None:
    measure(directory, "events, 1 shard", workload.rows, post_rows=10_000, shards=1)
    measure(directory, "vectors, 4 shards", workload.vectors, post_rows=1_300, shards=4)
