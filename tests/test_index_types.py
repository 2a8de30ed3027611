"""Every type of index, with its name and its parameters."""

import pyarrow as pa
import pytest
from lancedb import index

from support.server import columns, error, ok
from support.tables import COLUMNS, indexed_rows, vector_of
from support.twins import assert_refused, assert_same, connect, twins_fixture, with_key

twins = twins_fixture()
NEAR = vector_of(0, 99)


def rows(keys, age):
    return with_key(
        id=keys,
        text=[f"item{key % 7} age{age}" for key in keys],
        tags=[[f"tag{key % 3}", f"age{age}"] for key in keys],
        info=[{"n": key % 5 + age, "note": f"note{(key + age) % 4}"} for key in keys],
        vector=pa.array([vector_of(key, age) for key in keys], pa.list_(pa.float32(), 8)),
    )


def described(table):
    return sorted((each.name, each.index_type, each.columns) for each in table.list_indices())


def statistics(server, name):
    return server.dataset().stats.index_stats(name)


def built(server):
    return {each.name: each for each in server.dataset().describe_indices()}


@pytest.mark.parametrize(
    ("column", "config", "where"),
    [
        ("info.n", index.BTree(), "info.n >= 4"),
        ("info.note", index.Bitmap(), "info.note = 'note1'"),
        ("tags", index.LabelList(), "array_has_any(tags, ['tag1', 'age1'])"),
        ("text", index.NGram(), "contains(text, 'em3 ag')"),
        ("text", index.Fm(), "contains(text, 'em3 ag')"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_scalar_index_matches_a_local_one(twins, column, config, where):
    remote, local = pair = twins.layered(rows, {column: config}, held=True)
    assert_same(*(table.search().where(where).to_arrow().sort_by("id") for table in pair))
    assert described(remote) == described(local)
    plan = twins.server.dataset(remote.name).scanner(filter=where).explain_plan()
    assert "ScalarIndex" in plan


@pytest.mark.parametrize(
    ("column", "config", "text"),
    [
        ("info.note", index.FTS(), "note1"),
        ("tags", index.FTS(), "tag1"),
        ("text", index.FTS(base_tokenizer="ngram", stem=False), "em3"),
        ("text", index.FTS(base_tokenizer="raw", stem=False), "item3 age2"),
    ],
    ids=["member", "list", "ngram", "raw"],
)
def test_a_text_index_matches_a_local_one(twins, column, config, text):
    remote, local = pair = twins.layered(rows, {column: config}, held=column == "text")
    answers = (table.search(text, fts_columns=column).limit(99).to_arrow() for table in pair)
    assert_same(*(each.drop_columns("_score").sort_by("id") for each in answers))
    assert described(remote) == described(local)


@pytest.mark.parametrize("kind", ["IvfFlat", "IvfPq", "IvfSq", "IvfRq", "IvfHnswFlat", "IvfHnswSq"])
def test_a_vector_index_matches_a_local_one(twins, kind):
    config = getattr(index, kind)(distance_type="cosine", num_partitions=2, max_iterations=2)
    remote, local = twins.layered(rows, {"vector": config}, size=600, held=True)
    exact = local.search(NEAR).distance_type("cosine").bypass_vector_index().limit(3)
    assert_same(remote.search(NEAR).refine_factor(100).limit(3).to_arrow(), exact.to_arrow())
    assert described(remote) == described(local)
    ours = twins.server.dataset(remote.name).stats.index_stats("vector_idx")
    assert ours["index_type"] == local.to_lance().stats.index_stats("vector_idx")["index_type"]
    assert ours["indices"][0]["num_partitions"] == 2


def test_maintenance_keeps_each_indexs_parameters(server):
    vector = {"column": "vector", "type": "ivf_pq", "metric": "dot", "name": "near"}
    indexes = [
        vector | {"params": {"num_partitions": 3, "num_sub_vectors": 4, "max_iters": 2}},
        {"column": "vector", "type": "ivf_hnsw_pq", "name": "graph", "params": {"m": 6}},
        {"column": "v", "type": "zonemap", "name": "zones", "params": {"rows_per_zone": 64}},
        {"column": "color", "type": "bloomfilter", "name": "bloom"},
        {"column": "text", "type": "fts", "name": "words", "params": {"with_position": True}},
    ]
    server.create(columns=COLUMNS, indexes=indexes)
    for value, count in enumerate((800, 900, 5000)):
        server.write(indexed_rows(dict.fromkeys(range(100 * value, count), value)))
        server.optimize()
        assert {each["unindexed_rows"] for each in server.status()["indexes"]} == {0}
        [near] = statistics(server, "near")["indices"]
        assert (near["num_partitions"], near["metric_type"]) == (3, "dot")
        assert near["sub_index"]["num_sub_vectors"] == 4
        assert statistics(server, "zones")["indices"][0]["rows_per_zone"] == 64
        assert statistics(server, "words")["indices"][0]["params"]["with_position"] is True
        assert statistics(server, "graph")["indices"][0]["sub_index"]["params"]["m"] == 6
        assert statistics(server, "bloom")["index_type"] == "BloomFilter"
        server.crash_and_restart()
    assert server.definition()["indexes"] == indexes
    assert server.dataset().count_rows("v = 1 AND color = 'c1'") == 100


def test_a_named_index_is_rebuilt_only_when_it_is_redefined(server):
    server.create(columns=COLUMNS)
    server.write(indexed_rows(dict.fromkeys(range(400), 0)))

    def define(column, kind, **params):
        ok(server.define(indexes=[{"column": column, "type": kind, "name": "i", "params": params}]))
        server.optimize()
        assert built(server)["i"].field_names == [column]
        return [segment.uuid for segment in built(server)["i"].segments]

    first = define("vector", "ivf_flat", num_partitions=2)
    server.crash_and_restart()
    assert define("vector", "ivf_flat", num_partitions=2) == first
    define("vector", "ivf_flat", num_partitions=4)
    assert statistics(server, "i")["indices"][0]["num_partitions"] == 4
    define("v", "btree")
    define("v", "bitmap")
    assert statistics(server, "i")["index_type"] == "Bitmap"
    ok(server.define(indexes=[]))
    server.optimize()
    assert "i" not in built(server)


SENTENCES = {
    "北京": "我们明天去北京看朋友",
    "天気": "今日は東京の天気がとても良いです",
    "ภาษา": "ฉันชอบเรียนภาษาไทยมาก",
    "foxes": "The quick brown fox",
}


def test_words_are_found_in_scripts_without_spaces_before_and_after_indexing(server):
    server.create(freshness="1h")

    def assert_found(copies):
        for position, word in enumerate(SENTENCES):
            found = sorted(row["id"] for row in server.search(text=word))
            assert found == [10 * copy + position for copy in range(copies)], word

    server.upsert(dict(enumerate(SENTENCES.values())))
    assert_found(1)
    server.sync()
    assert_found(1)
    ok(server.define(indexes=[{"column": "v", "type": "fts"}]))
    server.optimize()
    assert server.dataset().to_table(full_text_query="北京")["id"].to_pylist() == [0]
    server.upsert(dict(enumerate(SENTENCES.values(), 10)))
    assert_found(2)
    server.sync()
    assert_found(2)


def test_a_bad_index_is_explained_and_not_kept(server):
    server.create(columns=COLUMNS + columns(bits="vector(8, uint8)"))

    def define(column, kind, **more):
        return server.define(indexes=[{"column": column, "type": kind} | more])

    twice = [{"column": column, "type": "btree", "name": "i"} for column in ("v", "color")]
    assert_refused(
        [
            (define("v", "label_list"), "does not work on"),
            (define("v", "ngram"), "does not work on"),
            (define("v", "btree", name="memwal_mine"), "name"),
            (define("v", "zonemap", params={"rows_per_zone": "many"}), "params"),
            (define("text", "fts", params={"with_positions": True}), "with_positions"),
            (define("text", "fts", params={"base_tokenizer": "absent"}), "absent"),
            (define("vector", "ivf_pq", params={"partitions": 2}), "partitions"),
            (define("vector", "ivf_pq", params={"num_partitions": 0}), "above 0"),
            (define("vector", "ivf_pq", params={"num_sub_vectors": 3}), "num_sub_vectors"),
            (define("vector", "ivf_pq", params={"num_bits": 5}), "num_bits"),
            (define("vector", "ivf_pq", params={"num_bits": 4, "num_sub_vectors": 1}), "even"),
            (define("vector", "ivf_flat", metric="hamming"), "uint8"),
            (define("bits", "ivf_pq"), "hamming"),
            (server.define(indexes=twice), "twice"),
        ]
    )
    assert server.definition()["indexes"] == []


def test_an_rtree_index_is_built_on_points_and_refused_on_other_structs(serve):
    server = serve()
    point = pa.struct([pa.field("x", pa.float64(), False), pa.field("y", pa.float64(), False)])
    geoarrow = {"ARROW:extension:name": "geoarrow.point", "ARROW:extension:metadata": "{}"}
    schema = pa.schema(
        [
            pa.field("at", point, metadata=geoarrow),
            ("bare", point),
        ]
    )
    places = [{"x": float(n), "y": -float(n)} for n in range(50)]
    connect(server).create_table("t", pa.table({"at": places, "bare": places}, schema=schema))

    def define(column):
        index = {"column": column, "type": "rtree", "name": "places"}
        return server.call("PUT", "tables/t", json={"indexes": [index]})

    assert "rtree index on `bare`" in error(define("bare"), 400)["message"]
    ok(define("at"))
    ok(server.call("POST", "tables/t/optimize"))
    [built] = server.dataset().describe_indices()
    assert (built.name, built.index_type, built.num_rows_indexed) == ("places", "RTree", 50)


def test_an_index_that_cannot_be_built_gives_way_to_the_one_that_it_replaced(serve, disk):
    server = serve(env=disk.env)
    server.create(indexes=[{"column": "id", "type": "btree"}])
    server.upsert({1: "a"})
    server.optimize()
    before = server.definition()["indexes"]
    table = connect(server).open_table("t")
    with disk.during("read_only", "/_indices"), pytest.raises(Exception, match="cannot be created"):
        table.create_index("id", config=index.Bitmap())
    assert server.definition()["indexes"] == before
