"""Runs benchmarks by name. docs/performance.md explains each."""

import os
import sys
import tempfile
from pathlib import Path

import lance

import bucket
import changes
import cost
import events
import formats
import memory
import merge
import reads
import recovery
import soak
import topic
import tuning

BENCHMARKS = {
    "events": events.run,
    "kafka": topic.run,
    "decode": formats.decode,
    "load": formats.load,
    "sequence": changes.sequence,
    "backfill": changes.backfill,
    "merge": merge.run,
    "reads": reads.run,
    "memory": memory.run,
    "recovery": recovery.run,
    "bucket": bucket.run,
    "cost": cost.run,
    "tuning": tuning.run,
    "soak": soak.run,
}


def main(names: list[str]) -> None:
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"no benchmark {sorted(unknown)}; there are {list(BENCHMARKS)}")
    print(f"{os.cpu_count()} cores, pylance {lance.__version__}")
    for name in names or BENCHMARKS:
        print(f"\n{name}", flush=True)
        # /tmp is often in memory, where a sync costs nothing.
        with tempfile.TemporaryDirectory(dir=os.environ["MEMWAL_CACHE"]) as directory:
            BENCHMARKS[name](Path(directory))


if __name__ == "__main__":
    main(sys.argv[1:])
