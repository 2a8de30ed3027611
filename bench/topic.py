"""Draining a JSON topic until merged, beside a Python consumer and a loop that only counts."""

import contextlib
import io
import json
import socket
import subprocess
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa
import pyarrow.json
from confluent_kafka import Consumer, Producer
from confluent_kafka.admin import AdminClient, NewTopic

import workload
from harness import BINARIES, compare, copy_table, native, process_figure, timed, upsert

EXISTING = RECORDS = 2_000_000
TOPIC = "events"


@contextlib.contextmanager
def broker(directory: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = [str(each.getsockname()[1]) for each in (a, b)]
    script = str(Path(__file__).parents[1] / "scripts" / "kafka")
    subprocess.run([script, "--install"], check=True)
    with subprocess.Popen(
        [script, str(directory), *ports], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            yield f"127.0.0.1:{ports[0]}"
        finally:
            process.terminate()


def produce(brokers: str, rows: pa.Table) -> None:
    config = {"bootstrap.servers": brokers, "log_level": 0}
    admin = AdminClient(config)
    admin.create_topics([NewTopic(TOPIC, 8)], request_timeout=120)[TOPIC].result()
    producer = Producer(config | {"enable.idempotence": True, "linger.ms": 50})
    for batch in rows.to_batches(50_000):
        for row in batch.to_pylist():
            value = json.dumps(row | {"at": row["at"].isoformat()}, separators=(",", ":"))
            producer.produce(TOPIC, value, str(row["id"]))
        producer.flush()


def python_consumer(brokers: str, path: Path) -> None:
    """Parses with Arrow rather than row by row, and keeps the last record of each key."""
    settings = {"auto.offset.reset": "earliest", "enable.auto.commit": False}
    settings |= {"bootstrap.servers": brokers, "group.id": str(uuid.uuid4())}
    consumer = Consumer(settings | {"fetch.queue.backoff.ms": 10})
    consumer.subscribe([TOPIC])
    dataset, seen = lance.dataset(path), 0
    parsing = pyarrow.json.ParseOptions(explicit_schema=workload.SCHEMA)
    while seen < RECORDS:
        messages = consumer.consume(10_000, timeout=60)
        lines = io.BytesIO(b"\n".join(message.value() for message in messages))
        rows = pyarrow.json.read_json(lines, parse_options=parsing).cast(workload.SCHEMA)
        _, from_end = np.unique(rows["id"].to_numpy()[::-1], return_index=True)
        upsert(dataset, rows.take(len(rows) - 1 - from_end))
        consumer.commit()
        seen += len(messages)
    consumer.close()


def run(directory: Path) -> None:
    workload.write_table(directory / "start", EXISTING)
    changes = workload.changes(EXISTING, RECORDS, np.random.default_rng(1))
    peaks_kib: list[int] = []

    def memwal(place: Path) -> float:
        path, config = copy_table(directory / "start", place), place / "memwal.toml"
        source = f'[[kafka]]\nbrokers = "{brokers}"\ntopic = "{TOPIC}"\ntable = "t"'
        config.write_text(f'listen = "127.0.0.1:0"\n[tables.t]\nkey = ["id"]\n{source}')
        command: list[str | Path] = [
            BINARIES / "memwal",
            "serve",
            "--data",
            place,
            "--config",
            config,
        ]
        started = time.perf_counter()
        with subprocess.Popen(
            [*command, "--until-caught-up"], stderr=subprocess.DEVNULL
        ) as process:
            while process.poll() is None:
                peaks_kib.append(process_figure(process.pid, "status", "VmHWM"))
                time.sleep(0.01)
        seconds = time.perf_counter() - started
        workload.check(path, EXISTING, changes)
        return seconds

    def python(place: Path) -> float:
        path = copy_table(directory / "start", place)
        seconds = timed(lambda: python_consumer(brokers, path))
        workload.check(path, EXISTING, changes)
        return seconds

    def counting(_: Path) -> float:
        return native("count", brokers, TOPIC, uuid.uuid4(), RECORDS)

    with broker(directory / "kafka") as brokers:
        produce(brokers, changes)
        counting(directory)  # Warms the broker.
        contestants = {"memwal": memwal, "python": python, "counting": counting}
        seconds = compare(directory, contestants, RECORDS, rounds=3)
    print(f"  memwal is {seconds['python'] / seconds['memwal']:.1f} times Python (target: 5)")
    print(f"  memwal is {seconds['counting'] / seconds['memwal']:.2f} times the counting loop")
    print(f"  peak memory: {max(peaks_kib) / 1024:.0f} MiB (target: under 1024)")
