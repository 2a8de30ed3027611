"""The real binary as a child process, with pylance as the independent reader of its tables."""

import contextlib
import copy
import os
import re
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path

import lance
import pyarrow as pa
import requests

from support.waiting import eventually

BINARY = os.environ["MEMWAL_BINARY"]
ARROW = {"content-type": "application/vnd.apache.arrow.stream"}
READY = re.compile(r' ready\n|"message":"ready"')


def columns(**types):
    return [{"name": name, "type": spelling} for name, spelling in types.items()]


def arrow_bytes(table):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def shard_id(bucket):
    return str(uuid.uuid5(uuid.UUID("4c534d57-5249-5445-5f53-484152443031"), f"bucket-{bucket}"))


def by_key(table, key="id", value="v"):
    """The table as a dictionary. Fails if a key is there twice."""
    rows = dict(zip(table[key].to_pylist(), table[value].to_pylist(), strict=True))
    assert len(rows) == table.num_rows, "a key is there twice"
    return rows


def ok(response, status=200):
    assert response.status_code == status, response.text
    return response.json()


def error(response, status):
    return ok(response, status)["error"]


def memwal(*arguments, env=None):
    """Runs a command to its end."""
    options = {"capture_output": True, "text": True, "timeout": 120}
    return subprocess.run([BINARY, *arguments], env=os.environ | (env or {}), **options)


class Server:
    """`data` is a `Path` or a `support.s3.Location`. A None in `env` unsets that variable.

    `token` has all rights, and goes with every call. `tls` is a `support.certificates.Identity`.
    """

    def __init__(self, data, *flags, config=None, env=None, scratch=None, token=None, tls=None):
        self.data, self.flags, self.config, self.env = data, flags, config, env or {}
        self.token, self.tls = token, tls
        self.store = getattr(data, "store", None)
        self.files = Path(tempfile.mkdtemp(dir=scratch or data.parent))
        self.process, self.listen = None, "127.0.0.1:0"
        self.wrapper = []

    def environment(self):
        env = os.environ | (self.store.env if self.store else {})
        env |= {"MEMWAL_TOKEN": self.token} | self.env
        return {name: value for name, value in env.items() if value is not None}

    def launch(self):
        command = [*self.wrapper, BINARY, "serve", "--data", self.data, "--listen", self.listen]
        command += self.flags
        if self.tls:
            command += ["--tls-cert", self.tls.certificate, "--tls-key", self.tls.key]
        if self.config is not None:
            (self.files / "memwal.toml").write_text(self.config)
            command += ["--config", self.files / "memwal.toml"]
        with open(self.files / "log", "w") as log:
            self.process = subprocess.Popen(command, stderr=log, env=self.environment())
        return self

    def start(self):
        self.launch()
        eventually(lambda: READY.search(self.log) or self.process.poll() is not None, 120)
        assert self.process.poll() is None, self.log
        self.url = re.search(r'listening on ([^\s"]+)', self.log)[1]
        return self

    def run(self, seconds=120):
        """For a server that ends by itself. Returns its exit status."""
        return self.launch().process.wait(seconds)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(60)

    def wake(self):
        self.process.send_signal(signal.SIGCONT)

    def suspend(self):
        """Returns once every thread has stopped, which is some time after the signal."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    @contextlib.contextmanager
    def suspended(self):
        self.suspend()
        yield
        self.wake()

    @contextlib.contextmanager
    def growth_within(self, megabytes):
        """Fails if the server's heap is larger by more than this at the end."""

        def heap_kilobytes():
            status = Path(f"/proc/{self.process.pid}/status").read_text()
            return int(re.search(r"RssAnon:\s*(\d+)", status)[1])

        before = heap_kilobytes()
        yield
        assert heap_kilobytes() - before < megabytes * 1000

    def crash_and_restart(self):
        self.kill()
        self.start()

    @property
    def log(self):
        return (self.files / "log").read_text()

    @property
    def address(self):
        return self.url.partition("://")[2]

    def holding(self, token):
        """The same running server, as a client with another token, or with none, sees it."""
        client = copy.copy(self)
        client.token = token
        return client

    def request(self, method, path, headers=None, timeout=120, **options):
        bearer = {"authorization": f"Bearer {self.token}"} if self.token else {}
        trust = {"verify": str(self.tls.authority)} if self.tls else {}
        options = trust | options | {"headers": bearer | (headers or {})}
        return requests.request(method, self.url + path, timeout=timeout, **options)

    def call(self, method, path, **options):
        return self.request(method, f"/api/v1/{path}", **options)

    def check(self, table="t"):
        """Runs `memwal check` on the data."""
        command = [BINARY, "check", table, "--data", self.data]
        options = {"capture_output": True, "text": True, "timeout": 120}
        result = subprocess.run(command, env=self.environment(), **options)
        assert result.stdout == f"{table}: sound\n", result.stdout + result.stderr

    def command(self, *arguments):
        token = ["--token", self.token] if self.token else []
        trust = ["--ca-cert", self.tls.authority] if self.tls else []
        return memwal(*arguments, "--url", self.url, *token, *trust)

    def metrics(self):
        lines = self.request("GET", "/metrics").text.splitlines()
        pairs = (line.rsplit(" ", 1) for line in lines if line and not line.startswith("#"))
        return {name: float(value) for name, value in pairs}

    def errors(self):
        return ok(self.call("GET", "errors"))["errors"]

    def operations(self):
        """What the OpenAPI document says of each method and path."""
        paths = ok(self.request("GET", "/openapi.json"))["paths"]
        return {(verb.upper(), path): paths[path][verb] for path in paths for verb in paths[path]}

    def define(self, table="t", **definition):
        return self.call("PUT", f"tables/{table}", json=definition)

    def create(self, table="t", **definition):
        """By default the table has the key `id` and the string `v`."""
        plain = {"columns": columns(id="int64", v="string"), "key": ["id"]}
        return ok(self.define(table, **plain | definition), 201)

    def post(self, rows, table="t", headers=None, route="rows", **parameters):
        body = {"json": rows, "headers": headers}
        if isinstance(rows, pa.Table):
            body = {"data": arrow_bytes(rows), "headers": ARROW | (headers or {})}
        elif isinstance(rows, bytes):
            body = {"data": rows, "headers": headers}
        return self.call("POST", f"tables/{table}/{route}", params=parameters, **body)

    def write(self, rows, table="t", **options):
        return ok(self.post(rows, table, **options))

    def upsert(self, values, table="t"):
        return self.write([{"id": key, "v": value} for key, value in values.items()], table)

    def delete(self, keys, table="t"):
        return self.write([{"id": key} for key in keys], table, op="delete")

    def backfill(self, rows, table="t", headers=None, **parameters):
        return self.post(rows, table, headers, route="backfill", **parameters)

    def column(self, method, column, table="t", **change):
        return self.call(method, f"tables/{table}/columns/{column}", json=change)

    def definition(self, table="t"):
        return ok(self.call("GET", f"tables/{table}"))["definition"]

    def types(self, table="t"):
        return {column["name"]: column["type"] for column in self.definition(table)["columns"]}

    def sync(self, table="t"):
        return ok(self.call("POST", f"tables/{table}/sync"))["version"]

    def optimize(self, table="t"):
        return ok(self.call("POST", f"tables/{table}/optimize"))["version"]

    def status(self, table="t"):
        return ok(self.call("GET", f"tables/{table}"))["status"]

    def path(self, table="t"):
        return self.data / f"{table}.lance"

    def dataset(self, table="t", **options):
        storage = self.store and self.store.storage_options
        return lance.dataset(self.path(table), storage_options=storage, **options)

    def synced(self, table="t"):
        self.sync(table)
        return self.dataset(table).to_table()

    def rows(self, table="t"):
        return by_key(self.synced(table))

    def sql(self, sql, **parameters):
        return ok(self.call("POST", "sql", json={"sql": sql}, params=parameters))["rows"]

    def search(self, table="t", **request):
        return ok(self.call("POST", f"tables/{table}/search", json=request))["rows"]

    def lookup(self, keys, table="t", **parameters):
        body = {"keys": [key if isinstance(key, dict) else {"id": key} for key in keys]}
        return ok(self.call("POST", f"tables/{table}/lookup", json=body, params=parameters))["rows"]

    def sources(self):
        return ok(self.call("GET", "sources"))["sources"]

    def source(self):
        [only] = self.sources()
        return only

    def control(self, action, **body):
        return self.call("POST", f"sources/{self.source()['name']}/{action}", json=body)

    def drained(self, records, seconds=90):
        """Waits until the sources' offsets add up to `records` and none has lag."""

        def is_done():
            sources = self.sources()
            assert all(source["state"] != "stopped" for source in sources), sources
            partitions = (each for source in sources for each in source["partitions"])
            offsets = sum(partition["offset"] or 0 for partition in partitions)
            return offsets >= records and all(source["lag"] == 0 for source in sources)

        eventually(is_done, seconds)


@contextlib.contextmanager
def servers(location, scratch):
    """Gives a function that makes servers, and kills them all at the end."""
    made = []

    def make(*flags, data=location, **options):
        made.append(Server(data, *flags, scratch=scratch, **options))
        return made[-1]

    try:
        yield make
    finally:
        for server in made:
            server.kill()
    logs = [server.log for server in made if server.process]
    print(*(log[-1500:] for log in logs), sep="\n")
    assert "panicked" not in "".join(logs)
