"""Sends a few orders to a Kafka topic, and prints what memwal has made of them."""

import argparse
import json
import os
import sys
import time

import requests
from confluent_kafka import KafkaError, KafkaException, Message, Producer
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

TOPIC = "orders"
RECORDS = [
    (1, {"total": 9.5, "status": "new"}),
    (2, {"total": 120, "status": "new"}),
    (3, {"total": 42.25, "status": "new"}),
    (1, {"total": 9.5, "status": "shipped", "carrier": "post"}),
    (2, None),
    (4, {"total": "plenty", "status": "new"}),
]
QUERIES = [
    "SELECT id, total, status, carrier FROM orders ORDER BY id",
    "SELECT DISTINCT reason FROM orders_dead_letters",
]


def create_topic(brokers: str) -> None:
    admin = AdminClient({"bootstrap.servers": brokers})
    try:
        admin.create_topics([NewTopic(TOPIC, 2)], request_timeout=30)[TOPIC].result()
    except KafkaException as error:
        if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
            sys.exit(f"Cannot create the topic on {brokers}: {error}")


def produce(brokers: str) -> dict[int | None, int]:
    """Returns the offset of the last record in each partition."""
    last: dict[int | None, int] = {}

    def delivered(error: KafkaError | None, message: Message) -> None:
        if error:
            sys.exit(f"Kafka refused a record: {error}")
        last[message.partition()] = message.offset() or 0

    producer = Producer({"bootstrap.servers": brokers, "enable.idempotence": True})
    for key, order in RECORDS:
        value = None if order is None else json.dumps(order)
        producer.produce(TOPIC, value, json.dumps({"id": key}), on_delivery=delivered)
    producer.flush()
    return last


def await_offsets(http: requests.Session, url: str, last: dict[int | None, int]) -> None:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        answer = http.get(f"{url}/api/v1/sources", timeout=30)
        answer.raise_for_status()
        sources = [each for each in answer.json()["sources"] if each["name"] == TOPIC]
        read = {p["partition"]: p["offset"] or 0 for each in sources for p in each["partitions"]}
        if all(read.get(partition, 0) > offset for partition, offset in last.items()):
            return
        time.sleep(0.2)
    sys.exit("memwal has not read the records. `memwal status` shows its sources.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brokers", default=os.getenv("KAFKA_BROKERS", "127.0.0.1:9092"))
    parser.add_argument("--url", default="http://127.0.0.1:8470", help="memwal's address")
    options = parser.parse_args()
    http = requests.Session()
    if token := os.getenv("MEMWAL_TOKEN"):
        http.headers["x-api-key"] = token

    create_topic(options.brokers)
    await_offsets(http, options.url, produce(options.brokers))
    http.headers["accept"] = "text/csv"
    for sql in QUERIES:
        answer = http.post(f"{options.url}/api/v1/sql", json={"sql": sql}, timeout=60)
        answer.raise_for_status()
        print(answer.text)


if __name__ == "__main__":
    main()
