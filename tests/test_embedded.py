"""Other programs open the data directory, and find Lance tables like any other."""

import itertools
import json
import subprocess
import sys

import lance
import lancedb
import pyarrow as pa
import pytest

from support import embedded
from support.install import install
from support.server import by_key, columns, error, memwal, ok, shard_id
from support.tables import mem_wal_traces
from support.waiting import eventually

COLUMNS = columns(id="int64", v="int64", text="string", vector="vector(8)")
INDEXES = {"v": "btree", "text": "fts", "vector": "vector"}


def answers(python, directory, between_steps):
    found = {}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, "-P", embedded.__file__, directory], **pipes) as script:
        for number, line in enumerate(script.stdout):
            step, answer = json.loads(line)
            found[step] = answer
            # Every step is followed by writes that replace rows, among them the script's own.
            between_steps(embedded.arrow([100 + number, 2000 + number, 3000 + number], 10 + number))
            print(file=script.stdin, flush=True)
    assert script.returncode == 0, f"it failed after {list(found)}"
    return found


def answers_of_a_plain_table(python, directory, rows):
    dataset = lance.write_dataset(rows, directory / "t.lance")
    dataset.create_scalar_index("v", "BTREE")
    dataset.create_scalar_index("text", "INVERTED")
    dataset.create_index("vector", "IVF_SQ", num_partitions=1)

    def upsert(rows):
        builder = lance.dataset(directory / "t.lance").merge_insert("id")
        builder.when_matched_update_all().when_not_matched_insert_all().execute(rows)

    return answers(python, directory, upsert)


@pytest.mark.parametrize("release", ["pinned", "newest"])
def test_a_live_table_answers_like_one_that_pylance_wrote(server, tmp_path, release):
    python = sys.executable if release == "pinned" else install("newest-lance")
    rows = embedded.arrow(range(1100), 0)
    expected = answers_of_a_plain_table(python, tmp_path / "plain", rows)

    indexes = [{"column": column, "type": kind} for column, kind in INDEXES.items()]
    server.create(columns=COLUMNS, indexes=indexes, shards=2, freshness="200ms")
    server.write(rows)
    server.optimize()
    negative = itertools.count(-1, -1)

    def upsert(rows):
        server.write(rows)
        server.sync()
        # This one is merged while the next step runs.
        server.write({"id": next(negative)})

    found = answers(python, server.data, upsert)
    assert list(found) == list(expected)
    for step in expected:
        assert found[step] == expected[step], step
    server.optimize()
    # The script's `add` repeats two keys, as it does in the plain table.
    stored = by_key(server.dataset().to_table(filter="id < 0"))
    assert sorted(stored) == list(range(-len(expected), 0))
    server.dataset().validate()
    server.check()


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist], ids=["dicts", "arrow"])
def test_an_embedded_merge_lands_and_the_server_goes_on(server, form):
    server.create(freshness="1h")
    server.upsert({1: "merged", 2: "merged"})
    server.sync()
    server.upsert({5: "logged"})
    theirs = [{"id": key, "v": "theirs"} for key in (2, 3, 4)]
    assert embedded.upsert(lancedb.connect(server.data).open_table("t"), form(theirs)) == [1, 2]
    server.upsert({4: "ours"})
    expected = {1: "merged", 2: "theirs", 3: "theirs", 4: "ours", 5: "logged"}
    assert server.rows() == expected
    server.crash_and_restart()
    assert server.rows() == expected


def define(server):
    server.create()


def infer(server):
    server.write({"id": 1, "v": "old"}, key="id")


def take_on(server):
    lance.write_dataset(pa.table({"id": [1], "v": ["old"]}), server.path())
    ok(server.define(key=["id"]), 201)


def reshard(server):
    server.create(shards=2)
    ok(server.define(shards=1))


@pytest.mark.parametrize("make", [define, infer, take_on, reshard])
def test_by_default_merge_progress_is_in_the_config_and_nothing_else_shows(server, make):
    make(server)
    assert server.definition()["mem_wal_index"] is False
    progress = []
    for value in ("first", "second"):
        server.upsert({1: value})
        merged = server.dataset(version=server.sync())
        assert mem_wal_traces(merged) == set()
        progress.append(json.loads(merged.config()["memwal.merged"])[shard_id(0)])
        server.crash_and_restart()
    assert 0 < progress[0] < progress[1]
    assert server.rows() == {1: "second"}


@pytest.mark.parametrize(
    ("kind", "call"), [("btree", "optimize"), ("bitmap", "optimize"), ("btree", "add")]
)
def test_a_table_that_only_a_newer_lance_can_write_stops_and_is_repaired(serve, kind, call):
    """With stable row ids, these calls set a writer flag that Lance 14 does not know."""
    server = serve("--gc-grace", "0s")
    server.create(stable_row_ids=True, indexes=[{"column": "v", "type": kind}], freshness="1h")
    model = {}

    def upsert(values):
        response = server.post([{"id": key, "v": value} for key, value in values.items()])
        if response.ok:
            model.update(values)
        return response

    ok(upsert(dict.fromkeys(range(100), "old")))
    server.optimize()
    for key in (1, 2):
        ok(upsert({key: "merged"}))
        server.sync()
    ok(upsert({3: "logged"}))
    table = lancedb.connect(server.data).open_table("t")
    table.add([{"id": 100, "v": "theirs"}])
    model[100] = "theirs"
    if call == "optimize":
        embedded.optimize(table)

    keys = itertools.count(200)
    eventually(lambda: not upsert({next(keys): "late"}).ok, 10)
    assert error(upsert({0: "refused"}), 503)["code"] == "stopped"
    found = memwal("check", "t", "--data", server.data)
    assert (found.returncode, "Lance" in found.stdout) == (1, True), found.stdout

    repaired = memwal("repair", "t", "--yes", "--data", server.data)
    assert repaired.returncode == 0, repaired.stdout + repaired.stderr
    ok(server.call("POST", "tables/t/resume"))
    ok(upsert({4: "repaired"}))
    assert server.rows() == model
    # Compaction must not carry along an index that we cannot read, nor collection trip on the flag.
    ok(server.define(retain="0s"))
    server.crash_and_restart()
    server.optimize()
    assert server.dataset().versions()[0]["version"] > 1
    table.checkout_latest()
    for value in set(model.values()):
        rows = table.search().where(f"v = '{value}'").to_arrow()
        assert by_key(rows) == {key: v for key, v in model.items() if v == value}
    server.check()
