"""Embedding, expiry and purges, whichever node is asked."""

from support.provider import embedded, embeddings_of
from support.server import by_key, columns, ok
from support.traces import SECRET, places, traces
from support.waiting import eventually


def test_rows_are_embedded_expired_and_erased_through_any_node(cluster, provider):
    cluster.config = provider.config()
    nodes = cluster.join(2)
    definition = [*columns(id="int64", v="string", at="date"), embedded()]
    expire = {"column": "at", "after": "30d"}
    nodes[0].create(columns=definition, expire=expire, shards=2, freshness="1h")
    cluster.settle("t")
    texts = {key: f"text {key}" for key in range(30)}
    for key, node in enumerate(nodes):
        node.upsert(texts | {key: SECRET})
        node.sync()
        expected = embeddings_of(texts | {key: SECRET})
        eventually(lambda n=node, e=expected: by_key(n.dataset().to_table(), value="e") == e)
        assert "data" in places(node)
        for reader in nodes:
            assert [row["id"] for row in reader.search(query=SECRET, k=1)] == [key]

        node.write({"id": key, "at": "2001-01-01"}, op="patch")
        del texts[key]
        for reader in nodes:
            assert [row["id"] for row in reader.lookup(range(30))] == list(texts)
        ok(node.call("POST", "tables/t/purge"))
        assert traces(node) == []
        assert node.rows() == texts
    nodes[0].check()
