"""One-row writes to a bucket with 50 ms added to each call, beside a bare PUT to that bucket."""

import asyncio
import contextlib
from pathlib import Path
from statistics import median, quantiles

import s3
from clients import Clients
from wire import Connection, encode

LONE_WRITES, MANY_CLIENTS = 250, 256
ONE_CLIENT_SECONDS, MANY_CLIENTS_SECONDS = 8, 15


async def lone_writes(clients: Clients, prefix: s3.Prefix) -> None:
    """PUTs and writes alternate, so that both meet the same noise."""
    store = await Connection.open(prefix.proxy_url)
    server = await Connection.open(clients.server.url)
    puts, writes, body = [], [], bytes(1024)
    with contextlib.closing(store), contextlib.closing(server):
        await clients.post(server)
        for number in range(LONE_WRITES):
            url = f"{prefix.proxy_url}/{s3.BUCKET}/round-trips/{number}"
            puts.append(await store.send(encode("PUT", url, s3.signed_create(url, body), body)))
            writes.append(await clients.post(server))
    trip, write, p99 = median(puts), median(writes), quantiles(writes, n=100)[-1]
    print(f"  a storage round trip: {trip * 1000:.1f} ms (median of {LONE_WRITES})")
    print(f"  a lone write: {write * 1000:.1f} ms (median of {LONE_WRITES}; p99 {p99 * 1000:.1f})")
    print(f"    that is {write / trip:.2f} round trips (target: at most 1.3; p99 {p99 / trip:.2f})")
    delay = s3.DELAY_SECONDS
    print(f"    and {write / delay:.2f} times the added {delay * 1000:.0f} ms", flush=True)


async def rates(clients: Clients) -> None:
    one = await clients.rate(1, ONE_CLIENT_SECONDS)
    many = await clients.rate(MANY_CLIENTS, MANY_CLIENTS_SECONDS)
    print(f"  1 client: {one:,.1f} writes/s; {MANY_CLIENTS} clients: {many:,.0f} writes/s")
    print(f"    that is {many / one:.0f} times (target: at least 100)", flush=True)


def run(directory: Path) -> None:
    with (
        s3.store(directory) as port,
        s3.delayed_prefix(port, "data") as prefix,
        prefix.serve(directory / "memwal.log") as server,
    ):
        clients = Clients(server)
        clients.create_table()
        asyncio.run(lone_writes(clients, prefix))
        asyncio.run(rates(clients))
        server.call("POST", "/sync")
        clients.check(prefix.dataset())
