"""A race to mirror a topic into a Lance table, between memwal and tuned Python consumers."""

import gc
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lance
import pyarrow as pa
import pyarrow.compute as pc
from confluent_kafka import Consumer, TopicPartition

import topic
from data import Start
from harness import native, timed, upsert
from peers import newest
from trial import Trial, scaled

BATCH_RECORDS, COMMIT_RECORDS = 10_000, scaled(500_000)
POLLING = "polling alone"

# Makes rows of the values of a batch. If they have the column `deleted`, it marks the deletes.
Decoder = Callable[[list[bytes]], pa.Table]


def produce(brokers: str, records: Iterable[tuple[bytes, bytes | None]]) -> int:
    producer, count = topic.new_topic(brokers), 0
    for count, (key, value) in enumerate(records, 1):
        producer.produce(topic.TOPIC, value, key)
        if count % 50_000 == 0:
            producer.flush()
    producer.flush()
    return count


def batches(consumer: Consumer, records: int) -> Iterator[tuple[list[bytes], int]]:
    """The values of each batch, without tombstones, and how many records are left after it."""
    while records:
        messages = consumer.consume(min(BATCH_RECORDS, records), timeout=60)
        if not messages:
            raise SystemExit(f"{records} records of the topic did not come")
        records -= len(messages)
        yield [value for message in messages if (value := message.value())], records


def python_consumer(brokers: str, path: Path, records: int, decode: Decoder) -> None:
    """Lance releases the interpreter's lock, so a commit runs beside the next batches."""
    consumer, dataset = topic.new_consumer(brokers), lance.dataset(path)

    def commit(changes: pa.Table, offsets: list[TopicPartition]) -> None:
        rows = newest(changes)
        if "deleted" in rows.column_names:
            gone = rows.filter(rows["deleted"]).select(["id"])
            dataset.merge_insert("id").when_matched_delete().execute(gone)
            rows = rows.filter(pc.invert(rows["deleted"])).drop_columns("deleted")
        upsert(dataset, rows.cast(dataset.schema))
        consumer.commit(offsets=offsets)

    held, commits = [], []
    gc.disable()
    with ThreadPoolExecutor(1) as writer:
        for values, left in batches(consumer, records):
            if values:
                held.append(decode(values))
            if held and (not left or sum(map(len, held)) >= COMMIT_RECORDS):
                offsets = consumer.position(consumer.assignment())
                commits.append(writer.submit(commit, pa.concat_tables(held), offsets))
                held.clear()
    gc.enable()
    for each in commits:
        each.result()
    consumer.close()


def race(
    trial: Trial,
    start: Start,
    records: Iterable[tuple[bytes, bytes | None]],
    wanted: pa.Table,
    settings: str,
    decoders: Mapping[str, Decoder],
) -> None:
    """Each contestant's table must end with the `wanted` rows. `settings` are those of memwal."""
    wanted = wanted.sort_by("id")

    def check(name: str, path: Path) -> None:
        if not lance.dataset(path).to_table().sort_by("id").equals(wanted):
            raise SystemExit(f"the table of {name} is not what the topic describes")

    def memwal(name: str, place: Path) -> None:
        path = start.copy(place)
        topic.drain(trial, name, place, brokers, count, settings)
        check(name, path)

    def python(name: str, place: Path) -> None:
        path = start.copy(place)
        seconds = timed(lambda: python_consumer(brokers, path, count, decoders[name]))
        trial.add_peer(name, count, seconds, seconds + timed(os.sync))
        check(name, path)

    def polling(name: str, _: Path) -> None:
        seconds = native("count", brokers, topic.TOPIC, uuid.uuid4(), count)
        trial.add(name, count / seconds, "rows/s")

    with topic.broker(trial.directory / f"kafka-{uuid.uuid4()}") as brokers:
        count = produce(brokers, records)
        warming = topic.new_consumer(brokers)
        for _ in batches(warming, count):
            pass
        warming.close()
        trial.alternate({"memwal": memwal, POLLING: polling} | dict.fromkeys(decoders, python))
