"""Updates and deletes by a filter, conditional merges and `?replace=`."""

import json
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from support.server import columns, error, ok
from support.twins import (
    assert_fails,
    assert_refused,
    connect,
    contents,
    merge,
    twins_fixture,
    with_key,
)

twins = twins_fixture()
COUNTERS = columns(id="int64", n="int64", v="string")


def rows(keys, age):
    return with_key(
        id=keys,
        n=[None if key % 9 == 0 else key % 4 + 10 * age for key in keys],
        v=[f"age{age}" for _ in keys],
        tags=[[key, age] for key in keys],
    )


def update(server, where=None, table="t", **cells):
    return server.call("POST", f"tables/{table}/update", json={"set": cells, "where": where})


def delete(server, where, table="t"):
    return server.call("POST", f"tables/{table}/delete", json={"where": where})


def at_once(*calls):
    with ThreadPoolExecutor(len(calls)) as pool:
        return [each.result() for each in [pool.submit(call) for call in calls]]


def assert_alike(twins, remote, local):
    assert contents(remote) == contents(local)
    assert twins.server.synced(remote.name).sort_by("id").to_pylist() == contents(local)


@pytest.mark.parametrize("keyed", [True, False])
def test_updates_and_deletes_match_a_local_table(twins, keyed):
    remote, local = twins.layered(rows, keyed=keyed, held=keyed)
    server, name = twins.server, remote.name
    for where, cells in [
        ("id % 2 = 0", {"n": "n + id", "v": "concat(v, '!')"}),
        ("v = 'age0'", {"n": "NULL"}),
        ("n IS NULL", {"tags": "[1, 2, 3]"}),
        ("id < 0", {"n": "1"}),
        (None, {"v": "upper(v)"}),
    ]:
        expected = local.update(where, values_sql=cells).rows_updated
        assert ok(update(server, where, name, **cells)) == {"updated": expected}
        assert contents(remote) == contents(local)
    for where in ("n > 60", "v = 'AGE1'", "id < 0"):
        assert ok(delete(server, where, name)) == {"deleted": local.delete(where).num_deleted_rows}
    twins.release()
    counts = [t.update("id > 20", {"v": "it's", "n": None}).rows_updated for t in (remote, local)]
    assert counts[0] == counts[1] > 0
    assert_alike(twins, remote, local)


MERGES = {
    "condition": lambda b: b.when_matched_update_all(where="target.n < source.n - 10"),
    "condition and insert": lambda b: b.when_matched_update_all(
        where="target.v = 'age1'"
    ).when_not_matched_insert_all(),
    "delete": lambda b: b.when_matched_update_all().when_not_matched_by_source_delete(),
    "delete some": lambda b: b.when_not_matched_insert_all().when_not_matched_by_source_delete(
        "n % 2 = 1"
    ),
}


@pytest.mark.parametrize("case", MERGES)
def test_a_conditional_merge_matches_a_local_table(twins, case):
    def counts(table):
        result = MERGES[case](table.merge_insert("id")).execute(rows(range(1, 70, 2), 3))
        return result.num_inserted_rows, result.num_updated_rows, result.num_deleted_rows

    remote, local = twins.layered(rows)
    assert counts(remote) == counts(local)
    assert_alike(twins, remote, local)


@pytest.mark.parametrize("keyed", [True, False])
def test_an_overwriting_add_removes_the_rows_of_every_level(twins, keyed):
    remote, local = pair = twins.layered(rows, keyed=keyed)
    for table in pair:
        table.add(rows([3, 99], 3).to_pylist(), mode="overwrite")
    assert_alike(twins, remote, local)
    assert twins.server.definition(remote.name)["key"] == (["id"] if keyed else [])


@pytest.mark.parametrize(("key", "clients", "times"), [(["id"], 16, 100), ([], 4, 10)])
def test_concurrent_increments_all_count(server, key, clients, times):
    server.create(columns=COUNTERS, key=key)
    server.write({"id": 1, "n": 0})

    def count():
        for _ in range(times):
            assert ok(update(server, "id = 1", n="n + 1")) == {"updated": 1}

    at_once(*[count] * clients)
    server.crash_and_restart()
    assert server.sql("SELECT n FROM t") == [{"n": clients * times}]


def test_updates_and_patches_of_other_columns_lose_nothing(server):
    server.create(columns=COUNTERS, shards=3, freshness="50ms")
    server.write([{"id": key, "n": 0} for key in range(10)])

    def count():
        for _ in range(15):
            assert ok(update(server, n="n + 1")) == {"updated": 10}

    def patch():
        for turn in range(30):
            server.write([{"id": key, "v": str(turn)} for key in range(10)], op="patch")
            assert {row["v"] for row in server.lookup(range(10))} == {str(turn)}

    at_once(count, count, patch)
    assert server.sql("SELECT DISTINCT n, v FROM t") == [{"n": 30, "v": "29"}]


def test_a_change_by_filter_never_undoes_a_later_upsert_or_delete(server):
    server.create(columns=COUNTERS, shards=2, freshness="50ms")

    def write():
        for turn in range(1, 61):
            server.write([{"id": 1, "n": 1000 * turn}, {"id": 2, "n": 0, "v": "doomed"}])
            server.write([{"id": 2, "n": 0, "v": "kept"}, {"id": 3, "n": 0}])
            server.delete([3])
            first, second = server.lookup([1, 2, 3])
            assert (first["n"] // 1000, second["v"]) == (turn, "kept")

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write)
        while not writing.done():
            ok(update(server, n="n + 1"))
            ok(delete(server, "v = 'doomed'"))
            server.write([], replace="v = 'doomed'")
        writing.result()


def test_an_update_of_a_table_without_a_key_loses_no_append(server):
    server.create(columns=COUNTERS, key=[], freshness="50ms")
    server.write({"id": 0, "n": 0})
    counts, _ = at_once(
        lambda: [ok(update(server, n="n + 1"))["updated"] for _ in range(10)],
        lambda: [server.write({"id": key, "n": 0}) for key in range(1, 60)],
    )
    assert server.sql("SELECT count(*) AS c, sum(n) AS n FROM t") == [{"c": 60, "n": sum(counts)}]


@pytest.mark.parametrize("key", [["id"], []], ids=str)
def test_a_large_update_with_one_value_that_does_not_fit_changes_nothing(server, key):
    server.create(columns=columns(id="int64", n="int8", v="string"), key=key, evolve=False)
    server.write(pa.table({"id": range(3000), "n": pa.array([0] * 3000, pa.int8())}))
    # The long text makes the update take several steps.
    text = "repeat('x', 5000)"
    for odd in (0, 2999):
        reply = update(server, n=f"CAST(id = {odd} AS INT) * 1000 + 1", v=text)
        assert "`n`" in error(reply, 422)["message"]
        assert server.sql("SELECT DISTINCT n, v FROM t") == [{"n": 0, "v": None}]
    assert ok(update(server, n="n + 1", v=text)) == {"updated": 3000}
    assert server.sql("SELECT DISTINCT n, length(v) AS v FROM t") == [{"n": 1, "v": 5000}]


def chunks(document, keys):
    return [{"id": key, "v": document} for key in keys]


@pytest.mark.parametrize("shards", [1, 4])
def test_replace_swaps_the_rows_that_pass_its_filter(server, shards):
    server.create(shards=shards, freshness="1h")
    server.write(chunks("a", range(10)) + chunks("b", [20, 21]))
    server.sync()
    server.write(chunks("a", range(10, 15)))
    reply = server.write(chunks("a", [0, 14, 20, 30]), replace="v = 'a'")
    assert (reply["accepted"], reply["deleted"]) == (4, 13)
    server.crash_and_restart()
    assert server.rows() == {0: "a", 14: "a", 20: "a", 21: "b", 30: "a"}
    assert server.write([], replace="v = 'a'")["deleted"] == 4
    assert server.rows() == {21: "b"}
    server.check()


def test_a_reader_sees_a_replace_in_one_shard_whole(server):
    server.create(freshness="50ms")
    server.write(chunks("a", range(5)))

    def swap():
        for first in range(5, 100, 5):
            server.write(chunks("a", range(first, first + 5)), replace="v = 'a'")

    with ThreadPoolExecutor() as pool:
        swapping = pool.submit(swap)
        while not swapping.done():
            found = server.sql("SELECT count(*) AS n, max(id) - min(id) AS span FROM t")
            assert found == [{"n": 5, "span": 4}]
        swapping.result()


@pytest.mark.parametrize("shards", [1, 4])
def test_a_repeated_replace_gets_the_first_reply_and_changes_nothing(server, shards):
    server.create(shards=shards)
    server.write(chunks("a", range(10)))

    def replace(where="v = 'a'"):
        return server.post(chunks("a", [1]), headers={"idempotency-key": "k"}, replace=where)

    first = ok(replace())
    assert first["deleted"] == 9
    server.write(chunks("a", range(20, 30)) + chunks("later", [1]))
    expected = server.rows()
    assert ok(replace()) == first
    server.crash_and_restart()
    assert ok(replace()) == first
    assert error(replace("v = 'b'"), 422)["code"] == "idempotency_key_reused"
    assert server.rows() == expected


def test_a_sequence_is_kept_by_an_update_and_obeyed_by_a_replace(server):
    server.create(columns=COUNTERS, sequence="n", shards=2)
    server.write([{"id": key, "n": 5, "v": "a"} for key in range(5)])
    assert ok(update(server, "id = 0", v="'b'")) == {"updated": 1}
    assert ok(update(server, "id = 1", n="n + 1", v="'b'")) == {"updated": 1}
    assert ok(update(server, "id = 2", n="n - 1", v="'late'")) == {"updated": 0}
    assert server.write([{"id": 0, "n": 4}, {"id": 1, "n": 5}])["stale"] == 2
    assert ok(delete(server, "id = 4")) == {"deleted": 1}
    reply = server.write([{"id": 2, "n": 4, "v": "late"}], replace="v = 'a'")
    assert (reply["accepted"], reply["stale"], reply["deleted"]) == (0, 1, 1)
    assert server.rows() == {0: "b", 1: "b", 2: "a"}


def test_a_change_by_filter_needs_the_rights_to_read_and_to_write(serve):
    grants = {"read": ["read"], "write": ["write"], "both": ["read", "write"]}
    entry = '[[tokens]]\nname = "{0}"\ntoken = "{0}-0123456789abcdef"\nrights = {1}\n'
    config = "".join(entry.format(name, json.dumps(rights)) for name, rights in grants.items())
    server = serve(config=config, token="owner-0123456789abcdef")
    server.create()
    server.upsert({1: "a"})
    for name, status in {"read": 403, "write": 403, "both": 200}.items():
        assert server.rows() == {1: "a"}
        client = server.holding(f"{name}-0123456789abcdef")
        ok(update(client, v="'b'"), status)
        ok(delete(client, "id = 1"), status)
        ok(client.post(chunks("c", [2]), replace="true"), status)
    table = connect(server, "write-0123456789abcdef").open_table("t")
    for call in (
        lambda: table.update(values={"v": "x"}),
        lambda: table.delete("id = 2"),
        lambda: merge(table).when_not_matched_by_source_delete().execute(chunks("x", [3])),
        lambda: table.add(chunks("x", [3]), mode="overwrite"),
    ):
        assert_fails(call, "403", 403)
    assert server.rows() == {2: "c"}


@pytest.mark.parametrize("keyed", [True, False])
def test_a_bad_change_is_explained_and_changes_nothing(twins, keyed):
    remote, local = twins.layered(rows, keyed=keyed)
    server, name, new = twins.server, remote.name, [{"id": 1}]
    replies = [
        (update(server, None, name), "at least one column"),
        (update(server, None, name, absent="1"), "absent"),
        (update(server, None, name, n="absent + 1"), "absent"),
        (update(server, None, name, n="n +"), "not valid"),
        (update(server, None, name, n="1 / (id - 55)"), "(?i)zero"),
        (update(server, "absent = 1", name, n="1"), "absent"),
        (delete(server, "n + 1", name), "(?i)boolean|condition"),
        (delete(server, "", name), "(?i)expected|empty"),
        (delete(server, "1 / (id - 55) = 0", name), "(?i)zero"),
        (server.call("POST", f"tables/{name}/delete", json={}), "where"),
        (server.post(new, name, replace="absent = 1"), "absent" if keyed else "no key"),
        (server.post(new, name, replace=""), "(?i)expected|empty" if keyed else "no key"),
        (server.post(new, name, replace="true", op="delete"), "only for upserts"),
        (server.post(new, name, replace="true", on_error="skip"), "on_error"),
    ]
    if keyed:
        replies.append((update(server, None, name, id="id + 1"), "key"))
        assert_refused([(server.post([{"id": 1, "n": [1]}], name, replace="true"), "`n`")], 422)
    assert_refused([(update(server, None, name, n="v"), "`n`")], 422)
    assert_refused(replies)
    ok(update(server, None, "absent", n="1"), 404)
    assert contents(remote) == contents(local)


def test_the_commands_update_and_delete(server):
    server.create()
    server.upsert({1: "a", 2: "b", 3: "c"})
    updated = server.command("update", "t", "v=concat(v, '=')", "--where", "id > 1")
    deleted = server.command("delete", "t", "--where", "id = 3", "--format", "json")
    assert (updated.returncode, json.loads(deleted.stdout)) == (0, {"deleted": 1})
    for arguments, advice in [
        (("update", "t", "v"), "COL=EXPR"),
        (("update", "t", "absent=1"), "absent"),
        (("delete", "t"), "--where"),
    ]:
        result = server.command(*arguments)
        assert result.returncode != 0 and advice in result.stderr
    assert server.rows() == {1: "a", 2: "b="}


@pytest.mark.parametrize("where", ["parent_rowid = 5", "parent_rowid = 5 AND '_rowid' != ''"])
def test_a_filter_that_seems_to_name_a_row_id_finds_unmerged_rows(server, where):
    server.create(columns=columns(id="int64", parent_rowid="int64"), freshness="1h")
    server.write([{"id": key, "parent_rowid": 5 + key} for key in range(2)])
    answer = server.call("POST", "tables/t/delete", json={"where": where})
    assert ok(answer) == {"deleted": 1}
    assert server.sql("SELECT id FROM t") == [{"id": 1}]


def test_a_filter_may_list_many_negative_keys(server):
    server.create()
    server.upsert(dict.fromkeys(range(-1000, 1), "a"))
    where = f"id IN ({', '.join(map(str, range(-1000, 0)))})"
    assert ok(server.call("POST", "tables/t/delete", json={"where": where})) == {"deleted": 1000}
