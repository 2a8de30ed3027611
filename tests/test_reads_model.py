"""Every kind of read agrees with a model, wherever the rows are and while they move."""

import contextlib
import json
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.server import BINARY, ok
from support.tables import COLUMNS, INDEXES, add_ballast, indexed_rows, vector_of

KEYS = 2500


def offline(server, sql):
    command = [BINARY, "sql", "--data", server.data, "--format", "json", sql]
    return json.loads(subprocess.check_output(command))["rows"]


def pairs(rows):
    return sorted((row["id"], row["v"]) for row in rows)


def check_reads(server, model, chance, select_all):
    keys = chance.sample(range(KEYS), 200)
    assert [(row["id"], row["v"]) for row in server.lookup(keys)] == [
        (k, model[k]) for k in keys if k in model
    ]
    response = server.call("GET", f"tables/t/rows/{keys[0]}")
    assert response.json().get("v") == model.get(keys[0])

    everything = sorted(model.items())
    assert pairs(server.sql(select_all)) == everything
    color = chance.randrange(3)
    colored = [(key, value) for key, value in everything if value % 3 == color]
    assert pairs(server.sql(f"SELECT id, v FROM t WHERE color = 'c{color}'")) == colored
    chosen = ", ".join(map(str, keys[:4]))
    expected = sum(key in model for key in keys[:4])
    assert server.sql(f"SELECT count(*) AS n FROM t WHERE id IN ({chosen})") == [{"n": expected}]

    # The query is a vector that some row has had, so a stale copy of that row would win.
    query = vector_of(keys[0], 0)
    distances = sorted((float(((vector_of(*pair) - query) ** 2).sum()), pair) for pair in colored)
    found = server.search(vector=query.tolist(), k=5, filter=f"color = 'c{color}'")
    assert [(row["id"], row["v"]) for row in found] == [pair for _, pair in distances[:5]]
    assert np.allclose(
        [row["_distance"] for row in found], [d for d, _ in distances[:5]], atol=1e-5
    )

    word = chance.randrange(5)
    matching = [(key, value) for key, value in everything if value % 5 == word and key < 900]
    search = {"text": f"word{word}", "filter": "id < 900", "columns": ["id", "v"]}
    assert pairs(server.search(k=KEYS, **search)) == matching
    few = pairs(server.search(k=7, **search))
    assert len(few) == min(7, len(matching)) and set(few) <= set(matching)


@pytest.mark.parametrize(
    ("seed", "shards", "stable_row_ids", "has_key_files"),
    [(1, 1, False, False), (2, 3, False, False), (3, 2, True, False), (4, 2, False, True)],
)
def test_reads_agree_with_a_model_through_every_move(
    serve, disk, seed, shards, stable_row_ids, has_key_files
):
    server = serve(
        "--gc-grace", "0s", "--memory", "16MiB" if has_key_files else "1GiB", env=disk.env
    )
    options = {
        "shards": shards,
        "stable_row_ids": stable_row_ids,
        "freshness": "1h",
        "retain": "0s",
    }
    server.create(columns=COLUMNS, indexes=INDEXES, **options)
    chance, model = random.Random(seed), dict.fromkeys(range(2000), 0)
    server.write(indexed_rows(model))
    if has_key_files:
        add_ballast(server)
    select_all = "SELECT id, v FROM t" + (" WHERE id >= 0" if has_key_files else "")
    steps = (
        ["upsert"] * 10 + ["delete"] * 5 + ["freeze", "flush", "merge", "optimize", "restart"] * 3
    )
    chance.shuffle(steps)
    # Failing syncs hold rows in frozen MemTables or in generations, until the next merge.
    holds = {
        "freeze": "_gen_",
        "flush": "t.lance/data",
        "merge": "never",
        "optimize": "never",
    }
    for value, step in enumerate(steps, 1):
        print(value, step)
        keys = chance.sample(range(KEYS), chance.choice([1, 30, 600]))
        if step in holds:
            disk.set("fail", holds[step])
        if step == "upsert":
            server.write(indexed_rows(dict.fromkeys(keys, value)))
            model |= dict.fromkeys(keys, value)
        elif step == "delete":
            server.delete(keys)
            model = {key: model[key] for key in model.keys() - keys}
        elif step == "restart":
            server.kill()
            assert pairs(offline(server, select_all)) == sorted(model.items())
            server.start()
        elif step == "optimize":
            server.optimize()
        else:
            server.call("POST", "tables/t/sync")
        check_reads(server, model, chance, select_all)


@pytest.mark.parametrize(("keyed", "grace"), [(True, "0s"), (True, "1h"), (False, "1h")])
def test_a_reader_never_sees_a_key_twice_missing_or_older_while_rows_move(serve, keyed, grace):
    server = serve("--gc-grace", grace)
    server.create(
        columns=COLUMNS, key=["id"] if keyed else [], shards=3, freshness="50ms", retain="0s"
    )
    keys, done = range(60), threading.Event()
    acknowledged = dict.fromkeys(keys, 0)
    server.write(indexed_rows(acknowledged))

    def write():
        chance, value = random.Random(4), 0
        while not done.is_set():
            value += 1
            values = dict.fromkeys(chance.sample(keys, 5) if keyed else [len(acknowledged)], value)
            server.write(indexed_rows(values))
            acknowledged.update(values)

    def optimize():
        while not done.wait(0.3):
            server.optimize()

    def watch(read):
        seen, reads = {}, 0
        while not done.is_set():
            floor = {
                key: max(value, seen.get(key, 0)) for key, value in acknowledged.copy().items()
            }
            rows = pairs(read())
            seen, reads = dict(rows), reads + 1
            assert len(seen) == len(rows)
            assert [key for key, value in floor.items() if seen.get(key, -1) < value] == []
        assert reads >= 1

    readers = [
        lambda: server.sql("SELECT id, v FROM t"),
        lambda: server.search(vector=[0] * 8, k=10_000, columns=["id", "v"]),
        lambda: server.search(text="common", column="text", k=10_000, columns=["id", "v"]),
        # Only the grace period protects a reader in another process.
        *([lambda: offline(server, "SELECT id, v FROM t")] if grace != "0s" else []),
        *([lambda: server.lookup(keys)] if keyed else []),
    ]
    with ThreadPoolExecutor(8) as pool, contextlib.ExitStack() as stack:
        stack.callback(done.set)
        running = [
            pool.submit(write),
            pool.submit(optimize),
            *(pool.submit(watch, r) for r in readers),
        ]
        first = server.status()["version"]
        while server.status()["version"] < first + 40 and not any(each.done() for each in running):
            time.sleep(0.1)
    for each in running:
        each.result()
    assert ok(server.call("GET", "tables/t"))["status"]["last_error"] is None
