"""A table with all four index types, and checks of it through pylance."""

import re

import numpy as np
import pyarrow as pa

from support.server import columns

INDEXES = [
    {"column": "v", "type": "btree"},
    {"column": "color", "type": "bitmap"},
    {"column": "text", "type": "fts"},
    {"column": "vector", "type": "vector", "metric": "l2"},
]
COLUMNS = columns(id="int64", v="int64", color="string", text="string", vector="vector(8)")


def vector_of(key, value):
    return np.random.default_rng([key, value]).random(8, dtype=np.float32)


def indexed_rows(values):
    """Every column follows from the key and its value, so a stale index entry shows."""
    vectors = np.concatenate([vector_of(*pair) for pair in values.items()])
    return pa.table(
        {
            "id": list(values),
            "v": list(values.values()),
            "color": [f"c{value % 3}" for value in values.values()],
            "text": [f"common word{value % 5}" for value in values.values()],
            "vector": pa.FixedSizeListArray.from_arrays(vectors, 8),
        }
    )


def check_indexes(dataset, model):
    """Queries through each index give what the model says."""

    def ids(plan_step, **query):
        scanner = dataset.scanner(columns=["id"], **query)
        assert re.search(plan_step, scanner.explain_plan())
        return sorted(scanner.to_table()["id"].to_pylist())

    def expected(condition):
        return sorted(key for key, value in model.items() if condition(value))

    for wanted in range(3):
        assert ids("ScalarIndex", filter=f"v <= {wanted * 4}") == expected(
            lambda v, w=wanted: v <= w * 4
        )
        assert ids("ScalarIndex", filter=f"color = 'c{wanted}'") == expected(
            lambda v, w=wanted: v % 3 == w
        )
        assert ids("Match", full_text_query=f"word{wanted}") == expected(
            lambda v, w=wanted: v % 5 == w
        )
    for key in list(model)[:: len(model) // 10]:
        nearest = {"column": "vector", "q": vector_of(key, model[key]), "k": 1, "nprobes": 99}
        assert ids("ANN", nearest=nearest | {"refine_factor": 10}) == [key]
    dataset.validate()


def stray_files(dataset, path):
    """What is in the base table's directories although the version `dataset` does not name it."""
    fragments = [fragment.metadata for fragment in dataset.get_fragments()]
    needed = {file.path for fragment in fragments for file in fragment.files}
    needed |= {f.deletion_file.path(f.id).split("/")[-1] for f in fragments if f.deletion_file}
    needed |= {segment.uuid for index in dataset.describe_indices() for segment in index.segments}
    directories = ["data", "_deletions", "_indices", "_memwal_claims"]
    found = [file for directory in directories for file in path.glob(f"{directory}/*")]
    # The latest version has one manifest and one transaction.
    for pattern in ("_versions/*.manifest*", "_transactions/*"):
        found += sorted(path.glob(pattern))[1:]
    return [str(file.relative_to(path)) for file in found if file.name not in needed]


def mem_wal_traces(dataset):
    """Which of the two things that make LanceDB treat a table differently it has."""
    marks = [key for field in dataset.schema for key in field.metadata or {}]
    found = {
        "index": dataset.mem_wal_index_details() is not None,
        "marker": any(key.startswith(b"lance-schema:unenforced-primary-key") for key in marks),
    }
    return {name for name, is_there in found.items() if is_there}


def add_ballast(server, **cells):
    """Adds rows with negative keys and these cells: too many for a key index in 16 MiB."""
    same = {name: [value] * 50_000 for name, value in cells.items()}
    for first in range(-250_000, 0, 50_000):
        server.write(pa.table({"id": range(first, first + 50_000)} | same))
    server.optimize()
    assert list(server.path().glob("_memwal_keys/*"))
