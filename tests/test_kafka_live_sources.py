"""Sources that are added, changed and removed while the server runs."""

import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.certificates import Authority
from support.kafka import PASSWORD, USER
from support.s3 import ISOLATION
from support.server import BINARY, error, ok, servers
from support.waiting import eventually

ADMIN = "token-of-the-admin"


def put(server, definition, name="s"):
    return server.call("PUT", f"sources/{name}", json=definition)


def show(server, name="s"):
    return server.call("GET", f"sources/{name}")


def remove(server, name="s"):
    return server.call("DELETE", f"sources/{name}")


def ids(server, table="t"):
    return sorted(server.synced(table)["id"].to_pylist())


def stored_bytes(server):
    return b"".join(path.read_bytes() for path in server.data.rglob("*") if path.is_file())


def test_a_source_is_added_shown_and_removed(server, broker):
    topic = broker.topic()
    topic.send_ids(range(3))
    error(show(server), 404)
    added = ok(put(server, topic.definition()), 201)
    assert (added["name"], added["definition"]) == ("s", topic.definition())
    server.drained(3)
    assert ok(show(server))["definition"] == server.source()["definition"] == topic.definition()
    ok(put(server, topic.definition()))
    ok(put(server, topic.definition(name="s")))
    group = eventually(lambda: server.source()["group"])
    eventually(lambda: any('source="s"' in name for name in server.metrics()))

    assert ok(remove(server)) == {"removed": "s"}
    assert server.sources() == []
    error(show(server), 404)
    error(remove(server), 404)
    topic.send_ids(range(3, 6))
    eventually(lambda: broker.shares(group) == [])
    assert ids(server) == [0, 1, 2]
    # An alert on one of these gauges would never end.
    gauges = {name: value for name, value in server.metrics().items() if "_total" not in name}
    assert {name for name, value in gauges.items() if 'source="s"' in name and value} == set()

    # The offsets belong to the table, so `start` is not asked again.
    ok(put(server, topic.definition(start="latest"), "other"), 201)
    server.drained(6)
    assert ids(server) == list(range(6))
    error(server.call("DELETE", "tables/t"), 409)
    ok(remove(server, "other"))
    ok(server.call("DELETE", "tables/t"))


def test_changes_amid_records_neither_lose_nor_repeat_one(server, broker):
    topic, sent = broker.topic(partitions=3), 0
    producer = topic.producer()

    def send():
        nonlocal sent
        while not changing.done():
            topic.send_ids(range(sent, sent + 20), producer=producer)
            sent += 20

    def applied():
        return sum(partition["offset"] or 0 for partition in server.source()["partitions"])

    def change():
        for turn in range(5):
            if turn == 3:
                ok(remove(server))
            definition = topic.definition({"client.id": f"turn-{turn}"}, metadata=["offset"])
            ok(put(server, definition), 201 if turn in (0, 3) else 200)
            eventually(lambda before=sent: applied() > before)

    with ThreadPoolExecutor() as pool:
        changing = pool.submit(change)
        send()
        changing.result()
    server.drained(sent)
    assert ids(server) == list(range(sent))


def test_a_change_applies_to_the_records_after_it(server, broker):
    first, second = broker.topic(), broker.topic()
    first.send_ids([0])
    second.send_ids([10])
    ok(put(server, first.definition()), 201)
    server.drained(1)
    ok(put(server, first.definition(topics=[second.name], metadata=["topic"])))
    first.send_ids([1])
    server.drained(3)
    rows = server.synced().sort_by("id")
    assert rows["id"].to_pylist() == [0, 1, 10]
    assert rows["kafka_topic"].to_pylist() == [None, first.name, second.name]


def test_of_several_requests_at_once_one_adds_the_source(server, broker):
    topic = broker.topic()
    topic.send_ids(range(10))
    definitions = [topic.definition({"client.id": f"client-{n}"}) for n in range(4)]
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda definition: put(server, definition), definitions))
    assert sorted(answer.status_code for answer in answers) == [200, 200, 200, 201]
    server.drained(10)
    running = server.source()["definition"]
    server.crash_and_restart()
    assert server.source()["definition"] == running
    assert ids(server) == list(range(10))


def test_a_source_its_pause_and_its_removal_outlast_a_kill(server, broker):
    topic = broker.topic()
    ok(put(server, topic.definition()), 201)
    server.crash_and_restart()
    topic.send_ids([0])
    server.drained(1)

    ok(server.control("pause"))
    changed = topic.definition(on_error="stop")
    ok(put(server, changed))
    eventually(lambda: server.source()["state"] == "paused")
    server.crash_and_restart()
    eventually(lambda: server.source()["state"] == "paused")
    assert server.source()["definition"] == changed

    ok(remove(server))
    server.crash_and_restart()
    assert server.sources() == []
    topic.send_ids([1])
    ok(put(server, changed), 201)
    server.drained(2)
    assert ids(server) == [0, 1]


def test_until_caught_up_reads_stored_sources(server, new_server, broker):
    topic = broker.topic()
    ok(put(server, topic.definition()), 201)
    eventually(lambda: server.source()["state"] == "running")
    assert server.terminate() == 0
    topic.send_ids(range(5))
    assert new_server("--until-caught-up").run() == 0
    assert sorted(server.dataset().to_table()["id"].to_pylist()) == list(range(5))


def test_the_config_file_keeps_its_own_sources(serve, broker):
    filed, added = broker.topic(), broker.topic()
    filed.send_ids([0])
    added.send_ids([1])
    server = serve(config=filed.source('name = "filed"'))
    error(put(server, added.definition(), "filed"), 409)
    error(remove(server, "filed"), 409)
    assert ok(show(server, "filed"))["definition"] is None
    ok(put(server, added.definition(table="u")), 201)
    server.drained(2)
    assert (ids(server), ids(server, "u")) == ([0], [1])


def test_secrets_are_used_but_neither_stored_nor_shown(serve, broker):
    topic = broker.topic()
    topic.send_ids([0])
    properties = {
        "security.protocol": "sasl_ssl",
        "ssl.ca.location": str(broker.certificate),
        "sasl.mechanism": "PLAIN",
        "sasl.username": USER,
        "sasl.password": "${KAFKA_PASSWORD}",
        "debug": "security,conf",
    }
    definition = topic.definition(properties, brokers=broker.secure_address)
    variables, files = 'variables = ["KAFKA_PASSWORD"]\n', f'files = ["{broker.certificate}"]\n'
    allowed, env = f"[sources]\n{variables}{files}", {"KAFKA_PASSWORD": PASSWORD}
    server = serve(config=allowed, env=env | {"MEMWAL_LOG": "debug"})
    answer = ok(put(server, definition), 201)
    server.drained(1)
    assert answer["definition"] == definition
    assert PASSWORD not in json.dumps([answer, server.sources()]) + server.log
    assert server.terminate() == 0
    assert b"${KAFKA_PASSWORD}" in stored_bytes(server)
    assert PASSWORD.encode() not in stored_bytes(server)

    topic.send_ids([1])
    for server.config, server.env, reason in [
        (f"[sources]\n{files}", env, "KAFKA_PASSWORD"),
        (f"[sources]\n{variables}", env, "ssl.ca.location"),
        (allowed, {}, "KAFKA_PASSWORD"),
    ]:
        status = server.start().source()
        assert (status["state"], status["definition"]) == ("stopped", definition)
        assert reason in status["last_error"]
        server.control("resume")
        assert server.source()["state"] == "stopped"
        assert ids(server) == [0]
        server.kill()

    # One that cannot run can still be mended.
    ok(put(server.start(), topic.definition()))
    server.drained(2)
    assert ids(server) == [0, 1]


def test_the_command_line(server, broker, tmp_path):
    topic, file = broker.topic(), tmp_path / "source.toml"
    topic.send_ids([0])
    text = f'brokers = "{broker.address}"\ntopic = "{topic.name}"\ntable = "t"\n'
    file.write_text(text + '[properties]\nclient.id = "mine"\n')
    assert json.loads(server.command("source", "put", "s", file).stdout)["name"] == "s"
    server.drained(1)

    command = [BINARY, "source", "put", "s", "-", "--url", server.url]
    subprocess.run(command, input=text, text=True, check=True, timeout=120)
    for bad, named in [(text + 'colour = "red"', "colour"), ("not toml", file.name)]:
        file.write_text(bad)
        refused = server.command("source", "put", "s", file)
        assert refused.returncode == 1
        assert named in refused.stderr
    shown = json.loads(server.command("source", "show", "s").stdout)
    assert shown["definition"] == {"brokers": broker.address, "topic": topic.name, "table": "t"}

    assert server.command("source", "delete", "s").returncode == 0
    assert server.sources() == []
    for action in ("show", "delete"):
        assert server.command("source", action, "s").returncode == 1


@pytest.fixture(scope="module")
def nowhere():
    """An address that refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{closed.getsockname()[1]}"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("guarded")
    Authority(home, "allowed")
    Authority(home, "private")
    return home


def aws_keys(nowhere):
    keys = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "classified", "AWS_REGION": "a"}
    return ISOLATION | keys | {"AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://{nowhere}"}


@pytest.fixture(scope="module")
def guarded(home, nowhere):
    """Its one source is `s`, and no test changes that."""
    config = f"""
        [sources]
        variables = ["ALLOWED", "UNSET", "PRIVATE_PATH"]
        files = ["{home}/allowed.crt"]
    """
    for name, grant in {
        "read": 'rights = ["read"]',
        "write": 'rights = ["write"]',
        "some": 'rights = ["admin"]\ntables = ["t", "s"]',
    }.items():
        config += f'[[tokens]]\nname = "{name}"\ntoken = "token-with-rights-{name}"\n{grant}\n'
    env = {"ALLOWED": "classified value", "PRIVATE": "classified"} | aws_keys(nowhere)
    env["PRIVATE_PATH"] = f"{home}/private.crt"
    with servers(home / "data", home) as new_server:
        server = new_server(config=config, env=env, token=ADMIN).start()
        ok(put(server, {"brokers": nowhere, "topic": "t"}), 201)
        yield server
        assert "classified" not in server.log
        assert b"classified" not in stored_bytes(server)


@pytest.fixture
def definition(nowhere, home):
    def make(settings):
        """A name with a dot is a property. HOST and HOME stand for places of the test's."""
        text = json.dumps(settings).replace("HOST", nowhere).replace("HOME", str(home))
        made = {"brokers": nowhere, "topic": "u", "schema_registry": f"https://{nowhere}"}
        for key, value in json.loads(text).items():
            (made.setdefault("properties", {}) if "." in key else made)[key] = value
        return made

    return make


@pytest.fixture
def refusal(guarded, definition, nowhere):
    def attempt(settings):
        message = error(put(guarded, definition(settings)), 400)["message"]
        assert guarded.source()["definition"] == {"brokers": nowhere, "topic": "t"}
        assert "classified" not in message
        return message

    return attempt


def oauth(secret, token_url="https://HOST"):
    client = {"token_url": token_url, "client_id": "a", "client_secret": secret}
    return {"schema_registry_oauth": client}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"name": "other"}, "name"),
        ({"colour": "red"}, "colour"),
        ({"topic": "not a topic"}, "topic"),
        ({"topic_pattern": "u.*"}, "topic_pattern"),
        ({"format": "xml"}, "xml"),
        ({"start": "soon"}, "start"),
        ({"where": "id >"}, "where"),
        ({"no.such.property": "1"}, "no.such.property"),
        ({"session.timeout.ms": "soon"}, "session.timeout.ms"),
        ({"enable.auto.commit": True}, "enable.auto.commit"),
        ({"topic.auto.offset.reset": "latest"}, "auto.offset.reset"),
        ({"sasl.password": "${UNSET}"}, "UNSET"),
    ],
    ids=str,
)
def test_a_bad_definition_changes_nothing(refusal, settings, named):
    assert named in refusal(settings)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b"{}"])
def test_a_body_that_is_no_definition(guarded, body):
    headers = {"content-type": "application/json"}
    error(guarded.call("PUT", "sources/new", data=body, headers=headers), 400)
    error(show(guarded, "new"), 404)


@pytest.mark.parametrize(
    "settings",
    [
        {"sasl.password": "classified"},
        {"sasl.password": "classified${ALLOWED}"},
        {"sasl.password": "${ALLOWED}classified}"},
        {"sasl.password": "${ALLOWED}${ALLOWED}"},
        {"sasl.password": 1234},
        {"properties": {"sasl": {"password": "classified"}}},
        {"ssl.key.pem": "classified"},
        {"ssl.key.password": "classified"},
        {"sasl.oauthbearer.config": "classified"},
        {"sasl.oauthbearer.client.secret": "classified"},
        {"sasl.oauthbearer.assertion.private.key.passphrase": "classified"},
        {"sasl.oauthbearer.token.endpoint.url": "https://user:classified@HOST"},
        {"schema_registry": "https://user:classified@HOST"},
        {"schema_registry_auth": "user:classified"},
        {"schema_registry_auth": "user:classified:${ALLOWED}"},
        {"schema_registry_token": "classified"},
        {"schema_registry_headers": {"Authorization": "Bearer classified"}},
        {"schema_registry_headers": {"X-Auth-Token": "classified"}},
        {"schema_registry_headers": {"apikey": "classified"}},
        {"schema_registry": None, "schema_registry_token": "classified"},
        oauth("classified"),
        oauth("${ALLOWED}", "https://user:classified@HOST"),
    ],
    ids=str,
)
def test_a_secret_must_be_one_variable(refusal, settings):
    assert "${" in refusal(settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"brokers": "HOST${PRIVATE}"},
        {"client.id": "${ALLOWED}-${PRIVATE}"},
        {"sasl.password": "${PRIVATE}"},
        {"properties": {"sasl": {"username": "${PRIVATE}"}}},
        {"schema_registry": "https://HOST/${PRIVATE}"},
        {"schema_registry_auth": "${PRIVATE}"},
        {"schema_registry_token": "${PRIVATE}"},
        {"schema_registry_headers": {"a": "${PRIVATE}"}},
        oauth("${PRIVATE}"),
    ],
    ids=str,
)
def test_other_variables_are_refused_whether_or_not_they_are_set(refusal, settings):
    message = refusal(settings)
    assert "PRIVATE" in message
    absent = json.loads(json.dumps(settings).replace("PRIVATE", "ABSENT"))
    assert refusal(absent) == message.replace("PRIVATE", "ABSENT")


@pytest.mark.parametrize(
    "key",
    [
        "ssl.ca.location",
        "ssl.certificate.location",
        "ssl.key.location",
        "ssl.keystore.location",
        "ssl.crl.location",
        "https.ca.location",
        "sasl.oauthbearer.assertion.file",
        "sasl.oauthbearer.assertion.private.key.file",
        "sasl.oauthbearer.assertion.jwt.template.file",
        "schema_registry_ca",
        "schema_registry_certificate",
        "schema_registry_key",
    ],
)
def test_other_files_are_refused_whether_or_not_they_exist(refusal, home, key):
    message = refusal({key: "HOME/private.crt"})
    assert "files" in message
    assert refusal({key: "HOME/absent.crt"}) == message.replace("private.crt", "absent.crt")
    for path in ("HOME", "HOME/allowed.crt/../private.crt", "${PRIVATE_PATH}"):
        message = refusal({key: path})
        assert "files" in message
    assert str(home) not in message


@pytest.mark.parametrize(
    "settings",
    [
        {"plugin.library.paths": "HOME/allowed.crt"},
        {"ssl.engine.location": "HOME/allowed.crt"},
        {"ssl.engine.id": "dynamic"},
        {"ssl.providers": "default"},
        {"sasl.kerberos.kinit.cmd": "true"},
        {"sasl.kerberos.keytab": "HOME/allowed.crt"},
        {"internal.termination.signal": "9"},
        {"test.mock.num.brokers": "1"},
    ],
    ids=str,
)
def test_no_property_may_act_on_the_servers_process(refusal, settings):
    [key] = settings
    assert key in refusal(settings)


def test_the_machines_identity_must_be_allowed(refusal, definition, serve, nowhere):
    msk = {"msk_region": "eu-west-1"}
    azure = {
        "sasl.oauthbearer.metadata.authentication.type": "azure_imds",
        "sasl.oauthbearer.token.endpoint.url": "http://HOST",
    }
    for settings in (msk, azure):
        assert "machine_identity" in refusal(settings)
    server = serve(config="[sources]\nmachine_identity = true", env=aws_keys(nowhere))
    ok(put(server, definition(msk)), 201)


def test_by_default_no_variable_and_no_file_is_allowed(serve, definition):
    server = serve(env={"ALLOWED": "classified"})
    for settings in ({"sasl.password": "${ALLOWED}"}, {"ssl.ca.location": "HOME/allowed.crt"}):
        error(put(server, definition(settings)), 400)
    assert server.sources() == []


@pytest.mark.parametrize(
    "settings",
    [
        {"schema_registry_auth": "${ALLOWED}"},
        {"schema_registry_auth": "user:${ALLOWED}"},
        {"schema_registry_headers": {"authorization": "${ALLOWED}", "a": "plain"}},
        {"schema_registry_token": "${ALLOWED}", "schema_registry_ca": "HOME/allowed.crt"},
        oauth("${ALLOWED}"),
    ],
    ids=str,
)
def test_what_the_config_file_allows_is_taken(guarded, definition, settings):
    added = ok(put(guarded, definition(settings), "new"), 201)
    ok(remove(guarded, "new"))
    assert added["definition"] == definition(settings)


@pytest.mark.parametrize(
    "key", ["session.timeout.ms", "security.protocol", "builtin.features", "schema_registry"]
)
def test_an_error_does_not_show_a_variables_value(refusal, key):
    assert "classified" not in refusal({key: "${ALLOWED}"})


def test_the_status_does_not_show_a_variables_value(serve, broker):
    topic = broker.topic()
    topic.send_ids([0])
    env = {"GROUP": "classified-group", "MEMWAL_LOG": "debug"}
    server = serve(config='[sources]\nvariables = ["GROUP"]', env=env)
    ok(put(server, topic.definition({"group.id": "${GROUP}"})), 201)
    server.drained(1)
    assert broker.shares("classified-group") == [1]
    assert "classified" not in json.dumps(server.sources()) + server.log


def test_only_an_admin_of_all_tables_changes_sources(guarded, definition):
    for name in ("read", "write", "some"):
        client = guarded.holding(f"token-with-rights-{name}")
        error(put(client, definition({"table": "t"})), 403)
        error(remove(client), 403)
        assert show(client).status_code == (200 if name == "read" else 403)
        assert client.command("source", "delete", "s").returncode == 4
    assert guarded.source()["definition"]["topic"] == "t"
