"""Kafka sources on slow storage, and across nodes."""

import time

import pytest

from support.records import Family, drain, letters, publish
from support.source_table import APPLY, Database
from support.waiting import eventually


def test_a_table_that_is_always_slow_to_start_is_read_all_the_same(serve, broker, proxy):
    def answer(request):
        if "/slow.lance/" in request.key and "topic-" in request.key and request.command == "GET":
            time.sleep(3.5)
        return request.forward()

    family = Family(broker, "quick", "slow")
    for topic in family.values():
        publish(topic, (None, {"id": 1, "v": "a"}))
    first = serve(config=family.source())
    drain(first, *family.values())
    assert first.terminate() == 0

    proxy.answer = answer
    for topic in family.values():
        publish(topic, (None, {"id": 2, "v": "a"}))
    server = serve(config=family.source(), env=proxy.env)
    eventually(lambda: "`slow`" in (server.source()["last_error"] or ""))
    drain(server, family["quick"])
    eventually(lambda: sorted(server.rows("slow")) == [1, 2], 90)


@pytest.mark.parametrize("truncated_in", [0, 1])
def test_a_truncate_doubles_no_letter_that_another_node_has_written(cluster, broker, truncated_in):
    db, other = Database(broker.topic(partitions=2)), 1 - truncated_in
    cluster.config = f"[tables.t]\nshards = 2\n{db.topic.source(APPLY)}"
    node, _ = cluster.join(2)
    group = eventually(lambda: node.source()["group"])
    eventually(lambda: broker.shares(group) == [1, 1])
    db.write({other: "before"})
    db.truncate(truncated_in)
    db.write({other + 2: "after"})
    db.unsent[other].append((None, b"hopeless"))
    db.write({other + 4: "after"})
    db.mirror(node, other, truncated_in)
    db.write({other + 6: "last"})
    db.mirror(node)
    assert node.rows() == db.rows
    assert [(letter["partition"], letter["offset"]) for letter in letters(node)] == [(other, 2)]
