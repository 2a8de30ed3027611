"""Indexes are created, caught up, retrained and dropped, and stay right."""

import contextlib
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from lance.commit import CommitConflictError

from support.server import by_key, error, ok
from support.tables import COLUMNS, INDEXES, check_indexes, indexed_rows, stray_files
from support.waiting import eventually


def write(server, model, values):
    server.write(indexed_rows(values))
    model.update(values)


def unindexed(server):
    return {index["column"]: index["unindexed_rows"] for index in server.status()["indexes"]}


def caught_up_generation(server, index):
    """pylance has no call for `index_catchup`, so this finds it in the latest manifest."""
    latest = min(server.path().glob("_versions/*.manifest"))
    entry = index.encode() + rb"\x12.\x0a\x12\x0a\x10.{16}\x10(.)"
    return re.search(entry, latest.read_bytes(), re.DOTALL)[1][0]


@pytest.mark.parametrize("stable_row_ids", [False, True])
def test_all_four_types_follow_upserts_deletes_and_compaction(serve, stable_row_ids):
    server = serve("--gc-grace", "0s")
    server.create(columns=COLUMNS, indexes=INDEXES, stable_row_ids=stable_row_ids, retain="0s")
    chance, model = random.Random(5), {}
    write(server, model, dict.fromkeys(range(3000), 0))
    for value in range(1, 5):
        server.optimize()
        write(server, model, dict.fromkeys(chance.sample(range(3500), 500), value))
        gone = chance.sample(list(model), 50)
        server.delete(gone)
        model = {key: kept for key, kept in model.items() if key not in gone}
    server.optimize()
    dataset = server.dataset()
    check_indexes(dataset, model)
    assert set(unindexed(server).values()) == {0}
    assert [index["segments"] for index in server.status()["indexes"]] == [1] * 4
    assert len(dataset.get_fragments()) == 1
    assert stray_files(dataset, server.path()) == []


def test_catch_up_is_incremental_unasked_and_recorded_and_then_the_table_rests(server):
    server.create(columns=COLUMNS, indexes=INDEXES[:1], freshness="1s", mem_wal_index=True)
    model = {}
    write(server, model, dict.fromkeys(range(20_000), 0))
    server.sync()
    eventually(lambda: unindexed(server) == {"v": 0})
    [first] = server.dataset().describe_indices()[-1].segments
    write(server, model, dict.fromkeys(range(20_000, 20_100), 1))
    server.sync()
    eventually(lambda: unindexed(server) == {"v": 0})
    [index] = [index for index in server.dataset().describe_indices() if index.field_names == ["v"]]
    assert (len(index.segments), index.segments[0].uuid) == (2, first.uuid)

    version = server.optimize()
    assert caught_up_generation(server, "memwal_btree_v") == 2
    server.crash_and_restart()
    time.sleep(3)  # Three rounds of maintenance.
    assert server.optimize() == version + 1  # The takeover's own.


def test_a_vector_index_waits_for_rows_and_is_trained_again_when_outgrown(server):
    server.create(columns=COLUMNS, indexes=INDEXES[3:])

    def partitions(rows):
        server.write(indexed_rows(dict.fromkeys(range(server.status()["base_rows"], rows), 0)))
        server.optimize()
        [index] = server.status()["indexes"]
        if index["segments"] == 0:
            return None
        assert index["unindexed_rows"] == 0
        return server.dataset().stats.index_stats(index["name"])["indices"][0]["num_partitions"]

    assert [partitions(rows) for rows in (100, 2100, 4000, 9000)] == [None, 2, 2, 8]


def test_a_put_adds_and_drops_indexes_but_leaves_other_programs_alone(server):
    server.create(columns=COLUMNS)
    server.write(indexed_rows(dict.fromkeys(range(100), 0)))
    server.sync()
    server.dataset().create_scalar_index("v", "BTREE", name="theirs")

    def names_after(**change):
        ok(server.define(**change))
        server.optimize()
        return [index["name"] for index in server.status()["indexes"]]

    assert names_after(indexes=INDEXES[:2]) == ["memwal_bitmap_color", "theirs"]
    assert names_after(freshness="5s") == ["memwal_bitmap_color", "theirs"]
    server.write(indexed_rows({100: 1}))
    assert names_after(indexes=[]) == ["theirs"]
    assert unindexed(server) == {"v": 0}
    for bad, advice in [
        ({"column": "v", "type": "fts"}, "does not work on int64"),
        ({"column": "nope", "type": "btree"}, "no column `nope`"),
        ({"column": "v", "type": "btree", "metric": "l2"}, "no `metric`"),
        ({"column": "v", "type": "hash"}, "unknown variant"),
    ]:
        assert advice in error(server.define(indexes=[bad]), 400)["message"]


@pytest.mark.parametrize(
    ("kind", "way"), [("BTREE", "row"), ("BITMAP", "row and kill"), ("ZONEMAP", "call")]
)
def test_another_programs_index_is_built_again_when_its_column_widens(server, kind, way):
    server.write([{"id": key, "n": key} for key in range(10)], key="id")
    server.sync()
    server.dataset().create_scalar_index("n", kind, name="theirs")

    def indexes():
        found = server.dataset().describe_indices()
        return [(i.name, i.index_type) for i in found if i.field_names == ["n"]]

    before = indexes()
    if way == "call":
        ok(server.column("PATCH", "n", type="float64"))
    server.write({"id": 10, "n": 5.7})
    if way == "row and kill":
        server.crash_and_restart()
    server.optimize()
    assert indexes() == before != []
    assert unindexed(server) == {"n": 0}
    scanner = server.dataset().scanner(filter="n > 5.5 AND n < 6.5")
    assert "@theirs" in scanner.explain_plan()
    assert by_key(scanner.to_table(), value="n") == {6: 6.0, 10: 5.7}


def test_odd_columns_can_be_indexed(server):
    odd = [
        {"name": "id", "type": "int64"},
        {"name": "My Text", "type": "string"},
        {"name": "never set", "type": "vector(3)"},
        {"name": "zeros", "type": "vector(3)"},
    ]
    indexes = [{"column": "My Text", "type": kind} for kind in ("btree", "bitmap", "fts")]
    indexes += [
        {"column": name, "type": "vector", "metric": "cosine"} for name in ("never set", "zeros")
    ]
    server.create(columns=odd, indexes=indexes)
    for start in (0, 1500):
        server.write(
            [{"id": start + n, "My Text": None, "zeros": [0, 0, n % 2]} for n in range(1500)]
        )
        version = server.optimize()
    assert server.optimize() == version
    assert unindexed(server)["My Text"] == 0
    server.delete(range(3000))
    server.optimize()
    server.write({"id": 1, "My Text": "back"})
    server.optimize()
    assert server.dataset().to_table(full_text_query="back")["id"].to_pylist() == [1]


@pytest.mark.parametrize("deferrals", [1, 2])
def test_a_compaction_keeps_the_indexes_whose_remap_another_program_has_deferred(server, deferrals):
    server.create(columns=COLUMNS, indexes=INDEXES, freshness="1h")
    model = {}
    write(server, model, {key: key % 9 for key in range(3000)})
    server.optimize()
    assert server.terminate() == 0
    for turn in range(1, deferrals + 1):
        server.dataset().delete(f"id < {turn * 500}")
        server.dataset().optimize.compact_files(defer_index_remap=True)
    model = {key: value for key, value in model.items() if key >= deferrals * 500}
    server.start()
    # The second compaction finds indexes that have no remap pending any more.
    for value in (1, 2):
        before = {fragment.fragment_id for fragment in server.dataset().get_fragments()}
        write(server, model, dict.fromkeys(range(2000, 3000), value))
        server.optimize()
        assert before.isdisjoint(each.fragment_id for each in server.dataset().get_fragments())
        check_indexes(server.dataset(), model)


@pytest.mark.parametrize("defer_index_remap", [False, True])
def test_pylance_deletes_appends_compacts_and_indexes_during_ingest(serve, defer_index_remap):
    server = serve("--gc-grace", "20s")
    server.create(columns=COLUMNS, indexes=INDEXES[1:], shards=2, freshness="300ms", retain="0s")
    chance, model, done = random.Random(9), {}, threading.Event()
    write(server, model, dict.fromkeys(range(3000), 0))
    server.optimize()

    def ingest():
        value = 0
        while not done.is_set():
            value += 1
            write(server, model, dict.fromkeys(chance.sample(range(2000), 100), value))
            time.sleep(0.1)

    def insist(action):
        """pylance gives up when one of our commits spoils its own."""

        def attempt():
            with contextlib.suppress(OSError, CommitConflictError):
                action(server.dataset())
                return True

        eventually(attempt)

    writer = threading.Thread(target=ingest)
    writer.start()
    try:
        for turn in range(4):
            low = 2000 + turn * 100
            insist(lambda dataset, low=low: dataset.delete(f"id >= {low} AND id < {low + 100}"))
            appended = dict.fromkeys(range(5000 + turn * 10, 5010 + turn * 10), turn)
            rows = indexed_rows(appended).cast(server.dataset().schema)
            insist(lambda dataset, rows=rows: dataset.insert(rows))
            model.update(appended)
            insist(lambda dataset: dataset.create_scalar_index("v", "BTREE", replace=True))
            insist(
                lambda dataset: dataset.optimize.compact_files(defer_index_remap=defer_index_remap)
            )
            insist(lambda dataset: dataset.optimize.optimize_indices())
    finally:
        done.set()
        writer.join()
    write(server, model, {5000: 1, 2999: 2})
    server.optimize()
    expected = {key: value for key, value in model.items() if not 2000 <= key < 2400}
    assert by_key(server.dataset().to_table()) == expected
    check_indexes(server.dataset(), expected)
    assert set(unindexed(server).values()) == {0}


def test_optimize_outlasts_a_run_of_commits_that_spoil_its_index(serve, disk):
    server = serve(env=disk.env)
    server.create(columns=COLUMNS, freshness="1h")
    write(server, {}, dict.fromkeys(range(100), 0))
    server.sync()
    seen = set()

    def hold_next_attempt_at(directory):
        """An attempt claims its index's name, and then writes the index."""

        def new_names():
            names = server.path().glob(f"{directory}/*")
            return {(directory, path.name.split("#")[0]) for path in names} - seen

        disk.set("stall", f"/{directory}/")
        eventually(lambda: new_names() or optimizing.done())
        seen.update(new_names())

    with ThreadPoolExecutor() as pool, disk.during("stall", "/_memwal_claims/"):
        ok(server.define(indexes=INDEXES[:1]))
        optimizing = pool.submit(server.optimize)
        for _ in range(7):
            hold_next_attempt_at("_memwal_claims")
            server.dataset().restore()
            hold_next_attempt_at("_indices")
    optimizing.result()
    assert len([name for directory, name in seen if directory == "_indices"]) == 7
    assert list(unindexed(server).values()) == [0]
    assert "failed" not in server.log


@pytest.mark.parametrize("stable_row_ids", [False, True])
def test_a_small_catch_up_leaves_no_old_value_in_a_large_index(server, stable_row_ids):
    server.create(columns=COLUMNS, indexes=INDEXES, stable_row_ids=stable_row_ids, freshness="1s")
    model = {}
    write(server, model, dict.fromkeys(range(9000), 0))
    server.optimize()
    for value in (1, 2):
        write(server, model, dict.fromkeys(range(0, 9000, 900), value))
        server.sync()
        eventually(lambda: set(unindexed(server).values()) == {0})
    check_indexes(server.dataset(), model)
    assert server.sql("SELECT count(*) AS n FROM t WHERE color <> 'c0'") == [{"n": 10}]
    assert len(server.search(text="common word2", k=10_000, columns=["id"])) == 9000
    assert server.search(text="word1") == []
