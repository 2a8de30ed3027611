"""The measurements behind two choices of compaction, made with pylance alone."""

import shutil
from functools import partial
from pathlib import Path
from statistics import median

import lance
import numpy as np

import workload
from harness import copy_table, timed

ROWS = 1_000_000


def delete_share(path: Path, percent: int) -> None:
    lance.dataset(path).delete(f"amount < {percent / 100}")


def scan_cost_of_deleted_rows(directory: Path) -> None:
    path = copy_table(directory / "start", directory / "scan")
    for percent in (1, 2, 5, 10, 20, 30):
        delete_share(path, percent)
        dirty = lance.dataset(path)
        clean = lance.write_dataset(dirty.to_table(), directory / f"clean-{percent}")
        scans = np.median([[timed(each.to_table) for each in (dirty, clean)] for _ in range(15)], 0)
        print(f"  {percent}% deleted: a scan takes {scans[0] / scans[1]:.2f} times a clean copy's")


def remap_now_or_later(directory: Path, column: str, kind: str, query: dict[str, str]) -> None:
    indexed = copy_table(directory / "start", directory / "indexed")
    lance.dataset(indexed).create_scalar_index(column, kind)
    delete_share(indexed, 20)

    def first_query(path: Path) -> None:
        lance.dataset(path).to_table(columns=["id"], **query)

    for is_deferred in (False, True):
        path = copy_table(indexed, directory / "remap")
        compact = partial(lance.dataset(path).optimize.compact_files, defer_index_remap=is_deferred)
        compaction = timed(compact)
        latency = median(timed(partial(first_query, path)) for _ in range(7))
        print(
            f"  {kind} on `{column}`, remapped {'later' if is_deferred else 'at once'}: "
            f"compaction {compaction:.1f} s, a new reader's first query {latency * 1000:.0f} ms"
        )
        shutil.rmtree(path)
    shutil.rmtree(indexed)


def run(directory: Path) -> None:
    random = np.random.default_rng(0)
    rows = workload.rows(np.arange(ROWS), random)
    lance.write_dataset(rows, directory / "events" / "start")
    scan_cost_of_deleted_rows(directory / "events")
    lance.write_dataset(
        rows.append_column("text", workload.sentences(random, ROWS)), directory / "start"
    )
    remap_now_or_later(directory, "amount", "BTREE", {"filter": "amount > 0.99"})
    remap_now_or_later(directory, "text", "INVERTED", {"full_text_query": "w50"})
    remap_now_or_later(directory, "user", "INVERTED", {"full_text_query": "absent"})
