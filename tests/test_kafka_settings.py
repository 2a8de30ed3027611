"""A change to a source's settings after a crash neither loses a record nor doubles it."""

import pytest

from support.records import letters
from support.server import shard_id
from support.waiting import eventually

TABLE = """
    [tables.t]
    key = ["id"]
    shards = 2
    columns = [{name = "id", type = "int64"}, {name = "day", type = "date"}]
"""
DAY_FIRST, MONTH_FIRST = "13/01/2025", "01/13/2025"


@pytest.mark.parametrize(
    ("stalled", "days"),
    [
        pytest.param("", [DAY_FIRST, MONTH_FIRST], id="letters and no rows"),
        pytest.param(shard_id(1), [DAY_FIRST, MONTH_FIRST], id="letters and one shard"),
        pytest.param(shard_id(1), [DAY_FIRST], id="one shard and no letters"),
    ],
)
def test_a_record_ends_in_one_table_though_it_is_judged_twice(serve, broker, disk, stalled, days):
    topic = broker.topic()
    topic.send([{"id": 0, "day": "2025-01-13"}, b"never a row"])
    server = serve(config=TABLE + topic.source('dates = "dmy"'), env=disk.env)
    server.drained(2)
    with disk.during("stall", f"/t.lance/_mem_wal/{stalled}"):
        # Each record's id is its offset, and they all go in one batch.
        batch = [{"id": n, "day": days[n % len(days)]} for n in range(2, 22)]
        topic.send(batch, producer=topic.producer(**{"linger.ms": 1000}))
        eventually(lambda: server.source()["state"] == "stalled")
        server.kill()

    server.config = TABLE + topic.source('dates = "mdy"')
    server.start().drained(22)
    rows = server.synced()
    lettered = [letter["offset"] for letter in letters(server)]
    assert sorted(rows["id"].to_pylist() + lettered) == list(range(22))
    assert {str(day) for day in rows["day"].to_pylist()} == {"2025-01-13"}
