"""Columns are added, changed and dropped as in a local LanceDB table."""

from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from lancedb.index import BTree

from support.server import by_key, columns, error, ok
from support.twins import assert_fails, assert_refused, contents, twins_fixture, with_key

twins = twins_fixture()


def rows(keys, age):
    return with_key(
        id=keys,
        n=pa.array([key + age for key in keys], pa.int32()),
        v=[None if key % 9 == 0 else f"age{age}" for key in keys],
        point=[{"x": key, "y": age} for key in keys],
    )


def compute(server, table="t", **select):
    return server.call("POST", f"tables/{table}/columns", json={"select": select})


def shape(table):
    return [(field.name, field.type, field.metadata or {}) for field in table.schema][1:]


CHANGES = {
    "computed": lambda t: t.add_columns({"sum": "n + point.x", "up": "upper(v)", "one": "1"}),
    "null": lambda t: t.add_columns(pa.schema([("more", pa.list_(pa.float32(), 2))])),
    "typed null": lambda t: t.add_columns({"more": "CAST(NULL AS string)"}),
    "rename": lambda t: t.alter_columns({"path": "n", "rename": "m"}),
    "rename a member": lambda t: t.alter_columns({"path": "point.x", "rename": "z"}),
    "retype": lambda t: t.alter_columns({"path": "n", "data_type": pa.int64()}),
    "drop": lambda t: t.drop_columns(["n", "v"]),
    "drop a member": lambda t: t.drop_columns(["point.y"]),
    "metadata": lambda t: t.update_field_metadata({"path": "n", "metadata": {"unit": "kg"}}),
}


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_of_columns_matches_a_local_table(twins, case):
    remote, local = pair = twins.layered(rows, {} if case == "retype" else {"n": BTree()})
    for table in pair:
        CHANGES[case](table)
    assert shape(remote) == shape(local)
    assert contents(remote) == contents(local)
    assert [i.columns for i in remote.list_indices()] == [i.columns for i in local.list_indices()]
    for table in pair:
        table.add([contents(local)[0] | {"id": 99}])
    assert twins.server.synced(remote.name).sort_by("id").to_pylist() == contents(local)


@pytest.mark.parametrize(("key", "stable"), [(["id"], False), (["id"], True), ([], False)], ids=str)
def test_a_computed_column_lines_up_with_deleted_rows_in_several_fragments(server, key, stable):
    server.create(columns=columns(id="int64"), key=key, stable_row_ids=stable, freshness="1h")
    for first in range(0, 9000, 3000):
        server.write(pa.table({"id": range(first, first + 3000)}))
        server.sync()
    gone = "id % 100 = 0 OR id BETWEEN 2990 AND 3010 OR id = 8999"
    ok(server.call("POST", "tables/t/delete", json={"where": gone}))
    kept = server.synced()["id"].to_pylist()
    assert sum(each.num_deletions > 0 for each in server.dataset().get_fragments()) > 1
    server.write({"id": 9000})
    ok(compute(server, v="id * 2"))
    assert by_key(server.dataset().to_table()) == {key: key * 2 for key in [*kept, 9000]}
    server.dataset().validate()
    server.crash_and_restart()
    server.write({"id": 9001, "v": 1})
    assert len(server.rows()) == len(kept) + 2
    server.check()


def test_a_computed_column_loses_no_concurrent_write(server):
    server.create(shards=2)
    server.upsert({0: "a"})
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(lambda: [server.upsert({key: "a"}) for key in range(1, 100)])
        ok(compute(server, twice="id * 2"))
        writing.result()
    found = by_key(server.synced(), value="twice")
    computed = sum(value is not None for value in found.values())
    assert computed > 0
    assert found == {key: key * 2 if key < computed else None for key in range(100)}


def test_metadata_is_merged_removed_and_replaced(server):
    server.create()

    def change(**body):
        ok(server.column("PATCH", "v", **body))
        return server.dataset().schema.field("v").metadata

    assert change(metadata={"a": "1", "b": "2"}) == {b"a": b"1", b"b": b"2"}
    assert change(metadata={"a": None, "c": "3"}) == {b"b": b"2", b"c": b"3"}
    server.crash_and_restart()
    assert change(metadata={"d": "4"}, replace_metadata=True) == {b"d": b"4"}


def test_a_bad_change_of_columns_is_explained_and_changes_nothing(twins):
    remote, local = twins.layered(rows)
    server, name = twins.server, remote.name
    assert_refused(
        [
            (compute(server, name), "column"),
            (compute(server, name, x="absent + 1"), "absent"),
            (compute(server, name, x="1 / (id - 55)"), "(?i)zero"),
            (compute(server, name, **{"a.b": "1"}), "a.b"),
            (compute(server, name, _rowid="1"), "_rowid"),
        ]
    )
    assert_refused([(compute(server, name, n="1"), "`n` already")], 409)
    assert_refused([(server.column("PATCH", "id", name, nullable=True), "key")], 409)
    assert_fails(lambda: remote.drop_columns(["v", "id"]), "key")
    renames = [{"path": "n", "rename": "m"}, {"path": "v", "rename": "m"}]
    with pytest.raises(Exception, match="same name"):
        remote.alter_columns(*renames)
    assert (shape(remote), contents(remote)) == (shape(local), contents(local))


def test_a_replaced_value_of_a_required_column_does_not_prevent_a_new_type(server):
    required = {"name": "v", "type": "string", "nullable": False}
    server.create(columns=[*columns(id="int64"), required])
    server.upsert({key: str(key) for key in range(1, 300)} | {0: "abc"})
    server.sync()
    server.upsert({0: "0"})
    ok(server.column("PATCH", "v", type="int64"))
    assert by_key(server.synced()) == {key: key for key in range(300)}


def test_a_change_of_which_a_stored_value_rules_out_a_part_changes_nothing(server):
    before = {"id": "int64", "a": "int32", "b": "int64"}
    server.create(columns=columns(**before))
    server.write({"id": 1, "a": None, "b": 2**60 + 1})
    refused = server.define(columns=columns(a="int64", b="float64"))
    assert "`b` cannot become float64" in error(refused, 409)["message"]
    refused = server.column("PATCH", "a", type="int64", nullable=False)
    assert "has nulls" in error(refused, 409)["message"]
    assert server.types() == before
