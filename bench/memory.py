"""Peak memory while clients post ten times the budget, faster than the server takes it."""

import http.client
import resource
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from urllib.parse import urlsplit

import numpy as np

import workload
from harness import Server, arrow_bytes, process_figure, serve

MIB = 1 << 20
BUDGETS = 10
# A case ends early if the server takes less than this, so that a stall cannot hang the run.
MIN_BYTES_PER_SECOND = 10_000_000
# More than a MemTable, so that a generation cannot shrink by holding the same values many times.
DISTINCT_BYTES = 64 * MIB
# The defaults would keep every file that a run writes.
KEEP = "5s"


@dataclass
class Case:
    name: str
    rows: workload.Rows
    memory_mib: int
    post_rows: int
    connections: int
    tables: int = 1


CASES = [
    Case("vectors", workload.vectors, 1024, post_rows=1_400, connections=512),
    Case("events", workload.rows, 512, post_rows=40_000, connections=128),
    Case("events in 20 tables", workload.rows, 512, post_rows=5_000, connections=1_000, tables=20),
    Case("vectors", workload.vectors, 256, post_rows=1_400, connections=256),
    Case("events", workload.rows, 256, post_rows=40_000, connections=128),
]


class Stream:
    """Posts that go to the tables in turn. Half of each is new keys, and half updates."""

    def __init__(self, case: Case) -> None:
        self.tables, self.new_keys = case.tables, case.post_rows // 2
        random = np.random.default_rng(7)
        marker = random.integers(1 << 62, size=case.post_rows)
        self.around_keys: list[list[bytes]] = []
        while True:
            body = arrow_bytes(case.rows(marker, random))
            self.around_keys.append(body.split(marker.tobytes()))
            if len(self.around_keys) * len(body) >= DISTINCT_BYTES:
                break
        self.post_bytes = len(body)
        self.posts_each = -(-BUDGETS * case.memory_mib * MIB // (len(body) * case.tables))
        self.posts = self.posts_each * case.tables

    def keys(self, number: int) -> np.ndarray:
        first = number // self.tables * self.new_keys
        end = first + self.new_keys
        updated = np.random.default_rng(number).integers(end, size=self.new_keys)
        return np.concatenate([np.arange(first, end), updated])

    def post(self, number: int) -> tuple[str, list[bytes]]:
        """Its path, and its body in pieces, of which only the keys are made anew."""
        turn, table = divmod(number, self.tables)
        before, after = self.around_keys[turn % len(self.around_keys)]
        return f"/api/v1/tables/t{table}/rows", [before, self.keys(number).tobytes(), after]

    def keys_of_table(self, table: int, accepted: list[int]) -> np.ndarray:
        is_written: np.ndarray = np.zeros(self.posts_each * self.new_keys, dtype=bool)
        is_written[0] = True  # The row that created the table.
        for number in accepted:
            if number % self.tables == table:
                is_written[self.keys(number)] = True
        return np.flatnonzero(is_written)


def send(server: Server, stream: Stream, connections: int) -> tuple[list[int], int]:
    """Repeats each post until it is accepted. Returns those that were, and the number of 429s."""
    numbers: SimpleQueue[int | None] = SimpleQueue()
    for number in [*range(stream.posts), *[None] * connections]:
        numbers.put(number)
    accepted: list[int] = []
    deadline = time.monotonic() + stream.posts * stream.post_bytes / MIN_BYTES_PER_SECOND

    def client(_: int) -> int:
        connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=600)
        refusals, number = 0, numbers.get()
        while number is not None and time.monotonic() < deadline:
            status = attempt(connection, *stream.post(number))
            refusals += status == 429
            if status == 200:
                accepted.append(number)
                number = numbers.get()
        connection.close()
        return refusals

    with ThreadPoolExecutor(connections) as clients:
        return accepted, sum(clients.map(client, range(connections)))


def attempt(connection: http.client.HTTPConnection, path: str, body: list[bytes]) -> int | None:
    try:
        connection.request("POST", path, body, {"content-length": str(sum(map(len, body)))})
        response = connection.getresponse()
        answer = response.read()
    except (BrokenPipeError, ConnectionResetError):
        # The server waits only so long for the rest of a body that it has refused.
        connection.close()
        return None
    if response.status not in (200, 429):
        raise SystemExit(answer.decode())
    return response.status


def measure(data: Path, case: Case) -> None:
    stream, names = Stream(case), [f"t{table}" for table in range(case.tables)]
    first_row = case.rows(np.arange(1), np.random.default_rng(0))
    with serve(data, "--memory", f"{case.memory_mib}MiB", "--gc-grace", KEEP) as server:
        tables = [Server(server.process, server.url, name) for name in names]
        for table in tables:
            table.call("POST", "/rows?key=id", data=arrow_bytes(first_row))
            table.call("PUT", json={"retain": KEEP})
        started = time.perf_counter()
        accepted, refusals = send(server, stream, case.connections)
        for table in tables:
            table.call("POST", "/sync")
        seconds = time.perf_counter() - started
        peak_mib = process_figure(server.process.pid, "status", "VmHWM") / 1024
        merges = server.metric("memwal_merge_duration_seconds_count")
        compacted = server.metric("memwal_compacted_bytes_total")
    for index, name in enumerate(names):
        workload.check_keys(data / f"{name}.lance", stream.keys_of_table(index, accepted))
    shutil.rmtree(data)
    print(
        f"  {case.name}, {case.connections:,} connections: peak {peak_mib:,.0f} MiB of "
        f"{case.memory_mib:,}, {peak_mib / case.memory_mib:.2f} times\n"
        f"    {len(accepted) * stream.post_bytes / 1e9:.2f} GB in {seconds:.0f} s, with "
        f"{refusals:,} 429s, {merges:.0f} merges and {compacted / 1e9:.2f} GB compacted",
        flush=True,
    )
    target_mib = max(1.2 * case.memory_mib, case.memory_mib + 128)
    if peak_mib > target_mib:
        print(f"    target missed: the peak may be {target_mib:,.0f} MiB")
    if len(accepted) < stream.posts:
        print(f"    target missed: only {len(accepted):,} of {stream.posts:,} posts got in")


def run(directory: Path) -> None:
    # The usual limit of 1,024 open files is too low for the clients, and for the server.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    for case in CASES:
        measure(directory / "data", case)
