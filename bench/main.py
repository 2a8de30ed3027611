"""Runs benchmarks by name. docs/benchmarks.md and docs/performance.md explain each."""

import os
import sys
import tempfile
import time
from itertools import groupby
from pathlib import Path

import lance

import blobs
import bucket
import changes
import cost
import disk
import embedding
import events
import formats
import idle
import latency
import memory
import merge
import reads
import recovery
import report
import scale
import search
import small
import soak
import topic
import topic_avro
import topic_debezium
import tuning
from trial import STORED, Trial

# `peers` stands for all of these.
PARTS = {
    "disk": disk.run,
    "events": events.plain,
    "skewed": events.skewed,
    "strings": events.strings,
    "sustained": events.sustained,
    "docs": events.docs,
    "search": search.run,
    "latency": latency.run,
    "small": small.run,
    "kafka": topic.run,
    "avro": topic_avro.run,
    "debezium": topic_debezium.run,
    "large": events.large,
    "embedding": embedding.run,
    "idle": idle.run,
}
BENCHMARKS = {
    "decode": formats.decode,
    "load": formats.load,
    "sequence": changes.sequence,
    "backfill": changes.backfill,
    "blobs": blobs.run,
    "merge": merge.run,
    "reads": reads.run,
    "scale": scale.strings,
    "deletes": scale.deletes,
    "memory": memory.run,
    "recovery": recovery.run,
    "bucket": bucket.run,
    "cost": cost.run,
    "tuning": tuning.run,
    "soak": soak.run,
}
# It needs 40 GB of disk, so it runs only by name.
BY_NAME_ONLY = {"billion": scale.billion}


def scratch() -> tempfile.TemporaryDirectory[str]:
    # /tmp is often in memory, where a sync costs nothing.
    return tempfile.TemporaryDirectory(dir=os.environ["MEMWAL_CACHE"])


def run_part(name: str, data: Path) -> None:
    trial = Trial(data)
    PARTS[name](trial)
    print(report.tables(name, trial.figures))
    if STORED:
        report.store(name, trial)
        report.write_page()


def run_other(name: str) -> None:
    if name == "page":
        report.write_page()
        return
    with scratch() as directory:
        (BENCHMARKS | BY_NAME_ONLY)[name](Path(directory))


def main(names: list[str]) -> None:
    known = [*PARTS, *BENCHMARKS]
    names = [each for name in names for each in (PARTS if name == "peers" else [name])]
    if unknown := set(names) - {*known, *BY_NAME_ONLY, "page"}:
        sys.exit(
            f"no benchmark {sorted(unknown)}; there are {['peers', 'page', *known, *BY_NAME_ONLY]}"
        )
    print(f"{os.cpu_count()} cores, pylance {lance.__version__}")
    # Parts that follow each other share their data, which is gone before any other benchmark.
    for are_parts, group in groupby(names or known, PARTS.__contains__):
        with scratch() as data:
            for name in group:
                print(f"\n{name}", flush=True)
                started = time.monotonic()
                if are_parts:
                    run_part(name, Path(data))
                else:
                    run_other(name)
                print(f"  {name} took {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
