"""Requests to a bucket and their monthly price, idle and under load."""

import asyncio
import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import s3
from clients import Clients

# S3 Standard in us-east-1, at list prices. PUT includes COPY, POST and LIST, and GET includes HEAD.
DOLLARS_PER_1000 = {"PUT": 0.005, "GET": 0.0004, "DELETE": 0}
MONTH_SECONDS = 30 * 24 * 3600
# A table is compacted a minute after its last merge, and its garbage waits for a minute.
SETTLE_SECONDS, WINDOW_SECONDS = 140, 60


@dataclass
class Scenario:
    name: str
    has_table: bool = True
    roles: tuple[str, ...] = ("all",)
    clients: int = 0
    period_seconds: float = 0
    config: str = ""


# Some of eight clients always wait, so the log never rests. More would only make entries larger.
SCENARIOS = [
    Scenario("no table", has_table=False),
    Scenario("an idle table"),
    Scenario("an idle table, with a writer and a merger", roles=("writer", "merger")),
    Scenario("1 write a second", clients=1, period_seconds=1),
    Scenario("constant writes", clients=8),
    Scenario("constant writes, write_interval 500ms", clients=8, config='write_interval = "500ms"'),
]


def report(name: str, writes: float, rates: dict[tuple[str, str], float]) -> str:
    dollars = sum(DOLLARS_PER_1000[price] / 1000 * rate for (price, _), rate in rates.items())
    lines = [f"  {name}: ${dollars * MONTH_SECONDS:,.2f} a month, at {writes:,.1f} writes/s"]
    for price in DOLLARS_PER_1000:
        kinds = {kind: rate for (each, kind), rate in sorted(rates.items()) if each == price}
        parts = ", ".join(f"{kind} {rate:.2f}" for kind, rate in kinds.items())
        lines.append(f"    {price}: {sum(kinds.values()):.2f}/s" + (f" ({parts})" if parts else ""))
    return "\n".join(lines)


async def measure(scenario: Scenario, clients: Clients, prefix: s3.Prefix) -> str:
    seconds = SETTLE_SECONDS + WINDOW_SECONDS

    async def window() -> str:
        await asyncio.sleep(SETTLE_SECONDS)
        before, posted, started = prefix.counts(), clients.posted, time.perf_counter()
        await asyncio.sleep(WINDOW_SECONDS)
        counts, elapsed = prefix.counts() - before, time.perf_counter() - started
        rates = {each: count / elapsed for each, count in counts.items()}
        return report(scenario.name, (clients.posted - posted) / elapsed, rates)

    load = clients.rate(scenario.clients, seconds, scenario.period_seconds)
    return (await asyncio.gather(window(), load))[0]


def play(directory: Path, s3_port: int, number: int, scenario: Scenario) -> str:
    config = directory / f"{number}.toml"
    config.write_text(scenario.config)
    with s3.delayed_prefix(s3_port, f"data{number}") as prefix, contextlib.ExitStack() as stack:
        servers = []
        for role in scenario.roles:
            log, flags = directory / f"{number}-{role}.log", ["--config", str(config)]
            servers.append(stack.enter_context(prefix.serve(log, *flags, "--role", role)))
        clients = Clients(servers[0])
        if scenario.has_table:
            clients.create_table()
            asyncio.run(clients.rate(1, seconds=1))
            clients.server.call("POST", "/sync")
        text = asyncio.run(measure(scenario, clients, prefix))
        # A dead server would look cheap.
        if any(server.process.poll() is not None for server in servers):
            raise SystemExit(f"a server of '{scenario.name}' has exited")
        if scenario.has_table:
            clients.server.call("POST", "/sync")
            clients.check(prefix.dataset())
    return text


def run(directory: Path) -> None:
    with s3.store(directory) as port, ThreadPoolExecutor(len(SCENARIOS)) as pool:
        for text in pool.map(partial(play, directory, port), range(len(SCENARIOS)), SCENARIOS):
            print(text, flush=True)
