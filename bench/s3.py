"""The S3 server of `scripts/s3`, and memwal on it behind `proxy.py`."""

import contextlib
import hashlib
import hmac
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import lance
import requests
from pyarrow.fs import S3FileSystem, copy_files

from harness import Server, launch

BUCKET, REGION, KEY, SECRET = "memwal", "us-east-1", "memwal", "memwal-secret"
DELAY_SECONDS = 0.05


def signed_create(url: str, body: bytes) -> dict[str, str]:
    """The headers of a conditional PUT, with Signature Version 4. The path must need no escapes."""
    now, address = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), urlsplit(url)
    digest = hashlib.sha256(body).hexdigest()
    headers = {
        "host": address.netloc,
        "if-none-match": "*",
        "x-amz-content-sha256": digest,
        "x-amz-date": now,
    }
    names, lines = ";".join(headers), [f"{name}:{value}" for name, value in headers.items()]
    request = "\n".join(["PUT", address.path, "", *lines, "", names, digest])
    scope = f"{now[:8]}/{REGION}/s3/aws4_request"
    text = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    signature = f"AWS4{SECRET}".encode()
    for part in [*scope.split("/"), text]:
        signature = hmac.digest(signature, part.encode(), "sha256")
    fields = f"Credential={KEY}/{scope}, SignedHeaders={names}, Signature={signature.hex()}"
    return headers | {"authorization": f"AWS4-HMAC-SHA256 {fields}"}


@contextlib.contextmanager
def store(directory: Path) -> Iterator[int]:
    """Yields the port, once the bucket is there."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script, log = str(Path(__file__).parents[1] / "scripts" / "s3"), directory / "s3.log"
    command = [script, str(directory / "s3"), str(port)]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            while "S3 is ready" not in log.read_text():
                if process.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.1)
            yield port
        finally:
            # An orderly stop takes half a minute, and the files are thrown away.
            process.kill()


def settings(endpoint: str) -> dict[str, str]:
    return {
        "aws_endpoint_url": endpoint,
        "aws_region": REGION,
        "aws_access_key_id": KEY,
        "aws_secret_access_key": SECRET,
        "aws_allow_http": "true",
    }


@dataclass
class Prefix:
    """A data directory in the bucket. It has a proxy to itself, so the counts are its own."""

    name: str
    s3_url: str
    proxy_url: str

    def serve(self, log: Path, *flags: str) -> contextlib.AbstractContextManager[Server]:
        variables = {name: value for name, value in os.environ.items() if "AWS_" not in name}
        variables |= {name.upper(): value for name, value in settings(self.proxy_url).items()}
        variables["AWS_EC2_METADATA_DISABLED"] = "true"
        return launch(f"s3://{BUCKET}/{self.name}", log, flags, variables)

    def dataset(self) -> Any:
        options = settings(self.s3_url) | {"aws_provider_scheme": "token"}
        return lance.dataset(f"s3://{BUCKET}/{self.name}/t.lance", storage_options=options)

    def move_in(self, directory: Path) -> None:
        """Moves a data directory here, a file at a time, so that the disk never holds it twice."""
        bucket = S3FileSystem(
            access_key=KEY, secret_key=SECRET, region=REGION, endpoint_override=self.s3_url
        )
        for path in [path for path in directory.rglob("*") if path.is_file()]:
            key = f"{BUCKET}/{self.name}/{path.relative_to(directory)}"
            copy_files(str(path), key, destination_filesystem=bucket)
            path.unlink()

    def counts(self) -> Counter[tuple[str, str]]:
        """The requests so far, by price class and kind of file."""
        found = requests.get(f"{self.proxy_url}/_counts", timeout=60).json()
        return Counter({(price, kind): n for price in found for kind, n in found[price].items()})


@contextlib.contextmanager
def delayed_prefix(s3_port: int, name: str) -> Iterator[Prefix]:
    proxy = [sys.executable, str(Path(__file__).with_name("proxy.py"))]
    command = [*proxy, str(s3_port), str(DELAY_SECONDS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            port = int(process.stdout.readline())
            yield Prefix(name, f"http://127.0.0.1:{s3_port}", f"http://127.0.0.1:{port}")
        finally:
            process.terminate()
