"""Blob columns: in by Arrow, Parquet and forms, out as raw bytes and through pylance."""

import base64
import io
import itertools
import subprocess
from datetime import timedelta
from random import Random

import lance
import lancedb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.server import BINARY, columns, error, memwal, ok

COLUMNS = columns(id="int64", label="string", image="blob", vector="vector(2)")
MARKED = pa.field("image", pa.large_binary(), metadata={"lance-encoding:blob": "true"})


def content(key, size=200_000):
    return Random(key).randbytes(size + key)


def rows(blobs):
    return pa.table({"id": list(blobs), "image": pa.array(blobs.values(), pa.large_binary())})


def get(server, key, column="image", table="t", **headers):
    return server.call("GET", f"tables/{table}/blobs/{column}/{key}", headers=headers)


def served(server, keys):
    answers = {key: get(server, key) for key in keys}
    assert {answer.status_code for answer in answers.values()} <= {200, 404}
    return {key: answer.content if answer.ok else None for key, answer in answers.items()}


def taken(dataset):
    """What `take_blobs` gives for each key."""
    keys = dataset.to_table(columns=["id"])["id"].to_pylist()
    files = dataset.take_blobs("image", indices=list(range(len(keys))))
    return {key: file and file.readall() for key, file in zip(keys, files, strict=True)}


def stored_bytes(path):
    """Files that are linked to each other count once."""
    stats = (file.stat() for file in path.rglob("*") if file.is_file())
    return sum({stat.st_ino: stat.st_size for stat in stats}.values())


@pytest.mark.parametrize("stable_row_ids", [False, True])
def test_blobs_outlast_crashes_merges_patches_compaction_and_collection(serve, stable_row_ids):
    server = serve("--gc-grace", "0s")
    server.create(columns=COLUMNS, shards=2, retain="0s", stable_row_ids=stable_row_ids)
    blobs = {key: content(key) for key in range(8)} | {8: b"", 9: None, 10: content(10, 5 << 20)}
    server.write(rows(blobs))
    assert served(server, blobs) == blobs
    server.crash_and_restart()
    server.write([{"id": 0, "label": "in the log"}], op="patch")
    server.sync()
    for key in range(1, 4):
        blobs[key] = content(key + 100)
        server.write(rows({key: blobs[key]}))
        server.write([{"id": key + 3, "label": "merged"}], op="patch")
        server.crash_and_restart()
        assert served(server, blobs) == blobs
        server.sync()
    server.delete([7])
    del blobs[7]
    server.optimize()
    server.optimize()
    assert served(server, [*blobs, 7]) == blobs | {7: None}
    assert taken(server.dataset()) == blobs
    server.check()


def test_the_files_of_replaced_blobs_are_collected(serve):
    server = serve("--gc-grace", "0s")
    server.create(columns=COLUMNS, retain="0s")
    for turn in range(5):
        server.write(rows({1: content(turn, 2 << 20)}))
        server.sync()
    server.optimize()
    server.optimize()
    assert taken(server.dataset()) == {1: content(4, 2 << 20)}
    assert stored_bytes(server.path()) < 3 << 20


def test_lances_own_compaction_and_cleanup_keep_the_blobs(server):
    server.create(columns=COLUMNS)
    blobs = {key: content(key) for key in range(4)}
    for key, blob in blobs.items():
        server.write(rows({key: blob}))
        server.sync()
    server.dataset().optimize.compact_files()
    server.dataset().cleanup_old_versions(timedelta(0), delete_unverified=True)
    server.write([{"id": 1, "label": "a"}], op="patch")
    server.sync()
    assert served(server, blobs) == taken(server.dataset()) == blobs


def test_patches_sequences_and_scans_of_other_columns_never_load_a_blob(server):
    server.create(columns=[*COLUMNS, *columns(at="int64")], sequence="at")
    server.write(rows({key: content(key) for key in range(20)}).append_column("at", [[1] * 20]))
    server.optimize()
    packs = {file: file.read_bytes() for file in server.path().glob("_blobs/*")}
    for file in packs:
        file.write_bytes(b"")
    before = stored_bytes(server.path())

    server.write([{"id": key, "label": "cat", "at": 2} for key in range(20)], op="patch")
    assert server.write([{"id": 3, "at": 0}])["stale"] == 1
    ok(server.backfill([{"id": 1, "vector": [1, 0]}]))
    server.optimize()
    assert server.sql("SELECT count(label) AS n FROM t") == [{"n": 20}]
    found = server.search(vector=[1, 0], filter="image IS NOT NULL", columns=["id"])
    assert [row["id"] for row in found] == [1]
    assert error(get(server, 1), 503)
    assert stored_bytes(server.path()) - before < 100_000

    for file, saved in packs.items():
        file.write_bytes(saved)
    assert taken(server.dataset()) == {key: content(key) for key in range(20)}


@pytest.mark.parametrize("is_merged", [False, True])
def test_every_kind_of_read_gives_the_bytes(server, is_merged):
    server.create(columns=COLUMNS, stable_row_ids=True)
    text = base64.b64encode(content(1)).decode()
    server.write([{"id": 1, "image": text, "vector": [1, 0]}, {"id": 2, "vector": [0, 1]}])
    if is_merged:
        server.sync()
        changes = ok(server.call("GET", "tables/t/changes?from=0"))["rows"]
        assert [row["image"] for row in changes] == [text, None]
    assert ok(server.call("GET", "tables/t/rows/1"))["image"] == text
    assert server.sql("SELECT image FROM t WHERE id = 1") == [{"image": text}]
    assert server.sql("SELECT id FROM t WHERE image IS NULL") == [{"id": 2}]
    assert [row["image"] for row in server.search(vector=[1, 0])] == [text, None]
    odd = "image IS NULL OR abs(id) = 5"
    assert [row["id"] for row in server.search(vector=[1, 0], filter=odd)] == [2]
    refused = server.call(
        "POST", "tables/t/search", json={"vector": [1, 0], "filter": "image = X'00'"}
    )
    assert "only whether the blob `image` is null" in error(refused, 400)["message"]


@pytest.mark.parametrize("kind", ["blob", "binary"])
@pytest.mark.parametrize("is_merged", [False, True])
def test_a_range_gives_that_part(server, kind, is_merged):
    server.create(columns=columns(id="int64", image=kind))
    whole = content(0, 3 << 20)
    server.write(rows({1: whole}))
    if is_merged:
        server.sync()
    size = len(whole)
    for asked, first, end in [
        ("0-0", 0, 1),
        ("1000-2500000", 1000, 2_500_001),
        (f"{size - 5}-", size - 5, size),
        ("-7", size - 7, size),
        (f"5-{size * 2}", 5, size),
        (f"-{size * 2}", 0, size),
    ]:
        answer = get(server, 1, range=f"bytes={asked}")
        assert (answer.status_code, answer.content == whole[first:end]) == (206, True)
        assert answer.headers["content-range"] == f"bytes {first}-{end - 1}/{size}"
    beyond = get(server, 1, range=f"bytes={size}-")
    assert (beyond.status_code, beyond.headers["content-range"]) == (416, f"bytes */{size}")
    for ignored in ["bytes=0-1,5-6", "lines=1-2"]:
        assert get(server, 1, range=ignored).content == whole
    assert get(server, 1).headers["content-type"] == "application/octet-stream"
    assert "not a blob" in error(get(server, 1, "id"), 400)["message"]

    command = [BINARY, "blob", "t", "image", "1", "--range", "-9", "--url", server.url]
    assert subprocess.check_output(command) == whole[-9:]


def test_a_form_is_one_row(server):
    def post(fields, query="", **files):
        return server.call("POST", f"tables/t/rows{query}", data=fields, files=files)

    ok(post({"id": "1", "label": "größe"}, "?key=id", image=("a.jpg", content(1))))
    assert server.types() == {"image": "blob", "id": "int64", "label": "string"}
    ok(post({"id": "1"}, "?op=patch", image=("b.jpg", content(2))))
    ok(post({"id": "2"}, image=("", b"")))
    assert served(server, [1, 2]) == {1: content(2), 2: None}
    assert server.sql("SELECT label FROM t WHERE id = 1") == [{"label": "größe"}]

    assert error(post({"id": "x"}, image=("a", b"1")), 422)["column"] == "id"
    assert "`id` twice" in error(post({"id": ["3", "4"]}, image=("a", b"1")), 400)["message"]
    assert "whole body" in error(post({}, file=("rows.csv", b"id\n5\n")), 415)["message"]
    cut = {"content-type": "multipart/form-data; boundary=B"}
    assert "malformed" in error(server.post(b"--B\r\nContent-", headers=cut), 400)["message"]
    assert server.sql("SELECT count(*) AS n FROM t") == [{"n": 2}]


@pytest.mark.parametrize("route", ["arrow", "lance type", "parquet", "client"])
def test_typed_input_makes_a_blob_column(server, route):
    blobs = {1: content(1), 2: None}
    table = rows(blobs).cast(pa.schema([("id", pa.int64()), MARKED]))
    if route == "lance type":
        table = table.set_column(1, lance.blob_field("image"), [lance.blob_array(blobs.values())])
    if route == "parquet":
        pq.write_table(table, file := io.BytesIO())
        server.write(file.getvalue(), key="id")
    elif route == "client":
        lancedb.connect("db://memwal", api_key="-", host_override=server.url).create_table(
            "t", table
        )
    else:
        server.write(table, key="id")
    server.sync()
    assert (server.types()["image"], taken(server.dataset())) == ("blob", blobs)


def test_a_blob_that_only_names_a_file_is_refused(server, tmp_path):
    server.create(columns=COLUMNS)
    (tmp_path / "private").write_text("private")
    named = pa.table({"id": [1], "image": lance.blob_array([(tmp_path / "private").as_uri()])})
    assert "not as a URI" in error(server.post(named), 422)["message"]


@pytest.mark.parametrize("version", ["2.0", "2.1", "2.2"])
def test_a_table_with_blobs_is_taken_on(serve, location, version):
    blobs = {1: b"small", 2: content(2), 3: content(3, 5 << 20)}
    table = rows(blobs).cast(pa.schema([("id", pa.int64()), MARKED]))
    if version == "2.2":
        table = table.set_column(1, lance.blob_field("image"), [lance.blob_array(blobs.values())])
    table = table.append_column("label", [["a"] * 3])
    lance.write_dataset(table, location / "t.lance", data_storage_version=version)
    server = serve("--gc-grace", "0s")
    ok(server.define(key=["id"], retain="0s"), 201)
    assert served(server, blobs) == blobs
    server.write([{"id": key, "label": "b"} for key in blobs], op="patch")
    blobs[4] = content(4)
    server.write(rows({4: blobs[4]}))
    server.optimize()
    server.optimize()
    assert served(server, blobs) == taken(server.dataset()) == blobs
    assert server.sql("SELECT image FROM t WHERE id = 1") == [{"image": "c21hbGw="}]


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize("version", ["2.0", "2.1"])
def test_a_table_of_an_old_format_gains_a_blob_column(serve, location, version, is_declared):
    lance.write_dataset(
        pa.table({"id": [1, 2]}), location / "t.lance", data_storage_version=version
    )
    server = serve()
    ok(server.define(key=["id"]), 201)
    if is_declared:
        ok(server.define(columns=[{"name": "image", "type": "blob"}]))
    ok(server.call("POST", "tables/t/rows", data={"id": "2"}, files={"image": ("a", content(2))}))
    assert server.types() == {"id": "int64", "image": "blob"}
    for step in (server.crash_and_restart, server.sync, server.optimize):
        step()
        assert served(server, [1, 2]) == {1: None, 2: content(2)}
    assert taken(server.dataset())[2] == content(2)


def test_a_table_with_the_mem_wal_index_refuses_a_new_blob_column(server):
    server.create(mem_wal_index=True)
    answer = server.call("POST", "tables/t/rows", data={"id": "1"}, files={"image": ("a", b"1")})
    assert "`mem_wal_index`, column `image` cannot be blob" in error(answer, 400)["message"]
    assert "image" not in server.types()


@pytest.mark.parametrize("is_missing", [False, True])
def test_check_names_a_pack_that_is_missing_or_cut_short(server, is_missing):
    server.create(columns=COLUMNS)
    server.write(rows({1: content(1)}))
    server.optimize()
    server.check()
    [pack] = server.path().glob("_blobs/*")
    pack.unlink()
    if not is_missing:
        pack.write_bytes(content(1)[:-1])
    checked = memwal("check", "t", "--data", server.data)
    assert checked.returncode == 1 and pack.name in checked.stdout


def test_the_command_line_writes_a_row_with_files(server, tmp_path):
    def put(*arguments):
        return server.command("put", "t", *arguments)

    (tmp_path / "a.jpg").write_bytes(content(1))
    file = f"image={tmp_path / 'a.jpg'}"
    assert put("id=1", "label=@größe", "--file", file, "--set", "key=id").returncode == 0
    assert put("id=2", "label=no file").returncode == 0
    assert server.types() == {"image": "blob", "id": "int64", "label": "string"}
    assert served(server, [1, 2]) == {1: content(1), 2: None}
    labels = [row["label"] for row in server.sql("SELECT label FROM t ORDER BY id")]
    assert labels == ["@größe", "no file"]
    assert "missing.jpg" in put("id=3", "--file", f"image={tmp_path / 'missing.jpg'}").stderr


@pytest.mark.parametrize("source_is_ours", [False, True])
def test_a_shallow_clone_is_taken_on_and_its_source_is_not_touched(serve, location, source_is_ours):
    server, blobs = serve("--gc-grace", "0s"), {key: content(key) for key in range(300)}
    blobs = {key: blob[: 100 if key > 3 else None] for key, blob in blobs.items()}
    table = pa.table(
        {"id": list(blobs), "image": lance.blob_array(blobs.values()), "label": ["a"] * 300}
    )
    if source_is_ours:
        server.write(table, "source", key="id")
        server.sync("source")
    else:
        lance.write_dataset(table, location / "source.lance", data_storage_version="2.2")
    source = server.dataset("source")
    source.create_scalar_index("label", "BTREE")
    source.shallow_clone(str(location / "t.lance"), source.version)

    def source_files():
        kept = ("data", "_blobs", "_indices", "_deletions")
        return {
            f: f.stat().st_mtime_ns for d in kept for f in server.path("source").glob(f"{d}/**/*")
        }

    before = source_files()
    ok(server.define(key=["id"], retain="0s"), 201)
    server.write([{"id": 1, "label": "b"}], op="patch")
    server.write(rows({2: b"new"}))
    server.delete(range(100, 300))
    server.optimize()
    server.optimize()
    expected = {key: blobs[key] for key in range(100)} | {2: b"new"}
    assert taken(server.dataset()) == expected
    assert served(server, range(5)) == {key: expected[key] for key in range(5)}
    assert server.sql("SELECT id FROM t WHERE label = 'b'") == [{"id": 1}]
    server.check()
    ok(server.call("DELETE", "tables/t"))
    assert source_files() == before
    assert taken(server.dataset("source")) == blobs


def nested_rows(blobs, version="2.2"):
    """Each blob is in a struct, and twice in a list. Both are null for the key 0."""
    is_null, values = pa.array(key == 0 for key in blobs), list(blobs.values())
    field, cells = lance.blob_field("image"), lance.blob_array(values)
    if version != "2.2":
        field, cells = MARKED, pa.array(values, pa.large_binary())
    media = pa.StructArray.from_arrays(
        [pa.array(f"n{key}" for key in blobs), cells],
        fields=[pa.field("name", pa.string()), field],
        mask=is_null,
    )
    twice = lance.blob_array([value for key, value in blobs.items() if key for _ in range(2)])
    ends = itertools.accumulate((2 if key else 0 for key in blobs), initial=0)
    frames = pa.ListArray.from_arrays(
        list(ends), twice, pa.list_(lance.blob_field("item")), mask=is_null
    )
    table = {"id": list(blobs), "media": media, "vector": [[1.0, 0.0]] * len(blobs)}
    table["vector"] = pa.array(table["vector"], pa.list_(pa.float32(), 2))
    return pa.table(table | {"frames": frames} if version == "2.2" else table)


@pytest.mark.parametrize("first", ["posted", "2.1", "2.2"])
def test_blobs_within_structs_and_lists_are_kept_and_served(serve, location, first):
    blobs = {0: b"under a null", 1: b"small", 2: content(2), 3: None, 4: content(4, 5 << 20)}
    version = "2.2" if first == "posted" else first
    if first != "posted":
        table = nested_rows(blobs, version)
        lance.write_dataset(table, location / "t.lance", data_storage_version=version)
    server = serve("--gc-grace", "0s")
    if first == "posted":
        server.write(nested_rows(blobs), key="id")
    assert server.define(key=["id"], retain="0s").ok
    assert server.types()["media"] == "struct<name: string, image: blob>"
    server.write([{"id": 2, "label": "patched"}], op="patch")
    server.write(nested_rows({5: content(5)}, version))
    expected = blobs | {0: None, 5: content(5)}

    def check_reads():
        answers = {key: get(server, key, "media.image") for key in expected}
        assert {
            key: found.content if found.ok else None for key, found in answers.items()
        } == expected
        text = base64.b64encode(content(2)).decode()
        [row] = server.sql("SELECT * FROM t WHERE id = 2")
        assert row["media"] == {"name": "n2", "image": text}
        assert row.get("frames") == ([text, text] if version == "2.2" else None)
        for condition, keys in [
            ("media.name = 'n1'", [1]),
            ("media.name = 'n1' OR abs(id) = 5", [1, 5]),
            ("id > 0 AND media.image IS NULL", [3]),
        ]:
            found = server.search(vector=[1, 0], filter=condition, columns=["id"])
            assert sorted(row["id"] for row in found) == keys

    check_reads()
    server.crash_and_restart()
    server.optimize()
    server.optimize()
    check_reads()
    stored = server.dataset().scanner(blob_handling="all_binary").to_table().sort_by("id")
    assert [media and media["image"] for media in stored["media"].to_pylist()] == [
        *expected.values()
    ]
    if version == "2.2":
        frames = [[blob, blob] if key else None for key, blob in expected.items()]
        assert stored["frames"].to_pylist() == frames
    server.check()
