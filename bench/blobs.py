"""Blobs until merged, beside what the disk allows, and the cost of a patch of their labels."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import lance
import numpy as np
import pyarrow as pa

from disk import two_copies
from harness import Server, arrow_bytes, process_figure, serve, timed
from trial import scaled

MEMORY_MIB, ROUNDS, CLIENTS = 1024, 3, 4
POST_BYTES = 8_000_000
COLUMNS = [
    {"name": "id", "type": "int64"},
    {"name": "label", "type": "string"},
    {"name": "image", "type": "blob"},
]


def posts_of(content: bytes, blob_bytes: int) -> list[bytes]:
    count, step = len(content) // blob_bytes, max(POST_BYTES // blob_bytes, 1)
    offsets = pa.py_buffer(np.arange(count + 1, dtype=np.int64) * blob_bytes)
    images = pa.Array.from_buffers(pa.large_binary(), count, [None, offsets, pa.py_buffer(content)])
    rows = pa.table({"id": np.arange(count), "image": images})
    return [arrow_bytes(rows.slice(first, step)) for first in range(0, count, step)]


def load(server: Server, posts: list[bytes]) -> None:
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(lambda body: server.call("POST", "/rows", data=body), posts))
    server.call("POST", "/sync")


def bytes_of_a_patch(server: Server, count: int) -> int:
    before = process_figure(server.process.pid, "io", "wchar")
    labels = pa.table({"id": np.arange(count), "label": ["cat"] * count})
    server.call("POST", "/rows?op=patch", data=arrow_bytes(labels))
    server.call("POST", "/optimize")
    return process_figure(server.process.pid, "io", "wchar") - before


def measure(directory: Path, count: int, blob_bytes: int) -> None:
    content = np.random.default_rng(0).bytes(count * blob_bytes)
    posts, disk, ours, peaks, patches = posts_of(content, blob_bytes), [], [], [], []
    for _ in range(ROUNDS):
        (place := directory / "run").mkdir()
        disk.append(two_copies(place, content))
        shutil.rmtree(place)
        with serve(place, "--memory", f"{MEMORY_MIB}MiB") as server:
            server.call("PUT", json={"columns": COLUMNS, "key": ["id"]})
            ours.append(timed(lambda: load(server, posts)))
            patches.append(bytes_of_a_patch(server, count))
            peaks.append(process_figure(server.process.pid, "status", "VmHWM") / 1024)
        dataset = lance.dataset(place / "t.lance")
        key = dataset.take([count - 1], ["id"])["id"][0].as_py()
        [file] = dataset.take_blobs("image", indices=[count - 1])
        if file is None or file.readall() != content[key * blob_bytes :][:blob_bytes]:
            raise SystemExit(f"{place} does not hold what was written")
        shutil.rmtree(place)
    disk_rate, our_rate = (len(content) / 1e6 / median(times) for times in (disk, ours))
    print(f"  {count:,} blobs of {blob_bytes / 1e6:.0f} MB, median of {ROUNDS}:")
    print(f"    the disk, for two copies: {disk_rate:,.0f} MB/s")
    print(f"    until merged: {our_rate:,.0f} MB/s, {our_rate / disk_rate:.2f} times that")
    print(f"    peak memory: {max(peaks):,.0f} MiB of {MEMORY_MIB:,}")
    print(f"    a patch of all labels writes {max(patches) / len(content):.4%} of their bytes")


def run(directory: Path) -> None:
    measure(directory, scaled(2000), 1_000_000)
    measure(directory, scaled(50), 50_000_000)
