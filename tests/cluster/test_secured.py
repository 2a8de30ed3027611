"""Nodes with TLS and tokens."""

from support.certificates import Authority
from support.server import error

WRITER, READER = "the-token-of-the-writer", "the-token-of-the-reader"
CONFIG = f"""
    [[tokens]]
    name = "writer"
    token = "{WRITER}"
    rights = ["write"]

    [[tokens]]
    name = "reader"
    token = "{READER}"
    rights = ["read"]
"""


def test_a_write_is_forwarded_and_read_over_tls(cluster, tmp_path):
    cluster.config = CONFIG
    nodes = cluster.join(2, token="the-token-of-the-admin", tls=Authority(tmp_path).issue())
    assert all(node.url.startswith("https://") for node in nodes)
    nodes[0].create(shards=2, freshness="1h")
    cluster.settle("t")
    # The keys reach both shards, and each node owns one.
    for node, value in zip(nodes, "ab", strict=True):
        rows = [{"id": key, "v": value} for key in range(30)]
        node.holding(WRITER).write(rows)
        error(node.holding(READER).post({"id": 1, "v": "refused"}), 403)
        error(node.holding(None).post({"id": 1, "v": "refused"}), 401)
        for other in nodes:
            assert other.holding(READER).sql("SELECT * FROM t ORDER BY id") == rows
    assert all(node.status()["memtable_rows"] > 0 for node in nodes)
    assert nodes[1].rows() == dict.fromkeys(range(30), "b")
