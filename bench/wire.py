"""HTTP on bare streams, as `requests` is too slow to load a server on the cores that they share."""

import asyncio
import re
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

FRAMING = re.compile(rb"\r\n(?:content-length: *(\d+)|transfer-encoding:)", re.IGNORECASE)


def encode(method: str, url: str, headers: dict[str, str], body: bytes) -> bytes:
    _, _, host, target = url.split("/", 3)
    fields = {"host": host, "content-length": len(body), **headers}
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"{method} /{target} HTTP/1.1\r\n{lines}\r\n".encode() + body


async def read_message(reader: asyncio.StreamReader) -> tuple[bytes, bytes]:
    """The head and the body of a request or an answer."""
    head = await reader.readuntil(b"\r\n\r\n")
    framing = FRAMING.search(head)
    if framing and not framing[1]:
        raise SystemExit(f"cannot read a chunked body: {head.splitlines()[0].decode()}")
    return head, await reader.readexactly(int(framing[1]) if framing else 0)


@dataclass
class Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @staticmethod
    async def open(url: str) -> "Connection":
        address = urlsplit(url)
        return Connection(*await asyncio.open_connection(address.hostname, address.port))

    async def send(self, request: bytes) -> float:
        """Returns the seconds until the answer, which must be a 200."""
        started = time.perf_counter()
        self.writer.write(request)
        head, body = await read_message(self.reader)
        if not head.startswith(b"HTTP/1.1 200"):
            raise SystemExit((head + body).decode())
        return time.perf_counter() - started

    def close(self) -> None:
        self.writer.close()
