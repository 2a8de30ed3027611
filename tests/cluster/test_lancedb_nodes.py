"""One LanceDB table, through two nodes."""

import lancedb


def test_each_node_deletes_and_merges_whichever_owns_the_shard(cluster):
    nodes = cluster.join(2)
    for name, ordered in (("t", nodes), ("u", nodes[::-1])):
        first, second = (
            lancedb.connect("db://memwal", api_key="unused", host_override=node.url)
            for node in ordered
        )
        one = first.create_table(name, [{"id": key, "v": "a"} for key in range(4)])
        other = second.open_table(name)
        assert other.delete("id = 0").num_deleted_rows == 1
        merge = one.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
        assert merge.execute([{"id": 1, "v": "b"}, {"id": 4, "v": "b"}]).num_updated_rows == 1
        assert other.delete("id = 2").num_deleted_rows == 1
        ordered[1].upsert({3: "c"}, name)
        assert one.count_rows() == other.count_rows() == 3
        assert nodes[0].rows(name) == {1: "b", 3: "c", 4: "b"}
