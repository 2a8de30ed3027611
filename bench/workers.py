"""What it costs a normal query to run in a worker process.

MEMWAL_BENCH_BASELINE names a `memwal` that runs queries in the server itself, built with the same
profile.
"""

import os
from functools import partial
from pathlib import Path

import numpy as np
import requests

import workload
from harness import Server, copy_table, launch, serve, timed
from reads import AGGREGATE, ROWS, alternate, hold_unmerged

QUERIES = {
    "a constant": "SELECT 1",
    "a row by key": "SELECT * FROM t WHERE id = 4711",
    "a filtered aggregate": AGGREGATE,
    "groups of all rows": "SELECT id % 100 AS bucket, sum(amount) FROM t GROUP BY 1 ORDER BY 1",
    "10,000 rows": "SELECT * FROM t WHERE id < 10000 ORDER BY id",
}


def run(directory: Path) -> None:
    if not (baseline := os.environ.get("MEMWAL_BENCH_BASELINE")):
        raise SystemExit(__doc__)
    random, session = np.random.default_rng(4), requests.Session()
    workload.write_table(directory / "start", ROWS)
    changes = workload.rows(random.choice(ROWS, ROWS // 10, replace=False), random)
    for name in ("workers", "baseline"):
        copy_table(directory / "start", directory / name)

    def ask(server: Server, sql: str) -> None:
        session.post(f"{server.url}/api/v1/sql", json={"sql": sql}, timeout=60).raise_for_status()

    def get(server: Server) -> None:
        session.get(f"{server.table_url}/rows/4711", timeout=60).raise_for_status()

    log = directory / "baseline.log"
    with (
        serve(directory / "workers") as ours,
        launch(str(directory / "baseline"), log, [], os.environ, Path(baseline)) as theirs,
    ):
        for server in (ours, theirs):
            hold_unmerged(server, changes)
        first = [timed(partial(ask, server, "SELECT 1")) for server in (ours, theirs)]
        report("the first query", *first)
        for name, sql in QUERIES.items():
            works = (partial(timed, partial(ask, server, sql)) for server in (ours, theirs))
            report(name, *alternate(15, *works))
        reads = (partial(timed, partial(get, server)) for server in (ours, theirs))
        report("a read by key, which uses no worker", *alternate(301, *reads))


def report(name: str, ours: float, theirs: float) -> None:
    print(f"  {name}: {ours * 1000:.1f} ms against {theirs * 1000:.1f}, {ours / theirs:.2f} times")
