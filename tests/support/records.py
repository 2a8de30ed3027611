"""Records in Confluent's wire format, sources of many tables, and a table's dead letters."""

import json
import uuid
from functools import cache

from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import OffsetSpec
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from support.registry import AUTH
from support.waiting import eventually


def record(name, **fields):
    fields = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "fields": fields}


def client(registry):
    return SchemaRegistryClient({"url": registry.url, "basic.auth.user.info": AUTH})


def avro(registry, topic, schema, value, part=MessageField.VALUE):
    schema = json.dumps(schema) if isinstance(schema, dict) else schema
    return AvroSerializer(client(registry), schema)(value, SerializationContext(topic.name, part))


def registered(registry, format="avro"):
    return (
        f'format = "{format}"\nschema_registry = "{registry.url}"\nschema_registry_auth = "{AUTH}"'
    )


def letters(server, table="t"):
    found = server.synced(f"{table}_dead_letters").to_pylist()
    return sorted(found, key=lambda letter: letter["offset"])


def tables(server):
    return sorted(path.parent.stem for path in server.data.glob("*.lance/_versions"))


@cache
def shared_producer(broker):
    """A new producer takes longer to start than most tests take to send."""
    return Producer(broker.client_config(**{"linger.ms": 0, "max.in.flight": 1}))


def publish(topic, *pairs, **options):
    """Each pair is a key and a value. Dictionaries go as JSON."""
    keys = [json.dumps(key) if isinstance(key, dict) else key for key, _ in pairs]
    topic.send([value for _, value in pairs], keys, shared_producer(topic.broker), **options)


def size(*topics):
    """The sum of their partitions' end offsets."""
    partitions = (TopicPartition(t.name, n) for t in topics for n in range(t.partitions))
    ends = topics[0].broker.admin.list_offsets(dict.fromkeys(partitions, OffsetSpec.latest()))
    return sum(end.result().offset for end in ends.values())


def drain(server, *topics):
    """Waits until all their records are applied, whatever the source's other topics do."""
    names, wanted = {topic.name for topic in topics}, sum(map(size, topics))

    def is_done():
        sources = server.sources()
        own = [each for s in sources for each in s["partitions"] if each["topic"] in names]
        return sum(each["offset"] or 0 for each in own) == wanted

    try:
        eventually(is_done, 30)
    except AssertionError as error:
        error.add_note(json.dumps(server.sources()))
        raise


def stopped_tables(server, count=1):
    """Waits until so many have stopped, and gives their reasons by name."""
    return eventually(lambda: len(found := server.source()["stopped_tables"]) >= count and found)


class Family(dict):
    """Topics for one source, by the name of the table that each feeds."""

    def __init__(self, broker, *names):
        self.broker, self.prefix = broker, f"family-{uuid.uuid4().hex[:8]}"
        super().__init__({name: broker.topic(name=f"{self.prefix}.{name}") for name in names})

    def source(self, settings=""):
        first = next(iter(self.values()))
        section = first.source(f'name = "{self.prefix}"\n{settings}', table="$1")
        pattern = f"topic_pattern = '^{self.prefix}\\.(.*)'"
        return section.replace(f'topic = "{first.name}"', pattern)
