"""Acknowledged writes survive kills, power loss, failing syncs and takeovers."""

import signal
import time

import pyarrow as pa
import pytest

from support.server import by_key, error, ok
from support.waiting import eventually
from support.workload import Workload

BUSY = {"freshness": "200ms", "retain": "2s"}


def kill_under_load(server, workload):
    workload.start(server)
    eventually(lambda: workload.acknowledged() >= 10)
    time.sleep(workload.random.uniform(0, 1))
    server.kill()
    workload.stop()


@pytest.mark.parametrize(("seed", "shards"), [(1, 1), (2, 4)])
def test_sigkill_at_random_moments_loses_nothing(serve, seed, shards):
    server = serve("--gc-grace", "1s")
    server.create(shards=shards, **BUSY)
    workload = Workload(seed)
    for _ in range(8):
        kill_under_load(server, workload)
        by_key(server.dataset().to_table())
        server.start()
        server.sync()
        assert server.terminate() == 0
        workload.check(by_key(server.dataset().to_table()))
        server.start()
    server.kill()
    server.dataset().validate()


@pytest.mark.parametrize("seed", range(4))
def test_power_loss_at_a_random_moment_loses_nothing(serve, disk, tmp_path, seed):
    disk.set("record", "/")
    server = serve("--gc-grace", "0s", env=disk.env)
    server.create(shards=2, freshness="200ms", retain="0s")
    workload = Workload(seed)
    kill_under_load(server, workload)
    survivor = serve(data=disk.after_power_loss(server.data, tmp_path / "survivor"))
    survivor.sync()
    survivor.kill()
    workload.check(by_key(survivor.dataset().to_table()))


def survives_power_loss_at_every_level(serve, disk, tmp_path):
    disk.set("record", "/")
    server = serve(env=disk.env)
    server.create(freshness="1h")
    server.upsert({1: "base", 2: "replaced"})
    server.sync()
    server.upsert({2: "base"})
    server.sync()
    disk.set("fail", "t.lance/data")
    server.upsert({3: "generation"})
    error(server.call("POST", "tables/t/sync"), 503)
    server.upsert({4: "log"})
    server.kill()

    survivor = serve(data=disk.after_power_loss(server.data, tmp_path / "survivor"))
    if survivor.call("POST", "tables/t/sync").status_code != 200:
        return False
    try:
        return survivor.rows() == {1: "base", 2: "base", 3: "generation", 4: "log"}
    except (OSError, ValueError, pa.ArrowException):
        return False


def test_the_log_generations_and_commits_are_all_synced(serve, disk, tmp_path):
    assert survives_power_loss_at_every_level(serve, disk, tmp_path)


@pytest.mark.parametrize(
    "left_out", ["/wal", "_gen_", "/manifest", "/_versions", "/_deletions", "t.lance/data"]
)
def test_that_check_notices_a_sync_that_is_left_out(serve, disk, tmp_path, left_out):
    disk.set("skip", left_out)
    assert not survives_power_loss_at_every_level(serve, disk, tmp_path)


def test_a_write_whose_sync_fails_is_not_acknowledged_and_can_be_repeated(serve, disk):
    server = serve(env=disk.env)
    server.create(key=[])
    row, once = {"id": 1, "v": "a"}, {"idempotency-key": "k"}
    with disk.during("fail", "/wal"):
        assert "storage failed" in error(server.post(row, headers=once), 503)["message"]
    server.write(row, headers=once)
    server.crash_and_restart()
    assert server.rows() == {1: "a"}


def test_rows_whose_flush_failed_are_there_after_a_kill(serve, disk):
    server = serve(env=disk.env)
    server.create()
    with disk.during("fail", "_gen_"):
        server.upsert({1: "A"})
        error(server.call("POST", "tables/t/sync"), 503)
        assert "storage failed" in server.status()["last_error"]
        server.upsert({2: "B"})
        server.kill()
    assert server.start().rows() == {1: "A", 2: "B"}


@pytest.mark.parametrize("dropped", [False, True])
def test_a_replaced_writer_gets_nothing_acknowledged_even_after_collection(serve, dropped):
    old = serve()
    old.create()
    old.upsert({1: "old"})
    old.suspend()
    new = serve("--gc-grace", "0s")
    if dropped:
        ok(new.call("DELETE", "tables/t"))
        new.create()
    new.upsert({2: "new"})
    new.optimize()
    old.process.send_signal(signal.SIGCONT)
    assert error(old.post([{"id": 3, "v": "late"}]), 503)["code"] == "moved"
    new.crash_and_restart()
    assert new.rows() == ({2: "new"} if dropped else {1: "old", 2: "new"})
