"""Writes the data directory that `test_stored.py` opens, with the binary that introduces a format.

MEMWAL_BINARY=... STORED_FORMAT=3 pytest tests/write_stored.py
"""

import os
import tarfile
from pathlib import Path

from support.server import columns, error, ok
from test_stored import ONCE, TOPIC, format_of, long_key, send_last_stored


def write_key_and_delete_files(server):
    server.create("spilled", columns=columns(id="string", n="int64"), sequence="n")
    for first in range(0, 800, 100):
        rows = [{"id": long_key(number), "n": 5} for number in range(first, first + 100)]
        server.write(rows, "spilled", op="delete" if first < 200 else "upsert")
    server.optimize("spilled")
    assert {".keys", ".deletes"} <= {path.suffix for path in server.path("spilled").rglob("*")}
    assert server.terminate() == 0


def test_write_a_directory_with_rows_at_every_level(serve, broker, disk):
    number = int(os.environ["STORED_FORMAT"])
    if number >= 3:
        write_key_and_delete_files(serve("--memory", "16MiB", "--gc-grace", "0s"))
    topic = broker.topic(name=TOPIC)
    topic.send_ids(range(3))
    server = serve(config=topic.source(table="records"), env=disk.env)
    server.drained(3)
    server.sync("records")

    if number >= 3:
        server.create("published", mem_wal_index=True, retain="forever", freshness="1h")
        server.upsert({0: "base"}, "published")
        server.sync("published")
        server.upsert({1: "log"}, "published")

    more = {"sequence": "n"} if number >= 2 else {}
    server.create(columns=columns(id="int64", v="string", n="int64"), freshness="1h", **more)
    server.write([{"id": key, "v": "base", "n": 1} for key in range(4)], headers=ONCE)
    server.write({"id": 3, "n": 9}, op="delete")
    server.sync()
    if number >= 2:
        ok(server.define(shards=2))
    disk.set("fail", "/t.lance/_transactions")
    server.write({"id": 1, "v": "generation", "n": 2})
    error(server.call("POST", "tables/t/sync"), 503)
    server.write({"id": 2, "v": "log", "n": 2})
    topic.send_ids([3])
    send_last_stored(topic)
    server.drained(5)
    server.kill()
    assert format_of(server.dataset()) == number

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(Path(__file__).with_name("stored") / f"format{number}.tar.xz", "x:xz") as tar:
        tar.add(server.data, "data", filter=anonymous)
