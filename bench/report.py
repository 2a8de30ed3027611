"""Storing the figures of `peers`, and writing docs/benchmarks.md and its charts from them."""

import json
import os
import platform
import re
import subprocess
import textwrap
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.ticker import EngFormatter

from disk import LIMIT
from events import PATIENCE_SECONDS
from harness import BINARIES
from targets import CONTESTANTS, INTRODUCTION, SECTIONS, Measure
from trial import SYNCED, Figure, Trial, number

BENCH = Path(__file__).parent
RESULTS, DOCS = BENCH / "results", BENCH.parent / "docs"
CHARTS = {"headline": ["events", "docs"], "keys": ["skewed", "strings"]}
MEASURE_COLUMNS = ["measure", "memwal", "against", "ratio", "target"]

Figures = dict[str, Figure]


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True).strip()


def hardware(directory: Path) -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    file_system = output("df", "--output=fstype", directory).split()[-1]
    cores = f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}"
    return f"{cores}, {gib:.0f} GiB, {file_system}, Linux {platform.release().split('-')[0]}"


def versions() -> str:
    pins = re.findall(
        r"^(deltalake|pypaimon.*)==(.*)", (BENCH / "requirements.txt").read_text(), re.M
    )
    libraries = [(name, version(name)) for name in ("pylance", "confluent-kafka")] + pins
    return ", ".join([output(BINARIES / "memwal", "--version"), *map(" ".join, libraries)])


def store(part: str, trial: Trial) -> None:
    result = {"hardware": hardware(trial.directory), "versions": versions()}
    RESULTS.mkdir(exist_ok=True)
    text = json.dumps(result | {"left_out": trial.left_out, "figures": trial.figures}, indent=1)
    (RESULTS / f"{part}.json").write_text(text + "\n")


def table(columns: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in [columns, *rows]]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]])


def middle(figure: Figure) -> float:
    return median(figure["values"])


def with_unit(value: float, unit: str) -> str:
    return number(value) + ("" if unit.startswith("%") else " ") + unit


def measure_row(measure: Measure, figures: Figures) -> list[str] | None:
    """None if a contestant that it needs did not run."""
    rivals = [name for name in measure.against if name in figures]
    if measure.figure not in figures or (measure.against and not rivals):
        return None
    value, unit = middle(figures[measure.figure]), figures[measure.figure]["unit"]
    ours, against, ratio, target = with_unit(value, unit), "", "", ""
    if rivals:
        best = max(rivals, key=lambda name: middle(figures[name]))
        against = f"{with_unit(middle(figures[best]), unit)} ({best})"
        value, unit = value / middle(figures[best]), "times"
        ratio = f"**{value:.2f}**"
    if measure.at_least is not None:
        target = (
            f"at least {with_unit(measure.at_least, unit)}: {verdict(value >= measure.at_least)}"
        )
    if measure.at_most is not None:
        target = f"at most {with_unit(measure.at_most, unit)}: {verdict(value <= measure.at_most)}"
    return [measure.title, ours, against, ratio, target]


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def measure_rows(part: str, figures: Figures) -> list[list[str]]:
    return [row for each in SECTIONS[part].measures if (row := measure_row(each, figures))]


def tables(part: str, figures: Figures) -> str:
    rows = []
    for name, figure in figures.items():
        spread = f"{number(min(figure['values']))} to {number(max(figure['values']))}"
        rows.append([name, with_unit(middle(figure), figure["unit"]), spread])
    text, measures = table(["", "median", "range"], rows), measure_rows(part, figures)
    return f"{text}\n\n{table(MEASURE_COLUMNS, measures)}" if measures else text


def draw_bars(axis: Any, part: str, figures: Figures) -> None:
    names = [name for name in figures if not name.endswith(SYNCED)]
    names.sort(key=lambda name: (name == LIMIT, middle(figures[name])))
    looks = {"memwal": ("synced", "#d9541e"), LIMIT: ("the limit", "#d0d0d0")}
    looks["Paimon"] = ("partly synced, not merged", "#6c8ebf")
    labels = []
    for place, name in enumerate(names):
        rate, values = middle(figures[name]), figures[name]["values"]
        note, color = looks.get(name, ("not synced", "#6c8ebf"))
        labels.append(f"{name}\n({note})")
        axis.barh(place, rate, color=color, xerr=[[rate - min(values)], [max(values) - rate]])
        axis.text(max(values), place, f"  {number(rate)}", va="center")
    axis.set_yticks(range(len(names)), labels)
    axis.set(title=SECTIONS[part].title, xlabel="upserted rows per second: median and range")
    axis.margins(x=0.25)
    axis.xaxis.set_major_formatter(EngFormatter(sep=""))
    axis.spines[["top", "right"]].set_visible(False)


def chart(name: str, results: dict[str, Any]) -> list[str]:
    """Draws it, if it has a part, and returns the paragraph that shows it."""
    if not (parts := [part for part in CHARTS[name] if part in results]):
        return []
    size = (6 * len(parts), 3.8)
    figure, axes = plt.subplots(1, len(parts), figsize=size, layout="constrained", squeeze=False)
    for axis, part in zip(axes[0], parts, strict=True):
        draw_bars(axis, part, results[part]["figures"])
    figure.savefig(DOCS / f"benchmarks-{name}.png", dpi=100)
    plt.close(figure)
    return [f"![Rows per second in {' and '.join(parts)}](benchmarks-{name}.png)"]


def write_page() -> None:
    files = {part: RESULTS / f"{part}.json" for part in SECTIONS}
    results = {part: json.loads(file.read_text()) for part, file in files.items() if file.exists()}
    setups: dict[tuple[str, str], list[str]] = {}
    summary, sections = [], []
    for part, result in results.items():
        setups.setdefault((result["hardware"], result["versions"]), []).append(f"`{part}`")
        summary += [[f"`{part}`", *row] for row in measure_rows(part, result["figures"]) if row[-1]]
        text = SECTIONS[part].text
        for peer in result["left_out"]:
            text += f" {peer} is left out, because its first run took over {PATIENCE_SECONDS} s."
        sections += [f"## {SECTIONS[part].title}: `{part}`", textwrap.fill(text, 110)]
        sections.append(tables(part, result["figures"]))
    machines = [[", ".join(parts), *setup] for setup, parts in setups.items()]
    paragraphs = [INTRODUCTION, *(each for name in CHARTS for each in chart(name, results))]
    paragraphs += ["## Targets", table(["part", *MEASURE_COLUMNS], summary)]
    paragraphs += [CONTESTANTS, table(["parts", "hardware", "versions"], machines), *sections]
    (DOCS / "benchmarks.md").write_text("\n\n".join(paragraphs) + "\n")
