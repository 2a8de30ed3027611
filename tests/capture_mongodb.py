"""Captures the events that `test_debezium_mongodb.py` replays, from a real MongoDB and Debezium.

source scripts/env.sh && use_python && use_mongodb && python tests/capture_mongodb.py
"""

import datetime as dt
import json
import lzma
import math
import subprocess
import tempfile
import uuid
from pathlib import Path

import pymongo
from bson import (
    Binary,
    Code,
    Decimal128,
    Int64,
    MaxKey,
    MinKey,
    ObjectId,
    Regex,
    Timestamp,
    json_util,
)

from support.debezium import Worker
from support.kafka import Broker
from support.waiting import eventually, free_ports, started

CAPTURED = Path(__file__).with_name("captured") / "mongodb.json.xz"
FLATTEN = {
    "transforms": "flatten",
    "transforms.flatten.type": "io.debezium.connector.mongodb.transforms.ExtractNewDocumentState",
    "collection.include.list": "shop.(people|markers)",
}
SCHEMAS = {"key.converter.schemas.enable": "true", "value.converter.schemas.enable": "true"}
# Each is a connector, with what it changes in Debezium's defaults.
CONNECTORS = {
    "typed": SCHEMAS,
    "bare": {},
    "changes": {
        "capture.mode": "change_streams",
        "collection.include.list": "shop.(people|nested|markers)",
    },
    "flat_typed": FLATTEN | SCHEMAS,
    "flat_bare": FLATTEN,
    "flat_rewritten": FLATTEN
    | SCHEMAS
    | {
        "transforms.flatten.delete.tombstone.handling.mode": "rewrite",
        "transforms.flatten.add.fields": "op",
    },
}


def oid(number):
    return ObjectId(f"65a1b2c3d4e5f60718{number:06x}")


# For each of these collections, the `_id` of its nth document.
IDS = {
    "by_text": lambda n: ["plain", "", 'żółw "🐢"\n\\', "7", '{"$oid": "x"}'][n],
    "by_int": lambda n: n - 2,
    "by_long": lambda n: [Int64(1), Int64(-(2**63)), Int64(2**53 + 1), 2**63 - 1, 5][n],
    "by_uuid": lambda n: Binary.from_uuid(uuid.UUID(int=n << 120 | 255)),
    "by_date": lambda n: dt.datetime(1968 + n, 2, 3, 4, 5, 6, 7000),
    "by_document": lambda n: {"region": "north", "number": n},
    "by_oid_or_text": lambda n: oid(n) if n % 2 else f"text {n}",
}


def typed(n):
    return {
        "_id": oid(n),
        "text": f"text {n}",
        "flag": n % 2 == 0,
        "small": n,
        "big": Int64(n * 10**10),
        "score": n + 0.25,
        "price": Decimal128(f"{n}.50"),
        "seen": dt.datetime(2024, 2, n, 3, 4, 5, 678000),
        "owner": oid(100 + n),
        "raw": bytes([0, n, 255]),
        "token": Binary.from_uuid(uuid.UUID(int=n)),
        "pattern": Regex("^a.*z$", "i"),
        "tick": Timestamp(1700000000, n),
        "code": Code("return 1"),
        "lowest": MinKey(),
        "highest": MaxKey(),
        "tags": ["a", f"tag {n}"],
        "address": {"city": "Oslo", "since": dt.datetime(2020, 1, n), "place": {"floor": Int64(n)}},
        "lines": [{"item": oid(200), "count": n}, {"item": oid(201), "count": 0}],
        "grid": [[1, 2], [n]],
    }


EDGES = {
    "text": 'żółw "🐢"\n\\\0',
    "small": -(2**31),
    "big": Int64(-(2**63)),
    "score": -1.5e-300,
    "price": Decimal128("-1.234567890123456789012345678901234E+100"),
    "seen": dt.datetime(1, 1, 1),
    "raw": b"",
    "tags": [],
    "lines": [],
    "grid": [[], [None]],
}


def person(n):
    return {
        "_id": oid(n),
        "name": f"person {n}",
        "age": 20 + n,
        "points": Int64(n * 10**10),
        "joined": dt.datetime(2024, 1, n, 12),
        "tags": ["a", "b"],
        "address": {"city": "Oslo", "zip": n},
    }


def before_the_snapshot(shop):
    shop.types.insert_many([typed(1), typed(2), typed(3), typed(4) | EDGES, {"_id": oid(5)}])
    shop.people.insert_many(map(person, range(1, 6)))
    shop.nested.insert_many(map(person, range(1, 4)))
    shop.floats.insert_many([{"_id": 1, "v": 1.0}, {"_id": 2, "v": math.inf}])
    for name, key in IDS.items():
        shop[name].insert_many({"_id": key(n), "v": "read"} for n in range(3))


def first_changes(shop):
    shop.types.insert_many([typed(6), typed(7) | EDGES, dict.fromkeys(typed(8)) | {"_id": oid(8)}])
    latest = {"seen": dt.datetime(9999, 12, 31, 23, 59, 59, 999000), "big": Int64(2**63 - 1)}
    shop.types.update_one(
        {"_id": oid(1)},
        {"$set": latest | {"address.city": "Bergen"}, "$unset": {"raw": 1}, "$push": {"tags": "c"}},
    )
    shop.types.replace_one({"_id": oid(2)}, {"text": "replaced", "added": True})
    shop.types.delete_one({"_id": oid(3)})

    # These updates touch only top-level fields.
    shop.people.insert_many(map(person, [6, 7]))
    moved = {"joined": dt.datetime(1969, 7, 20), "address": {"city": "Bergen", "zip": 5003}}
    shop.people.update_one({"_id": oid(1)}, {"$set": moved, "$inc": {"points": 1}})
    shop.people.update_one({"_id": oid(2)}, {"$set": {"name": None}, "$unset": {"age": 1}})
    shop.people.replace_one({"_id": oid(3)}, {"name": "replaced"})
    shop.people.delete_one({"_id": oid(4)})

    shop.nested.update_one({"_id": oid(1)}, {"$set": {"address.city": "Bergen"}})
    shop.nested.update_one({"_id": oid(2)}, {"$push": {"tags": "c"}})
    shop.nested.update_one({"_id": oid(3)}, {"$set": {"age": 99}})

    shop.floats.insert_many([{"_id": 3, "v": math.nan}, {"_id": 4, "v": -math.inf}])
    for name, key in IDS.items():
        shop[name].insert_many({"_id": key(n), "v": "inserted"} for n in (3, 4))
        shop[name].update_one({"_id": key(0)}, {"$set": {"v": "updated"}})
        shop[name].replace_one({"_id": key(1)}, {"v": "replaced"})
        shop[name].delete_one({"_id": key(2)})


def last_changes(shop):
    shop.people.insert_one(person(4) | {"name": "back again"})
    shop.people.update_one({"_id": oid(6)}, {"$set": {"nickname": "six"}})
    # Debezium looks the document up too late, so this update has no `after` in any mode.
    with shop.client.start_session() as session, session.start_transaction():
        shop.people.update_one({"_id": oid(7)}, {"$set": {"age": 0}}, session=session)
        shop.people.delete_one({"_id": oid(7)}, session=session)
    for name, key in IDS.items():
        shop[name].delete_one({"_id": key(4)})


class Mongo:
    """A replica set of one, since only a replica set has change streams."""

    def __init__(self, directory):
        self.directory = directory
        [self.port] = free_ports(1)
        self.url = f"mongodb://127.0.0.1:{self.port}/?replicaSet=one"

    def start(self):
        command = ["mongod", "--dbpath", self.directory, "--logpath", self.directory / "output"]
        command += ["--bind_ip=127.0.0.1", f"--port={self.port}", "--nounixsocket", "--replSet=one"]
        self.process = subprocess.Popen(command)
        members = [{"_id": 0, "host": f"127.0.0.1:{self.port}"}]
        with pymongo.MongoClient("127.0.0.1", self.port, directConnection=True) as first:
            first.admin.command("replSetInitiate", {"_id": "one", "members": members})
        self.client = pymongo.MongoClient(self.url)

    def stop(self):
        self.process.kill()
        self.process.wait()


class MongoConnect(Worker):
    flags, partitions = ("--mongodb",), 1

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.prefixes = tuple(CONNECTORS)

    def database_properties(self, prefix):
        return {
            "connector.class": "io.debezium.connector.mongodb.MongoDbConnector",
            "mongodb.connection.string": self.database.url,
            "database.include.list": self.namespace,
        } | CONNECTORS[prefix]

    def is_streaming(self):
        return all(self.messages(prefix, "people") for prefix in self.prefixes) and self.flush()

    def flush(self):
        """Waits until the snapshots are over, and Kafka has every change so far."""
        now = self.database.client.admin.command("ping")["operationTime"].time

        def has_passed():
            self.database.client.shop.markers.insert_one({})
            return self.have_stored(lambda offset: "initsync" not in offset and offset["sec"] > now)

        return eventually(has_passed, 120)


def as_text(message):
    key, value = (part and part.decode() for part in (message.key(), message.value()))
    headers = {name: part and part.decode() for name, part in message.headers() or []}
    return {"key": key, "value": value, "headers": headers}


def capture(directory):
    kafka, data = directory / "kafka", directory / "mongodb"
    kafka.mkdir()
    data.mkdir()
    with started(Broker(kafka)) as broker, started(Mongo(data)) as mongo:
        shop = mongo.client.shop
        before_the_snapshot(shop)
        names = sorted(shop.list_collection_names())
        with started(MongoConnect(directory, broker, mongo)) as connect:
            for change in (first_changes, last_changes):
                change(shop)
                connect.flush()
            topics = {
                f"{prefix}.{name}": [as_text(message) for message in messages]
                for prefix in connect.prefixes
                for name in names
                if (messages := connect.messages(prefix, name))
            }
        exact = json_util.CANONICAL_JSON_OPTIONS
        documents = {name: json_util.dumps(shop[name].find(), json_options=exact) for name in names}
    return {"topics": topics, "documents": documents}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        captured = capture(Path(directory))
    CAPTURED.parent.mkdir(exist_ok=True)
    CAPTURED.write_bytes(lzma.compress(json.dumps(captured, indent=1).encode()))
