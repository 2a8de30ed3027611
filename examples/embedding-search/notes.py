"""Sends notes to a Kafka topic as text, and finds them by meaning, by words and by both."""

import argparse
import os
import sys
import time
from typing import Any

import requests
from confluent_kafka import KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

TOPIC = "notes"
NOTES = {
    1: "Knead the dough, let it rise overnight and bake it in a hot oven.",
    2: "The night train to Vienna leaves from platform nine.",
    3: "Error E4012 means that the disk is full.",
    4: "Our cat sleeps on the windowsill all afternoon.",
}
CHANGED_NOTE = {4: "The puppy needs a walk and fresh water twice a day."}


def create_topic(brokers: str) -> None:
    admin = AdminClient({"bootstrap.servers": brokers})
    try:
        admin.create_topics([NewTopic(TOPIC, 1)], request_timeout=30)[TOPIC].result()
    except KafkaException as error:
        if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
            sys.exit(f"Cannot create the topic on {brokers}: {error}")


def produce(brokers: str, notes: dict[int, str]) -> None:
    producer = Producer({"bootstrap.servers": brokers})
    for key, body in notes.items():
        producer.produce(TOPIC, body, str(key))
    if producer.flush(30):
        sys.exit(f"Cannot send the notes to {brokers}.")


def call(url: str, method: str, route: str, body: object = None) -> Any:
    headers = {"x-api-key": os.environ["MEMWAL_TOKEN"]} if "MEMWAL_TOKEN" in os.environ else {}
    answer = requests.request(
        method, f"{url}/api/v1{route}", json=body, headers=headers, timeout=60
    )
    if not answer.ok:
        sys.exit(f"memwal answers {answer.status_code}: {answer.text}")
    return answer.json()


def await_vectors(url: str, notes: dict[int, str]) -> None:
    """Returns once the table has these notes, and no row waits for its vector."""
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        rows = call(url, "POST", "/sql", {"sql": "SELECT id, body FROM notes"})["rows"]
        has_notes = notes.items() <= {(row["id"], row["body"]) for row in rows}
        [embedding] = call(url, "GET", "/tables/notes")["status"]["embeddings"]
        if has_notes and embedding["waiting_rows"] == 0:
            return
        time.sleep(0.2)
    if not has_notes:
        sys.exit("memwal has not read the notes. `memwal status` shows its sources.")
    sys.exit(f"memwal has not embedded the notes: {embedding}")


def find(url: str, by: str, question: str) -> None:
    search: dict[str, object] = {"k": 1, "columns": ["body"]}
    if by in ("meaning", "both"):
        search["query"] = question
    if by in ("words", "both"):
        search["text"] = question
    hits = call(url, "POST", "/tables/notes/search", search)["rows"]
    print(f"{question} (by {by}): {hits[0]['body'] if hits else 'nothing'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--brokers", default=os.getenv("KAFKA_BROKERS", "127.0.0.1:9092"))
    parser.add_argument("--url", default="http://127.0.0.1:8470", help="memwal's address")
    options = parser.parse_args()
    brokers, url = options.brokers, options.url

    create_topic(brokers)
    produce(brokers, NOTES)
    await_vectors(url, NOTES)
    find(url, "meaning", "making bread")
    find(url, "words", "E4012")
    find(url, "both", "railway to Vienna")
    find(url, "meaning", "sleepy kitten")

    produce(brokers, CHANGED_NOTE)
    await_vectors(url, CHANGED_NOTE)
    find(url, "words", "dog care")
    find(url, "meaning", "dog care")


if __name__ == "__main__":
    main()
