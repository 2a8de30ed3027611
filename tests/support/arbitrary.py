"""Random Arrow types, and arrays of them with nulls at every level."""

import decimal
import itertools
import json

import numpy as np
import pyarrow as pa

UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
INTEGERS = [pa.type_for_alias(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [pa.float16(), pa.float32(), pa.float64()]
TIMES = [
    *(pa.date32(), pa.date64(), pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns")),
    *(pa.duration(unit) for unit in UNITS),
    *(pa.timestamp(unit, zone) for unit in UNITS for zone in (None, "UTC", "Europe/Oslo")),
]
DECIMALS = [pa.decimal128(5, 2), pa.decimal128(38, 0), pa.decimal256(76, 20)]
BYTES = [pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.binary(3), pa.uuid()]
KEYS = [*INTEGERS[2:4], *BYTES, *DECIMALS, pa.date32(), pa.time64("us"), *TIMES[-6:]]
SCALARS = [pa.bool_(), *INTEGERS, *FLOATS, *TIMES, *DECIMALS, *BYTES, pa.json_()]
WORDS = ["", "a", "007", "NULL", "größe", "日本", 'a "b", c\n', "2025-03-04"]


def some_type(random, depth=3):
    kind = random.choice(
        ["scalar"] * 4 + ["vector"] + ["list", "large", "struct", "map"] * (depth > 0)
    )
    match kind:
        case "vector":
            return pa.list_(random.choice([*FLOATS, pa.uint8()]), random.choice([1, 4]))
        case "list":
            return pa.list_(some_type(random, depth - 1))
        case "large":
            return pa.large_list(some_type(random, depth - 1))
        case "struct":
            names = random.sample(["a", "B", "c d", "é"], random.randint(1, 3))
            return pa.struct([(name, some_type(random, depth - 1)) for name in names])
        case "map":
            return pa.map_(random.choice([pa.string(), pa.int32()]), some_type(random, depth - 1))
    return random.choice(SCALARS)


def some_array(random, kind, count, nulls=0.2):
    is_null = [random.random() < nulls for _ in range(count)]
    mask = pa.array(is_null, pa.bool_())
    if pa.types.is_struct(kind):
        members = [some_array(random, member.type, count) for member in kind]
        return pa.StructArray.from_arrays(members, fields=list(kind), mask=mask)
    if pa.types.is_fixed_size_list(kind):
        items = some_array(random, kind.value_type, count * kind.list_size, nulls=0)
        return pa.FixedSizeListArray.from_arrays(items, type=kind, mask=mask)
    if pa.types.is_nested(kind):
        lengths = [0 if null else random.randrange(4) for null in is_null]
        offsets = [0, *itertools.accumulate(lengths)]
        if pa.types.is_map(kind):
            keys = pa.array([n for length in lengths for n in range(length)], pa.int32())
            values = some_array(random, kind.item_type, offsets[-1])
            return pa.MapArray.from_arrays(offsets, keys.cast(kind.key_type), values, mask=mask)
        array = pa.LargeListArray if pa.types.is_large_list(kind) else pa.ListArray
        return array.from_arrays(
            offsets, some_array(random, kind.value_type, offsets[-1]), mask=mask
        )
    values = [None if null else some_scalar(random, kind) for null in is_null]
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, pa.array(values, kind.storage_type))
    return pa.array(values, kind)


def some_scalar(random, kind):
    """Times are counts of their unit."""
    types = pa.types
    if kind == pa.json_():
        value = random.choice([{"a": [1, None]}, [], "text", -2.5, True])
        return json.dumps(value, separators=(",", ":"))
    if kind == pa.uuid():
        return random.randbytes(16)
    if types.is_boolean(kind):
        return random.random() < 0.5
    if types.is_integer(kind):
        limits = np.iinfo(kind.to_pandas_dtype())
        return random.choice([limits.min, limits.max, random.randint(limits.min, limits.max)])
    if types.is_floating(kind):
        return kind.to_pandas_dtype()(random.choice([random.uniform(-9, 9), 6e4, -np.inf]))
    if types.is_decimal(kind):
        digits = random.randrange(10**kind.precision)
        return decimal.Decimal(f"{random.choice('+-')}{digits}e-{kind.scale}")
    if types.is_date(kind):
        return random.randint(-90_000, 90_000) * (86_400_000 if kind == pa.date64() else 1)
    if types.is_time(kind):
        return random.randrange(86_400 * UNITS[kind.unit])
    if types.is_temporal(kind):
        return random.randint(-9 * 10**9 * UNITS[kind.unit], 9 * 10**9 * UNITS[kind.unit])
    if types.is_fixed_size_binary(kind):
        return random.randbytes(kind.byte_width)
    if kind in (pa.string(), pa.large_string()):
        return random.choice(WORDS) * random.randrange(3) + random.choice(
            ["", str(random.random())]
        )
    return random.randbytes(random.randrange(6))


def distinct_array(random, kind, count):
    found = {}
    while len(found) < count:
        value = some_scalar(random, kind)
        found[value] = None
    if kind == pa.uuid():
        return pa.ExtensionArray.from_storage(kind, pa.array(list(found), kind.storage_type))
    return pa.array(list(found), kind)
