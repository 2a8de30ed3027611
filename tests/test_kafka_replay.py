"""A replayed dead letter takes its place in the order of its key's records."""

import pytest

from support.server import columns, ok

STRICT = """
    [tables.t]
    key = ["id"]
    shards = 2
    evolve = false
    columns = [{name = "id", type = "int64"}, {name = "v", type = "string"}]
"""


def good(key, text):
    return {"id": key, "v": text}


def bad(key, text):
    return good(key, text) | {"extra": "x"}


def replay_twice(server):
    """Gives the rows, which a second replay must leave as they are."""
    ok(server.define(columns=columns(extra="string")))
    ok(server.control("replay"))
    rows = server.rows()
    ok(server.control("replay"))
    assert server.rows() == rows
    return rows


@pytest.mark.parametrize("between", ["nothing", "a batch", "a crash", "a merge and a restart"])
def test_a_letter_never_overrides_a_later_record_of_its_key(serve, broker, between):
    topic = broker.topic()
    earlier = [good(3, "earlier"), *(bad(key, "letter") for key in range(1, 7))]
    topic.send(earlier, keys="3123456")
    if between != "nothing":
        server = serve(config=STRICT + topic.source())
        server.drained(7)
    later = [good(1, "later"), None, bad(4, "later letter"), good(5, "later"), bad(5, "last")]
    topic.send(later, keys="12455")
    if between == "nothing":
        server = serve(config=STRICT + topic.source())
    server.drained(12)
    if between == "a crash":
        server.crash_and_restart()
    if between == "a merge and a restart":
        server.sync()
        assert server.terminate() == 0
        server.start()
    wanted = {1: "later", 3: "letter", 4: "later letter", 5: "last", 6: "letter"}
    assert replay_twice(server) == wanted


def test_a_later_record_counts_also_if_only_its_value_names_the_key(serve, broker):
    topic = broker.topic()
    topic.send([bad(1, "letter"), bad(2, "letter"), good(1, "later")])
    server = serve(config=STRICT + topic.source())
    server.drained(3)
    assert replay_twice(server) == {1: "later", 2: "letter"}


def test_a_letter_never_overrides_a_later_one_that_was_replayed_first(serve, broker):
    topic = broker.topic()
    topic.send([bad(1, "first"), good(1, "second") | {"other": "x"}])
    server = serve(config=STRICT + topic.source())
    server.drained(2)
    ok(server.define(columns=columns(other="string")))
    assert ok(server.control("replay"))["replayed"] == 1
    assert replay_twice(server) == {1: "second"}


def test_a_later_record_with_a_lower_sequence_supersedes_no_letter(serve, broker):
    topic = broker.topic()
    topic.send([bad(1, "newest") | {"n": 10}, good(1, "late") | {"n": 5}])
    topic.send([bad(2, "older") | {"n": 5}, good(2, "newer") | {"n": 10}])
    sequenced = STRICT.replace('"string"}]', '"string"}, {name = "n", type = "int64"}]')
    server = serve(config=f'{sequenced}sequence = "n"\n{topic.source()}')
    server.drained(4)
    assert replay_twice(server) == {1: "newest", 2: "newer"}


def test_a_later_record_counts_also_if_another_source_has_read_it(serve, broker):
    ours, other = broker.topic(), broker.topic()
    other.send([good(4, "earlier")], timestamp=1000)
    ours.send([bad(key, "letter") for key in range(1, 5)], timestamp=2000)
    other.send([good(1, "later"), None, bad(3, "later letter")], keys="123", timestamp=3000)
    server = serve(config=STRICT + ours.source() + other.source())
    server.drained(8)
    ok(server.define(columns=columns(extra="string")))
    counts = ok(server.call("POST", f"sources/{ours.name}/replay"))
    assert (counts["replayed"], counts["superseded"]) == (2, 2)
    assert server.rows() == {1: "later", 3: "letter", 4: "letter"}
    ok(server.call("POST", f"sources/{other.name}/replay"))
    assert server.rows() == {1: "later", 3: "later letter", 4: "letter"}


def test_a_later_record_that_its_source_has_skipped_supersedes_no_letter(serve, broker):
    ours, other = broker.topic(), broker.topic()
    ours.send([bad(1, "letter")], timestamp=2000)
    other.send([good(1, "skipped")], timestamp=3000)
    server = serve(config=STRICT + ours.source() + other.source('start = "latest"'))
    server.drained(2)
    other.send([good(2, "read")])
    server.drained(3)
    ok(server.define(columns=columns(extra="string")))
    counts = ok(server.call("POST", f"sources/{ours.name}/replay"))
    assert (counts["superseded"], counts["remaining"]) == (0, 1)
    assert "may not be applied" in counts["reason"]
