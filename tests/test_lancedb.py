"""The stock LanceDB client. The same calls on a local LanceDB table say what is right."""

import asyncio
import glob
import itertools
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from decimal import Decimal

import lancedb
import numpy as np
import pyarrow as pa
import pytest
from lancedb.embeddings import TextEmbeddingFunction, register
from lancedb.index import FTS, Bitmap, BTree, IvfPq
from lancedb.pydantic import LanceModel, Vector
from lancedb.query import MatchQuery
from lancedb.remote.errors import HttpError

from support.server import arrow_bytes, by_key, ok, servers
from support.tables import mem_wal_traces, vector_of
from support.twins import KEY, assert_fails, assert_same, connect, contents, merge
from support.waiting import eventually

SCHEMA = pa.schema([KEY, ("v", pa.string()), ("vector", pa.list_(pa.float32(), 8))])
NEAR = vector_of(0, 99)


def rows(keys, v="old"):
    made = [{"id": k, "v": f"{v} word{k % 5}", "vector": vector_of(k, len(v))} for k in keys]
    return pa.Table.from_pylist(made, SCHEMA)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("lancedb")
    with servers(scratch / "data", scratch) as make:
        yield make().start()


@pytest.fixture(scope="module")
def twins(shared, tmp_path_factory):
    """Makes a table on the server and its like in a local database."""
    databases = [connect(shared), lancedb.connect(tmp_path_factory.mktemp("local"))]
    return lambda data: [db.create_table(f"t{uuid.uuid4().hex}", data) for db in databases]


@pytest.fixture(scope="module")
def layered(shared, twins):
    """Twins whose indexed rows were replaced and deleted by writes that are still in the log."""
    pair = twins(rows(range(40)))
    assert shared.define(pair[0].name, freshness="1h").status_code == 200
    for table in pair:
        table.create_index("v", config=FTS())
    remote, local = pair
    shared.write(rows(range(30, 50), "newer"), remote.name)
    shared.delete(range(0, 50, 7), remote.name)
    merge(local).execute(rows(range(30, 50), "newer"))
    local.delete("id % 7 = 0")
    return pair


def test_tables_are_created_listed_and_dropped(server):
    db = connect(server)
    for name in "cab":
        assert db.create_table(name, schema=SCHEMA).count_rows() == 0
    assert db.table_names(limit=1, page_token="a") == ["b"]
    assert list(db.list_tables(limit=2)) == ["a", "b", "c"]
    definition = server.definition("a")
    assert (definition["key"], definition["evolve"]) == (["id"], False)

    db.open_table("a").add(rows([1]))
    with pytest.raises(ValueError, match="already exists"):
        db.create_table("a", rows([2]))
    assert contents(db.create_table("a", rows([2]), exist_ok=True)) == rows([1]).to_pylist()
    with pytest.raises(ValueError, match="does not match"):
        db.create_table("a", [{"id": 1}], exist_ok=True)
    assert contents(db.create_table("a", [{"id": "x"}], mode="overwrite")) == [{"id": "x"}]

    db.drop_table("a")
    assert db.table_names() == ["b", "c"]
    with pytest.raises(ValueError, match="not found"):
        connect(server).open_table("a")


def test_arrow_types_are_kept_as_sent(twins):
    data = {
        "id": pa.array([1, 2], pa.int32()),
        "text": pa.array(["é", None], pa.large_string()),
        "at": pa.array([datetime(2025, 3, 4, 12), None], pa.timestamp("ms")),
        "price": pa.array([Decimal("1.50"), None], pa.decimal128(9, 2)),
        "tags": [["a", None], []],
        "point": [{"x": 1.5}, {"x": None}],
    }
    remote, local = pair = twins(pa.table(data))
    for table in pair:
        table.add(pa.table(data))
        table.add([{"id": 3}])
    assert remote.schema == local.schema
    assert_same(*(table.search().to_arrow().sort_by("id") for table in pair))


@register("letters")
class Letters(TextEmbeddingFunction):
    def ndims(self):
        return 3

    def generate_embeddings(self, texts):
        return [[float(text.count(letter)) for letter in "abc"] for text in texts]


def test_a_models_embedding_function_fills_vectors_and_answers_searches(server, tmp_path):
    letters = Letters.create()

    class Document(LanceModel):
        text: str = letters.SourceField()
        vector: Vector(3) = letters.VectorField()

    def nearest(db):
        db.open_table("t").add([{"text": "ccc"}])
        return db.open_table("t").search("cab").to_list()

    local = lancedb.connect(tmp_path / "local")
    for db in (connect(server), local):
        db.create_table("t", schema=Document).add([{"text": "abc"}, {"text": "aab"}])
    server.crash_and_restart()
    expected = nearest(local)
    assert [row["text"] for row in expected] == ["abc", "aab", "ccc"]
    assert nearest(connect(server)) == expected
    server.sync()
    assert lancedb.connect(server.data).open_table("t").search("cab").to_list() == expected


@pytest.mark.parametrize("origin", ["created", "taken on"])
def test_metadata_is_kept_through_changes_of_the_table(server, origin):
    fields = [("id", pa.int64()), pa.field("n", pa.int32(), metadata={"unit": "kg"})]
    data = pa.table({"id": [1], "n": [1]}, pa.schema(fields, {"owner": "sales"}))
    if origin == "created":
        connect(server).create_table("t", data)
    else:
        lancedb.connect(server.data).create_table("t", data)
        ok(server.define(key=["id"]), 201)

    def assert_kept():
        for schema in (connect(server).open_table("t").schema, server.synced().schema):
            assert schema.metadata == {b"owner": b"sales"}
            assert schema.field(1).metadata[b"unit"] == b"kg"

    assert_kept()
    merge(connect(server).open_table("t")).execute([{"id": 2, "n": 2}])
    ok(server.define(columns=[{"name": "more", "type": "string"}]))
    ok(server.column("PATCH", "n", type="int64"))
    ok(server.column("PATCH", "n", name="weight"))
    server.optimize()
    server.crash_and_restart()
    assert_kept()


def test_add_never_duplicates_a_key(twins):
    table, _ = twins(rows([1]))
    table.add(rows([2]))
    for keys in ([3, 2], [4, 4]):
        assert_fails(lambda keys=keys: table.add(rows(keys, "newer")), "key")
    assert_fails(lambda: merge(table).execute(rows([1, 1], "newer")), "key")
    assert contents(table) == rows([1, 2]).to_pylist()
    table.delete("id = 1")
    table.add(rows([1], "newer"))
    assert contents(table) == rows([1], "newer").to_pylist() + rows([2]).to_pylist()


def test_of_racing_merges_only_one_inserts_a_key(shared, twins):
    name = twins(rows([0]))[0].name

    def insert(v):
        builder = connect(shared).open_table(name).merge_insert("id")
        return builder.when_not_matched_insert_all().execute(rows([1], v)).num_inserted_rows

    with ThreadPoolExecutor(6) as pool:
        counts = dict(zip("abcdef", pool.map(insert, "abcdef"), strict=True))
    [winner] = [v for v, count in counts.items() if count]
    assert shared.lookup([1], name)[0]["v"] == f"{winner} word1"


@pytest.mark.parametrize("sent", [["id", "v", "vector"], ["v", "id"]], ids=["whole", "partial"])
@pytest.mark.parametrize("clauses", ["update insert", "update", "insert"])
def test_merge_insert_and_delete_match_a_local_table(shared, twins, clauses, sent):
    remote, local = twins(rows(range(6)))
    shared.write(rows([6, 7]), remote.name)
    local.add(rows([6, 7]))

    def change(table):
        deleted = [table.delete(where).num_deleted_rows for where in ("id IN (4, 7)", "id < 0")]
        builder = table.merge_insert("id")
        if "update" in clauses:
            builder = builder.when_matched_update_all()
        if "insert" in clauses:
            builder = builder.when_not_matched_insert_all()
        result = builder.execute(rows(range(3, 10), "newer").select(sent))
        return deleted, result.num_inserted_rows, result.num_updated_rows, result.num_deleted_rows

    assert change(remote) == change(local)
    assert contents(remote) == contents(local)
    assert shared.synced(remote.name).sort_by("id").to_pylist() == contents(local)


@pytest.mark.parametrize("on", ["id", ["v", "id"]], ids=str)
def test_an_application_that_names_no_key_works_as_it_is(shared, twins, on):
    def plain(keys, v="a"):
        return [{"id": key, "v": v, "n": key * len(keys)} for key in keys]

    def change(table):
        table.add(plain([4, 5, 5]))
        deleted = [table.delete(where).num_deleted_rows for where in ("id IN (0, 5)", "id > 99")]
        result = merge(table, on).execute(plain([3, 4, 6, 7, 8]))
        table.add(plain([9]))
        deleted.append(table.delete("id % 4 = 0").num_deleted_rows)
        return deleted, result.num_inserted_rows, result.num_updated_rows

    remote, local = twins(plain(range(4)))
    assert change(remote) == change(local) == ([3, 0, 2], 3, 2)
    assert contents(remote) == contents(local)
    assert shared.synced(remote.name).sort_by("id").to_pylist() == contents(local)
    assert shared.definition(remote.name)["key"] == ([on] if isinstance(on, str) else on)
    shared.check(remote.name)


def test_a_key_from_a_merge_survives_a_kill_and_leaves_the_table_ordinary(server):
    table = connect(server).create_table("t", [{"id": 1, "v": "a"}, {"id": 2, "v": "a"}])
    assert server.define(freshness="1h").status_code == 200
    merge(table).execute([{"id": 2, "v": "b"}])
    server.crash_and_restart()
    server.upsert({1: "c"})
    assert server.rows() == {1: "c", 2: "b"}
    assert mem_wal_traces(server.dataset()) == set()


@pytest.mark.parametrize(
    ("values", "problem"),
    [([1, 1], "same value"), ([1, None], "no value"), ([1.5, 2.5], "must be an integer")],
)
def test_a_column_that_cannot_be_a_key_leaves_the_table_as_it_is(shared, twins, values, problem):
    table, local = twins([{"id": value} for value in values])
    assert_fails(lambda: merge(table).execute([{"id": values[0]}]), problem)
    assert (contents(table), table.schema) == (contents(local), local.schema)
    assert shared.definition(table.name)["key"] == []


def test_a_merge_that_is_refused_for_its_rows_sets_no_key(shared, twins):
    table, _ = twins([{"id": 1}])
    for values in ([2, 2], [None]):
        data = pa.table({"id": pa.array(values, pa.int64())})
        assert_fails(lambda data=data: merge(table).execute(data), "row [12]")
    assert shared.definition(table.name)["key"] == []


def test_each_write_may_have_its_own_dictionary(twins):
    def colors(key, color):
        return pa.table({"id": [key], "color": pa.array([color]).dictionary_encode()})

    pair = twins(colors(1, "red"))
    for table in pair:
        table.add(colors(2, "blue"))
    assert contents(pair[0]) == contents(pair[1])


def test_a_declaration_beats_the_clients_schema(serve):
    config = '[tables.t]\nkey = ["v"]\ncolumns = [{name = "id", type = "int32"}]'
    server = serve(config=config)
    with pytest.raises(ValueError, match="declared"):
        connect(server).create_table("t", rows([1]))
    connect(server).create_table("t", [{"id": 1, "v": "a"}])
    server.crash_and_restart()
    assert (server.definition()["key"], server.types()["id"]) == (["v"], "int32")


def test_an_add_in_doubt_is_not_repeated_by_the_client(serve, disk):
    server = serve(env=disk.env)
    table = connect(server).create_table("t", [{"id": 1}])
    with disk.during("full", "/wal/"):
        assert_fails(lambda: table.add([{"id": 2}]), "may have been written", 507)
    table.add([{"id": 3}])
    assert contents(table) == [{"id": 1}, {"id": 2}, {"id": 3}]


def test_a_table_that_was_defined_to_append_stays_so(shared):
    shared.write({"id": 1}, "appending", create="true")
    table = connect(shared).open_table("appending")
    assert_fails(lambda: merge(table).execute([{"id": 1}]), "not supported")
    table.add([{"id": 1}])
    assert contents(table) == [{"id": 1}] * 2


@pytest.mark.parametrize(
    "new", [rows([2, 7], "newer"), pa.table({"id": ["x"]})], ids=["alike", "other"]
)
def test_an_overwrite_is_one_commit_and_old_versions_stay(server, new):
    db = connect(server)
    db.create_table("t", rows([1, 2]))
    ok(server.define(freshness="1h"))
    old = server.sync()
    server.write(rows([3]))
    assert contents(db.create_table("t", new, mode="overwrite")) == new.to_pylist()
    server.crash_and_restart()

    latest = server.sync()
    assert latest > old
    versions = [server.dataset(version=number) for number in range(old, latest + 1)]
    history = [dataset.to_table().sort_by("id").to_pylist() for dataset in versions]
    states = [state for state, _ in itertools.groupby(history)]
    assert (states[0], states[-1]) == (rows([1, 2]).to_pylist(), new.to_pylist())
    assert states[1:-1] in ([], [rows([1, 2, 3]).to_pylist()])
    table = connect(server).open_table("t")
    table.checkout(old)
    assert contents(table) == rows([1, 2]).to_pylist()
    server.check()


def test_a_kill_before_an_overwrite_commits_leaves_the_old_table(serve, disk):
    server = serve(env=disk.env)
    connect(server).create_table("t", rows([1]))
    ok(server.define(freshness="1h"))
    server.sync()
    server.write(rows([2]))
    # Not through the client, which would go on repeating the call.
    path, body = "/v1/table/t/create?mode=overwrite", arrow_bytes(rows([7]))
    with ThreadPoolExecutor() as pool, disk.during("stall", "t.lance/_versions/"):
        pool.submit(server.request, "POST", path, data=body)
        eventually(lambda: glob.glob("t.lance/_versions/*.manifest#*", root_dir=server.data))
        server.kill()
    table = connect(server.start()).open_table("t")
    table.add(rows([3]))
    assert contents(table) == rows([1, 2, 3]).to_pylist()
    server.check()


def test_an_overwrite_that_cannot_work_keeps_the_old_table(shared, twins):
    table, _ = twins(rows([1]))
    for data in (rows([2, 2]), pa.table({"a.b": [1]})):
        with pytest.raises((HttpError, ValueError), match=r"comes twice|cannot contain"):
            connect(shared).create_table(table.name, data, mode="overwrite")
    assert contents(table) == rows([1]).to_pylist()


@pytest.mark.parametrize("where", [None, "id >= 25", "v LIKE 'old%' AND `id` != 3"])
def test_scans_and_counts_are_fresh(layered, where):
    remote, local = layered
    assert remote.count_rows(where) == local.count_rows(where)
    scans = [table.search().select(["v", "id"]) for table in layered]
    assert_same(*((s.where(where) if where else s).to_arrow().sort_by("id") for s in scans))


@pytest.mark.parametrize("level", ["log", "base", "index"])
@pytest.mark.parametrize(("unit", "zone"), [("ms", "America/Denver"), ("us", "+05:30")])
def test_times_are_compared_as_instants_whatever_the_columns_zone(shared, twins, unit, zone, level):
    times = [datetime.fromisoformat(f"2025-07-01T{hour}:00:00Z") for hour in (18, 20)]
    seen = pa.array(times, pa.timestamp(unit, zone))
    data = rows([18, 20]).append_column("seen", seen)
    table, local = twins(data.schema.empty_table())
    ok(shared.define(table.name, freshness="1h"))
    shared.write(data, table.name)
    local.add(data)
    if level == "base":
        shared.sync(table.name)
    if level == "index":
        table.create_index("seen", config=BTree())

    between = "timestamp '2025-07-01T19:00:00Z'"
    filters = {
        f"seen < {between}": [18],
        f"{between} <= seen": [20],
        "seen < timestamp '2025-07-01T21:00:00+02:00'": [18],
        "seen = timestamp '2025-07-01T20:00:00Z'": [20],
        "seen IN (timestamp '2025-07-01T18:00:00Z')": [18],
        f"seen BETWEEN {between} AND timestamp '2025-07-01T21:00:00Z'": [20],
    }
    for where, expected in filters.items():
        for each in (local, table):
            for query in (each.search(), each.search(NEAR)):
                assert query.where(where).to_arrow()["id"].to_pylist() == expected, where
            assert each.count_rows(where) == 1, where
        assert shared.sql(f"SELECT id FROM {table.name} WHERE {where}") == [{"id": expected[0]}]
    assert table.delete(f"seen < {between}").num_deleted_rows == 1
    assert [row["id"] for row in contents(table)] == [20]


def test_a_delete_without_a_key_compares_times_as_instants(twins):
    times = [datetime.fromisoformat(f"2025-07-01T{hour}:00:00Z") for hour in (18, 20)]
    table, _ = twins(pa.table({"seen": pa.array(times, pa.timestamp("ms", "America/Denver"))}))
    table.delete("seen < timestamp '2025-07-01T19:00:00Z'")
    assert table.search().to_list() == [{"seen": times[1]}]


def test_limit_and_offset_page_through_a_scan(layered):
    remote, local = layered
    pages = [remote.search().limit(20).offset(start).to_arrow() for start in (0, 20, 40, 60)]
    assert [page.num_rows for page in pages] == [20, 20, 2, 0]
    assert pa.concat_tables(pages).sort_by("id").to_pylist() == contents(local)


VECTOR_SEARCHES = {
    "l2": lambda query: query,
    "cosine": lambda query: query.distance_type("cosine"),
    "dot": lambda query: query.distance_type("dot"),
    "filter": lambda query: query.where("id > 25").limit(5),
    "offset": lambda query: query.limit(4).offset(3),
    "columns": lambda query: query.select(["v", "id"]),
    "distance first": lambda query: query.select(["_distance", "id"]),
    "exact": lambda query: query.bypass_vector_index(),
    "tuning": lambda query: query.nprobes(5).refine_factor(2),
}


@pytest.mark.parametrize("case", VECTOR_SEARCHES)
def test_vector_search_matches_a_local_table(layered, case):
    assert_same(*(VECTOR_SEARCHES[case](table.search(NEAR)).to_arrow() for table in layered))


@pytest.mark.parametrize("text", ["word1", "old word2", MatchQuery("newer", "v")], ids=str)
def test_text_search_finds_what_a_local_table_does(layered, text):
    found, expected = (table.search(text).where("id > 3").limit(99).to_arrow() for table in layered)
    assert found.column_names == expected.column_names
    assert np.all(np.diff(found["_score"].to_numpy()) <= 0)
    # Scores depend on which rows an index has counted.
    assert_same(*(each.drop_columns("_score").sort_by("id") for each in (found, expected)))


def test_hybrid_search_is_fused_on_the_key(twins):
    pair = twins(rows(range(5)))
    for table in pair:
        table.create_index("v", config=FTS())
    queries = [table.search(query_type="hybrid").vector(NEAR).text("word3") for table in pair]
    assert_same(*(query.to_arrow() for query in queries))


def test_a_checked_out_version_stays_as_it_was(shared, twins):
    table, _ = twins(rows([1]))
    version = shared.sync(table.name)
    table.add(rows([2]))
    table.checkout(version)
    assert (table.version, table.count_rows()) == (version, 1)
    assert contents(table) == rows([1]).to_pylist()
    assert version in [each["version"] for each in table.list_versions()]
    table.checkout_latest()
    assert contents(table) == rows([1, 2]).to_pylist()


WRITES = {
    "add": lambda table: table.add(rows([3])),
    "merge": lambda table: merge(table).execute(rows([1, 3], "newer")),
    "delete": lambda table: table.delete("id = 1"),
    "update": lambda table: table.update("id = 1", {"v": "x"}),
    "overwrite": lambda table: table.add(rows([3]), mode="overwrite"),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_version_that_is_reported_holds_every_acknowledged_write(shared, twins, write):
    table, local = twins(rows([1, 2]))

    def at(version):
        other = connect(shared).open_table(table.name)
        other.checkout(version)
        return contents(other)

    assert table.version == local.version == 1
    assert at(1) == contents(local)
    ok(shared.define(table.name, freshness="1h"))
    shared.write(rows([9]), table.name)
    local.add(rows([9]))
    reported = WRITES[write](table).version
    WRITES[write](local)
    assert at(reported) == contents(local)
    assert contents(table) == contents(local)
    assert at(table.version) == contents(local)


def test_indexes_are_built_and_listed(shared, twins):
    data = rows(range(1100)).append_column("color", pa.array(["red", "blue"] * 550))
    remote, local = twins(data)
    for table in (remote, local):
        for column, config in {"id": BTree(), "color": Bitmap(), "v": FTS()}.items():
            table.create_index(column, config=config)

    def described(table):
        stats = [(i.name, i.columns, table.index_stats(i.name)) for i in table.list_indices()]
        return sorted((*named, s.index_type, s.num_indexed_rows) for *named, s in stats)

    assert described(remote) == described(local)
    assert remote.index_stats("absent") is None
    remote.create_index("vector", config=IvfPq(distance_type="cosine"))
    remote.wait_for_index(["id_idx", "color_idx", "v_idx", "vector_idx"], timedelta(seconds=30))
    assert remote.index_stats("vector_idx").distance_type == "cosine"
    kinds = {index["column"]: index["type"] for index in shared.definition(remote.name)["indexes"]}
    assert kinds == {"id": "btree", "color": "bitmap", "v": "fts", "vector": "ivf_pq"}
    queries = (t.search(NEAR).distance_type("cosine").refine_factor(100) for t in (remote, local))
    assert_same(*(query.to_arrow() for query in queries))
    remote.drop_index("color_idx")
    assert sorted(i.name for i in remote.list_indices()) == ["id_idx", "v_idx", "vector_idx"]


@pytest.mark.parametrize("configs", [(FTS(), BTree()), (Bitmap(), FTS())], ids=["text", "scalar"])
def test_a_text_index_and_a_scalar_index_share_a_column(twins, configs):
    remote, local = pair = twins(rows(range(10)))

    def described(table):
        return sorted((i.index_type, i.columns) for i in table.list_indices())

    # The last call replaces only the index of its own type.
    for config in (*configs, configs[0]):
        for table in pair:
            table.create_index("v", config=config)
        assert described(remote) == described(local)
    assert len(described(remote)) == 2
    assert sorted(row["id"] for row in remote.search("word1").to_list()) == [1, 6]
    assert remote.count_rows("v = 'old word1'") == 2
    for table in pair:
        [name] = [i.name for i in table.list_indices() if i.index_type == "FTS"]
        table.drop_index(name)
    assert described(remote) == described(local)


def test_a_merge_on_other_columns_than_the_key_is_refused_and_changes_nothing(layered):
    remote, local = layered
    assert_fails(lambda: merge(remote, "v").execute(rows([1])), "not supported")
    assert contents(remote) == contents(local)


def test_the_async_client_works(shared, layered):
    async def search():
        db = await lancedb.connect_async("db://memwal", api_key="unused", host_override=shared.url)
        table = await db.open_table(layered[0].name)
        return await table.query().nearest_to(NEAR).to_arrow()

    assert_same(asyncio.run(search()), layered[1].search(NEAR).to_arrow())


def test_writes_to_a_native_table_reach_the_base_table_and_survive_a_kill(server):
    server.create(freshness="1h", shards=2)
    table = connect(server).open_table("t")
    table.add([{"id": key, "v": "a"} for key in range(3)])
    merge(table).execute([{"id": 2, "v": "b"}, {"id": 3, "v": "b"}])
    table.delete("id = 0")
    expected = {1: "a", 2: "b", 3: "b"}
    assert by_key(server.dataset().to_table()) == expected
    server.crash_and_restart()
    assert by_key(connect(server).open_table("t").search().to_arrow()) == expected
    assert server.rows() == expected


def test_the_region_local_works_and_lets_no_other_site_in(server):
    db = lancedb.connect("db://memwal", api_key="unused", region="local", host_override=server.url)
    assert contents(db.create_table("t", [{"id": 1}])) == [{"id": 1}]
    # The client sends this name, although it connects to the address that it was given.
    host = "memwal.local.api.lancedb.com"
    for headers in (
        {"host": f"{host}.a.example"},
        {"host": host, "origin": "https://a.example"},
        {"host": host, "sec-fetch-site": "cross-site"},
    ):
        assert server.request("POST", "/v1/table/t/drop", headers).status_code == 403
    assert db.table_names() == ["t"]


def test_the_api_key_is_a_token(serve):
    tokens = {right: f"{right}-0123456789abcdef" for right in ("read", "write", "admin")}
    entry = '[[tokens]]\nname = "{0}"\ntoken = "{1}"\nrights = ["{0}"]\ntables = ["t"]\n'
    config = "".join(entry.format(*pair) for pair in tokens.items())
    server = serve("--token", "owner-0123456789abcdef", config=config)
    for name in ("t", "hidden"):
        connect(server, "owner-0123456789abcdef").create_table(name, rows([1]))
    reader, writer, admin = (connect(server, token) for token in tokens.values())

    assert_fails(connect(server, "unknown").table_names, "401", 401)
    assert reader.table_names() == ["t"]
    writer.open_table("t").add(rows([2]))
    for call in (
        lambda: reader.open_table("hidden"),
        lambda: reader.open_table("t").add(rows([3])),
        lambda: reader.open_table("t").delete("id = 1"),
        lambda: merge(reader.open_table("t")).execute(rows([3])),
        lambda: contents(writer.open_table("t")),
        lambda: writer.open_table("t").count_rows(),
        lambda: writer.open_table("t").create_index("id", config=BTree()),
        lambda: writer.create_table("t", rows([3]), mode="overwrite"),
        lambda: writer.drop_table("t"),
    ):
        assert_fails(call, "403", 403)
    assert contents(reader.open_table("t")) == rows([1, 2]).to_pylist()
    admin.drop_table("t")
    assert reader.table_names() == []
