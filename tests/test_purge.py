"""After a purge, no file of the table has the bytes of a row that is gone."""

import json
import struct
from datetime import date
from random import Random

import lance
import pyarrow as pa
import pytest

from support.provider import embedded, embedding_of, embeddings_of
from support.retrying import Load
from support.server import by_key, columns, error, ok, servers
from support.tables import COLUMNS, INDEXES, check_indexes, indexed_rows
from support.traces import SECRET, places, traces
from support.twins import connect
from support.waiting import eventually

# One of these is less than the share for which a compaction rewrites a fragment.
KEPT = {key: f"common word{key}" for key in range(1, 300)}
ROWS = {0: f"common {SECRET}"} | KEPT
TEXT_INDEXES = [{"column": "v", "type": "fts"}, {"column": "v", "type": "btree"}]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    home = tmp_path_factory.mktemp("purge")
    with servers(home / "data", home) as new_server:
        yield new_server().start()


def purge(server, table="t"):
    return ok(server.call("POST", f"tables/{table}/purge"))["version"]


def fill(server, table="t", **definition):
    server.create(table, **{"freshness": "1h"} | definition)
    server.upsert(ROWS, table)
    server.optimize(table)
    assert "data" in places(server, table=table)


def indexes_with_traces(server, value=SECRET, table="t"):
    found = "\n".join(traces(server, value, table))
    indexes = server.dataset(table).describe_indices()
    return [each.name for each in indexes if any(part.uuid in found for part in each.segments)]


@pytest.mark.parametrize("stable_row_ids", [False, True])
def test_no_file_has_the_text_of_one_deleted_row_in_300(server, stable_row_ids):
    fill(server, indexes=TEXT_INDEXES, stable_row_ids=stable_row_ids)
    server.delete([0])
    server.optimize()
    assert places(server) == {"data", "_indices", "_mem_wal"}
    assert len(indexes_with_traces(server)) == 2

    dataset = server.dataset(version=purge(server))
    assert traces(server) == []
    assert by_key(dataset.to_table()) == KEPT
    assert [index["unindexed_rows"] for index in server.status()["indexes"]] == [0, 0]
    assert by_key(dataset.to_table(full_text_query="word7")) == {7: KEPT[7]}
    assert by_key(dataset.to_table(filter=f"v = '{KEPT[7]}'")) == {7: KEPT[7]}
    dataset.validate()
    server.check()


def change(server, table, route, **body):
    return ok(server.call("POST", f"tables/{table}/{route}", json=body))


REPLACEMENT = [{"id": 0, "v": "new"}]
REPLACEMENTS = {
    "upsert": lambda server, table: server.write(REPLACEMENT, table),
    "patch": lambda server, table: server.write(REPLACEMENT, table, op="patch"),
    "backfill": lambda server, table: ok(server.backfill(REPLACEMENT, table)),
    "update": lambda server, t: change(server, t, "update", set={"v": "'new'"}, where="id = 0"),
}


@pytest.mark.parametrize(
    ("how", "key"), [*((how, ["id"]) for how in REPLACEMENTS), ("update", [])], ids=str
)
def test_a_replaced_text_is_erased(shared, table, how, key):
    fill(shared, table, key=key, indexes=TEXT_INDEXES)
    REPLACEMENTS[how](shared, table)
    purge(shared, table)
    assert traces(shared, table=table) == []
    assert shared.rows(table) == KEPT | {0: "new"}


@pytest.mark.parametrize("key", [["id"], ["v"], []], ids=str)
def test_a_text_that_names_the_row_in_a_delete_is_erased(shared, table, key):
    fill(shared, table, key=key)
    assert change(shared, table, "delete", where=f"v = '{ROWS[0]}'") == {"deleted": 1}
    purge(shared, table)
    assert traces(shared, table=table) == []
    assert shared.rows(table) == KEPT


def test_the_filter_of_another_programs_delete_is_erased(shared, table):
    shared.create(table, freshness="1h")
    shared.upsert({0: ROWS[0]}, table)
    shared.sync(table)
    shared.dataset(table).delete(f"v = '{ROWS[0]}'")
    purge(shared, table)
    assert traces(shared, table=table) == []


def test_a_row_that_never_left_the_log_is_erased(shared, table):
    shared.create(table, shards=3, freshness="1h")
    shared.upsert(ROWS | {300: SECRET}, table)
    shared.delete([0], table)
    shared.upsert({300: "new"}, table)
    assert places(shared, table=table) == {"_mem_wal"}
    purge(shared, table)
    assert traces(shared, table=table) == []
    assert shared.rows(table) == KEPT | {300: "new"}


def test_an_expired_row_is_erased(shared, table):
    fill(shared, table, columns=columns(id="int64", v="string", at="date"), indexes=TEXT_INDEXES)
    ok(shared.define(table, expire={"column": "at", "after": "30d"}))
    shared.write({"id": 0, "at": "2001-01-01"}, table, op="patch")
    purge(shared, table)
    assert traces(shared, table=table) == []
    assert shared.rows(table) == KEPT


def test_a_dropped_column_is_erased(shared, table):
    fill(shared, table, indexes=TEXT_INDEXES)
    ok(shared.column("DELETE", "v", table))
    assert "data" in places(shared, table=table)
    purge(shared, table)
    assert traces(shared, table=table) == []
    assert shared.synced(table).sort_by("id").to_pydict() == {"id": list(ROWS)}


def test_a_table_that_has_lost_all_its_rows_is_erased_and_goes_on(shared, table):
    fill(shared, table, indexes=TEXT_INDEXES)
    shared.delete(ROWS, table)
    purge(shared, table)
    assert traces(shared, table=table) == []
    shared.upsert({1: "anew"}, table)
    shared.optimize(table)
    assert [row["id"] for row in shared.search(table, text="anew")] == [1]


def test_another_programs_indexes_are_erased_from_and_stay(shared, table):
    def kinds():
        return {each.name: each.index_type for each in shared.dataset(table).describe_indices()}

    fill(shared, table)
    for kind in ("BITMAP", "INVERTED", "ZONEMAP"):
        shared.dataset(table).create_scalar_index("v", kind, name=kind.lower())
    before = kinds()
    assert sorted(indexes_with_traces(shared, table=table)) == ["bitmap", "inverted", "zonemap"]
    shared.delete([0], table)
    purge(shared, table)
    assert traces(shared, table=table) == []
    assert kinds() == before
    assert by_key(shared.dataset(table).to_table(full_text_query="word7")) == {7: KEPT[7]}


def test_all_four_types_of_index_answer_after_a_purge(shared, table):
    shared.create(table, columns=COLUMNS, indexes=INDEXES, freshness="1h")
    model = {key: key % 12 for key in range(1100)}
    shared.write(indexed_rows(model), table)
    shared.optimize(table)
    shared.delete([5], table)
    shared.write(indexed_rows({6: 11}), table)
    del model[5]
    check_indexes(shared.dataset(table, version=purge(shared, table)), model | {6: 11})


def test_the_vector_of_a_deleted_text_is_erased_and_the_others_need_no_call(serve, provider):
    server = serve(config=provider.config())
    definition = [*columns(id="int64", v="string"), embedded()]
    fill(server, columns=definition, indexes=[{"column": "e", "type": "ivf_flat"}])
    eventually(lambda: server.status()["embeddings"][0]["waiting_rows"] == 0)
    server.optimize()
    vector = struct.pack("<4f", *embedding_of(ROWS[0]))
    assert {"data", "_indices"} <= places(server, vector)
    with provider.holding():
        server.delete([0])
        purge(server)
        assert traces(server) == traces(server, vector) == []
        assert by_key(server.synced(), value="e") == embeddings_of(KEPT)


@pytest.mark.parametrize("size", [100, 200_000])
def test_dead_blobs_are_erased_from_a_pack_that_has_live_ones(shared, table, size):
    def write(blobs):
        shared.write(pa.table({"id": list(blobs), "image": list(blobs.values())}), table)

    def remaining():
        return [key for key, blob in blobs.items() if traces(shared, blob[:64], table)]

    shared.create(table, columns=columns(id="int64", image="blob"), freshness="1h")
    blobs = {key: Random(key).randbytes(size) for key in range(5)}
    write(blobs)
    shared.sync(table)
    shared.delete([0], table)
    write({1: b"replaced", 5: None})
    shared.optimize(table)
    assert all(places(shared, blob[:64], table) - {"_mem_wal"} for blob in blobs.values())

    dataset = shared.dataset(table, version=purge(shared, table))
    assert remaining() == [2, 3, 4]
    keys = dataset.to_table(columns=["id"])["id"].to_pylist()
    files = dataset.take_blobs("image", indices=list(range(len(keys))))
    found = {key: file and file.readall() for key, file in zip(keys, files, strict=True)}
    assert found == {1: b"replaced", 2: blobs[2], 3: blobs[3], 4: blobs[4], 5: None}
    assert shared.call("GET", f"tables/{table}/blobs/image/3").content == blobs[3]
    shared.check(table)

    ok(shared.column("DELETE", "image", table))
    purge(shared, table)
    assert remaining() == []


def test_a_pack_that_no_row_has_ever_used_is_erased(shared, table):
    blob = Random(0).randbytes(1000)
    shared.create(table, columns=columns(id="int64", image="blob"), freshness="1h")
    shared.write(pa.table({"id": [0], "image": [blob]}), table)
    shared.sync(table)
    [pack] = shared.path(table).glob("_blobs/*")
    # What a merge leaves of a generation whose rows the next one has replaced.
    unused = pack.with_name(pack.name.replace("+", "+0"))
    unused.write_bytes(dead := Random(1).randbytes(1000))
    purge(shared, table)
    assert traces(shared, dead, table) == []
    assert shared.call("GET", f"tables/{table}/blobs/image/0").content == blob


def test_a_patch_that_puts_off_an_expiry_needs_no_blob_of_the_old_row(shared, table):
    blob, expire = Random(0).randbytes(1000), {"column": "at", "after": "30d"}
    kinds = columns(id="int64", at="date", image="blob")
    shared.create(table, columns=kinds, expire=expire, freshness="1h")
    shared.write(pa.table({"id": [0], "at": ["2200-01-01"], "image": [blob]}), table)
    shared.sync(table)
    [pack] = shared.path(table).glob("_blobs/*")
    shared.write([{"id": 0, "at": "2201-01-01"}], table, op="patch")
    shared.sync(table)
    pack.unlink()
    assert shared.call("GET", f"tables/{table}/blobs/image/0").content == blob


def test_another_programs_reference_to_a_file_outlasts_a_patch_and_a_repack(
    shared, table, tmp_path
):
    (outside := tmp_path / "outside.bin").write_bytes(b"not ours")
    dead, live = Random(0).randbytes(200_000), Random(1).randbytes(200_000)
    at = pa.array([date(2200, 1, 1)] * 3)
    schema = pa.schema([("id", pa.int64()), ("at", at.type), lance.blob_field("image")])
    rows = pa.table(
        [[0, 1, 2], at, lance.blob_array([dead, live, outside.as_uri()])], schema=schema
    )
    lance.write_dataset(rows, shared.path(table), allow_external_blob_outside_bases=True)
    ok(shared.define(table, key=["id"], expire={"column": "at", "after": "30d"}), 201)
    shared.delete([0], table)
    purge(shared, table)
    assert traces(shared, dead[:64], table) == []
    shared.write([{"id": 2, "at": "2201-01-01"}], table, op="patch")
    dataset = shared.dataset(table, version=shared.sync(table))
    assert dataset.to_table(columns=["id"])["id"].to_pylist() == [1, 2]
    files = dataset.take_blobs("image", indices=[0, 1])
    assert [file.readall() for file in files] == [live, b"not ours"]


def test_what_a_crashed_job_has_left_is_erased_beside_a_branch(shared, table):
    shared.create(table)
    shared.upsert(KEPT, table)
    version = shared.optimize(table)
    ok(shared.call("PUT", f"tables/{table}/branches/side"))
    orphan = shared.path(table) / "data" / f"{'0' * 32}-{version}-memwal.lance"
    orphan.write_text(SECRET)
    purge(shared, table)
    assert traces(shared, table=table) == []
    assert by_key(shared.dataset(table).checkout_version(("side", None)).to_table()) == KEPT


def test_key_files_lose_the_keys_of_rewritten_fragments(serve):
    def key_files():
        return set(server.path().glob("_memwal_keys/*.keys"))

    server = serve("--memory", "16MiB")
    ids = pa.table({"id": range(300_000)})
    lance.write_dataset(ids, server.path(), max_rows_per_file=60_000)
    ok(server.define(key=["id"]), 201)
    server.delete([-1])
    server.optimize()
    before = key_files()
    server.delete(range(0, 300_000, 60_000))
    purge(server)
    assert before and not before & key_files()
    assert server.lookup([0, 1, 60_000, 299_999]) == [{"id": 1}, {"id": 299_999}]


def test_a_table_that_has_lost_its_key_loses_its_key_files(serve):
    server = serve("--memory", "16MiB")
    lance.write_dataset(pa.table({"id": range(300_000)}), server.path())
    ok(server.define(key=["id"]), 201)
    server.delete([-1])
    server.optimize()
    assert list(server.path().glob("_memwal_keys/*.keys"))
    connect(server).create_table("t", [{"other": 1}], mode="overwrite")
    purge(server)
    assert list(server.path().glob("_memwal_keys/*.keys")) == []


def test_tags_and_branches_that_keep_a_row_are_named_and_stay_readable(shared, table):
    def ref(method, path):
        return ok(shared.call(method, f"tables/{table}/{path}"))

    def refusal():
        return error(shared.call("POST", f"tables/{table}/purge"), 409)["message"]

    fill(shared, table)
    ref("PUT", "tags/kept")
    ref("PUT", "branches/side")
    shared.delete([0], table)
    message = refusal()
    assert "tag `kept`" in message and "branch `side`" in message
    assert places(shared, table=table) == {"data"}
    for when in ({"tag": "kept"}, {"branch": "side"}):
        assert shared.lookup([0], table, **when) == [{"id": 0, "v": ROWS[0]}]

    ref("PUT", "tags/clean")
    ref("DELETE", "tags/kept")
    message = refusal()
    assert "branch `side`" in message and "tag `" not in message
    ref("DELETE", "branches/side")
    purge(shared, table)
    assert traces(shared, table=table) == []
    assert by_key(shared.dataset(table, version="clean").to_table()) == KEPT


def test_earlier_versions_go_whatever_retain_says(shared, table):
    fill(shared, table, retain="forever")
    shared.delete([0], table)
    before = shared.sync(table)
    purge(shared, table)
    assert traces(shared, table=table) == []
    assert min(each["version"] for each in shared.dataset(table).versions()) > before
    gone = shared.call("GET", f"tables/{table}/rows/1", params={"version": before})
    assert error(gone, 410)["code"] == "expired"


def test_after_a_purge_and_a_crash_the_table_and_its_idempotency_keys_are_whole(server):
    once = {"idempotency-key": "first"}
    fill(server, shards=2)
    server.write({"id": 0, "v": SECRET}, headers=once)
    server.delete([0])
    purge(server)
    server.upsert({300: "later"})
    server.crash_and_restart()
    server.write({"id": 0, "v": SECRET}, headers=once)
    assert server.rows() == KEPT | {300: "later"}
    assert traces(server) == []
    server.check()


def test_a_purge_beside_running_writes_erases_and_loses_nothing(server):
    server.create(shards=2, indexes=[{"column": "v", "type": "btree"}], freshness="500ms")
    server.create("log", key=[], freshness="500ms")
    with Load([server]).running() as load:
        for _ in range(2):
            server.upsert({-1: SECRET})
            server.optimize()
            assert {"data", "_indices"} <= places(server)
            server.delete([-1])
            purge(server)
            assert traces(server) == []
            purge(server, "log")
            load.advance()
    load.check()
    assert server.status()["last_error"] is None


def test_a_purge_through_a_writer_is_done_by_the_merger(serve):
    writer = serve("--role", "writer", "--gc-grace", "1s")
    serve("--role", "merger", "--gc-grace", "1s")
    fill(writer, indexes=TEXT_INDEXES, shards=2)
    writer.delete([0])
    purge(writer)
    assert traces(writer) == []
    writer.upsert({300: "later"})
    assert writer.rows() == KEPT | {300: "later"}
    writer.check()


def test_the_command_purges_and_fails_while_a_tag_keeps_a_row(shared, table):
    fill(shared, table)
    ok(shared.call("PUT", f"tables/{table}/tags/kept"))
    shared.delete([0], table)
    refused = shared.command("purge", table)
    assert (refused.returncode, "tag `kept`" in refused.stderr) == (1, True)
    ok(shared.call("DELETE", f"tables/{table}/tags/kept"))
    version = json.loads(shared.command("purge", table).stdout)["version"]
    assert traces(shared, table=table) == []
    assert by_key(shared.dataset(table, version=version).to_table()) == KEPT
    assert "no such table" in shared.command("purge", "absent").stderr
