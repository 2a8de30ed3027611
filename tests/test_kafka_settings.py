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


@pytest.mark.parametrize(
    ("before", "after", "key"),
    [
        pytest.param('key_format = "string"', 'key_format = "auto"', '"{}"', id="other keys"),
        pytest.param('key_format = "string"', 'key_format = "int"', "key {}", id="no keys"),
    ],
)
@pytest.mark.parametrize("shards_after", [2, 3])
def test_a_cut_off_batch_keeps_its_keys(serve, broker, disk, before, after, key, shards_after):
    table = '[tables.t]\nkey = ["k"]\nshards = {}\n'
    topic = broker.topic()
    topic.send([{"k": "first", "id": 0}])
    server = serve(config=table.format(2) + topic.source(before), env=disk.env)
    server.drained(1)
    keys = [key.format(n) for n in range(1, 41)]
    with disk.during("stall", f"/t.lance/_mem_wal/{shard_id(1)}"):
        topic.send_ids(range(1, 41), keys=keys, producer=topic.producer(**{"linger.ms": 1000}))
        eventually(lambda: server.source()["state"] == "stalled")
        server.kill()

    topic.send([{"k": "last", "id": 41}, {"id": 42}], keys=[None, b'"42"'])
    server.config = table.format(shards_after) + topic.source(after)
    server.start().drained(43)
    rows = server.synced().sort_by("id")
    assert rows["k"].to_pylist()[:42] == ["first", *keys, "last"]
    # What follows the batch is read with the new settings, and an integer is no key of this table.
    if "int" in after:
        assert (rows.num_rows, [letter["offset"] for letter in letters(server)]) == (42, [42])
    else:
        assert rows["k"].to_pylist()[42:] == ["42"]
        assert not (server.data / "t_dead_letters.lance").exists()
