"""The embedding job: how busy it keeps a provider, what it costs writers, and what it skips."""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import requests

import workload
from harness import Server, serve, write_posts
from latency import pace
from provider import Counts, first_number
from trial import Trial, duration, require, scaled

DIMENSIONS, DELAY_SECONDS = 384, 0.05
BATCH_SIZE, CONCURRENCY = 32, 4  # The defaults.
BACKLOG_ROWS, RESENT_ROWS, LOAD_POST_ROWS = scaled(30_000), scaled(100_000), 5000
POSTS_PER_SECOND, POST_ROWS, PACED_SECONDS = 200, 10, duration(3)
PATIENCE_SECONDS = 300

WITH_JOB, WITHOUT_JOB = "memwal with the job", "memwal without it"
NEW, CHANGED = "new rows", "changed texts"
IN_FLIGHT, ALLOWED = f"{WITH_JOB}, calls at a time", "allowed at a time"
RESENT = "memwal, unchanged rows"


@dataclass
class Provider:
    url: str

    def counts(self) -> Counts:
        return Counts(**requests.get(f"{self.url}/_counts", timeout=60).json())

    def serve(
        self, place: Path, batch_size: int = BATCH_SIZE
    ) -> contextlib.AbstractContextManager[Server]:
        config = place.with_suffix(".toml")
        config.write_text(
            f'[providers.bench]\nurl = "{self.url}/v1"\nmodel = "bench"\n'
            f"batch_size = {batch_size}\nconcurrency = {CONCURRENCY}\n"
        )
        return serve(place, "--config", str(config))


@contextlib.contextmanager
def new_provider() -> Iterator[Provider]:
    script = Path(__file__).with_name("provider.py")
    command = [sys.executable, str(script), str(DIMENSIONS), str(DELAY_SECONDS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            yield Provider(f"http://127.0.0.1:{int(process.stdout.readline())}")
        finally:
            process.terminate()


def notes(ids: np.ndarray, random: np.random.Generator) -> pa.Table:
    """No two texts are the same, so each needs the provider."""
    return pa.table({"id": ids, "body": workload.random_strings(random, len(ids), 64)})


def create(server: Server, is_embedded: bool) -> None:
    vector: dict[str, object] = {"name": "embedding", "type": f"vector({DIMENSIONS})"}
    if is_embedded:
        vector["embed"] = {"from": "body", "provider": "bench"}
    columns = [{"name": "id", "type": "int64"}, {"name": "body", "type": "string"}, vector]
    server.call("PUT", json={"columns": columns, "key": ["id"]})


def load(server: Server, rows: pa.Table) -> None:
    for first in range(0, len(rows), LOAD_POST_ROWS):
        server.post(rows.slice(first, LOAD_POST_ROWS))
    server.call("POST", "/sync")


def await_vectors(server: Server) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (status := server.call("GET")["status"]["embeddings"][0])["waiting_rows"] != 0:
        if time.monotonic() > deadline:
            raise SystemExit(f"rows still wait after {PATIENCE_SECONDS} s: {status}")
        time.sleep(0.2)


def check(place: Path, written: pa.Table, is_embedded: bool) -> None:
    """Each key is there once with its newest text, and if embedded, with that text's vector."""
    newest = dict(zip(written["id"].to_pylist(), written["body"].to_pylist(), strict=True))
    found = lance.dataset(place / "t.lance").to_table()
    ids, texts = found["id"].to_pylist(), found["body"].to_pylist()
    if sorted(zip(ids, texts, strict=True)) != sorted(newest.items()):
        raise SystemExit(f"{place} does not hold what was written")
    expected = [first_number(text) if is_embedded else None for text in texts]
    if pc.list_element(found["embedding"], 0).to_pylist() != expected:
        raise SystemExit(f"{place} has a row without the vector of its text")


def resend(trial: Trial, rows: pa.Table) -> None:
    with tempfile.TemporaryDirectory(dir=trial.directory) as directory, new_provider() as provider:
        place = Path(directory) / "data"
        # Large batches only shorten the first filling, which is not measured.
        with provider.serve(place, batch_size=512) as server:
            create(server, is_embedded=True)
            load(server, rows)
            await_vectors(server)
        before = provider.counts().calls
        # A new server, so that its memory of recent answers cannot save a call.
        with provider.serve(place) as server:
            load(server, rows)
            await_vectors(server)
        trial.add(RESENT, provider.counts().calls - before, "calls")
        check(place, rows, is_embedded=True)


def run(trial: Trial) -> None:
    random, count = np.random.default_rng(0), POSTS_PER_SECOND * PACED_SECONDS * POST_ROWS
    backlog = notes(np.arange(BACKLOG_ROWS), random)
    paced = {
        NEW: notes(BACKLOG_ROWS + np.arange(count), random),
        CHANGED: notes(random.integers(BACKLOG_ROWS, size=count), random),
    }
    files = {kind: trial.directory / f"embedding {kind}.arrows" for kind in paced}
    for kind, rows in paced.items():
        write_posts(files[kind], rows, POST_ROWS)

    def memwal(name: str, place: Path) -> None:
        is_embedded = name == WITH_JOB
        with new_provider() as provider, provider.serve(place) as server:
            create(server, is_embedded)
            load(server, backlog)
            for kind, posts in files.items():
                times = pace(server, posts, POSTS_PER_SECOND, PACED_SECONDS, 1)
                trial.add(f"{name}, {kind}", float(np.median(times)), "ms")
            embedded = provider.counts().texts
            server.call("POST", "/sync")
            if is_embedded:
                require(0 < embedded < BACKLOG_ROWS, "the job did not run beside all the posts")
                await_vectors(server)
                counts = provider.counts()
                trial.add(IN_FLIGHT, counts.busy_seconds / counts.seconds, "calls")
                trial.add(ALLOWED, CONCURRENCY, "calls")
                trial.add(f"{name}, embedded", counts.texts / counts.seconds, "texts/s")
        check(place, pa.concat_tables([backlog, *paced.values()]), is_embedded)

    trial.alternate({WITH_JOB: memwal, WITHOUT_JOB: memwal})
    resend(trial, notes(np.arange(RESENT_ROWS), random))
