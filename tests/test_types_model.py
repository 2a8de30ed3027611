"""Random schemas. A table that pylance writes from the same rows says what is right."""

import io
import os
from random import Random

import lance
import lancedb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.arbitrary import KEYS, distinct_array, some_array, some_type
from support.server import ARROW, arrow_bytes, ok

ROWS, COLUMNS = 24, 10


class ArrowStream:
    encode = staticmethod(arrow_bytes)

    def __init__(self, server):
        self.server = server

    def as_sent(self, rows):
        return rows

    def write(self, rows, op):
        self.server.write(self.encode(rows), key="id", op=op)


class ArrowFile(ArrowStream):
    def encode(self, rows):
        sink = io.BytesIO()
        with pa.ipc.new_file(sink, rows.schema) as file:
            file.write_table(rows, 5)
        return sink.getvalue()


class Parquet(ArrowStream):
    def encode(self, rows):
        sink = io.BytesIO()
        pq.write_table(rows, sink)
        return sink.getvalue()

    def as_sent(self, rows):
        """Parquet has no seconds, and no `date64`."""
        return pq.read_table(io.BytesIO(self.encode(rows)))


class Client(ArrowStream):
    def write(self, rows, op):
        db = lancedb.connect("db://memwal", api_key="unused", host_override=self.server.url)
        if self.server.call("GET", "tables/t").status_code == 404:
            db.create_table("t", schema=rows.schema)
        merge = db.open_table("t").merge_insert("id")
        merge.when_matched_update_all().when_not_matched_insert_all().execute(rows)


class Model:
    """Row `n` has the key `keys[n]`. `cells[n]` holds an array of one value for each column."""

    def __init__(self, random, route):
        self.random, self.route, self.cells = random, route, {}
        self.keys = distinct_array(random, random.choice(KEYS), ROWS)
        self.types = {f"c{n}": some_type(random) for n in range(COLUMNS)}

    def write(self, numbers, op="upsert", names=None):
        values = {
            name: some_array(self.random, self.types[name], len(numbers))
            for name in names or self.types
        }
        rows = pa.table({"id": self.keys.take(numbers), "n": numbers} | values)
        rows = self.route.as_sent(rows)
        self.route.write(rows, op)
        for row, n in enumerate(numbers):
            given = {name: rows[name].slice(row, 1) for name in rows.column_names}
            self.cells[n] = self.cells.get(n, {}) | given

    def change(self):
        sample = self.random.sample
        self.write(sample(range(ROWS), 8))
        self.write(sample(list(self.cells), 6), "patch", sample(list(self.types), 3))

    def table(self):
        """In one piece, since pylance cannot write slices of nested structs."""
        rows = (pa.table(self.cells[n]) for n in sorted(self.cells))
        return pa.concat_tables(rows).combine_chunks()


def assert_same(found, expected):
    found = found.take(found["n"].to_numpy().argsort()).select(expected.column_names)
    assert found.schema.types == expected.schema.types
    for name in expected.column_names:
        assert found[name].equals(expected[name]), (name, expected[name].type)


def as_arrow(server, route, **request):
    answer = server.call("POST", route, json=request, headers={"accept": ARROW["content-type"]})
    assert answer.ok, answer.text
    return pa.ipc.open_stream(answer.content).read_all()


def check_reads(server, expected):
    """SQL and lookups give the rows, and their JSON makes the same rows again."""
    assert_same(as_arrow(server, "sql", sql="SELECT * FROM t"), expected)
    answer = server.call("POST", "sql", json={"sql": "SELECT * FROM t"})
    keys = [{"id": row["id"]} for row in ok(answer)["rows"]]
    assert_same(as_arrow(server, "tables/t/lookup", keys=keys), expected)
    server.write(answer.content.removeprefix(b'{"rows":').removesuffix(b"}"))
    assert_same(as_arrow(server, "sql", sql="SELECT * FROM t"), expected)


@pytest.mark.parametrize("seed", range(int(os.environ.get("MEMWAL_TEST_SCHEMAS", "4"))))
@pytest.mark.parametrize("route", [ArrowStream, ArrowFile, Parquet, Client])
def test_any_schema_reads_back_as_if_pylance_had_written_it(server, tmp_path, route, seed):
    model = Model(Random(f"{route.__name__} {seed}"), route(server))
    model.write(list(range(ROWS // 2)))
    server.sync()
    model.change()
    server.crash_and_restart()
    model.change()
    check_reads(server, model.table())
    server.sync()
    model.change()
    server.optimize()

    own = lance.write_dataset(model.table(), tmp_path / "own", data_storage_version="2.2")
    assert_same(server.dataset().to_table(), own.to_table())
    check_reads(server, model.table())
    server.check()


@pytest.mark.parametrize("seed", range(4))
def test_any_table_of_pylance_is_taken_on(serve, location, seed):
    model = Model(Random(seed), ArrowStream(None))
    model.route.write = lambda rows, _: lance.write_dataset(rows, location / "t.lance")
    model.write(list(range(ROWS // 2)))
    server = serve()
    can_be_sharded = model.keys.type not in (pa.binary(), pa.large_binary())
    ok(server.define(key=["id"], shards=1 + can_be_sharded), 201)
    model.route = ArrowStream(server)
    model.change()
    check_reads(server, model.table())
    server.optimize()
    assert_same(server.dataset().to_table(), model.table())
