"""Remembered deletes that do not fit in memory move to files, and still keep late writes out."""

import subprocess

import pyarrow as pa
import pytest

from support.server import BINARY, columns, error, ok
from support.waiting import eventually

DELETES, AT_ONCE = 100_000, 5_000
SMALL = ("--memory", "16MiB")


class Table:
    """Key n is deleted at the sequence n."""

    def __init__(self, server, key_type="int64", **definition):
        self.server, self.key = server, str if key_type == "string" else int
        types = columns(id=key_type, v="string", n="int64")
        server.create(columns=types, sequence="n", **definition)
        self.delete(range(DELETES))

    def rows(self, numbers, sequence):
        return pa.table({"id": list(map(self.key, numbers)), "n": list(map(sequence, numbers))})

    def delete(self, numbers, sequence=lambda n: n):
        for start in range(0, len(numbers), AT_ONCE):
            self.server.write(self.rows(numbers[start : start + AT_ONCE], sequence), op="delete")
        self.server.sync()

    def stale(self, numbers, sequence=lambda n: n - 1):
        return self.server.write(self.rows(numbers, sequence))["stale"]

    def files(self):
        return sorted(self.server.path().glob("_mem_wal/*/state/*/*.deletes"))

    def file_bytes(self):
        try:
            return sum(path.stat().st_size for path in self.files())
        except FileNotFoundError:
            return self.file_bytes()


def reshard_twice(server):
    ok(server.define(shards=3))
    server.crash_and_restart()
    ok(server.define(shards=1))


MOVES = {
    "nothing": lambda server: None,
    "a crash": lambda server: server.crash_and_restart(),
    "two reshardings": reshard_twice,
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("key_type", ["int64", "string"])
def test_no_delete_is_refused_and_each_keeps_a_late_write_out(serve, key_type, move):
    table = Table(serve(*SMALL), key_type, shards=2)
    assert table.files()
    # The later delete of a key counts, also if it has no sequence and so forgets the earlier one.
    table.delete(range(1, DELETES, 5), lambda n: n + 10)
    table.server.delete([table.key(2)])
    MOVES[move](table.server)

    assert table.stale(range(0, DELETES, 5)) == DELETES // 5
    assert table.stale(range(1, DELETES, 5), lambda n: n + 9) == DELETES // 5
    assert table.stale([2, DELETES]) == 0
    assert table.stale(range(3, DELETES, 5), lambda n: n) == 0
    assert table.server.synced().num_rows == DELETES // 5 + 2
    table.server.check()


def test_delete_files_stay_few_and_are_emptied_when_they_expire(serve):
    table = Table(serve(*SMALL))
    eventually(lambda: len(table.files()) <= 6)
    ok(table.server.define(shards=2))
    ok(table.server.define(remember_deletes="1s"))
    table.server.crash_and_restart()
    eventually(lambda: table.stale([0, 1]) == 0)
    table.server.crash_and_restart()
    eventually(lambda: table.file_bytes() < 2_000)
    table.server.crash_and_restart()
    assert table.stale([2, 3]) == 0


def test_a_restore_voids_the_deletes_that_it_undoes(serve):
    table = Table(serve(*SMALL))
    before = table.server.dataset()
    table.delete(range(DELETES, 2 * DELETES))
    table.server.dataset(version=before.version).restore()
    eventually(lambda: table.server.call("POST", "tables/t/sync").status_code == 503)
    ok(table.server.call("POST", "tables/t/resume"))
    assert table.stale(range(0, 2 * DELETES, 10)) == DELETES // 10


@pytest.mark.parametrize("way", ["missing", "emptied", "flipped"])
def test_a_lost_delete_file_stops_the_table_until_it_is_repaired(serve, way):
    table = Table(serve(*SMALL))
    server = table.server
    assert server.terminate() == 0
    largest = max(table.files(), key=lambda path: path.stat().st_size)
    contents = largest.read_bytes()
    for path in table.files():
        # A merge that the shutdown cut off may have left files that cover the same entries.
        if path == largest or way == "missing":
            path.unlink()
    if way != "missing":
        largest.write_bytes(b"" if way == "emptied" else bytes([contents[0] ^ 1]) + contents[1:])

    server.start()
    refusal = error(server.post(table.rows(range(0, DELETES, 5), lambda n: n - 1)), 503)
    assert "delete file" in refusal["message"]
    server.kill()
    assert "remembered deletes" in repair(server)
    server.start().check()
    assert table.stale(range(0, DELETES, 5)) < DELETES // 5


def repair(server):
    command = [BINARY, "repair", "t", "--yes", "--data", server.data]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result
    return result.stdout


@pytest.mark.parametrize("part", ["manifest/*.binpb", "state/*/*_0.state"])
def test_a_repair_of_another_file_keeps_the_delete_files(serve, part):
    table = Table(serve(*SMALL, "--gc-grace", "1h"))
    table.server.kill()
    paths = table.server.path().glob(f"_mem_wal/*/{part}")
    max(paths, key=lambda path: path.stat().st_mtime_ns).write_bytes(b"")
    repair(table.server)

    table.server.start()
    table.delete(range(DELETES, 2 * DELETES))
    table.server.crash_and_restart()
    assert table.stale(range(0, DELETES // 2, 5)) == DELETES // 10


def test_only_the_delete_files_in_use_matter_after_a_resharding(serve):
    table = Table(serve(*SMALL))
    ok(table.server.define(shards=2))
    table.server.kill()
    for path in table.files():
        path.write_bytes(b"")
    assert repair(table.server).count("is damaged") == 1

    ok(table.server.start().define(remember_deletes="4s"))
    table.server.crash_and_restart()
    eventually(lambda: "but is not in use" in table.server.log)
    assert table.stale([1]) == 0
