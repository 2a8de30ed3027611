"""A disk that is full, read-only, down or hung is named in the answer, and the server heals."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from support.disk import OUTAGES
from support.server import by_key, columns, error
from support.waiting import eventually
from support.workload import Workload

TABLE = "/t.lance"
ROW, ONCE = {"id": 2, "v": "b"}, {"idempotency-key": "k"}
READABLE = ["full", "read_only"]


def assert_names(outage, response):
    refusal = error(response, 503)
    assert refusal["code"] == "unavailable"
    assert OUTAGES[outage] in refusal["message"]


def write_once_healed(server, rows, **options):
    eventually(lambda: server.post(rows, **options).status_code == 200)


def in_base_table(server, table="t"):
    """Asks nothing of the server."""
    return by_key(server.dataset(table).to_table())


@pytest.mark.parametrize("killed", [False, True], ids=["running", "killed"])
@pytest.mark.parametrize("outage", OUTAGES)
def test_a_write_is_refused_with_the_cause_and_its_repeat_lands_once(serve, disk, outage, killed):
    server = serve(env=disk.env)
    server.create(key=[], freshness="1h")
    server.create("other")
    server.upsert({1: "a"})
    with disk.during(outage, TABLE):
        for _ in range(2):
            assert_names(outage, server.post(ROW, headers=ONCE))
        server.upsert({1: "served"}, "other")
        assert server.rows("other") == {1: "served"}
        if killed:
            server.kill()
    if killed:
        server.start()
    write_once_healed(server, ROW, headers=ONCE)
    server.write(ROW, headers=ONCE)
    server.crash_and_restart()
    server.write(ROW, headers=ONCE)
    assert server.rows() == {1: "a", 2: "b"}


@pytest.mark.parametrize("part", ["_gen_", f"{TABLE}/_versions"], ids=["flush", "merge"])
@pytest.mark.parametrize("outage", OUTAGES)
def test_a_failed_flush_or_merge_shows_in_the_status_and_is_tried_again(serve, disk, outage, part):
    server = serve(env=disk.env)
    server.create(freshness="200ms")
    with disk.during(outage, part):
        server.upsert({1: "a"})
        assert OUTAGES[outage] in eventually(lambda: server.status().get("last_error"))
        assert_names(outage, server.call("POST", "tables/t/sync"))
        assert in_base_table(server) == {}
    eventually(lambda: in_base_table(server) == {1: "a"})
    eventually(lambda: not server.status().get("last_error"))


@pytest.mark.parametrize(
    ("part", "of_one_attempt"),
    [("_gen_", "_mem_wal/*/*_gen_*"), (f"{TABLE}/_transactions/", "_transactions/*#*")],
    ids=["flush", "merge"],
)
def test_a_sync_outlasts_the_failure_of_an_attempt_that_began_before_it(
    serve, disk, part, of_one_attempt
):
    server = serve(env=disk.env)
    server.create(freshness="200ms")
    with ThreadPoolExecutor() as pool, disk.during("stall", part):
        server.upsert({1: "a"})
        [doomed] = eventually(lambda: list((server.data / "t.lance").glob(of_one_attempt)))
        disk.set("fail", doomed.name)
        sync = pool.submit(server.sync)
        assert not wait([sync], timeout=1).done
    sync.result()
    assert in_base_table(server) == {1: "a"}
    assert doomed.name.split("#")[0] in server.log, "the first attempt has failed"


@pytest.mark.parametrize("outage", OUTAGES)
def test_outages_under_load_lose_nothing(serve, disk, outage):
    server = serve("--gc-grace", "1s", env=disk.env)
    server.create(shards=2, freshness="200ms", retain="2s")
    workload = Workload(seed=1)
    for _ in range(3):
        workload.start(server)
        eventually(lambda: workload.acknowledged() >= 20)
        with disk.during(outage, str(server.data)):
            eventually(lambda: all(client.refusal for client in workload.clients))
        workload.stop()
        assert [c.refusal for c in workload.clients if OUTAGES[outage] not in c.refusal] == []
        # These keys reach both shards, so no refused write is still on its way afterwards.
        write_once_healed(server, [{"id": -key} for key in range(1, 20)], op="delete")
        server.sync()
        workload.check(in_base_table(server))
    server.crash_and_restart()
    workload.check(server.rows())
    server.dataset().validate()


@pytest.mark.parametrize("outage", READABLE)
def test_reads_go_on_while_nothing_can_be_written(serve, disk, outage):
    server = serve(env=disk.env)
    server.create(freshness="1h")
    server.upsert({1: "base", 3: "replaced"})
    server.sync()
    server.upsert({3: "log"})
    expected = [{"id": 1, "v": "base"}, {"id": 3, "v": "log"}]
    with disk.during(outage, str(server.data)):
        assert_names(outage, server.post(ROW))
        assert_names(outage, server.call("POST", "tables/t/sync"))
        assert server.lookup([1, 2, 3]) == expected
        assert server.sql("SELECT * FROM t ORDER BY id") == expected


@pytest.mark.parametrize("outage", OUTAGES)
def test_a_table_that_could_not_be_created_can_be_afterwards(serve, disk, outage):
    server = serve(env=disk.env)
    with disk.during(outage, TABLE):
        assert_names(outage, server.define(columns=columns(id="int64", v="string"), key=["id"]))
    server.create()
    server.write(ROW)
    assert server.rows() == {2: "b"}


@pytest.fixture
def crashed(serve, disk):
    """A server that was killed with a row in the log of each of two tables."""
    server = serve(env=disk.env)
    with disk.during("fail", "_gen_"):
        for table in ("t", "other"):
            server.create(table, shards=2, freshness="1s")
            server.upsert({1: "a"}, table)
        server.kill()
    return server


@pytest.mark.parametrize("outage", READABLE)
def test_a_server_that_starts_in_an_outage_stays_up_and_heals(crashed, disk, outage):
    with disk.during(outage, str(crashed.data)):
        server = crashed.start()
        assert_names(outage, server.post(ROW))
    write_once_healed(server, ROW)
    assert server.rows() == {1: "a", 2: "b"}


@pytest.mark.parametrize("outage", READABLE)
def test_it_then_merges_its_logs_without_being_asked(crashed, disk, outage):
    with disk.during(outage, str(crashed.data)):
        server = crashed.start()
        assert in_base_table(server) == in_base_table(server, "other") == {}
    eventually(lambda: in_base_table(server) == in_base_table(server, "other") == {1: "a"})


def test_a_write_whose_sync_hangs_is_given_up_and_its_repeat_lands_once(serve, disk):
    server = serve(env=disk.env)
    server.create(key=[])
    server.upsert({1: "a"})
    with disk.during("stall", f"{TABLE}/_mem_wal"):
        assert "did not answer" in error(server.post(ROW, headers=ONCE), 503)["message"]
    write_once_healed(server, ROW, headers=ONCE)
    server.upsert({3: "c"})
    assert server.rows() == {1: "a", 2: "b", 3: "c"}
