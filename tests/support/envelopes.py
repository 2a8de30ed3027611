"""The parts of Debezium's events, as Connect's JSON converter writes them."""

JSON = 'format = "debezium-json"'
UNCHANGED = "__debezium_unavailable_value"
DECIMAL = {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal"}


def struct(**fields):
    spelled = ({"type": kind} if isinstance(kind, str) else kind for kind in fields.values())
    return {
        "type": "struct",
        "fields": [k | {"field": n} for n, k in zip(fields, spelled, strict=True)],
    }


def semantic(kind, name):
    return {"type": kind, "name": f"io.debezium.{name}", "optional": True}


def with_schema(schema, payload):
    return {"schema": schema, "payload": payload}


def envelope(op, after=None, before=None, types=None, **source):
    """It has a schema if the row's `types` are given."""
    source = {"connector": "postgresql", "db": "shop", "schema": "public", "table": "t"} | source
    payload = {"before": before, "after": after, "source": source, "op": op}
    if types is None:
        return payload
    row = struct(**types)
    return with_schema(struct(before=row, after=row, op="string"), payload)
