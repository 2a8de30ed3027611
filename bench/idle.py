"""What tables cost while nothing happens."""

import os
import tempfile
import time
from pathlib import Path

import lance

from harness import serve
from trial import ROUNDS, Trial, duration, scaled

TABLES = scaled(100)
# A quiet table's last compaction and its garbage collection come a minute after its last merge.
SETTLE_SECONDS = duration(75)
# One round of maintenance falls into each.
WINDOW_SECONDS = duration(10)


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().split()[13:15]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def run(trial: Trial) -> None:
    place = Path(tempfile.mkdtemp(dir=trial.directory))
    with serve(place) as server:
        for n in range(TABLES):
            server.table = f"t{n}"
            server.call("POST", "/rows?key=id", json={"id": n, "v": "x"})
            server.call("POST", "/sync")
        os.sync()
        time.sleep(SETTLE_SECONDS)
        for _ in range(ROUNDS):
            before = cpu_seconds(server.process.pid)
            time.sleep(WINDOW_SECONDS)
            used = cpu_seconds(server.process.pid) - before
            trial.add("memwal, CPU", 100 * used / WINDOW_SECONDS, "% of a core")
            trial.add("memwal, resident", server.megabytes(), "MB")
    for n in range(TABLES):
        if lance.dataset(place / f"t{n}.lance").to_table().to_pylist() != [{"id": n, "v": "x"}]:
            raise SystemExit(f"table t{n} does not hold its row")
