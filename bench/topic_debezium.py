"""Draining PostgreSQL's changes until merged, as Debezium and Connect send them by default."""

import io
from collections.abc import Iterator
from random import Random
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

import data
import mirror
import workload
from peers import newest
from trial import Trial, scaled

ROWS = scaled(600_000)
SHARES = {"c": 4, "u": 5, "d": 1}
PAYLOAD = b',"payload":'
# What the consumers take from an event.
ROW = pa.struct([("id", "int64"), ("at", "string"), *list(workload.SCHEMA)[2:]])
EVENT = pa.schema([("before", pa.struct({"id": pa.int64()})), ("after", ROW), ("op", "string")])

Json = dict[str, Any]


def field(kind: str, optional: bool = False, **more: object) -> Json:
    return {"type": kind, "optional": optional} | more


def struct(fields: dict[str, Json], name: str, optional: bool = False) -> Json:
    named = [kind | {"field": member} for member, kind in fields.items()]
    return {"type": "struct", "fields": named, "optional": optional, "name": name}


def value_schema() -> Json:
    text, number, maybe_number = field("string"), field("int64"), field("int64", True)
    zoned = field("string", name="io.debezium.time.ZonedTimestamp", version=1)
    columns = {"id": number, "at": zoned, "user": text, "amount": field("double"), "payload": text}
    row = struct(columns, "shop.public.events.Value", True)
    phases = "true,first,first_in_data_collection,last_in_data_collection,last,false,incremental"
    snapshot = field("string", True, name="io.debezium.data.Enum", version=1)
    snapshot |= {"parameters": {"allowed": phases}, "default": "false"}
    source = {"version": text, "connector": text, "name": text, "ts_ms": number}
    source |= {"snapshot": snapshot, "db": text, "sequence": field("string", True)}
    source |= {"ts_us": maybe_number, "ts_ns": maybe_number, "schema": text, "table": text}
    source |= dict.fromkeys(["txId", "lsn", "xmin"], maybe_number)
    block = {"id": text, "total_order": number, "data_collection_order": number}
    envelope = {"before": row, "after": row}
    envelope["source"] = struct(source, "io.debezium.connector.postgresql.Source")
    envelope["transaction"] = struct(block, "event.block", True) | {"version": 1}
    envelope |= {"op": text} | dict.fromkeys(["ts_ms", "ts_us", "ts_ns"], maybe_number)
    return struct(envelope, "shop.public.events.Envelope") | {"version": 2}


def history(count: int) -> tuple[list[str], list[int]]:
    """The operations and their keys. Updates and deletes choose among the rows that exist."""
    random, alive, keys = Random(0), list(range(count)), []
    ops = random.choices(list(SHARES), list(SHARES.values()), k=count)
    for step, op in enumerate(ops):
        if op == "c":
            alive.append(count + step)
        else:
            chosen = random.randrange(len(alive))
            alive[chosen], alive[-1] = alive[-1], alive[chosen]
        keys.append(alive.pop() if op == "d" else alive[-1])
    return ops, keys


def event(step: int, op: str, row: Json) -> Json:
    """Under the default replica identity, only a delete has `before`: its key, and fillers."""
    micros, lsn = workload.FIRST_MICROSECOND + step * 1000, 30_000_000 + step * 232
    times = {"ts_ms": micros // 1000, "ts_us": micros, "ts_ns": micros * 1000}
    source: Json = {"version": "3.7.1.Final", "connector": "postgresql", "name": "shop"}
    source |= {"snapshot": "false", "db": "shop", "sequence": f'["{lsn - 48}","{lsn}"]'} | times
    source |= {"schema": "public", "table": "events", "txId": 800 + step, "lsn": lsn, "xmin": None}
    fillers = {"at": "1970-01-01T00:00:00.000000Z", "user": "", "amount": 0.0, "payload": ""}
    before, after = (row | fillers, None) if op == "d" else (None, row)
    rows = {"before": before, "after": after}
    return rows | {"source": source, "transaction": None, "op": op} | times


def records(ops: list[str], rows: pa.Table) -> Iterator[tuple[bytes, bytes | None]]:
    key_schema = struct({"id": field("int64")}, "shop.public.events.Key")
    key_start, value_start = (
        b'{"schema":' + orjson.dumps(schema) + PAYLOAD for schema in (key_schema, value_schema())
    )
    times = pc.strftime(rows["at"].cast(pa.timestamp("us")), "%Y-%m-%dT%H:%M:%SZ")
    batches = rows.set_column(1, "at", times).to_batches(50_000)
    for step, row in enumerate(row for batch in batches for row in batch.to_pylist()):
        key = key_start + b'{"id":%d}}' % row["id"]
        yield key, value_start + orjson.dumps(event(step, ops[step], row)) + b"}"
        if ops[step] == "d":
            yield key, None


def payloads(values: list[bytes]) -> list[bytes]:
    """The schema is most of a record. Only where it differs from the first is its end sought."""
    schema = values[0][: values[0].index(PAYLOAD) + len(PAYLOAD)]
    start = len(schema)
    return [
        value[start if value.startswith(schema) else value.index(PAYLOAD) + len(PAYLOAD) : -1]
        for value in values
    ]


def changes_of(events: pa.Table) -> pa.Table:
    rows = pa.Table.from_struct_array(events["after"])
    keys = pc.coalesce(rows["id"], pc.struct_field(events["before"], "id"))
    return rows.set_column(0, "id", keys).append_column("deleted", pc.equal(events["op"], "d"))


def with_orjson(values: list[bytes]) -> pa.Table:
    events = list(map(orjson.loads, payloads(values)))
    return changes_of(pa.Table.from_struct_array(pa.array(events, pa.struct(EVENT))))


def with_arrow(values: list[bytes]) -> pa.Table:
    parsing = pyarrow.json.ParseOptions(explicit_schema=EVENT, unexpected_field_behavior="ignore")
    lines = io.BytesIO(b"\n".join(payloads(values)))
    return changes_of(pyarrow.json.read_json(lines, parse_options=parsing))


def run(trial: Trial) -> None:
    start = data.Start(trial.directory, workload.rows, ROWS)
    ops, keys = history(ROWS)
    changes = data.numbered(workload.rows(np.array(keys), np.random.default_rng(1)), ROWS)
    gone = pa.array([key for op, key in zip(ops, keys, strict=True) if op == "d"], pa.int64())
    wanted = newest(pa.concat_tables([start.rows, changes])).filter(~pc.field("id").isin(gone))
    decoders = {"Python, orjson": with_orjson, "Python, Arrow": with_arrow}
    mirror.race(trial, start, records(ops, changes), wanted, 'format = "debezium-json"', decoders)
