"""A copy of the data directory, from a stopped server or from a snapshot, is a whole backup."""

import shutil
import subprocess

import lance
import pytest

from support.pausing import frozen
from support.server import BINARY, by_key
from support.tables import COLUMNS, INDEXES, check_indexes, indexed_rows
from support.waiting import eventually
from support.workload import Workload


def copy(source, target):
    subprocess.run(["cp", "-a", source, target], check=True)
    return target


def restore(serve, original, backup, **options):
    """The original goes first, so that nothing can still be read from there."""
    original.kill()
    shutil.rmtree(original.data)
    return serve(data=copy(backup, backup.with_name("restored")), **options)


def assert_passes_check(backup):
    command = [BINARY, "check", "--data", backup]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr


def write_event(server, number):
    server.write({"id": number, "v": "once"}, "events", headers={"idempotency-key": f"k{number}"})


@pytest.mark.parametrize("method", ["stopped", "snapshot"])
def test_a_backup_has_all_rows_idempotency_keys_and_indexes(serve, tmp_path, method):
    server, backup = serve("--gc-grace", "1s"), tmp_path / "backup"
    # Each of these two tables has rows in its base table, and newer ones in its log.
    server.create("indexed", columns=COLUMNS, indexes=INDEXES, freshness="1h")
    indexed, newer = {key: key % 7 for key in range(3000)}, dict.fromkeys(range(2950, 3050), 8)
    server.write(indexed_rows(indexed), "indexed")
    server.optimize("indexed")
    server.write(indexed_rows(newer), "indexed")
    server.create("events", key=[], freshness="1h")
    write_event(server, 1)
    server.sync("events")
    write_event(server, 2)

    server.create(shards=2, freshness="200ms", retain="2s")
    workload = Workload(seed=1)
    workload.start(server)
    eventually(lambda: workload.acknowledged() >= 40 and server.dataset().count_rows())
    if method == "stopped":
        assert server.terminate() == 0
        copy(server.data, backup)
    else:
        with frozen(server):
            copy(server.data, backup)
            server.kill()
    workload.stop()

    restored = restore(serve, server, backup)
    workload.check(restored.rows())
    for number in (1, 2, 3):
        write_event(restored, number)
    assert restored.rows("events") == {1: "once", 2: "once", 3: "once"}
    # Read from the backup itself, where no server can have built them again.
    saved = lance.dataset(backup / "indexed.lance")
    check_indexes(saved, by_key(saved.to_table()))
    restored.optimize("indexed")
    assert restored.rows("indexed") == indexed | newer
    check_indexes(restored.dataset("indexed"), indexed | newer)
    assert_passes_check(backup)


def test_a_restored_source_reads_what_came_after_the_backup_exactly_once(serve, broker, tmp_path):
    topic = broker.topic(partitions=2)
    topic.send_ids(range(300))
    server = serve(config=topic.source())
    server.drained(300)
    assert server.terminate() == 0
    backup = copy(server.data, tmp_path / "backup")

    # The original reads on, which moves the group's offsets in the broker past the backup's.
    topic.send_ids(range(300, 600))
    server.start().drained(600)
    assert server.terminate() == 0
    topic.send_ids(range(600, 900))

    restored = restore(serve, server, backup, config=topic.source())
    restored.drained(900)
    assert restored.rows() == {n: f"v{n}" for n in range(900)}
    assert_passes_check(backup)
