"""The OpenAPI document is valid, complete, and true to the server."""

import re

import pytest
from openapi_spec_validator import OpenAPIV30SpecValidator

from support.server import ok, servers

API = {
    "tables": "GET",
    "tables/{}": "GET PUT DELETE",
    "tables/{}/rows": "POST",
    "tables/{}/rows/{}": "GET DELETE",
    "tables/{}/blobs/{}/{}": "GET",
    "tables/{}/lookup": "POST",
    "tables/{}/sync": "POST",
    "tables/{}/optimize": "POST",
    "tables/{}/purge": "POST",
    "tables/{}/resume": "POST",
    "tables/{}/backfill": "POST",
    "tables/{}/search": "POST",
    "tables/{}/update": "POST",
    "tables/{}/delete": "POST",
    "tables/{}/tags": "GET",
    "tables/{}/tags/{}": "PUT DELETE",
    "tables/{}/branches": "GET",
    "tables/{}/branches/{}": "PUT DELETE",
    "tables/{}/restore": "POST",
    "tables/{}/columns": "POST",
    "tables/{}/columns/{}": "PATCH DELETE",
    "tables/{}/versions": "GET",
    "tables/{}/changes": "GET",
    "sql": "POST",
    "sources": "GET",
    "sources/{}": "GET PUT DELETE",
    "sources/{}/pause": "POST",
    "sources/{}/resume": "POST",
    "sources/{}/reset": "POST",
    "sources/{}/replay": "POST",
    "cluster": "GET",
    "memory": "GET",
    "errors": "GET",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("openapi")
    with servers(home / "data", home) as new_server:
        yield new_server().start()


@pytest.fixture(scope="module")
def operations(server):
    """By method and path, without the names of the path's parameters."""
    listed = server.operations().items()
    return {(method, re.sub(r"\{.*?\}", "{}", path)): each for (method, path), each in listed}


def test_the_document_is_valid(server):
    document = ok(server.request("GET", "/openapi.json"))
    assert [str(fault) for fault in OpenAPIV30SpecValidator(document).iter_errors()] == []


def test_it_has_every_route(operations):
    expected = {(method, f"/api/v1/{path}") for path in API for method in API[path].split()}
    assert {each for each in operations if each[1].startswith("/api/")} == expected
    assert {("GET", path) for path in ("/healthz", "/readyz", "/metrics")} < operations.keys()
    assert ("POST", "/v1/table/{}/query") in {(verb, path.rstrip("/")) for verb, path in operations}
    assert [route for route, operation in operations.items() if "x-right" not in operation] == []


def test_it_describes_parameters_and_bodies(operations):
    def parameters(method, path):
        return {
            each["name"].lower() for each in operations[method, f"/api/v1/{path}"]["parameters"]
        }

    assert {"op", "on_error", "key", "idempotency-key"} < parameters("POST", "tables/{}/rows")
    assert "sequence" in parameters("DELETE", "tables/{}/rows/{}")
    assert {"from", "to"} < parameters("GET", "tables/{}/changes")
    for route in ("PUT tables/{}", "POST sql", "POST tables/{}/search", "POST tables/{}/lookup"):
        method, path = route.split()
        body = operations[method, f"/api/v1/{path}"]["requestBody"]
        assert body["content"]["application/json"]["schema"], route


def test_the_server_has_every_route_that_it_describes(server, operations):
    unknown = server.call("GET", "nothing").text
    for method, path in operations:
        answer = server.request(method, path.replace("{}", "absent"))
        assert answer.status_code != 405, (method, path)
        assert answer.text != unknown, (method, path)
