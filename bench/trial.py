"""One part of `peers`: its contestants take turns, and their figures are collected."""

import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

ONLY = tuple(os.environ.get("MEMWAL_BENCH_ONLY", "").split(","))
SCALE = float(os.environ.get("MEMWAL_BENCH_SCALE", 1))
STORED = not any(ONLY) and SCALE == 1
ROUNDS = 3
SYNCED = ", then sync"

# It is given its name and an empty directory.
Contestant = Callable[[str, Path], None]


class Figure(TypedDict):
    unit: str
    values: list[float]


def scaled(count: int) -> int:
    """Even, so that half of it can be updates."""
    return 2 * max(1, round(count * SCALE / 2))


def duration(seconds: int) -> int:
    return max(1, round(seconds * SCALE))


def require(holds: bool, problem: str) -> None:
    """For what makes a figure unfit to publish, but is to be expected of a smoke run."""
    if not holds:
        if STORED:
            raise SystemExit(problem)
        print(f"  warning: {problem}")


@dataclass
class Trial:
    directory: Path  # All parts share it, so that each data set is made once.
    figures: dict[str, Figure] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)

    def add(self, name: str, value: float, unit: str) -> None:
        self.figures.setdefault(name, {"unit": unit, "values": []})["values"].append(value)
        print(f"  {name}: {number(value)} {unit}", flush=True)

    def add_peer(self, name: str, rows: int, seconds: float, seconds_with_sync: float) -> None:
        self.add(name, rows / seconds, "rows/s")
        self.add(name + SYNCED, rows / seconds_with_sync, "rows/s")

    def alternate(self, contestants: Mapping[str, Contestant], rounds: int | None = None) -> None:
        place = self.directory / "run" / "data"
        for _ in range(rounds or ROUNDS):
            for name, contestant in contestants.items():
                if name.startswith(ONLY) and name not in self.left_out:
                    place.mkdir(parents=True)
                    os.sync()
                    contestant(name, place)
                    shutil.rmtree(place.parent)


def number(value: float) -> str:
    """To three digits."""
    return f"{float(f'{value:.3g}'):,.10g}"
