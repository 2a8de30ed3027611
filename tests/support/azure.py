"""Azurite, Microsoft's emulator of Blob Storage, started by the project's own script."""

import base64
import hmac
import uuid

from pyarrow import fs

from support.emulator import Emulator
from support.s3 import Location

ACCOUNT, CONTAINER, KEY = "memwal", "memwal", "bWVtd2FsLXNlY3JldA=="
SIGNED_HEADERS = """content-encoding content-language content-length content-md5 content-type date
if-modified-since if-match if-none-match if-unmodified-since range"""


class Azurite(Emulator):
    ready = "Azurite is ready"
    scheme, secret_variable = "az", "AZURE_STORAGE_ACCOUNT_KEY"

    def __init__(self, directory):
        super().__init__(directory)
        address = f"127.0.0.1:{self.port}"
        self.env = self.env_at(f"http://{address}") | {
            "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
            "AZURE_STORAGE_ACCOUNT_KEY": KEY,
            "AZURE_CREDENTIAL_TYPE": "access_key",
            "AZURE_ALLOW_HTTP": "true",
        }
        self.storage_options = {name.lower(): value for name, value in self.env.items()}
        self.files = fs.AzureFileSystem(
            ACCOUNT,
            account_key=KEY,
            blob_storage_authority=address,
            dfs_storage_authority=address,
            blob_storage_scheme="http",
            dfs_storage_scheme="http",
        )

    def env_at(self, url):
        return {"AZURE_STORAGE_ENDPOINT": f"{url}/{ACCOUNT}"}

    def command(self):
        return [self.scripts / "azurite", str(self.port)]

    def location(self, bucket=CONTAINER):
        """A prefix that nothing has used."""
        return Location(self, f"{bucket}/{uuid.uuid4().hex[:8]}")

    def sign(self, request):
        """Signs a proxy's request again with the shared key, after a change to its headers."""
        headers = {name.lower(): value for name, value in request.headers.items()}
        if headers.get("content-length") == "0":
            del headers["content-length"]
        lines = [request.command, *(headers.get(name, "") for name in SIGNED_HEADERS.split())]
        lines += [f"{name}:{headers[name]}" for name in sorted(headers) if name.startswith("x-ms-")]
        lines.append(f"/{ACCOUNT}{request.key}")
        lines += [f"{name.lower()}:{value}" for name, value in sorted(request.query.items())]
        signature = hmac.digest(base64.b64decode(KEY), "\n".join(lines).encode(), "sha256")
        authorization = f"SharedKey {ACCOUNT}:{base64.b64encode(signature).decode()}"
        request.headers.replace_header("authorization", authorization)
