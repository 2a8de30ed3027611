"""Arrow posts until merged, beside the peers and the disk's limit."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa

import data
import disk
import peers
import workload
from data import Case, Start
from harness import Server, native, serve, timed
from trial import Trial, require

PATIENCE_SECONDS = 30
COMPACTING_PEERS = ("Lance merge_insert", "delta-rs")


@contextlib.contextmanager
def serving(case: Case, place: Path) -> Iterator[Server]:
    case.start.copy(place)
    with serve(place) as server:
        server.call("PUT", json={"key": ["id"]})
        os.sync()
        yield server


def post_all(case: Case, place: Path) -> float:
    """Returns rows per second."""
    with serving(case, place) as server:
        seconds = native("post", server.table_url, case.posts)
    case.check_lance(place / "t.lance", in_order=False)
    return len(case.changes) / seconds


def run_peer(case: Case, name: str, action: str, place: Path) -> list[float]:
    """Returns its seconds, without and with a sync."""
    path, found = case.start.copy(place, name), place / "found"
    seconds = peers.spawn(name, action, path, case.posts, case.commit_rows, found)
    case.check(pa.ipc.open_stream(pa.OSFile(str(found))).read_all(), in_order=True)
    return seconds


def race(trial: Trial, case: Case, variant: bool = False) -> None:
    rows = len(case.changes)

    def memwal(name: str, place: Path) -> None:
        trial.add(name, post_all(case, place), "rows/s")

    def peer(name: str, place: Path) -> None:
        seconds, with_sync = run_peer(case, name, "write", place)
        if variant and seconds > PATIENCE_SECONDS and name not in trial.figures:
            trial.left_out.append(name)
        else:
            trial.add_peer(name, rows, seconds, with_sync)

    def limit(name: str, place: Path) -> None:
        trial.add(name, rows / disk.two_copies(place, case.posts.read_bytes()), "rows/s")

    trial.alternate({"memwal": memwal, **dict.fromkeys(peers.PEERS, peer), disk.LIMIT: limit})


def plain(trial: Trial) -> None:
    race(trial, data.events(trial.directory))


def skewed(trial: Trial) -> None:
    race(trial, data.events_into(data.events(trial.directory).start, skewed=True), variant=True)


def strings(trial: Trial) -> None:
    start = Start(trial.directory, workload.with_string_keys, data.EVENTS)
    race(trial, data.events_into(start), variant=True)


def docs(trial: Trial) -> None:
    race(trial, data.docs(trial.directory))


def sustained(trial: Trial) -> None:
    case = data.sustained(trial.directory)
    rows = len(case.changes)

    def memwal(name: str, place: Path) -> None:
        with serving(case, place) as server:
            seconds = native("post", server.table_url, case.posts)
            seconds += timed(lambda: server.call("POST", "/optimize"))
            trial.add(name, rows / seconds, "rows/s")
            compacted = server.metric("memwal_compacted_bytes_total")
            trial.add(f"{name}, compacted", compacted / 1e6, "MB")
        case.check_lance(place / "t.lance", in_order=False)

    def peer(name: str, place: Path) -> None:
        trial.add_peer(name, rows, *run_peer(case, name, "sustain", place))

    trial.alternate({"memwal": memwal, **dict.fromkeys(COMPACTING_PEERS, peer)}, rounds=1)


def large(trial: Trial) -> None:
    def memwal(case: Case, name: str, place: Path) -> None:
        path, rows = case.start.copy(place), len(case.changes)
        with serve(place, "--memory", "2GiB") as server:

            def merge_one_row() -> None:
                server.call("PUT", json={"key": ["id"]})
                server.post(case.changes.slice(rows - 1))
                server.call("POST", "/sync")

            rebuild = timed(merge_one_row)
            os.sync()
            seconds = native("post", server.table_url, case.posts)
            # The key index follows a commit, and the next merge waits for it.
            merge_one_row()
            index_bytes = server.metric("memwal_key_index_bytes")
            require(index_bytes > 0, "the server reports no key index")
            trial.add(name, rows / seconds, "rows/s")
            trial.add(f"{name}, with the rebuild", rows / (rebuild + seconds), "rows/s")
            trial.add(f"{name}, rebuild", rebuild, "s")
            trial.add(
                f"{name}, key index", index_bytes / (case.start.count + rows / 2), "bytes/key"
            )
            trial.add(f"{name}, resident", server.megabytes(), "MB")
        case.check_lance(path, in_order=False)

    start = Start(trial.directory, workload.rows, 10 * data.EVENTS, peers.CHECKED)
    cases = {"2M": data.events(trial.directory), "20M": data.events_into(start)}
    trial.alternate({f"memwal on {size} rows": partial(memwal, cases[size]) for size in cases})
