"""Clients that write at random, and know what the table must hold."""

import random
import threading

import pyarrow as pa
import requests


class Client(threading.Thread):
    """Owns a range of keys. Stops at the first request that is not acknowledged."""

    def __init__(self, server, model, keys, seed):
        super().__init__()
        self.server, self.model, self.keys = server, model, keys
        self.random = random.Random(seed)
        self.stopping = threading.Event()
        self.in_doubt = {}
        self.acknowledged = 0
        self.refusal = None

    def run(self):
        while not self.stopping.is_set():
            keys = self.random.choices(self.keys, k=self.random.choice([1, 20, 400]))
            # Long values make some generations large enough to be adopted.
            values = [self.random.randbytes(self.random.choice([4, 900])).hex() for _ in keys]
            rows, op = pa.table({"id": keys, "v": values}), "upsert"
            if self.random.random() < 0.2:
                rows, op, values = rows.select(["id"]), "delete", [None] * len(keys)
            self.in_doubt = dict(zip(keys, values, strict=True))
            try:
                response = self.server.post(rows, op=op)
            except requests.RequestException:
                return
            if response.status_code != 200:
                self.refusal = response.text
                return
            self.model.update(self.in_doubt)
            self.in_doubt = {}
            self.acknowledged += 1


class Workload:
    def __init__(self, seed, clients=3, keys_each=1500):
        self.random = random.Random(seed)
        self.ranges = [range(n * keys_each, (n + 1) * keys_each) for n in range(clients)]
        self.model = {}
        self.clients = []

    def start(self, server):
        self.clients = [
            Client(server, self.model, keys, self.random.random()) for keys in self.ranges
        ]
        for client in self.clients:
            client.start()

    def acknowledged(self):
        assert [client.refusal for client in self.clients if client.refusal] == []
        return sum(client.acknowledged for client in self.clients)

    def stop(self):
        for client in self.clients:
            client.stopping.set()
        for client in self.clients:
            client.join()

    def check(self, found):
        """A write that got no answer may be there or not. Everything else must be exact."""
        for client in self.clients:
            landed = {k: v for k, v in client.in_doubt.items() if found.get(k) == v}
            self.model.update(landed)
        expected = {key: value for key, value in self.model.items() if value is not None}
        wrong = [key for key in found | expected if found.get(key) != expected.get(key)]
        assert wrong == []
