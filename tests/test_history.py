"""Time travel and the change feed."""

import random
from datetime import datetime

import lance
import pyarrow as pa
import requests

from support.server import columns, error, ok
from support.twins import connect


def changes(server, **parameters):
    return ok(server.call("GET", "tables/t/changes", params=parameters))


def test_a_table_is_read_at_a_version_or_a_time(server):
    lance.write_dataset(pa.table({"id": [1], "v": ["before memwal"]}), server.path())
    ok(server.define(key=["id"]), 201)
    server.upsert({1: "then"})
    then = server.sync()
    server.write({"id": 1, "v": "now", "added": 1})
    versions = ok(server.call("GET", "tables/t/versions"))["versions"]
    assert [each["version"] for each in versions] == [
        each["version"] for each in server.dataset().versions()
    ]
    time = versions[then - 1]["timestamp"]

    old = [{"id": 1, "v": "then"}]
    assert (
        server.sql("SELECT * FROM t", version=then)
        == server.sql("SELECT * FROM t", as_of=time)
        == old
    )
    assert server.lookup([1, 2], version=then) == old
    assert ok(server.call("GET", "tables/t/rows/1", params={"version": 1}))["v"] == "before memwal"
    both = f'SELECT a.v AS a, b.v AS b, t.v FROM "t@1" a, "t@{time}" b, t'
    assert server.sql(both) == [{"a": "before memwal", "b": "then", "v": "now"}]
    for when, status in [
        ({"version": 99}, 404),
        ({"as_of": "2001-01-01T00:00:00Z"}, 404),
        ({"as_of": "x"}, 400),
    ]:
        error(server.call("POST", "sql", json={"sql": "SELECT * FROM t"}, params=when), status)
    error(server.call("GET", "tables/t/changes?from=1"), 409)


def test_a_running_read_keeps_its_files_even_with_no_retention(serve):
    server = serve("--gc-grace", "0s")
    server.create(columns=columns(id="int64", v="binary"), retain="0s")
    chance = random.Random(1)
    for start in range(0, 1500, 100):
        values = [chance.randbytes(100_000) for _ in range(100)]
        server.write(pa.table({"id": range(start, start + 100), "v": values}))
        version = server.sync()
    url, accept = f"{server.url}/api/v1/sql", {"accept": "application/vnd.apache.arrow.stream"}
    with requests.post(
        url, json={"sql": "SELECT * FROM t"}, headers=accept, stream=True, timeout=60
    ) as slow:
        server.delete(range(1500))
        server.optimize()
        assert list(server.path().glob("data/*"))
        assert pa.ipc.open_stream(slow.content).read_all().num_rows == 1500
    server.optimize()
    assert list(server.path().glob("data/*")) == []
    error(server.call("POST", "sql", json={"sql": f'SELECT * FROM "t@{version}"'}), 410)


def test_the_feed_turns_any_version_into_any_later_one(server):
    server.create(stable_row_ids=True, shards=2)
    chance, model, states = random.Random(8), {}, {0: {}}
    for value in range(9):
        rows = dict.fromkeys(chance.sample(range(80), 25), str(value))
        server.upsert(rows)
        model = model | rows
        states[server.sync()] = model
        gone = chance.sample(range(80), 8)
        server.delete(gone)
        model = {key: model[key] for key in model.keys() - gone}
        states[server.optimize() if value % 3 == 2 else server.sync()] = model

    for _ in range(25):
        start, end = sorted(chance.choices(list(states), k=2))
        if end == 0:
            continue
        table = dict(states[start])
        for row in changes(server, **{"from": start, "to": end})["rows"]:
            if row["_change"] == "delete":
                assert table.pop(row["id"]) == row["v"]
            else:
                assert (row["id"] in table) == (row["_change"] == "update")
                assert table.get(row["id"]) != row["v"]
                table[row["id"]] = row["v"]
        assert table == states[end]


def test_the_feed_resumes_and_says_when_its_start_has_expired(serve):
    server = serve("--gc-grace", "0s")
    server.create(stable_row_ids=True)
    server.upsert({1: "a", 2: "a", 3: "a"})
    start = server.sync()
    server.delete([1])
    server.upsert({2: "b", 4: "b"})
    end = server.optimize()
    whole = changes(server, **{"from": start})
    assert whole == {
        "from": start,
        "to": end,
        "total": 3,
        "rows": [
            {"_change": "delete", "id": 1, "v": "a"},
            {"_change": "update", "id": 2, "v": "b"},
            {"_change": "insert", "id": 4, "v": "b"},
        ],
    }
    server.upsert({5: "later"})
    server.sync()
    pages = [changes(server, **{"from": start, "to": end, "offset": n, "limit": 2}) for n in (0, 2)]
    assert pages[0]["rows"] + pages[1]["rows"] == whole["rows"]
    as_csv = server.call("GET", f"tables/t/changes?from={end}", headers={"accept": "text/csv"})
    assert (as_csv.text, as_csv.headers["memwal-to"]) == (
        "_change,id,v\ninsert,5,later\n",
        str(end + 1),
    )

    ok(server.define(retain="0s"))
    server.optimize()
    assert error(server.call("GET", f"tables/t/changes?from={start}"), 410)["code"] == "expired"


def test_versions_are_listed_by_the_page(server):
    server.create()
    for number in range(5):
        server.upsert({1: str(number)})
        server.sync()

    def listed(**page):
        return ok(server.call("GET", "tables/t/versions", params=page))["versions"]

    def of_protocol(**page):
        answer = ok(server.request("POST", "/v1/table/t/version/list", params=page))
        return [each["version"] for each in answer["versions"]], answer["page_token"]

    last = server.optimize()
    everything = listed(before=last + 1)
    assert [each["version"] for each in everything] == list(range(1, last + 1))
    assert listed(limit=2, before=last + 1) == everything[-2:]
    assert listed(limit=2, before=4) == everything[1:3]
    assert of_protocol(limit=2) == ([1, 2], "2")
    assert of_protocol(limit=2, page_token="2") == ([3, 4], "4")
    assert of_protocol(limit=4, page_token="3", descending="true") == ([2, 1], None)


def test_a_version_from_before_an_overwrite_is_not_read_by_the_new_key_or_expiry(server):
    server.create(columns=columns(id="int64", born="timestamp"))
    server.write({"id": 1, "born": "1970-01-01T00:00:00Z"})
    before = server.sync()
    key = pa.field("id", pa.string(), False, {"lance-schema:unenforced-primary-key": "true"})
    schema = pa.schema([key, ("seen", pa.timestamp("us", "UTC"))])
    rows = pa.table([["1"], [datetime(2200, 1, 1)]], schema=schema)
    connect(server).create_table("t", rows, mode="overwrite")
    ok(server.define(expire={"column": "seen", "after": "1d"}))
    assert server.sql("SELECT id FROM t", version=before) == [{"id": 1}]
    by_key = server.call("GET", "tables/t/rows/1", params={"version": before})
    assert "another key" in error(by_key, 400)["message"]
