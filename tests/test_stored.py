"""What an earlier release stored opens whole. The archives are never written again."""

import itertools
import json
import tarfile
import time
from pathlib import Path

import lance
import lancedb
import pytest

from support.disk import compile_shim
from support.server import error, ok
from support.tables import mem_wal_traces
from support.waiting import eventually

TOPIC, ONCE = "stored", {"idempotency-key": "first"}


def send_last_stored(topic):
    """A source checks that the topic still has the last record that it applied."""
    topic.send_ids([4], timestamp=1_700_000_000_000)


def long_key(number):
    """A few hundred of these do not fit in a small memory."""
    return f"{number:05}" * 2000


@pytest.fixture(scope="module")
def topic(broker):
    topic = broker.topic(name=TOPIC)
    topic.send({"id": n, "v": "new"} for n in range(4))
    send_last_stored(topic)
    topic.send({"id": n, "v": "new"} for n in range(5, 7))
    return topic


@pytest.fixture(scope="module")
def clock(tmp_path_factory):
    return compile_shim(tmp_path_factory.mktemp("clock"), "clock")


def unpack(number, directory):
    """Returns when the archive was written."""
    with tarfile.open(Path(__file__).with_name("stored") / f"format{number}.tar.xz") as tar:
        # The Python of Debian 12 has no filters.
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(directory)
        return max(member.mtime for member in tar)


def set_back(clock, written):
    """Idempotency keys and deletes are remembered only for a while, so the clock is set back."""
    return {"LD_PRELOAD": str(clock), "CLOCK_BEHIND_SECONDS": str(int(time.time() - written) - 60)}


def assert_whole(server, number):
    server.write([{"id": key, "v": "base", "n": 1} for key in range(4)], headers=ONCE)
    assert server.rows() == {0: "base", 1: "generation", 2: "log"}
    assert server.write({"id": 3, "v": "late", "n": 8})["stale"] == (number >= 2)


def format_of(dataset):
    return json.loads(dataset.config()["memwal.table"])["format"]


def is_migrated(dataset):
    return format_of(dataset) == 3 and not mem_wal_traces(dataset)


@pytest.mark.parametrize("number", [1, 2, 3])
def test_rows_keys_and_offsets_at_every_level_are_there(serve, topic, clock, tmp_path, number):
    then = set_back(clock, unpack(number, tmp_path))
    assert lance.dataset(tmp_path / "data/t.lance").to_table()["v"].to_pylist() == ["base"] * 3
    # This broker's topic has another id. A nil one is taken for whichever topic has the name.
    [starts] = tmp_path.glob("data/records.lance/_memwal_sources/*/*.json")
    starts.write_text(json.dumps(json.loads(starts.read_text()) | {"topic_id": "0" * 32}))
    server = serve(config=topic.source(table="records"), env=then)
    assert_whole(server, number)
    server.drained(7)
    assert server.rows("records") == {n: f"v{n}" if n < 5 else "new" for n in range(7)}


def test_a_published_index_and_endless_retention_are_kept(serve, tmp_path):
    unpack(3, tmp_path)
    server = serve()
    assert server.rows("published") == {0: "base", 1: "log"}
    definition = server.definition("published")
    assert (definition["mem_wal_index"], definition["retain"]) == (True, "forever")
    assert mem_wal_traces(server.dataset("published")) == {"index", "marker"}


def test_stored_key_files_and_delete_files_answer(serve, clock, tmp_path):
    server = serve("--memory", "16MiB", env=set_back(clock, unpack(3, tmp_path)))
    files = set(server.path("spilled").glob("_memwal_keys/*"))
    late = [{"id": long_key(number), "n": 4} for number in range(0, 810, 10)]
    assert server.write(late, "spilled")["stale"] == 80
    assert server.synced("spilled").num_rows == 601
    assert files and files == set(server.path("spilled").glob("_memwal_keys/*"))


@pytest.mark.parametrize("number", [1, 2])
def test_an_old_table_becomes_an_ordinary_one_when_it_is_opened(serve, tmp_path, number):
    unpack(number, tmp_path)
    server = serve()
    assert server.rows("records") == {n: f"v{n}" for n in range(5)}
    assert server.rows() == {0: "base", 1: "generation", 2: "log"}
    for name in ("t", "records"):
        assert (format_of(server.dataset(name)), mem_wal_traces(server.dataset(name))) == (3, set())
        assert server.definition(name)["mem_wal_index"] is False
        server.check(name)

    ok(server.define(indexes=[{"column": "v", "type": "fts"}]))
    server.optimize()
    table = lancedb.connect(server.data).open_table("t")
    assert table.search("generation", query_type="fts").to_arrow()["id"].to_pylist() == [1]
    table.merge_insert("id").when_matched_update_all().execute([{"id": 0, "v": "theirs", "n": 3}])
    server.write({"id": 1, "v": "ours", "n": 3})
    assert server.rows() == {0: "theirs", 1: "ours", 2: "log"}


@pytest.mark.parametrize("number", [1, 2])
def test_a_kill_at_any_commit_of_a_migration_loses_nothing(
    new_server, disk, clock, tmp_path, number
):
    for commits in itertools.count():
        directory = tmp_path / f"after{commits}"
        then = set_back(clock, unpack(number, directory))
        both = disk.env | then | {"LD_PRELOAD": f"{clock}:{disk.env['LD_PRELOAD']}"}
        server = new_server(data=directory / "data", env=both)
        first = server.dataset().version
        # These names count down.
        held = f"t.lance/_versions/{2**64 - 2 - first - commits}.manifest"

        def is_held_or_done(server=server, held=held):
            return list(server.data.glob(f"{held}#*")) or is_migrated(server.dataset())

        with disk.during("stall", held):
            server.launch()
            eventually(is_held_or_done, 20)
            server.kill()
        left = server.dataset()
        was_done = is_migrated(left)
        # An earlier release would take a missing index for a new table's, so it must refuse.
        assert "index" in mem_wal_traces(left) or format_of(left) == 3
        server.check()

        assert_whole(server.start(), number)
        assert is_migrated(server.dataset())
        server.kill()
        if was_done:
            break


def test_a_newer_format_is_refused_by_its_number(serve, tmp_path):
    unpack(2, tmp_path)
    dataset = lance.dataset(tmp_path / "data/t.lance")
    settings = dataset.config()["memwal.table"].replace('"format":2', '"format":99')
    dataset.update_config({"memwal.table": settings})
    assert "format 99" in error(serve().post({"id": 1}), 503)["message"]
