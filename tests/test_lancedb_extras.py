"""Namespaces, blobs and uploads in parts, through the stock LanceDB client."""

import os
import time

import lancedb
import pyarrow as pa
import pytest

from support.server import arrow_bytes, ok
from support.twins import connect

BLOBS = pa.schema([pa.field("id", pa.int64(), False), lancedb.blob("data")])


def test_namespaces_hold_tables_of_one_name_apart(serve):
    server = serve()
    db = connect(server)
    db.create_namespace(["a"], properties={"owner": "search"})
    db.create_namespace(["a", "b"])
    for number, path in enumerate([[], ["a"], ["a", "b"]]):
        db.create_table("t", [{"n": number}], namespace_path=path)
    with pytest.raises(Exception, match="no namespace `c`"):
        db.create_table("t", [{"n": 9}], namespace_path=["c"])
    with pytest.raises(Exception, match="already exists"):
        db.create_namespace(["a"])

    server.crash_and_restart()
    db = connect(server)
    assert db.list_namespaces().namespaces == ["a"]
    assert db.list_namespaces(["a"]).namespaces == ["b"]
    assert db.describe_namespace(["a"]).properties == {"owner": "search"}
    assert db.list_tables(["a"]).tables == db.list_tables().tables == ["t"]
    assert db.open_table("t", namespace_path=["a", "b"]).search().to_list() == [{"n": 2}]
    assert ok(server.call("POST", "sql", json={"sql": 'SELECT n FROM "a$t"'}))["rows"] == [{"n": 1}]

    with pytest.raises(Exception, match="not empty"):
        db.drop_namespace(["a"])
    db.drop_namespace(["a"], behavior="cascade")
    assert db.list_namespaces().namespaces == []
    assert [table["name"] for table in ok(server.call("GET", "tables"))["tables"]] == ["t"]


def test_blobs_are_described_and_fetched_as_from_a_local_table(serve, tmp_path):
    values = [b"one", None, b"", bytes(range(256)) * 1000]
    seen = []
    for db in (lancedb.connect(tmp_path / "local"), connect(serve())):
        table = db.create_table("t", schema=BLOBS)
        table.add([{"id": key, "data": value} for key, value in enumerate(values)])
        hits = table.search().with_row_id(True).to_arrow().sort_by([("id", "descending")])
        assert table.fetch_blobs("data", hits).to_pylist() == values[::-1]
        large = table.fetch_blob_files("data", hits["_rowid"].to_pylist())[0]
        assert large.read_range(255, 3) == b"\xff\x00\x01"
        seen.append([blob and blob["size"] for blob in hits["data"].to_pylist()])
        with pytest.raises(Exception, match=r"(?i)row"):
            table.fetch_blobs("data", [1 << 40])
    assert seen[0] == seen[1]


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_an_add_in_parts_is_one_write(serve, mode):
    server = serve()
    table = connect(server).create_table("t", [{"n": -1}])
    batches = [pa.record_batch({"n": range(first, first + 100)}) for first in range(0, 900, 100)]
    added = table.add(pa.Table.from_batches(batches), mode=mode, write_parallelism=3)
    kept = [-1] if mode == "append" else []
    assert sorted(table.search().to_arrow()["n"].to_pylist()) == [*kept, *range(900)]
    table.checkout(added.version)
    assert table.count_rows() == len(kept) + 900
    table.checkout(1)
    assert table.count_rows() == 1
    assert [path for path in (server.data / "_uploads").rglob("*") if path.is_file()] == []


def test_an_upload_expires_whole_and_only_when_it_is_idle(server):
    def begin():
        return ok(server.request("POST", "/v1/table/t/multipart_write/create"))["upload_id"]

    def send(upload, key):
        part = {"upload_id": upload, "upload_part_id": str(key)}
        rows = arrow_bytes(pa.table({"id": [key]}))
        return server.request("POST", "/v1/table/t/insert/", params=part, data=rows)

    def complete(upload):
        route = "/v1/table/t/multipart_write/complete"
        return server.request("POST", route, params={"upload_id": upload})

    connect(server).create_table("t", [{"id": 0}])
    slow, idle = begin(), begin()
    ok(send(slow, 1))
    ok(send(idle, 3))
    for path in (server.data / "_uploads").rglob("*"):
        os.utime(path, (time.time() - 7200,) * 2)
    ok(send(slow, 2))
    begin()
    assert [answer.status_code for answer in (send(idle, 4), complete(idle))] == [400, 400]
    ok(complete(slow))
    assert sorted(server.synced()["id"].to_pylist()) == [0, 1, 2]
