"""Clients that post one JSON row at a time, each with a new key."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Any

from harness import Server
from wire import Connection, encode

COLUMNS = [{"name": "id", "type": "int64"}, {"name": "payload", "type": "string"}]


@dataclass
class Clients:
    server: Server
    posted: int = 0

    def create_table(self) -> None:
        self.server.call("PUT", json={"columns": COLUMNS, "key": ["id"]})

    async def post(self, connection: Connection) -> float:
        """Returns the seconds until the acknowledgement."""
        key, self.posted = self.posted, self.posted + 1
        row = b'{"id":%d,"payload":"%064d"}' % (key, key)
        headers = {"content-type": "application/json"}
        return await connection.send(encode("POST", f"{self.server.table_url}/rows", headers, row))

    async def rate(self, clients: int, seconds: float, period_seconds: float = 0) -> float:
        """Each waits for its answer, and for the rest of the period. Returns posts per second."""
        connections = [await Connection.open(self.server.url) for _ in range(clients)]
        before, started = self.posted, time.perf_counter()

        async def client(connection: Connection) -> None:
            with contextlib.closing(connection):
                while time.perf_counter() < started + seconds:
                    taken = await self.post(connection)
                    if taken < period_seconds:
                        await asyncio.sleep(period_seconds - taken)

        await asyncio.gather(*map(client, connections))
        return (self.posted - before) / (time.perf_counter() - started)

    def check(self, dataset: Any) -> None:
        keys = list(range(self.posted))
        expected = {"id": keys, "payload": [f"{key:064}" for key in keys]}
        if dataset.to_table().sort_by("id").to_pydict() != expected:
            raise SystemExit(f"{dataset.uri} does not hold the {self.posted:,} rows written")
