"""What a sequence column costs, and what a backfill writes."""

from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

import workload
from harness import arrow_bytes, compare, copy_table, native, serve, timed, write_posts

EXISTING = CHANGES = 2_000_000
POST_ROWS = 10_000
DOCUMENTS, DIMENSIONS = 200_000, 768


def sequence(directory: Path) -> None:
    random = np.random.default_rng(1)
    workload.write_table(directory / "start", EXISTING)
    changes = workload.changes(EXISTING, CHANGES, random)
    # One row in ten is older than every stored row, and the others are newer, in no order.
    offsets = random.permutation(CHANGES) + 10**12
    at = workload.FIRST_MICROSECOND + np.where(random.random(CHANGES) < 0.1, -offsets, offsets)
    changes = changes.set_column(1, workload.SCHEMA.field("at"), pa.array(at, changes["at"].type))
    write_posts(directory / "posts", changes, POST_ROWS)

    def post(place: Path, definition: dict[str, object]) -> float:
        copy_table(directory / "start", place)
        with serve(place) as server:
            server.call("PUT", json={"key": ["id"]} | definition)
            return native("post", server.table_url, directory / "posts")

    def plain(place: Path) -> float:
        seconds = post(place, {})
        workload.check(place / "t.lance", EXISTING, changes)
        return seconds

    def sequenced(place: Path) -> float:
        seconds = post(place, {"sequence": "at"})
        check_highest_won(directory / "start", changes, place / "t.lance")
        return seconds

    seconds = compare(directory, {"plain": plain, "sequence": sequenced}, CHANGES, rounds=5)
    print(f"  a sequence keeps {seconds['plain'] / seconds['sequence']:.2f} times (target: 0.85)")


def check_highest_won(start: Path, changes: pa.Table, result: Path) -> None:
    before, found = (lance.dataset(path).to_table(["id", "at"]) for path in (start, result))
    every = pa.concat_tables([before, changes.select(["id", "at"])])
    highest = every.group_by("id").aggregate([("at", "max")]).sort_by("id")
    if not found.sort_by("id")["at"].equals(highest["at_max"]):
        raise SystemExit(f"{result} does not hold the highest sequence of each key")


def backfill(directory: Path) -> None:
    random = np.random.default_rng(2)
    numbers = random.standard_normal(DOCUMENTS * DIMENSIONS, dtype=np.float32)
    rows = workload.rows(np.arange(DOCUMENTS), random)
    rows = rows.append_column("vector", pa.FixedSizeListArray.from_arrays(numbers, DIMENSIONS))
    path = directory / "t.lance"
    lance.write_dataset(rows, path)
    labels = pa.table({"id": random.permutation(DOCUMENTS), "label": random.random(DOCUMENTS)})

    def size() -> int:
        return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())

    with serve(directory) as server:
        server.call("PUT", json={"key": ["id"]})
        before = size()
        seconds = timed(lambda: server.call("POST", "/backfill", data=arrow_bytes(labels)))
        written = size() - before
    if not lance.dataset(path).to_table(["label"])["label"].equals(labels.sort_by("id")["label"]):
        raise SystemExit("the table does not hold the labels")
    print(f"  {DOCUMENTS:,} labels in {seconds:.2f} s: {written:,} bytes of {before:,}")
    print(f"  that is {100 * written / before:.2f}% (target: under 2%)")
