"""Expiry: reads hide a row from the moment that it is due, and maintenance deletes it."""

from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

from support.server import columns, error, ok
from support.twins import connect
from support.waiting import eventually

COLUMNS = columns(id="int64", v="string", at="timestamp", e="vector(2)")
INDEXES = [
    {"column": "v", "type": "fts"},
    {"column": "id", "type": "btree"},
    {"column": "e", "type": "ivf_flat"},
]
MONTH = {"column": "at", "after": "30d"}


def ago(**length):
    return datetime.now(UTC) - timedelta(**length)


DUE, LIVE = ago(days=40), ago(days=20)


def rows(times, v="common"):
    """The lower its key, the nearer a row is to the origin."""
    return [
        {"id": key, "v": v, "at": at and at.isoformat(), "e": [key, 0]} for key, at in times.items()
    ]


def mixed(keys):
    """Every third is due, and as many have no time."""
    return {key: [DUE, LIVE, None][key % 3] for key in keys}


def not_due(keys):
    return [key for key in keys if key % 3]


def ids(found):
    return sorted(row["id"] for row in found)


def create(server, table="t", **definition):
    server.create(table, **{"columns": COLUMNS, "expire": MONTH, "freshness": "1h"} | definition)


def served(server, table="t"):
    return ids(server.sql(f"SELECT id FROM {table}"))


def stored(server, table="t"):
    return ids(server.dataset(table).to_table(columns=["id"]).to_pylist())


def data_files(server):
    fragments = server.dataset().get_fragments()
    return [file.path for fragment in fragments for file in fragment.metadata.files]


def writer_alone(serve, earlier):
    """Takes over from that server. With no merger, nothing is deleted."""
    earlier.kill()
    return serve("--role", "writer")


@pytest.mark.parametrize("stable_row_ids", [False, True])
def test_no_read_finds_a_due_row_at_any_level(serve, stable_row_ids):
    first = serve()
    create(first, expire=None, indexes=INDEXES, stable_row_ids=stable_row_ids, freshness="200ms")
    first.write(rows(mixed(range(20))))
    version = first.optimize()
    server = writer_alone(serve, first)
    server.write(rows(mixed(range(20, 40))))
    eventually(lambda: server.status()["generation_rows"] == 20)
    assert served(server) == list(range(40))
    ok(server.define(expire=MONTH, freshness="1h"))
    server.write(rows(mixed(range(40, 60))))
    levels = [f"{level}_rows" for level in ("base", "generation", "memtable")]
    eventually(lambda: [server.status()[level] for level in levels] == [20] * 3)

    live = not_due(range(60))
    assert served(server) == ids(server.lookup(range(60))) == live
    for key in (0, 21, 42):
        error(server.call("GET", f"tables/t/rows/{key}"), 404)
        assert ok(server.call("GET", f"tables/t/rows/{key + 1}"))["id"] == key + 1
    assert server.sql("SELECT count(*) AS n FROM t") == [{"n": len(live)}]
    assert ids(server.sql("SELECT id FROM t WHERE id IN (0, 1, 21, 22, 42, 43)")) == [1, 22, 43]
    assert len(server.sql("SELECT id FROM t LIMIT 30")) == 30
    assert ok(server.request("POST", "/v1/table/t/count_rows", json={})) == len(live)
    for k in (5, 35):
        assert ids(server.search(vector=[0, 0], k=k)) == live[:k]
    assert ids(server.search(text="common", k=60)) == live
    assert ids(server.search(vector=[0, 0], text="common", k=60)) == live

    then = not_due(range(20))
    assert ids(server.lookup(range(60), version=version)) == then
    assert ids(server.sql(f'SELECT id FROM "t@{version}"')) == then
    by_lance = {"text_query": {"match": {"column": "v", "terms": "common"}}, "k": 60}
    found = server.call("POST", "tables/t/search", json=by_lance, params={"version": version})
    assert ids(ok(found)["rows"]) == then
    assert stored(server) == list(range(20))


def test_a_lancedb_client_finds_no_due_row(server):
    create(server, expire=None, indexes=INDEXES)
    server.write(rows(mixed(range(20))))
    server.optimize()
    table = connect(server).open_table("t")
    ok(server.define(expire=MONTH))
    server.write(rows(mixed(range(20, 40))))
    live = not_due(range(40))
    assert table.count_rows() == len(live)
    assert table.count_rows("id < 3") == 2
    assert ids(table.search().limit(99).to_list()) == live
    assert ids(table.search([0.0, 0.0], vector_column_name="e").limit(5).to_list()) == live[:5]
    assert ids(table.search("common", query_type="fts").limit(99).to_list()) == live
    assert ids(table.search().with_row_id(True).limit(99).to_list()) == live
    assert table.stats()["num_rows"] == len(live)


def test_a_row_is_found_until_the_moment_that_it_is_due_and_never_after(server):
    create(server)
    times = {key: ago(days=30, seconds=-1 - key / 20) for key in range(40)}
    server.write(rows({key: at for key, at in times.items() if key % 2}))
    server.sync()
    server.write(rows({key: at for key, at in times.items() if not key % 2}))

    def live_now():
        cutoff = ago(days=30)
        return {key for key, at in times.items() if at > cutoff}

    def are_all_gone():
        for read in (lambda: served(server), lambda: ids(server.lookup(times))):
            before, found, after = live_now(), set(read()), live_now()
            assert after <= found <= before
        return not found

    eventually(are_all_gone)


@pytest.mark.parametrize("key", [["id"], []], ids=["keyed", "append"])
def test_maintenance_deletes_due_rows_unasked(server, key):
    create(server, key=key, freshness="200ms")
    server.write(rows(mixed(range(30))))
    assert served(server) == not_due(range(30))
    # No write follows this one, so only the clock makes it due.
    server.write(rows({30: ago(days=30, seconds=-2)}))
    server.sync()
    eventually(lambda: stored(server) == not_due(range(30)))
    eventually(lambda: server.metrics().get('memwal_expired_rows_total{table="t"}') == 11)
    assert served(server) == not_due(range(30))
    server.dataset().validate()
    server.check()


def test_a_fragment_that_is_all_due_is_dropped_without_being_read_again(serve, disk):
    server = serve(env=disk.env)
    create(server, expire=MONTH | {"after": "50d"}, freshness="1s")
    for times in (dict.fromkeys(range(50), DUE), dict.fromkeys(range(50, 99), LIVE) | {99: DUE}):
        server.write(rows(times))
        server.sync()
    assert served(server) == list(range(100))
    all_due, mostly_live = data_files(server)
    with disk.during("down", all_due):
        ok(server.define(expire=MONTH))
        eventually(lambda: stored(server) == list(range(50, 99)))
    assert data_files(server) == [mostly_live]


@pytest.mark.parametrize("merged", [False, True])
def test_the_newest_row_of_a_key_decides(server, merged):
    create(server, shards=2)
    server.write(rows({1: LIVE, 2: DUE, 3: DUE, 4: None}, "old"))
    if merged:
        server.sync()
    server.write(rows({1: DUE, 2: LIVE, 3: None, 4: DUE}, "new"))
    expected = [{"id": 2, "v": "new"}, {"id": 3, "v": "new"}]
    for step in (server.status, server.crash_and_restart, server.sync, server.optimize):
        step()
        assert server.sql("SELECT id, v FROM t ORDER BY id") == expected
        assert ids(server.lookup(range(5))) == ids(server.search(vector=[0, 0])) == [2, 3]
    assert server.dataset().to_table(columns=["id", "v"]).sort_by("id").to_pylist() == expected


@pytest.mark.parametrize("merged", [False, True])
def test_no_write_builds_on_a_due_row(server, merged):
    create(server)
    server.write(rows({1: DUE, 2: DUE, 3: DUE, 4: LIVE}, "old"))
    if merged:
        server.sync()
    revive = {"set": {"at": "NULL"}, "where": "id = 2"}
    assert ok(server.call("POST", "tables/t/update", json=revive)) == {"updated": 0}
    server.write([{"id": key, "at": None} for key in (1, 4)], op="patch")
    assert ok(server.backfill([{"id": 3, "at": LIVE.isoformat()}]))["unknown_count"] == 1
    expected = [
        {"id": 1, "v": None, "at": None, "e": None},
        {"id": 4, "v": "old", "at": None, "e": [4, 0]},
    ]
    assert server.lookup(range(5)) == expected
    server.optimize()
    assert server.dataset().to_table().sort_by("id").to_pylist() == expected


def test_a_backfill_of_the_time_moves_the_moment(server):
    create(server)
    server.write(rows({1: LIVE, 2: LIVE}))
    server.sync()
    assert served(server) == ids(server.lookup([1, 2])) == [1, 2]
    ok(server.backfill([{"id": 1, "at": DUE.isoformat()}]))
    assert served(server) == ids(server.lookup([1, 2])) == [2]
    server.optimize()
    assert stored(server) == [2]


def test_every_type_of_time_expires_by_utc(serve):
    server = serve(env={"TZ": "NZST-12"})
    cutoff = int(ago(days=30).timestamp())
    times = pa.array([cutoff - 1200, cutoff + 1200, None], pa.timestamp("s", "UTC"))
    # A date counts from its midnight. The later one stays also if the test runs over midnight.
    dates = pa.array([ago(days=30).date(), ago(days=28).date(), None])
    cells = {
        "timestamp": times.cast(pa.timestamp("us", "UTC")),
        "timestamp(s)": times,
        "timestamp(ms)": times.cast(pa.timestamp("ms", "UTC")),
        "timestamp(ns)": times.cast(pa.timestamp("ns", "UTC")),
        "timestamp(us, Europe/Oslo)": times.cast(pa.timestamp("us", "Europe/Oslo")),
        "timestamp(us, local)": times.cast(pa.timestamp("us")),
        "date": dates,
        "date64": dates.cast(pa.date64()),
    }
    for number, (spelling, at) in enumerate(cells.items()):
        table = f"t{number}"
        create(server, table, columns=columns(id="int64", at=spelling))
        server.write(pa.table({"id": [0, 1, 2], "at": at}), table)
        assert served(server, table) == ids(server.lookup(range(3), table)) == [1, 2], spelling
        server.optimize(table)
        assert stored(server, table) == [1, 2], spelling


def test_expiry_stays_until_it_is_changed_or_turned_off(server):
    create(server)
    server.write(rows({1: DUE, 2: LIVE, 3: None}))
    definition = server.definition()
    assert definition["expire"]["column"] == "at"
    for change, expected in [
        (definition, [2, 3]),
        ({"retain": "2h"}, [2, 3]),
        ({"expire": MONTH | {"after": "10d"}}, [3]),
        ({"expire": MONTH | {"after": "50d"}}, [1, 2, 3]),
        ({"expire": MONTH}, [2, 3]),
        ({"expire": MONTH | {"after": "forever"}}, [1, 2, 3]),
    ]:
        ok(server.define(**change))
        assert served(server) == expected, change
    assert "expire" not in server.definition()
    server.optimize()
    assert stored(server) == [1, 2, 3]


def test_expiry_follows_its_column_through_a_rename_and_ends_with_it(server):
    create(server)
    ok(server.column("PATCH", "at", name="seen"))
    assert server.definition()["expire"]["column"] == "seen"
    server.write([{"id": 1, "seen": DUE.isoformat()}, {"id": 2, "seen": LIVE.isoformat()}])
    assert served(server) == [2]
    server.optimize()
    ok(server.column("DELETE", "seen"))
    assert "expire" not in server.definition()
    ok(server.define(columns=columns(seen="timestamp")))
    server.write({"id": 3, "seen": DUE.isoformat()})
    assert served(server) == [2, 3]


def test_a_separate_merger_deletes_nothing_by_an_expiry_that_was_turned_off(serve):
    writer = serve("--role", "writer")
    merger = serve("--role", "merger")
    create(writer, expire=MONTH | {"after": "4s"}, freshness="1s")
    writer.write(rows({1: (written := ago(seconds=0))}))
    writer.sync()
    with merger.suspended():
        ok(writer.define(expire=MONTH | {"after": "forever"}))
        eventually(lambda: ago(seconds=4) > written)
    writer.optimize()
    assert stored(writer) == [1]


def test_a_version_from_before_a_rename_of_the_time_hides_due_rows_too(server):
    create(server, expire=None)
    server.write(rows(mixed(range(6))))
    version = server.sync()
    ok(server.column("PATCH", "at", name="when"))
    ok(server.define(expire=MONTH | {"column": "when"}))
    assert ids(server.sql("SELECT id FROM t", version=version)) == not_due(range(6))


def test_a_bad_expiry_is_refused_and_changes_nothing(server):
    create(server, "old")
    before = server.definition("old")
    for expire, advice in [
        (MONTH | {"column": "absent"}, "`absent`, which must be a timestamp or date"),
        (MONTH | {"column": "v"}, "`v`, which must be a timestamp or date"),
        (MONTH | {"column": "id"}, "`id`, which must be a timestamp or date"),
        (MONTH | {"after": "soon"}, "`after`"),
        ({"column": "at"}, "`after`"),
    ]:
        for table in ("new", "old"):
            refusal = error(server.define(table, columns=COLUMNS, expire=expire), 400)
            assert advice in refusal["message"]
    assert "`expire`" in error(server.column("PATCH", "at", "old", type="string"), 400)["message"]
    assert [table["name"] for table in ok(server.call("GET", "tables"))["tables"]] == ["old"]
    assert server.definition("old") == before


def versioned(version, at, key=1):
    return {"id": key, "n": version, "at": at.isoformat()}


def create_sequenced(server, **definition):
    with_sequence = columns(id="int64", n="int64", at="timestamp")
    create(server, **{"columns": with_sequence, "sequence": "n", "shards": 2} | definition)


def test_a_late_write_does_not_bring_back_a_row_that_has_expired(server):
    create_sequenced(server)
    server.write([versioned(5, DUE), versioned(5, LIVE, key=2)])
    steps = [server.status, server.sync, server.optimize, server.crash_and_restart]
    for step in [*steps, lambda: ok(server.call("POST", "tables/t/purge"))]:
        step()
        assert server.write(versioned(4, LIVE))["stale"] == 1
        assert served(server) == [2]
    assert stored(server) == [2]
    server.write(versioned(5, LIVE))
    assert served(server) == [1, 2]


@pytest.mark.parametrize("has_own_merger", [False, True])
def test_rows_with_a_sequence_are_deleted_unasked_and_none_that_is_written_anew(
    serve, has_own_merger
):
    server = serve() if has_own_merger else serve("--role", "writer")
    if not has_own_merger:
        serve("--role", "merger")
    create_sequenced(server, freshness="1s")
    keys = range(10_000)
    server.write([versioned(5, DUE, key) for key in keys])
    server.sync()
    # These race the deletes, and have the same sequence.
    renewed = list(keys[::50])
    for key in renewed:
        server.write(versioned(5, LIVE, key))
    eventually(lambda: stored(server) == renewed)
    assert server.write([versioned(4, LIVE, key) for key in keys])["stale"] == len(keys)
    assert served(server) == renewed


def test_an_expired_sequence_outlasts_a_patch_without_one(server):
    create_sequenced(server)
    server.write(versioned(5, DUE))
    server.write({"id": 1, "at": None}, op="patch")
    assert server.write(versioned(4, LIVE))["stale"] == 1
    server.delete([1])
    assert server.write(versioned(4, LIVE))["stale"] == 0


@pytest.mark.parametrize("times", [[DUE, LIVE], [LIVE, DUE]], ids=["due first", "due last"])
def test_of_the_rows_that_another_program_gave_one_key_only_the_due_one_goes(server, times):
    create_sequenced(server)
    dataset = server.dataset()
    twins = [{"id": 1, "n": 1, "at": at} for at in times]
    dataset.insert(pa.Table.from_pylist(twins, dataset.schema))
    server.optimize()
    assert server.dataset().to_table()["at"].to_pylist() == [LIVE]


def test_a_due_row_with_a_null_key_goes_too(server):
    create_sequenced(server, expire=None)
    server.dataset().alter_columns({"path": "id", "nullable": True})
    rows = [{"id": key, "n": 1, "at": at} for key, at in [(None, DUE), (1, DUE), (2, LIVE)]]
    dataset = server.dataset()
    dataset.insert(pa.Table.from_pylist(rows, dataset.schema))
    ok(server.define(expire=MONTH))
    server.optimize()
    assert stored(server) == [2]


def changes(server, since, **params):
    found = ok(server.call("GET", "tables/t/changes", params={"from": since} | params))["rows"]
    return [(row["_change"], row["id"]) for row in found]


def test_a_failed_expiry_shows_in_the_status_and_the_change_feed_goes_on(serve, disk):
    server = serve(env=disk.env)
    create_sequenced(server, stable_row_ids=True, freshness="1s")
    server.write(versioned(1, ago(days=30, seconds=-4)))
    server.sync()
    with disk.during("read_only", "/t.lance/_versions"):
        eventually(lambda: "expiry failed" in (server.status()["last_error"] or ""))
        assert changes(server, 0) == [("delete", 1)]
    eventually(lambda: stored(server) == [] and server.status()["last_error"] is None)


@pytest.mark.parametrize("sequence", [None, "n"])
def test_the_change_feed_has_the_delete_once_a_row_is_due(server, sequence):
    create_sequenced(server, sequence=sequence, stable_row_ids=True, expire=None)
    server.write([versioned(1, DUE), versioned(1, LIVE, key=2)])
    version = server.sync()
    ok(server.define(expire=MONTH))
    assert changes(server, 0) == [("insert", 2)]
    assert changes(server, version) == [("delete", 1)]


def test_between_two_given_versions_a_due_row_is_a_delete_in_its_place(server):
    create(server, stable_row_ids=True, expire=None, shards=1)
    server.write(rows({1: LIVE, 2: LIVE}))
    first = server.sync()
    server.write(rows({1: DUE, 2: LIVE, 3: DUE, 4: None}, v="new"))
    second = server.sync()
    before = changes(server, first, to=second)
    assert sorted(before) == [("insert", 3), ("insert", 4), ("update", 1), ("update", 2)]
    ok(server.define(expire=MONTH))
    after = [("delete" if key in (1, 3) else kind, key) for kind, key in before]
    assert changes(server, first, to=second) == after
    assert changes(server, first, to=second, offset=1, limit=2) == after[1:3]


def restore_as_another_program(server, version):
    server.dataset(version=version).restore()
    error(server.call("POST", "tables/t/sync"), 503)
    ok(server.call("POST", "tables/t/resume"))


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_restore_that_removes_an_expired_row_frees_its_sequence(server, is_deleted):
    create_sequenced(server, shards=1)
    before = server.sync()
    server.write(versioned(5, DUE))
    server.sync()
    assert server.write(versioned(4, LIVE))["stale"] == 1
    if is_deleted:
        server.optimize()
    restore_as_another_program(server, before)
    assert server.write(versioned(4, LIVE))["stale"] == 0
    assert served(server) == [1]


def test_a_restore_keeps_the_sequence_of_a_row_that_expired_before_its_version(server):
    create_sequenced(server, shards=1, expire=None)
    server.write(versioned(5, DUE))
    with_row = server.sync()
    server.write(versioned(5, LIVE, key=2))
    server.sync()
    restore_as_another_program(server, with_row)
    ok(server.define(expire=MONTH))
    server.optimize()
    assert stored(server) == []
    without_row = server.sync()
    assert server.write(versioned(4, LIVE))["stale"] == 1
    server.write(versioned(5, LIVE, key=3))
    server.sync()
    restore_as_another_program(server, without_row)
    assert server.write(versioned(4, LIVE))["stale"] == 1


@pytest.mark.parametrize("then", ["nothing", "restart", "another expiry", "reshard"])
def test_a_restore_that_undoes_no_merge_frees_the_sequence_too(server, then):
    def expire_foreign_row(key):
        dataset = server.dataset()
        dataset.insert(pa.Table.from_pylist([{"id": key, "n": 5, "at": DUE}], dataset.schema))
        server.optimize()
        assert stored(server) == []
        assert server.write(versioned(4, LIVE, key))["stale"] == 1

    create_sequenced(server)
    expire_foreign_row(1)
    before = server.sync()
    expire_foreign_row(2)
    server.dataset(version=before).restore()
    if then == "restart":
        server.crash_and_restart()
    elif then == "another expiry":
        expire_foreign_row(3)
    elif then == "reshard":
        ok(server.define(shards=3))
    assert server.write([versioned(4, LIVE, key) for key in (1, 2)])["stale"] == 1
    assert served(server) == [2]
