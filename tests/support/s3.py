"""A real S3 server, started by the project's own script."""

import os
import uuid
from pathlib import PurePosixPath

from pyarrow import fs

from support.emulator import Emulator

BUCKET, KEY, SECRET, REGION = "memwal", "memwal", "memwal-secret", "us-east-1"
# With these, no client finds the user's own account or asks a metadata service.
ISOLATION = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


class Store(Emulator):
    scheme, ready = "s3", "S3 is ready"

    def __init__(self, directory):
        super().__init__(directory)
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_REGION": REGION,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ALLOW_HTTP": "true",
        }
        self.storage_options = {name.lower(): value for name, value in self.env.items()}
        self.storage_options["aws_provider_scheme"] = "token"
        self.files = fs.S3FileSystem(
            endpoint_override=self.url, region=REGION, access_key=KEY, secret_key=SECRET
        )

    def env_at(self, url):
        """What sends a client to `url` instead."""
        return {"AWS_ENDPOINT_URL": url}

    def command(self):
        return [self.scripts / "s3", self.directory, str(self.port)]

    def location(self, bucket=BUCKET):
        """A prefix that nothing has used."""
        return Location(self, f"{bucket}/{uuid.uuid4().hex[:8]}")


class Location(str):
    """A bucket's URL with as much of `Path` as lets the tests of a directory run on it."""

    def __new__(cls, store, path):
        self = super().__new__(cls, f"{store.scheme}://{path}")
        self.store, self.path = store, PurePosixPath(path)
        self.name, self.stem = self.path.name, self.path.stem
        return self

    def __truediv__(self, name):
        return Location(self.store, self.path / name)

    def relative_to(self, other):
        return self.path.relative_to(other.path)

    def objects(self):
        selector = fs.FileSelector(str(self.path), allow_not_found=True, recursive=True)
        found = (info for info in self.store.files.get_file_info(selector) if info.is_file)
        return [PurePosixPath(info.path).relative_to(self.path) for info in found]

    def rglob(self, pattern):
        return [self / path for path in self.objects() if path.match(pattern)]

    def glob(self, pattern):
        depth = len(PurePosixPath(pattern).parts)
        heads = {PurePosixPath(*path.parts[:depth]) for path in self.objects()}
        return [self / head for head in sorted(heads) if head.match(pattern)]

    def exists(self):
        return bool(self.objects())

    def read_bytes(self):
        with self.store.files.open_input_stream(str(self.path)) as stream:
            return stream.read()
