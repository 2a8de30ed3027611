"""Without `ssl.ca.location`, a source trusts the authorities that the system trusts."""

import shlex
import shutil

import pytest

import support.server
from support.kafka import PASSWORD, USER
from support.waiting import eventually

NO_OVERRIDES = {"SSL_CERT_FILE": None, "SSL_CERT_DIR": None}


def secure_source(broker):
    topic = broker.topic()
    topic.send_ids([1])
    properties = f"""
        security.protocol = "sasl_ssl"
        sasl.mechanism = "PLAIN"
        sasl.username = "{USER}"
        sasl.password = "{PASSWORD}"
    """
    return topic.source(properties=properties).replace(broker.address, broker.secure_address)


def assert_connects(server):
    eventually(lambda: server.source()["state"] == "running" or server.source()["last_error"])
    assert server.source()["last_error"] is None
    server.drained(1)
    assert server.rows() == {1: "v1"}


@pytest.fixture
def system_store(tmp_path, monkeypatch):
    """Servers see this directory as /etc/ssl/certs, in a mount namespace of their own."""
    store, wrapper = tmp_path / "certs", tmp_path / "memwal"
    store.mkdir()
    inside = 'mount --bind "$0" /etc/ssl/certs && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", inside, str(store)]
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join([*command, support.server.BINARY])} "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setattr(support.server, "BINARY", str(wrapper))
    return store


def test_an_authority_in_the_systems_store_is_trusted(serve, broker, system_store):
    shutil.copy(broker.certificate, system_store / "ca-certificates.crt")
    assert_connects(serve(config=secure_source(broker), env=NO_OVERRIDES))


def test_an_authority_that_the_environment_names_is_trusted(serve, broker):
    env = NO_OVERRIDES | {"SSL_CERT_FILE": str(broker.certificate)}
    assert_connects(serve(config=secure_source(broker), env=env))


def test_any_other_authority_is_refused(serve, broker):
    server = serve(config=secure_source(broker), env=NO_OVERRIDES)
    eventually(lambda: "certificate verify failed" in (server.source()["last_error"] or ""))
    assert not server.path().exists()
