"""The `events`, `docs` and `vectors` rows, and the checks that a table holds what was written."""

from collections.abc import Callable
from pathlib import Path

import lance
import numpy as np
import pyarrow as pa

KEY = {"lance-schema:unenforced-primary-key": "true"}
SCHEMA = pa.schema(
    [
        pa.field("id", pa.int64(), nullable=False, metadata=KEY),
        ("at", pa.timestamp("us", "UTC")),
        ("user", pa.string()),
        ("amount", pa.float64()),
        ("payload", pa.string()),
    ]
)
FIRST_MICROSECOND = 1_750_000_000_000_000
LETTERS = np.frombuffer(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789", np.uint8)
DIMENSIONS = 768

Rows = Callable[[np.ndarray, np.random.Generator], pa.Table]


def strings(letters: bytes | np.ndarray, count: int, length: int) -> pa.Array:
    offsets: np.ndarray = np.arange(count + 1, dtype=np.int32) * length
    return pa.StringArray.from_buffers(count, pa.py_buffer(offsets), pa.py_buffer(letters))


def random_strings(random: np.random.Generator, count: int, length: int) -> pa.Array:
    letters = LETTERS[random.integers(len(LETTERS), size=count * length, dtype=np.uint8)]
    return strings(letters, count, length)


def sentences(random: np.random.Generator, count: int) -> pa.Array:
    """Eight words each, from 5,000 with the frequencies of natural text."""
    words = random.zipf(1.3, (count, 8)) % 5000
    return pa.array(" ".join(f"w{n}" for n in line) for line in words.tolist())


def rows(ids: np.ndarray, random: np.random.Generator) -> pa.Table:
    count = len(ids)
    columns = [
        ids,
        FIRST_MICROSECOND + np.arange(count) * 1000,
        random_strings(random, count, 12),
        random.random(count),
        random_strings(random, count, 64),
    ]
    return pa.table(columns, schema=SCHEMA)


def string_keys(ids: np.ndarray) -> pa.Array:
    """32 hex digits in no order, like a UUID. Odd factors keep different ids apart."""
    factors = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)
    digits = np.outer(ids.astype(np.uint64), factors).astype(">u8").tobytes().hex().encode()
    return strings(digits, len(ids), 32)


def with_string_keys(ids: np.ndarray, random: np.random.Generator) -> pa.Table:
    field = SCHEMA.field("id").with_type(pa.string())
    return rows(ids, random).set_column(0, field, string_keys(ids))


def docs(ids: np.ndarray, random: np.random.Generator) -> pa.Table:
    return rows(ids, random).append_column("vector", vectors(ids, random)["vector"])


def vectors(ids: np.ndarray, random: np.random.Generator) -> pa.Table:
    numbers = random.random(len(ids) * DIMENSIONS, dtype=np.float32)
    column = pa.FixedSizeListArray.from_arrays(numbers, DIMENSIONS)
    return pa.table([ids, column], pa.schema([SCHEMA.field("id"), ("vector", column.type)]))


def changed_ids(
    existing: int, count: int, random: np.random.Generator, skewed: bool = False
) -> np.ndarray:
    """Every other one is a random key of the table, and the rest are new."""
    ids: np.ndarray = np.empty(count, dtype=np.int64)
    if skewed:
        weights = 1 / (random.permutation(existing) + 1)
        ids[0::2] = random.choice(existing, count // 2, p=weights / weights.sum())
    else:
        ids[0::2] = random.integers(existing, size=count // 2)
    ids[1::2] = existing + np.arange(count // 2)
    return ids


def changes(existing: int, count: int, random: np.random.Generator) -> pa.Table:
    return rows(changed_ids(existing, count, random), random)


def write_table(path: Path, count: int) -> None:
    random = np.random.default_rng(0)
    starts = range(0, count, 1_000_000)
    parts = (rows(np.arange(start, min(start + 1_000_000, count)), random) for start in starts)
    batches = (batch for part in parts for batch in part.to_batches())
    lance.write_dataset(batches, path, schema=SCHEMA)


def check(path: Path, existing: int, written: pa.Table) -> None:
    """Every key is there once, and each that was written has one of its written values."""
    found = lance.dataset(path).to_table(columns=["id", "amount"]).sort_by("id")
    ids, amounts = found["id"].to_numpy(), found["amount"].to_numpy()
    written_ids = written["id"].to_numpy()
    matches = amounts[np.searchsorted(ids, written_ids)] == written["amount"].to_numpy()
    has_all_keys = np.array_equal(ids, np.union1d(np.arange(existing), written_ids))
    if not has_all_keys or matches.sum() != len(np.unique(written_ids)):
        raise SystemExit(f"{path} does not hold what was written")


def check_keys(path: Path, keys: np.ndarray) -> None:
    """The table has each of the sorted `keys` once, and no others."""
    ids = lance.dataset(path).to_table(columns=["id"])["id"].to_numpy()
    if not np.array_equal(np.sort(ids), keys):
        raise SystemExit(f"{path} does not hold the {len(keys):,} keys that were written")
