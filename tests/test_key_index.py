"""Keys that do not fit in memory move to key files, and every answer stays the same."""

import random
import shutil

import lance
import pyarrow as pa
import pytest

from support.server import by_key, columns, ok
from support.waiting import eventually

ROWS = 300_000
SMALL = ("--memory", "16MiB")


def fill(server, **definition):
    server.create(columns=columns(id="int64", v="int64"), **definition)
    for start in range(0, ROWS, 50_000):
        server.write(pa.table({"id": range(start, start + 50_000), "v": [0] * 50_000}))
    server.sync()


def key_files(server):
    return sorted(server.path().glob("_memwal_keys/*.keys"))


def test_merges_stay_right_when_the_key_index_does_not_fit(serve):
    server = serve(*SMALL)
    fill(server)
    server.write(pa.table({"id": range(0, ROWS, 7), "v": [1] * 42_858}))
    assert by_key(server.synced()) == {n: int(n % 7 == 0) for n in range(ROWS)}
    eventually(lambda: key_files(server))


def test_reads_stay_right_when_the_key_index_does_not_fit(serve):
    server = serve(*SMALL)
    fill(server, freshness="1h")
    server.upsert({5: 1})
    server.delete([6])
    assert server.lookup([4, 5, 6, -1]) == [{"id": 4, "v": 0}, {"id": 5, "v": 1}]
    assert server.sql("SELECT count(*) AS n, sum(v) AS v FROM t") == [{"n": 299_999, "v": 1}]


def test_a_table_that_fits_has_no_key_files(serve):
    server = serve()
    fill(server)
    server.optimize()
    assert not server.path().joinpath("_memwal_keys").exists()


def take_on(serve, tmp_path, keys):
    rows = pa.table({"id": keys, "v": [0] * len(keys)})
    lance.write_dataset(rows, tmp_path / "data" / "t.lance", max_rows_per_file=40_000)
    server = serve(*SMALL, data=tmp_path / "data")
    ok(server.define(key=["id"]), 201)
    return server


def test_a_start_reads_no_key_column_of_a_table_that_was_indexed(serve, tmp_path):
    server = take_on(serve, tmp_path, range(ROWS))
    eventually(lambda: key_files(server))
    server.optimize()
    files = key_files(server)
    server.kill()

    # A lookup that read these fragments' keys would fail.
    _, *others = server.dataset().get_fragments()
    for fragment in others:
        (server.path() / "data" / fragment.metadata.files[0].path).unlink()
    server.start()
    assert server.lookup([7, -1]) == [{"id": 7, "v": 0}]
    server.upsert({7: 1, ROWS: 1})
    server.sync()
    assert server.dataset().count_rows() == ROWS + 1
    assert key_files(server) == files


def flip_a_bit_in_each_block(path):
    damaged = bytearray(path.read_bytes())
    for position in range(100, len(damaged) * 9 // 10, 1024):
        damaged[position] ^= 1
    path.write_bytes(damaged)


HARMS = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "flipped": flip_a_bit_in_each_block,
}


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("harm", HARMS)
def test_damaged_key_files_change_no_answer_and_are_written_again(serve, tmp_path, harm, restarts):
    keys = [f"key {n}" for n in range(ROWS)]
    server = take_on(serve, tmp_path, keys)
    server.optimize()
    damaged = key_files(server)
    assert damaged
    for path in damaged:
        HARMS[harm](path)
    if restarts:
        server.crash_and_restart()

    some = keys[::997]
    assert server.lookup(some) == [{"id": key, "v": 0} for key in some]
    server.upsert(dict.fromkeys(some, 1))
    assert server.rows() == dict.fromkeys(keys, 0) | dict.fromkeys(some, 1)
    eventually(lambda: key_files(server) and not set(key_files(server)) & set(damaged))
    assert server.status()["last_error"] is None


def test_a_key_of_several_columns_is_found_in_key_files(serve):
    server = serve(*SMALL)
    server.create(columns=columns(v="int64", b="string", a="int32"), key=["a", "b"])
    for a in range(4):
        server.write(pa.table({"a": [a] * 50_000, "b": list(map(str, range(50_000)))}))
    server.optimize()
    assert key_files(server)
    server.write([{"a": 1, "b": "23", "v": 1}, {"a": 12, "b": "3", "v": 2}])
    rows = server.synced()
    assert (rows.num_rows, rows["v"].null_count) == (200_001, 199_999)


def test_a_writer_with_less_memory_than_the_merger_writes_the_key_files_itself(serve):
    serve("--role", "merger", "--memory", "1GiB")
    writer = serve("--role", "writer", *SMALL)
    fill(writer)
    assert writer.lookup([4, -1]) == [{"id": 4, "v": 0}]
    eventually(lambda: key_files(writer))
    assert writer.lookup([ROWS - 1, -1]) == [{"id": ROWS - 1, "v": 0}]


def test_one_huge_key_does_not_send_a_small_table_to_files(serve, tmp_path):
    for keys in (["x" * 100_000], [str(n) for n in range(1000)]):
        lance.write_dataset(pa.table({"id": keys}), tmp_path / "data" / "t.lance", mode="append")
    server = serve(*SMALL)
    ok(server.define(key=["id"]), 201)
    assert server.lookup(["7"]) == [{"id": "7"}]
    server.optimize()
    assert not key_files(server)


def test_key_files_go_with_the_fragments_that_they_cover(serve, tmp_path):
    server = take_on(serve, tmp_path, range(ROWS))
    server.optimize()
    before = sum(path.stat().st_size for path in key_files(server))
    server.dataset().delete("id % 10 > 0")
    server.optimize()
    assert sum(path.stat().st_size for path in key_files(server)) < before / 4
    assert server.lookup([10, 11]) == [{"id": 10, "v": 0}]


@pytest.mark.parametrize("count", [3, ROWS])
def test_a_deleted_row_may_have_had_no_key(serve, tmp_path, count):
    rows = pa.table({"id": [None, *range(1, count)], "v": [0] * count})
    dataset = lance.write_dataset(rows, tmp_path / "data" / "t.lance")
    dataset.delete("id IS NULL")
    server = serve(*SMALL, data=tmp_path / "data")
    ok(server.define(key=["id"]), 201)
    server.upsert({2: 1})
    server.optimize()
    assert server.rows() == dict.fromkeys(range(1, count), 0) | {2: 1}
    assert server.lookup([0, 2], version=1) == [{"id": 2, "v": 0}]
    server.check()


@pytest.mark.parametrize("seed", range(2))
def test_every_kind_of_change_agrees_with_a_model(serve, tmp_path, seed):
    chance, model = random.Random(seed), dict.fromkeys(range(ROWS), 0)
    server = take_on(serve, tmp_path, range(ROWS))
    server.optimize()

    def some_keys():
        return chance.sample(range(ROWS + 1000), chance.choice([1, 100, 5000]))

    def upsert(step):
        values = dict.fromkeys(some_keys(), step)
        server.upsert(values)
        model.update(values)

    def patch(_):
        keys = some_keys()
        server.write([{"id": key} for key in keys], op="patch")
        model.update({key: model.get(key) for key in keys})

    def delete(_):
        server.delete(keys := some_keys())
        for key in keys:
            model.pop(key, None)

    def update_elsewhere(step):
        server.sync()
        low = chance.randrange(ROWS)
        server.dataset().update({"v": str(step)}, f"id >= {low} AND id < {low + 9000}")
        model.update({key: step for key in range(low, low + 9000) if key in model})

    def lose_the_files(_):
        shutil.rmtree(server.path() / "_memwal_keys", ignore_errors=True)

    def restart(_):
        server.crash_and_restart()

    changes = [upsert, upsert, patch, delete, update_elsewhere, lose_the_files, restart]
    changes += [lambda _: server.sync(), lambda _: server.optimize()]
    for step in range(1, 21):
        chance.choice(changes)(step)
        keys = some_keys()[:200]
        assert server.lookup(keys) == [{"id": key, "v": model[key]} for key in keys if key in model]
        assert server.sql("SELECT count(*) AS n FROM t") == [{"n": len(model)}]
    assert server.rows() == model
