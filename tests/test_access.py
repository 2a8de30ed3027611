"""Tokens, their rights, and what a browser may do."""

import re

import pytest

from support.server import error, memwal, ok, servers

GRANTS = {
    "read": 'rights = ["read"]',
    "write": 'rights = ["write"]',
    "admin": 'rights = ["admin"]',
    "read-some": 'rights = ["read"]\ntables = ["t", "events_*"]',
    "write-some": 'rights = ["write"]\ntables = ["t", "new_*"]',
    "admin-some": 'rights = ["admin"]\ntables = ["t", "scratch"]',
}
HOLDERS = {"read": {"read", "admin"}, "write": {"write", "admin"}, "admin": {"admin"}}
TABLES = ["events", "events_1", "secret", "t", "t_dead_letters"]
OPEN = {"/healthz", "/readyz", "/openapi.json", "/", "/console/{file}"}
ROW = {"id": 1, "v": "a"}


def token(name):
    return f"classified-token-{name}"


def section(name, text, grant='rights = ["read"]'):
    return f'[[tokens]]\nname = "{name}"\ntoken = "{text}"\n{grant}\n'


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    home = tmp_path_factory.mktemp("guarded")
    config = "".join(section(name, token(name), grant) for name, grant in GRANTS.items())
    config = config.replace(f'"{token("read")}"', '"${READ_TOKEN}"')
    with servers(home / "data", home) as new_server:
        env = {"READ_TOKEN": token("read")}
        server = new_server(config=config, env=env, token=token("root")).start()
        for table in TABLES:
            server.write(ROW, table, key="id")
        yield server
        assert "classified" not in server.log


@pytest.fixture(scope="module")
def unguarded(tmp_path_factory):
    home = tmp_path_factory.mktemp("unguarded")
    with servers(home / "data", home) as new_server:
        server = new_server(config='allowed_hosts = ["memwal.example.com"]').start()
        server.write(ROW, key="id")
        yield server


def attempt(client, method, path):
    """Names a table or source that does not exist and sends no body, so nothing changes."""
    return client.request(method, re.sub(r"\{.*?\}", "absent", path))


def admitted(server, method, path):
    """The grants that get past the guard."""
    answers = {name: attempt(server.holding(token(name)), method, path) for name in GRANTS}
    assert 401 not in {answer.status_code for answer in answers.values()}
    return {name for name, answer in answers.items() if answer.status_code != 403}


def table_names(client):
    return sorted(table["name"] for table in ok(client.call("GET", "tables"))["tables"])


def test_every_operation_but_the_open_ones_needs_a_token(guarded):
    closed = [each for each in guarded.holding(None).operations() if each[1] not in OPEN]
    assert len(closed) > 30
    for operation in closed:
        for text in (None, token("unknown")):
            answer = attempt(guarded.holding(text), *operation)
            assert answer.status_code == 401, operation
            assert answer.headers["www-authenticate"].startswith("Bearer")
    for path in OPEN:
        assert guarded.holding(None).request("GET", path.format(file="api.js")).status_code == 200


def test_every_operation_needs_the_right_that_it_states(guarded):
    for (method, path), operation in guarded.operations().items():
        if operation["x-right"] in HOLDERS:
            names = admitted(guarded, method, path)
            assert names & HOLDERS.keys() == HOLDERS[operation["x-right"]], (method, path)
        if re.match(r"/api/v1/tables/\{|/v1/table/\{", path):
            assert admitted(guarded, method, path) <= HOLDERS.keys(), (method, path)


@pytest.mark.parametrize(
    ("right", "routes"),
    [
        ("read", "GET rows/9, POST lookup, POST search, GET versions, GET changes"),
        ("write", "POST rows, DELETE rows/9, POST backfill, POST sync"),
        ("admin", "PATCH columns/x, DELETE columns/x, POST optimize, POST purge, POST resume"),
    ],
)
def test_rights_on_a_table(guarded, right, routes):
    for method, route in map(str.split, routes.split(", ")):
        expected = HOLDERS[right] | {f"{name}-some" for name in HOLDERS[right]}
        assert admitted(guarded, method, f"/api/v1/tables/t/{route}") == expected, route
        assert admitted(guarded, method, f"/api/v1/tables/secret/{route}") == HOLDERS[right], route


def test_rights_beyond_a_table(guarded):
    assert admitted(guarded, "GET", "/api/v1/tables/t") == GRANTS.keys()
    assert admitted(guarded, "GET", "/api/v1/tables/secret") == HOLDERS.keys()
    for method in ("PUT", "DELETE"):
        assert admitted(guarded, method, "/api/v1/tables/scratch") == {"admin", "admin-some"}
    for path in ("/api/v1/sources", "/api/v1/cluster", "/metrics"):
        assert admitted(guarded, "GET", path) == {"read", "admin"}, path
    for action in ("pause", "resume", "reset", "replay"):
        assert admitted(guarded, "POST", f"/api/v1/sources/t/{action}") == {"admin"}, action


def test_a_token_sees_only_its_tables(guarded):
    reader = guarded.holding(token("read-some"))
    assert table_names(reader) == ["events_1", "t"]
    assert table_names(guarded.holding(token("write-some"))) == ["t"]
    assert table_names(guarded.holding(token("write"))) == TABLES
    assert reader.lookup([1], "events_1") == [ROW]
    for table in ("events", "t_dead_letters", "T", "%73ecret"):
        assert error(reader.call("GET", f"tables/{table}/rows/1"), 403)["code"] == "forbidden"
    present, absent = (reader.call("GET", f"tables/{table}") for table in ("secret", "absent"))
    assert present.text.replace("secret", "absent") == absent.text


def test_a_token_goes_in_either_header_and_nowhere_else(guarded):
    nobody, text = guarded.holding(None), token("read")
    for headers in ({"x-api-key": text}, {"authorization": f"bearer {text}"}):
        assert ok(nobody.call("GET", "tables/t/rows/1", headers=headers)) == ROW
    for value in (text, f"Basic {text}", "Bearer", f"Bearer {text[:-1]}", f"Bearer {text}x", "é"):
        refusal = error(nobody.call("GET", "tables", headers={"authorization": value}), 401)
        assert refusal["code"] == "unauthorized"
        assert "classified" not in refusal["message"]
    error(nobody.call("GET", "tables", params={"token": text}, cookies={"token": text}), 401)


def test_no_token_opens_the_routes_between_nodes(guarded):
    for path in ("/internal/call", "/internal/source"):
        error(guarded.request("POST", path), 401)


def test_a_writer_may_create_its_tables_and_add_columns(guarded):
    writer = guarded.holding(token("write-some"))
    writer.write({"id": 1}, "new_1", key="id")
    writer.write(ROW, "new_1")
    assert guarded.rows("new_1") == {1: "a"}
    error(writer.call("DELETE", "tables/new_1"), 403)
    ok(guarded.call("DELETE", "tables/new_1"))


@pytest.mark.parametrize(("name", "status"), [("unknown", 401), ("read", 403), ("admin-some", 403)])
def test_a_refused_request_changes_nothing(guarded, name, status):
    client, definition = guarded.holding(token(name)), guarded.definition("secret")
    for answer in [
        client.post({"id": 1, "v": "b", "more": 1}, "secret"),
        client.post([{"id": key, "v": "b" * 1000} for key in range(4000)], "secret"),
        client.post(ROW, "created", key="id"),
        client.backfill({"id": 1, "v": "b"}, "secret"),
        client.column("DELETE", "v", "secret"),
        client.define("secret", **definition | {"shards": 2}),
        client.call("DELETE", "tables/secret/rows/1"),
        client.call("DELETE", "tables/secret"),
    ]:
        error(answer, status)
    assert guarded.sql("SELECT * FROM secret") == [ROW]
    assert guarded.definition("secret") == definition
    assert not guarded.path("created").exists()


@pytest.mark.parametrize(
    "query",
    [
        "SELECT * FROM secret",
        "SELECT count(*) FROM SECRET",
        'SELECT * FROM "secret"',
        "SELECT * FROM 'secret'",
        "SELECT * FROM `secret`",
        'SELECT * FROM "secret@1"',
        "SELECT * FROM public.secret",
        "SELECT * FROM memwal.public.secret",
        "SELECT * FROM secret AS t",
        "FROM secret",
        "SELECT t.id FROM t JOIN secret USING (id)",
        "SELECT t.id FROM t, secret WHERE false",
        "SELECT * FROM t UNION ALL SELECT * FROM secret",
        "SELECT * FROM (SELECT * FROM secret) AS t",
        "SELECT (SELECT max(v) FROM secret)",
        "SELECT * FROM t WHERE id IN (SELECT id FROM secret)",
        "SELECT * FROM t WHERE EXISTS (SELECT 1 FROM secret WHERE secret.id = t.id)",
        "WITH t AS (SELECT * FROM secret) SELECT * FROM t",
        "WITH unused AS (SELECT * FROM secret) SELECT 1",
        "WITH secret AS (SELECT * FROM secret) SELECT * FROM secret",
        "WITH secret AS (SELECT 1) SELECT * FROM public.secret",
        "SELECT * FROM (WITH secret AS (SELECT 1 AS n) SELECT * FROM secret) AS a, secret",
        "WITH RECURSIVE r AS (SELECT id FROM secret UNION ALL SELECT id FROM r WHERE false) FROM r",
        "SELECT * FROM generate_series(1, 2) WHERE value IN (SELECT id FROM secret)",
        "EXPLAIN SELECT * FROM secret",
        "EXPLAIN ANALYZE SELECT * FROM secret",
        "DESCRIBE secret",
        "SHOW COLUMNS FROM secret",
    ],
)
def test_sql_needs_the_right_however_it_names_a_table(guarded, query):
    def run(name, table):
        sql = query.replace("secret", table).replace("SECRET", table.upper())
        return guarded.holding(token(name)).call("POST", "sql", json={"sql": sql})

    ok(run("read-some", "events_1"))
    for table in ("secret", "absent"):
        assert error(run("read-some", table), 403)["code"] == "forbidden"
    error(run("write", "secret"), 403)


def test_sql_has_no_side_door_to_a_table(guarded):
    reader = guarded.holding(token("read-some"))
    for query in [
        "SELECT * FROM secret()",
        "SELECT * FROM generate_series(1, (SELECT max(id) FROM secret))",
        "SHOW CREATE TABLE secret",
        f"SELECT * FROM '{guarded.path('secret')}'",
        'SELECT * FROM "events_1/../secret"',
    ]:
        assert reader.call("POST", "sql", json={"sql": query}).status_code in (400, 403), query
    assert reader.sql("WITH secret AS (SELECT 7 AS n) SELECT * FROM secret") == [{"n": 7}]


@pytest.mark.parametrize("view", [None, "tables", "columns", "views"])
def test_sql_lists_only_readable_tables(guarded, view):
    def listed(name):
        query = f"SELECT * FROM information_schema.{view}" if view else "SHOW TABLES"
        rows = guarded.holding(token(name)).sql(query)
        return sorted({row["table_name"] for row in rows if row["table_schema"] == "public"})

    assert listed("read") == TABLES
    assert listed("read-some") == ["events_1", "t"]


def test_errors_are_shown_to_those_who_may_read_their_table(guarded):
    for table in ("t", "secret"):
        error(guarded.post({"id": "one"}, table), 422)
    error(guarded.call("POST", "sql", json={"sql": "SELECT nothing FROM secret"}), 400)
    everything = guarded.holding(token("read")).errors()
    assert [entry["table"] for entry in everything[:3]] == [None, "secret", "t"]
    own = [entry for entry in everything if entry["table"] in ("t", "events_1")]
    assert guarded.holding(token("read-some")).errors() == own


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://elsewhere.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "https://memwal.example.com.elsewhere.example"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
    ],
    ids=str,
)
def test_a_page_from_elsewhere_is_refused(guarded, unguarded, headers):
    for server in (guarded, unguarded):
        asking = headers | {"access-control-request-method": "POST"}
        answers = [
            server.call("GET", "tables/t/rows/1", headers=headers),
            server.post(b'{"id": 1, "v": "b"}', headers=headers),
            server.request("POST", "/v1/table/t/drop", headers=headers),
            server.request("GET", "/metrics", headers=headers),
            server.call("OPTIONS", "tables/t/rows", headers=asking),
        ]
        assert [answer.status_code for answer in answers[:-1]] == [403] * 4
        assert not [name for each in answers for name in each.headers if "access-control" in name]
        assert server.lookup([1]) == [ROW]


def test_own_pages_and_links_to_the_console_pass(unguarded):
    for headers in [
        {"origin": unguarded.url, "sec-fetch-site": "same-origin"},
        {"origin": "https://memwal.example.com"},
        {"sec-fetch-site": "none"},
        {"authorization": "Bearer anything"},
    ]:
        assert ok(unguarded.call("GET", "tables/t/rows/1", headers=headers)) == ROW
    assert unguarded.request("GET", "/", {"sec-fetch-site": "cross-site"}).status_code == 200


def test_without_tokens_a_foreign_host_name_is_refused(guarded, unguarded):
    def get(server, host):
        return server.call("GET", "tables/t/rows/1", headers={"host": host})

    for host in ("localhost", "LOCALHOST:80", "a.localhost:1", "[::1]:1", "memwal.example.com:443"):
        assert ok(get(unguarded, host)) == ROW
    for host in ("a.example", "localhost.a.example", "notlocalhost", "127.0.0.1.a.example:1"):
        assert "allowed_hosts" in error(get(unguarded, host), 403)["message"]
        assert ok(get(guarded, host)) == ROW


@pytest.fixture
def check(tmp_path):
    def run(config, listen="127.0.0.1:0", *flags, env=None):
        (tmp_path / "memwal.toml").write_text(config)
        files = ["--config", tmp_path / "memwal.toml", "--data", tmp_path / "data"]
        return memwal("config", "check", *files, "--listen", listen, *flags, env=env)

    return run


@pytest.mark.parametrize("listen", ["0.0.0.0:0", "[::]:0"])
def test_listening_beyond_loopback_needs_a_token_or_a_waiver(check, listen):
    refused = check("", listen)
    assert refused.returncode == 1
    assert "--no-auth" in refused.stderr
    for result in [
        check("", listen, "--no-auth"),
        check("", listen, env={"MEMWAL_NO_AUTH": "true"}),
        check("no_auth = true", listen),
        check("", listen, "--token", token("a")),
        check(section("a", token("a")), listen),
    ]:
        assert result.returncode == 0, result.stderr
    for env in ({"MEMWAL_NO_AUTH": "false"}, {"MEMWAL_TOKEN": ""}):
        assert check("", listen, env=env).returncode == 1
    assert check("no_auth = true", listen, env={"MEMWAL_NO_AUTH": "false"}).returncode == 1


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        (section("a", "classified"), "16"),
        (section("a", "classified with spaces"), "ASCII"),
        (section("a", "${NO_SUCH_NAME}"), "`NO_SUCH_NAME` is not set"),
        (section("first", token("a")) + section("second", token("a")), "second"),
        (section("a", token("a"), 'rights = ["reed"]'), "reed"),
        (section("a", token("a"), ""), "rights"),
        (section("a", token("a"), 'rights = ["read"]\ntables = ["*_events"]'), "*_events"),
        (section("a", token("a"), 'rights = ["read"]\ntable = ["t"]'), "did you mean `tables`?"),
        ("no_auth = true\n" + section("a", token("a")), "--no-auth"),
        (f'[[tokens]]\ntoken = "{token("a")}', "line 2"),
        (f'tokens = ["{token("a")}"]', "line 1"),
    ],
)
def test_a_bad_token_is_explained_but_never_shown(check, config, advice):
    result = check(config)
    assert result.returncode == 1
    assert advice in result.stderr
    assert "classified" not in result.stdout + result.stderr


@pytest.mark.parametrize("command", ["serve", "status"])
def test_help_does_not_show_the_token_of_the_environment(command):
    text = memwal(command, "--help", env={"MEMWAL_TOKEN": token("a")}).stdout
    assert "MEMWAL_TOKEN" in text
    assert "classified" not in text
