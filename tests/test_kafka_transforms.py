"""A source's `select` and `where`, and its records' headers."""

import datetime as dt

import pyarrow as pa

from support.envelopes import JSON, UNCHANGED, envelope, semantic
from support.records import avro, drain, letters, publish, record, registered, tables
from support.server import by_key, columns, error, ok

KEYED = '[tables.t]\nkey = ["id"]\n'
STRICT = KEYED + 'evolve = false\ncolumns = [{name = "id", type = "int64"}]\n'
HEADERS = pa.list_(pa.struct({"key": pa.string(), "value": pa.binary()}))


def keyless(*values):
    return ((None, value) for value in values)


def side_by_side(serve, topic, setting, expressions):
    """Gives the rows that each expression makes of the topic, as a source and table of its own."""
    names = [f"t{n}" for n in range(len(expressions))]
    sections = (
        topic.source(f"name = '{name}'\n{setting} = '''{expression} '''", table=name)
        for name, expression in zip(names, expressions, strict=True)
    )
    server = serve(config="".join(sections))
    drain(server, *[topic] * len(names))
    assert tables(server) == sorted(names)
    return {e: server.synced(n).to_pylist() for n, e in zip(names, expressions, strict=True)}


def test_select_keeps_drops_and_renames_fields(serve, broker):
    topic, address = broker.topic(), {"city": "Oslo"}
    publish(topic, (None, {"id": 1, "name": "a", "Name": "b", "ssn": "c", "address": address}))
    rest = {"id": 1, "Name": "b", "address": address}
    wanted = {
        "id, name AS title, address.city AS city": {"id": 1, "title": "a", "city": "Oslo"},
        "Name, ID, missing, name.deeper AS deeper": {"Name": "b"},
        'name AS ssn, ssn AS name, id AS "the id"': {"ssn": "a", "name": "c", "the id": 1},
        "* EXCLUDE (ssn) RENAME (name AS title)": rest | {"title": "a"},
        "* EXCEPT (ssn, name, missing)": rest,
    }
    assert side_by_side(serve, topic, "select", wanted) == {e: [r] for e, r in wanted.items()}


def test_where_keeps_the_records_of_which_it_is_true(serve, broker):
    topic = broker.topic()
    rows = [
        {"id": 0, "status": "new", "n": 1, "address": {"city": "Oslo"}},
        {"id": 1, "status": "test", "n": 2.5, "address": {"city": "Oslo"}},
        {"id": 2, "status": "NEW", "n": 10, "address": {"city": "Bergen"}, "paid": True},
        {"id": 3, "status": None, "address": None},
        {"id": 4},
    ]
    publish(topic, *keyless(*rows))
    wanted = {
        "status <> 'test' AND address.city = 'Oslo'": [0],
        "status IS NULL AND never_there IS NULL AND Status IS NULL": [3, 4],
        "n > 2 OR paid": [1, 2],
        "lower(status) IN ('new') AND length(upper(status)) = 3": [0, 2],
        "starts_with(coalesce(status, 'none'), 'n')": [0, 3, 4],
        "regexp_like(address.city, '^B') OR status LIKE 't%'": [1, 2],
        "abs(-n) = 1 OR round(n) = 10": [0, 2],
        "left(btrim(status), 1) = 't' OR right(status, 1) = 'W'": [1, 2],
        "contains(status, 'e') AND ends_with(status, 'w') AND char_length(status) = 3": [0],
        "nullif(split_part(address.city, 's', 1), 'O') IS NOT NULL": [2],
        "id = date_part('day', date_trunc('month', TIMESTAMP '2024-02-29 12:00:00'))": [1],
    }
    found = side_by_side(serve, topic, "where", wanted)
    assert {e: [row["id"] for row in rows] for e, rows in found.items()} == wanted


def test_what_is_no_plain_expression_is_refused_when_the_source_is_defined(
    server, new_server, broker, tmp_path
):
    topic = broker.topic()
    refused = {
        "select": [
            *("", "id + 1 AS n", "upper(v) AS v", "1 AS one", "id,,", "id FROM t", "id; SELECT 1"),
            *("a AS x, b AS x", "* REPLACE (1 AS id)"),
        ],
        "where": [
            *("", "id =", "random() > 0.5", "now() > at", "repeat(v, 1000000000) = ''"),
            *("no_such(v)", "count(*) > 1", "id IN (SELECT id FROM t)", "true; SELECT 1"),
            "true ORDER BY id",
        ],
    }
    for setting, expressions in refused.items():
        for expression in expressions:
            source = {"brokers": broker.address, "topic": topic.name, setting: expression}
            answer = server.call("PUT", "sources/s", json=source)
            assert answer.status_code == 400, expression
            assert setting in error(answer, 400)["message"], expression
    assert server.sources() == []

    from_file = new_server(data=tmp_path / "other", config=topic.source('where = "random() > 0"'))
    assert from_file.run() == 1
    assert "random" in from_file.log


def test_where_tells_large_integers_apart(serve, broker):
    topic = broker.topic()
    publish(topic, *keyless(*({"id": n, "big": 2**63 + n} for n in range(3))))
    server = serve(config=topic.source(f'select = "id"\nwhere = "big <> {2**63 + 1}"'))
    drain(server, topic)
    assert server.synced()["id"].to_pylist() == [0, 2]


def test_where_sees_the_record_before_select_and_its_metadata(serve, broker):
    topic = broker.topic()
    statuses = ["new", "new", "test", "new"]
    publish(topic, *keyless(*({"id": n, "status": s} for n, s in enumerate(statuses))))
    settings = """
        metadata = ["offset"]
        select = "id AS status"
        where = "status <> 'test' AND kafka_offset > 0"
    """
    server = serve(config=topic.source(settings))
    drain(server, topic)
    assert by_key(server.synced(), "status", "kafka_offset") == {1: 1, 3: 3}


def test_a_skipped_record_changes_nothing_and_a_tombstone_always_deletes(serve, broker):
    topic = broker.topic()
    publish(topic, ("9", {"v": "skip", "extra": 1}))
    server = serve(config=KEYED + topic.source("where = \"v <> 'skip'\""))
    drain(server, topic)
    publish(topic, ("1", {"v": "a"}), ("2", {"v": "a"}))
    publish(topic, ("1", {"v": "skip", "extra": 1}), ("2", None), ("3", {"v": "skip"}))
    drain(server, topic)
    assert (server.synced().to_pylist(), tables(server)) == ([{"id": "1", "v": "a"}], ["t"])
    assert server.source()["lag"] == 0


def test_a_record_that_where_cannot_judge_is_a_letter_alone(serve, broker):
    topic = broker.topic()
    values = ["5", "0", "many", "20", "2"]
    publish(topic, *keyless(*({"id": n, "v": v} for n, v in enumerate(values))))
    server = serve(config=topic.source('where = "10 / CAST(v AS INT) > 1"'))
    drain(server, topic)
    assert server.rows() == {0: "5", 4: "2"}
    assert [(each["offset"], "where" in each["reason"]) for each in letters(server)] == [
        (1, True),
        (2, True),
    ]


def test_the_tables_key_has_the_new_name_also_in_a_message_key(serve, broker):
    topic = broker.topic()
    publish(topic, *(({"id": n}, {"id": n, "name": "a"}) for n in (1, 2, 3)))
    publish(topic, ({"id": 1}, None), ("2", None), ({"id": 4}, {"name": "b"}))
    table = '[tables.t]\nkey = ["user"]\n'
    server = serve(config=table + topic.source("select = 'id AS \"user\", name AS v'"))
    drain(server, topic)
    assert (by_key(server.synced(), "user"), tables(server)) == ({3: "a", 4: "b"}, ["t"])


def test_a_schemas_types_follow_their_fields(serve, broker, registry):
    topic, day = broker.topic(), {"type": "int", "logicalType": "date"}
    address = ["null", record("Address", zip="int", since=day)]
    schema = record("Row", id="int", born=day, ssn="string", note=["null", "float"], at=address)
    row = {"born": dt.date(2000, 1, 1), "ssn": "secret", "note": None, "at": None}
    rows = [row | {"id": 1}, row | {"id": 2, "born": dt.date(1999, 12, 31)}]
    publish(topic, *keyless(*(avro(registry, topic, schema, each) for each in rows)))
    settings = f"""{registered(registry)}
        select = "id, born AS day, note AS remark, at.zip AS zip"
        where = "born >= DATE '2000-01-01'"
    """
    server = serve(config=topic.source(settings))
    drain(server, topic)
    assert server.types() == {"id": "int32", "day": "date", "remark": "float32", "zip": "int32"}
    assert by_key(server.synced(), value="day") == {1: row["born"]}


def test_a_mirror_may_rename_its_key_and_leave_out_a_column(serve, broker):
    topic = broker.topic()
    types = {
        "id": "int32",
        "ssn": "string",
        "body": "string",
        "day": semantic("int32", "time.Date"),
    }

    def change(op, key, body="big"):
        row = {"id": key, "ssn": "secret", "body": body, "day": 1}
        after, before = (None, row) if op == "d" else (row, None)
        return {"id": key}, envelope(op, after, before, types)

    publish(topic, *(change("c", key) for key in (1, 2, 3)))
    select = 'select = "* EXCLUDE (ssn) RENAME (id AS pk, body AS text, day AS born)"'
    server = serve(config=topic.source(f"{JSON}\n{select}"))
    drain(server, topic)
    publish(topic, change("u", 1, UNCHANGED), change("d", 2), ({"id": 3}, None))
    drain(server, topic)
    assert server.synced().to_pylist() == [{"pk": 1, "text": "big", "born": dt.date(1970, 1, 2)}]
    assert (server.definition()["key"], tables(server)) == (["pk"], ["t"])


def test_a_mirror_has_the_rows_of_which_where_is_true_now(serve, broker):
    topic = broker.topic()

    def change(op, key, v):
        return {"id": key}, envelope(op, {"id": key, "v": v})

    publish(topic, change("c", 0, "out"), *(change("c", key, "in") for key in range(1, 6)))
    server = serve(config=topic.source(f"{JSON}\nwhere = \"v = 'in'\""))
    drain(server, topic)
    assert server.rows() == dict.fromkeys(range(1, 6), "in")
    publish(
        topic,
        change("u", 0, "in"),
        change("u", 1, "out"),
        ({"id": 2}, envelope("d", before={"id": 2, "v": None})),
        ({"id": 3}, None),
        ({"id": 4}, {"id": 4, "v": "flattened, and out"}),
    )
    drain(server, topic)
    assert (server.rows(), tables(server)) == ({0: "in", 5: "in"}, ["t"])


def test_a_value_that_an_update_leaves_out_never_deletes_its_row(serve, broker):
    topic = broker.topic()
    publish(topic, ({"id": 1}, envelope("c", {"id": 1, "v": "big", "n": 1})))
    server = serve(config=topic.source(f"{JSON}\nwhere = \"v LIKE 'b%'\""))
    drain(server, topic)
    publish(topic, ({"id": 1}, envelope("u", {"id": 1, "v": UNCHANGED, "n": 2})))
    drain(server, topic)
    [row] = server.synced().to_pylist()
    assert row["v"] == "big"
    assert row["n"] == 2 or len(letters(server)) == 1


def test_headers_are_kept_in_order_with_repeats_nulls_and_any_bytes(serve, broker):
    topic = broker.topic()
    headers = [("trace", b"\xff\0"), ("größe", b""), ("trace", b"again"), ("null", None)]
    publish(topic, (None, {"id": 1}))
    server = serve(config=topic.source('metadata = ["headers"]'))
    drain(server, topic)
    publish(topic, (None, {"id": 2}), headers=headers)
    drain(server, topic)
    assert server.synced()["kafka_headers"].type == HEADERS
    found = by_key(server.synced(), value="kafka_headers")
    assert found == {1: [], 2: [{"key": key, "value": value} for key, value in headers]}


def test_a_letter_is_replayed_with_its_headers_and_through_the_transforms(serve, broker):
    topic, kept = broker.topic(), [{"key": "trace", "value": b"\xff"}]
    rows = [{"id": 1, "name": "a", "ssn": "secret"}, {"id": 2, "name": "skip"}]
    publish(topic, *keyless(*rows), headers={"trace": b"\xff"})
    server = serve(config=STRICT + topic.source())
    drain(server, topic)
    assert server.synced("t_dead_letters")["headers"].type == HEADERS
    assert [letter["headers"] for letter in letters(server)] == [kept, kept]

    assert server.terminate() == 0
    settings = """
        metadata = ["headers"]
        select = "id, name AS v"
        where = "name <> 'skip'"
    """
    server = serve(config=f"{KEYED}evolve = true\n{topic.source(settings)}")
    assert ok(server.control("replay"))["remaining"] == 0
    assert server.synced().to_pylist() == [{"id": 1, "v": "a", "kafka_headers": kept}]


def test_letters_from_before_there_was_a_headers_column_are_still_replayed(serve, broker):
    topic = broker.topic()
    publish(topic, (None, {"id": 1, "v": "old"}))
    server = serve(config=STRICT + topic.source())
    drain(server, topic)
    ok(server.column("DELETE", "headers", "t_dead_letters"))
    publish(topic, (None, {"id": 2, "v": "new"}), headers={"trace": "a"})
    drain(server, topic)
    assert [each["headers"] for each in letters(server)] == [
        None,
        [{"key": "trace", "value": b"a"}],
    ]
    ok(server.define(columns=columns(v="string")))
    assert ok(server.control("replay"))["replayed"] == 2
    assert server.rows() == {1: "old", 2: "new"}
