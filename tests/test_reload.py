"""SIGHUP reads the tokens, the certificate, the declared tables and the sources again."""

import re
import signal

import pytest
import requests

from support.certificates import Authority
from support.waiting import eventually

OLD, NEW = "the-old-token-of-the-file", "the-new-token-of-the-file"


def token(text):
    return f'[[tokens]]\nname = "a"\ntoken = "{text}"\nrights = ["read", "write", "admin"]\n'


def reload(server, config=None):
    """Returns what the log says of it."""

    def outcomes():
        return re.findall(r"(reloaded|the reload failed.*)\n", server.log)

    if config is not None:
        (server.files / "memwal.toml").write_text(config)
    before = len(outcomes())
    server.process.send_signal(signal.SIGHUP)
    return eventually(lambda: outcomes()[before:])[0]


def answer_to(server, text):
    return server.holding(text).call("GET", "tables").status_code


def test_tokens_are_replaced(serve):
    server = serve(config=token(OLD))
    assert (answer_to(server, OLD), answer_to(server, NEW)) == (200, 401)
    assert reload(server, token(NEW)) == "reloaded"
    assert (answer_to(server, OLD), answer_to(server, NEW)) == (401, 200)


@pytest.mark.parametrize(
    ("config", "advice"),
    [("", "last token"), (token(NEW) + "[[kafka]]", "brokers"), (token("short"), "at least 16")],
)
def test_a_bad_file_changes_nothing(serve, config, advice):
    server = serve(config=token(OLD))
    assert advice in reload(server, config)
    assert [answer_to(server, each) for each in (OLD, NEW, None)] == [200, 401, 401]


def test_a_renewed_certificate_is_served(serve, tmp_path):
    old = Authority(tmp_path, "old").issue()
    server = serve(tls=old)
    new = Authority(tmp_path, "new").issue()
    assert reload(server) == "reloaded"
    with pytest.raises(requests.exceptions.SSLError):
        server.call("GET", "tables")
    server.tls = new
    assert answer_to(server, None) == 200
    new.key.write_text("half written")
    assert "no private key" in reload(server)
    assert answer_to(server, None) == 200


def test_sources_are_added_kept_and_removed_with_their_tables(serve, broker):
    kept, removed, added = broker.topic(), broker.topic(), broker.topic()
    server = serve(config=kept.source(table="kept") + removed.source(table="removed"))
    kept.send([{"id": 1}])
    removed.send([{"id": 1}])
    server.drained(2)
    added.send([{"id": 1, "v": "old"}, {"id": 1, "v": "new"}])
    declared = '[tables.t]\nkey = ["id"]\n'
    assert reload(server, declared + kept.source(table="kept") + added.source()) == "reloaded"
    kept.send([{"id": 2}])
    removed.send([{"id": 2}])
    server.drained(4)
    assert [source["name"] for source in server.sources()] == [kept.name, added.name]
    assert server.rows() == {1: "new"}
    assert server.synced("kept")["id"].to_pylist() == [1, 2]
    assert server.synced("removed")["id"].to_pylist() == [1]

    assert "[tables.t]" in reload(server, '[tables.t]\nkey = ["v"]\n')
    assert len(server.sources()) == 2


def test_a_token_is_revoked_while_storage_hangs(serve, disk):
    declared = '[tables.t]\ncolumns = [{name = "id", type = "int64"}]\n'
    server = serve(config=token(OLD), env=disk.env)
    with disk.during("stall", "/t.lance"):
        for text in (NEW, OLD):
            (server.files / "memwal.toml").write_text(token(text) + declared)
            server.process.send_signal(signal.SIGHUP)
            eventually(lambda text=text: server.holding(text).call("GET", "memory").ok)
        assert "reloaded" not in server.log
    eventually(lambda: "reloaded" in server.log)


def test_a_server_that_only_catches_up_waits_for_its_new_sources(new_server, broker, disk):
    topic = broker.topic()
    topic.send_ids(range(10))
    server = new_server("--until-caught-up", config=topic.source(), env=disk.env)
    with disk.during("full", "/t.lance"):
        server.start()
        assert reload(server) == "reloaded"
    assert server.process.wait(120) == 0
    assert server.dataset().count_rows() == 10


def test_a_reload_with_one_contradiction_changes_no_table(serve):
    server = serve(config="# no tables")
    for table in "ab":
        server.create(table, freshness="1h")
    outcome = reload(server, '[tables.a]\nfreshness = "2h"\n[tables.b]\nkey = ["v"]\n')
    assert "[tables.b]" in outcome
    assert server.definition("a")["freshness"] == "1h"
