"""The other ways to upsert. Each runs this file as a child, in the venv that has its library."""

import os
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from harness import numbers_from, timed, upsert, write_posts

# Enough to tell which rows won, and cheap to read.
CHECKED = ["id", "at", "amount"]
COMMITS_TO_COMPACTION = 8


def newest(rows: pa.Table) -> pa.Table:
    """The last row of each key, because a merge refuses a key that comes twice."""
    places = pa.table({"id": rows["id"], "place": np.arange(len(rows))})
    last = places.group_by("id").aggregate([("place", "max")])["place_max"]
    keep: np.ndarray = np.zeros(len(rows), bool)
    keep[last.to_numpy()] = True
    return rows.filter(keep)


def commits(rows: pa.Table, commit_rows: int) -> Iterator[pa.Table]:
    return (rows.slice(first, commit_rows) for first in range(0, len(rows), commit_rows))


class Peer:
    """Opening is not timed, and neither is the import that comes with it."""

    format = "lance"

    def __init__(self, path: Path) -> None:
        raise NotImplementedError

    @classmethod
    def create(cls, path: Path, rows: pa.Table) -> None:
        raise NotImplementedError

    def write(self, rows: pa.Table, commit_rows: int) -> None:
        raise NotImplementedError

    def compact(self) -> None:
        raise NotImplementedError

    def read(self) -> pa.Table:
        raise NotImplementedError


class MergeInsert(Peer):
    def __init__(self, path: Path) -> None:
        import lance

        self.path, self.open, self.dataset = path, lance.dataset, lance.dataset(path)

    def write(self, rows: pa.Table, commit_rows: int) -> None:
        for commit in commits(rows, commit_rows):
            upsert(self.dataset, newest(commit))

    def compact(self) -> None:
        self.dataset.optimize.compact_files()

    def read(self) -> pa.Table:
        return self.open(self.path).to_table(columns=CHECKED)


class ShardWriter(MergeInsert):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.dataset.initialize_mem_wal(unsharded=True)

    def writer(self, tuned: bool, **options: int) -> Any:
        if tuned:
            options |= {"max_wal_flush_interval_ms": 1, "max_wal_buffer_size": 1}
        return self.dataset.mem_wal_writer(str(uuid.uuid4()), durable_write=True, **options)

    def write(self, rows: pa.Table, commit_rows: int) -> None:
        with self.writer(tuned=True, max_memtable_rows=commit_rows) as writer:
            for post in rows.to_batches():
                writer.put(post)
        self.merge(rows.schema)

    def merge(self, schema: pa.Schema) -> None:
        generations = self.path.glob("_mem_wal/*/*_gen_*")
        for generation in sorted(generations, key=lambda each: int(each.name.rsplit("_", 1)[1])):
            upsert(self.dataset, self.open(generation).to_table(columns=schema.names).cast(schema))


class Delta(Peer):
    format = "delta"

    def __init__(self, path: Path) -> None:
        from deltalake import ColumnProperties, DeltaTable, WriterProperties

        self.table = DeltaTable(path)
        # No column repeats its values, so trying a dictionary is wasted work.
        plain = ColumnProperties(dictionary_enabled=False)
        self.properties = WriterProperties(compression="SNAPPY", default_column_properties=plain)

    @classmethod
    def create(cls, path: Path, rows: pa.Table) -> None:
        from deltalake import write_deltalake

        write_deltalake(path, rows)

    def write(self, rows: pa.Table, commit_rows: int) -> None:
        # Under random updates each merge rewrites the whole table, so it pays to have fewer.
        for commit in commits(rows, 2 * commit_rows):
            merge = self.table.merge(
                newest(commit), "s.id = t.id", "s", "t", writer_properties=self.properties
            )
            merge.when_matched_update_all().when_not_matched_insert_all().execute()

    def compact(self) -> None:
        """Each merge has rewritten the files that it changed, so no dead row is left."""

    def read(self) -> pa.Table:
        from deltalake import QueryBuilder

        query = QueryBuilder().register("t", self.table)
        return pa.table(query.execute(f"select {', '.join(CHECKED)} from t").read_all())


class Paimon(Peer):
    format = "paimon"

    def __init__(self, path: Path) -> None:
        self.table = self.catalog(path).get_table("bench.t")
        writer = self.table.new_batch_write_builder().new_write()
        # It falls back to Python without a word, and is then many times slower.
        if type(writer).__name__ != "NativeTableWrite":
            raise SystemExit("pypaimon does not use its native writer")
        writer.close()

    @staticmethod
    def catalog(path: Path) -> Any:
        from pypaimon import CatalogFactory

        return CatalogFactory.create({"warehouse": str(path)})

    @classmethod
    def create(cls, path: Path, rows: pa.Table) -> None:
        from pypaimon import Schema

        options = {"write.native.enabled": "true", "read.native.enabled": "true"}
        options |= {"bucket": str(os.cpu_count()), "file.compression": "snappy"}
        schema = Schema.from_pyarrow_schema(rows.schema, primary_keys=["id"], options=options)
        catalog = cls.catalog(path)
        catalog.create_database("bench", False)
        catalog.create_table("bench.t", schema, False)
        cls(path).write(rows, len(rows))

    def write(self, rows: pa.Table, commit_rows: int) -> None:
        for commit in commits(rows, commit_rows):
            builder = self.table.new_batch_write_builder()
            writer, committer = builder.new_write(), builder.new_commit()
            writer.write_arrow(commit)
            committer.commit(writer.prepare_commit())
            writer.close()
            committer.close()

    def read(self) -> pa.Table:
        builder = self.table.new_read_builder().with_projection(CHECKED)
        return builder.new_read().to_arrow(builder.new_scan().plan().splits())


PEERS: dict[str, type[Peer]] = {
    "Lance ShardWriter": ShardWriter,
    "Lance merge_insert": MergeInsert,
    "delta-rs": Delta,
    "Paimon": Paimon,
}


def spawn(name: str, *arguments: object) -> list[float]:
    own_python = Path(os.environ["MEMWAL_CACHE"]) / "peers" / "bin" / "python"
    python = sys.executable if PEERS[name].format == "lance" else own_python
    return numbers_from(python, __file__, name, *arguments)


def main(name: str, action: str, table: str, file: str, *rest: str) -> None:
    """`create TABLE ROWS`, or `write TABLE POSTS COMMIT_ROWS FOUND`, which prints its seconds.

    `sustain` is like `write`, and compacts after every few commits.
    """
    kind, rows = PEERS[name], pa.ipc.open_stream(pa.OSFile(file)).read_all()
    if kind.format != "lance" and "vector" in rows.column_names:
        # Those formats have no list of a fixed size.
        vectors = rows["vector"].cast(pa.list_(pa.float32()))
        rows = rows.drop_columns("vector").append_column("vector", vectors)
    if action == "create":
        kind.create(Path(table), rows)
        return
    peer, (commit_rows, found) = kind(Path(table)), rest
    # pyarrow imports more at its first use.
    newest(rows.slice(0, 2))
    os.sync()

    def sustain() -> None:
        for part in commits(rows, COMMITS_TO_COMPACTION * int(commit_rows)):
            peer.write(part, int(commit_rows))
            peer.compact()

    seconds = timed(sustain if action == "sustain" else lambda: peer.write(rows, int(commit_rows)))
    print(seconds, seconds + timed(os.sync))
    write_posts(Path(found), peer.read(), len(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
