"""Vector, text and hybrid search."""

import random

import numpy as np
import pytest

from support.server import columns, error, ok
from support.tables import COLUMNS, INDEXES, indexed_rows, vector_of

DISTANCES = {
    "l2": lambda a, b: ((a - b) ** 2).sum(),
    "cosine": lambda a, b: 1 - a @ b / np.linalg.norm(a) / np.linalg.norm(b),
    "dot": lambda a, b: 1 - a @ b,
}


def ids(rows):
    return [row["id"] for row in rows]


@pytest.mark.parametrize("metric", DISTANCES)
def test_distances_are_exact_at_every_level_and_default_to_the_indexs_metric(server, metric):
    server.create(columns=COLUMNS, indexes=[INDEXES[3] | {"metric": metric}], freshness="1h")
    for start, step in ((0, server.optimize), (1100, server.sync), (2200, server.status)):
        server.write(indexed_rows(dict.fromkeys(range(start, start + 1100), 0)))
        server.write({"id": -start - 1})
        step()
    query = vector_of(1, 99)
    for asked in ({}, {"metric": "l2"}):
        measure = DISTANCES[asked.get("metric", metric)]
        expected = sorted((measure(query, vector_of(key, 0)), key) for key in range(3300))[:30]
        found = server.search(vector=query.tolist(), k=30, columns=["id"], **asked)
        assert ids(found) == [key for _, key in expected]
        assert np.allclose([row["_distance"] for row in found], [d for d, _ in expected], atol=1e-5)
    assert len(server.search(vector=query.tolist(), k=5000, columns=[])) == 3300


def test_k_rows_come_back_when_all_near_ones_were_replaced(server):
    server.create(columns=COLUMNS, indexes=INDEXES[2:], freshness="1h")
    server.write(indexed_rows(dict.fromkeys(range(9000), 0)))
    server.optimize()
    kept = list(range(0, 9000, 1000))
    server.delete(set(range(9000)) - set(kept))
    assert sorted(ids(server.search(vector=[0] * 8, k=9, nprobes=1))) == kept
    assert sorted(ids(server.search(text="common", k=9))) == kept


def test_a_text_score_does_not_depend_on_the_level(server):
    server.create(indexes=[{"column": "v", "type": "fts"}], freshness="1h")
    chance, words = random.Random(2), [f"w{n}" for n in range(40)] + ["Running", "the"]
    texts = {key: " ".join(chance.choices(words, k=chance.randrange(30))) for key in range(900)}

    def scores():
        return {row["id"]: row["_score"] for row in server.search(text="w1 w2 runs", k=900)}

    for start, step in ((0, server.optimize), (300, server.sync), (600, server.status)):
        server.upsert({key: texts[key] for key in range(start, start + 300)})
        step()
    spread = scores()
    assert [row["_score"] for row in server.search(text="w1 w2 runs")] == sorted(spread.values())[
        :-11:-1
    ]
    server.optimize()
    lances = server.dataset().to_table(full_text_query="w1 w2 runs").to_pylist()
    assert spread == pytest.approx(scores(), rel=1e-6)
    assert spread == pytest.approx({row["id"]: row["_score"] for row in lances}, rel=1e-4)

    # The index still counts the rows that these replace.
    server.upsert({key: texts[key] for key in range(0, 900, 10)})
    assert scores() == pytest.approx(spread, rel=0.03)


def test_hybrid_search_prefers_the_row_that_both_halves_rank_well(server):
    server.create(columns=columns(id="int64", v="string", e="vector(1)"), key=[])
    server.write([{"id": 1, "v": "other", "e": [0]}, {"id": 2, "v": "cat and dog", "e": [1]}])
    server.sync()
    server.write([{"id": 3, "v": "cat cat"}, {"id": 4, "v": "nothing", "e": [9]}])
    found = server.search(vector=[0], text="cat", k=2)
    assert (found[0]["id"], found[0]["_score"]) == (2, pytest.approx(2 / 62))
    assert found[1]["_score"] == pytest.approx(1 / 61)


def test_a_bad_search_says_what_is_wrong(server):
    server.create(columns=COLUMNS)
    assert server.search(vector=[0] * 8) == server.search(text="a", column="text") == []
    for request, advice in [
        ({}, "give `vector`"),
        ({"vector": [1, 2]}, "has 2 numbers, but `vector` takes 8"),
        ({"vector": [0] * 8, "metric": "cosine"}, "zero"),
        ({"vector": [0] * 8, "column": "text"}, "no vector column `text`"),
        ({"text": "a"}, '["color", "text"]'),
        ({"vector": [0] * 8, "k": 0}, "`k`"),
        ({"vector": [0] * 8, "filter": "nope = 1"}, "nope"),
        ({"vector": [0] * 8, "filter": "v +"}, "`filter`"),
        ({"vector": [0] * 8, "columns": ["nope"]}, "no column `nope`"),
        ({"vecter": [0] * 8}, "did you mean `vector`"),
    ]:
        assert advice in error(server.call("POST", "tables/t/search", json=request), 400)["message"]


def test_a_text_search_finds_rows_that_its_filters_index_lacks(server):
    server.create(columns=COLUMNS, indexes=INDEXES[:3], freshness="1h")
    server.write(indexed_rows({1: 0}))
    server.optimize()
    server.write(indexed_rows({2: 0}))
    server.sync()
    server.dataset().optimize.optimize_indices(index_names=["memwal_fts_text"])
    assert sorted(ids(server.search(text="common", filter="v = 0"))) == [1, 2]


@pytest.mark.parametrize("memory", ["1GiB", "16MiB"], ids=["cached", "too large to cache"])
@pytest.mark.parametrize("stable_row_ids", [False, True])
def test_repeated_searches_follow_every_write(serve, memory, stable_row_ids):
    server, chance = serve("--memory", memory), random.Random(3)
    indexes = [INDEXES[2], {"column": "vector", "type": "ivf_flat"}]
    server.create(columns=COLUMNS, indexes=indexes, freshness="1h", stable_row_ids=stable_row_ids)
    model = {}

    def write(keys):
        changes = {key: chance.randrange(1000) for key in keys}
        server.write(indexed_rows(changes))
        model.update(changes)

    def check():
        wanted = {key for key, value in model.items() if value % 5 == 1 and value < 100}
        assert set(ids(server.search(text="word1", filter="v < 100", k=9999))) == wanted
        found = server.search(text="word2 word2 word3", k=7, columns=["text"])
        assert [row["text"] for row in found] == ["common word2"] * 7
        key = chance.choice(list(model))
        assert ids(server.search(vector=vector_of(key, model[key]).tolist(), k=1)) == [key]

    write(range(2000))
    server.optimize()
    write(range(1000, 41_000))
    for step in (server.status, server.sync, server.status):
        for _ in range(3):
            write(chance.sample(range(45_000), 200))
            server.delete([model.popitem()[0]])
            check()
        step()
    dataset = server.dataset(version=server.optimize())
    theirs = dataset.to_table(full_text_query="word2 word2 word3", limit=3)["_score"].to_pylist()
    ours = [row["_score"] for row in server.search(text="word2 word2 word3", k=3)]
    assert ours == pytest.approx(theirs)


def test_a_stable_row_id_in_several_segments_is_found_by_its_present_text_only(server):
    server.create(columns=COLUMNS, indexes=[INDEXES[2]], freshness="1h", stable_row_ids=True)
    server.write(indexed_rows(dict.fromkeys(range(100), 1)))
    server.optimize()
    server.write(indexed_rows({7: 2}))
    server.sync()
    server.dataset().optimize.optimize_indices(num_indices_to_merge=0)
    assert sorted(ids(server.search(text="common", k=999))) == list(range(100))
    assert 7 not in ids(server.search(text="word1", k=999))
    assert ids(server.search(text="word2")) == [7]


def test_the_cached_keys_of_hits_follow_their_column(server):
    rows = 5000
    server.create(columns=columns(id="int64", n="int32", e="vector(1)"))
    server.write([{"id": key, "n": key, "e": [key]} for key in range(rows)])
    server.sync()

    def near(key):
        found = server.search(vector=[key + 0.25], k=2, columns=["id", "n"])
        return [(row["id"], row["n"]) for row in found]

    assert near(2047) == [(2047, 2047), (2048, 2048)]
    assert near(rows - 1) == [(rows - 1, rows - 1), (rows - 2, rows - 2)]
    ok(server.backfill([{"id": 2048, "n": None}]))
    assert near(2047) == [(2047, 2047), (2048, None)]


def test_a_query_that_the_columns_type_cannot_hold_is_refused(server):
    server.create(columns=columns(id="int64", e="vector(2, float16)"))
    server.write({"id": 1, "e": [1, 1]})
    for request, advice in [
        ({"vector": [70_000, 0]}, "finite"),
        ({"vector": [1e-9, 0], "metric": "cosine"}, "zero `vector`"),
    ]:
        answer = server.call("POST", "tables/t/search", json=request)
        assert advice in error(answer, 400)["message"]
