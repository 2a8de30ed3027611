"""An idempotency key names one request, and a repeat of it gets the first reply."""

import pytest

from support.server import columns, error, ok

ONCE = {"idempotency-key": "k"}


def contents(server):
    return server.types(), server.sql("SELECT * FROM t ORDER BY id")


def post_text(server, body, content_type="text/csv", **parameters):
    headers = ONCE | {"content-type": content_type}
    return server.post(body, headers=headers, on_error="skip", **parameters)


READINGS = {
    "dates": (b"id,d\n1,2025-01-01\n2,03/04/2025\n", {}, {"dates": "dmy"}),
    "other_dates": (b"id,d\n1,03/04/2025\n", {"dates": "mdy"}, {"dates": "dmy"}),
    "decimal": (b'id,x\n1,"1,234"\n', {"decimal": "point"}, {"decimal": "comma"}),
    "epoch": (b"id,at\n1,86400\n", {"epoch": "s"}, {"epoch": "ms"}),
    "evidence": (b"id,d,at\n1,25/12/2025,03/04/2025\n2,,\n", {"evidence": "column"}, {}),
    "delimiter": (b"id,v\n1,a\n", {"delimiter": ","}, {"delimiter": ";"}),
    "header_line": (b"id,v\n1,a\nv,id\n2,3\n", {"header_line": 1}, {"header_line": 3}),
    "encoding": (b"id,v\n1,\xc4\n", {"encoding": "windows-1251"}, {"encoding": "windows-1252"}),
    "charset": (
        b"id,v\n1,\xc4\n",
        {"content_type": "text/csv; charset=windows-1251"},
        {"content_type": "text/csv; charset=windows-1252"},
    ),
    "content_type": (b"id,v\n1,a\n", {}, {"content_type": "text/tab-separated-values"}),
    "op": (b"id,v\n1,a\n", {}, {"op": "delete"}),
}


@pytest.mark.parametrize("reading", READINGS)
def test_the_same_bytes_read_in_another_way_are_another_request(server, reading):
    body, first, second = READINGS[reading]
    server.create(columns=columns(id="int64", v="string", d="date", x="float64", at="timestamp"))
    reply = post_text(server, body, **first).json()
    assert reply["accepted"] > 0
    written = contents(server)
    assert error(post_text(server, body, **second), 422)["code"] == "idempotency_key_reused"
    assert post_text(server, body, **first).json() == reply
    assert contents(server) == written


def test_the_order_of_the_parameters_makes_no_other_request(server):
    server.create(columns=columns(id="int64", d="date"), key=[])
    body = b"id,d\n1,03/04/2025\n"
    reply = server.write(body, headers=ONCE, dates="dmy", delimiter=",")
    assert server.write(body, headers=ONCE, delimiter=",", dates="dmy") == reply
    assert server.sql("SELECT * FROM t") == [{"id": 1, "d": "2025-04-03"}]


CHANGES = {
    "widen": lambda server: server.column("PATCH", "n", type="int64"),
    "rename": lambda server: server.column("PATCH", "v", name="w"),
    "drop": lambda server: server.column("DELETE", "v"),
}
WRITES = {"upsert": {}, "patch": {"op": "patch"}, "backfill": {"route": "backfill"}}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("change", CHANGES)
def test_a_repeat_after_a_change_of_columns_gets_the_first_reply(server, change, write):
    kinds = columns(id="int64", step="int64", n="int8", v="string")
    server.create(columns=kinds, sequence="step", shards=2)
    server.write([{"id": key, "step": 5} for key in (1, 2, 3)])
    rows = [
        {"id": 1, "step": 6, "n": 1, "v": "accepted"},
        {"id": 2, "step": 6, "n": 300, "v": "rejected"},
        {"id": 3, "step": 4, "n": 3, "v": "stale"},
    ]

    def send():
        return server.write(rows, headers=ONCE, on_error="skip", **WRITES[write])

    reply = send()
    assert (reply["accepted"], reply["stale"], len(reply["rejected"])) == (1, 1, 1)
    ok(CHANGES[change](server))
    changed = contents(server)
    for step in (server.status, server.crash_and_restart):
        step()
        assert send() == reply
        assert contents(server) == changed


def test_a_repeat_is_not_refused_for_rows_that_no_longer_fit(server):
    server.create(evolve=False)
    reply = server.write({"id": 1, "v": "a"}, headers=ONCE)
    ok(server.column("PATCH", "v", name="w"))
    assert server.write({"id": 1, "v": "a"}, headers=ONCE) == reply
    assert server.sql("SELECT * FROM t") == [{"id": 1, "w": "a"}]


def test_a_repeat_of_a_request_that_stored_no_row_stores_none(server):
    server.create(columns=columns(id="int64", v="int8"))
    reply = server.write({"id": 1, "v": 300}, headers=ONCE, on_error="skip")
    assert reply["accepted"] == 0
    ok(server.column("PATCH", "v", type="int64"))
    assert server.write({"id": 1, "v": 300}, headers=ONCE, on_error="skip") == reply
    assert server.rows() == {}


def test_a_refused_request_leaves_its_key_free(server):
    server.create(columns=columns(id="int64", v="int8"))
    assert error(server.post({"id": 1, "v": 300}, headers=ONCE), 422)["code"] == "bad_row"
    ok(server.column("PATCH", "v", type="int64"))
    assert server.write({"id": 1, "v": 300}, headers=ONCE)["accepted"] == 1
    assert server.rows() == {1: 300}


def restore(server, *versions):
    """Restores the versions in turn as another program, and resumes the table."""
    first, *others = versions
    server.dataset(version=first).restore()
    error(server.call("POST", "tables/t/sync"), 503)
    for version in others:
        server.dataset(version=version).restore()
    ok(server.call("POST", "tables/t/resume"))


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("key", [[], ["id"]])
def test_a_restore_frees_the_keys_of_the_writes_that_it_undoes(server, key, restart):
    server.create(key=key, shards=2)

    def send(name, ids):
        rows = [{"id": n, "v": name} for n in ids]
        assert server.write(rows, headers={"idempotency-key": name})["accepted"] == len(ids)

    send("kept", range(8))
    early = server.sync()
    send("undone", range(8, 16))
    server.sync()
    restore(server, early)
    if restart:
        server.crash_and_restart()
    kept = dict.fromkeys(range(8), "kept")
    assert server.rows() == kept
    for step in (server.status, server.crash_and_restart):
        step()
        send("kept", range(8))
        send("undone", range(8, 16))
        assert server.rows() == kept | dict.fromkeys(range(8, 16), "undone")


def test_a_restore_to_the_first_version_frees_every_key(server):
    server.create()
    server.write({"id": 1, "v": "again"}, headers=ONCE)
    server.sync()
    restore(server, 1)
    server.write({"id": 1, "v": "again"}, headers=ONCE)
    assert server.rows() == {1: "again"}


@pytest.mark.parametrize("restart", [False, True])
def test_a_restore_of_only_a_backfill_frees_its_key_once(server, restart):
    server.create(shards=2)
    server.upsert({1: "early", 2: "early"})
    early = server.sync()
    ok(server.backfill({"id": 1, "v": "filled"}, headers=ONCE))
    server.dataset(version=early).restore()
    if restart:
        server.crash_and_restart()
    ok(server.backfill({"id": 2, "v": "other"}))
    assert server.rows() == {1: "early", 2: "other"}
    assert ok(server.backfill({"id": 1, "v": "filled"}, headers=ONCE))["accepted"] == 1
    assert server.rows() == {1: "filled", 2: "other"}
    server.upsert({1: "late"})
    ok(server.backfill({"id": 1, "v": "filled"}, headers=ONCE))
    assert server.rows() == {1: "late", 2: "other"}


def test_a_restore_to_just_after_a_backfill_keeps_its_key(server):
    server.create()
    server.upsert({1: "early"})
    ok(server.backfill({"id": 1, "v": "filled"}, headers=ONCE))
    filled = server.sync()
    server.upsert({1: "undone"})
    server.sync()
    restore(server, filled)
    server.upsert({1: "late"})
    ok(server.backfill({"id": 1, "v": "filled"}, headers=ONCE))
    assert server.rows() == {1: "late"}


def test_a_restore_frees_the_key_of_a_backfill_that_it_undoes(server):
    server.create()
    server.upsert({1: "early"})
    early = server.sync()
    ok(server.backfill({"id": 1, "v": "filled"}, headers=ONCE))
    server.upsert({2: "late"})
    server.sync()
    restore(server, early)
    assert ok(server.backfill({"id": 1, "v": "filled"}, headers=ONCE))["accepted"] == 1
    assert server.rows() == {1: "filled"}


def test_a_restore_that_is_itself_undone_frees_no_key(server):
    server.create(key=[])
    early = server.sync()
    server.write({"id": 1, "v": "once"}, headers=ONCE)
    restore(server, early, server.sync())
    server.write({"id": 1, "v": "once"}, headers=ONCE)
    assert server.rows() == {1: "once"}
