"""The same table on memwal and in a local LanceDB database, which says what is right."""

import re
import uuid

import lancedb
import pyarrow as pa
import pytest
from lancedb.remote.errors import HttpError

from support.disk import Disk
from support.server import ok, servers

KEY = pa.field("id", pa.int64(), False, {"lance-schema:unenforced-primary-key": "true"})


def with_key(**cells):
    data = pa.table(cells)
    return data.cast(data.schema.set(0, KEY))


def connect(server, api_key="unused"):
    return lancedb.connect("db://memwal", api_key=api_key, host_override=server.url)


def contents(table):
    return table.search().to_arrow().sort_by("id").to_pylist()


def merge(table, on="id"):
    return table.merge_insert(on).when_matched_update_all().when_not_matched_insert_all()


def assert_same(found, expected):
    assert expected.num_rows > 0
    assert (found.schema.names, found.schema.types) == (
        expected.schema.names,
        expected.schema.types,
    )
    for name in expected.column_names:
        values = expected[name].to_pylist()
        is_computed = name.startswith("_")
        assert found[name].to_pylist() == (
            pytest.approx(values, abs=1e-4) if is_computed else values
        )


def assert_fails(call, message, status=400):
    with pytest.raises(HttpError, match=message) as failure:
        call()
    assert failure.value.status_code == status


def assert_refused(replies, status=400):
    """Each reply comes with a pattern that its message must have."""
    wrong = [
        (pattern, reply.status_code, reply.text)
        for reply, pattern in replies
        if reply.status_code != status or not re.search(pattern, reply.json()["error"]["message"])
    ]
    assert not wrong, "\n".join(map(str, wrong))


class Twins:
    """Each pair of tables has memwal's first."""

    def __init__(self, server, disk, local):
        self.server, self.disk = server, disk
        self.databases = [connect(server), lancedb.connect(local)]

    def create(self, data):
        name = f"t{uuid.uuid4().hex}"
        return [db.create_table(name, data) for db in self.databases]

    def layered(self, rows, indexes=None, keyed=True, size=40, held=False):
        """Leaves rows in the base table, in a flushed generation and in a MemTable.

        `rows(keys, age)` makes them. With a key, each level replaces and deletes rows of those
        below. Only the base table is indexed. The generation is soon merged, unless the table is
        `held`: then every commit fails until `release`, or until the next table is made.
        """

        def made(keys, age):
            data = rows(keys, age)
            return data if keyed else data.cast(data.schema.set(0, pa.field("id", pa.int64())))

        remote, local = pair = self.create(made(range(size), 0))
        ok(self.server.define(remote.name, freshness="1h"))
        for table in pair:
            for column, config in (indexes or {}).items():
                table.create_index(column, config=config)
        for age in (1, 2):
            end = size + 10 * age
            data = made(range(end - (25 if keyed else 10), end), age)
            self.server.write(data, remote.name)
            if keyed:
                merge(local).execute(data)
                self.server.delete([7 * age, end - 12], remote.name)
                local.delete(f"id IN ({7 * age}, {end - 12})")
            else:
                local.add(data)
            if age == 1:
                self.disk.set("fail", f"{remote.name}.lance/_transactions")
                self.server.call("POST", f"tables/{remote.name}/sync")
        status = self.server.status(remote.name)
        assert all(status[f"{level}_rows"] for level in ("base", "generation", "memtable"))
        if not held:
            self.release()
        return pair

    def release(self):
        self.disk.set("fail", "never")


def twins_fixture():
    """A module's tests share one server."""

    @pytest.fixture(scope="module")
    def twins(shim, tmp_path_factory):
        home = tmp_path_factory.mktemp("twins")
        disk = Disk(shim, home / "disk")
        with servers(home / "data", home) as new_server:
            yield Twins(new_server(env=disk.env).start(), disk, home / "local")

    return twins
