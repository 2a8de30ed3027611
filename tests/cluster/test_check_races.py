"""`memwal check` beside a server that deletes files between any two of its requests."""

import itertools

import pytest

from support.proxy import Request, refusal
from support.server import error, memwal
from support.waiting import eventually

PARTS = ["_versions/*", "data/*", "_deletions/*", "*_gen_*/*/*", "*_gen_*/_deletions/*"]


@pytest.fixture
def crashed(serve, proxy):
    """A table with rows in the base table, in a generation and in the log."""

    def refuse_commits(request):
        is_commit = request.is_conditional_put("/t.lance/_versions/")
        return refusal(403, "AccessDenied") if is_commit else request.forward()

    server = serve(env=proxy.env)
    server.create(freshness="1h", retain="1s")
    for keys in (range(100), [0]):
        server.write(
            [{"id": key, "v": "a"} for key in keys], headers={"idempotency-key": f"{keys}"}
        )
        server.sync()
    proxy.answer = refuse_commits
    server.upsert({1: "replaced"})
    server.upsert({1: "in a generation", 2: "in a generation"})
    error(server.call("POST", "tables/t/sync"), 503)
    server.upsert({3: "in the log"})
    server.kill()
    proxy.answer = Request.forward
    return server


def collected_copy(data, serve):
    """What `data` becomes when a server has replaced every row, and deleted the old files."""
    copy, store = data.store.location(), data.store
    for path in data.objects():
        store.files.copy_file(str(data.path / path), str(copy.path / path))
    old = {path for path in data.objects() if any(map(path.match, PARTS))}
    assert all(data.rglob(part) for part in PARTS)
    server = serve("--gc-grace", "0s", data=copy)
    for value in "bcde":
        server.upsert(dict.fromkeys(range(100), value))
        server.optimize()
    eventually(lambda: old.isdisjoint(copy.objects()))
    server.kill()
    return copy


def test_check_passes_whenever_the_files_are_collected(crashed, serve, proxy):
    before = crashed.data
    after = collected_copy(before, serve)

    def check(requests_before_collection):
        numbers = itertools.count()

        def answer(request):
            if next(numbers) < requests_before_collection:
                return request.forward()
            request.key = request.key.replace(before.name, after.name)
            if "prefix" in request.query:
                request.query["prefix"] = request.query["prefix"].replace(before.name, after.name)
            request.sign()
            status, headers, body = request.forward()
            return status, headers, body.replace(after.name.encode(), before.name.encode())

        proxy.answer = answer
        result = memwal("check", "--data", before, env=crashed.environment())
        return result.stdout + result.stderr, next(numbers)

    told, requests = check(float("inf"))
    assert told == "t: sound\n"
    outcomes = {count: check(count)[0] for count in range(requests)}
    assert {count: told for count, told in outcomes.items() if told != "t: sound\n"} == {}


def test_storage_that_keeps_failing_is_reported(crashed, proxy):
    def refuse_generations(request):
        return refusal(403, "AccessDenied") if "_gen_" in request.key else request.forward()

    proxy.answer = refuse_generations
    result = memwal("check", "--data", crashed.data, env=crashed.environment())
    assert result.returncode == 1
    assert "t: cannot be checked" in result.stdout
