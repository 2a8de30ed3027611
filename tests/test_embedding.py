"""Embedded columns: the server fills vectors from texts, and keeps them true to those texts."""

import random

import lance
import pyarrow as pa
import pytest

from support.provider import MODEL, embedded, embedding_of, embeddings_of
from support.server import by_key, columns, error, ok
from support.traces import traces
from support.twins import connect
from support.waiting import eventually

PLAIN = columns(id="int64", v="string", n="int64")
TEXTS = {key: f"text {key}" for key in range(8)}
OWN = [0.5] * 4
WAITING = 'memwal_embedding_waiting_rows{table="t",column="e"}'
REFUSED = 'memwal_embedding_refused_rows{table="t",column="e"}'


@pytest.fixture
def server(serve, provider):
    return serve(config=provider.config())


def create(server, table="t", **definition):
    server.create(table, **{"columns": [*PLAIN, embedded()], "freshness": "1h"} | definition)


def progress(server, table="t"):
    [only] = server.status(table)["embeddings"]
    return only


def stored(server, table="t", column="e"):
    return by_key(server.dataset(table).to_table(columns=["id", column]), value=column)


def settled(server, table="t", column="e"):
    """The vectors that pylance finds once the status says that no row waits."""
    server.sync(table)
    eventually(lambda: all(e["waiting_rows"] == 0 for e in server.status(table)["embeddings"]))
    return stored(server, table, column)


def served(server):
    return {row["id"]: row["e"] for row in server.sql("SELECT id, e FROM t")}


def fill(server, **definition):
    create(server, **definition)
    server.upsert(TEXTS)
    assert settled(server) == embeddings_of(TEXTS)


def forget_answers(server, provider):
    """The job remembers recent answers, which would hide a row that has lost its vector."""
    server.crash_and_restart()
    provider.calls.clear()


def update(server, where, **expressions):
    return ok(server.call("POST", "tables/t/update", json={"set": expressions, "where": where}))


def search(server, version=None, **request):
    return server.call("POST", "tables/t/search", json=request, params={"version": version})


def test_writes_do_not_wait_for_the_provider_and_the_status_counts_the_rows(server, provider):
    create(server)
    with provider.holding():
        server.upsert({1: "a", 2: "b"})
        assert progress(server)["waiting_rows"] == 2
        server.sync()
        provider.await_open()
        server.upsert({3: "c"})
        server.optimize()
        assert served(server) == stored(server) == dict.fromkeys([1, 2, 3])
        eventually(lambda: progress(server)["waiting_rows"] == server.metrics()[WAITING] == 3)
    assert settled(server) == served(server) == embeddings_of({1: "a", 2: "b", 3: "c"})
    done = {"column": "e", "model": MODEL, "waiting_rows": 0, "refused_rows": 0, "last_error": None}
    eventually(lambda: progress(server) == done)
    eventually(lambda: server.metrics().get('memwal_embedded_rows_total{table="t"}') == 3)
    assert server.metrics()[WAITING] == server.metrics()[REFUSED] == 0
    assert {call.authorization for call in provider.calls} == {None}
    server.check()


def test_kafka_does_not_wait_for_the_provider(serve, provider, broker):
    topic = broker.topic()
    table = """
        [tables.t]
        key = ["id"]
        freshness = "200ms"
        columns = [
            { name = "id", type = "int64" },
            { name = "v", type = "string" },
            { name = "e", type = "vector(4)", embed = { from = "v", provider = "local" } },
        ]
    """
    with provider.holding():
        topic.send_ids(range(20))
        server = serve(config=provider.config() + table + topic.source())
        provider.await_open()
        topic.send_ids(range(20, 40))
        server.drained(40)
        assert served(server) == dict.fromkeys(range(40))
    assert settled(server) == embeddings_of({key: f"v{key}" for key in range(40)})


def test_rows_that_were_there_before_are_embedded_unless_they_have_a_vector(server, provider):
    create(server, columns=PLAIN + columns(e="vector(4)"))
    server.upsert(TEXTS)
    server.sync()
    server.write([{"id": 8, "v": "has one", "e": OWN}, {"id": 9, "v": "unmerged"}])
    assert "embeddings" not in server.status()
    ok(server.define(columns=[embedded()]))
    assert settled(server) == embeddings_of(TEXTS | {9: "unmerged"}) | {8: OWN}
    assert "has one" not in provider.texts()

    ok(server.define(columns=[embedded("added")]))
    expected = embeddings_of(TEXTS | {8: "has one", 9: "unmerged"})
    assert settled(server, column="added") == expected


def test_a_lance_table_is_taken_on_with_a_new_embedded_column(server):
    lance.write_dataset(pa.table({"id": list(TEXTS), "v": list(TEXTS.values())}), server.path())
    ok(server.define(key=["id"], columns=[embedded()]), 201)
    assert settled(server) == embeddings_of(TEXTS)


def test_after_a_crash_only_the_rows_that_lack_a_vector_are_embedded(server, provider):
    fill(server)
    with provider.holding():
        server.upsert({8: "in a call"})
        server.sync()
        provider.await_open()
        server.upsert({9: "in the log"})
        server.kill()
    provider.calls.clear()
    server.start()
    assert settled(server) == embeddings_of(TEXTS | {8: "in a call", 9: "in the log"})
    assert provider.texts() == ["in a call", "in the log"]


def test_a_write_that_leaves_the_text_keeps_its_vector_with_no_call(server, provider):
    fill(server, shards=2)
    forget_answers(server, provider)
    rows = [{"id": key, "v": text} for key, text in TEXTS.items()]
    for write in (
        lambda: server.upsert(TEXTS),
        lambda: server.write([row | {"e": OWN} for row in rows]),
        lambda: server.write([{"id": key, "n": 1} for key in TEXTS], op="patch"),
        lambda: server.write(rows, op="patch"),
        lambda: update(server, "id < 4", n="n + 1"),
        server.crash_and_restart,
        lambda: ok(server.backfill([{"id": key, "n": 3} for key in TEXTS])),
        lambda: ok(server.backfill(rows)),
        server.optimize,
    ):
        write()
        assert served(server) == embeddings_of(TEXTS)
    assert settled(server) == embeddings_of(TEXTS)
    assert provider.calls == []


def test_sending_100000_unchanged_rows_again_makes_no_call(serve, provider):
    server = serve(config=provider.config(batch_size=2048))
    create(server)
    texts = {key: f"t{key}" for key in range(100_000)}
    rows, expected = pa.table({"id": list(texts), "v": list(texts.values())}), embeddings_of(texts)
    server.write(rows)
    assert settled(server) == expected
    forget_answers(server, provider)
    server.write(rows)
    assert settled(server) == expected
    assert provider.calls == []


def test_a_changed_text_never_keeps_its_old_vector(server, provider):
    fill(server)
    texts, vectors = dict(TEXTS), embeddings_of(TEXTS)
    with provider.holding():
        for key, change in enumerate(
            [
                lambda: server.upsert({0: "new 0"}),
                lambda: server.write({"id": 1, "v": "new 1", "e": vectors[1]}),
                lambda: server.write({"id": 2, "v": "new 2"}, op="patch"),
                lambda: update(server, "id = 3", v="'new 3'"),
                lambda: ok(server.backfill([{"id": 4, "v": "new 4"}, {"id": 5, "v": TEXTS[5]}])),
            ]
        ):
            change()
            texts[key], vectors[key] = f"new {key}", None
            assert served(server) == vectors
        server.sync()
        assert stored(server) == vectors
    assert settled(server) == embeddings_of(texts)


def test_a_table_without_a_key_is_embedded_and_follows_an_update(server, provider):
    fill(server, key=[])
    with provider.holding():
        server.write({"id": 8, "v": "appended", "e": OWN})
        update(server, "id = 0", v="'updated'")
        assert stored(server) == embeddings_of(TEXTS | {0: None, 8: None})
    assert settled(server) == embeddings_of(TEXTS | {0: "updated", 8: "appended"})


def test_a_vector_in_a_row_is_not_used_but_one_in_a_backfill_is(server):
    fill(server)
    server.write([{"id": key, "v": "new", "e": OWN} for key in (0, 8)])
    expected = embeddings_of(TEXTS | {0: "new", 8: "new"})
    assert settled(server) == expected
    ok(server.backfill([{"id": 1, "v": "loaded", "e": OWN}]))
    assert settled(server) == expected | {1: OWN}


def test_a_backfill_that_gives_only_some_vectors_leaves_no_old_one(server):
    fill(server)
    ok(server.backfill([{"id": 1, "v": "given", "e": OWN}, {"id": 2, "v": "changed"}]))
    assert settled(server) == embeddings_of(TEXTS | {2: "changed"}) | {1: OWN}


def test_a_late_answer_leaves_a_vector_that_was_backfilled_meanwhile(server, provider):
    create(server)
    with provider.holding():
        server.upsert({1: "a", 2: "b"})
        server.sync()
        provider.await_open()
        ok(server.backfill([{"id": 1, "e": OWN}]))
    assert settled(server) == {1: OWN, 2: embedding_of("b")}


def test_a_null_or_empty_text_has_no_vector_and_makes_no_call(server, provider):
    fill(server)
    provider.calls.clear()
    blank = {0: None, 1: "", 8: None, 9: ""}
    server.upsert(blank)
    assert served(server) == settled(server) == embeddings_of(TEXTS | blank)
    assert (provider.calls, progress(server)["refused_rows"]) == ([], 0)


@pytest.mark.parametrize("step", ["nothing", "sync", "optimize", "backfill"])
def test_a_late_answer_lands_on_no_newer_text_and_revives_no_row(serve, provider, step):
    server = serve(config=provider.config(batch_size=1, concurrency=16))
    create(server)
    newer = {0: "upserted", 1: "patched", 2: "written again"}
    if step == "backfill":
        newer[4] = "backfilled"
    kept = {key: text for key, text in TEXTS.items() if key not in {3, *newer}}
    with provider.holding(newer.values()):
        with provider.holding(TEXTS.values()):
            server.upsert(TEXTS)
            server.sync()
            provider.await_open(len(TEXTS))
            server.upsert({0: newer[0]})
            server.write({"id": 1, "v": newer[1]}, op="patch")
            server.delete([2, 3])
            server.upsert({2: newer[2]})
            if step == "backfill":
                ok(server.backfill([{"id": 4, "v": newer[4]}]))
            elif step != "nothing":
                getattr(server, step)()
        eventually(lambda: all(map(served(server).get, kept)))
        assert served(server) == embeddings_of(kept) | dict.fromkeys(newer)
    assert settled(server) == embeddings_of(kept | newer)
    assert server.rows() == kept | newer


def test_all_tables_together_keep_to_the_batch_size_and_the_concurrency(serve, provider):
    server = serve(config=provider.config(batch_size=5, concurrency=3))
    texts = {table: {key: f"{table} {key}" for key in range(62)} for table in ("a", "b")}
    provider.delay = 0.01
    with provider.holding():
        for table in texts:
            create(server, table)
            server.upsert(texts[table], table)
            server.sync(table)
        provider.await_open(3)
    for table in texts:
        assert settled(server, table) == embeddings_of(texts[table])
    assert provider.peak == 3
    assert sorted(len(call.texts) for call in provider.calls) == [2] * 2 + [5] * 24
    assert provider.texts() == sorted([*texts["a"].values(), *texts["b"].values()])


def test_a_call_has_at_most_300000_bytes_of_text(server, provider):
    create(server)
    texts = {key: f"{key}{'é' * 49_999}." for key in range(7)}
    server.upsert(texts)
    assert settled(server) == embeddings_of(texts)
    assert sorted(len(call.texts) for call in provider.calls) == [1, 3, 3]


def test_retry_after_holds_back_every_call(serve, provider):
    provider.retry_after = 1
    provider.fail(429)
    fill(serve(config=provider.config(batch_size=2, concurrency=1)))
    limited, *later = provider.calls
    assert len(later) == 4
    assert min(call.arrived for call in later) >= limited.arrived + provider.retry_after


def test_a_call_that_fails_or_gets_no_answer_is_repeated(serve, provider):
    server = serve(config=provider.config(timeout="500ms"))
    provider.fail(500, "drop", 429, 503)
    fill(server)
    assert len(provider.calls) >= 5
    with provider.holding():
        server.upsert({8: "unanswered"})
        server.sync()
        eventually(lambda: provider.texts().count("unanswered") >= 2)
    assert settled(server) == embeddings_of(TEXTS | {8: "unanswered"})


def test_a_refused_text_is_reported_and_holds_up_no_other(server, provider):
    provider.refused = {TEXTS[2], TEXTS[5]}
    create(server)
    server.upsert(TEXTS)
    assert settled(server) == embeddings_of(TEXTS | {2: None, 5: None})
    assert progress(server)["refused_rows"] == server.metrics()[REFUSED] == 2
    assert server.status()["last_error"] is None
    assert "refuses the text" in server.log
    assert TEXTS[2] not in server.log

    provider.refused = {TEXTS[5]}
    server.crash_and_restart()
    assert settled(server) == embeddings_of(TEXTS | {5: None})
    assert progress(server)["refused_rows"] == 1

    server.upsert({5: "shorter"})
    assert settled(server) == embeddings_of(TEXTS | {5: "shorter"})
    assert progress(server)["refused_rows"] == 0


@pytest.mark.parametrize("status", [403, 500])
def test_a_text_on_which_the_provider_always_fails_holds_up_no_other(server, provider, status):
    provider.refused, provider.refusal = {"b"}, status
    create(server)
    server.upsert({1: "a", 2: "b"})
    assert settled(server) == embeddings_of({1: "a", 2: None})
    assert progress(server)["refused_rows"] == 1


@pytest.mark.parametrize("number", [None, float("nan")])
def test_a_text_whose_vector_is_not_finite_holds_up_no_other(server, provider, number):
    provider.broken = {"b": [number] * 4}
    create(server)
    server.upsert({1: "a", 2: "b"})
    assert settled(server) == embeddings_of({1: "a", 2: None})
    assert progress(server)["refused_rows"] == 1


def test_a_late_refusal_is_not_held_against_a_corrected_text(server, provider):
    provider.refused = {"bad"}
    create(server)
    with provider.holding(["good"]):
        with provider.holding(["bad"]):
            server.upsert({1: "bad"})
            server.sync()
            provider.await_open()
            ok(server.call("POST", "tables/t/backfill", json=[{"id": 1, "v": "good"}]))
            provider.await_open(2)
        eventually(lambda: "a row keeps a null vector" in server.log)
    eventually(lambda: stored(server) == embeddings_of({1: "good"}))
    assert progress(server)["refused_rows"] == 0


def test_a_call_that_hangs_holds_up_no_later_row(server, provider):
    create(server)
    with provider.holding(["slow"]):
        server.upsert({1: "slow"})
        server.sync()
        provider.await_open()
        server.upsert({2: "quick"})
        server.sync()
        eventually(lambda: stored(server) == embeddings_of({1: None, 2: "quick"}))


def test_a_new_row_overtakes_a_backlog(server, provider):
    create(server)
    with provider.holding():
        server.upsert({key: f"text {key}" for key in range(3000)})
        server.sync()
        provider.await_open()
        server.upsert({-1: "new"})
        server.sync()
    assert settled(server)[-1] == embedding_of("new")
    assert [text for call in provider.calls for text in call.texts].index("new") < 1000


def test_a_large_fragment_is_written_a_few_times_and_not_read_after_a_start(serve, provider, disk):
    config = provider.config(batch_size=1000, dimensions=32)
    server = serve("--memory", "16MiB", config=config, env=disk.env)
    texts = {key: f"text {key}" for key in range(40_000)}
    lance.write_dataset(pa.table({"id": list(texts), "v": list(texts.values())}), server.path())
    ok(server.define(key=["id"], columns=[embedded(spelling="vector(32)")]), 201)
    assert settled(server) == embeddings_of(texts, dimensions=32)
    assert len(list(server.path().glob("data/*-memwal.lance"))) <= 9

    eventually(lambda: list(server.path().glob("_memwal_embedded/*")))
    [fragment] = server.dataset().get_fragments()
    with disk.during("down", fragment.data_files()[-1].path):
        server.crash_and_restart()
        eventually(lambda: progress(server)["waiting_rows"] == 0)


def test_an_overwrite_by_a_lancedb_client_keeps_the_column_embedded(server):
    fill(server)
    connect(server).open_table("t").add(pa.table({"id": [9], "v": ["anew"]}), mode="overwrite")
    assert settled(server) == embeddings_of({9: "anew"})
    edited = server.dataset().to_table().drop_columns("v").append_column("v", [["edited"]])
    connect(server).open_table("t").add(edited, mode="overwrite")
    assert settled(server) == embeddings_of({9: "edited"})


@pytest.mark.parametrize(
    ("fault", "advice"),
    [
        ("short", "a vector of 3 numbers, but the column has 4"),
        ("few", "7 vectors for 8 texts"),
        ("reversed", "out of order"),
        ("garbage", "not a list of embeddings"),
        (400, "refuses every text"),
    ],
)
def test_a_wrong_answer_is_an_error_and_none_of_it_is_stored(server, provider, fault, advice):
    provider.fault = lambda: fault
    create(server)
    server.upsert(TEXTS)
    server.sync()
    problem = eventually(lambda: progress(server)["last_error"])
    assert advice in problem and "`local`" in problem
    assert server.status()["last_error"] == problem
    assert server.metrics()['memwal_job_failures_total{table="t",job="embedding"}'] >= 1
    assert stored(server) == dict.fromkeys(TEXTS)
    assert (progress(server)["waiting_rows"], progress(server)["refused_rows"]) == (8, 0)

    def fail_until_a_whole_batch():
        # A recovery between a refusal and the call that verifies it would blame that one text.
        if len(provider.calls[-1].texts) < len(TEXTS):
            return fault
        return provider.fail()

    provider.fault = fail_until_a_whole_batch
    assert settled(server) == embeddings_of(TEXTS)
    assert server.status()["last_error"] is None


def test_a_search_embeds_its_query_with_the_columns_provider(server, provider):
    fill(server, indexes=[{"column": "v", "type": "fts"}])
    [nearest] = server.search(query=TEXTS[3], k=1)
    assert (nearest["id"], nearest["_distance"]) == (3, 0)
    vector = embedding_of("red shoes")
    for more in ({}, {"filter": "id > 4", "k": 2}, {"text": "3"}, {"text": "3", "column": "v"}):
        found = server.search(query="red shoes", **more)
        assert provider.calls[-1].texts == ["red shoes"]
        assert found == server.search(vector=vector, **more) != []


def test_a_bad_query_says_what_is_wrong(server, provider):
    create(server)
    provider.refused = {"too long"}
    for request, advice in [
        ({"query": ""}, "`query` is empty"),
        ({"query": "a", "vector": OWN}, "either `query` or a vector"),
        ({"query": "a", "column": "n"}, "a column with `embed`"),
        ({"query": "too long"}, "refuses the text"),
    ]:
        assert advice in error(search(server, **request), 400)["message"]
    provider.fail(404)
    assert "provider `local`" in error(search(server, query="a"), 503)["message"]
    assert server.search(query="a") == []


def test_two_columns_each_have_their_own_provider_length_and_type(serve, provider):
    second = {"model": "second-model", "dimensions": 3}
    server = serve(config=provider.config() + provider.config("small", **second))
    half = embedded("half", provider="small", spelling="vector(3, float16)")
    fill(server, columns=[*PLAIN, embedded(), half])
    assert settled(server, column="half") == embeddings_of(TEXTS, **second)
    assert "name the embedded column" in error(search(server, query="a"), 400)["message"]
    for column in ("e", "half"):
        [nearest] = server.search(query=TEXTS[6], column=column, k=1)
        assert (nearest["id"], nearest["_distance"]) == (6, 0)


def test_a_change_of_model_embeds_again_and_no_search_mixes_two(server, provider):
    fill(server)
    before = server.dataset().version
    # In the log, this row has a vector of the first model.
    server.upsert({1: TEXTS[1]})
    server.kill()
    server.config = provider.config(model="second-model", batch_size=1)
    expected = embeddings_of(TEXTS, model="second-model")
    with provider.holding([TEXTS[0]]):
        server.start()
        eventually(lambda: progress(server)["model"] == "second-model")
        assert served(server)[1] in (None, expected[1])
        eventually(lambda: all(served(server)[key] for key in range(2, 8)))
        found = server.search(query=TEXTS[7])
        assert (found[0]["id"], found[0]["_distance"]) == (7, 0)
        assert {row["id"] for row in found} - {1} == set(range(2, 8))
        assert [row for row in found if row["e"] != expected[row["id"]]] == []
        assert MODEL in error(search(server, before, query=TEXTS[7]), 409)["message"]
    assert settled(server) == expected
    assert by_key(server.dataset(version=before).to_table(), value="e") == embeddings_of(TEXTS)
    server.check()


def test_a_change_of_the_text_column_embeds_again(server):
    fill(server, columns=[*PLAIN, *columns(title="string"), embedded()])
    titles = {key: f"title {key}" for key in range(5)}
    server.write([{"id": key, "title": title} for key, title in titles.items()], op="patch")
    ok(server.define(columns=[embedded(source="title")]))
    assert settled(server) == dict.fromkeys(TEXTS) | embeddings_of(titles)


def test_both_columns_can_be_renamed_with_no_call(server, provider):
    fill(server)
    forget_answers(server, provider)
    ok(server.column("PATCH", "v", name="body"))
    ok(server.column("PATCH", "e", name="meaning"))
    assert server.definition()["columns"][-1]["embed"] == {"from": "body", "provider": "local"}
    assert progress(server)["column"] == "meaning"
    server.write([{"id": 0, "body": "new"}, {"id": 1, "body": TEXTS[1]}])
    assert settled(server, column="meaning") == embeddings_of(TEXTS | {0: "new"})
    assert provider.texts() == ["new"]


@pytest.mark.parametrize("how", ["a null `embed`", "dropping the text"])
def test_a_column_that_is_no_longer_embedded_keeps_its_vectors_and_takes_any(server, how):
    fill(server)
    ok(server.define(columns=columns(e="vector(4)"), freshness="2h"))
    assert progress(server)["column"] == "e"
    if how == "dropping the text":
        ok(server.column("DELETE", "v"))
    else:
        ok(server.define(columns=[embedded() | {"embed": None}]))
    assert "embeddings" not in server.status()
    assert [column for column in server.definition()["columns"] if "embed" in column] == []
    server.write({"id": 8, "e": OWN})
    assert by_key(server.synced(), value="e") == embeddings_of(TEXTS) | {8: OWN}
    assert "`embed`" in error(search(server, query="a"), 400)["message"]


def test_a_text_that_changed_while_embed_was_off_loses_its_old_vector(server):
    fill(server)
    ok(server.define(columns=[embedded() | {"embed": None}]))
    server.write({"id": 0, "v": "new"}, op="patch")
    server.sync()
    ok(server.define(columns=[embedded()]))
    eventually(lambda: settled(server) == embeddings_of(TEXTS | {0: "new"}))


def test_a_query_searches_a_version_from_before_a_rename(server):
    fill(server)
    version = server.sync()
    ok(server.column("PATCH", "v", name="body"))
    ok(server.column("PATCH", "e", name="meaning"))
    assert ok(search(server, version, query=TEXTS[3], k=1))["rows"][0]["id"] == 3


def test_an_answer_for_a_dropped_column_does_not_reach_its_successor(serve, provider):
    server = serve(config=provider.config() + provider.config("other", model="second-model"))
    create(server)
    with provider.holding():
        server.upsert(TEXTS)
        server.sync()
        provider.await_open()
        ok(server.column("DELETE", "e"))
        assert "embeddings" not in server.status()
        ok(server.define(columns=[embedded(provider="other")]))
    assert settled(server) == embeddings_of(TEXTS, model="second-model")
    assert server.rows() == TEXTS


def test_the_key_reaches_only_the_provider(serve, provider):
    key = "a-key-that-nobody-may-see"
    config = provider.config(api_key="${EMBEDDING_KEY}", url=provider.url + "?k=${EMBEDDING_KEY}")
    server = serve(config=config, env={"EMBEDDING_KEY": key, "MEMWAL_LOG": "debug"})
    fill(server)
    shown = []
    for fault in (401, "drop"):
        provider.fault = lambda fault=fault: fault
        server.upsert({0: str(fault)})
        server.sync()
        eventually(lambda: server.status()["last_error"])
        shown.append(error(search(server, query="a"), 503)["message"])
        for path in ("/api/v1/tables", "/api/v1/tables/t", "/api/v1/errors", "/metrics"):
            shown.append(server.request("GET", path).text)
    assert {call.authorization for call in provider.calls} == {f"Bearer {key}"}
    assert "401" in shown[0]
    assert [text for text in [*shown, server.log] if key in text] == []
    assert traces(server, key.encode()) == traces(server, provider.url.encode()) == []


def test_a_bad_definition_is_refused_and_changes_nothing(server, provider):
    create(server, "old", columns=PLAIN)
    before = server.definition("old")
    own_provider = {"embed": {"from": "v", "provider": "local", "url": provider.url}}
    for column, advice in [
        (embedded(provider="absent"), "[providers.absent]"),
        (embedded() | own_provider, "unknown field `url`"),
        (embedded(source="absent"), "`absent`, which must be a string column"),
        (embedded(source="n"), "`n`, which must be a string column"),
        (embedded(spelling="string"), "vector of floats"),
        (embedded(spelling="vector(4, uint8)"), "vector of floats"),
    ]:
        for table in ("new", "old"):
            refusal = error(server.define(table, columns=[*PLAIN, column]), 400)
            assert advice in refusal["message"]
    required = embedded() | {"nullable": False}
    assert "nullable" in error(server.define("new", columns=[*PLAIN, required]), 400)["message"]
    assert [table["name"] for table in ok(server.call("GET", "tables"))["tables"]] == ["old"]
    assert server.definition("old") == before


def test_a_bad_provider_in_the_config_is_explained(new_server, provider):
    column = '{ name = "e", type = "vector(4)", embed = { from = "v", provider = "absent" } }'
    table = f'[tables.t]\ncolumns = [{{ name = "v", type = "string" }}, {column}]'
    for config, advice in [
        (provider.config(url="nowhere"), "[providers.local]: `url`"),
        (provider.config(batch_size=2049), "`batch_size` must be from 1 to 2048"),
        (provider.config(concurrency=0), "`concurrency` must be from 1"),
        (provider.config(timeout="soon"), "`timeout` must be a duration"),
        (provider.config(api_key="${NO_SUCH_NAME}"), "`NO_SUCH_NAME` is not set"),
        (provider.config() + table, "[providers.absent]"),
    ]:
        server = new_server(config=config)
        assert server.run() == 1
        assert advice in server.log


def test_a_server_that_lacks_the_provider_says_so_and_takes_writes(server):
    fill(server)
    server.config = None
    server.crash_and_restart()
    server.upsert({0: "changed", 1: TEXTS[1]})
    assert by_key(server.synced(), value="e") == embeddings_of(TEXTS | {0: None})
    assert "[providers.local]" in eventually(lambda: server.status()["last_error"])
    assert "provider `local`" in error(search(server, query="a"), 503)["message"]


def test_a_separate_merger_does_the_embedding(serve, provider):
    writer = serve("--role", "writer", config=provider.config(api_key="writer"))
    create(writer)
    writer.upsert(TEXTS)
    merger = serve("--role", "merger", config=provider.config(api_key="merger"))
    writer.sync()
    eventually(lambda: served(writer) == embeddings_of(TEXTS))
    eventually(lambda: progress(merger)["waiting_rows"] == 0)
    assert progress(writer)["waiting_rows"] is None

    texts = TEXTS | {0: "changed"}
    with provider.holding():
        writer.upsert(texts)
        writer.sync()
        assert stored(writer) == embeddings_of(TEXTS | {0: None})
    eventually(lambda: stored(writer) == embeddings_of(texts))
    assert {call.authorization for call in provider.calls} == {"Bearer merger"}
    assert [row["id"] for row in writer.search(query="changed", k=1)] == [0]


def wrong_vectors(rows):
    return [row for row in rows if row["e"] not in (None, embedding_of(row["v"]))]


@pytest.mark.parametrize(("seed", "shards", "stable_row_ids"), [(1, 1, False), (2, 3, True)])
def test_vectors_follow_their_texts_through_faults_writes_and_kills(
    serve, provider, seed, shards, stable_row_ids
):
    chance, luck, model = random.Random(seed), random.Random(-seed), {}
    # So few that a write often leaves a text as it is, or brings an earlier one back.
    words = [*(f"text {n}" for n in range(9)), "refused", "", None]
    faults = [None] * 21 + [429, 500, "drop", "short", "few", "reversed", "garbage"]
    provider.fault, provider.refused, provider.delay = (
        lambda: luck.choice(faults),
        {"refused"},
        0.01,
    )
    server = serve(config=provider.config(batch_size=3))
    create(server, shards=shards, stable_row_ids=stable_row_ids, freshness="200ms")
    steps = ["upsert"] * 12 + ["patch", "patch another column", "delete", "sync"] * 5
    steps += ["update", "backfill", "optimize", "kill", "settle"] * 3
    chance.shuffle(steps)
    for number, step in enumerate(["upsert", *steps]):
        print(number, step)
        keys = chance.sample(range(40), chance.choice([1, 8, 30]))
        texts = {key: chance.choice([*words, f"only {number} {key}"]) for key in keys}
        rows = [{"id": key, "v": text} for key, text in texts.items()]
        if step in ("upsert", "patch"):
            server.write(rows, op=step)
            model |= texts
        elif step == "patch another column":
            server.write([{"id": key, "n": number} for key in keys], op="patch")
            model = dict.fromkeys(keys) | model
        elif step == "delete":
            server.delete(keys)
            model = {key: text for key, text in model.items() if key not in keys}
        elif step == "update":
            update(server, f"id IN ({', '.join(map(str, keys))})", v=f"'update {number}'")
            model |= {key: f"update {number}" for key in keys if key in model}
        elif step == "backfill":
            ok(server.backfill(rows))
            model |= {key: text for key, text in texts.items() if key in model}
        elif step == "kill":
            server.crash_and_restart()
        elif step == "settle":
            usable = {key: None if text == "refused" else text for key, text in model.items()}
            assert settled(server) == embeddings_of(usable)
        else:
            getattr(server, step)()
        found = server.lookup(range(40)) if number % 2 else server.sql("SELECT * FROM t")
        assert sorted((row["id"], row["v"]) for row in found) == sorted(model.items())
        assert wrong_vectors(found) == []

    provider.refused = set()
    server.crash_and_restart()
    assert settled(server) == embeddings_of(model)
    assert server.rows() == model
    dataset = server.dataset()
    for version in dataset.versions():
        rows = dataset.checkout_version(version["version"]).to_table().to_pylist()
        assert wrong_vectors(rows) == [], version
    dataset.validate()
    server.check()
