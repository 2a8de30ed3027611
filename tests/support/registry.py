"""The part of Confluent's schema registry API that serializers and readers use."""

import base64
import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlparse

AUTH = "registry-user:registry-secret"
NO_SUBJECT = 404, {"error_code": 40401, "message": "Subject not found"}
NO_VERSION = 404, {"error_code": 40402, "message": "Version not found"}
NO_SCHEMA = 404, {"error_code": 40403, "message": "Schema not found"}


def context_of(subject):
    """`:.eu:orders` is in the context `:.eu:`. The default context is the empty string."""
    return re.match(r"(:\.[^:]+:)?", subject)[0]


def guid_of(schema):
    return str(uuid.uuid3(uuid.NAMESPACE_OID, json.dumps(schema, sort_keys=True)))


class Registry(ThreadingHTTPServer):
    """Each context numbers its own schemas from 1. `schemas` are those of the default one.

    `fetches` has each id or GUID that was asked for. `outage` is a status for all requests, and
    `outages` maps an id to a status for it alone. `deleted` has the soft-deleted subjects.
    With `is_old` it does not say in which subject it found an id, like releases before 8.0.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.schemas, self.subjects, self.fetches = [], {}, []
        self.contexts, self.deleted = {"": self.schemas}, set()
        self.outage, self.outages, self.is_old = None, {}, False
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def register(self, subject, schema):
        # Like the real one, it leaves out the default type and an empty list of references.
        stored = {key: value for key, value in schema.items() if value and value != "AVRO"}
        schemas = self.contexts.setdefault(context_of(subject), [])
        if stored not in schemas:
            schemas.append(stored)
        schema_id = schemas.index(stored) + 1
        versions = self.subjects.setdefault(subject, [])
        if schema_id not in versions:
            versions.append(schema_id)
        return self.version(subject, versions.index(schema_id) + 1)

    def version(self, subject, number):
        schema_id = self.subjects[subject][number - 1]
        stored = self.contexts[context_of(subject)][schema_id - 1]
        place = {"subject": subject, "version": number, "id": schema_id}
        return place | {"guid": guid_of(stored)} | stored

    def versions(self):
        subjects = list(self.subjects.items())
        return [self.version(name, n + 1) for name, ids in subjects for n in range(len(ids))]

    def by_id(self, schema_id, subject):
        """A subject that names no context is sought in all, and then the id in the default one."""
        found = [each for each in self.versions() if each["id"] == schema_id]
        for name in [subject, *(context + subject for context in self.contexts)]:
            if own := [each for each in found if each["subject"] == name]:
                return own
        return [each for each in found if context_of(each["subject"]) == context_of(subject)]

    def answer(self, path, body, query):
        asked = query.get("subject", "")

        def shows(subject):
            is_hidden = subject in self.deleted and query.get("deleted") != "true"
            return subject in self.subjects and not is_hidden

        def first(versions):
            if not versions:
                return NO_SCHEMA
            hidden = ["id", "subject", "version"] if self.is_old or not asked else ["id"]
            return 200, {key: value for key, value in versions[0].items() if key not in hidden}

        match path:
            case ["schemas", "ids", schema_id] if int(schema_id) < 2**31:
                self.fetches.append(int(schema_id))
                if status := self.outages.get(int(schema_id)):
                    return status, {"error_code": status}
                return first(self.by_id(int(schema_id), asked))
            case ["schemas", "ids", schema_id, "versions"]:
                found = [v for v in self.by_id(int(schema_id), asked) if shows(v["subject"])]
                return 200, [{"subject": v["subject"], "version": v["version"]} for v in found]
            case ["schemas", "guids", guid]:
                self.fetches.append(guid)
                return first([each for each in self.versions() if each["guid"] == guid])
            case ["subjects", subject] | ["subjects", subject, "versions"] if body:
                return 200, self.register(subject, body)
            case ["subjects", subject, "versions"]:
                if not shows(subject):
                    return NO_SUBJECT
                return 200, list(range(1, len(self.subjects[subject]) + 1))
            case ["subjects", name, "versions", number]:
                # Unlike the list of versions, one version is sought in the other contexts too.
                subject = next((c + name for c in self.contexts if shows(c + name)), None)
                if subject is None:
                    return NO_SUBJECT
                count = len(self.subjects[subject])
                number = count if number in ("latest", "-1") else int(number)
                return (200, self.version(subject, number)) if 1 <= number <= count else NO_VERSION
        return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        url = urlparse(self.path)
        path = [unquote(part) for part in url.path.strip("/").split("/")]
        if self.server.outage:
            status, answer = self.server.outage, {"error_code": self.server.outage}
        elif self.headers["authorization"] != "Basic " + base64.b64encode(AUTH.encode()).decode():
            status, answer = 401, {"error_code": 401, "message": "Unauthorized"}
        else:
            query = dict(parse_qsl(url.query))
            status, answer = self.server.answer(path, json.loads(body or "null"), query)
        self.send_response(status)
        self.send_header("content-type", "application/vnd.schemaregistry.v1+json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass
