"""Stands before an S3 server, delays each request and counts it. It prints its port.

    python bench/proxy.py S3_PORT DELAY_SECONDS

Requests go on byte for byte, so their signatures hold. `GET /_counts` answers with the counts so
far, by price class and kind of file. asyncio sets TCP_NODELAY on every connection.
"""

import asyncio
import contextlib
import json
import re
import sys
from collections import Counter, defaultdict
from urllib.parse import parse_qs, unquote, urlsplit

from wire import Connection, read_message

KINDS = {
    "log": re.compile(r"/_mem_wal/[^/]+/wal(/|$)"),
    "shard manifest": re.compile(r"/_mem_wal/[^/]+/manifest(/|$)"),
    "key files": re.compile(r"/_memwal_keys(/|$)"),
    "deletion files": re.compile(r"\.lance/_deletions/"),
    # A generation has a `_versions` too.
    "base versions": re.compile(r"\.lance/_versions(/|$)"),
}


def classify(method: str, target: str, body: bytes) -> tuple[str, str]:
    """The price class (COPY, POST and LIST are PUT; HEAD is GET) and the kind of file."""
    url = urlsplit(target)
    query, path = parse_qs(url.query, keep_blank_values=True), unquote(url.path)
    if method == "POST" and "delete" in query:
        first_key = re.search(r"<Key>(.*?)</Key>", body.decode())
        price, path = "DELETE", first_key[1] if first_key else ""
    elif method == "GET" and "list-type" in query:
        price, path = "PUT", query.get("prefix", [""])[0]
    else:
        price = {"POST": "PUT", "HEAD": "GET"}.get(method, method)
    return price, next((kind for kind, pattern in KINDS.items() if pattern.search(path)), "other")


async def pass_answers(upstream: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
    with contextlib.closing(client), contextlib.suppress(ConnectionError):
        while chunk := await upstream.read(1 << 16):
            client.write(chunk)
            await client.drain()


async def main(s3_port: int, delay_seconds: float) -> None:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        upstream = await Connection.open(f"http://127.0.0.1:{s3_port}")
        answers = asyncio.create_task(pass_answers(upstream.reader, writer))
        hung_up = contextlib.suppress(asyncio.IncompleteReadError, ConnectionError)
        with contextlib.closing(upstream), hung_up:
            while True:
                head, body = await read_message(reader)
                method, target, _ = head.decode().split(" ", 2)
                if target == "/_counts":
                    text = json.dumps(counts).encode()
                    writer.write(
                        b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(text) + text
                    )
                    continue
                price, kind = classify(method, target, body)
                counts[price][kind] += 1
                await asyncio.sleep(delay_seconds)
                upstream.writer.write(head + body)
                await upstream.writer.drain()
        await answers

    server = await asyncio.start_server(relay, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), float(sys.argv[2])))
