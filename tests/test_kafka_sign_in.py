"""Signing in to brokers and registries with tokens and certificates."""

import json
import os
import socket

import pytest
from cryptography.hazmat.primitives import serialization

from support import msk
from support.certificates import Authority
from support.disk import compile_shim
from support.identity import CLIENT_ID, CLIENT_SECRET, GuardedRegistry, Provider, Signer, basic
from support.records import record
from support.s3 import ISOLATION
from support.server import memwal, ok
from support.waiting import eventually

# Every secret here has this word in it.
CLASSIFIED = "classified"
LOUD = {"MEMWAL_LOG": "debug"}
WRONG_SECRET = "classified-wrong-secret"


def rows_up_to(count):
    return {n: f"v{n}" for n in range(count)}


def complaint(server, text):
    eventually(lambda: text in (server.source()["last_error"] or ""))


def assert_discreet(server, *secrets):
    shown = json.dumps([server.sources(), server.errors()]) + server.log
    assert [secret for secret in [CLASSIFIED, *secrets] if secret in shown] == []


@pytest.fixture
def identity(tmp_path):
    return Authority(tmp_path).issue()


@pytest.fixture
def provider(broker, identity):
    with Provider(broker.signer, identity) as provider:
        yield provider


def oidc_source(topic, provider, authority):
    broker = topic.broker
    properties = f"""
        security.protocol = "sasl_ssl"
        ssl.ca.location = "{broker.certificate}"
        https.ca.location = "{authority}"
        sasl.mechanism = "OAUTHBEARER"
        sasl.oauthbearer.method = "oidc"
        sasl.oauthbearer.client.id = "{CLIENT_ID}"
        sasl.oauthbearer.client.secret = "${{CLIENT_SECRET}}"
        sasl.oauthbearer.token.endpoint.url = "{provider.url}"
        sasl.oauthbearer.scope = "orders"
        debug = "security,conf"
    """
    return topic.source(properties=properties).replace(broker.address, broker.token_address)


def test_records_flow_after_the_first_tokens_have_expired(serve, broker, provider, identity):
    topic, provider.lifetime = broker.topic(), 6
    topic.send_ids([0])
    config = oidc_source(topic, provider, identity.authority)
    server = serve(config=config, env=LOUD | {"CLIENT_SECRET": CLIENT_SECRET})
    server.drained(1)
    provider.outlive_tokens()
    topic.send_ids([1])
    server.drained(2)

    # A paused source has no consumer to poll, and still needs tokens to measure its lag.
    ok(server.control("pause"))
    provider.outlive_tokens()
    topic.send_ids([2])
    eventually(lambda: server.source()["lag"] == 1)
    ok(server.control("resume"))
    server.drained(3)
    assert server.rows() == rows_up_to(3)
    assert {form["scope"] for form in provider.forms} == {"orders"}
    assert_discreet(server, *provider.issued)


def test_a_source_outlasts_an_outage_of_the_provider(serve, broker, provider, identity):
    topic, provider.lifetime = broker.topic(), 4
    topic.send_ids([0])
    config = oidc_source(topic, provider, identity.authority)
    server = serve(config=config, env={"CLIENT_SECRET": CLIENT_SECRET})
    server.drained(1)
    provider.outage = 400
    provider.outlive_tokens()
    eventually(lambda: server.source()["state"] == "stalled")
    topic.send_ids([1])
    provider.outage, provider.lifetime = None, 600
    server.drained(2)
    assert server.rows() == rows_up_to(2)
    eventually(lambda: server.source()["last_error"] is None)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("secret", "invalid_client"), ("signer", "invalid_token"), ("authority", "certificate")],
)
def test_a_refused_sign_in_says_why(serve, broker, provider, identity, fault, reason):
    secret = WRONG_SECRET if fault == "secret" else CLIENT_SECRET
    authority = broker.certificate if fault == "authority" else identity.authority
    if fault == "signer":
        provider.signer = Signer()
    topic = broker.topic()
    topic.send_ids([0])
    config = oidc_source(topic, provider, authority)
    server = serve(config=config, env=LOUD | {"CLIENT_SECRET": secret})
    complaint(server, reason)
    assert server.source()["state"] == "stalled"
    assert not server.path().exists()
    assert bool(provider.forms) == (fault != "authority")
    assert_discreet(server, basic(f"{CLIENT_ID}:{secret}").split()[1], *provider.issued)


def mutual_source(topic, properties):
    broker = topic.broker
    properties += f"""
        security.protocol = "ssl"
        ssl.ca.location = "{broker.certificate}"
        debug = "security,conf"
    """
    return topic.source(properties=properties).replace(broker.address, broker.mutual_address)


def key_files(client):
    return f'ssl.certificate.location = "{client.certificate}"\nssl.key.location = "{client.key}"\n'


def encrypt(path, password):
    key = serialization.load_pem_private_key(path.read_bytes(), None)
    cipher = serialization.BestAvailableEncryption(password.encode())
    pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    path.write_bytes(key.private_bytes(pem, pkcs8, cipher))


@pytest.mark.parametrize("form", ["files", "encrypted key", "variables"])
def test_a_client_certificate(serve, broker, form):
    client, topic = broker.authority.issue("client"), broker.topic()
    topic.send_ids([0])
    properties, env = key_files(client), {}
    if form == "encrypted key":
        encrypt(client.key, "classified-passphrase")
        properties += 'ssl.key.password = "classified-passphrase"'
    if form == "variables":
        properties = 'ssl.certificate.pem = "${CERTIFICATE}"\nssl.key.pem = "${KEY}"'
        env = {"CERTIFICATE": client.certificate.read_text(), "KEY": client.key.read_text()}
    server = serve(config=mutual_source(topic, properties), env=LOUD | env)
    server.drained(1)
    assert server.rows() == rows_up_to(1)
    assert_discreet(server, client.key.read_text().splitlines()[1])


def test_a_client_certificate_from_another_authority_is_refused(serve, broker, identity):
    topic = broker.topic()
    topic.send_ids([0])
    server = serve(config=mutual_source(topic, key_files(identity)))
    complaint(server, "alert")
    assert not server.path().exists()


AWS_KEY, AWS_SECRET, AWS_SESSION = "AKIDEXAMPLE", "classified/aws+secret", "classified/a+b=c d"


@pytest.fixture
def doorman():
    with msk.Doorman() as doorman:
        yield doorman


@pytest.fixture
def serve_msk(serve, doorman):
    def start(env, properties='security.protocol = "sasl_plaintext"'):
        config = f"""
            [[kafka]]
            brokers = "{doorman.address}"
            topic = "t"
            msk_region = "eu-west-1"
            [kafka.properties]
            {properties}
        """
        unset = {name: None for name in os.environ if name.startswith("AWS_")}
        keys = {"AWS_ACCESS_KEY_ID": AWS_KEY, "AWS_SECRET_ACCESS_KEY": AWS_SECRET}
        local = {"AWS_REGION": "us-east-1", "AWS_EC2_METADATA_SERVICE_ENDPOINT": unused}
        return serve(config=config, env=unset | ISOLATION | local | keys | env)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        unused = f"http://127.0.0.1:{closed.getsockname()[1]}"
        yield start


@pytest.mark.parametrize("session", [None, AWS_SESSION], ids=["user", "role"])
def test_the_token_for_msk_is_what_botocore_signs(serve_msk, doorman, session):
    server = serve_msk(LOUD | {"AWS_SESSION_TOKEN": session})
    complaint(server, msk.REFUSAL)
    for token in set(doorman.tokens):
        msk.assert_signed(token, "eu-west-1", AWS_KEY, AWS_SECRET, session)
    assert_discreet(server, *doorman.tokens)


def test_the_token_for_msk_is_signed_anew_before_it_expires(serve_msk, doorman, tmp_path):
    # librdkafka reads the time by another call, so to it each token has 5 seconds left.
    clock = {"LD_PRELOAD": str(compile_shim(tmp_path, "clock")), "CLOCK_BEHIND_SECONDS": "895"}
    serve_msk(clock)
    first = msk.signed_at(eventually(lambda: doorman.tokens)[0])
    eventually(lambda: (msk.signed_at(doorman.tokens[-1]) - first).total_seconds() > 5)
    msk.assert_signed(doorman.tokens[-1], "eu-west-1", AWS_KEY, AWS_SECRET)


def test_the_token_for_msk_goes_only_over_tls_by_default(serve_msk, doorman):
    serve_msk({}, properties="")
    assert eventually(lambda: doorman.first_bytes)[0] == msk.TLS_HANDSHAKE
    assert doorman.tokens == []


def test_msk_without_credentials_says_so(serve_msk, doorman):
    server = serve_msk({"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None})
    complaint(server, "credentials")
    assert doorman.tokens == []


def send_with_new_schema(topic, registry, n):
    """The source has to ask the registry before it can read this record."""
    schema = json.dumps(record(f"Row{n}", id="long", v="string"))
    schema_id = registry.register(f"{topic.name}-value", {"schema": schema})["id"]
    # Avro doubles small integers and lengths.
    topic.send([b"\0" + schema_id.to_bytes(4) + bytes([2 * n, 4]) + b"v%d" % n])


def registry_source(topic, registry, authority, settings=""):
    return topic.source(f"""
        format = "avro"
        schema_registry = "{registry.url}"
        {f'schema_registry_ca = "{authority}"' if authority else ""}
        {settings}
    """)


def registry_oauth(provider):
    client = f'client_id = "{CLIENT_ID}", client_secret = "${{CLIENT_SECRET}}"'
    return f'schema_registry_oauth = {{token_url = "{provider.url}", {client}, scope = "schemas"}}'


def test_a_registry_with_a_fixed_token_and_headers(serve, broker, identity):
    topic, accepted = broker.topic(), set()
    settings = """
        schema_registry_token = "${TOKEN}"
        schema_registry_headers = {target-sr-cluster = "${CLUSTER}"}
    """
    with GuardedRegistry(identity, accepted.__contains__) as registry:
        send_with_new_schema(topic, registry, 0)
        config = registry_source(topic, registry, identity.authority, settings)
        server = serve(config=config, env=LOUD | {"TOKEN": "classified-token", "CLUSTER": "one"})
        complaint(server, "401")
        assert_discreet(server)
        accepted.add("classified-token")
        server.drained(1)
    assert server.rows() == rows_up_to(1)
    assert {call["target-sr-cluster"] for call in registry.calls} == {"one"}
    assert not server.path("t_dead_letters").exists()


def test_a_registrys_token_is_kept_until_it_expires_or_is_refused(
    serve, broker, provider, identity
):
    topic = broker.topic()
    with GuardedRegistry(identity, provider.accepts) as registry:
        config = registry_source(topic, registry, identity.authority, registry_oauth(provider))
        server = serve(config=config, env=LOUD | {"CLIENT_SECRET": CLIENT_SECRET})

        def read(n):
            send_with_new_schema(topic, registry, n)
            server.drained(n + 1)

        read(0)
        read(1)
        assert provider.forms == [{"grant_type": "client_credentials", "scope": "schemas"}]

        [revoked] = provider.issued
        provider.issued[revoked], provider.lifetime = 0, 3
        read(2)
        assert registry.refused == 1

        provider.outlive_tokens()
        provider.lifetime = 600
        read(3)
        assert registry.refused == 1
    assert server.rows() == rows_up_to(4)
    assert_discreet(server, *provider.issued)


def test_a_wrong_secret_for_the_registry_says_why(serve, broker, provider, identity):
    topic = broker.topic()
    with GuardedRegistry(identity, provider.accepts) as registry:
        send_with_new_schema(topic, registry, 0)
        config = registry_source(topic, registry, identity.authority, registry_oauth(provider))
        server = serve(config=config, env=LOUD | {"CLIENT_SECRET": WRONG_SECRET})
        complaint(server, "401")
        assert "token" in server.source()["last_error"]
    assert registry.calls == []
    assert not server.path("t_dead_letters").exists()
    assert_discreet(server, basic(f"{CLIENT_ID}:{WRONG_SECRET}").split()[1])


def test_a_registry_and_its_client_check_each_others_certificates(serve, broker, tmp_path):
    authority, topic = Authority(tmp_path), broker.topic()
    client = authority.issue("client")
    certificate = f"""
        schema_registry_certificate = "{client.certificate}"
        schema_registry_key = "${{KEY_FILE}}"
    """
    env = {"KEY_FILE": str(client.key)}
    with GuardedRegistry(authority.issue(), lambda _: True, asks_for_certificate=True) as registry:
        send_with_new_schema(topic, registry, 0)
        for trusted, settings in [(None, certificate), (authority.certificate, "")]:
            server = serve(config=registry_source(topic, registry, trusted, settings), env=env)
            complaint(server, "registry")
            assert trusted or "certificate" in server.source()["last_error"]
            assert server.terminate() == 0
        assert registry.calls == []
        config = registry_source(topic, registry, authority.certificate, certificate)
        server = serve(config=config, env=env)
        server.drained(1)
    assert server.rows() == rows_up_to(1)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ('schema_registry_token = "classified"\nschema_registry_auth = "a:classified"', "_token"),
        ('schema_registry_token = "classified\\n"', "schema_registry_token"),
        ('schema_registry_oauth = {client_id = "a", client_secret = "classified"}', "token_url"),
        ('schema_registry_headers = {"a b" = "classified"}', "schema_registry_headers"),
        ('schema_registry_certificate = "${HERE}/server.crt"', "schema_registry_key"),
        ('schema_registry_ca = "${HERE}/absent.crt"', "schema_registry_ca"),
        ('schema_registry_ca = "${HERE}/server.key"', "schema_registry_ca"),
    ],
)
def test_bad_settings_for_a_registry_are_named(tmp_path, identity, doorman, settings, named):
    config = tmp_path / "memwal.toml"
    config.write_text(f"""
        [[kafka]]
        brokers = "{doorman.address}"
        topic = "t"
        schema_registry = "https://{doorman.address}"
        {settings}
    """)
    result = memwal("config", "check", "--config", config, env={"HERE": str(tmp_path)})
    assert result.returncode == 1
    assert named in result.stderr
    assert CLASSIFIED not in result.stderr


@pytest.mark.parametrize("key", ["group.protocol", '"group.protocol"'], ids=["bare", "quoted"])
def test_the_new_group_protocol(serve, broker, key):
    topic = broker.topic(partitions=2)
    config = f"""
        [[kafka]]
        brokers = "{broker.address}"
        topic = "{topic.name}"
        table = "t"
        [kafka.properties]
        {key} = "consumer"
    """
    topic.send_ids(range(50))
    server = serve(config=config)
    server.drained(50)
    group = server.source()["group"]
    assert broker.admin.describe_consumer_groups([group])[group].result().type.name == "CONSUMER"

    server.kill()
    topic.send_ids(range(50, 100))
    server.start().drained(100)
    ok(server.control("pause"))
    eventually(lambda: broker.shares(group) == [])
    topic.send_ids(range(100, 150))
    ok(server.control("resume"))
    server.drained(150)
    assert server.rows() == rows_up_to(150)
