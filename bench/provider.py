"""An embeddings server that takes a fixed time for each call, and little CPU. It prints its port.

    python bench/provider.py DIMENSIONS DELAY_SECONDS

Only the first number of a vector depends on its text. `GET /_counts` answers with the `Counts`.
"""

import asyncio
import contextlib
import json
import math
import sys
import time
import zlib
from dataclasses import asdict, dataclass

from wire import read_message


@dataclass
class Counts:
    calls: int = 0
    texts: int = 0
    busy_seconds: float = 0  # Summed over all calls.
    seconds: float = 0  # From the first call to the latest answer.


def first_number(text: str) -> int:
    """Small enough for a float32 to hold it exactly."""
    return zlib.crc32(text.encode()) >> 8


def response(body: bytes) -> bytes:
    head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    return head % len(body) + body


async def main(dimensions: int, delay_seconds: float) -> None:
    counts, first_call = Counts(), math.inf
    # With as many digits as OpenAI sends, since memwal has to parse them.
    rest = b"".join(b",%.9f" % (math.sin(n) / 10) for n in range(1, dimensions))

    async def embed(body: bytes) -> bytes:
        nonlocal first_call
        started = time.monotonic()
        first_call = min(first_call, started)
        texts = json.loads(body)["input"]
        items = b",".join(
            b'{"index":%d,"embedding":[%d%b]}' % (index, first_number(text), rest)
            for index, text in enumerate(texts)
        )
        answer = response(b'{"data":[%b]}' % items)
        await asyncio.sleep(started + delay_seconds - time.monotonic())
        ended = time.monotonic()
        counts.calls += 1
        counts.texts += len(texts)
        counts.busy_seconds += ended - started
        counts.seconds = ended - first_call
        return answer

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        hung_up = contextlib.suppress(asyncio.IncompleteReadError, ConnectionError)
        with contextlib.closing(writer), hung_up:
            while True:
                head, body = await read_message(reader)
                if head.startswith(b"GET /_counts "):
                    writer.write(response(json.dumps(asdict(counts)).encode()))
                else:
                    writer.write(await embed(body))
                await writer.drain()

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), float(sys.argv[2])))
