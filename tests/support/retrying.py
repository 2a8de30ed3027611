"""Clients that repeat each request on any node until it is acknowledged, so none is in doubt."""

import contextlib
import itertools
import random
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import requests

from support.server import ok
from support.waiting import eventually


def insist(nodes, method, path, timeout=90, **options):
    """Returns the answer. Fails on any refusal that a client is not meant to repeat."""
    headers, last = {"idempotency-key": uuid.uuid4().hex}, [None]

    def attempt():
        try:
            node = random.choice(nodes)
            response = node.call(method, path, timeout=timeout, headers=headers, **options)
        except requests.RequestException as failure:
            last[0] = failure
            return None
        last[0] = response.text
        return None if response.status_code in (429, 503) else [response]

    try:
        [response] = eventually(attempt, 90)
    except AssertionError as failure:
        raise AssertionError(f"{method} {path} never got through: {last[0]}") from failure
    return ok(response)


class Load:
    """Writes to the keyed table `t` and the keyless table `log`, and knows what they must hold.

    `nodes` may change while it runs. Keys below 0 are left to the test.
    """

    def __init__(self, nodes):
        self.nodes, self.model, self.appended = nodes, {}, []
        self.serial, self.timeout = itertools.count(), 90
        self.stopping = threading.Event()
        self.steps = [self.append, lambda: self.change(range(200))]
        self.steps.append(lambda: self.change(range(200, 400)))
        self.done = [0] * len(self.steps)

    def post(self, path, json):
        return insist(self.nodes, "POST", f"tables/{path}", self.timeout, json=json)

    def upsert(self, keys):
        values = dict.fromkeys(keys, str(next(self.serial)))
        rows = [{"id": key, "v": value} for key, value in values.items()]
        self.post("t/rows", json=rows)
        self.model.update(values)

    def change(self, owned):
        """Changes some keys, and reads them back on any node."""
        keys = random.sample(owned, random.choice([1, 20]))
        named = [{"id": key} for key in keys]
        if random.random() < 0.2:
            self.post("t/rows?op=delete", json=named)
            for key in keys:
                self.model.pop(key, None)
        else:
            self.upsert(keys)
        rows = self.post("t/lookup", json={"keys": named})["rows"]
        expected = [(key, self.model[key]) for key in keys if key in self.model]
        assert [(row["id"], row["v"]) for row in rows] == expected

    def append(self):
        ids = [next(self.serial) for _ in range(5)]
        self.post("log/rows", json=[{"id": n} for n in ids])
        self.appended.extend(ids)

    def repeat(self, client):
        while not self.stopping.wait(0.05):
            self.steps[client]()
            self.done[client] += 1

    @contextlib.contextmanager
    def running(self):
        with ThreadPoolExecutor(len(self.steps)) as pool:
            self.clients = [pool.submit(self.repeat, n) for n in range(len(self.steps))]
            try:
                self.advance()
                yield self
            finally:
                self.stopping.set()
        for client in self.clients:
            client.result()

    def advance(self, steps=3):
        """Waits until every client has had some more requests acknowledged."""
        before = list(self.done)

        def has_advanced():
            for client in self.clients:
                if client.done():
                    client.result()
            return all(now >= then + steps for now, then in zip(self.done, before, strict=True))

        eventually(has_advanced, 120)

    def check(self):
        """Through pylance and `memwal check`."""
        assert settled_rows(self.nodes, "t", ["id", "v"]) == sorted(self.model.items())
        assert settled_rows(self.nodes, "log", ["id"]) == [(n,) for n in sorted(self.appended)]


def settled_rows(nodes, table, columns):
    """Syncs and checks the table, and returns its rows as sorted tuples."""
    insist(nodes, "POST", f"tables/{table}/sync")
    nodes[0].check(table)
    rows = nodes[0].dataset(table).to_table(columns=columns).to_pylist()
    return sorted(tuple(row.values()) for row in rows)
