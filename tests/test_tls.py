"""HTTPS, for other clients and for the commands."""

import socket
from dataclasses import replace

import pytest
import requests

from support.certificates import Authority
from support.server import error, memwal, ok, servers

ROW = {"id": 1, "v": "a"}


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    home = tmp_path_factory.mktemp("secure")
    with servers(home / "data", home) as new_server:
        server = new_server(tls=Authority(home).issue(), token="a-token-with-all-rights").start()
        server.write(ROW, key="id")
        yield server


def test_rows_go_in_and_out_over_https(secure):
    assert secure.url.startswith("https://127.0.0.1:")
    rows = [{"id": key, "v": str(key) * 1000} for key in range(1000)]
    secure.write(rows, "large", key="id")
    assert secure.sql("SELECT * FROM large ORDER BY id") == rows
    error(secure.holding(None).call("GET", "tables"), 401)
    assert ok(secure.call("GET", "tables/t/rows/1", headers={"origin": secure.url})) == ROW


def test_plain_http_is_not_served(secure):
    with pytest.raises(requests.ConnectionError):
        requests.get(f"http://{secure.address}/healthz", timeout=60)
    assert secure.lookup([1]) == [ROW]


def test_a_stalled_handshake_holds_nobody_up(secure):
    address = ("127.0.0.1", int(secure.address.rpartition(":")[2]))
    with socket.create_connection(address) as silent, socket.create_connection(address) as partial:
        partial.sendall(b"\x16\x03\x01\x02\x00\x01")
        assert secure.lookup([1]) == [ROW]
        # Both are still open, so the answer did not wait for them to time out.
        for stalled in (silent, partial):
            with pytest.raises(BlockingIOError):
                stalled.recv(1, socket.MSG_DONTWAIT)


def test_commands_trust_the_authority_that_they_are_given(secure, tmp_path):
    (tmp_path / "rows.csv").write_text("id,v\n1,a\n")
    assert secure.command("load", "loaded", tmp_path / "rows.csv", "--key", "id").returncode == 0
    query = ["sql", "SELECT * FROM loaded", "--format", "csv"]
    assert secure.command(*query).stdout == "id,v\n1,a\n"

    query += ["--url", secure.url, "--token", secure.token]
    assert memwal(*query, env={"MEMWAL_CA_CERT": secure.tls.authority}).stdout == "id,v\n1,a\n"
    for flags in ([], ["--ca-cert", Authority(tmp_path, "other").certificate]):
        refused = memwal(*query, *flags)
        assert (refused.returncode, refused.stdout) == (1, "")
        assert "certificate" in refused.stderr


def test_commands_refuse_a_certificate_for_another_name(serve, tmp_path):
    refused = serve(tls=Authority(tmp_path).issue(host="memwal.example.com")).command("status")
    assert refused.returncode == 1
    assert "certificate" in refused.stderr


def test_the_files_may_be_named_in_the_config_and_in_variables(serve, tmp_path):
    tls = Authority(tmp_path).issue()
    server = serve(config=f'[tls]\ncert = "{tls.certificate}"', env={"MEMWAL_TLS_KEY": tls.key})
    assert server.request("GET", "/readyz", verify=str(tls.authority)).status_code == 200


@pytest.mark.parametrize(
    ("part", "file"),
    [
        ("certificate", "missing"),
        ("certificate", "text"),
        ("certificate", "other.key"),
        ("key", "missing"),
        ("key", "text"),
        ("key", "other.crt"),
        ("key", "other.key"),
    ],
)
def test_a_bad_file_is_named_before_the_data_is_touched(new_server, location, tmp_path, part, file):
    authority = Authority(tmp_path)
    authority.issue("other")
    (tmp_path / "text").write_text("not PEM")
    server = new_server(tls=replace(authority.issue(), **{part: tmp_path / file}))
    assert server.run() == 1
    assert str(tmp_path / file) in server.log
    assert not location.exists()


def test_a_missing_setting_is_named(location, tmp_path):
    tls = Authority(tmp_path).issue()
    certificate, key = ["--tls-cert", tls.certificate], ["--tls-key", tls.key]
    cluster = ["--cluster", "c", "--kubeconfig", tmp_path / "kubeconfig"]
    check = ["config", "check", "--data", location, "--listen", "127.0.0.1:0"]
    for flags, missing in [
        (certificate, "--tls-key"),
        (key, "--tls-cert"),
        (certificate + key + cluster, "--tls-ca"),
    ]:
        result = memwal(*check, *flags, env={"MEMWAL_CLUSTER_SECRET": "x" * 16})
        assert result.returncode == 1
        assert missing in result.stderr
