"""The requests to a bucket follow the change, not the table's size or age."""

import re

import lance
import pyarrow as pa
import pytest

from support.server import by_key, ok

ROWS, VERSIONS = 300_000, 60


@pytest.mark.parametrize("disk_cache", ["10GiB", "0B"])
def test_key_files_are_downloaded_once_if_there_is_a_disk_cache(serve, proxy, disk_cache):
    server = serve("--memory", "16MiB", config=f'disk_cache = "{disk_cache}"', env=proxy.env)
    rows = pa.table({"id": range(ROWS), "v": ["old"] * ROWS})
    lance.write_dataset(rows, server.path(), storage_options=server.store.storage_options)
    ok(server.define(key=["id"]), 201)
    server.optimize()
    assert proxy.count("PUT", ".keys")

    def downloads_of_a_merge(remainder):
        proxy.seen.clear()
        server.upsert(dict.fromkeys(range(remainder, ROWS, 100), "new"))
        server.sync()
        return proxy.count("GET", ".keys")

    assert downloads_of_a_merge(0) > 0
    assert (downloads_of_a_merge(1) > 0) == (disk_cache == "0B")
    expected = {n: "new" if n % 100 < 2 else "old" for n in range(ROWS)}
    assert by_key(server.dataset().to_table()) == expected


def test_a_read_of_the_past_reads_few_versions(serve, proxy):
    server = serve(env=proxy.env)
    server.create(freshness="1h")
    server.upsert({1: "old"})
    version, dataset = server.sync(), server.dataset()
    for number in range(VERSIONS):
        dataset.update_config({"number": str(number)})
    server.upsert({1: "new"})
    server.sync()
    time = ok(server.call("GET", "tables/t/versions"))["versions"][version]["timestamp"]
    server.crash_and_restart()
    server.optimize()
    proxy.seen.clear()
    assert server.lookup([1], as_of=time) == [{"id": 1, "v": "old"}]
    assert proxy.count("GET", ".manifest") < VERSIONS / 4


def test_the_fences_of_earlier_starts_are_not_read_again(serve, proxy):
    server = serve("--gc-grace", "0s", env=proxy.env)
    server.create()
    for start in range(16):
        server.crash_and_restart()
        proxy.seen.clear()
        server.upsert({1: str(start)})
        server.optimize()
    entries_read = {path for verb, path in proxy.seen if verb == "GET" and ".arrow" in path}
    assert len(entries_read) < 8


def test_the_log_is_listed_only_by_the_first_trims_after_a_takeover(serve, proxy):
    server = serve("--gc-grace", "0s", env=proxy.env)
    server.create()
    for value in range(4):
        if value == 1:
            proxy.seen.clear()
        server.upsert({1: str(value)})
        server.optimize()
    listed = {re.search(r"prefix=[^&]*%2F(\w+)%2F(&|$)", path) for _, path in proxy.seen}
    directories = {match[1] for match in listed if match}
    assert "manifest" in directories and "wal" not in directories
    assert len(server.path().glob("_mem_wal/*/wal/*")) == 1
