"""Every kind of change, in random order, agrees with a model."""

import random

import pytest

from support.server import columns, ok
from support.tables import add_ballast

KEYS = 300
BY_FILTER = ["update", "delete where", "replace"]
WIDER = {"int8": "int16", "int16": "int32", "int32": "int64", "int64": "float64"}


class Model:
    """Rows by key. `n` is the sequence, and the other columns come and go."""

    def __init__(self):
        self.rows, self.deleted, self.types = {}, {}, {"a": "int8", "b": "int8"}

    def apply(self, op, row):
        """Returns the name of the reply's count that the row adds to."""
        key, sequence = row["id"], row.get("n")
        stored = self.rows.get(key)
        if op == "backfill" and stored is None:
            return "unknown_count"
        bars = [(stored or {}).get("n"), None if op == "backfill" else self.deleted.get(key)]
        if sequence is not None and any(bar is not None and sequence < bar for bar in bars):
            return "stale"
        if op == "delete":
            self.rows.pop(key, None)
            self.deleted[key] = sequence
        else:
            self.rows[key] = (stored if stored and op != "upsert" else {}) | row
        return "accepted"

    def rename(self, old, new):
        for cells in [self.types, *self.rows.values()]:
            if old in cells:
                value = cells.pop(old)
                cells |= {new: value} if new else {}

    def table(self):
        names = ["id", "n", *self.types]
        return {key: {name: row.get(name) for name in names} for key, row in self.rows.items()}


def write(server, model, chance, op, step):
    def row():
        given = [name for name in model.types if op != "delete" and chance.random() < 0.6]
        cells = {name: chance.choice([None, *range(9)]) for name in given}
        has_sequence = op == "upsert" or chance.random() < 0.7
        sequence = {"n": step + chance.randrange(-15, 15)} if has_sequence else {}
        return {"id": chance.randrange(KEYS)} | sequence | cells

    rows = [row() for _ in range(chance.choice([1, 30, 400]))]
    reply = ok(server.backfill(rows)) if op == "backfill" else server.write(rows, op=op)
    fates = [model.apply(op, row) for row in rows]
    for count in ("accepted", "stale", "unknown_count"):
        assert reply.get(count, 0) == fates.count(count), count


def change_by_filter(server, model, chance, action, step):
    name, bound = chance.choice(list(model.types)), chance.randrange(9)
    where = f"id >= 0 AND {name} <= {bound}"
    found = [key for key, row in model.table().items() if row[name] in range(bound + 1)]
    if action == "update":
        body = {"set": {name: f"8 - {name}"}, "where": where}
        assert ok(server.call("POST", "tables/t/update", json=body)) == {"updated": len(found)}
        for key in found:
            model.rows[key][name] = 8 - model.rows[key][name]
        return
    if action == "replace":
        keys = chance.sample(range(KEYS), 30)
        rows = [{"id": key, "n": step + chance.randrange(-15, 15), name: bound} for key in keys]
        reply, found = server.write(rows, replace=where), set(found) - set(keys)
        assert reply["stale"] == [model.apply("upsert", row) for row in rows].count("stale")
    else:
        reply = ok(server.call("POST", "tables/t/delete", json={"where": where}))
    assert reply["deleted"] == len(found)
    for key in found:
        model.apply("delete", {"id": key})


def change_columns(server, model, chance, action, step):
    name = chance.choice(list(model.types))
    if action == "add" or (action == "drop" and len(model.types) == 1):
        # It often gets the name of a column that was renamed or dropped.
        new = chance.choice([new for new in ("a", "b", f"c{step}") if new not in model.types])
        ok(server.define(columns=columns(**{new: "int8"})))
        model.types[new] = "int8"
    elif action == "widen":
        model.types[name] = WIDER.get(model.types[name], "float64")
        ok(server.column("PATCH", name, type=model.types[name]))
    elif action == "rename":
        ok(server.column("PATCH", name, name=f"r{step}"))
        model.rename(name, f"r{step}")
    else:
        ok(server.column("DELETE", name))
        model.rename(name, None)


@pytest.mark.parametrize(
    ("seed", "stable_row_ids", "has_key_files"),
    [(1, False, False), (2, True, False), (3, False, True)],
)
def test_changes_agree_with_a_model(serve, disk, seed, stable_row_ids, has_key_files):
    memory = "16MiB" if has_key_files else "1GiB"
    server = serve("--gc-grace", "0s", "--memory", memory, env=disk.env)
    server.create(
        columns=columns(id="int64", n="int64", a="int8", b="int8"),
        sequence="n",
        indexes=[{"column": "a", "type": "btree"}, {"column": "b", "type": "bitmap"}],
        stable_row_ids=stable_row_ids,
        freshness="1h",
        retain="0s",
    )
    if has_key_files:
        add_ballast(server, n=0)
    own = "WHERE id >= 0" if has_key_files else ""
    chance, model = random.Random(seed), Model()
    actions = ["upsert", "patch"] * 12 + ["delete"] * 8 + ["backfill"] * 5
    actions += ["add", "widen", "rename", "drop", "reshard", "optimize", "restart", "sync"] * 3
    actions += ["freeze", "flush", *BY_FILTER] * 4
    chance.shuffle(actions)
    # Failing syncs hold rows in frozen MemTables or in generations.
    holds = {"freeze": "_gen_", "flush": "t.lance/_transactions"}
    for step, action in enumerate(actions):
        print(step, action)
        if action not in ("upsert", "patch", "delete", *BY_FILTER):
            disk.set("fail", holds.get(action, "never"))
        if action in ("upsert", "patch", "delete", "backfill"):
            write(server, model, chance, action, step)
        elif action in BY_FILTER:
            change_by_filter(server, model, chance, action, step)
        elif action in ("add", "widen", "rename", "drop"):
            change_columns(server, model, chance, action, step)
        elif action == "reshard":
            ok(server.define(shards=chance.randint(1, 5)))
        elif action == "restart":
            server.crash_and_restart()
        elif action == "optimize":
            server.optimize()
        else:
            server.call("POST", "tables/t/sync")

        expected = model.table()
        assert {row["id"]: row for row in server.sql(f"SELECT * FROM t {own}")} == expected
        assert server.lookup(range(KEYS)) == [expected[key] for key in sorted(expected)]
        for name in model.types:
            found = server.sql(f"SELECT id FROM t WHERE {name} = 3 ORDER BY id")
            assert [row["id"] for row in found] == [
                k for k in sorted(expected) if expected[k][name] == 3
            ]

    disk.set("fail", "never")
    server.sync()
    merged = server.dataset().to_table(filter="id >= 0").to_pylist()
    assert {row["id"]: row for row in merged} == model.table()
    assert server.types() == {"id": "int64", "n": "int64"} | model.types
    server.dataset().validate()
