"""Configuration and the client commands."""

import json
import os
import pty
import re
import socket
import subprocess

import pytest

from support.server import BINARY, memwal
from support.waiting import eventually

TOKEN = "a-token-with-all-rights"
COMMANDS = ["serve", "load", "sql", "status", "sync", "optimize", "replay", "check", "repair"]
COMMANDS += [
    "purge",
    "completions",
    "config check",
    "create",
    "describe",
    "alter",
    "column",
    "drop",
]
COMMANDS += ["resume", "get", "search", "changes", "replace", "backfill", "source reset"]


def on_a_terminal(server, *arguments):
    """For output that fits the terminal's buffer."""
    screen, terminal = pty.openpty()
    with open(screen, "rb", 0) as output, open(terminal, "wb", 0) as end:
        command = [BINARY, *arguments, "--url", server.url]
        subprocess.run(command, stdout=end, check=True, timeout=120)
        end.write(b"\0")
        return b"".join(iter(lambda: output.read(1), b"\0")).decode().replace("\r\n", "\n")


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        ('memroy = "1GiB"', "line 1: unknown field `memroy`; did you mean `memory`?"),
        ("[tables.t]\nshard = 2", "did you mean `shards`?"),
        ('[tables.t]\nttl = "1d"', "unknown field `ttl`, expected one of `columns`"),
        ('[tables."../t"]', "a table name"),
        ('memory = "lots"', "`memory` must be a size"),
        ('[[kafka]]\nbrokers = "127.0.0.1:1"', "`topic`"),
        ('[[kafka]]\nbrokers = "${NO_SUCH_NAME}"\ntopic = "t"', "`NO_SUCH_NAME` is not set"),
    ],
)
def test_a_bad_config_is_explained(new_server, config, advice):
    server = new_server(config=config)
    assert server.run() == 1
    assert advice in server.log
    checked = memwal("config", "check", *server.process.args[2:])
    assert (checked.returncode, checked.stderr) == (1, server.log)


def test_config_check_touches_no_storage_broker_or_port(location, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address, config = f"127.0.0.1:{taken.getsockname()[1]}", tmp_path / "memwal.toml"
        config.write_text(f'[[kafka]]\nbrokers = "{address}"\ntopic = "t"')
        check = ["config", "check", "--config", config, "--data", location, "--listen", address]
        result = memwal(*check)
        assert (result.returncode, result.stdout[:2], result.stderr) == (0, "ok", "")
        assert memwal(*check, env={"MEMWAL_MEMORY": "1KiB"}).returncode == 1
        taken.setblocking(False)
        with pytest.raises(BlockingIOError):
            taken.accept()
    assert not location.exists()


def test_flags_beat_variables_which_beat_the_file(serve):
    def budget(*flags, env=None):
        server = serve(*flags, config='memory = "32MiB"', env=env)
        return server.metrics()["memwal_memory_budget_bytes"] / 2**20

    assert budget() == 32
    assert budget(env={"MEMWAL_MEMORY": "64MiB"}) == 64
    assert budget("--memory", "128MiB", env={"MEMWAL_MEMORY": "64MiB"}) == 128


def test_a_declared_table_takes_its_columns_from_its_first_rows(serve, new_server):
    server = serve(config='[tables.t]\nkey = ["id"]\nshards = 2')
    assert server.upsert({1: "a"})["created"]["shards"] == 2
    server.upsert({1: "b"})
    assert server.rows() == {1: "b"}
    contradicting = new_server(config='[tables.t]\nkey = ["v"]')
    assert contradicting.run() == 1
    assert "[tables.t]: `key`" in contradicting.log


def test_sync_and_status_commands(server):
    server.create()
    server.upsert({1: "a"})
    version = json.loads(server.command("sync", "t").stdout)["version"]
    assert server.dataset(version=version).count_rows() == 1
    assert server.command("status").stdout.splitlines()[1].split()[:5] == ["t", "running", *"001"]
    missing = server.command("status", "other")
    assert (missing.returncode, missing.stderr) == (1, "error: table `other`: no such table\n")


def test_a_terminal_gets_a_table_and_a_pipe_json(server):
    server.create()
    server.upsert({1: "a"})
    server.optimize()
    for command in ("sync", "optimize"):
        version = json.loads(server.command(command, "t").stdout)["version"]
        assert json.loads(on_a_terminal(server, command, "t", "--format", "json")) == {
            "version": version
        }
        table = on_a_terminal(server, command, "t")
        assert {"version", str(version)} <= set(table.lower().split())
        assert server.command(command, "t", "--format", "table").stdout == table

    assert on_a_terminal(server, "status").split()[:2] == ["TABLE", "STATE"]
    overview = json.loads(server.command("status", "--format", "json").stdout)
    assert ([table["name"] for table in overview["tables"]], overview["sources"]) == (["t"], [])
    assert json.loads(server.command("status", "t").stdout)["definition"] == server.definition()
    assert "running" in on_a_terminal(server, "status", "t").split()


def test_wrong_usage_is_2_and_a_failure_is_1():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = ["--url", f"http://127.0.0.1:{deaf.getsockname()[1]}"]
        for arguments in (["sync"], ["status", "--format", "xml"], ["nothing"]):
            assert memwal(*arguments, *url).returncode == 2
        unanswered = memwal("status", "--check", *url)
    assert unanswered.returncode == 1
    assert "no server answers" in unanswered.stderr


def test_a_check_of_the_status_is_3_while_a_table_has_an_error(serve, disk):
    server = serve(env=disk.env)
    server.create(freshness="200ms")
    server.create("other")
    assert server.command("status", "--check").returncode == 0
    with disk.during("full", "_gen_"):
        server.upsert({1: "a"})
        eventually(lambda: server.status().get("last_error"))
        checked = server.command("status", "--check")
        assert (checked.returncode, "No space left" in checked.stdout) == (3, True)
        assert server.command("status", "t", "--check").returncode == 3
        assert server.command("status", "other", "--check").returncode == 0
        assert server.command("status").returncode == 0
    eventually(lambda: server.command("status", "--check").returncode == 0)


def test_a_check_of_the_status_is_3_once_a_source_has_stopped(serve, broker):
    topic = broker.topic()
    topic.send([b"not JSON"])
    server = serve(config=topic.source('on_error = "stop"'))
    eventually(lambda: server.source()["state"] == "stopped")
    checked = server.command("status", "--check", "--format", "json")
    assert checked.returncode == 3
    assert [source["name"] for source in json.loads(checked.stdout)["sources"]] == [topic.name]


def test_a_refused_token_is_4(serve, tmp_path):
    narrow = "a-token-for-one-table"
    config = f'[[tokens]]\nname = "a"\ntoken = "{narrow}"\nrights = ["read"]\ntables = ["mine"]'
    server = serve(token=TOKEN, config=config)
    server.create()
    server.create("mine")
    (tmp_path / "rows.csv").write_text("id,v\n1,a\n")
    commands = [["load", "t", tmp_path / "rows.csv"], ["sql", "SELECT * FROM t"]]
    commands += [[command, "t"] for command in ("status", "sync", "optimize", "purge", "replay")]
    for command in commands:
        for token in (None, narrow):
            refused = server.holding(token).command(*command)
            assert (refused.returncode, "token" in refused.stderr) == (4, True), command
    assert server.rows() == {}
    assert memwal("sync", "t", "--url", server.url, env={"MEMWAL_TOKEN": TOKEN}).returncode == 0
    # It may not list the sources, which must not keep it from its tables.
    overview = server.holding(narrow).command("status").stdout
    assert [line.split()[0] for line in overview.splitlines()] == ["TABLE", "mine"]


def test_completions_are_offered_for_three_shells():
    for shell in ("bash", "zsh", "fish"):
        assert "tls-cert" in memwal("completions", shell).stdout
    ask = 'COMP_WORDS=(memwal opt) COMP_CWORD=1; _memwal memwal opt memwal; echo "${COMPREPLY[@]}"'
    script = f"{memwal('completions', 'bash').stdout}\n{ask}"
    assert subprocess.check_output(["bash"], input=script, text=True, timeout=60) == "optimize\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_ends_with_examples_whose_flags_exist(command):
    options, examples = memwal(*command.split(), "--help").stdout.split("Examples:\n")
    own = " ".join(re.findall(rf"memwal {command}\b[^|\n]*", examples))
    assert own
    assert set(re.findall(r"--[\w-]+", own)) <= set(re.findall(r"--[\w-]+", options))


def test_a_closed_pipe_does_not_hide_a_failure(server):
    server.create()
    server.upsert({1: "a"})
    server.optimize()
    for file in server.path().glob("data/*"):
        file.unlink()
    reading, writing = os.pipe()
    os.close(reading)
    checked = subprocess.run([BINARY, "check", "--data", server.data], stdout=writing)
    os.close(writing)
    assert checked.returncode == 1


def test_no_argument_is_silently_dropped(server):
    server.create()
    assert "set twice" in server.command("update", "t", "v='a'", "v='b'").stderr
    assert server.command("tag", "t", "--version", "1").returncode == 2
