"""Compaction keeps a table small and its rows right, beside merges and other programs."""

import random
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from support.server import by_key, columns, error, ok
from support.tables import stray_files
from support.waiting import eventually

NO_GRACE = ("--gc-grace", "0s")


def test_small_and_dirty_fragments_are_compacted_unasked(server):
    server.create(freshness="1s")
    model = {}
    for batch in range(12):
        rows = dict.fromkeys(range(batch * 50, batch * 50 + 100), str(batch))
        server.upsert(rows)
        server.sync()
        model |= rows
    eventually(lambda: len(server.dataset().get_fragments()) < 4)
    assert server.rows() == model
    server.optimize()
    [fragment] = server.dataset().get_fragments()
    assert fragment.physical_rows == len(model)
    server.upsert({0: "after"})
    assert server.rows() == model | {0: "after"}


@pytest.mark.parametrize("stable_row_ids", [False, True])
def test_merges_go_on_during_a_compaction_and_their_deletions_are_carried(
    serve, disk, stable_row_ids
):
    server = serve(env=disk.env)
    server.create(stable_row_ids=stable_row_ids)
    model = {}
    for start in (0, 100, 200):
        model |= dict.fromkeys(range(start, start + 100), "old")
        server.upsert({key: model[key] for key in range(start, start + 100)})
        server.sync()
    with ThreadPoolExecutor() as pool:
        with disk.during("stall", "_memwal_claims/"):
            optimizing = pool.submit(server.optimize)
            eventually(lambda: list(server.path().glob("_memwal_claims/*")))
            # The second of these empties a fragment that the compaction has read.
            for keys in (range(0, 300, 7), range(100, 200)):
                model |= dict.fromkeys(keys, "new")
                server.upsert(dict.fromkeys(keys, "new"))
                assert server.rows() == model
        optimizing.result()
    assert server.rows() == model
    assert not {0, 1, 2} & {fragment.fragment_id for fragment in server.dataset().get_fragments()}
    server.dataset().validate()


def test_a_compaction_that_loses_twenty_commits_completes_and_leaves_no_files(serve, disk):
    server = serve(*NO_GRACE, env=disk.env)
    server.create(retain="0s")
    for start in (0, 100):
        server.upsert(dict.fromkeys(range(start, start + 100), "a"))
        version = server.sync() + 1  # The compaction first reserves its fragment's id.

    def hold(version):
        disk.set("stall", f"_transactions/{version}-")

    hold(version)
    with ThreadPoolExecutor() as pool:
        optimizing = pool.submit(server.optimize)
        try:
            for key in range(20):
                eventually(lambda v=version: list(server.path().glob(f"_transactions/{v}-*#*")))
                server.dataset().delete(f"id = {key}")
                version += 1
                hold(version)
        finally:
            hold("never")
        optimizing.result()
    assert by_key(server.dataset().to_table()) == dict.fromkeys(range(20, 200), "a")
    assert [fragment.fragment_id for fragment in server.dataset().get_fragments()] in ([2], [3])
    assert stray_files(server.dataset(), server.path()) == []


def test_wide_rows_are_not_rewritten_every_round(serve):
    server = serve(*NO_GRACE)
    server.create(columns=columns(id="int64", v="binary"), retain="0s")
    chance = random.Random(1)
    for start in range(0, 500, 50):
        values = [chance.randbytes(1_000_000) for _ in range(50)]
        server.write(pa.table({"id": range(start, start + 50), "v": values}))
        server.optimize()
    assert server.dataset().count_rows() == 500
    assert server.dataset().to_table(filter="id = 499")["v"].to_pylist() == values[-1:]
    assert server.metrics()['memwal_compacted_bytes_total{table="t"}'] < 1.5 * 500e6
    sizes = [path.stat().st_size for path in server.path().glob("data/*")]
    assert max(sizes) <= 256 << 20 and sum(sizes) < 510e6


def test_a_key_keeps_its_row_id_and_its_version_columns_are_right(server):
    server.create(stable_row_ids=True, shards=2)
    lineage = ["id", "_rowid", "_row_created_at_version", "_row_last_updated_at_version"]

    def read():
        rows = server.dataset().to_table(columns=lineage).to_pylist()
        return {row["id"]: tuple(row[name] for name in lineage[1:]) for row in rows}

    server.upsert(dict.fromkeys(range(100), "a"))
    before_first = server.status()["version"]
    first = server.sync()
    before = read()
    assert all(
        before_first < created == updated <= first for _, created, updated in before.values()
    )

    server.upsert(dict.fromkeys([200, *range(60, 20, -1), 201], "b"))
    server.delete([0])
    second = server.sync()
    after = read()
    for key in range(1, 100):
        assert after[key][:2] == before[key][:2]
        assert first < after[key][2] <= second if 20 < key <= 60 else after[key] == before[key]
    assert all(first < after[key][1] == after[key][2] for key in (200, 201))
    assert len({row_id for row_id, *_ in [*after.values(), before[0]]}) == 102

    server.optimize()
    assert len(server.dataset().get_fragments()) == 1
    assert read() == after
    assert server.dataset()._take_rows([after[40][0]])["v"].to_pylist() == ["b"]


def test_a_failing_job_shows_backs_off_and_holds_nothing_else_back(serve, disk):
    server = serve(env=disk.env)
    failures = 'memwal_job_failures_total{table="t",job="compaction"}'
    with disk.during("fail", "/t.lance/_memwal_claims"):
        for table in ("t", "other"):
            server.create(table, freshness="1s")
            for key in range(5):
                server.upsert({key: "a"}, table)
                server.sync(table)
        eventually(lambda: "compaction failed" in (server.status()["last_error"] or ""))
        eventually(lambda: server.status("other")["fragments"] < 4)
        assert 1 <= server.metrics()[failures] < 20
        error(server.call("POST", "tables/t/optimize"), 503)
        ok(server.post([{"id": 5, "v": "a"}]))
    eventually(lambda: server.status()["fragments"] < 4 and not server.status()["last_error"])
    assert server.rows() == dict.fromkeys(range(6), "a")
