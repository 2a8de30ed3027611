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


def remap_now_or_later(directory: Path) -> None:
    indexed = copy_table(directory / "start", directory / "indexed")
    lance.dataset(indexed).create_scalar_index("amount", "BTREE")
    lance.dataset(indexed).create_scalar_index("user", "INVERTED")
    delete_share(indexed, 20)

    def first_queries(path: Path) -> None:
        dataset = lance.dataset(path)
        dataset.to_table(columns=["id"], filter="amount > 0.9")
        dataset.to_table(columns=["id"], full_text_query="absent")

    for is_deferred in (False, True):
        path = copy_table(indexed, directory / "remap")
        compact = partial(lance.dataset(path).optimize.compact_files, defer_index_remap=is_deferred)
        compaction = timed(compact)
        queries = median(timed(partial(first_queries, path)) for _ in range(7))
        when = "deferred" if is_deferred else "at once"
        print(
            f"  remap {when}: compaction {compaction:.2f} s, "
            f"a new reader's first queries {queries * 1000:.0f} ms"
        )
        shutil.rmtree(path)


def run(directory: Path) -> None:
    workload.write_table(directory / "start", ROWS)
    scan_cost_of_deleted_rows(directory)
    remap_now_or_later(directory)
