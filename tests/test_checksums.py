"""A flipped bit in a data file is found, named, and never carried into a new file."""

import contextlib
import json
import random
from concurrent.futures import ThreadPoolExecutor

import lance
import pyarrow as pa
import pytest

from support.server import error, memwal, ok
from support.waiting import eventually

MARK = 0x1234_5678_9ABC_DEF0


def texts(keys):
    """Random, so that they are stored as they are."""
    return {key: random.Random(key).randbytes(20).hex() for key in keys}


def data_files(server):
    files = [file for each in server.dataset().get_fragments() for file in each.data_files()]
    return [server.path() / "data" / file.path for file in files]


def recorded(server):
    return set(json.loads(server.dataset().config()["memwal.checksums"]))


@contextlib.contextmanager
def flipped(path, bit):
    sound = path.read_bytes()
    damaged = bytearray(sound)
    damaged[bit // 8] ^= 1 << bit % 8
    path.write_bytes(damaged)
    yield
    path.write_bytes(sound)


def in_a_value(path):
    """A bit whose flip changes an integer, and breaks nothing."""
    return 8 * path.read_bytes().index(MARK.to_bytes(8, "little"))


def merged(server, keys):
    server.upsert(texts(keys))
    server.sync()


def test_check_and_compaction_find_each_of_forty_flipped_bits(serve):
    server = serve()
    server.create(freshness="1h")
    merged(server, range(100))
    [path] = data_files(server)
    for round, bit in enumerate(random.Random(1).sample(range(8 * path.stat().st_size), 40)):
        merged(server, [round])
        with flipped(path, bit):
            checked = memwal("check", "--data", server.data)
            assert (checked.returncode, f"{path} is damaged" in checked.stdout) == (1, True), bit
            assert path.name in error(server.call("POST", "tables/t/purge"), 503)["message"], bit
            assert path in data_files(server)
            assert server.status()["damaged_files"] == [str(path)]
    server.optimize()
    assert server.status()["problems"] == []
    assert server.rows() == texts(range(100))


def test_maintenance_names_a_damaged_file_and_compacts_around_it(serve):
    server = serve()
    server.create(freshness="1s")
    merged(server, [MARK])
    [path] = data_files(server)
    with flipped(path, in_a_value(path)):
        for key in range(12):
            merged(server, [key])
        [problem] = eventually(lambda: server.status()["problems"])
        assert (problem["kind"], path.name in problem["message"]) == ("damaged_file", True)
        assert server.metrics()['memwal_table_problem{table="t",kind="damaged_file"}'] == 1
        assert server.command("status", "--check").returncode == 3
        assert path.name in error(server.call("POST", "tables/t/optimize"), 503)["message"]
        assert len(data_files(server)) == 2
        assert memwal("repair", "t", "--yes", "--data", server.data).returncode == 0
        assert server.rows() == texts(range(12))
        assert server.status()["damaged_files"] == []


@pytest.mark.parametrize("read", ["sql", "key", "lookup", "search"])
def test_a_read_that_fails_names_the_file(serve, read):
    server = serve()
    server.create()
    merged(server, range(100))
    [path] = data_files(server)
    server.kill()
    size = path.stat().st_size
    path.write_bytes(path.read_bytes()[: size - 200] + bytes(200))
    server.start()
    method, route, body = {
        "sql": ("POST", "sql", {"sql": "SELECT * FROM t"}),
        "key": ("GET", "tables/t/rows/1", None),
        "lookup": ("POST", "tables/t/lookup", {"keys": [{"id": 1}]}),
        "search": ("POST", "tables/t/search", {"text": "red", "column": "v"}),
    }[read]
    assert f"{path} is damaged" in error(server.call(method, route, json=body), 503)["message"]
    assert server.status()["damaged_files"] == [str(path)]
    assert server.call("POST", "sql", json={"sql": "SELECT nothing FROM t"}).status_code == 400


def test_a_wrong_query_is_not_blamed_on_a_file_that_another_is_failing_on(serve):
    server = serve()
    server.create()
    merged(server, range(100))
    [path] = data_files(server)
    server.kill()
    path.write_bytes(path.read_bytes()[:-200] + bytes(200))
    server.start()

    def statuses(sql):
        return {server.call("POST", "sql", json={"sql": sql}).status_code for _ in range(30)}

    with ThreadPoolExecutor() as pool:
        found = pool.map(statuses, ["SELECT * FROM t", "SELECT nothing FROM t", "SELEC 1"])
    assert list(found) == [{503}, {400}, {400}]


def test_a_flipped_bit_in_a_generation_is_not_merged(serve):
    writer = serve("--role", "writer", "--gc-grace", "1h")
    writer.create(freshness="200ms")
    writer.upsert(texts([MARK]))
    eventually(lambda: writer.status()["generations"])
    writer.kill()
    [path] = writer.path().glob("_mem_wal/*/*_gen_*/data/*.lance")
    with flipped(path, in_a_value(path)):
        server = serve("--gc-grace", "1h")
        assert path.name in eventually(lambda: server.status()["last_error"])
        assert server.dataset().count_rows() == 0
        assert memwal("repair", "t", "--yes", "--data", server.data).returncode == 0
        ok(server.call("POST", "tables/t/resume"))
        assert server.rows() == texts([MARK])


def test_every_file_that_memwal_writes_has_a_checksum_and_no_other(serve):
    def assert_all_recorded():
        assert recorded(writer) == {path.name for path in data_files(writer)}
        writer.check()

    # The large generation is written in parts, and linked by a process that has not written it.
    writer, _ = serve("--role", "writer"), serve("--role", "merger")
    writer.create()
    large = [random.Random(key).randbytes(500).hex() for key in range(12_000)]
    writer.write(pa.table({"id": range(12_000), "v": large}))
    first = writer.sync()
    assert data_files(writer)[0].stat().st_nlink == 2
    merged(writer, range(5000))
    assert_all_recorded()
    ok(writer.backfill([{"id": 1, "score": 0.5}]))
    ok(writer.call("POST", "tables/t/columns", json={"select": {"twice": "id * 2"}}))
    ok(writer.column("PATCH", "score", type="string"))
    assert_all_recorded()
    writer.optimize()
    assert_all_recorded()
    ok(writer.call("POST", "tables/t/restore", json={"version": first}))
    assert_all_recorded()
    ours = recorded(writer)
    lance.write_dataset(pa.table({"id": [-1], "v": ["theirs"]}), writer.path(), mode="append")
    writer.delete([0])
    writer.sync()
    assert recorded(writer) == ours
    writer.check()


def test_a_damaged_column_is_not_written_anew(server):
    server.create()
    merged(server, [1])
    ok(server.backfill([{"id": 1, "n": MARK}]))
    [_, path] = data_files(server)
    with flipped(path, in_a_value(path)):
        assert path.name in error(server.column("PATCH", "n", type="string"), 503)["message"]
    ok(server.column("PATCH", "n", type="string"))
    assert server.sql("SELECT n FROM t") == [{"n": str(MARK)}]
