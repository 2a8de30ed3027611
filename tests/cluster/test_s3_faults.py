"""What S3 may answer, and what may be wrong with the settings for it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.proxy import Proxy, Request, refusal
from support.retrying import Load
from support.s3 import KEY, SECRET
from support.waiting import eventually


def test_a_store_that_ignores_conditions_is_refused(new_server, proxy):
    def unconditional(request):
        del request.headers["if-none-match"]
        request.sign()
        return request.forward()

    proxy.answer = unconditional
    server = new_server(env=proxy.env)
    assert server.run() == 1
    assert "conditional writes" in server.log
    assert proxy.count("PUT", "/_memwal_probe/") >= 2


def lands_and_fails(request):
    request.forward()
    return refusal(500, "InternalError")


FAULTS = {
    "conflict": lambda _: refusal(409, "ConditionalRequestConflict"),
    "throttled": lambda _: refusal(503, "SlowDown"),
    "landed": lands_and_fails,
}
PLACES = {"entry": "/wal/", "shard_manifest": "/manifest/", "base_manifest": "/_versions/"}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("fault", FAULTS)
def test_rows_are_exact_when_conditional_puts_fail(serve, proxy, fault, place):
    server = serve(env=proxy.env)
    server.create(shards=2)
    server.create("log", key=[])
    failed = set()

    def fail_once(request):
        """Two files in each directory fail, and two more after the restart."""
        if request.is_conditional_put(PLACES[place]) and request.key not in failed:
            directory = request.key.rpartition("/")[0]
            if sum(key.startswith(directory) for key in list(failed)) < 2:
                failed.add(request.key)
                return FAULTS[fault](request)
        return request.forward()

    proxy.answer = fail_once
    load = Load([server])
    for must_crash in (False, True):
        load.upsert(range(30))
        load.change(range(30))
        load.append()
        if must_crash:
            server.kill()
            failed.clear()
            server.start()
        load.check()
        assert {key.split("/")[3] for key in failed} == {"t.lance", "log.lance"}


def assert_found_through_the_index(server):
    scanner = server.dataset().scanner(filter="v = 'v7'")
    assert "ScalarIndexQuery" in scanner.explain_plan()
    assert scanner.to_table().to_pylist() == [{"id": 7, "v": "v7"}]


def test_an_index_keeps_its_files_when_its_commit_lands_and_fails(serve, proxy):
    server = serve(env=proxy.env)
    server.create(indexes=[{"column": "v", "type": "btree"}], freshness="1h")
    failed = set()

    def fail_each_commit_once(request):
        if request.is_conditional_put("/_versions/") and request.key not in failed:
            failed.add(request.key)
            return lands_and_fails(request)
        return request.forward()

    proxy.answer = fail_each_commit_once
    server.upsert({n: f"v{n}" for n in range(300)})
    server.optimize()
    assert_found_through_the_index(server)


def test_a_job_does_not_commit_files_that_another_merger_has_swept(serve, proxy, s3):
    writer = serve("--role", "writer")
    writer.create(indexes=[{"column": "v", "type": "btree"}], freshness="1s")
    has_written, is_held, may_go_on = (threading.Event() for _ in range(3))

    def hold_before_the_commit(request):
        if request.command == "PUT" and "/_indices/" in request.key:
            has_written.set()
        elif has_written.is_set() and "_memwal_sweeps" in request.path:
            is_held.set()
            may_go_on.wait(25)
        return request.forward()

    def begin_no_job(request):
        is_claim = request.command == "PUT" and "/_memwal_claims/" in request.key
        return refusal(403, "AccessDenied") if is_claim else request.forward()

    proxy.answer = hold_before_the_commit
    serve("--role", "merger", env=proxy.env)
    writer.upsert({n: f"v{n}" for n in range(300)})
    with ThreadPoolExecutor() as pool, Proxy(s3) as other:
        optimizing = pool.submit(writer.call, "POST", "tables/t/optimize")
        eventually(is_held.is_set)
        assert writer.path().rglob("_indices/*/*")
        other.answer = begin_no_job
        sweeper = serve("--role", "merger", env=other.env)
        eventually(lambda: not writer.path().rglob("_indices/*/*"))
        sweeper.kill()
        other.shutdown()
        may_go_on.set()
        optimizing.result()
    writer.optimize()
    assert_found_through_the_index(writer)


@pytest.mark.parametrize("key", [[], ["id"]], ids=["append", "keyed"])
def test_records_are_applied_once_when_the_server_dies_as_an_entry_lands(serve, proxy, broker, key):
    topic = broker.topic(partitions=4)
    config = f'[tables.t]\nkey = {key}\nshards = 3\nfreshness = "1s"\n{topic.source()}'
    topic.send_ids(range(100))
    server = serve(config=config, env=proxy.env)
    first = threading.Lock()

    def land_one_and_kill(request):
        """Whatever else the batch has for other shards is lost."""
        if not request.is_conditional_put("/wal/"):
            return request.forward()
        if first.acquire(blocking=False):
            request.forward()
            server.process.kill()
        return refusal(500, "InternalError")

    for sent in (100, 500, 900):
        server.drained(sent)
        proxy.answer = land_one_and_kill
        topic.send_ids(range(sent, sent + 400), keys=[b"%d" % n for n in range(400)])
        server.process.wait(60)
        proxy.answer = Request.forward
        server.start()
        first.release()
    server.drained(1300)
    assert server.rows() == {n: f"v{n}" for n in range(1300)}


def test_recovery_reads_every_page_of_a_listing(serve, proxy):
    def in_small_pages(request):
        if "list-type" in request.query:
            request.query["max-keys"] = "2"
            request.sign()
        return request.forward()

    proxy.answer = in_small_pages
    server, tables = serve(env=proxy.env), ["a", "b", "c", "t"]
    for table in tables:
        server.create(table, key=[], freshness="1h")
        server.upsert({0: table}, table)
    for n in range(1, 30):
        server.upsert({n: "t"})
        if n < 5:
            server.sync()
    server.crash_and_restart()
    assert [server.rows(table) for table in tables[:3]] == [{0: "a"}, {0: "b"}, {0: "c"}]
    assert server.rows() == dict.fromkeys(range(30), "t")
    assert proxy.count("GET", "continuation-token") > 0


def test_a_store_that_lists_nothing_for_a_moment_does_not_stop_a_table(serve, proxy):
    server = serve(env=proxy.env)
    server.create(freshness="1h")
    server.upsert({1: "before"})
    server.sync()
    times = []

    def list_nothing_for_a_second(request):
        if "list-type" in request.query:
            times.append(time.monotonic())
            if times[-1] < times[0] + 1:
                return 200, [], b"<ListBucketResult></ListBucketResult>"
        return request.forward()

    proxy.answer = list_nothing_for_a_second
    server.sync()
    server.upsert({2: "after"})
    assert server.rows() == {1: "before", 2: "after"}


def test_a_missing_bucket_is_named(new_server, s3):
    server = new_server(data=s3.location("no-such-bucket"))
    assert server.run() == 1
    assert "no-such-bucket" in server.log.partition("error: ")[2]


@pytest.mark.parametrize("name", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_a_wrong_key_is_explained_and_the_secret_is_not_shown(new_server, name):
    server = new_server(env={name: "not-the-right-one"})
    assert server.run() == 1
    message = server.log.partition("error: ")[2].lower()
    assert any(word in message for word in ("credentials", "access key", "signature")), server.log
    assert server.environment()["AWS_SECRET_ACCESS_KEY"] not in server.log


def test_credentials_may_come_from_a_profile(serve, s3, tmp_path):
    profile = f"[other]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    (tmp_path / "credentials").write_text(profile)
    env = {"AWS_PROFILE": "other", "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials")}
    env |= dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
    # A server that overlooked the profile would still ask nothing but the test's own store.
    env |= dict.fromkeys(["AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT"], s3.url)
    server = serve(env=env)
    server.create()
    server.upsert({1: "a"})
    assert server.rows() == {1: "a"}


def test_a_prefix_may_have_spaces_and_any_letters(serve, location):
    server = serve(data=location / "my tables/größe 表")
    server.create()
    server.upsert({1: "merged"})
    server.optimize()
    server.upsert({2: "logged"})
    server.crash_and_restart()
    assert server.rows() == {1: "merged", 2: "logged"}
    assert [path.name for path in location.glob("my tables/größe 表/*.lance")] == ["t.lance"]


def test_write_interval_bounds_the_entries_of_a_shard(serve, proxy):
    server = serve(config='write_interval = "300ms"', env=proxy.env)
    server.create(freshness="1h")
    server.upsert({0: "first"})
    before, started = proxy.count("PUT", "/wal/"), time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: server.upsert({key: "a"}), range(64)))
    entries = proxy.count("PUT", "/wal/") - before
    assert 8 <= entries <= 1 + (time.monotonic() - started) / 0.3
    assert server.rows() == dict.fromkeys(range(64), "a")
