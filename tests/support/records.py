"""Records in Confluent's wire format, and a table's dead letters."""

import json

from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from support.registry import AUTH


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


def letters(server):
    return sorted(server.synced("t_dead_letters").to_pylist(), key=lambda letter: letter["offset"])
