"""Every form of query gives what a local LanceDB table gives, with rows at every level."""

import numpy as np
import pyarrow as pa
import pytest
from lancedb.index import FTS, IvfFlat
from lancedb.query import (
    BooleanQuery,
    BoostQuery,
    ColumnOrdering,
    MatchQuery,
    MultiMatchQuery,
    Occur,
    PhraseQuery,
)

from support.server import ok
from support.tables import vector_of
from support.twins import assert_refused, assert_same, twins_fixture, with_key

twins = twins_fixture()
NEAR, OTHER = vector_of(0, 99), vector_of(1, 99)
VECTOR = pa.list_(pa.float32(), 8)
COLORS, ANIMALS = ["red", "green", "blue"], ["fox", "horse", "whale", "tiger", "mouse"]
TEXT_INDEXES = {"text": FTS(with_position=True), "title": FTS()}


def rows(keys, age):
    return with_key(
        id=keys,
        n=[None if key % 9 == 0 else (key * 7 + age) % 11 for key in keys],
        text=[f"{COLORS[(key + age) % 3]} {ANIMALS[key % 5]} runs" for key in keys],
        title=[ANIMALS[(key + age) % 4] for key in keys],
        point=[{"x": key + age, "y": str(key)} for key in keys],
        vector=pa.array([vector_of(key, age) for key in keys], VECTOR),
    )


def ids(found):
    return sorted(row["id"] for row in found)


def by_n(ascending, nulls_first=False):
    first = ColumnOrdering(column_name="n", ascending=ascending, nulls_first=nulls_first)
    return [first, ColumnOrdering(column_name="id")]


QUERIES = {
    "several vectors": lambda t: t.search([NEAR, OTHER]).limit(3),
    "range": lambda t: t.search(NEAR).distance_range(0.6, 1.2).limit(50),
    "postfilter": lambda t: t.search(NEAR).where("id % 2 = 0", prefilter=False),
    "expression": lambda t: t.search(NEAR).select({"twice": "id * 2", "up": "upper(text)"}),
    "nested field": lambda t: t.search(NEAR).select(["id", "point.x"]),
    "order": lambda t: t.search().order_by(by_n(False)).select(["id"]),
    "order and page": lambda t: t.search().order_by(by_n(True, True)).offset(3).limit(9),
    "order of a filter": lambda t: (
        t.search().where("point.x > 30").select({"m": "n + point.x"}).order_by(by_n(True))
    ),
}


@pytest.mark.parametrize("case", QUERIES)
def test_a_query_matches_a_local_table(twins, case):
    pair = twins.layered(rows, held=case != "postfilter")
    answers = [QUERIES[case](table).to_arrow() for table in pair]
    if case == "several vectors":
        answers = [each.sort_by([("query_index", "ascending")]) for each in answers]
    assert_same(*answers)


RED, FOX = MatchQuery("red", "text"), MatchQuery("fox", "text")
TEXT_QUERIES = {
    "phrase": PhraseQuery("red fox", "text"),
    "slop": PhraseQuery("red runs", "text", slop=1),
    "all words": MatchQuery("red fox", "text", operator="AND"),
    "boolean": BooleanQuery([(Occur.MUST, RED), (Occur.MUST_NOT, FOX)]),
    "boost": BoostQuery(RED, FOX, negative_boost=0.2),
    "columns": MultiMatchQuery("fox", ["text", "title"], boosts=[1.0, 2.0]),
}


@pytest.mark.parametrize("case", TEXT_QUERIES)
def test_a_text_query_finds_what_a_local_table_does(twins, case):
    pair = twins.layered(rows, TEXT_INDEXES)
    found, expected = (table.search(TEXT_QUERIES[case]).limit(99).to_arrow() for table in pair)
    assert np.all(np.diff(found["_score"].to_numpy()) <= 0)
    # Scores depend on which rows an index has counted.
    assert_same(*(each.drop_columns("_score").sort_by("id") for each in (found, expected)))


def test_a_fuzzy_query_matches_a_local_table(twins):
    pair = twins.create(rows(range(20), 0))
    for table in pair:
        table.create_index("text", config=FTS())
    query = MatchQuery("tigar", "text", fuzziness=1)
    assert_same(*(table.search(query).to_arrow().sort_by("id") for table in pair))


def test_the_native_search_takes_the_same_options(twins):
    remote, local = twins.layered(rows, TEXT_INDEXES)
    near, other = NEAR.tolist(), OTHER.tolist()

    def search(**request):
        return twins.server.search(remote.name, **request)

    nearest = local.search(NEAR).to_list()
    found = search(vector=near, columns=["id"], select={"twice": "id * 2"}, offset=2, k=3)
    assert [(r["id"], r["twice"]) for r in found] == [(r["id"], r["id"] * 2) for r in nearest[2:5]]
    found = search(vector=near, k=10, order_by=[{"column": "id", "descending": True}])
    assert [row["id"] for row in found] == ids(nearest)[::-1]
    phrase = {"phrase": {"column": "text", "terms": "red fox", "slop": 0}}
    for request, query in [
        ({"vectors": [near, other]}, local.search([NEAR, OTHER])),
        ({"vector": near, "upper_bound": 0.7}, local.search(NEAR).distance_range(None, 0.7)),
        ({"vector": near, "lower_bound": 0.7}, local.search(NEAR).distance_range(0.7)),
        (
            {"vector": near, "filter": "id % 2 = 0", "postfilter": True},
            QUERIES["postfilter"](local),
        ),
        ({"text_query": phrase}, local.search(TEXT_QUERIES["phrase"])),
    ]:
        assert ids(search(k=10, **request)) == ids(query.limit(10).to_list()) != [], request


def test_the_index_of_a_query_vector_never_passes_for_a_column_of_its_name(twins):
    remote, _ = twins.create(rows(range(5), 0).append_column("query_index", pa.array([7] * 5)))
    assert remote.search(NEAR).to_arrow()["query_index"].to_pylist() == [7] * 5
    vectors = [NEAR.tolist(), OTHER.tolist()]
    found = twins.server.search(remote.name, vectors=vectors, k=1, columns=["id"])
    assert [row["query_index"] for row in found] == [0, 1]
    path = f"tables/{remote.name}/search"
    replies = [
        twins.server.call("POST", path, json={"vectors": vectors, **output})
        for output in ({}, {"columns": ["query_index"]}, {"select": {"next": "query_index + 1"}})
    ]
    assert_refused((reply, "has a column of that name") for reply in replies)


def test_a_fast_search_reads_only_indexed_rows_and_none_that_is_outdated(twins):
    indexes = {"vector": IvfFlat(num_partitions=1), "text": FTS()}
    pair = twins.layered(rows, indexes, size=300)
    for query in (NEAR, "runs"):
        answers = (t.search(query, fast_search=True).limit(999).select(["id", "n"]) for t in pair)
        found, expected = (each.to_arrow().select(["id", "n"]).sort_by("id") for each in answers)
        assert expected.num_rows < pair[1].count_rows()
        assert_same(found, expected)


def test_a_list_of_vectors_is_searched_as_one(twins):
    def bags(keys, age):
        cells = [[vector_of(key, age + 10 * n) for n in range(1 + key % 3)] for key in keys]
        return with_key(id=keys, vector=pa.array(cells, pa.list_(VECTOR)))

    pair = twins.layered(bags)
    assert_same(*(t.search([NEAR, OTHER]).distance_type("cosine").to_arrow() for t in pair))


@pytest.mark.parametrize("indexes", [{}, {"vector": IvfFlat("hamming", num_partitions=1)}], ids=len)
def test_bits_are_searched_by_hamming_distance(twins, indexes):
    def bits(keys, age):
        cells = [(vector_of(key, age) * 256).astype(np.uint8) for key in keys]
        return with_key(id=keys, vector=pa.array(cells, pa.list_(pa.uint8(), 8)))

    pair = twins.layered(bits, indexes, size=300, held=True)
    queries = (t.search(np.arange(8, dtype=np.uint8)).distance_type("hamming") for t in pair)
    assert_same(*(query.limit(999).to_arrow().sort_by("id") for query in queries))


@pytest.mark.parametrize("keyed", [True, False])
def test_row_ids_and_offsets_name_the_rows_that_were_found(twins, keyed):
    remote, local = twins.layered(rows, keyed=keyed)
    found = remote.search(NEAR).with_row_id(True).to_list()
    assert ids(found) == ids(local.search(NEAR).to_list())
    assert ids(remote.take_row_ids([row["_rowid"] for row in found]).to_list()) == ids(found)
    stored = twins.server.dataset(remote.name).take([0, 5, 50]).to_pylist()
    assert ids(remote.take_offsets([0, 5, 50]).to_list()) == ids(stored)


def test_a_hybrid_search_needs_no_key(twins):
    pair = twins.layered(rows, {"text": FTS()}, keyed=False)
    queries = (t.search(query_type="hybrid").vector(NEAR).text("fox").limit(99) for t in pair)
    found, expected = (query.to_arrow() for query in queries)
    assert_same(
        *(each.drop_columns("_relevance_score").sort_by("id") for each in (found, expected))
    )


def test_a_plan_names_the_index_that_is_used(twins):
    remote, _ = twins.layered(rows, {"vector": IvfFlat(num_partitions=1)}, size=300)
    assert "ANN" in remote.search(NEAR).explain_plan()
    assert "ANN" not in remote.search(NEAR).bypass_vector_index().explain_plan()
    assert "output_rows" in remote.search().where("id > 3").analyze_plan()


def test_a_bad_query_is_explained(twins):
    remote, _ = twins.layered(rows, TEXT_INDEXES)
    near = {"vector": NEAR.tolist()}

    def search(**request):
        return twins.server.call("POST", f"tables/{remote.name}/search", json=request)

    ok(search(**near))
    assert_refused(
        [
            (search(text_query={"sounds_like": {}}), "text_query"),
            (search(text_query={"match": {"column": "absent", "terms": "a"}}), "absent"),
            (search(text_query={"match": {"column": "n", "terms": "a"}}), r"\bn\b"),
            (search(text_query={"phrase": {"column": "title", "terms": "fox red"}}), "position"),
            (search(text="a", text_query={"match": {"column": "text", "terms": "a"}}), "not both"),
            (search(vectors=[NEAR.tolist(), [1.0]]), "8"),
            (search(**near, metric="hamming"), "hamming"),
            (search(**near, select={"x": "absent + 1"}), "absent"),
            (search(**near, order_by=[{"column": "absent"}]), "absent"),
            (search(**near, columns=["point.absent"]), "absent"),
            (search(**near, filter="absent = 1", postfilter=True), "absent"),
        ]
    )
