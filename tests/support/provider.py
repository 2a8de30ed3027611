"""A server that speaks OpenAI's embeddings API, with every fault that a real one can have."""

import contextlib
import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import urlparse

from support.waiting import eventually

MODEL, DIMENSIONS = "first-model", 4
# Each turns the `data` of a right answer into that of a wrong one.
WRONG_ANSWERS = {
    "short": lambda data: [item | {"embedding": item["embedding"][1:]} for item in data],
    "few": lambda data: data[:-1],
    "reversed": lambda data: data[::-1],
    "garbage": lambda data: "no list",
}


def embedding_of(text, model=MODEL, dimensions=DIMENSIONS):
    """Its numbers are small and whole, so every type of float holds them exactly."""
    digest = hashlib.sha256(f"{model}:{text}".encode()).digest()
    return [byte + 1.0 for byte in digest[:dimensions]]


def embeddings_of(texts, **options):
    """The vector that each key must end with."""
    return {key: embedding_of(text, **options) if text else None for key, text in texts.items()}


def embedded(name="e", source="v", provider="local", spelling=f"vector({DIMENSIONS})"):
    """A column for a definition."""
    return {"name": name, "type": spelling, "embed": {"from": source, "provider": provider}}


class Call(NamedTuple):
    texts: list
    authorization: str | None
    arrived: float


class Provider(ThreadingHTTPServer):
    """`calls` has every call that has arrived, and `peak` the most that were open at one time.

    `fault` is asked once for each call. It gives None, a status, a key of `WRONG_ANSWERS`, or
    "drop" to close the connection. A 429 has `retry_after`. A call with one of the `refused` texts
    gets `refusal`, as does one with an empty text. `broken` has the numbers for the texts that
    get no proper vector. Every answer takes `delay` seconds.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.calls, self.open, self.peak = [], 0, 0
        self.fault, self.retry_after, self.refused, self.delay = lambda: None, 0, set(), 0
        self.refusal, self.broken = 400, {}
        self.holds, self.changed = [], threading.Condition()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def config(self, name="local", **settings):
        """A `[providers.x]` section."""
        settings = {"url": self.url, "model": MODEL} | settings
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
        return f"[providers.{name}]\n" + "".join(lines)

    def texts(self):
        """Sorted, and each as often as it was asked for."""
        return sorted(text for call in list(self.calls) for text in call.texts)

    def fail(self, *faults):
        """The next calls get these faults, one each."""
        remaining = iter(faults)
        self.fault = lambda: next(remaining, None)

    @contextlib.contextmanager
    def holding(self, texts=None):
        """Meanwhile, calls get no answer. With `texts`, only those that have one of them."""
        hold = None if texts is None else set(texts)
        with self.changed:
            self.holds.append(hold)
        try:
            yield
        finally:
            with self.changed:
                self.holds.remove(hold)
                self.changed.notify_all()

    def await_open(self, calls=1):
        eventually(lambda: self.open >= calls)

    def take(self, call):
        """Returns the call's fault, once it is to be answered."""

        def is_free():
            return all(hold is not None and hold.isdisjoint(call.texts) for hold in self.holds)

        with self.changed:
            self.calls.append(call)
            self.open += 1
            self.peak = max(self.peak, self.open)
            self.changed.wait_for(is_free)
        time.sleep(self.delay)
        # Before the answer leaves, so that the client's next call is never counted with this one.
        with self.changed:
            self.open -= 1
            return self.fault()

    def answer(self, request, call, fault):
        if isinstance(fault, int):
            # Real ones quote the key too.
            return fault, {"error": {"message": f"failed for {call.authorization}"}}
        if refused := [text for text in call.texts if not text or text in self.refused]:
            return self.refusal, {"error": {"message": f"cannot embed {refused}"}}
        model, dimensions = request["model"], request.get("dimensions", DIMENSIONS)
        vectors = (self.broken.get(t) or embedding_of(t, model, dimensions) for t in call.texts)
        data = [{"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(vectors)]
        data = WRONG_ANSWERS[fault](data) if fault else data
        return 200, {"object": "list", "model": model, "data": data}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # Tests kill the client at any moment.
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_POST(self):
        length = int(self.headers["content-length"])
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionResetError
        if urlparse(self.path).path != "/v1/embeddings":
            return self.send_error(404)
        request = json.loads(body)
        call = Call(request["input"], self.headers["authorization"], time.monotonic())
        fault = self.server.take(call)
        if fault == "drop":
            raise ConnectionResetError
        status, answer = self.server.answer(request, call, fault)
        body = json.dumps(answer).encode()
        self.send_response(status)
        if status == 429:
            self.send_header("retry-after", str(self.server.retry_after))
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
