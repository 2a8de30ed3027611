"""A damaged file stops only its table, `check` names it, and `repair` keeps all that it can."""

import contextlib
import json
import random
import re
import shutil
import subprocess

import lance
import pytest

from support.disk import Disk
from support.server import BINARY, Server, error, ok
from support.waiting import eventually
from support.workload import Workload

# The writes to `t`, in order. Most replace a row, which comes back if that write is lost.
WRITES = {
    "first merge": [1, 2],
    "last merge": [3, 4],
    "first generation": [4, 5],
    "last generation": [5, 6],
    "first entry": [6, 7],
    "middle entry": [7, 8],
    "last entry": [8, 9],
}
# The write that a repair of each file loses while the whole log is there.
LOST = {
    "entry": "middle entry",
    "generation data": None,
    "generation manifest": None,
    "generation": None,
    "shard manifest": None,
    "state": None,
    "base manifest": None,
    "base data": "first merge",
}
STOPPING = [
    ("entry", "flipped"),
    ("entry", "cut"),
    ("entry", "emptied"),
    ("entry", "missing"),
    ("generation data", "cut"),
    ("generation data", "garbage"),
    ("generation data", "missing"),
    ("generation manifest", "emptied"),
    ("generation manifest", "garbage"),
    ("generation manifest", "missing"),
    ("generation", "missing"),
    ("shard manifest", "cut"),
    ("shard manifest", "emptied"),
    ("shard manifest", "garbage"),
    ("state", "flipped"),
    ("state", "emptied"),
    ("state", "missing"),
    ("base manifest", "cut"),
    ("base manifest", "emptied"),
    ("base manifest", "garbage"),
]
KEEP_THE_LOG = ("--gc-grace", "1h")


def rows_without(lost=None):
    return {key: name for name, keys in WRITES.items() if name != lost for key in keys}


def entries_with(table, write):
    found = []
    for path in table.glob("_mem_wal/*/wal/*"):
        # A running server may be trimming the log.
        with contextlib.suppress(FileNotFoundError):
            found += [path] if write.encode() in path.read_bytes() else []
    return found


def crash_with_rows_at_every_level(directory, shim, is_trimmed):
    disk = Disk(shim, directory / "disk")
    server = Server(directory / "data", "--gc-grace", "0s" if is_trimmed else "60s", env=disk.env)

    def write(name, **options):
        server.write([{"id": key, "v": name} for key in WRITES[name]], **options)

    try:
        server.start().create(freshness="1h")
        server.create("other", freshness="1h")
        server.upsert({1: "other"}, "other")
        for name in ("first merge", "last merge"):
            write(name, headers={"idempotency-key": name})
            version = server.sync()
        disk.set("fail", "t.lance/data")
        for count, name in enumerate(("first generation", "last generation"), 1):
            write(name)
            error(server.call("POST", "tables/t/sync"), 503)
            eventually(lambda count=count: server.status()["generations"] == count)
        if is_trimmed:
            eventually(lambda: entries_with(server.path(), "generation") == [])
        for name in ("first entry", "middle entry", "last entry"):
            write(name)
    finally:
        server.kill()
    assert server.dataset().version == version
    assert len(entries_with(server.path(), "generation")) == (0 if is_trimmed else 2)
    return server.data


@pytest.fixture(scope="module")
def crashed(tmp_path_factory, shim):
    return crash_with_rows_at_every_level(tmp_path_factory.mktemp("whole"), shim, False)


@pytest.fixture(scope="module")
def crashed_and_trimmed(tmp_path_factory, shim):
    return crash_with_rows_at_every_level(tmp_path_factory.mktemp("trimmed"), shim, True)


@pytest.fixture
def data(crashed, tmp_path):
    return shutil.copytree(crashed, tmp_path / "data")


def find(table, part):
    [shard] = table.glob("_mem_wal/*/")
    generation = next(shard.glob("*_gen_3"), None)
    match part:
        case "entry":
            [path] = entries_with(table, "middle entry")
        case "generation":
            path = generation
        case "generation data":
            [path] = generation.glob("data/*")
        case "generation manifest":
            [path] = generation.glob("_versions/*.manifest")
        case "shard manifest":
            path = max(shard.glob("manifest/*.binpb"), key=lambda path: path.stem[::-1])
        case "state":
            # The older of two, since nothing tells that the newest is missing.
            [path] = shard.glob("state/*/*_0.state")
        case "base manifest":
            # These names count down.
            path = min(table.glob("_versions/*.manifest"))
        case "base data":
            [file] = lance.dataset(table).get_fragments()[0].metadata.files
            path = table / "data" / file.path
    return path


class Damage:
    """Damages one part of `t`."""

    def __init__(self, data, part, way):
        self.table = data / "t.lance"
        path = find(self.table, part)
        self.path = str(path.relative_to(self.table))
        self.contents = None
        if path.is_dir():
            shutil.rmtree(path)
        elif way == "missing":
            path.unlink()
        else:
            old = path.read_bytes()
            half = len(old) // 2
            self.contents = {
                "flipped": old[:half] + bytes([old[half] ^ 1]) + old[half + 1 :],
                "cut": old[:half],
                "emptied": b"",
                "garbage": random.Random(0).randbytes(len(old)),
            }[way]
            path.write_bytes(self.contents)
        if (part, way) == ("state", "missing"):
            # The file after it records only the first half of its name.
            self.path = self.path.removesuffix("0.state")
        self.name = self.path.rsplit("/", 1)[1]

    def is_set_aside(self):
        kept = [path.read_bytes() for path in self.table.glob(f"_memwal_set_aside/*/{self.path}")]
        return self.contents is None or kept == [self.contents]


def memwal(data, *arguments, answers=""):
    command = [BINARY, *arguments, "--data", data]
    return subprocess.run(command, input=answers, capture_output=True, text=True, timeout=120)


def output(result, status):
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def losses(text):
    return set(re.findall(r"lost: ([^,\n]+)", text))


def tree(data):
    return {
        path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in data.rglob("*")
    }


def stopped(server):
    """Waits until `t` has stopped, and returns the reason."""

    def reason():
        refusal = error(server.call("POST", "tables/t/sync"), 503)
        return refusal["code"] == "stopped" and refusal["message"]

    return eventually(reason, 20)


def assert_serves(server, expected):
    assert server.rows() == expected
    server.upsert({0: "new"})
    server.crash_and_restart()
    assert server.rows() == expected | {0: "new"}
    server.kill()
    server.dataset().validate()
    output(memwal(server.data, "check"), 0)


@pytest.mark.parametrize(("part", "way"), STOPPING)
def test_a_damaged_file_stops_only_its_table_and_is_named(data, serve, part, way):
    damage = Damage(data, part, way)
    server = serve()
    assert damage.name in stopped(server)
    for response in (server.post([{"id": 0}]), server.call("GET", "tables/t/rows/1")):
        refusal = error(response, 503)
        assert refusal["code"] == "stopped"
        assert damage.name in refusal["message"]
    server.upsert({2: "new"}, "other")
    assert server.rows("other") == {1: "other", 2: "new"}


@pytest.mark.parametrize(
    ("part", "way"), [*STOPPING, ("base data", "cut"), ("base data", "missing")]
)
def test_check_names_the_file_and_repair_keeps_all_other_rows(data, serve, part, way):
    damage = Damage(data, part, way)
    before = tree(data)
    found = output(memwal(data, "check"), 1)
    assert damage.path in found
    assert "other: sound" in found
    assert "t: sound" not in found
    assert tree(data) == before

    told = output(memwal(data, "repair", "t", answers="y\n" * 10), 0)
    assert damage.path in told
    assert "[y/N]" in told
    if LOST[part]:
        assert losses(told) - {"nothing"}
    elif part in ("state", "base manifest"):
        assert losses(told)
    else:
        assert losses(told) == {"nothing"}
    assert damage.is_set_aside()
    assert "t: sound" in output(memwal(data, "check", "t"), 0)
    assert_serves(serve(), rows_without(LOST[part]))


@pytest.mark.parametrize(
    "part", ["entry", "generation data", "shard manifest", "state", "base manifest"]
)
def test_a_table_is_repaired_and_resumed_while_the_server_runs(data, serve, part):
    damage = Damage(data, part, "garbage")
    server = serve(*KEEP_THE_LOG)
    stopped(server)
    output(memwal(data, "repair", "t", "--yes"), 0)
    assert damage.is_set_aside()
    output(memwal(data, "check"), 0)
    ok(server.call("POST", "tables/t/resume"))
    assert_serves(server, rows_without(LOST[part]))


@pytest.mark.parametrize(
    ("part", "way"),
    [("generation data", "emptied"), ("generation manifest", "cut"), ("generation", "missing")],
)
def test_a_generation_whose_entries_are_trimmed_loses_only_its_rows(
    crashed_and_trimmed, tmp_path, serve, part, way
):
    data = shutil.copytree(crashed_and_trimmed, tmp_path / "data")
    damage = Damage(data, part, way)
    assert losses(output(memwal(data, "repair", "t", "--yes"), 0)) - {"nothing"}
    assert damage.is_set_aside()
    assert_serves(serve(), rows_without("first generation"))


def test_a_missing_newest_base_manifest_is_named_and_its_merge_is_made_again(data, serve):
    damage = Damage(data, "base manifest", "missing")
    server = serve(*KEEP_THE_LOG)
    assert damage.name in error(server.post([{"id": 1}]), 503)["message"]
    output(memwal(data, "repair", "t", "--yes"), 0)
    ok(server.call("POST", "tables/t/resume"))
    assert_serves(server, rows_without())


@pytest.mark.parametrize("left", ["entry and generation", "generation", "nothing"])
@pytest.mark.parametrize("way", ["emptied", "missing"])
def test_a_lost_merge_is_made_again_from_what_its_shard_still_has(server, way, left):
    server.create(freshness="1h")
    for name in ("first merge", "last merge"):
        server.write([{"id": key, "v": name} for key in [0, *WRITES[name]]])
        server.sync()
    eventually(lambda: server.status()["generations"] == 0)
    server.kill()
    # As collection would, once the grace period is over.
    if "entry" not in left:
        for entry in entries_with(server.path(), "t merge"):
            entry.unlink()
    if "generation" not in left:
        for generation in list(server.path().glob("_mem_wal/*/*_gen_*")):
            shutil.rmtree(generation)
    Damage(server.data, "base manifest", way)

    told = output(memwal(server.data, "repair", "t", "--yes"), 0)
    expected = dict.fromkeys([0, 1, 2], "first merge")
    if left == "nothing":
        assert losses(told) - {"nothing"}
    else:
        expected |= dict.fromkeys([0, 3, 4], "last merge")
    assert_serves(server.start(), expected)


def test_a_missing_newest_shard_manifest_loses_nothing(data, serve):
    Damage(data, "shard manifest", "missing")
    assert losses(output(memwal(data, "repair", "t", "--yes"), 0)) <= {"nothing"}
    assert_serves(serve(), rows_without())


def test_repair_names_a_generation_that_only_the_damaged_manifest_listed(
    crashed_and_trimmed, tmp_path, serve
):
    data = shutil.copytree(crashed_and_trimmed, tmp_path / "data")
    damage = Damage(data, "shard manifest", "garbage")
    assert "generations from 4 on" in output(memwal(data, "repair", "t", "--yes"), 0)
    assert list(damage.table.glob("_memwal_set_aside/*/_mem_wal/*/*_gen_4/data/*"))
    assert_serves(serve(), rows_without("last generation"))


def test_a_fragment_that_is_given_up_keeps_its_sound_files_too(data):
    table = data / "t.lance"
    lance.dataset(table).delete("id = 1")
    rows = find(table, "base data")
    # The crash may have left another, of a merge that never committed.
    deletions = table / lance.dataset(table).get_fragments()[0].deletion_file()
    deletions.write_bytes(b"garbage")
    assert deletions.name in output(memwal(data, "repair", "t", "--yes"), 0)
    assert list(table.glob(f"_memwal_set_aside/*/data/{rows.name}"))


def test_repair_goes_on_until_the_table_is_sound(data, serve):
    parts = ["entry", "generation data", "state", "shard manifest"]
    damages = [Damage(data, part, "garbage") for part in parts]
    output(memwal(data, "repair", "t", answers="yes\n" * 10), 0)
    assert [damage.path for damage in damages if not damage.is_set_aside()] == []
    assert_serves(serve(), rows_without("middle entry"))


@pytest.mark.parametrize("answers", ["", "\n", "n\n", "yesterday\n"])
def test_repair_changes_nothing_without_a_yes(data, answers):
    damage = Damage(data, "entry", "cut")
    before = tree(data)
    told = output(memwal(data, "repair", "t", answers=answers), 1)
    assert damage.path in told
    assert losses(told) - {"nothing"}
    assert "[y/N]" in told
    assert tree(data) == before


def test_a_sound_table_is_left_alone(data, serve):
    before = tree(data)
    assert sorted(output(memwal(data, "check"), 0).splitlines()) == ["other: sound", "t: sound"]
    assert "[y/N]" not in output(memwal(data, "repair", "t"), 0)
    assert tree(data) == before
    assert_serves(serve(), rows_without())


def test_check_of_one_table_ignores_the_others(data):
    Damage(data, "entry", "cut")
    assert output(memwal(data, "check", "other"), 0) == "other: sound\n"


def test_an_unknown_table_or_directory_is_an_error(data):
    before = tree(data)
    for result in (
        memwal(data, "check", "absent"),
        memwal(data, "repair", "absent", "--yes"),
        memwal(data / "absent", "check"),
    ):
        output(result, 1)
        assert "absent" in result.stderr
    assert tree(data) == before


def test_a_newer_format_is_refused(data):
    Damage(data, "entry", "cut")
    dataset = lance.dataset(data / "t.lance")
    settings = json.loads(dataset.config()["memwal.table"]) | {"format": 99}
    dataset.update_config({"memwal.table": json.dumps(settings)})
    before = tree(data)
    for arguments in (["check", "t"], ["repair", "t", "--yes"]):
        # The directory is named after this test.
        assert "format" in output(memwal(data, *arguments), 1).replace(str(data), "")
    assert tree(data) == before


def test_check_passes_beside_a_server_under_load(serve):
    server = serve("--gc-grace", "1s")
    server.create(shards=2, freshness="200ms", retain="2s")
    workload = Workload(1)
    workload.start(server)
    try:
        for count in range(10, 40, 10):
            eventually(lambda count=count: workload.acknowledged() >= count)
            assert "t: sound" in output(memwal(server.data, "check"), 0)
    finally:
        workload.stop()
    workload.check(server.rows())
