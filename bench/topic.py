"""Draining a JSON topic until merged, beside a Python consumer and a loop that only decodes."""

import contextlib
import io
import os
import socket
import subprocess
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import lance
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from confluent_kafka import Consumer, Producer
from confluent_kafka.admin import AdminClient, NewTopic

import data
import workload
from harness import BINARIES, native, process_figure, timed, upsert
from peers import newest
from trial import Trial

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


def new_topic(brokers: str) -> Producer:
    config = {"bootstrap.servers": brokers, "log_level": 0}
    admin = AdminClient(config)
    admin.create_topics([NewTopic(TOPIC, 8)], request_timeout=120)[TOPIC].result()
    return Producer(config | {"enable.idempotence": True, "linger.ms": 50})


def new_consumer(brokers: str) -> Consumer:
    settings = {"auto.offset.reset": "earliest", "enable.auto.commit": False}
    settings |= {"bootstrap.servers": brokers, "group.id": str(uuid.uuid4())}
    consumer = Consumer(settings | {"fetch.queue.backoff.ms": 10})
    consumer.subscribe([TOPIC])
    return consumer


def produce(brokers: str, rows: pa.Table) -> None:
    producer = new_topic(brokers)
    for batch in rows.to_batches(50_000):
        keys, amounts = (batch[name].cast(pa.string()) for name in ("id", "amount"))
        times = pc.strftime(batch["at"].cast(pa.timestamp("us")), "%Y-%m-%dT%H:%M:%S+00:00")
        pieces = ['{"id":', keys, ',"at":"', times, '","user":"', batch["user"], '","amount":']
        pieces += [amounts, ',"payload":"', batch["payload"], '"}']
        values = pc.binary_join_element_wise(*pieces, "")
        for key, value in zip(keys.to_pylist(), values.to_pylist(), strict=True):
            producer.produce(TOPIC, value, key)
        producer.flush()


def python_consumer(brokers: str, path: Path, case: data.Case) -> None:
    """Parses with Arrow rather than row by row, and keeps the last record of each key."""
    consumer = new_consumer(brokers)
    dataset, left, held = lance.dataset(path), len(case.changes), []
    parsing = pyarrow.json.ParseOptions(explicit_schema=workload.SCHEMA)
    while left:
        messages = consumer.consume(min(10_000, left), timeout=60)
        lines = io.BytesIO(b"\n".join(message.value() for message in messages))
        held.append(pyarrow.json.read_json(lines, parse_options=parsing).cast(workload.SCHEMA))
        left -= len(messages)
        if not left or sum(map(len, held)) >= case.commit_rows:
            upsert(dataset, newest(pa.concat_tables(held)))
            consumer.commit()
            held.clear()
    consumer.close()


def drain(trial: Trial, name: str, place: Path, brokers: str, records: int, more: str = "") -> None:
    """Times memwal from its start to its exit. `more` are settings of its source."""
    config, log = place / "memwal.toml", place.with_suffix(".log")
    source = f'[[kafka]]\nbrokers = "{brokers}"\ntopic = "{TOPIC}"\ntable = "t"\n{more}'
    config.write_text(f'listen = "127.0.0.1:0"\n[tables.t]\nkey = ["id"]\n{source}')
    command = [str(BINARIES / "memwal"), "serve", f"--data={place}", f"--config={config}"]
    peak_kib, started = 0, time.perf_counter()
    with (
        log.open("w") as output,
        subprocess.Popen([*command, "--until-caught-up"], stderr=output) as process,
    ):
        while process.poll() is None:
            peak_kib = max(peak_kib, process_figure(process.pid, "status", "VmHWM"))
            time.sleep(0.01)
    if process.returncode:
        raise SystemExit(log.read_text())
    trial.add(name, records / (time.perf_counter() - started), "rows/s")
    trial.add(f"{name}, peak memory", peak_kib * 1024 / 1e6, "MB")


def run(trial: Trial) -> None:
    case = data.events(trial.directory)
    records = len(case.changes)

    def memwal(name: str, place: Path) -> None:
        path = case.start.copy(place)
        drain(trial, name, place, brokers, records)
        case.check_lance(path, in_order=True)

    def python(name: str, place: Path) -> None:
        path = case.start.copy(place)
        seconds = timed(lambda: python_consumer(brokers, path, case))
        trial.add_peer(name, records, seconds, seconds + timed(os.sync))
        case.check_lance(path, in_order=True)

    def decoding(name: str, _: Path) -> None:
        seconds = native("count", brokers, TOPIC, uuid.uuid4(), records, "--decode")
        trial.add(name, records / seconds, "rows/s")

    with broker(trial.directory / f"kafka-{uuid.uuid4()}") as brokers:
        produce(brokers, case.changes)
        native("count", brokers, TOPIC, uuid.uuid4(), records)  # Warms the broker.
        trial.alternate({"memwal": memwal, "Python consumer": python, "decoding loop": decoding})
