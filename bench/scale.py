"""Tables whose keys or remembered deletes do not fit in memory."""

import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import lance
import numpy as np
import pyarrow as pa

import s3
import workload
from harness import Server, arrow_bytes, native, process_figure, serve, timed, write_posts
from trial import number, scaled

MEMORY_MIB = 1024
SMALL, LARGE, BILLION = scaled(2_000_000), scaled(100_000_000), scaled(1_000_000_000)
UPSERTS, POST_ROWS, PART_ROWS = scaled(4_000_000), 10_000, 1_000_000
DELETES = scaled(20_000_000)

Keys = Callable[[np.ndarray], pa.Array]
Figures = dict[str, float]


@dataclass
class Table:
    """Row n has the key of n. Its `v` is 0 until it is written."""

    directory: Path
    keys: Keys
    count: int

    def rows(self, ids: np.ndarray, value: int) -> pa.Table:
        return pa.table({"id": self.keys(ids), "v": np.full(len(ids), value)})

    def create(self) -> None:
        def batches() -> Iterator[pa.RecordBatch]:
            for first in range(0, self.count, PART_ROWS):
                ids = np.arange(first, min(first + PART_ROWS, self.count))
                yield from self.rows(ids, 0).to_batches()

        schema = self.rows(np.arange(1), 0).schema
        lance.write_dataset(batches(), self.directory / "t.lance", schema=schema)

    def check(self, written: np.ndarray) -> None:
        dataset = lance.dataset(self.directory / "t.lance")
        found = dataset.count_rows(), dataset.count_rows("v > 0")
        if found != (self.count, len(np.unique(written))):
            raise SystemExit(f"{self.directory} does not hold what was written")

    def key_file_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.directory.glob("t.lance/_memwal_keys/*"))


def scattered_integers(ids: np.ndarray) -> pa.Array:
    """An odd factor keeps different ids apart."""
    return pa.array((ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64))


def post_and_sync(server: Server, rows: pa.Table) -> None:
    server.post(rows)
    server.call("POST", "/sync")


def measure(table: Table) -> Figures:
    random, written, figures = np.random.default_rng(3), [], {}

    def changes(count: int) -> pa.Table:
        written.append(random.integers(table.count, size=count))
        return table.rows(written[-1], 1)

    def read(server: Server) -> float:
        [key] = table.keys(random.integers(table.count, size=1)).to_pylist()
        return timed(lambda: server.call("GET", f"/rows/{key}"))

    def patch(server: Server) -> float:
        body = arrow_bytes(changes(100))
        return timed(lambda: server.call("POST", "/rows?op=patch", data=body))

    def small_merge(server: Server) -> float:
        return timed(partial(post_and_sync, server, changes(1000)))

    def build_index(server: Server) -> None:
        server.call("POST", "/optimize")
        small_merge(server)

    def peak_mib(server: Server) -> float:
        return process_figure(server.process.pid, "status", "VmHWM") / 1024

    def disk_bytes(server: Server) -> int:
        """What the page cache did not have."""
        return process_figure(server.process.pid, "io", "read_bytes")

    table.create()
    posts, flags = table.directory.with_suffix(".posts"), ("--memory", f"{MEMORY_MIB}MiB")
    write_posts(posts, changes(UPSERTS), POST_ROWS)
    with serve(table.directory, *flags) as server:
        server.call("PUT", json={"key": ["id"]})
        figures["building the index, s"] = timed(lambda: build_index(server))
        figures["index in memory, bytes/key"] = (
            server.metric("memwal_key_index_bytes") / table.count
        )
        figures["index on disk, bytes/key"] = table.key_file_bytes() / table.count
        figures["upserts until merged, rows/s"] = UPSERTS / native("post", server.table_url, posts)
        server.call("POST", "/optimize")
        for name, work, rounds in [
            ("read by key", read, 301),
            ("patch of 100 rows", patch, 31),
            ("1,000 rows and sync", small_merge, 31),
        ]:
            before = disk_bytes(server)
            figures[f"{name}, ms"] = median(work(server) for _ in range(rounds)) * 1000
            figures[f"{name}, kB from the disk"] = (disk_bytes(server) - before) / rounds / 1000
        peak = peak_mib(server)

    for name, work in [("read", read), ("sync", small_merge)]:
        started = time.perf_counter()
        with serve(table.directory, *flags) as server:
            work(server)
            figures[f"from a start to the first {name}, s"] = time.perf_counter() - started
            peak = max(peak, peak_mib(server))
    figures["peak resident, in budgets"] = peak / MEMORY_MIB
    table.check(np.concatenate(written))
    return figures


def count_requests(table: Table) -> Figures:
    """Moves the table to a bucket. The first merge there finds Lance's caches empty too."""
    random, figures = np.random.default_rng(4), {}
    merges = {"the first, of 1,000 rows": 1000, "1,000 rows": 1000, "1,000,000 rows": 1_000_000}
    merges["1,000 rows after that"] = 1000
    with (
        tempfile.TemporaryDirectory(dir=table.directory.parent) as scratch,
        s3.store(Path(scratch)) as port,
        s3.delayed_prefix(port, "data") as prefix,
    ):
        prefix.move_in(table.directory)
        with prefix.serve(Path(scratch, "log"), "--memory", f"{MEMORY_MIB}MiB") as server:
            server.call("PUT", json={"freshness": "1h"})
            server.call("POST", "/optimize")
            for name, count in merges.items():
                rows, before = (
                    table.rows(random.integers(table.count, size=count), 1),
                    prefix.counts(),
                )
                seconds = timed(partial(post_and_sync, server, rows))
                made = prefix.counts() - before
                figures[f"in a bucket, {name}: s"] = seconds
                figures[f"in a bucket, {name}: requests"] = made.total()
                figures[f"in a bucket, {name}: to key files"] = made["GET", "key files"]
    return figures


def compare(directory: Path, keys: Keys, count: int, *parts: Callable[[Table], Figures]) -> None:
    def figures_of(table: Table) -> Figures:
        figures = {name: figure for part in parts for name, figure in part(table).items()}
        shutil.rmtree(table.directory)
        return figures

    small, large = (figures_of(Table(directory / "data", keys, rows)) for rows in (SMALL, count))
    print(f"  | | {SMALL:,} rows | {count:,} rows | ratio |")
    for name, figure in large.items():
        ratio = f"{figure / small[name]:.2f}" if small[name] else ""
        print(f"  | {name} | {number(small[name])} | {number(figure)} | {ratio} |")


def deletes(directory: Path) -> None:
    """Each delete has the sequence 9, and a late upsert has 1."""

    def rows(ids: np.ndarray, sequence: int) -> pa.Table:
        return pa.table({"id": workload.string_keys(ids), "n": np.full(len(ids), sequence)})

    def is_late_upsert_stale(server: Server) -> bool:
        ids = np.random.default_rng().integers(DELETES, size=100)
        return bool(server.call("POST", "/rows", data=arrow_bytes(rows(ids, 1)))["stale"] == 100)

    def delete_all(server: Server) -> None:
        # Any refusal ends the run.
        for first in range(0, DELETES, POST_ROWS):
            ids = np.arange(first, min(first + POST_ROWS, DELETES))
            server.call("POST", "/rows?op=delete", data=arrow_bytes(rows(ids, 9)))
        server.call("POST", "/sync")

    columns = [{"name": "id", "type": "string"}, {"name": "n", "type": "int64"}]
    data, flags = directory / "data", ("--memory", f"{MEMORY_MIB}MiB")
    with serve(data, *flags) as server:
        server.call("PUT", json={"columns": columns, "key": ["id"], "sequence": "n"})
        seconds = timed(lambda: delete_all(server))
        are_stale = [is_late_upsert_stale(server)]
        peak = process_figure(server.process.pid, "status", "VmHWM") / 1024
    started = time.perf_counter()
    with serve(data, *flags) as server:
        are_stale.append(is_late_upsert_stale(server))
        start = time.perf_counter() - started
        late = median(timed(lambda: is_late_upsert_stale(server)) for _ in range(31))
    if not all(are_stale):
        raise SystemExit("a late upsert has brought a row back")
    stored = sum(path.stat().st_size for path in data.rglob("*.deletes"))
    print(
        f"  {DELETES:,} deletes at {number(DELETES / seconds)} a second, none refused\n"
        f"  {stored / DELETES:.0f} bytes each stored; peak {peak / MEMORY_MIB:.2f} budgets\n"
        f"  100 late upserts: {late * 1000:.1f} ms, and {start:.2f} s from a start"
    )


def strings(directory: Path) -> None:
    compare(directory, workload.string_keys, LARGE, measure)


def billion(directory: Path) -> None:
    compare(directory, scattered_integers, BILLION, measure, count_requests)
