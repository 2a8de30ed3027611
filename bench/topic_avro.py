"""Draining an Avro topic until merged."""

import contextlib
import io
import json
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fastavro
import polars
import pyarrow as pa

import data
import mirror
import workload
from peers import newest
from trial import Trial, scaled

ROWS = scaled(1_500_000)
PREFIX = b"\0\0\0\0\1"
# The consumers read the time as a number, which spares them a `datetime` for each.
PLAIN = pa.schema([("id", "int64"), ("at", "int64"), *list(workload.SCHEMA)[2:]])


def schema(time: object) -> dict[str, object]:
    types = {"id": "long", "at": time, "user": "string", "amount": "double", "payload": "string"}
    fields = [{"name": name, "type": kind} for name, kind in types.items()]
    return {"type": "record", "name": "Event", "fields": fields}


REGISTERED = schema({"type": "long", "logicalType": "timestamp-micros"})
ROW = fastavro.parse_schema(schema("long"))
ROW_LIST = fastavro.parse_schema({"type": "array", "items": schema("long")})


class Registry(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"schema": json.dumps(REGISTERED)}).encode())

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def registry() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def encoded(kind: object, value: object) -> bytes:
    output = io.BytesIO()
    fastavro.schemaless_writer(output, kind, value)
    return output.getvalue()


def records(rows: pa.Table) -> Iterator[tuple[bytes, bytes]]:
    for batch in rows.cast(PLAIN).to_batches(50_000):
        for row in batch.to_pylist():
            yield b"%d" % row["id"], PREFIX + encoded(ROW, row)


def bodies(values: list[bytes]) -> bytes:
    return b"".join([value[5:] for value in values])


def with_fastavro(values: list[bytes]) -> pa.Table:
    """Records end to end, between their count and a zero, are an Avro array."""
    array = io.BytesIO(encoded("long", len(values)) + bodies(values) + b"\0")
    rows = fastavro.schemaless_reader(array, ROW_LIST)
    return pa.Table.from_struct_array(pa.array(rows, pa.struct(PLAIN)))


def with_polars(values: list[bytes]) -> pa.Table:
    """They are also the one block of an Avro file."""
    file, marker = io.BytesIO(), bytes(range(16))
    fastavro.writer(file, ROW, [], sync_marker=marker)
    file.write(encoded("long", len(values)) + encoded("bytes", bodies(values)) + marker)
    file.seek(0)
    return polars.read_avro(file).to_arrow()


def run(trial: Trial) -> None:
    start = data.Start(trial.directory, workload.rows, ROWS)
    changes = data.Case(start, data.half_new(start, ROWS), ROWS, ROWS).changes
    wanted = newest(pa.concat_tables([start.rows, changes]))
    decoders = {"Python, fastavro": with_fastavro, "Python, Polars": with_polars}
    with registry() as url:
        settings = f'format = "avro"\nschema_registry = "{url}"'
        mirror.race(trial, start, records(changes), wanted, settings, decoders)
