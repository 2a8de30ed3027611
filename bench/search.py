"""Text and vector search under a stream of upserts, beside pylance on the same table at rest."""

import json
import subprocess
import time
from collections.abc import Callable
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import lance
import numpy as np
import pyarrow as pa

import workload
from harness import GENERATOR, Server, copy_table, serve, timed, write_posts
from trial import Trial, duration, require, scaled

ROWS, DIMENSIONS, WORDS, VOCABULARY, CLUSTERS = scaled(500_000), 384, 20, 30_000, 1000
POSTS_PER_SECOND, POST_ROWS = 20, 100
# The first unindexed fragments exist only after a merge, and the first catch-up comes after that.
WARM_SECONDS, MEASURED_SECONDS = duration(12), duration(20)
QUERIES, RECALL_QUERIES, K = 200, 50, 10
PROBES, REFINE_FACTOR = 20, 4  # memwal's defaults.
INDEXES = [{"column": "text", "type": "fts"}, {"column": "vector", "type": "vector"}]

KINDS = TEXT, VECTOR = "text", "vector"
LOADED, RESTING, PEER = "memwal under load", "memwal at rest", "pylance at rest"

# It is given the kind and the number of a query, and returns the keys that it finds.
Searcher = Callable[[str, int], list[int]]


class Corpus:
    """Words have the frequencies of Zipf's law, and vectors lie in overlapping clusters."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(7)
        self.centres = self.random.standard_normal((CLUSTERS, DIMENSIONS), dtype=np.float32)
        self.texts, self.vectors = self.sentences(QUERIES, 3), self.points(QUERIES)

    def sentences(self, count: int, length: int) -> list[str]:
        ranks = (VOCABULARY ** self.random.random((count, length))).astype(int)
        return [" ".join(f"w{rank}" for rank in line) for line in ranks.tolist()]

    def points(self, count: int) -> np.ndarray:
        noise = self.random.standard_normal((count, DIMENSIONS), dtype=np.float32)
        points: np.ndarray = self.centres[self.random.integers(CLUSTERS, size=count)] + 1.5 * noise
        return points

    def rows(self, ids: np.ndarray) -> pa.Table:
        vectors = pa.FixedSizeListArray.from_arrays(self.points(len(ids)).ravel(), DIMENSIONS)
        fields = [workload.SCHEMA.field("id"), ("text", pa.string()), ("vector", vectors.type)]
        return pa.table([ids, self.sentences(len(ids), WORDS), vectors], pa.schema(fields))

    def nearest(self, dataset: Any) -> list[set[int]]:
        """The true answers to the first vector queries."""
        table = dataset.to_table(columns=["id", "vector"])
        points = table["vector"].combine_chunks().values.to_numpy().reshape(-1, DIMENSIONS)
        lengths = np.einsum("ij,ij->i", points, points)
        distances = lengths - 2 * self.vectors[:RECALL_QUERIES] @ points.T
        best = np.argpartition(distances, K, axis=1)[:, :K]
        return [set(ids) for ids in table["id"].to_numpy()[best].tolist()]


def through_http(corpus: Corpus, server: Server) -> Searcher:
    url = urlsplit(f"{server.table_url}/search")
    connection, queries = HTTPConnection(url.netloc), {TEXT: corpus.texts}
    queries[VECTOR] = corpus.vectors.tolist()
    bodies = {
        kind: [json.dumps({kind: query, "k": K, "columns": ["id"]}).encode() for query in each]
        for kind, each in queries.items()
    }

    def search(kind: str, number: int) -> list[int]:
        connection.request("POST", url.path, bodies[kind][number])
        return [row["id"] for row in json.load(connection.getresponse())["rows"]]

    return search


def in_process(corpus: Corpus, dataset: Any) -> Searcher:
    def search(kind: str, number: int) -> list[int]:
        if kind == TEXT:
            found = dataset.to_table(
                ["id", "_score"], full_text_query=corpus.texts[number], limit=K
            )
        else:
            query = {"column": "vector", "q": corpus.vectors[number], "k": K}
            query |= {"minimum_nprobes": PROBES, "refine_factor": REFINE_FACTOR}
            found = dataset.to_table(["id", "_distance"], nearest=query)
        return list(found["id"].to_pylist())

    return search


def measure(trial: Trial, name: str, search: Searcher, warm: float, seconds: float) -> None:
    """One client asks without a pause, for text and for a vector in turn."""
    times: dict[str, list[float]] = {kind: [] for kind in KINDS}
    started, number = time.monotonic(), 0
    while (elapsed := time.monotonic() - started) < warm + seconds:
        for kind in KINDS:
            taken = timed(partial(search, kind, number % QUERIES))
            if elapsed >= warm:
                times[kind].append(taken * 1000)
        number += 1
    for kind in KINDS:
        trial.add(f"{name}, {kind}", float(np.median(times[kind])), "ms")
        if name == LOADED:
            trial.add(f"{name}, {kind}, p99", float(np.percentile(times[kind], 99)), "ms")


def recall(search: Searcher, truths: list[set[int]]) -> float:
    found = [len(truth & set(search(VECTOR, number))) for number, truth in enumerate(truths)]
    return 100 * sum(found) / (K * len(truths))


def run(trial: Trial) -> None:
    corpus, start = Corpus(), trial.directory / "search" / "t.lance"
    for first in range(0, ROWS, 100_000):
        ids = np.arange(first, min(first + 100_000, ROWS))
        lance.write_dataset(corpus.rows(ids), start, mode="append" if first else "create")
    with serve(start.parent) as server:
        server.call("PUT", json={"key": ["id"], "indexes": INDEXES, "retain": "0s"})
        server.call("POST", "/optimize")
    truths, seconds = corpus.nearest(lance.dataset(start)), WARM_SECONDS + MEASURED_SECONDS + 1
    count, posts = seconds * POSTS_PER_SECOND * POST_ROWS, trial.directory / "search.arrows"
    changed = workload.changed_ids(ROWS, count, corpus.random)
    write_posts(posts, corpus.rows(changed), POST_ROWS)

    def at_rest(name: str, search: Searcher) -> None:
        for number in range(QUERIES):
            for kind in KINDS:
                search(kind, number)
        measure(trial, name, search, 0, duration(3))
        trial.add(f"{name}, recall", recall(search, truths), "%")

    def memwal(_: str, place: Path) -> None:
        path = copy_table(start, place)
        with serve(place) as server:
            server.call("PUT", json={"retain": "1h"})
            search = through_http(corpus, server)
            at_rest(RESTING, search)
            flags = [f"--rate={POSTS_PER_SECOND}", f"--seconds={seconds}", "--connections=1"]
            command = [str(GENERATOR), "pace", server.table_url, str(posts), *flags]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as load:
                measure(trial, LOADED, search, WARM_SECONDS, MEASURED_SECONDS)
                delays = [float(word) for word in load.communicate()[0].split()]
            require(load.returncode == 0 and max(delays) < 1, "the upserts did not keep their pace")
            fresh = [set(search(VECTOR, number)) for number in range(RECALL_QUERIES)]
            server.call("POST", "/sync")
        after = corpus.nearest(lance.dataset(path))
        trial.add(f"{LOADED}, recall", recall(lambda _, number: list(fresh[number]), after), "%")
        workload.check_keys(path, np.union1d(np.arange(ROWS), changed))

    def peer(name: str, _: Path) -> None:
        at_rest(name, in_process(corpus, lance.dataset(start)))

    trial.alternate({"memwal": memwal, PEER: peer})
