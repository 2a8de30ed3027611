"""The part of Confluent's schema registry API that serializers and readers use."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

AUTH = "registry-user:registry-secret"


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.schemas, self.subjects, self.fetches = [], {}, []
        self.outage = None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def register(self, subject, schema):
        # Like the real one, it leaves out the default type and an empty list of references.
        stored = {key: value for key, value in schema.items() if value and value != "AVRO"}
        if stored not in self.schemas:
            self.schemas.append(stored)
        schema_id = self.schemas.index(stored) + 1
        versions = self.subjects.setdefault(subject, [])
        if schema_id not in versions:
            versions.append(schema_id)
        return self.version(subject, versions.index(schema_id) + 1)

    def version(self, subject, number):
        schema_id = self.subjects[subject][number - 1]
        return {"subject": subject, "version": number, "id": schema_id} | self.schemas[
            schema_id - 1
        ]

    def answer(self, path, body):
        match path:
            case ["schemas", "ids", schema_id] if int(schema_id) < 2**31:
                self.fetches.append(int(schema_id))
                if 1 <= int(schema_id) <= len(self.schemas):
                    return 200, self.schemas[int(schema_id) - 1]
                return 404, {"error_code": 40403, "message": "Schema not found"}
            case ["subjects", subject, "versions", number]:
                return 200, self.version(subject, int(number))
            case ["subjects", subject] | ["subjects", subject, "versions"] if body:
                return 200, self.register(subject, body)
        return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        path = [unquote(part) for part in urlparse(self.path).path.strip("/").split("/")]
        if self.server.outage:
            status, answer = self.server.outage, {"error_code": self.server.outage}
        elif self.headers["authorization"] != "Basic " + base64.b64encode(AUTH.encode()).decode():
            status, answer = 401, {"error_code": 401, "message": "Unauthorized"}
        else:
            status, answer = self.server.answer(path, json.loads(body or "null"))
        self.send_response(status)
        self.send_header("content-type", "application/vnd.schemaregistry.v1+json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass
