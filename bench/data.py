"""The data sets of `peers`, each made once, and the check of a table against them."""

import tempfile
from functools import cache
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

import peers
import workload
from harness import copy_table, write_posts
from trial import scaled

EVENTS, DOCS = scaled(2_000_000), scaled(200_000)
PART_ROWS = 1_000_000


def numbered(rows: pa.Table, first: int) -> pa.Table:
    """Gives each row a time of its own, by which the check knows it."""
    times: np.ndarray = workload.FIRST_MICROSECOND + (first + np.arange(len(rows))) * 1000
    return rows.set_column(1, rows.field("at"), pa.array(times, rows["at"].type))


class Start:
    """The rows that a table has at first. `columns` are those kept for the check, or all."""

    def __init__(
        self, directory: Path, make: workload.Rows, count: int, columns: list[str] | None = None
    ) -> None:
        self.directory, self.make, self.count = Path(tempfile.mkdtemp(dir=directory)), make, count
        random, parts = np.random.default_rng(0), []
        for first in range(0, count, PART_ROWS):
            part = numbered(make(np.arange(first, min(first + PART_ROWS, count)), random), first)
            lance.write_dataset(
                part, self.directory / "lance", mode="append" if first else "create"
            )
            parts.append(part.select(columns or part.column_names))
        self.rows = pa.concat_tables(parts)

    def copy(self, place: Path, peer: str | None = None) -> Path:
        """A table of these rows, in Lance's format or the peer's."""
        source = self.directory / (peers.PEERS[peer].format if peer else "lance")
        if peer and not source.exists():
            rows = lance.dataset(self.directory / "lance").to_table()
            write_posts(self.directory / "rows", rows, PART_ROWS)
            peers.spawn(peer, "create", source, self.directory / "rows")
            (self.directory / "rows").unlink()
        return copy_table(source, place)


class Case:
    """A starting table, and the posts that change it."""

    def __init__(self, start: Start, ids: np.ndarray, post_rows: int, commit_rows: int) -> None:
        self.start, self.ids, self.post_rows, self.commit_rows = start, ids, post_rows, commit_rows
        random, parts = np.random.default_rng(2), []
        for first in range(0, len(ids), PART_ROWS):
            part = start.make(ids[first : first + PART_ROWS], random)
            parts.append(numbered(part, start.count + first))
        self.posts = Path(tempfile.mkdtemp(dir=start.directory)) / "posts"
        write_posts(self.posts, pa.concat_tables(parts), post_rows)
        self.changes = pa.ipc.open_stream(pa.memory_map(str(self.posts))).read_all()

    def check_lance(self, path: Path, in_order: bool, posts: int | None = None) -> None:
        found = lance.dataset(path).to_table(columns=self.start.rows.column_names)
        self.check(found, in_order, posts)

    def check(self, found: pa.Table, in_order: bool, posts: int | None = None) -> None:
        """After the first `posts`, or all, each key is there once, with its last row.

        Posts that were not sent `in_order` may overtake each other, so the last row of any counts.
        """
        first, written = self.start.count, self.ids[: posts and posts * self.post_rows]
        ids = np.concatenate([np.arange(first), written])
        may_win: np.ndarray = np.zeros(len(ids), bool)
        may_win[:first], may_win[written[written < first]] = True, False
        step = len(written) if in_order else self.post_rows
        for offset in range(0, len(written), step):
            post = written[offset : offset + step]
            _, from_end = np.unique(post[::-1], return_index=True)
            may_win[first + offset + len(post) - 1 - from_end] = True

        times = found["at"].cast(pa.int64()).to_numpy()
        winners = ((times - workload.FIRST_MICROSECOND) // 1000).clip(0, len(ids) - 1)
        if not (np.bincount(ids[winners], minlength=ids.max() + 1) == 1).all():
            raise SystemExit("a key is missing from the table, or is there twice")
        if not may_win[winners].all():
            raise SystemExit("the table holds a row that was overwritten")
        for name in found.column_names:
            source = pa.chunked_array(self.start.rows[name].chunks + self.changes[name].chunks)
            if not source.take(winners).equals(found[name].cast(source.type)):
                raise SystemExit(f"the column {name} does not hold what was written")


def half_new(start: Start, count: int, skewed: bool = False) -> np.ndarray:
    return workload.changed_ids(start.count, count, np.random.default_rng(1), skewed)


def events_into(start: Start, skewed: bool = False) -> Case:
    return Case(start, half_new(start, EVENTS, skewed), min(10_000, EVENTS // 8), EVENTS // 4)


@cache
def events(directory: Path) -> Case:
    return events_into(Start(directory, workload.rows, EVENTS))


def docs(directory: Path) -> Case:
    start = Start(directory, workload.docs, DOCS)
    return Case(start, half_new(start, DOCS), min(1_000, DOCS // 8), DOCS // 4)


def sustained(directory: Path) -> Case:
    start = Start(directory, workload.rows, 2 * EVENTS, peers.CHECKED)
    ids = np.random.default_rng(1).integers(start.count, size=15 * EVENTS)
    return Case(start, ids, min(10_000, EVENTS // 8), EVENTS // 4)
