"""Calls of embedded LanceDB and pylance on the table `t` in a directory.

It runs as a script, so that it can have other releases of both than the tests have. After each
step it prints the answer as a line of JSON, and waits for a line of input.
"""

import json
import sys

import lance
import lancedb
import numpy as np
import pyarrow as pa

SCHEMA = pa.schema(
    {"id": pa.int64(), "v": pa.int64(), "text": pa.string(), "vector": pa.list_(pa.float32(), 8)}
)
NEAR = [0.5] * 8
# Rows with a negative key belong to a concurrent writer, and have no other values.
OURS = "id >= 0"


def dicts(keys, v):
    def row(key):
        # BM25 ranks the keys 1 to 4 in one order, whichever other rows an index has counted.
        words = ["rare"] * key + ["plain"] * (4 - key) if 1 <= key <= 4 else [f"word{v}"] * 4
        vector = np.random.default_rng([key, v]).random(8, dtype=np.float32).tolist()
        return {"id": key, "v": v, "text": " ".join(words), "vector": vector}

    return [row(key) for key in keys]


def arrow(keys, v):
    return pa.Table.from_pylist(dicts(keys, v), SCHEMA)


def ids(rows):
    return rows["id"].to_pylist()


def scored(rows, score):
    return [[row["id"], round(row[score], 4)] for row in rows.to_pylist()]


def scan(table, where=OURS):
    """`add` repeats two keys, and a compaction may change the order of their rows."""
    rows = table.search().where(where).to_arrow()
    return rows.sort_by([("id", "ascending"), ("v", "ascending")]).to_pylist()


def searches(table):
    def nearest():
        return table.search(NEAR).nprobes(99).refine_factor(20)

    hybrid = table.search(query_type="hybrid").vector(NEAR).text("rare").refine_factor(20)
    ordered = table.search().where(OURS).order_by([("v", "desc"), ("id", "asc")])
    return {
        "vector": scored(nearest().to_arrow(), "_distance"),
        "exact": scored(table.search(NEAR).bypass_vector_index().to_arrow(), "_distance"),
        "prefilter": ids(nearest().where("id % 2 = 0").to_arrow()),
        "postfilter": ids(nearest().where("id % 2 = 0", prefilter=False).to_arrow()),
        "text": ids(table.search("rare").to_arrow()),
        "new text": sorted(ids(table.search("word1 word4").limit(999).to_arrow())),
        "hybrid": sorted(scored(hybrid.limit(8).to_arrow(), "_relevance_score")),
        "filter": scan(table, "v >= 1 AND id % 3 = 0"),
        "count": table.count_rows(OURS),
        "order": ids(ordered.limit(30).to_arrow()),
    }


def pylance_reads(dataset):
    nearest = {"column": "vector", "q": NEAR, "k": 5, "nprobes": 99, "refine_factor": 40}
    return {
        "indexes": sorted([i.field_names, i.index_type] for i in dataset.describe_indices()),
        "filter": sorted(ids(dataset.to_table(filter="v >= 1"))),
        "vector": ids(dataset.to_table(nearest=nearest)),
        "text": ids(dataset.to_table(full_text_query="rare")),
    }


def upsert(table, rows):
    builder = table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
    result = builder.execute(rows)
    return [result.num_updated_rows, result.num_inserted_rows]


def optimize(table):
    """Lance leaves it to the caller to repeat a compaction that any other writer has spoiled."""
    for attempts_left in reversed(range(10)):
        try:
            table.checkout_latest()
            table.optimize()
            return
        except Exception as error:
            if not attempts_left or "conflict" not in str(error).lower():
                raise


def steps(directory):
    def table():
        return lancedb.connect(directory).open_table("t")

    first = table().version
    yield "searches", searches(table())
    yield "pylance", pylance_reads(lance.dataset(f"{directory}/t.lance"))
    table().add(dicts(range(2000, 2010), 1))
    table().add(arrow(range(2010, 2020), 1))
    yield "add", scan(table(), "id >= 2000")
    yield "update", table().update("id >= 10 AND id < 30", {"v": 2}).rows_updated
    yield "delete", table().delete("id >= 25 AND id < 40").num_deleted_rows
    yield "merge dicts", upsert(table(), dicts(range(35, 50), 3))
    yield "merge arrow", upsert(table(), arrow(range(2015, 2025), 4))
    yield "searches after writes", searches(table())
    yield "optimize", optimize(table())
    yield "searches after optimize", searches(table())
    yield "pylance after optimize", pylance_reads(lance.dataset(f"{directory}/t.lance"))
    old = table()
    old.checkout(first)
    yield "checkout", searches(old)
    yield "scan", scan(table())


if __name__ == "__main__":
    for step in steps(sys.argv[1]):
        print(json.dumps(step), flush=True)
        input()
