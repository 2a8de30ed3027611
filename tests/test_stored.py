"""What an earlier release stored opens whole. The archives are never written again."""

import json
import tarfile
import time
from pathlib import Path

import lance
import pytest

from support.disk import compile_shim
from support.server import error

TOPIC, ONCE = "stored", {"idempotency-key": "first"}


@pytest.fixture(scope="module")
def topic(broker):
    topic = broker.topic(name=TOPIC)
    topic.send({"id": n, "v": "new"} for n in range(7))
    return topic


def unpack(number, directory):
    """Returns when the archive was written."""
    with tarfile.open(Path(__file__).with_name("stored") / f"format{number}.tar.xz") as tar:
        tar.extractall(directory, filter="data")
        return max(member.mtime for member in tar)


@pytest.mark.parametrize("number", [1, 2])
def test_rows_keys_and_offsets_at_every_level_are_there(serve, topic, tmp_path, number):
    # Idempotency keys and deletes are remembered only for a while, so the clock is set back.
    behind = int(time.time() - unpack(number, tmp_path)) - 60
    then = {"LD_PRELOAD": str(compile_shim(tmp_path, "clock")), "CLOCK_BEHIND_SECONDS": str(behind)}
    assert lance.dataset(tmp_path / "data/t.lance").to_table()["v"].to_pylist() == ["base"] * 3
    # This broker's topic has another id. A nil one is taken for whichever topic has the name.
    [starts] = tmp_path.glob("data/records.lance/_memwal_sources/*/*.json")
    starts.write_text(json.dumps(json.loads(starts.read_text()) | {"topic_id": "0" * 32}))
    server = serve(config=topic.source(table="records"), env=then)
    server.write([{"id": key, "v": "base", "n": 1} for key in range(4)], headers=ONCE)
    assert server.rows() == {0: "base", 1: "generation", 2: "log"}
    server.drained(7)
    assert server.rows("records") == {n: f"v{n}" if n < 5 else "new" for n in range(7)}
    assert server.write({"id": 3, "v": "late", "n": 8})["stale"] == (number >= 2)


def test_a_newer_format_is_refused_by_its_number(serve, tmp_path):
    unpack(2, tmp_path)
    dataset = lance.dataset(tmp_path / "data/t.lance")
    settings = dataset.config()["memwal.table"].replace('"format":2', '"format":99')
    dataset.update_config({"memwal.table": settings})
    assert "format 99" in error(serve().post({"id": 1}), 503)["message"]
