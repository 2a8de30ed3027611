"""Many clients that post one JSON row at a time, beside the cheapest request there is."""

from pathlib import Path

import lance
import numpy as np

import workload
from harness import GENERATOR, numbers_from, serve
from trial import Trial, duration

COLUMNS = [{"name": "id", "type": "int64"}, {"name": "v", "type": "string"}]


def flood(url: str, *flags: str) -> list[float]:
    return numbers_from(GENERATOR, "flood", url, "--clients", 64, "--seconds", duration(4), *flags)


def run(trial: Trial) -> None:
    def memwal(name: str, place: Path) -> None:
        with serve(place) as server:
            server.call("PUT", json={"columns": COLUMNS, "key": ["id"]})
            count, seconds = flood(f"{server.url}/healthz")
            trial.add(f"{name}, /healthz", count / seconds, "requests/s")
            count, seconds = flood(f"{server.table_url}/rows", "--rows")
            trial.add(f"{name}, one-row posts", count / seconds, "requests/s")
            server.call("POST", "/sync")
        workload.check_keys(place / "t.lance", np.arange(int(count)))
        if lance.dataset(place / "t.lance").count_rows("v = 'x'") != count:
            raise SystemExit("the column v does not hold what was written")

    trial.alternate({"memwal": memwal})
